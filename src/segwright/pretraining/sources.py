"""A stage's data. Each sample has an id that does not depend on where its files lie."""

import hashlib
import logging
import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from segwright.data.case_folders import mask_folder
from segwright.data.images import is_grey, read_image
from segwright.data.naming import entries_in
from segwright.data.texts import is_text_file, read_records
from segwright.errors import Faults, InputError, format_list
from segwright.networks.transformer import CHANNELS, Kind
from segwright.randomness import generator
from segwright.storage.atomic import atomic_write
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats import read, sample_mark
from segwright.volumes.formats.names import ending, exists, format_name, image_files, is_collection, subfolders
from segwright.volumes.formats.slices import is_stack
from segwright.volumes.orientation import canonical, extent_dims

_HELD_OUT, _MOST_HELD_OUT = 0.1, 64
_LEAST_AREA, _WIDEST = 0.2, 4 / 3
_CROPS_ACROSS_A_VOLUME = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    name: str
    kind: Kind
    path: Path
    samples: Mapping[str, Path | str]
    """Files by their names within the place, or texts by their digests."""

    def held_out(self) -> list[str]:
        """The same for any seed, so that runs compare."""
        ids, count = sorted(self.samples), min(math.ceil(_HELD_OUT * len(self.samples)), _MOST_HELD_OUT)
        return sorted(ids[n] for n in generator(0, "held out").permutation(len(ids))[:count])

    def stand_in(self, key: str) -> str:
        """The next sample that is not held out."""
        ids = sorted(self.samples.keys() - {key, *self.held_out()}) or [key]
        return ids[bisect(ids, key) % len(ids)]

    def digest(self) -> str:
        sizes = [
            (key, value.stat().st_size) if isinstance(value, Path) and value.is_file() else key
            for key, value in self.samples.items()
        ]
        return hashlib.sha256(repr(sorted(sizes, key=str)).encode()).hexdigest()

    def checksums(self, ids: Sequence[str]) -> dict[str, str | None]:
        """That change with a sample's content. None for one that is not there."""
        found = {key: self.samples.get(key) for key in ids}
        return {key: _mark_of(value) if isinstance(value, Path) else value and key for key, value in found.items()}


def _mark_of(path: Path) -> str:
    try:
        return sample_mark(path)
    except InputError:
        return "damaged"


def open_source(name: str, place: Path, field: str | None, wanted: int | None = None) -> Source:
    """Only headers are read. `wanted` is the number of axes, which settles whether a folder is one volume."""
    if not exists(place):
        raise InputError(f"{place}: does not exist. If it has moved, give its new place.")
    if is_text_file(place):
        texts = read_records(place, field)[1].values()
        if all(ending(Path(text)) for text in texts):
            raise InputError(f"{place}: its field {field} names images, and holds no text. Give their folder.")
        return Source(name, "text", place, {hashlib.sha256(text.encode()).hexdigest()[:16]: text for text in texts})
    if field:
        raise InputError(f"{place}: is no text file, so it has no field {field}. Give a .txt, .csv or .jsonl file.")
    faults, dims = Faults(), dict[int, list[Path]]()
    root, files = _images_in(place, stacks=wanted != 2)
    if not wanted and (
        stacks := [path.name for path in files if is_collection(path) and format_name(path) == "slices"]
    ):
        log.warning(
            "%s: the folders %s are taken as volumes. If they hold separate pictures, add dims: 2.",
            place,
            format_list(stacks),
        )
    for path in files:
        with faults.noting():
            dims.setdefault(extent_dims(read(path)), []).append(path)
    faults.refuse()
    if len(dims) > 1:
        raise InputError(
            f"{place}: mixes 2D images ({format_list(p.name for p in dims[2])}) "
            f"with 3D ({format_list(p.name for p in dims[3])}). Give each kind a stage."
        )
    if wanted and wanted not in dims:
        raise InputError(f"{place}: holds no {wanted}D images. Correct dims, or leave it out.")
    return Source(name, "2d" if 2 in dims else "3d", place, {path.relative_to(root).as_posix(): path for path in files})


def _images_in(place: Path, *, stacks: bool) -> tuple[Path, list[Path]]:
    """Of a data set, only its images. Folders within are volumes if they are stacks, and otherwise searched."""
    if not is_collection(place):
        return place.parent, [place]
    place = next((path for path in subfolders(place) if path.name.lower() in ("images", "imagestr")), place)

    def within(path: Path) -> list[Path]:
        if not is_collection(path) or (stacks and is_stack(path)):
            return [path]
        return image_files(path) + [
            file for inner in subfolders(path) if inner != mask_folder(path) for file in within(inner)
        ]

    return place, [file for entry in entries_in(place) for file in within(entry)]


def cached_image(path: Path, kind: Kind, size: Shape, folder: Path) -> Array:
    """Standardised, and no finer than crops of that size need. It is made when it is first asked for."""
    stamp = (str(path.resolve()), size, path.stat().st_mtime_ns if path.exists() else 0)
    if not (file := folder / f"{hashlib.sha256(repr(stamp).encode()).hexdigest()[:24]}.npy").exists():
        with atomic_write(file) as aside:
            np.save(aside, _prepared(path, kind, size).clamp(-1e4, 1e4).half().numpy())
    return np.load(file, mmap_mode="r")


def _prepared(path: Path, kind: Kind, size: Shape) -> Tensor:
    image = read_image([path])
    image = canonical(image, len(size)).apply(image)
    values = torch.from_numpy(image.array[: 1 if is_grey(image.array) else None].astype(np.float32, order="C"))
    if kind == "2d":
        shrink = min(max(np.divide(size, image.shape)) / math.sqrt(_LEAST_AREA), 1)
        shape = [max(round(length * shrink), 1) for length in image.shape]
    else:
        extent = np.multiply(image.shape, image.spacing)
        side = (extent / size).max() / _CROPS_ACROSS_A_VOLUME
        shape = np.rint(extent / np.maximum(image.spacing, side)).clip(1).astype(int).tolist()
    values, space = interpolate(values[None], shape, mode="area")[0], tuple(range(1, values.ndim))
    return (values - values.mean(space, keepdim=True)) / values.std(space, correction=0, keepdim=True).clamp_min(1e-6)


def cropped(image: Array, kind: Kind, size: Shape, rng: np.random.Generator | None) -> Tensor:
    """A random crop and flip. Without a generator, a picture whole, and a volume's middle."""
    if len(image) != CHANNELS[kind]:  # then one channel stands for all
        first = int(rng.integers(len(image))) if rng else 0
        image = image[first : first + 1]
    shape = np.array(image.shape[1:])
    sides = np.minimum(shape, size) if kind == "3d" else shape
    if rng and kind == "2d":
        aspect = _WIDEST ** rng.uniform(-1, 1)
        sides = (
            np.rint(np.sqrt(rng.uniform(_LEAST_AREA, 1) * shape.prod() * np.array([aspect, 1 / aspect])))
            .clip(1, shape)
            .astype(int)
        )
    starts = rng.integers(shape - sides + 1) if rng else (shape - sides) // 2
    values = torch.from_numpy(np.array(image[:, *map(slice, starts, starts + sides)])).float()
    if kind == "2d":
        values = interpolate(values[None], size, mode="bicubic", antialias=True)[0]
        flips = [2] * bool(rng and rng.random() < 0.5)
    else:
        values = pad(values, [n for lack in (size - sides)[::-1].tolist() for n in (lack // 2, lack - lack // 2)])
        flips = [axis for axis in (1, 2, 3) if rng.random() < 0.5] if rng and rng.random() < 0.5 else []
    return values.flip(flips).expand(CHANNELS[kind], *size)
