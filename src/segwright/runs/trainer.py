"""The life cycle of every run: lock its folder, begin or resume, train, save, score and report."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from segwright.engine.budget import Budget, Pace, pace_by_clock, pace_by_steps
from segwright.engine.devices import is_out_of_memory
from segwright.engine.hardware import keep_freed_memory, move_network
from segwright.engine.interrupts import Interrupts
from segwright.engine.launch import use_all_cores
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Phase
from segwright.engine.ranks import Ranks
from segwright.errors import InputError, TrainingError
from segwright.inference.checkpoints import checkpoint_path, read_latest
from segwright.logs import log
from segwright.methods.base import Setup
from segwright.metrics.scores import Scores
from segwright.networks.structure import apply_structure
from segwright.planning.plan import Plan
from segwright.reports.history import History
from segwright.reports.progress import ProgressBar
from segwright.reports.tensorboard_writer import TensorBoard
from segwright.runs.job import Job
from segwright.runs.run_folder import START_AFRESH, RunFolder
from segwright.runs.saving import Saver
from segwright.storage.atomic import DISK_FULL_ERRNOS
from segwright.storage.checkpoint import Checkpoint, DamagedError, is_complete_file, read_record
from segwright.training.setup import Hyperparameters, make_phase


@dataclass(frozen=True, kw_only=True)
class Components:
    """The network, data and loss of a run. `setup` already includes the training methods (`--with`)."""

    setup: Setup
    stream: Any
    """The training batches, before training methods such as mixup change them."""
    plugins: Sequence[Plugin]
    """Validation and other monitors, which run before the training methods' plug-ins."""
    record: Mapping[str, Any]
    """Metadata saved in each checkpoint, so that it can be loaded without the run folder."""
    deadline: float
    """When training must end, by `time.monotonic`, to leave time for scoring. Infinite under a budget of steps."""
    phases: Sequence[Phase] = ()  # default: one optimizer step on the sum of all loss terms
    has_ignore_label: bool = False
    compiles: bool = False


class Experiment:
    """The parts of a run that depend on its data: images, texts or a pre-training stage. Only rank 0 writes files."""

    job: Job
    folder: RunFolder
    plan: Plan | Hyperparameters

    def begin(self) -> None:
        """Plan a new run, and write its record."""

    def check_resumable(self, *, is_finished: bool) -> None:
        """Refuse the job unless it has the data and the settings that the run began with."""

    def build(self, *, is_resumed: bool) -> Components:
        """Return the network, data and loss. A resumed run's weights are loaded afterwards."""
        raise NotImplementedError

    def describe_final(self, network: Any) -> Mapping[str, Any]:
        """Return extra metadata for the final checkpoint."""
        return {}

    def score(self) -> Scores:
        """Score the saved final model on the validation data, and save and return the scores."""
        raise NotImplementedError

    def report(self, scores: Scores) -> Scores:
        """Write the report of the finished run, and return the scores that it shows."""
        return scores

    def report_unfinished(self, error: TrainingError | None = None) -> None:
        """Replace the report of a run that is resumed, is interrupted or has failed. By default, remove it."""
        self.folder.report.unlink(missing_ok=True)

    def read_budget(self, checkpoint: Checkpoint) -> Budget:
        """Return the budget that a checkpoint was trained under."""
        return Budget.model_validate(checkpoint.record["budget"])


class Trainer:
    """Starts or resumes an experiment, and trains it to a final model. Ranks other than 0 only run training steps."""

    def __init__(self, experiment: Experiment, *, quiet: bool = False) -> None:
        self._experiment = experiment
        self._folder = experiment.folder
        self._ranks = experiment.job.ranks
        self._quiet = quiet
        self._interrupts = Interrupts()
        self._displays: list[TensorBoard | ProgressBar] = []

    def train(self) -> Scores:
        """Start, resume or extend the run, and return its final scores. Ranks other than 0 return an empty dict."""
        experiment = self._experiment
        ranks = self._ranks
        with training_context(experiment.job, self._folder):
            # Start a new run, or check that this job may resume the run in the folder.
            with _first_rank_first(ranks):
                latest = self._read_latest()
                is_extended = latest is not None and self._is_budget_changed(latest)
                is_budget_spent = latest is not None and latest.record["progress"] >= 1 and not is_extended
                is_finished = is_budget_spent and self._folder.scores.exists() and is_complete_file(self._folder.final)
                if latest:  # the time of earlier commands counts against the budget
                    experiment.job = replace(experiment.job, began=experiment.job.began - latest.record["seconds"])
                if ranks.is_main and latest:
                    experiment.check_resumable(is_finished=is_finished)
                elif ranks.is_main:
                    experiment.begin()

            if is_finished:
                log.info("%s is finished already. A larger budget would continue it.", self._folder.root)
                return experiment.report(self._folder.read_scores()) if ranks.is_main else {}

            # Build the network, data and loss, and restore the loop's state from the checkpoint.
            with _first_rank_first(ranks):
                batch = experiment.plan.batch
                if batch < ranks.world:
                    raise InputError(
                        f"A batch of {batch} cannot be shared among {ranks.world} ranks. Use fewer, or a larger batch."
                    )
                components = experiment.build(is_resumed=latest is not None)
                saver = Saver(experiment.job, self._folder.root, components.record)
                loop = self._make_loop(components, saver, latest)
                if latest and ranks.is_main:
                    self._clear_stale_results(keep_model=is_extended)

            # Train, save, score and report.
            if not is_budget_spent:
                self._run_loop(loop, self._make_pace(components, loop, latest if is_extended else None), saver)
            loop.finish()  # training methods may change the weights here, for example to their average
            if not ranks.is_main:
                return {}
            with use_all_cores(ranks):
                saver.save_model(loop, "final", **experiment.describe_final(loop.model))
                return experiment.report(experiment.score())

    def _read_latest(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None to start from scratch. A finished model is never replaced."""
        if not self._folder.record.exists():
            return None
        root = self._folder.root
        has_model = any(root.glob("checkpoints/final*"))
        try:
            latest = read_latest(root)
        except DamagedError as error:
            if has_model:
                raise InputError(f"{error} Its finished model can still predict. {START_AFRESH}") from error
            log.warning("%s There is no earlier intact checkpoint, so the run begins again.", error)
            return None
        if latest is None and has_model:
            raise InputError(f"{root}: holds a finished model, but no latest checkpoint to resume from. {START_AFRESH}")
        return latest

    def _is_budget_changed(self, latest: Checkpoint) -> bool:
        """Return whether the budget differs from the checkpoint's. Raise if the new budget is already used up."""
        budget = self._experiment.job.budget
        earlier = self._experiment.read_budget(latest)
        if budget == earlier:
            return False
        step = latest.record["step"]
        seconds = latest.record["seconds"]
        if latest.record["progress"] >= 1:
            seconds = max(seconds, earlier.seconds or 0)
        if budget.amount <= (step if budget.steps else seconds):
            raise InputError(
                f"{self._folder.root}: has had {step} steps in {seconds:.0f} s, so nothing is left of {budget}. "
                f"To continue it, give a larger budget. {START_AFRESH}"
            )
        return True

    def _make_loop(self, components: Components, saver: Saver, latest: Checkpoint | None) -> Loop:
        job = self._experiment.job
        plan = self._experiment.plan
        setup = components.setup
        phases = components.phases or [make_phase(setup, components.stream, plan)]
        for transform in setup.phases:
            phases = transform(setup, phases, components.stream)
        history = History(self._folder.log, job.elapsed, setup.epoch)
        plugins = [*components.plugins, *setup.plugins, *job.user_parts.plugins]
        if self._ranks.is_main:
            if plan.tensorboard.enabled:
                self._displays.append(TensorBoard(self._folder.tensorboard))
            end = job.deadline if job.budget.seconds else None
            self._displays.append(ProgressBar(quiet=self._quiet, end=end, on_drawn_voxels=components.has_ignore_label))
            plugins += [history, *self._displays, saver]
        plugins.append(self._interrupts)
        network = move_network(setup.network, job.device)
        loop = Loop(
            network,
            phases,
            plugins,
            seed=job.seed,
            precision=plan.precision,
            ranks=job.ranks,
            reshape=apply_structure,
            max_pieces=plan.batch,
            compiles=components.compiles,
        )
        if latest:
            loop.restore(latest)
            log.info("Resuming from step %d.", loop.step)
        if self._ranks.is_main:
            history.rewind(loop.step)
        return loop

    def _clear_stale_results(self, *, keep_model: bool) -> None:
        """Delete earlier results, so that a killed run does not look finished. `keep_model` renames the final model."""
        folder = self._folder
        for path in (folder.scores, folder.sheet, folder.picture, folder.ending):
            path.unlink(missing_ok=True)
        if keep_model and is_complete_file(folder.final):
            kept = folder.final.replace(checkpoint_path(folder.root, f"final-{read_record(folder.final)['step']}"))
            log.info("The earlier model is kept as %s.", kept)
        self._experiment.report_unfinished()

    def _make_pace(self, components: Components, loop: Loop, extended: Checkpoint | None) -> Pace:
        """Return the measure of progress. For an `extended` run, it restarts at time spent / new budget."""
        job = self._experiment.job
        if job.budget.steps:
            return pace_by_steps(job.budget.steps)
        progress = extended.record["seconds"] / job.budget.amount if extended else loop.progress
        return pace_by_clock(components.deadline, progress=progress, spare_steps=components.setup.closing_steps)

    def _run_loop(self, loop: Loop, pace: Pace, saver: Saver) -> None:
        """Step until the budget is spent, and save. An interrupted run is saved too, and then raises."""
        with self._interrupts:  # signals are deferred until the checkpoint and the report are written
            try:
                with ExitStack() as stack:
                    for display in self._displays:
                        stack.enter_context(display)
                    loop.run(pace)
                if self._ranks.is_main:
                    saver.save_state(loop)
            except TrainingError as error:
                if self._ranks.is_main:
                    self._experiment.report_unfinished(error)
                raise
            if loop.progress < 1 and self._ranks.is_main:
                log.warning("Stopped at step %d: the same command resumes.", loop.step)
                log.warning("The model so far can be used: %s", checkpoint_path(self._folder.root, "latest"))
                self._experiment.report_unfinished()
        if loop.progress < 1:  # the caller's signal handler did not raise, or another rank received the signal
            raise TrainingError("Training was interrupted.")


@contextmanager
def training_context(job: Job, folder: RunFolder) -> Iterator[None]:
    """Keep freed memory, lock the run folder, and add a remedy to out-of-memory and disk-full errors."""
    keep_freed_memory()
    with folder.lock() if job.ranks.is_main else nullcontext():
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            smaller = f"patch or batch than in {folder.plan}" if folder.plan.exists() else "batch, and accumulate"
            raise TrainingError(f"{job.device} ran out of memory. Free it, or set a smaller {smaller}.") from error
        except OSError as error:
            if error.errno not in DISK_FULL_ERRNOS:
                raise
            raise OSError(
                f"{folder.root}: cannot be written to ({error.strerror}). Free some space on its disk, or move the "
                "folder. The last checkpoint is intact, and the same command resumes."
            ) from error


@contextmanager
def _first_rank_first(ranks: Ranks) -> Iterator[None]:
    """Run the block on rank 0 first, so that the other ranks can read its files and an error is reported once."""
    if not ranks.is_main:
        ranks.wait()
    yield
    if ranks.is_main:
        ranks.wait()
