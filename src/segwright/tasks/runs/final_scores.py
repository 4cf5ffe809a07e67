"""The end of a run: whole validation cases through the predictor, on their own grids."""

import json
import logging
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from segwright.datasets.case import Case
from segwright.datasets.findings import Finding
from segwright.datasets.grids import on_grid
from segwright.datasets.labels import BACKGROUND, LabelScheme
from segwright.datasets.masks import read_mask
from segwright.datasets.task_names import TABLE_TASKS
from segwright.engine.probe import convolution_rate
from segwright.errors import some
from segwright.inference.effort import effort
from segwright.inference.findings import TableModel
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.metrics.finding_scores import summarise_findings
from segwright.metrics.scores import Scores, score_case, score_instances, summarise
from segwright.planning.speed import Speed
from segwright.planning.structure_rules import coming_cost
from segwright.reports.drawing import save_picture
from segwright.reports.picture import write_overlays
from segwright.reports.sheets import write_cases
from segwright.reports.views import paired
from segwright.sampling.patches import Example
from segwright.storage.atomic import make_folder, write_text
from segwright.tasks.predicting.destinations import mask_path, widened
from segwright.tasks.predicting.finding_files import FindingTable
from segwright.tasks.runs.run import Run
from segwright.tasks.runs.run_findings import case_drawer, score_case_finding
from segwright.tasks.scoring.model_labels import label_record, scores_background
from segwright.volumes.box import Array
from segwright.volumes.formats import files_of, is_own_mask, read
from segwright.volumes.formats.names import image_files
from segwright.volumes.orientation import canonical
from segwright.volumes.volume import Volume

SHARE_OF_TIME = 0.06
"""Of a time budget, the most that is kept for this, unless three cases need more."""

TUNED_VOXELS = 2**22
"""About as many as a decoder is tuned on."""

_MOST_FOR_ONE, _MOST_FOR_THREE = 0.3, 0.15
_MARGIN = 1.3
_SECONDS_AT_FIRST = 0.5  # to load the network, warm it up, and draw a picture
_SECONDS_OF_GRACE = 1.0  # a score on all the cases is worth a moment's overrun
_SECONDS_A_CASE, _SECONDS_FOR_A_TABLE = 0.015, 0.8
_SECONDS_A_SCORE = 2.5e-8  # one class at one input voxel: reading, the way back, writing and counting
_SECONDS_TO_DECODE, _TRIALS, _MOST_FOR_TUNING = 2e-7, 25, 0.05  # one voxel
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    """How the final scores fit the budget."""

    deadline: float
    seconds: float = 0.0
    """To keep for them."""
    tta: str = "auto"
    decoding: float = 0.0
    """The part of those seconds that must be left once a decoder is tuned."""


def plan_scoring(run: Run, examples: Sequence[Example], deadline: float) -> Scoring:
    """For validation cases like the examples. Mirroring is given up before any case is."""
    if not (budget := run.job.budget.seconds):
        return Scoring(deadline)
    plan, data, device, cases = run.plan, run.record.data, run.job.device, len(run.split.validation)
    speed = Speed(convolution_rate(device, plan.precision))
    finer = max(math.prod(plan.target_spacing) / math.prod(data.assumed_spacing), 1)

    def each(tta: str) -> float:
        return _SECONDS_A_CASE + fmean(
            speed.forward_seconds(effort(example.image.shape, plan, data, tta, device).flops * coming_cost(plan))
            + _SECONDS_A_SCORE
            * math.prod(example.image.shape)
            * finer
            * (plan.outputs(data) + 2)
            * (3 if plan.postprocessing.enabled else 1)
            for example in examples
        )

    tta = "none" if each("auto") > max(SHARE_OF_TIME * budget / cases / _MARGIN, each("none")) else "auto"
    seconds = _SECONDS_AT_FIRST + max(
        min(count * each(tta) * _MARGIN, share * budget)
        for count, share in ((cases, SHARE_OF_TIME), (min(cases, 3), _MOST_FOR_THREE), (1, _MOST_FOR_ONE))
    )
    if plan.task != "instances":
        return Scoring(deadline - _SECONDS_FOR_A_TABLE * (plan.task in TABLE_TASKS), seconds, tta)
    voxels = fmean(math.prod(example.image.shape) for example in examples) * finer
    tuning = min(_TRIALS * _SECONDS_TO_DECODE * min(cases * voxels, TUNED_VOXELS), _MOST_FOR_TUNING * budget)
    decoding = min(cases * (_SECONDS_A_CASE + 2 * _SECONDS_TO_DECODE * voxels), _MOST_FOR_TUNING * budget)
    return Scoring(deadline, seconds + tuning + decoding, tta, decoding)


def score_run(run: Run, model: Model, scoring: Scoring, found: dict[str, Array]) -> Scores:
    """Scores the first case, and others while the deadline allows. Writes the masks, the scores and a picture.

    `found` has the predictions that are made already.
    """
    folder, validation = run.folder, run.split.validation
    for path in image_files(folder.masks) if folder.masks.is_dir() else ():
        if is_own_mask(path):  # an earlier model's masks must not pass for this one's
            for file in files_of(path) if path.is_file() else ():
                file.unlink()
            shutil.rmtree(path, ignore_errors=True)
    findings: dict[str, Finding] = {}
    if isinstance(model, TableModel):
        make_folder(folder.masks)
        FindingTable.of(folder.masks, model).path.unlink(missing_ok=True)
    else:
        label_record(model).write(folder.masks)
    tuned_on = len(found)
    cases: dict[str, Scores] = {}
    taken: list[float] = []  # the seconds of each case, since the last change of pace
    tta, each, deadline_for_all = scoring.tta, 0.0, scoring.deadline + _SECONDS_OF_GRACE
    for case in validation:
        now, left = time.monotonic(), len(validation) - len(cases)
        if cases and tta == "auto" and run.plan.augmentation.mirror_axes and now + left * each > deadline_for_all:
            taken, tta, each = [], "none", each / 2
        has_time = now + each <= scoring.deadline or now + left * each <= deadline_for_all
        if cases and case.name not in found and not has_time:
            log.info(
                "The time allowed scoring %d of the %d validation cases. A larger budget trains on, and scores more.",
                *(len(cases), len(validation)),
            )
            break
        if isinstance(model, TableModel):
            cases[case.name] = score_case_finding(run, model, case, tta, findings)
        else:
            cases[case.name] = _score(run, model, case, tta, found.pop(case.name, None), picture=not cases)
        seconds = time.monotonic() - now
        if len(cases) == 1:
            each = max(seconds - _SECONDS_AT_FIRST, seconds / 10)
        else:
            taken.append(seconds)
            each = fmean(taken)
    scores = {**summary(run.record.task, cases), "split": run.split.how, "tta": tta}
    if isinstance(model, TableModel):
        FindingTable.of(folder.masks, model).add(findings)
        if (picture := case_drawer(run)(validation[0].name)) is not None:
            save_picture(folder.picture, picture)
    if isinstance(model, InstanceModel):
        decoder = model.decoder(Options())
        scores |= {
            "decoder": decoder.model_dump(exclude_none=True),
            "tuned_on": tuned_on * (decoder != run.plan.decoder),
        }
    for warning in lost_classes(scores):
        log.warning("%s", warning)
    return write_scores(run, scores)


def summary(task: str, cases: dict[str, Scores]) -> Scores:
    return summarise_findings(task, cases) if task in TABLE_TASKS else summarise(cases)


def write_scores(run: Run, scores: Scores) -> Scores:
    write_cases(run.folder.sheet, scores)
    write_text(run.folder.scores, json.dumps(scores, indent=1) + "\n")
    return scores


def lost_classes(scores: Scores) -> list[str]:
    """A warning, or none."""
    if "headline" in scores:
        lost = [name for name, row in scores["classes"].items() if row.get("recall", row.get("ap50")) == 0]
    else:
        lost = [name for name, row in scores["classes"].items() if row["missed"] and row["missed"] == row["cases"]]
    verb, advice = "finds" if "headline" in scores else "predicts", "Give a larger budget, or more cases with it."
    return [f"The final model never {verb} {some(lost, 8)} in the validation cases. {advice}"] * bool(lost)


def read_for_scoring(run: Run, case: Case) -> tuple[Volume, Volume]:
    """The image and the truth, with the voxel size of the settings where the files state none."""
    image, truth = run.reader.read(case)
    if image.unit == "mm" or not run.plan.spacing:
        return image, truth
    affine = image.affine.copy()
    affine[:, list(canonical(image, run.record.data.dims).order)] *= run.plan.spacing
    return replace(image, affine=affine, unit="mm"), replace(truth, affine=affine, unit="mm")


def read_predicted(path: Path, image: Volume, labels: LabelScheme) -> Volume:
    """A mask that the run wrote, with one value a voxel."""
    mask = read(path) if labels.overlap else read_mask(path)
    if labels.overlap:
        mask = mask.holding(np.tensordot(1 << np.arange(mask.channels), mask.array, 1)[None])
    return on_grid(mask, image, (path, "its image"), trust_grid=None)


def _score(run: Run, model: Model, case: Case, tta: str, ids: Array | None, *, picture: bool) -> Scores:
    image, truth = read_for_scoring(run, case)
    if isinstance(model, InstanceModel):
        mask = model.mask(image, model.infer(image, case.images[0], Options(tta=tta)).classes if ids is None else ids)
        mask.save(widened(mask_path(run.folder.masks, case.name, case.images[0], model.labels), mask))
        if picture:
            write_overlays(run.folder.picture, image, {"truth": truth, "prediction": paired(mask, truth)}, run.legend)
        return score_instances(mask, truth, model.labels.structures[0].name, surfaces=False)
    result = model.infer(image, case.images[0], Options(tta=tta, confidence=True))
    if picture:
        masks = {"truth": truth, "prediction": image.holding(model.labels.to_values(result.classes)[None])}
        write_overlays(run.folder.picture, image, masks, run.legend)
    return save_and_score(run, case, image, truth, result.classes) | {"confidence": result.confidence}


def save_and_score(run: Run, case: Case, image: Volume, truth: Volume, classes: Array) -> Scores:
    labels = run.record.data.labels
    predicted = image.holding(labels.to_values(classes)[None])
    image.holding(labels.to_stored(predicted.array[0])).save(
        mask_path(run.folder.masks, case.name, case.images[0], labels)
    )
    drawn = case.drawn if run.plan.partial_labels else None
    counts_zero = scores_background(labels, run.plan)
    structures = (BACKGROUND,) * counts_zero + labels.structures
    return score_case(predicted, truth, structures, ignore=labels.ignore, surfaces=False, drawn=drawn)
