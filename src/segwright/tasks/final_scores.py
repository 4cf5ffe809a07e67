"""The end of a run: whole validation cases through the predictor, on their own grids."""

import json
import logging
import math
import shutil
import time
from collections.abc import Sequence

import torch

from segwright.datasets.case import Case
from segwright.datasets.labels import BACKGROUND
from segwright.datasets.named_masks import write_values
from segwright.datasets.splits import Split
from segwright.errors import some
from segwright.inference.effort import effort
from segwright.inference.model import Model
from segwright.metrics.scores import Scores, score_case, summarise
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.speed import Speed
from segwright.planning.survey import CaseReader
from segwright.reports.picture import write_comparison
from segwright.sampling.patches import Example
from segwright.storage.atomic import write_text
from segwright.tasks.prediction import mask_path
from segwright.tasks.run_folder import RunFolder
from segwright.volumes.formats import files_of, is_own_mask
from segwright.volumes.formats.names import image_files

SHARE_OF_TIME = 0.06
"""Of a time budget, the most that is kept for this, unless one case alone needs more."""

_MOST_FOR_ONE_CASE = 0.3
_SECONDS_A_CASE = 0.015
_SECONDS_A_SCORE = 2.5e-8  # one class at one input voxel: reading, the way back, writing and counting
log = logging.getLogger(__name__)


def seconds_to_keep(
    examples: Sequence[Example],
    cases: int,
    plan: Plan,
    data: DataProfile,
    speed: Speed,
    device: torch.device,
    of: float,
) -> float:
    """For that many cases like the examples, out of a budget `of` seconds."""
    finer = max(math.prod(plan.target_spacing) / math.prod(data.assumed_spacing), 1)
    each = [
        speed.forward_seconds(effort(example.image.shape, plan, data, "auto", device).flops)
        + _SECONDS_A_SCORE * math.prod(example.image.shape) * finer * (data.labels.outputs + 2)
        + _SECONDS_A_CASE
        for example in examples
    ]
    return max(min(sum(each) / len(each) * cases, SHARE_OF_TIME * of), min(each[0], _MOST_FOR_ONE_CASE * of))


def score_run(folder: RunFolder, model: Model, plan: Plan, split: Split, reader: CaseReader, deadline: float) -> Scores:
    """Scores the first case, and others while the deadline allows. Writes the masks, the scores and a picture."""
    for path in image_files(folder.masks) if folder.masks.is_dir() else ():
        if is_own_mask(path):  # an earlier model's masks must not pass for this one's
            for file in files_of(path) if path.is_file() else ():
                file.unlink()
            shutil.rmtree(path, ignore_errors=True)
    if model.labels.by_name:
        write_values(folder.masks, model.labels)
    cases: dict[str, Scores] = {}
    began = time.monotonic()
    for case in split.validation:
        if cases and time.monotonic() + (time.monotonic() - began) / len(cases) > deadline:
            log.info("The time allowed scoring %d of the %d validation cases.", len(cases), len(split.validation))
            break
        cases[case.name] = _score(folder, model, plan, case, reader, picture=not cases)
    scores = {**summarise(cases), "split": split.how}
    if lost := [n for n, row in scores["classes"].items() if row["missed"] and row["missed"] == row["cases"]]:
        log.warning(
            "The final model never predicts %s in the validation cases. Give a larger budget, or more cases with it.",
            some(lost, 8),
        )
    write_text(folder.scores, json.dumps(scores, indent=1) + "\n")
    return scores


def _score(folder: RunFolder, model: Model, plan: Plan, case: Case, reader: CaseReader, *, picture: bool) -> Scores:
    labels = model.labels
    image, truth = reader.read(case)
    predicted = image.holding(labels.to_values(model.classes(image, case.images[0], "auto"))[None])
    image.holding(labels.to_stored(predicted.array[0])).save(mask_path(folder.masks, case.name, case.images[0], model))
    if picture:
        write_comparison(folder.picture, image, truth, predicted, [value for value in labels.values if value])
    counts_zero = plan.loss.dice_background and labels.values[0] == 0 and not labels.regions
    structures = (BACKGROUND,) * counts_zero + labels.structures
    return score_case(predicted, truth, structures, ignore=labels.ignore, surfaces=False)
