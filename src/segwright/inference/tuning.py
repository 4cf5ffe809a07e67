"""Choosing a decoder's thresholds, one at a time, by how well its objects match true ones."""

import time
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from segwright.data.objects import FILLED
from segwright.inference.decoders import UNTUNED, Decoding
from segwright.metrics.objects import THRESHOLDS, Contingency
from segwright.planning.decoder import NEEDS, Decoder
from segwright.sampling.maps import Maps
from segwright.volumes.box import Array
from segwright.volumes.ids import sizes

_LEAST_GAIN = 1e-3
_LADDERS = {
    "affinity": (0.1, 0.2, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95),
    "distance": (-1.0, -0.2, 0.0, 0.2, 0.35, 0.5, 0.65, 0.8),
    "contour": (0.1, 0.2, 0.35, 0.5, 0.7, 0.9),
    "marker": (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98),
    "foreground": (0.2, 0.35, 0.5, 0.65, 0.8, 0.9),
    "least_marker": (0, 2, 4, 8, 16, 32, 64, 128),
}
_PATIENCE = 2


def tuned(decoder: Decoder, cases: Sequence[tuple[Decoding, Array]], deadline: float) -> Decoder:
    """Fills in what is None. Each case has its maps and its true ids. Past the deadline, the best so far stands."""
    truths = [truth for _, truth in cases]
    is_filled = np.median([np.count_nonzero(t > 0) / max(int((t >= 0).sum()), 1) for t in truths]) > FILLED
    voxels = np.concatenate([sizes(np.maximum(truth, 0))[1:] / np.prod(maps.scale) for maps, truth in cases])
    if not voxels.any():
        return decoder
    usual = np.percentile(voxels[voxels > 0], 50)
    ladders = _LADDERS | {"least_size": sorted({round(usual * 2.0**-power) for power in range(1, 9)} | {0})}
    free = [key for key in _read_by(decoder, cases[0][0].maps) if getattr(decoder, key) is None]
    values = {key: UNTUNED[key] for key in free}
    if "least_size" in free:
        values["least_size"] = round(usual / 16)
    known: dict[object, float] = {}

    def score(trial: dict[str, float]) -> float:
        if (key := tuple(trial.values())) not in known:
            config = decoder.model_copy(update=trial)
            tables = (Contingency.of(truth, maps.objects(config)) for maps, truth in cases)
            known[key] = fmean(_merit(table, bool(is_filled)) for table in tables)
        return known[key]

    for key in free * 2:
        for direction in _walks(ladders[key], values[key]):
            misses = 0
            for value in direction:
                if misses == _PATIENCE or time.monotonic() > deadline:
                    break
                is_better = score(values) + _LEAST_GAIN < score(values | {key: value})
                values, misses = (values | {key: value}, 0) if is_better else (values, misses + 1)
    return decoder.model_copy(update=values)


def _read_by(decoder: Decoder, maps: Maps) -> list[str]:
    """The settings that matter to it, the most telling first."""
    if NEEDS[decoder.name] == "affinity":
        return ["affinity", "least_size", "foreground", *["marker"] * (decoder.name == "agglomeration")]
    cores: list[str] = [kind for kind in ("distance", "contour") if kind in maps.spans and decoder.name != "polarity"]
    cores = cores or ["marker"] * (decoder.name == "watershed")
    return [*cores, "least_size", "foreground", *["least_marker"] * bool(cores)]


def _walks(ladder: Sequence[float], start: float) -> Iterator[list[float]]:
    yield [value for value in ladder if value > start]
    yield [value for value in reversed(ladder) if value < start]


def _merit(table: Contingency, is_filled: bool) -> float:
    if is_filled:
        return -sum(part or 0 for part in table.variation_of_information())
    return fmean(1 if (found := table.accuracy(threshold)) is None else found for threshold in THRESHOLDS[:6])
