"""Choose a decoder's thresholds, one at a time, by how well its objects match the ground truth."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean

import numpy as np

from segwright.data.labels.objects import FILLED_FRACTION
from segwright.metrics.objects import THRESHOLDS, Contingency
from segwright.tasks.instances.decoders import DEFAULT_THRESHOLDS, PredictedMaps
from segwright.tasks.instances.settings import DECODER_TARGETS, Decoder, Maps
from segwright.volumes.blocks import chunk_box, count_chunks
from segwright.volumes.box import Array, Box
from segwright.volumes.ids import count_voxels

TUNING_VOXELS = 2**22
"""The approximate number of voxels that a decoder is tuned on."""

_MIN_GAIN = 1e-3
_PATIENCE = 2
_CANDIDATES = {
    "affinity": (0.1, 0.2, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95),
    "distance": (-1.0, -0.2, 0.0, 0.2, 0.35, 0.5, 0.65, 0.8),
    "contour": (0.1, 0.2, 0.35, 0.5, 0.7, 0.9),
    "marker": (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98),
    "foreground": (0.2, 0.35, 0.5, 0.65, 0.8, 0.9),
    "certainty": (0.0, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9),
    "least_marker": (0, 2, 4, 8, 16, 32, 64, 128),
}


def crop_for_tuning(maps: PredictedMaps, label: Array) -> tuple[PredictedMaps, Array]:
    """Return a small case unchanged. Crop a large case to the box with the most foreground."""
    if label.size <= TUNING_VOXELS:
        return maps, label
    counts = count_chunks(label.shape, TUNING_VOXELS)
    boxes = (chunk_box(Box.of(label.shape), counts, number) for number in range(math.prod(counts)))
    box = max(boxes, key=lambda box: np.count_nonzero(label[box.slices] > 0))
    return replace(maps, values=maps.values[:, *box.slices].copy()), label[box.slices]


def tune_decoder(decoder: Decoder, cases: Sequence[tuple[PredictedMaps, Array]], deadline: float) -> Decoder:
    """Return the decoder with its unset thresholds tuned against ground truth ids. The search ends at the deadline."""
    filled = [np.count_nonzero(label > 0) / max(int((label >= 0).sum()), 1) for _, label in cases]
    is_dense = bool(np.median(filled) > FILLED_FRACTION)
    sizes = np.concatenate([count_voxels(np.maximum(label, 0))[1:] / np.prod(maps.scale) for maps, label in cases])
    if not sizes.any():
        return decoder
    median_size = np.percentile(sizes[sizes > 0], 50)
    candidates = _CANDIDATES | {"least_size": sorted({round(median_size * 2.0**-power) for power in range(1, 9)} | {0})}
    starts = DEFAULT_THRESHOLDS | {"least_size": round(median_size / 16)}
    keys = [key for key in _list_thresholds(decoder, cases[0][0].maps) if getattr(decoder, key) is None]
    best = decoder.model_copy(update={key: starts[key] for key in keys})

    @cache
    def score(trial: Decoder) -> float:
        return fmean(_score_objects(label, maps.decode(trial), is_dense) for maps, label in cases)

    for key in keys * 2:
        higher = [value for value in candidates[key] if value > getattr(best, key)]
        lower = [value for value in reversed(candidates[key]) if value < getattr(best, key)]
        for values in (higher, lower):
            failures = 0
            for value in values:
                if failures == _PATIENCE or time.monotonic() > deadline:
                    break
                trial = best.model_copy(update={key: value})
                if score(best) + _MIN_GAIN < score(trial):
                    best = trial
                    failures = 0
                else:
                    failures += 1
    return best


def _list_thresholds(decoder: Decoder, maps: Maps) -> list[str]:
    """Return the settings that the decoder reads, the most influential first."""
    if decoder.name == "agglomeration":
        return ["affinity", "least_size", "foreground", "marker"]
    if decoder.name == "flow":
        return ["least_size", "certainty", "foreground"]
    if DECODER_TARGETS[decoder.name] == "affinity":
        return ["affinity", "least_size", "foreground"]
    for_markers: list[str] = [kind for kind in ("distance", "contour") if kind in maps.spans]
    if decoder.name == "polarity" or (decoder.name == "components" and not for_markers):
        return ["least_size", "foreground"]
    return [*(for_markers or ["marker"]), "least_size", "foreground", "least_marker"]


def _score_objects(label: Array, ids: Array, is_dense: bool) -> float:
    table = Contingency(label, ids)
    if is_dense:
        return -sum(part or 0 for part in table.variation_of_information())
    accuracies = map(table.accuracy, THRESHOLDS[:6])
    # By accuracy alone, dropping a poorly outlined object is a gain. The foreground's IoU charges for it.
    union = np.count_nonzero((label > 0) | (ids > 0) & (label == 0))
    iou = np.count_nonzero((label > 0) & (ids > 0)) / union if union else 1
    return fmean(1 if accuracy is None else accuracy for accuracy in accuracies) + iou
