"""Find the classes that are always one piece, and how small a second piece must be to count as a mistake."""

import numpy as np

from segwright.planning.fingerprint import Fingerprint
from segwright.volumes.box import Array, bounding_box
from segwright.volumes.ids import compact_ids, count_voxels, label_components

_MAX_SPECK_VOXELS = 2  # a slip of the pen is no second piece
_MIN_CASES = 6
_MAX_FRACTION = 0.25
_MIN_FRACTION = 0.01


def find_divided_values(mask: Array) -> set[int]:
    """Return the values of a mask, apart from 0, that lie in several pieces."""
    box = bounding_box(mask != 0)
    if box is None:
        return set()
    values, indices = compact_ids(mask[box.slices])
    pieces = label_components(indices)
    owners = np.zeros(pieces.max() + 1, np.intp)
    owners[pieces] = indices
    counts = np.bincount(owners[count_voxels(pieces) > _MAX_SPECK_VOXELS], minlength=len(values))
    return set(values[1:][counts[1:] > 1].tolist())


def choose_stray_fractions(fingerprint: Fingerprint) -> list[float]:
    """Return for each class the fraction of its largest piece below which another piece is removed, or 0.

    It is half the ratio of the class's smallest and largest size, so a piece that is as large as any in the labels
    stays. A class that some label lacks or divides, as a lesion may be, keeps all its pieces.
    """
    labels = fingerprint.data.labels
    if fingerprint.unread or labels.regions or labels.ignore is not None or any(c.case.box for c in fingerprint.cases):
        return []
    fractions = []
    for structure in labels.structures:
        value = structure.values[0]
        cases = [case for case in fingerprint.cases if structure.is_among(case.case.drawn)]
        fraction = 0.0
        if len(cases) >= _MIN_CASES and all(value in case.values and value not in case.details for case in cases):
            sizes = [case.values[value].voxels * fingerprint.case_spacing(case).prod() for case in cases]
            fraction = round(float(min(min(sizes) / max(sizes) / 2, _MAX_FRACTION)), 3)
        fractions.append(fraction if fraction >= _MIN_FRACTION else 0.0)
    return fractions if any(fractions) and labels.values[0] == 0 else []
