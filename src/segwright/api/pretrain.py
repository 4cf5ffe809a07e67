"""Pre-training: stage after stage, each begun, resumed or passed over."""

import json
import logging
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from segwright.engine.budget import Budget, by_clock, by_steps
from segwright.engine.hardware import describe, fastest_precision, find_devices, keep_freed_memory
from segwright.engine.joining import joined, own_device
from segwright.engine.probe import convolution_rate
from segwright.engine.ranks import Ranks
from segwright.errors import InputError, TrainingError, format_list
from segwright.inference.saved import checkpoint_path, read_latest
from segwright.interop.hub import vit_settings
from segwright.logs import show_log, silence_log
from segwright.planning.settings import Settings
from segwright.pretraining.config import Entry, begun_stages, opened, read_config, require_continued
from segwright.pretraining.plan import Pretraining, planned
from segwright.pretraining.recording import recorded
from segwright.pretraining.report import write_results
from segwright.pretraining.sources import Source
from segwright.pretraining.stage import Turn
from segwright.pretraining.store import Record, Store
from segwright.runs.job import Duration
from segwright.runs.run_folder import RunFolder
from segwright.runs.trainer import Trainer
from segwright.storage.checkpoint import Checkpoint, read_record
from segwright.storage.paths import PathLike, display_path, without_folders
from segwright.storage.text import read_json
from segwright.version import __version__

_SECONDS_TO_CLOSE = 1.5  # saving a stage, and the report
log = logging.getLogger(__name__)


def pretrain(
    config: PathLike,
    run: PathLike,
    *,
    time: Duration | None = None,
    steps: int | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains one encoder on the config's stages in turn, and returns what `RUN/stages.json` holds.

    Repeating it resumes, and trains any stage that was added. Those stages share the `time`, and each gets the `steps`.
    """
    with show_log(quiet=quiet):
        return Command.of(Path(config), Path(run), Budget.of(time, steps), seed, settings or {}, device).run(
            quiet=quiet
        )


@dataclass(frozen=True)
class Command:
    store: Store
    entries: Sequence[Entry]
    settings: Settings
    budget: Budget
    seed: int
    devices: Sequence[torch.device]
    device: torch.device
    arguments: Sequence[str]
    """For the other ranks."""
    command: str
    """For the report, with no absolute path."""
    began: float
    ranks: Ranks = field(default_factory=Ranks)

    @staticmethod
    def of(
        config: Path,
        run: Path,
        budget: Budget,
        seed: int,
        given: Mapping[str, Any],
        device: str,
        began: float | None = None,
    ) -> "Command":
        began = time.monotonic() if began is None else began
        if not isinstance(seed, int) or seed < 0:
            raise InputError(f"The seed is {seed!r}. Give a whole number of at least 0.")
        (entries, settings), devices = read_config(config, given), find_devices(device)
        words = ["--seed", str(seed), "--device", device]
        words += ["--steps", str(budget.steps)] if budget.steps else ["--time", f"{budget.seconds:.12g}s"]
        words += [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
        return Command(
            Store(run),
            entries,
            settings,
            budget,
            seed,
            devices,
            own_device(devices, is_given=":" in device),
            ["pretrain", str(config.resolve()), "-o", str(run.resolve()), *words],
            without_folders(
                shlex.join(["segwright", "pretrain", display_path(config), "-o", display_path(run), *words])
            ),
            began,
        )

    def run(self, *, quiet: bool) -> dict[str, Any]:
        """On ranks but the first, it returns nothing."""
        keep_freed_memory()
        with joined(self.device, len(self.devices), self.arguments) as ranks, silence_log(not ranks.writes):
            store, record = self.store, self.store.read()
            if record and begun_stages(store, record):
                require_continued(store, record, self.entries, self.settings, self.seed)
                if (
                    len(store.finished(record)) == len(record.turns)
                    and [(str(e.data.resolve()), e.field) for e in self.entries]
                    == [(s.data, s.field) for s in record.stages]
                    and self._is_reported(record)
                ):
                    log.info(
                        "%s is finished already. A stage that is added to the config would continue it.", store.root
                    )
                    return read_json(store.losses) if ranks.writes else {}
            sources = opened(self.entries)
            ranks.wait()  # all have read the folder before the first changes it
            with RunFolder(store.root).held(keep=store.record) if ranks.writes else nullcontext():
                try:
                    return replace(self, ranks=ranks)._train(sources, quiet=quiet)
                except torch.OutOfMemoryError as error:
                    raise TrainingError(
                        f"{self.device} ran out of memory. Set a smaller batch, and accumulate."
                    ) from error

    def _is_reported(self, record: Record) -> bool:
        page, last = self.store.root / "report.html", self.store.final(record.turns[-1])
        return self.store.losses.exists() and page.exists() and page.stat().st_mtime >= last.stat().st_mtime

    def _train(self, sources: Sequence[Source], *, quiet: bool) -> dict[str, Any]:
        if self.ranks.writes:
            self.store.write(recorded(self.store, self.entries, sources, self.budget, lambda: self._fresh(sources)))
        self.ranks.wait()
        record = self.store.read()
        assert record
        plan, began = record.plan, self.began
        if plan.batch < self.ranks.world:
            raise InputError(f"A batch of {plan.batch} cannot be shared among {self.ranks.world} ranks. Start fewer.")
        log.info(
            "Plan: the %s %s, %d samples a step. Device: %s, %s.",
            plan.preset,
            plan.network,
            plan.batch,
            describe(self.device),
            plan.precision,
        )
        facts = {
            "Command": self.command,
            "Versions": f"Segwright {__version__}, PyTorch {torch.__version__}",
        }
        turns = [Turn(self.store, record, sources, stages, self.device) for stages in record.turns]
        for turn in [turn for turn in turns if not self.store.final(turn.stages).exists()]:
            self._take(turn, began, quiet=quiet)
            began = time.monotonic()
            if self.ranks.writes and turn is not turns[-1]:
                write_results(turn, facts)
            self.ranks.wait()
        if not self.ranks.writes:
            return {}
        results = write_results(turns[-1], facts)
        shutil.rmtree(self.store.root / "cache", ignore_errors=True)
        return results

    def _fresh(self, sources: Sequence[Source]) -> Record:
        return Record(release=__version__, seed=self.seed, settings=self.settings, plan=self._plan(sources), stages=())

    def _plan(self, sources: Sequence[Source]) -> Pretraining:
        fixed = vit_settings(self.settings["init"]) if self.settings.get("init") else {}
        if clash := [key for key in fixed if self.settings.get(key, fixed[key]) != fixed[key] and "size" not in key]:
            raise InputError(f"init keeps the model's architecture, so {clash[0]} cannot be set. Leave it out.")
        precision, seconds = self.settings.get("precision", fastest_precision(self.device)), self.budget.seconds
        flops = convolution_rate(self.device, precision) * self.ranks.world * seconds / len(sources) if seconds else 0
        kinds = {source.kind for source in sources}
        return planned(fixed | self.settings, kinds, precision, self.ranks.world, steps=self.budget.steps, flops=flops)

    def _take(self, turn: Turn, began: float, *, quiet: bool) -> None:
        record, stages, folder = turn.record, turn.stages, RunFolder(self.store.folder(turn.stages))
        own = [record.stages[n] for n in stages]
        log.info("%s", f"Stage {format_list((f'{s.name} ({s.kind}, {s.samples} samples)' for s in own), 12)}:")
        latest, student = read_latest(folder.root), turn.student()
        earlier, plan = latest.record["seconds"] if latest else 0, record.plan
        sources = {key: without_folders(path) for key in ("init", "tokenizer") if (path := getattr(plan, key))}
        about: dict[str, Any] = {
            "task": "pretrain",
            "release": __version__,
            "plan": plan.model_dump(mode="json") | sources,
            "kinds": record.kinds(stages),
        }
        about["tokenizer"] = record.tokenizer if "text" in record.kinds(stages) else None

        def elapsed() -> float:
            return earlier + time.monotonic() - began

        self.ranks.wait()
        sitting = Trainer(
            student,
            [turn.phase(student)],
            (),
            folder=folder,
            about=about,
            latest=latest,
            elapsed=elapsed,
            ranks=self.ranks,
            seed=record.seed + stages.start,
            precision=plan.precision,
            epoch=max(len(turn.training_ids(stages.start)) // (plan.batch * plan.accumulate), 1),
            tensorboard=self.settings.get("tensorboard.enabled", True),
            quiet=quiet,
        )
        if self.budget.steps:
            sitting.run(by_steps(self.budget.steps * len(stages)))
        else:
            deadline = began - earlier + self._share_of_time(record, stages) - _SECONDS_TO_CLOSE
            sitting.run(by_clock(deadline, progress=sitting.loop.progress, spare_steps=turn.closing_steps))
        if self.ranks.writes:
            weights = student.state_dict()
            ending = {
                "losses": turn.losses(weights),
                "buffer": turn.chosen_buffer(student),
                "step": sitting.loop.step,
                "seconds": elapsed(),
            }
            Checkpoint(about | ending, {f"model/{name}": value for name, value in weights.items()}).write(
                self.store.final(stages)
            )
            for name in ("latest", "previous"):
                checkpoint_path(folder.root, name).unlink(missing_ok=True)

    def _share_of_time(self, record: Record, stages: range) -> float:
        """An even share of what its round has left."""
        own = [turn for turn in record.turns if record.stages[turn.start].round == record.stages[stages.start].round]
        spent = sum(read_record(self.store.final(turn))["seconds"] for turn in own[: own.index(stages)])
        return ((self.budget.seconds or 0) - spent) / len(own[own.index(stages) :])
