"""Warn of labels that are flipped, shifted or shuffled, by how well their outlines follow the edges in their images.

The measure is that of normalised gradient fields (Haber and Modersitzki 2006), taken on thumbnails: it is high where
an outline runs along an edge, whichever side is brighter. A *fit* is that measure as a z-score among all shifts of the
label, so it is about 0, give or take 1, for a label that has nothing to do with the image.

Many true outlines follow no clear edge: a brainstem in CT, a flat polyp. So a poor fit alone proves nothing. A label is
blamed only if it fits clearly better elsewhere, or if its fit is surely nil where it should not be.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, compress, islice
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np
import torch
from scipy import fft
from torch.nn.functional import interpolate

from segwright.errors import format_list
from segwright.volumes.box import Array, Shape

_CERTAIN_FIT = 7  # a fit that no label reaches on another case's image, however alike the anatomy
_MOST_POINTS = 1500
# The mean fit that true labels of many cases stay below in a wrong place. A search tries far more places than there
# are flips, and a body has many smooth surfaces that a small organ's outline can follow.
_FLIPPED_FIT = 2.25
_SEARCHED_FIT = {2: 3.25, 3: 5.5}
_DEVIATION_PER_MAD = 1.4826
_TIMES_BETTER = 1.3
_STANDARD_ERRORS = 2.5
_CHANCE_FIT = 2.5
_CLEAR_FIT = 4
_NO_AGREEMENT = 0.05  # of a perfect fit. The weakest true outlines of the public sets, of brainstems, have 0.07
_FIT_NOISE = 1.5
_CLEARLY_USUAL = 6  # over the root of the cases: about three standard errors of their median fit
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sketch:
    """A case's outlines and edges in its thumbnail. They are kept to try its label on other cases' images."""

    points: Array
    normals: Array
    """Shape (axes, points), like `points`. The square of each one's length is that point's weight."""
    edges: Array
    chance_mean: float
    chance_deviation: float

    def fit(self, edges: Array) -> float:
        """Return the fit of the outlines on edges like this case's."""
        agreement = float((_orientations(self.normals[:, None]) * edges[:, *self.points]).sum())
        return (agreement - self.chance_mean) / self.chance_deviation

    def transform(self, matrix: Array) -> Self:
        """Return the sketch with its outlines flipped or rotated about the centre."""
        centre = (np.array(self.edges.shape[1:])[:, None] - 1) / 2
        points = np.rint(matrix @ (self.points - centre) + centre).astype(int)
        return replace(self, points=points, normals=matrix @ self.normals)


@dataclass(frozen=True)
class Alignment:
    """How well one label fits its image, as z-scores."""

    fit: float
    perfect_fit: float
    """What the label would reach with a sharp edge under all of its outline. It is low for a small or simple shape."""
    flipped_fits: dict[str, float]
    """The fit after each flip or rotation, by its description, such as `flipped along x`."""
    shift: tuple[int, ...]
    """The shift that fits best, in the image's voxels."""
    shift_precision: float
    """The longest side of a thumbnail's cell, in the image's voxels."""
    shifted_fit: float
    sketch: Sketch | None
    """None if the fit is too good to be chance."""

    @property
    def is_shifted(self) -> bool:
        return max(map(abs, self.shift)) >= 2


def measure_alignment(image: Array, indices: Array, ignored: int | None = None) -> Alignment | None:
    """Return how class indices, but for `ignored`, fit their channels-first image. None without edges or outlines."""
    grid = _thumbnail_grid(indices.shape)
    points, normals = _find_outline(indices, ignored, grid)
    edges = _find_edges(image, grid) if points.shape[1] >= 10 else None
    if edges is None:
        return None
    drawn = np.zeros_like(edges)
    drawn[:, *points] = _orientations(normals[:, None])
    lengths = np.array([fft.next_fast_len(length) for length in grid])
    by_shift = fft.irfftn((fft.rfftn(drawn, lengths).conj() * fft.rfftn(edges, lengths)).sum(0), lengths)
    # Shifts onto flat parts, such as the air round a body, would make chance seem to vary less than it does.
    strength = np.square(edges).sum(0)
    deviation = float(by_shift.std() * np.sqrt(np.square(strength).mean()) / strength.mean())
    if deviation == 0:
        return None
    sketch = Sketch(points, normals, edges.astype(np.float16), float(by_shift.mean()), deviation)
    fit = sketch.fit(edges)

    peak = np.array(np.unravel_index(by_shift.argmax(), by_shift.shape))
    cell = np.divide(indices.shape, grid)
    shift = ((peak + lengths // 2) % lengths - lengths // 2) * cell
    flips = _flips_and_rotations(indices.shape)
    return Alignment(
        fit=fit,
        perfect_fit=float(np.square(normals).sum()) * (1 - 1 / len(grid)) / deviation,
        flipped_fits={name: sketch.transform(matrix).fit(edges) for name, matrix in flips.items()},
        shift=tuple(np.rint(shift).astype(int).tolist()),
        shift_precision=float(cell.max()),
        shifted_fit=(float(by_shift.max()) - sketch.chance_mean) / deviation,
        sketch=sketch if fit < _CERTAIN_FIT else None,
    )


def _thumbnail_grid(shape: Shape) -> Shape:
    voxels = 128**2 if len(shape) == 2 else 48**3
    for kept, length in enumerate(sorted(shape)):
        side = round(voxels ** (1 / (len(shape) - kept)))
        if length > side:
            return tuple(min(each, side) for each in shape)
        voxels //= length
    return shape


def subsample(channels: Array, grid: Shape, per_cell: int = 3) -> Array:
    """Return as floats about `per_cell` voxels along each axis of each cell, so that a large image costs little."""
    steps = [max(length // (per_cell * cells), 1) for length, cells in zip(channels.shape[1:], grid, strict=True)]
    return channels[:, *(slice(step // 2, None, step) for step in steps)].astype(np.float32, order="C")


def shrink(channels: Array, grid: Shape) -> Array:
    """Return the mean of each cell of a grid, shaped (channels, *grid)."""
    return interpolate(torch.from_numpy(channels)[None], grid, mode="area")[0].numpy()


def _thumbnail_gradients(channels: Array, grid: Shape) -> Array:
    """Return the shape (axes, channels, *grid)."""
    channels = shrink(channels, grid)
    flat = np.zeros_like(channels)
    return np.stack([np.gradient(channels, axis=axis) if length > 1 else flat for axis, length in enumerate(grid, 1)])


def _orientations(gradients: Array) -> Array:
    """Return the traceless structure tensor of gradients shaped (axes, channels, ...), as (components, ...).

    The dot product of two of them is greatest where the gradients are parallel, and 0 on average.
    """
    dims = len(gradients)
    isotropic = np.square(gradients).sum((0, 1)) / dims
    components = []
    for first, second in combinations_with_replacement(range(dims), 2):
        product = (gradients[first] * gradients[second]).sum(0)
        components.append(product - isotropic if first == second else product * math.sqrt(2))
    return np.stack(components)


def _find_edges(image: Array, grid: Shape) -> Array | None:
    """Return the orientations of the image's edges. All that are well above the median count alike."""
    channels = subsample(image, grid)
    spreads = channels.std(tuple(range(1, channels.ndim)), keepdims=True)
    gradients = _thumbnail_gradients(channels / np.where(spreads > 0, spreads, 1), grid)
    energy = np.square(gradients).sum((0, 1))
    if not energy.any():
        return None
    return _orientations(gradients / np.sqrt(energy + np.median(energy[energy > 0])))


def _find_outline(indices: Array, ignored: int | None, grid: Shape) -> tuple[Array, Array]:
    """Return points on the outlines and their weighted normals, both shaped (axes, points)."""
    classes = subsample(indices[None], grid)
    if ignored is not None:
        classes[classes == ignored] = np.nan
    gradients = _thumbnail_gradients(classes, grid).reshape(len(grid), -1)
    gradients[np.isnan(gradients)] = 0
    steps = np.sqrt(np.square(gradients).sum(0))
    chosen = np.flatnonzero(steps > 0.02)
    if len(chosen) > _MOST_POINTS:
        chosen = np.random.default_rng(0).choice(chosen, _MOST_POINTS, replace=False)
    weights = np.minimum(steps[chosen], 0.5)  # the central difference across a sharp outline
    return np.array(np.unravel_index(chosen, grid)), gradients[:, chosen] / steps[chosen] * np.sqrt(weights)


def _flips_and_rotations(shape: Shape) -> dict[str, Array]:
    """Return the matrices of the flips and rotations that converters commonly get wrong, and that keep the shape."""
    dims = len(shape)
    identity = np.eye(dims, dtype=np.float32)
    flips = {name: identity - 2 * np.outer(row, row) for name, row in zip("zyx"[-dims:], identity, strict=True)}
    matrices = {f"flipped along {name}": flip for name, flip in flips.items()}
    matrices["flipped along y and x"] = flips["y"] @ flips["x"]
    if shape[-2] == shape[-1]:
        transposition = identity[[*range(dims - 2), -1, -2]]
        matrices["transposed"] = transposition
        matrices["transposed and then flipped along y"] = flips["y"] @ transposition
        matrices["transposed and then flipped along x"] = flips["x"] @ transposition
    if dims == 3 and shape[0] == shape[2]:
        matrices["given with x and z swapped"] = identity[::-1]
    return matrices


def warn_of_misplaced_labels(cases: Mapping[Path, Alignment], classes: Sequence[str]) -> bool:
    """Warn of labels that do not lie on their images, and return whether there are any. `cases` are by label path."""
    if not cases:
        return False
    common = _common_flip(cases) or _common_shift(cases)
    if common:
        _warn_of_changes(common)
        return True
    changes = {label: change for label, case in cases.items() if (change := _best_change(case))}
    elsewhere = _best_other_images(cases)
    searched_fit = _SEARCHED_FIT[len(next(iter(cases.values())).shift)]
    are_shuffled = False
    if elsewhere and 2 * sum(case.sketch is not None for case in cases.values()) > len(cases):  # most may be chance
        other_fits = [fit for fit, _ in elsewhere.values()]
        are_shuffled = _is_better(other_fits, [cases[label].fit for label in elsewhere], searched_fit)
    upper_limit = max(fmean(case.fit for case in cases.values()), 0) + _STANDARD_ERRORS / math.sqrt(len(cases))
    have_no_fit = upper_limit < _NO_AGREEMENT * fmean(case.perfect_fit for case in cases.values())
    if are_shuffled or (have_no_fit and 2 * len(changes) <= len(cases)):  # and no change explains it
        log.warning(
            "The labels seem unrelated to the images: the outlines of %s do not follow their own image's edges. They "
            "may be shuffled between the cases, shifted or flipped. Look at an image with its label before you train.",
            format_list(f"class {name}" for name in classes),
        )
        return True
    for label, (fit, other) in elsewhere.items():
        if _is_better([fit], [cases[label].fit], searched_fit):
            changes[label] = f"paired with the image that has the label {other}"
    _warn_of_changes(changes)
    outliers = [label for label in _find_outliers(cases) if label not in changes]
    if outliers:
        log.warning(
            "%s: the label does not seem to lie on its image: unlike the other cases', its outlines follow no "
            "edges. Look at the two together: it may be shifted, or belong to another case.",
            format_list(outliers),
        )
    return bool(changes or outliers)


def _warn_of_changes(changes: Mapping[Path, str]) -> None:
    commonest = dict(Counter(changes.values()).most_common(3))
    labels_by_change = defaultdict(list)
    for label, change in changes.items():
        labels_by_change[change if change in commonest else "moved, or paired with another image"].append(label)
    for change, labels in labels_by_change.items():
        log.warning(
            "%s: the label does not seem to lie on its image, and would fit better if %s. Look at the two together, "
            "and export the label again.",
            format_list(labels),
            change,
        )


def _is_better(changed: Sequence[float], actual: Sequence[float], least: float) -> bool:
    """Return whether the changed fits surely beat both `least` and the actual ones. Few cases need a wider margin."""
    surely = fmean(changed) - _STANDARD_ERRORS / math.sqrt(len(changed))
    mean_actual = max(fmean(actual), 0)
    return surely > max(least, mean_actual + 0.75, _TIMES_BETTER * mean_actual)


def _best_change(case: Alignment) -> str | None:
    flip = max(case.flipped_fits, key=case.flipped_fits.__getitem__)
    flipped_fit = case.flipped_fits[flip]
    # A flip is the likelier mistake, and a shift can undo it for a round shape.
    if _is_better([flipped_fit], [case.fit], _FLIPPED_FIT) and _TIMES_BETTER * flipped_fit > case.shifted_fit:
        return flip
    if case.is_shifted and _is_better([case.shifted_fit], [case.fit], _SEARCHED_FIT[len(case.shift)]):
        return _describe_shift(case.shift)
    return None


def _common_flip(cases: Mapping[Path, Alignment]) -> dict[Path, str]:
    found: dict[Path, str] = {}
    best_gain = 0.0
    for flip in sorted({flip for case in cases.values() for flip in case.flipped_fits}):
        flippable = {label: case for label, case in cases.items() if flip in case.flipped_fits}
        flipped_fits = [case.flipped_fits[flip] for case in flippable.values()]
        fits = [case.fit for case in flippable.values()]
        improved = [label for label, case in flippable.items() if case.flipped_fits[flip] > case.fit]
        gain = sum(flipped_fits) - sum(fits)
        if 2 * len(improved) > len(cases) and gain > best_gain and _is_better(flipped_fits, fits, _FLIPPED_FIT):
            found = dict.fromkeys(improved, flip)
            best_gain = gain
    return found


def _common_shift(cases: Mapping[Path, Alignment]) -> dict[Path, str]:
    shift = np.median([case.shift for case in cases.values()], axis=0).round().astype(int)
    near = [label for label, case in cases.items() if np.abs(case.shift - shift).max() <= case.shift_precision + 1]
    agreeing = [label for label in near if cases[label].is_shifted]
    shifted_fits = [cases[label].shifted_fit for label in agreeing]
    fits = [cases[label].fit for label in agreeing]
    if 2 * len(agreeing) > len(cases) and _is_better(shifted_fits, fits, _SEARCHED_FIT[len(shift)]):
        return dict.fromkeys(agreeing, _describe_shift(shift.tolist()))
    return {}


def _describe_shift(shift: Sequence[int]) -> str:
    steps = [f"{abs(step)} along {axis}" for step, axis in zip(shift, "zyx"[-len(shift) :], strict=True) if step]
    return f"shifted (by about {' and '.join(steps)}, in voxels)"


def _best_other_images(cases: Mapping[Path, Alignment]) -> dict[Path, tuple[float, Path]]:
    """Return, for some labels whose fit may be chance, the best fit on another such case's image, and that case."""
    sketches = {label: case.sketch for label, case in cases.items() if case.sketch}
    worst = sorted(sketches, key=lambda label: cases[label].fit)[:100]
    best = {}
    for label, sketch in islice(sketches.items(), 16):  # a few labels on the worst images are enough
        others = [other for other in worst if other != label and sketches[other].edges.shape == sketch.edges.shape]
        if others:
            best[label] = max((sketch.fit(sketches[other].edges), other) for other in others)
    return best


def _find_outliers(cases: Mapping[Path, Alignment]) -> list[Path]:
    """Return the labels that fit as if by chance, where the others fit so steadily that no true one would."""
    if len(cases) < 4:
        return []
    fits = np.array([case.fit for case in cases.values()])
    perfect_fits = np.array([case.perfect_fit for case in cases.values()])
    usual = float(np.median(fits))
    if usual < _CLEAR_FIT + _CLEARLY_USUAL / math.sqrt(len(cases)):
        return []
    expected = np.minimum(usual, np.median(fits / perfect_fits) * perfect_fits)
    # True fits differ from case to case by a factor, and chance adds a little to each.
    variation = max(_DEVIATION_PER_MAD * float(np.median(np.abs(fits - usual))) / usual, 0.12)
    deviations = 4 * (1 + 2 / len(cases))  # few cases tell the variation poorly
    least = expected * math.exp(-deviations * variation) - _FIT_NOISE
    return list(compress(cases, fits < np.minimum(least, _CHANCE_FIT)))
