"""Whether a label's outlines follow edges in its image. Those of a flipped, shifted or foreign label do not.

Points on the outlines are compared with the same points moved a little, by the step in intensity across them. The
evidence is how far the outlines' share of wins is from a half: 0 by chance, and at most 0.5. Fewer wins count as well,
since a line along a membrane, or a dot in a cell, lies where the image is level.
"""

from dataclasses import dataclass

import numpy as np

from segwright.volumes.box import Array

CLEAR = 0.1
"""Evidence that chance does not give."""

_TIMES_BETTER = 2.5
_BEYOND_DOUBT = 0.5 / _TIMES_BETTER
_POINTS = 1500
_LEAST_POINTS = 50
_ENOUGH_POINTS = 150
_LEAST_LENGTH = 8
_SHIFTS = (3, 9)
_VOXELS_A_STRIDE = 300  # a larger picture has softer edges, so it is walked in strides
_REACH = np.array([[-1.5], [-0.5], [0.5], [1.5]])


@dataclass(frozen=True)
class Alignment:
    evidence: float
    better: str | None
    """What would make the label fit clearly better, if anything: `flipped along x`."""
    is_rough: bool = False
    """From so short an outline that only a strong edge shows."""


def alignment(image: Array, indices: Array, ignored: int | None = None) -> Alignment | None:
    """`image` is channels first. None if there is too little outline to tell. The `ignored` index has none."""
    rng, last = np.random.default_rng(0), np.array(indices.shape)[:, None, None] - 1
    strides = np.maximum(last // _VOXELS_A_STRIDE, 1)
    if (points := _lines_across_outlines(indices, ignored, strides.ravel(), rng)).shape[2] < _LEAST_POINTS:
        return None
    shifts = rng.integers(*_SHIFTS, points[:, :1].shape) * rng.choice((-1, 1), points[:, :1].shape) * strides

    def step(lines: Array) -> Array:
        values = image[:, *lines.clip(0, last)].astype(np.float32)
        return np.abs(values[:, :2].sum(1) - values[:, 2:].sum(1))

    def leads(lines: Array) -> Array:
        leaves = ((lines + shifts < 0) | (lines + shifts > last)).any(1, keepdims=True)
        return np.sign(step(lines) - step(lines + np.where(leaves, -shifts, shifts))).mean(1) / 2

    if (evidence := float(np.abs(leads(points)).max())) > _BEYOND_DOUBT:
        return Alignment(evidence, None)
    others = {name: leads(lines).max() for name, lines in _changed(points, last).items()}
    best = max(others, key=others.__getitem__)
    needed = (
        max(CLEAR, _TIMES_BETTER * evidence) + 1 / points.shape[2] ** 0.5
    )  # the best of several is high by chance too
    return Alignment(evidence, best if others[best] > needed else None, points.shape[2] < _ENOUGH_POINTS)


def _lines_across_outlines(indices: Array, ignored: int | None, strides: Array, rng: np.random.Generator) -> Array:
    """Shape (axes, 4, lines): two voxels on each side of some faces between classes."""
    parts, most = [np.zeros((indices.ndim, len(_REACH), 0), int)], _POINTS // indices.ndim
    for axis in (axis for axis, length in enumerate(indices.shape) if length >= _LEAST_LENGTH):
        before, after = ((slice(None),) * axis + (span,) for span in (slice(-1), slice(1, None)))
        differs = indices[before] != indices[after]
        if ignored is not None:
            differs &= (indices[before] != ignored) & (indices[after] != ignored)
        faces = np.flatnonzero(differs)
        faces = faces if len(faces) <= most else rng.choice(faces, most, replace=False, shuffle=False)
        parts.append(np.repeat(np.array(np.unravel_index(faces, differs.shape))[:, None], len(_REACH), 1))
        parts[-1][axis] += np.ceil(_REACH * strides[axis]).astype(int)
    return np.concatenate(parts, 2)


def _changed(points: Array, last: Array) -> dict[str, Array]:
    """The ways in which converters commonly get a label wrong."""
    axes = np.arange(len(last))[:, None, None] - len(last)
    changed = {f"flipped along {'zyx'[a]}": np.where(axes == a, last - points, points) for a in axes.ravel()}
    changed["flipped along y and x"] = np.where(axes >= -2, last - points, points)
    if last[-2] == last[-1]:
        changed["transposed"] = points[[*range(len(last) - 2), -1, -2]]
    if len(last) == 3 and last[0] == last[2]:
        changed["given with x and z swapped"] = points[::-1]
    return changed
