"""A point for each object: from a table, a dot image, the centres of boxes, or the centroids of a mask's objects."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segwright.data.annotations import Annotations, Points, find_points
from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.layouts.annotation_files import build_dataset, find_annotations
from segwright.errors import Faults, InputError
from segwright.tasks.detect.labels import BoxLabels
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_RAY_VOXELS = 32
_MAX_POINTS_MEASURED = 300


@dataclass(frozen=True)
class PointFacts:
    """One case's point names, and whether the points came from a mask of the objects' outlines."""

    names: tuple[str, ...]
    is_outlined: bool


class PointLabels(BoxLabels):
    """The label is `Points`, or boxes whose centres are used as points. All objects have the same class."""

    numbers_objects = True
    heading = "Points"

    def find(self, data: Path, target: str | None, faults: Faults) -> Dataset | None:
        annotations = find_annotations(data, faults)
        return build_dataset(data, annotations, faults) if annotations else None

    def describe(self, dataset: Dataset) -> Description:
        if dataset.description.ignore is not None:
            raise InputError(f"{dataset.root}: has an ignore label or valid masks, but counting needs whole images.")
        return replace(dataset.description.merge_classes(), classes={"objects": (1,)})

    def read(self, case: Case, mask: Volume | None, description: Description) -> Annotations:
        return super().read(case, mask, description) if mask is None else find_points(mask.array[0])

    def to_mask(self, label: Annotations, image: Volume, description: Description) -> Volume:
        if isinstance(label, Points) and label.mask is not None:
            return image.holding((label.mask != 0).view(np.uint8)[None])
        return image.holding(_draw_balls(label.centres, image)[None])

    def measure(self, label: Annotations) -> PointFacts:
        return PointFacts(label.names, isinstance(label, Points) and label.mask is not None)


def _draw_balls(centres: Array, image: Volume) -> Array:
    """Return a mask with a ball at each point, as large as the objects that the points lie on."""
    mask = np.zeros(image.shape, np.uint8)
    if not len(centres):
        return mask
    last = np.array(image.shape) - 1
    points = np.minimum(centres.astype(int), last)
    steps = np.where(last > 0, np.array(image.spacing), np.inf)
    steps /= steps.min()
    radius = _estimate_radius(points, image, steps)
    reach = (radius / steps).astype(int)
    offsets = np.argwhere(np.ones(2 * reach + 1)) - reach
    for offset in offsets[np.linalg.norm(offsets * np.nan_to_num(steps, posinf=0), axis=1) <= radius]:
        mask[tuple((points + offset).clip(0, last).T)] = 1
    return mask


def _estimate_radius(points: Array, image: Volume, steps: Array) -> float:
    """Return the radius at which mean contrast around the points halves, capped at half the neighbour distance."""
    from scipy.spatial import KDTree  # SciPy is slow to import

    sample = points[:: len(points) // _MAX_POINTS_MEASURED + 1]
    last = np.array(image.shape) - 1
    half = _RAY_VOXELS // 2
    directions = np.eye(len(last), dtype=int)[steps < 1.5]
    rays = sample[:, None, None] + np.concatenate([directions, -directions])[:, None] * np.arange(_RAY_VOXELS)[:, None]
    profile = image.array[:, *np.moveaxis(rays.clip(0, last), -1, 0)].mean((1, 2))
    contrast = np.linalg.norm(profile - profile[:, half:].mean(1, keepdims=True), axis=0)
    radius = float(np.flatnonzero(contrast >= contrast[:half].max() / 2).clip(max=half).max() + 0.5)
    scaled = points * np.nan_to_num(steps, posinf=0)
    distance = np.median(KDTree(scaled).query(scaled, [2])[0]) if len(points) > 1 else np.inf
    return max(min(radius, distance / 2), 1)
