"""A run's report, from what its folder holds. So a finished run can be given another."""

import json
import logging
import math
import platform
from collections.abc import Sequence
from typing import Any

import torch

from segwright.engine.hardware import describe
from segwright.errors import InputError, TrainingError, format_list
from segwright.inference.saved import checkpoint_path
from segwright.metrics.scores import Scores
from segwright.networks.cells import Cells
from segwright.planning.plan import ONLY_FOR
from segwright.planning.settings import OBSERVING, as_tree
from segwright.predictions.destinations import mask_path
from segwright.reports.history import read_history, seconds_by_part
from segwright.reports.page import Contents, ReadCase, Training, write_report
from segwright.runs.final_scores import lost_classes, read_for_scoring, read_predicted
from segwright.runs.run import Run
from segwright.runs.run_findings import case_drawer
from segwright.runs.validation_facts import with_validation_facts
from segwright.sampling.patches import Example
from segwright.storage.atomic import write_text
from segwright.storage.checkpoint import is_whole, read_record
from segwright.storage.formats import require_format
from segwright.storage.text import read_json
from segwright.version import __version__
from segwright.volumes.volume import Volume

FORMAT = 1
_SHOWN = 3
_SECONDS_A_PAGE, _SECONDS_A_VOLUME, _SECONDS_A_VOXEL = 0.15, 0.25, 5e-8
log = logging.getLogger(__name__)


def report_seconds(run: Run, examples: Sequence[Example]) -> float:
    """What the report will take, for cases like the examples."""
    data = run.record.data
    finer = max(math.prod(run.plan.target_spacing) / math.prod(data.assumed_spacing), 1)
    each = _SECONDS_A_VOLUME * (data.dims == 3) + _SECONDS_A_VOXEL * finer * math.prod(examples[0].image.shape)
    return _SECONDS_A_PAGE + each * min(len(run.split.validation), _SHOWN) * (not run.plan.report.private)


def record_ending(run: Run, warnings: Sequence[str]) -> None:
    """`ending.json`: what the report needs to know of the command that finished the run."""
    write_text(run.folder.ending, json.dumps({"format": FORMAT, **_ending(run, warnings)}, indent=1) + "\n")


def report_finished(run: Run, scores: Scores) -> None:
    ending: dict[str, Any] = {"seconds": 0, "warnings": [], "facts": {"Versions": f"Segwright {run.record.release}"}}
    if run.folder.ending.exists():
        ending = read_json(run.folder.ending)
        require_format(run.folder.ending, ending.get("format"), FORMAT)
    scores = with_validation_facts(run, scores)  # an earlier release's lack them
    trained = len(run.record.train)
    if run.record.fold == "all" and not run.plan.dendrites.enabled:
        basis = f"All {trained} case(s) were trained on, and none was held out."
    elif scores.get("same_image") or not scores["held_out"]:
        basis = f"The split: {run.record.split}."
    else:
        how = run.record.split.replace("nnU-Net's", "a random share, nnU-Net's")
        basis = f"Trained on {trained} case(s), and scored on others that were held out: {how}."
    basis += scoring_notes(scores)
    _write(run, scores, basis, ending, [*ending["warnings"], *lost_classes(scores)])


def scoring_notes(scores: Scores) -> str:
    notes = " To save time, some were not mirrored, so predictions may be a little better." * (
        scores.get("tta") == "none"
    )
    if kept := scores.get("largest_only"):
        notes += f" Only the largest part of {format_list(kept, 8)} is kept."
    if (rank := scores.get("confidence_correlation")) is not None:
        notes += f" The model's confidence has a rank correlation of {rank:.2f} with Dice here."
    return notes


def report_unfinished(run: Run, warnings: Sequence[str], error: TrainingError | None = None) -> None:
    basis = "This run is not finished, so it has no scores yet. The same command resumes it."
    if error:
        basis = "This run failed. " + ("Its message names cases." if run.plan.report.private else str(error))
    _write(run, None, basis, _ending(run, warnings), warnings)


def case_reader(run: Run) -> ReadCase:
    cases = {case.name: case for case in run.split.validation}

    def read_case(name: str) -> tuple[Volume, Volume, Volume] | None:
        if not (path := mask_path(run.folder.masks, name, cases[name].images[0], run.record.data.labels)).exists():
            return None
        image, truth = read_for_scoring(run, cases[name])
        try:
            return image, truth, read_predicted(path, image, run.record.data.labels)
        except InputError as error:  # the user may have put another file in its place
            log.warning("The report lacks a picture. %s", error)
            return None

    return read_case


def _ending(run: Run, warnings: Sequence[str]) -> dict[str, Any]:
    versions = f"Segwright {__version__}, PyTorch {torch.__version__}, Python {platform.python_version()}"
    device = (
        f"{run.job.ranks.world} ranks, each on " * (run.job.ranks.world > 1)
        + f"{describe(run.job.device)}, {platform.system()} on {platform.machine()}"
    )
    return {"seconds": run.elapsed(), "warnings": list(warnings), "facts": {"Versions": versions, "Device": device}}


def _write(run: Run, scores: Scores | None, basis: str, ending: dict[str, Any], warnings: Sequence[str]) -> None:
    private, history = run.plan.report.private, read_history(run.folder.log)
    facts = {"Command": run.job.command(private=private)}
    if scores and "decoder" in scores:
        facts["Decoder"] = "; ".join(f"{key} {value}" for key, value in scores["decoder"].items())
    if steps := sorted(
        int(n) for path in run.folder.root.glob("checkpoints/final-*") if (n := path.stem[6:]).isdecimal()
    ):
        facts["Continued"] = (
            f"It ended at step {format_list(steps)}, and was given more. To repeat it, give those budgets in turn."
        )
    contents = Contents(
        title="Segwright report" + f": {run.folder.root.resolve().name}" * (not private),
        scores=scores,
        basis=basis,
        legend=run.legend,
        warnings=[*dict.fromkeys(forms[private] for forms in run.record.warnings), *warnings],
        facts={
            **facts,
            "Seed": str(run.record.seed),
            **ending["facts"],
        },
        training=Training(
            history=history,
            task=run.record.task,
            plan=_plan_rows(run),
            seconds=seconds_by_part(history, ending["seconds"] if scores else 0) if history else {},
            on_training_cases=bool({*run.record.train} & {*run.record.validation}),
            on_drawn_voxels=run.record.data.labels.ignore is not None,
            cells=_cells(run),
        ),
        private=private,
    )
    write_report(run.folder.report, contents, case_reader(run), case_drawer(run))


def _cells(run: Run) -> Cells:
    paths = (checkpoint_path(run.folder.root, name) for name in ("final", "latest"))
    stored = next((read_record(path) for path in paths if is_whole(path)), {})
    return run.plan.restructured(stored.get("structure", {})).cells


def _plan_rows(run: Run) -> list[tuple[str, str, str]]:
    """A section's settings that have no reason of their own share its row."""
    reasons, rows = run.record.reasons, []

    def text(value: Any) -> str:
        return json.dumps(value).replace('"', "")

    for name, value in as_tree(run.record.plan).items():
        if run.record.task not in ONLY_FOR.get(name, [run.record.task]):
            continue
        if not isinstance(value, dict):
            rows += [(name, text(value), reasons.get(name, ""))] * (value not in (None, []))
        elif (
            any(value.values())
            and value.get("enabled", True)
            and not any(f"{name}.{key}" in OBSERVING for key in value)
        ):
            own = [key for key in value if reasons.get(f"{name}.{key}")]
            rest = "; ".join(f"{key} {text(part)}" for key, part in value.items() if key not in own)
            rows += [(name, rest, reasons.get(name, ""))] * bool(rest)
            rows += [(f"{name}.{key}", text(value[key]), reasons[f"{name}.{key}"]) for key in own]
    return rows
