"""The end of a run: whole validation cases through the predictor, on their own grids."""

import json
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from segwright.data.case import Case
from segwright.data.findings import Prediction
from segwright.data.grids import match_grid
from segwright.data.labels import BACKGROUND, LabelScheme
from segwright.data.masks import read_mask
from segwright.data.splits import FOLDS
from segwright.data.task_names import TABLE_TASKS
from segwright.engine.probe import convolution_rate
from segwright.errors import InputError, format_list
from segwright.inference.effort import effort
from segwright.inference.findings import TableModel
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.metrics.finding_scores import summarise_findings
from segwright.metrics.intervals import FEWEST_CASES
from segwright.metrics.scores import Scores, score_case, score_instances, summarise
from segwright.planning.speed import Speed
from segwright.planning.structure_rules import coming_cost
from segwright.predictions.destinations import mask_path, widened
from segwright.predictions.earlier_results import clear_validation
from segwright.predictions.finding_files import FindingTable
from segwright.predictions.model_labels import label_record, scores_background
from segwright.reports.drawing import save_picture
from segwright.reports.picture import write_overlays
from segwright.reports.sheets import write_cases
from segwright.reports.views import match_ids
from segwright.runs.run import Run
from segwright.runs.run_findings import case_drawer, score_case_finding
from segwright.runs.validation_facts import scoring_order, with_validation_facts
from segwright.sampling.patches import Example
from segwright.storage.atomic import make_folder, write_text
from segwright.storage.origins import Origin
from segwright.volumes.box import Array
from segwright.volumes.formats import read
from segwright.volumes.orientation import canonical
from segwright.volumes.saving import save_result
from segwright.volumes.volume import Volume

SHARE_OF_TIME = 0.08
"""Of a time budget, about what scoring takes as a rule."""

TUNED_VOXELS = 2**22
"""About as many as a decoder is tuned on."""

_SHORT_BUDGET = 280  # seconds, for all folds together. Under a longer one, every case is scored whatever that takes
_MOST_RESERVED, _FOR_A_SAMPLE, _MOST_OVERRUN = 0.3, 0.15, 0.25  # of the budget
_LEAST_OVERRUN = 3.0  # seconds
_SHORTEST_BUDGET, _FOR_THE_SHORTEST = 45, 0.04  # seconds, and their share: here each step counts for much
_MARGIN = 1.1
_SECONDS_AT_FIRST = 0.5  # to load the network, warm it up, and draw a picture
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
    overrun: float = math.inf
    """The seconds past the deadline that scoring every case is worth. If that needs more, a sample is scored."""
    tuning: float = 0.0
    """The part of the kept seconds that is for tuning a decoder."""
    decoding: float = 0.0
    """The part that must be left once it is tuned."""

    def from_now(self) -> "Scoring":
        """Return it with a later deadline if training has used some of the kept seconds."""
        return replace(self, deadline=max(self.deadline, time.monotonic() + self.seconds))

    def has_time(self, scored: int, left: int, each: float) -> bool:
        """Return whether to score another case, when each takes that many seconds."""
        spare = self.deadline - time.monotonic()
        if left * each <= spare + self.overrun:
            return True
        return each <= spare + self.overrun * (scored < FEWEST_CASES)


def plan_scoring(run: Run, examples: Sequence[Example], deadline: float) -> Scoring:
    """Return the time to keep for predicting the whole fold as `predict` would, if its cases are like the examples."""
    if not (budget := run.job.budget.seconds):
        return Scoring(deadline)
    plan, data, device, cases = run.plan, run.record.data, run.job.device, len(run.split.validation)
    speed = Speed(convolution_rate(device, plan.precision))
    finer = max(math.prod(plan.target_spacing) / math.prod(data.assumed_spacing), 1)
    voxels = fmean(math.prod(example.image.shape) for example in examples) * finer
    flops = fmean(effort(example.image.shape, plan, data, "auto", device).flops for example in examples)
    passes = (plan.outputs(data) + 2) * (3 if plan.postprocessing.enabled else 1)
    each = _SECONDS_A_CASE + speed.forward_seconds(flops * coming_cost(plan)) + _SECONDS_A_SCORE * voxels * passes
    seconds, overrun = reserved_seconds(each * _MARGIN, cases, budget, FOLDS if run.job.each_fold else 1)
    if overrun == math.inf and cases * each > seconds + _MOST_OVERRUN * budget:
        late = cases * each - seconds
        log.info("Scoring the %d validation cases will take the run about %.0f s past its budget.", cases, late)
    seconds += _SECONDS_AT_FIRST
    if plan.task != "instances":
        return Scoring(deadline - _SECONDS_FOR_A_TABLE * (plan.task in TABLE_TASKS), seconds, overrun)
    tuning = min(_TRIALS * _SECONDS_TO_DECODE * min(cases * voxels, TUNED_VOXELS), _MOST_FOR_TUNING * budget)
    decoding = min(cases * (_SECONDS_A_CASE + 2 * _SECONDS_TO_DECODE * voxels), _MOST_FOR_TUNING * budget)
    return Scoring(deadline, seconds + tuning + decoding, overrun, tuning, decoding)


def reserved_seconds(each: float, cases: int, budget: float, folds: int) -> tuple[float, float]:
    """Return the seconds of a fold's budget to keep for scoring, and those by which it may be overrun."""
    most = _MOST_RESERVED * budget
    if budget * folds < _SHORTEST_BUDGET:
        for_a_few = min(FEWEST_CASES * each, _FOR_A_SAMPLE * budget)
        return min(cases * each, max(for_a_few, _FOR_THE_SHORTEST * budget)), _LEAST_OVERRUN
    overrun = max(_MOST_OVERRUN * budget, _LEAST_OVERRUN) if budget * folds < _SHORT_BUDGET else math.inf
    if cases * each <= most + overrun:
        return min(cases * each, most), overrun
    return min(max(FEWEST_CASES * each, _FOR_A_SAMPLE * budget), most), overrun


def score_run(run: Run, model: Model, scoring: Scoring, found: dict[str, Array]) -> Scores:
    """Score the validation cases as `predict` and `evaluate` would, and write the masks, the scores and a picture.

    `found` has the predictions that are made already. Only a very short budget leaves cases out.
    """
    clear_validation(run.folder.masks)
    make_folder(run.folder.masks)
    label_record(model).write(run.folder.masks)
    scoring = scoring if found else scoring.from_now()
    tuned_on = len(found)
    findings: dict[str, Prediction] = {}
    cases: dict[str, Scores] = {}
    taken: list[float] = []  # the seconds of each case that was predicted here
    unreadable: list[str] = []
    order = scoring_order(run)
    for case in order:
        each = fmean(taken[1:] or [max(taken[0] - _SECONDS_AT_FIRST, taken[0] / 10)]) if taken else 0
        is_predicted = case.name in found
        if cases and not is_predicted and not scoring.has_time(len(cases), len(order) - len(cases), each):
            break
        began = time.monotonic()
        try:
            if isinstance(model, TableModel):
                cases[case.name] = score_case_finding(run, model, case, findings)
            else:
                cases[case.name] = _score(run, model, case, found.pop(case.name, None), picture=not cases)
        except InputError as error:  # under a short budget, its image is first decoded here
            log.warning("A validation case is not scored. %s", error)
            unreadable.append(case.name)
            continue
        if not is_predicted:
            taken.append(time.monotonic() - began)
    if not cases:
        raise InputError(f"{run.folder.root}: has its model, but no validation case could be scored. Mend their files.")
    cases = {case.name: cases[case.name] for case in run.split.validation if case.name in cases}
    scores = {**summary(run.record.task, cases), "split": run.split.how, "tta": Options().tta}
    if unreadable:
        scores["unreadable"] = unreadable
    if isinstance(model, TableModel):
        FindingTable.of(run.folder.masks, model).add(findings)
        if (picture := case_drawer(run)(next(iter(findings)))) is not None:
            save_picture(run.folder.picture, picture)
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
    scores = with_validation_facts(run, scores)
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
    return [f"The final model never {verb} {format_list(lost, 8)} in the validation cases. {advice}"] * bool(lost)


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
    return match_grid(mask, image, (path, "its image"), trust_grid=None)


def _score(run: Run, model: Model, case: Case, ids: Array | None, *, picture: bool) -> Scores:
    image, truth = read_for_scoring(run, case)
    if isinstance(model, InstanceModel):
        mask = model.mask(image, model.infer(image, case.images[0], Options()).classes if ids is None else ids)
        save_result(mask, widened(mask_path(run.folder.masks, case.name, case.images[0], model.labels), mask), Origin())
        if picture:
            write_overlays(
                run.folder.picture, image, {"truth": truth, "prediction": match_ids(mask, truth)}, run.legend
            )
        return score_instances(mask, truth, model.labels.structures[0].name, surfaces=False)
    result = model.infer(image, case.images[0], Options(confidence=True))
    if picture:
        masks = {"truth": truth, "prediction": image.holding(model.labels.to_values(result.classes)[None])}
        write_overlays(run.folder.picture, image, masks, run.legend)
    return save_and_score(run, case, image, truth, result.classes) | {"confidence": result.confidence}


def save_and_score(run: Run, case: Case, image: Volume, truth: Volume, classes: Array) -> Scores:
    labels = run.record.data.labels
    predicted = image.holding(labels.to_values(classes)[None])
    stored = image.holding(labels.to_stored(predicted.array[0]))
    save_result(stored, mask_path(run.folder.masks, case.name, case.images[0], labels), Origin())
    drawn = case.drawn if run.plan.partial_labels else None
    counts_zero = scores_background(labels, run.plan)
    structures = (BACKGROUND,) * counts_zero + labels.structures
    return score_case(predicted, truth, structures, ignore=labels.ignore, surfaces=False, drawn=drawn)
