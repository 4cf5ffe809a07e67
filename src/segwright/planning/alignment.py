"""Measure how well a label's outlines follow the edges in its image.

The measure is that of normalised gradient fields (Haber and Modersitzki 2006), taken on thumbnails: it is high where
an outline runs along an edge, whichever side is brighter. A *fit* is that measure as a z-score among all shifts of the
label, so it has mean 0 and standard deviation 1 for a label that is unrelated to the image.
"""

import math
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
import scipy
import torch
from torch.nn.functional import interpolate

from segwright.volumes.box import Array, Shape

_CERTAIN_FIT = 7  # a fit that no label reaches on another case's image, however alike the anatomy
_MAX_OUTLINE_POINTS = 1500


@dataclass(frozen=True)
class Sketch:
    """A case's outlines and edges in its thumbnail. They are kept to test the label against other cases' images."""

    points: Array
    normals: Array
    """Shape (axes, points), like `points`. A normal's squared length is the weight of its point."""
    edges: Array
    chance_mean: float
    chance_deviation: float

    def fit(self, edges: Array) -> float:
        """Return the fit of the outlines to an edge map with the same shape as `self.edges`."""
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
    """The fit if a sharp edge ran along the whole outline. It is low for a small or simple shape."""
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
    """Return how well a mask of class indices fits its channels-first image, or None without edges or outlines."""
    grid = _thumbnail_grid(indices.shape)
    points, normals = _find_outline(indices, ignored, grid)
    edges = _find_edges(image, grid) if points.shape[1] >= 10 else None
    if edges is None:
        return None
    outlines = np.zeros_like(edges)
    outlines[:, *points] = _orientations(normals[:, None])
    fft = scipy.fft  # loaded on first use, since prediction needs none of it
    lengths = np.array([fft.next_fast_len(length) for length in grid])
    by_shift = fft.irfftn((fft.rfftn(outlines, lengths).conj() * fft.rfftn(edges, lengths)).sum(0), lengths)
    # Shifts onto uniform regions, such as the air around a body, would understate the deviation of chance fits.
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
    """Return a float32 subsample with about `per_cell` voxels per grid cell along each axis, to save time."""
    steps = [max(length // (per_cell * cells), 1) for length, cells in zip(channels.shape[1:], grid, strict=True)]
    return channels[:, *(slice(step // 2, None, step) for step in steps)].astype(np.float32, order="C")


def shrink(channels: Array, grid: Shape) -> Array:
    """Return the mean of each cell of a grid, shaped (channels, *grid)."""
    return interpolate(torch.from_numpy(channels)[None], grid, mode="area")[0].numpy()


def _thumbnail_gradients(channels: Array, grid: Shape) -> Array:
    """Return the thumbnail's gradients, shaped (axes, channels, *grid)."""
    channels = shrink(channels, grid)
    flat = np.zeros_like(channels)
    return np.stack([np.gradient(channels, axis=axis) if length > 1 else flat for axis, length in enumerate(grid, 1)])


def _orientations(gradients: Array) -> Array:
    """Return the traceless structure tensor of gradients shaped (axes, channels, ...), as (components, ...).

    The dot product of two such tensors is greatest where the gradients are parallel, and 0 on average.
    """
    dims = len(gradients)
    isotropic = np.square(gradients).sum((0, 1)) / dims
    components = []
    for first, second in combinations_with_replacement(range(dims), 2):
        product = (gradients[first] * gradients[second]).sum(0)
        components.append(product - isotropic if first == second else product * math.sqrt(2))
    return np.stack(components)


def _find_edges(image: Array, grid: Shape) -> Array | None:
    """Return the orientations of the image's edges. Edges well above the median strength get equal weight."""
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
    if len(chosen) > _MAX_OUTLINE_POINTS:
        chosen = np.random.default_rng(0).choice(chosen, _MAX_OUTLINE_POINTS, replace=False)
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
