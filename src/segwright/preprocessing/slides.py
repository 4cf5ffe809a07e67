"""Survey a slide: where its tissue is, and a sample of that tissue, on which its intensities are measured."""

import math
from dataclasses import replace

import numpy as np
import scipy
import torch
from torch.nn import functional

from segwright.preprocessing.glass import CELL, SAMPLES, find_tissue
from segwright.preprocessing.image_files import ImageFiles
from segwright.randomness import generator
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box
from segwright.volumes.resampling import Resize
from segwright.volumes.slides import choose_level

_READ_SIDE = 1024
_SAMPLE_SIDE = 128
_SAMPLES_ACROSS = 16


def survey_slide(files: ImageFiles) -> Array:
    """Return which of the equal cells that cover the slide show tissue. Only a coarse level is read, if it has one."""
    cells = Blocks(files.shape, (CELL, CELL)).counts
    samples = tuple(SAMPLES * count for count in cells)
    least = tuple(math.ceil(length * SAMPLES / CELL) for length in files.shape)
    coarse = replace(files, level=choose_level(files.levels, least))
    resize = Resize(coarse.shape, samples)
    lows, highs = np.empty((2, files.channels, *cells), np.float32)
    side = max(_READ_SIDE * cells[0] // coarse.shape[0], 1)
    for box in Blocks(cells, (side, side)).boxes():
        sampled = Box(*(tuple(SAMPLES * n for n in corner) for corner in (box.start, box.stop)))
        values = coarse.read(resize.source(sampled))
        averaged = resize.piece(torch.from_numpy(np.array(values, np.float32, order="C")), sampled)
        highs[:, *box.slices] = functional.max_pool2d(averaged, SAMPLES).numpy()
        lows[:, *box.slices] = -functional.max_pool2d(-averaged, SAMPLES).numpy()
    return find_tissue(lows, highs, values.dtype)


def sample_tissue(files: ImageFiles, tissue: Array) -> Array:
    """Return a mosaic of patches from all over the tissue, channels first. It is the same size for any slide."""
    inner = scipy.ndimage.minimum_filter(tissue, 5)  # a patch at the edge of a section is partly glass
    tissue = inner if 2 * inner.sum() > tissue.sum() else tissue
    cells = np.argwhere(tissue if tissue.any() else ~tissue)
    count = _SAMPLES_ACROSS**2
    random = generator(0, "tissue")
    chosen = cells[((np.arange(count) + random.random(count)) * len(cells) / count).astype(int)]
    shape = np.minimum(files.shape, _SAMPLE_SIDE)
    centres = (chosen + 0.5) * files.shape / tissue.shape
    corners = (centres - shape / 2).astype(int).clip(0, files.shape - shape)
    patches = [files.read(Box.of(tuple(shape.tolist()), tuple(corner))) for corner in corners.tolist()]
    return np.block([patches[first : first + _SAMPLES_ACROSS] for first in range(0, count, _SAMPLES_ACROSS)])
