"""Measure how well a label's outlines follow the edges in its image: as it lies, and if flipped or shifted.

The measure is that of normalised gradient fields (Haber and Modersitzki 2006), taken on thumbnails: it is high where
an outline runs along an edge, whichever side is brighter. A *fit* is that measure as a z-score among all shifts of the
label, so it is about 0, give or take 1, for a label that has nothing to do with the image.
"""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import torch
from scipy import fft
from torch.nn.functional import interpolate

from segwright.volumes.box import Array, Shape

_CERTAIN_FIT = 7  # a fit that no label reaches on another case's image, however alike the anatomy
_THUMBNAIL_VOXELS = {2: 128**2, 3: 48**3}
_SAMPLES_A_CELL = 3  # along each axis, so that a large image costs little
_LEAST_POINTS = 10
_MOST_POINTS = 1500
_LEAST_STEP = 0.02
_FULL_STEP = 0.5  # the central difference across a sharp outline


@dataclass(frozen=True)
class Outline:
    """Points on a label's outlines, in its thumbnail."""

    points: Array
    """Shape (axes, points)."""
    normals: Array
    """Shape (axes, points). The square of each one's length is that point's weight."""

    def agreement(self, edges: Array) -> float:
        return float((_orientations(self.normals[:, None]) * edges[:, *self.points]).sum())

    def transform(self, matrix: Array, grid: Shape) -> "Outline":
        centre = (np.array(grid)[:, None] - 1) / 2
        return Outline(np.rint(matrix @ (self.points - centre) + centre).astype(int), matrix @ self.normals)


@dataclass(frozen=True)
class Sketch:
    """What is kept of a case, to try its label on other cases' images and theirs on its own."""

    outline: Outline
    edges: Array
    chance_mean: float
    chance_deviation: float

    def fit(self, outline: Outline, edges: Array) -> float:
        """Return the fit of an outline like this case's, on edges like this case's."""
        return (outline.agreement(edges) - self.chance_mean) / self.chance_deviation


@dataclass(frozen=True)
class Alignment:
    """How well one label fits its image, as z-scores."""

    fit: float
    """The fit of the label as it lies."""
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


def measure_alignment(image: Array, indices: Array, ignored: int | None = None) -> Alignment | None:
    """Return how a mask of class indices fits its channels-first image, or None without edges or enough outline.

    The index `ignored` has no outline.
    """
    grid = _thumbnail_grid(indices.shape)
    outline = _find_outline(indices, ignored, grid)
    edges = _find_edges(image, grid) if outline.points.shape[1] >= _LEAST_POINTS else None
    if edges is None:
        return None
    by_shift = _agreement_by_shift(outline, edges)
    # Shifts onto flat parts, such as the air round a body, would make chance seem to vary less than it does.
    strength = np.square(edges).sum(0)
    deviation = float(by_shift.std() * np.sqrt(np.square(strength).mean()) / strength.mean())
    if deviation == 0:
        return None
    sketch = Sketch(outline, edges.astype(np.float16), float(by_shift.mean()), deviation)
    fit = sketch.fit(outline, edges)

    lengths = np.array(by_shift.shape)
    peak = np.array(np.unravel_index(by_shift.argmax(), by_shift.shape))
    cell = np.divide(indices.shape, grid)
    shift = ((peak + lengths // 2) % lengths - lengths // 2) * cell
    return Alignment(
        fit=fit,
        perfect_fit=float(np.square(outline.normals).sum()) * (1 - 1 / len(grid)) / deviation,
        flipped_fits={
            change: sketch.fit(outline.transform(matrix, grid), edges)
            for change, matrix in _flips_and_rotations(indices.shape).items()
        },
        shift=tuple(np.rint(shift).astype(int).tolist()),
        shift_precision=float(cell.max()),
        shifted_fit=(float(by_shift.max()) - sketch.chance_mean) / deviation,
        sketch=sketch if fit < _CERTAIN_FIT else None,
    )


def _thumbnail_grid(shape: Shape) -> Shape:
    voxels = _THUMBNAIL_VOXELS[len(shape)]
    for kept, length in enumerate(sorted(shape)):
        side = round(voxels ** (1 / (len(shape) - kept)))
        if length > side:
            return tuple(min(each, side) for each in shape)
        voxels //= length
    return shape


def _subsample(channels: Array, grid: Shape) -> Array:
    """Return, as floats, every few voxels of an array that is much larger than the grid."""
    steps = [
        max(length // (_SAMPLES_A_CELL * cells), 1) for length, cells in zip(channels.shape[1:], grid, strict=True)
    ]
    return channels[:, *(slice(step // 2, None, step) for step in steps)].astype(np.float32, order="C")


def _thumbnail_gradients(channels: Array, grid: Shape) -> Array:
    """Return the shape (axes, channels, *grid)."""
    if channels.shape[1:] != grid:
        channels = interpolate(torch.from_numpy(channels)[None], grid, mode="area")[0].numpy()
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
    channels = _subsample(image, grid)
    spreads = channels.std(tuple(range(1, channels.ndim)), keepdims=True)
    gradients = _thumbnail_gradients(channels / np.where(spreads > 0, spreads, 1), grid)
    energy = np.square(gradients).sum((0, 1))
    if not energy.any():
        return None
    return _orientations(gradients / np.sqrt(energy + np.median(energy[energy > 0])))


def _find_outline(indices: Array, ignored: int | None, grid: Shape) -> Outline:
    classes = _subsample(indices[None], grid)
    if ignored is not None:
        classes[classes == ignored] = np.nan
    gradients = _thumbnail_gradients(classes, grid).reshape(len(grid), -1)
    gradients[np.isnan(gradients)] = 0
    steps = np.sqrt(np.square(gradients).sum(0))
    chosen = np.flatnonzero(steps > _LEAST_STEP)
    if len(chosen) > _MOST_POINTS:
        chosen = np.random.default_rng(0).choice(chosen, _MOST_POINTS, replace=False)
    weights = np.minimum(steps[chosen], _FULL_STEP)
    return Outline(np.array(np.unravel_index(chosen, grid)), gradients[:, chosen] / steps[chosen] * np.sqrt(weights))


def _agreement_by_shift(outline: Outline, edges: Array) -> Array:
    drawn = np.zeros_like(edges)
    drawn[:, *outline.points] = _orientations(outline.normals[:, None])
    lengths = [fft.next_fast_len(length) for length in edges.shape[1:]]
    return fft.irfftn((fft.rfftn(drawn, lengths).conj() * fft.rfftn(edges, lengths)).sum(0), lengths)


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
