"""Preprocess images as a plan says: choose each image's grids, and normalise chunks like their whole volumes."""

from functools import cache
from pathlib import Path

import numpy as np
from torch import Tensor

from segwright.data.case import Case
from segwright.planning.plan import DataProfile, Plan
from segwright.preprocessing import pipeline
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import Grids, InverseTransform, require_dims
from segwright.preprocessing.robust import ImageMeasurements, measure_image
from segwright.preprocessing.statistics import estimate_normalisation
from segwright.volumes.box import Box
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


class CasePreprocessor:
    """Preprocesses the images of training cases. A chunk is normalised as its whole volume would be.

    Each volume is measured once, so an instance is for one command, during which the files do not change.
    """

    def __init__(self, plan: Plan, data: DataProfile) -> None:
        self._plan = plan
        self._data = data
        self._measure_once = cache(self._measure_volume)

    def preprocess(self, image: Volume, case: Case) -> tuple[Tensor, InverseTransform]:
        """Return the case's image on the network's grid, shaped (channels, *space), and the inverse transform."""
        grids = choose_grids(image, self._plan, self._data, case.images[0])
        plan, measured = self._measure_once(case.images) if case.is_chunk else (self._plan, None)
        if measured:  # the volume's crop does not apply to a chunk
            whole = Box.of(grids.orientation.shape)
            measured = measured.model_copy(update={"content": (whole.start, whole.stop)})
        return pipeline.preprocess(image, grids, plan, case.images[0], measured)

    def _measure_volume(self, paths: tuple[Path, ...]) -> tuple[Plan, ImageMeasurements | None]:
        plan = self._plan
        files = ImageFiles(paths, len(self._data.channels), self._data.reading)
        if plan.preprocessing == "robust":
            return plan, measure_image(files.slab_reader(), files.shape, plan.normalisation, crop=plan.crop)
        return plan.model_copy(update={"normalisation": estimate_normalisation(files, plan.normalisation)}), None
