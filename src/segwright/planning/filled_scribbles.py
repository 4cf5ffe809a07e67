"""Guess at the regions that strokes stand for. The planner needs the classes' thickness, and not the pen's."""

import numpy as np
import scipy

from segwright.data.scribbles import find_nearest_values
from segwright.volumes.box import Array, bounding_box
from segwright.volumes.volume import Volume


def fill_scribbles(image: Volume, mask: Array, ignore: int) -> Array:
    """Return a mask without ignored voxels, on the grid of an image in the networks' order.

    A voxel takes the value of its nearest stroke, unless an edge of the image lies between them. It is then 0.
    """
    from bioimage_cpp.segmentation import watershed

    filled = np.zeros_like(mask)
    box = bounding_box(mask != ignore)
    if box is None:
        return filled
    box = box.grown(tuple(length // 4 + 2 for length in box.shape)).clipped(mask.shape)
    strokes = mask[box.slices]
    is_drawn = strokes != ignore
    nearest = find_nearest_values(strokes, is_drawn, image.spacing)
    grey = image.read(box).mean(0, dtype=np.float32)
    edges = np.hypot(*np.gradient(scipy.ndimage.gaussian_filter(grey, 1, axes=(-2, -1)), axis=(-2, -1)))
    values, markers = np.unique(strokes[is_drawn], return_inverse=True)
    seeds = np.zeros(strokes.shape, np.uint32)
    seeds[is_drawn] = markers + 1
    flooded = values[watershed(edges, seeds) - 1]
    filled[box.slices] = np.where(nearest == flooded, nearest, 0)
    return filled
