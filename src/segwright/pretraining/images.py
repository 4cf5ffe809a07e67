"""Shrink and cache the images of pre-training, and cut random crops from them."""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from segwright.data.images.loading import is_grey, read_image
from segwright.networks.transformer import CHANNELS, Kind
from segwright.storage.atomic import atomic_write
from segwright.volumes.box import Array, Shape
from segwright.volumes.orientation import canonical_orientation

_MIN_CROP_AREA = 0.2
_MAX_ASPECT = 4 / 3
_CROPS_ACROSS_A_VOLUME = 3


def load_image(path: Path, size: Shape, cache: Path) -> Array:
    """Return an image standardised, and no finer than crops of that size need. It is cached when first asked for."""
    key = (str(path.resolve()), size, path.stat().st_mtime_ns if path.exists() else 0)
    file = cache / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.npy"
    if not file.exists():
        with atomic_write(file) as aside:
            np.save(aside, _preprocess(path, size).clamp(-1e4, 1e4).half().numpy())
    return np.load(file, mmap_mode="r")


def _preprocess(path: Path, size: Shape) -> Tensor:
    image = read_image([path])
    image = canonical_orientation(image, len(size)).apply(image)
    values = torch.from_numpy(image.array[: 1 if is_grey(image.array) else None].astype(np.float32, order="C"))
    if len(size) == 2:
        scale = min(max(np.divide(size, image.shape)) / math.sqrt(_MIN_CROP_AREA), 1)
        shape = [max(round(length * scale), 1) for length in image.shape]
    else:
        extent = np.multiply(image.shape, image.spacing)
        spacing = (extent / size).max() / _CROPS_ACROSS_A_VOLUME
        shape = np.rint(extent / np.maximum(image.spacing, spacing)).clip(1).astype(int).tolist()
    values = interpolate(values[None], shape, mode="area")[0]
    axes = tuple(range(1, values.ndim))
    return (values - values.mean(axes, keepdim=True)) / values.std(axes, correction=0, keepdim=True).clamp_min(1e-6)


def crop_image(image: Array, kind: Kind, size: Shape, rng: np.random.Generator | None) -> Tensor:
    """Return a random crop and flip, as (channels, *size), or without `rng` a whole picture or a volume's middle."""
    if len(image) != CHANNELS[kind]:  # then one channel stands for all
        channel = int(rng.integers(len(image))) if rng else 0
        image = image[channel : channel + 1]
    shape = np.array(image.shape[1:])
    sides = np.minimum(shape, size) if kind == "3d" else shape
    if rng and kind == "2d":
        aspect = _MAX_ASPECT ** rng.uniform(-1, 1)
        area = rng.uniform(_MIN_CROP_AREA, 1) * shape.prod()
        sides = np.rint(np.sqrt(area * np.array([aspect, 1 / aspect]))).clip(1, shape).astype(int)
    starts = rng.integers(shape - sides + 1) if rng else (shape - sides) // 2
    values = torch.from_numpy(np.array(image[:, *map(slice, starts, starts + sides)])).float()
    if kind == "2d":
        values = interpolate(values[None], size, mode="bicubic", antialias=True)[0]
    else:
        values = pad(values, [n for lack in (size - sides)[::-1].tolist() for n in (lack // 2, lack - lack // 2)])
    if rng and rng.random() < 0.5:
        values = values.flip([2] if kind == "2d" else [axis for axis in (1, 2, 3) if rng.random() < 0.5])
    return values.expand(CHANNELS[kind], *size)
