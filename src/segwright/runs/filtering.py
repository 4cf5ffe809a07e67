"""Choosing, on the validation cases, the classes of which only the largest connected part is kept."""

import logging
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from segwright.data.case import Case
from segwright.errors import format_list
from segwright.inference.components import keep_largest
from segwright.inference.saved import checkpoint_path
from segwright.metrics.overlap import Overlap
from segwright.metrics.scores import Scores, summarise
from segwright.predictions.destinations import mask_path
from segwright.runs.final_scores import read_for_scoring, read_predicted, save_and_score, write_scores
from segwright.runs.run import Run
from segwright.storage.checkpoint import Checkpoint, read_checkpoint
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_LEAST_GAIN = 1e-4
log = logging.getLogger(__name__)


def choose_filters(runs: Sequence[Run], scores: Sequence[Scores]) -> list[Scores]:
    """One choice for all the runs. It goes into their final models, and their masks and scores are made anew."""
    chosen = read_checkpoint(checkpoint_path(runs[0].folder.root, "final")).record.get("largest_only")
    if chosen is None:  # otherwise a command was killed after its choice, and some masks are filtered already
        chosen = _helpful(runs, scores)
    log.info("Keeping only the largest part helps the validation cases for: %s.", format_list(chosen, 8) or "no class")
    return [_filtered(run, own, chosen) for run, own in zip(runs, scores, strict=True)]


def _helpful(runs: Sequence[Run], scores: Sequence[Scores]) -> list[str]:
    labels = runs[0].record.data.labels
    gains: dict[str, list[float]] = {structure.name: [] for structure in labels.structures}
    for run, own in zip(runs, scores, strict=True):
        for case, _, truth, classes in _validated(run, own):
            counted = truth.array[0] != labels.ignore
            for structure in (
                s for s in labels.structures if s.is_among(case.drawn if run.plan.partial_labels else None)
            ):
                keep_largest(filtered := classes.copy(), labels, [structure.name])
                true = structure.within(truth.array[0])
                before, after = (
                    Overlap(structure.within(labels.to_values(c)) & counted, true).dice for c in (classes, filtered)
                )
                gains[structure.name] += [(after or 0) - before] if before is not None else []
    return [name for name, each in gains.items() if each and fmean(each) > _LEAST_GAIN]


def _validated(run: Run, scores: Scores) -> Iterator[tuple[Case, Volume, Volume, Array]]:
    labels = run.record.data.labels
    for case in (case for case in run.split.validation if case.name in scores["cases"]):
        image, truth = read_for_scoring(run, case)
        values = read_predicted(mask_path(run.folder.masks, case.name, case.images[0], labels), image, labels).array[0]
        yield case, image, truth, np.array(values if labels.overlap else labels.to_classes(values))


def _filtered(run: Run, scores: Scores, chosen: list[str]) -> Scores:
    final = read_checkpoint(path := checkpoint_path(run.folder.root, "final"))
    Checkpoint({**final.record, "largest_only": chosen}, final.tensors).write(path)
    cases = dict(scores["cases"])
    for case, image, truth, classes in _validated(run, scores) if chosen else ():
        keep_largest(classes, run.record.data.labels, chosen)
        cases[case.name] = cases[case.name] | save_and_score(run, case, image, truth, classes)
    return write_scores(run, scores | summarise(cases) | {"largest_only": chosen})
