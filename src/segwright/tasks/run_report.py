"""A run's report, from what its folder holds. So a finished run can be given another."""

import json
import math
import platform
import shlex
from collections.abc import Sequence
from typing import Any

import torch

from segwright import __version__
from segwright.datasets.grids import on_grid
from segwright.datasets.masks import read_mask
from segwright.engine.hardware import describe
from segwright.errors import TrainingError
from segwright.metrics.scores import Scores
from segwright.planning.settings import OBSERVING, read_settings
from segwright.reports.history import read_history, seconds_by_part
from segwright.reports.page import Contents, Training, write_report
from segwright.sampling.patches import Example
from segwright.storage.atomic import write_text
from segwright.storage.checkpoint import require_format
from segwright.storage.text import read_json
from segwright.tasks.final_scores import lost_classes, read_for_scoring
from segwright.tasks.prediction import mask_path
from segwright.tasks.run import Run
from segwright.volumes.volume import Volume

FORMAT = 1
_SHOWN = 3
_SECONDS_A_PAGE, _SECONDS_A_VOLUME, _SECONDS_A_VOXEL = 0.15, 0.25, 5e-8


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
    scored, held, trained = len(scores["cases"]), len(run.record.validation), len(run.record.train)
    if run.record.fold == "all":
        basis = f"All {trained} case(s) were trained on, and none was held out."
    else:
        basis = f"Trained on {trained} case(s), and scored on others that were held out: {run.record.split}."
    basis += f" The time allowed scoring {scored} of the {held}." * (scored < held)
    basis += " To save time they were not mirrored, so `predict` may do a little better." * (
        scores.get("tta") == "none"
    )
    _write(run, scores, basis, ending, [*ending["warnings"], *lost_classes(scores)])


def report_unfinished(run: Run, warnings: Sequence[str], error: TrainingError | None = None) -> None:
    basis = "This run is not finished, so it has no scores yet. The same command resumes it."
    if error:
        basis = "This run failed. " + ("Its message names cases." if run.plan.report.private else str(error))
    _write(run, None, basis, _ending(run, warnings), warnings)


def _ending(run: Run, warnings: Sequence[str]) -> dict[str, Any]:
    versions = f"Segwright {__version__}, PyTorch {torch.__version__}, Python {platform.python_version()}"
    device = f"{describe(run.job.device)}, {platform.system()} on {platform.machine()}"
    return {"seconds": run.elapsed(), "warnings": list(warnings), "facts": {"Versions": versions, "Device": device}}


def _write(run: Run, scores: Scores | None, basis: str, ending: dict[str, Any], warnings: Sequence[str]) -> None:
    private, history = run.plan.report.private, read_history(run.folder.log)
    cases = {case.name: case for case in run.split.validation}

    def read_case(name: str) -> tuple[Volume, Volume, Volume] | None:
        if not (path := mask_path(run.folder.masks, name, cases[name].images[0], run.record.data.labels)).exists():
            return None
        image, truth = read_for_scoring(run, cases[name])
        return image, truth, on_grid(read_mask(path), image, (path, name), trust_grid=None)

    contents = Contents(
        title="Segwright report" + f": {run.folder.root.resolve().name}" * (not private),
        scores=scores,
        basis=basis,
        legend=run.legend,
        warnings=[*dict.fromkeys(forms[private] for forms in run.record.warnings), *warnings],
        facts={"Command": _command(run, private), "Seed": str(run.record.seed), **ending["facts"]},
        training=Training(
            history=history,
            plan=_plan_rows(run),
            seconds=seconds_by_part(history, ending["seconds"]) if history else {},
            on_training_cases=run.record.fold == "all" or bool({*run.record.train} & {*run.record.validation}),
        ),
        private=private,
    )
    write_report(run.folder.report, contents, read_case)


def _command(run: Run, private: bool) -> str:
    job = run.job
    budget = ["--steps", str(job.budget.steps)] if job.budget.steps else ["--time", f"{job.budget.seconds:.10g}s"]
    words = ["segwright", "train", "DATA" if private else run.record.data_folder, "-o", "NEW_RUN", *budget]
    words += ["--fold", str(job.fold), "--seed", str(job.seed), "--device", str(job.device)]
    in_file = read_settings(job.config) if job.config and job.config.is_file() else {}
    words += ["--config", "CONFIG" if private else str(job.config.resolve())] if job.config and in_file else []
    for key, value in job.settings.items():
        if key not in in_file or in_file[key] != value:
            words += ["--set", f"{key}={json.dumps(value)}"]
    return shlex.join(words)


def _plan_rows(run: Run) -> list[tuple[str, str, str]]:
    """A section's settings that have no reason of their own share its row."""
    reasons, rows = run.record.reasons, []

    def text(value: Any) -> str:
        return json.dumps(value).replace('"', "")

    for name, value in run.record.plan.model_dump(mode="json").items():
        if not isinstance(value, dict):
            rows += [(name, text(value), reasons.get(name, ""))] * (value is not None)
        elif value.get("enabled", True) and not any(f"{name}.{key}" in OBSERVING for key in value):
            own = [key for key in value if reasons.get(f"{name}.{key}")]
            rest = "; ".join(f"{key} {text(part)}" for key, part in value.items() if key not in own)
            rows += [(name, rest, reasons.get(name, ""))] * bool(rest)
            rows += [(f"{name}.{key}", text(value[key]), reasons[f"{name}.{key}"]) for key in own]
    return rows
