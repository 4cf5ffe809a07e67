"""Finds the images and labels that a PyTC configuration names."""

from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from segwright.data.case import Case, Dataset, require_plain_name
from segwright.data.description import Description
from segwright.data.layouts.inputs import expand_inputs
from segwright.errors import InputError
from segwright.interop.pytc.keys import Keys
from segwright.volumes.formats.names import exists, stem

_ROLES = ("IMAGE_NAME", "LABEL_NAME", "VALID_MASK_NAME")
_KEYS = [f"DATASET.{prefix}{role}" for prefix in ("", "VAL_") for role in _ROLES]


@dataclass(frozen=True)
class DatasetFiles:
    """The keys of a configuration that name its training data. Each value is file names joined by `@`."""

    keys: dict[str, str]

    def dataset(self, root: Path) -> Dataset:
        """Return the named cases. `root` is the folder that replaces INPUT_PATH, or that contains it."""
        training = self._rows(root, "")
        rows = training + self._rows(root, "VAL_")
        if not training:
            raise InputError("The configuration names no image to train on. Give DATASET.IMAGE_NAME.")
        counts = Counter(stem(image) for image, _, _ in rows)
        cases = {}
        for number, (image, label, _) in enumerate(rows):
            name = stem(image) if counts[stem(image)] == 1 else f"{stem(image)}_{number}"
            require_plain_name(name, image)
            cases[name] = Case(name, (image,), label)
        valid = {label: mask for _, label, mask in rows if mask}
        return Dataset(root, cases, Description().add_valid_masks(valid), {}, held_out=tuple(cases)[len(training) :])

    def _rows(self, root: Path, prefix: str) -> list[tuple[Path, Path, Path | None]]:
        keys = [f"DATASET.{prefix}{role}" for role in _ROLES]
        subfolder = self.keys.get("DATASET.INPUT_PATH", "")
        images, labels, masks = [find_files(root, subfolder, self.keys.get(key, ""), key) for key in keys]
        for key, found in ((keys[1], labels), (keys[2], masks or images)):
            if len(found) != len(images):
                raise InputError(f"{key} names {len(found)} file(s), and {keys[0]} {len(images)}. Give one for each.")
        return list(zip_longest(images, labels, masks))


def translate_files(keys: Keys) -> DatasetFiles | None:
    """Return the training data that a configuration names, if it names any."""
    names = {key: take_names(keys, key) for key in _KEYS if take_names(keys, key)}
    folder = keys.take("DATASET.INPUT_PATH", str)
    if names and folder:
        names["DATASET.INPUT_PATH"] = folder
    return DatasetFiles(names) if names else None


def take_names(keys: Keys, key: str) -> str:
    """Return the file names under a key, joined by `@`."""
    names = keys.take(key, str | list[str], "")
    return names if isinstance(names, str) else "@".join(names)


def find_files(root: Path, subfolder: str, names: str, key: str) -> list[Path]:
    """Return the files with these names, in `root` or its sub-folder. `train/*.png` stands for a stack of slices."""
    found = []
    for name in filter(None, names.split("@")):
        paths = [folder / name for folder in (root / subfolder, root)]
        paths = [path.parent if path.name in ("*.png", "*.tif", "*.tiff") else path for path in paths]
        path = next(filter(exists, paths), None)
        if path is None:
            raise InputError(f"{paths[-1]}: does not exist, but {key} names it. Give the folder that holds it.")
        found += expand_inputs([path])
    return found
