"""The images and labels that a configuration names."""

from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from segwright.data.case import Case, Dataset, require_plain
from segwright.data.description import Description
from segwright.data.inputs import expanded
from segwright.errors import InputError
from segwright.interop.pytc.keys import Keys
from segwright.volumes.formats.names import exists, stem

_ROLES = ("IMAGE_NAME", "LABEL_NAME", "VALID_MASK_NAME")
_KEYS = [f"DATASET.{side}{role}" for side in ("", "VAL_") for role in _ROLES]


@dataclass(frozen=True)
class Files:
    keys: dict[str, str]
    """Each holds names that are joined by `@`."""

    @staticmethod
    def of(keys: Keys) -> "Files | None":
        found = {key: joined for key in _KEYS if (joined := names_in(keys, key))}
        within = keys.take("DATASET.INPUT_PATH", str)
        return Files(found | ({"DATASET.INPUT_PATH": within} if within else {})) if found else None

    def dataset(self, root: Path) -> Dataset:
        """The names are looked for in `root`, which stands for INPUT_PATH, or holds it."""
        rows = [self._rows(root, side) for side in ("", "VAL_")]
        if not rows[0]:
            raise InputError("The configuration names no image to train on. Give DATASET.IMAGE_NAME.")
        names = [stem(row[0]) for side in rows for row in side]
        counts, cases, valid = Counter(names), {}, dict[Path, Path]()
        for number, (name, (image, label, mask)) in enumerate(zip(names, rows[0] + rows[1], strict=True)):
            name = name if counts[name] == 1 else f"{name}_{number}"
            require_plain(name, image)
            cases[name] = Case(name, (image,), label)
            valid |= {label: mask} if mask else {}
        return Dataset(root, cases, Description().with_valid_masks(valid), {}, held_out=tuple(cases)[len(rows[0]) :])

    def _rows(self, root: Path, side: str) -> list[tuple[Path, Path, Path | None]]:
        keys = [f"DATASET.{side}{role}" for role in _ROLES]
        within = self.keys.get("DATASET.INPUT_PATH", "")
        images, labels, masks = (located(root, within, self.keys.get(key, ""), key) for key in keys)
        for key, found in ((keys[1], labels), (keys[2], masks or images)):
            if len(found) != len(images):
                raise InputError(f"{key} names {len(found)} file(s), and {keys[0]} {len(images)}. Give one for each.")
        return list(zip_longest(images, labels, masks))


def names_in(keys: Keys, key: str) -> str:
    names = keys.take(key, str | list[str], "")
    return names if isinstance(names, str) else "@".join(names)


def located(root: Path, within: str, names: str, key: str) -> list[Path]:
    """A pattern, such as `train/*.png`, stands for its folder if that is a stack of slices."""
    found = []
    for name in filter(None, names.split("@")):
        places = [folder / name for folder in (root / within, root)]
        places = [place.parent if place.name in ("*.png", "*.tif", "*.tiff") else place for place in places]
        if (path := next(filter(exists, places), None)) is None:
            raise InputError(f"{places[-1]}: does not exist, but {key} names it. Give the folder that holds it.")
        found += expanded([path])
    return found
