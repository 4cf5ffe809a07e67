"""ITK's conventions: arrays that run from the slowest axis, and positions in LPS."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from segwright.volumes.box import Array
from segwright.volumes.orientation import LPS_TO_RAS


def ras_affine(image: Any, spacing: Sequence[float] | Array) -> Array:
    """Return the affine of a SimpleITK image or reader, given the spacing of all its axes. A 2D image lies at z = 0."""
    stored = image.GetDimension()
    dims = min(stored, 3)
    affine = np.eye(4)
    affine[:dims, :dims] = (np.reshape(image.GetDirection(), (stored, stored)) * spacing)[:dims, :dims]
    affine[:dims, 3] = image.GetOrigin()[:dims]
    return LPS_TO_RAS @ affine


def channels_first(values: Array, size: Sequence[int]) -> Array:
    """Return ITK's values with axes (channel, i, j[, k]). Further axes, and a pixel's vector, become channels."""
    array = values.reshape(math.prod(size[3:]), *size[:3][::-1], -1)
    return np.moveaxis(array, 0, -1).T.reshape(-1, *size[:3])
