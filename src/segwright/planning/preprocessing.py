"""Choose the grids between which an image is resampled for a plan."""

import numpy as np

from segwright.planning.plan import DataProfile, Plan
from segwright.preprocessing.inverse import Grids, require_dims
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.volume import Volume


def choose_grids(image: Volume, plan: Plan, data: DataProfile, name: object) -> Grids:
    """Return the orientation and the voxel sizes with which an image goes to the network. Only its header is read."""
    image = data.reading.resolve_spacing(image, name)
    require_dims(image, data.dims, name)
    orientation = canonical_orientation(image, data.dims)
    spacing = data.assumed_spacing
    if image.unit == data.unit == "mm":
        spacing = tuple(image.spacing[axis] for axis in orientation.order)
    if not plan.planning.whole_images:
        return Grids(orientation, spacing, plan.target_spacing)
    target = tuple(np.multiply(spacing, orientation.shape) / plan.patch)
    return Grids(orientation, spacing, target, plan.patch if plan.preprocessing == "robust" else None)
