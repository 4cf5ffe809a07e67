"""Measure each class of a predicted mask, for `volumes.csv`."""

import numpy as np
import scipy

from segwright.inference.model import Model
from segwright.inference.preprocessor import LoadedImage
from segwright.metrics.scores import find_bounding_boxes, measure_voxel_ml
from segwright.reports.tables import escape_formula
from segwright.volumes.box import Box, bounding_box
from segwright.volumes.frames import as_frame
from segwright.volumes.volume import Volume


def list_volume_columns(model: Model) -> list[str]:
    """Return the table's header. With several channels, each has its mean intensity."""
    count = model.preprocessor.channels
    names = next(iter(model.preprocessor.channel_namings), range(count))
    means = [f"mean_intensity_{name}" for name in names] if count > 1 else ["mean_intensity"]
    return ["case", "class", "ml", "voxels", "pieces", *means, "frame"]


def measure_classes(case: str, image: LoadedImage, mask: Volume, model: Model) -> list[list[str]]:
    """Return a row for each class. A time series has one for each frame, which counts from 0."""
    frames = model.preprocessor.list_frames(mask)
    if not frames:
        return [[*row, "0"] for row in _measure_volume(case, image.volume, mask, model)]
    rows = []
    for index, box in enumerate(frames):
        measured = _measure_volume(case, image.crop(box), as_frame(mask.cropped(box), 3), model)
        rows += [[*row, str(index)] for row in measured]
    return rows


def _measure_volume(case: str, image: Volume, mask: Volume, model: Model) -> list[list[str]]:
    """Return a row for each class. Voxels that share a corner are one piece, and intensities are the file's own."""
    structures = model.labels.structures
    channels = image.array[: model.preprocessor.channels]
    voxel_ml = measure_voxel_ml(mask)
    rows = []
    for structure, extent in zip(structures, find_bounding_boxes(structures, [mask.array[0]]), strict=True):
        inside = structure.within(mask.array[0][extent])
        box = (bounding_box(inside) or Box.of((1,) * inside.ndim)).slices
        inside = inside[box]
        voxels = int(np.count_nonzero(inside))
        pieces = scipy.ndimage.label(inside, np.ones((3,) * inside.ndim))[1]
        sums = [channel[extent][box].sum(where=inside, dtype=np.float64) for channel in channels]
        means = [f"{total / voxels:.6g}" if voxels else "" for total in sums]
        ml = "" if voxel_ml is None else f"{voxels * voxel_ml:.6g}"
        rows.append([escape_formula(case), escape_formula(structure.name), ml, str(voxels), str(pieces), *means])
    return rows
