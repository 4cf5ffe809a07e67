"""Find the axes that must not be mirrored, because position along them helps to distinguish the classes."""

import re

import numpy as np

from segwright.planning.fingerprint import Fingerprint
from segwright.volumes.box import Array

_MIN_CASES = 5
_MIN_OFFSET = 0.03  # as a fraction of the image's length
_STANDARD_ERRORS = 4
# A lesion may lie anywhere, and among many cases even its slight leaning to one side is significant.
_MAX_ORGAN_SPREAD = 0.1
_MIN_OFFSET_IN_SPREADS = 0.75


def find_directed_axes(fingerprint: Fingerprint) -> dict[int, str]:
    """Return the axes along which position says something about the class, each with the evidence."""
    structures = fingerprint.data.labels.structures
    centres = np.full((len(fingerprint.cases), len(structures), fingerprint.data.dims), np.nan)
    for row, case in zip(centres, fingerprint.cases, strict=True):
        for index, structure in enumerate(structures):
            parts = [case.values[value] for value in structure.values if value in case.values]
            if parts:
                centre = np.average([p.centre for p in parts], axis=0, weights=[p.voxels for p in parts])
                row[index] = (centre * case.shape - case.content.box.start) / case.content.box.shape  # in the crop

    directed = {}
    for axis in range(fingerprint.data.dims):
        positions = centres[..., axis]
        # The gap between two classes stays the same even where the field of view moves from case to case.
        gaps = _bias(positions[:, :, None] - positions[:, None, :], limit_in_few_cases=0.15)
        offsets = _bias(positions - 0.5)
        spreads = np.ma.masked_invalid(positions).std(0).filled(0)
        offsets[(spreads > _MAX_ORGAN_SPREAD) & (offsets < _MIN_OFFSET_IN_SPREADS * spreads)] = 0
        if gaps.any():
            first, second = np.unravel_index(gaps.argmax(), gaps.shape)
            directed[axis] = f"classes {structures[first].name} and {structures[second].name} usually lie in one order"
        elif offsets.any():
            directed[axis] = f"class {structures[offsets.argmax()].name} usually lies on the same side of the image"
    sided = [each.name for each in structures if re.search(r"(?i)left|right|(?<![a-z])[lr](?![a-z])", each.name)]
    if len(sided) > 1:
        directed[fingerprint.data.dims - 1] = f"{sided[0]} and {sided[1]} are named by side"
    return directed


def find_upright_axes(fingerprint: Fingerprint) -> dict[int, str]:
    """Return the axes along which the images are consistently asymmetric, each with the evidence."""
    thumbnails = np.array([case.thumbnail for case in fingerprint.cases])
    found = {}
    for axis in range(fingerprint.data.dims):
        asymmetry = (thumbnails - np.flip(thumbnails, axis + 1)).reshape(len(thumbnails), -1)
        # Each image's agreement with the mean of the others.
        agreement = (asymmetry * (asymmetry.sum(0) - asymmetry)).mean(1) / max(len(asymmetry) - 1, 1)
        if _bias(agreement[:, None]).any():
            found[axis] = "the images all face the same way"
    return found


def _bias(samples: Array, limit_in_few_cases: float = np.inf) -> Array:
    """Return the absolute mean over the first axis where it is significant, and 0 elsewhere. NaN is skipped."""
    counts = np.isfinite(samples).sum(0)
    mean = np.nansum(samples, 0) / np.maximum(counts, 1)
    error = np.sqrt(np.nansum((samples - mean) ** 2, 0) / np.maximum(counts * (counts - 1), 1))
    # With few cases chance cannot be ruled out, so only a wide gap counts, and only if the whole set is that small.
    limit = np.where(counts >= _MIN_CASES, np.maximum(_STANDARD_ERRORS * error, _MIN_OFFSET), np.inf)
    if len(samples) < _MIN_CASES:
        limit = np.full(mean.shape, limit_in_few_cases)
    return np.where(np.abs(mean) > limit, np.abs(mean), 0)
