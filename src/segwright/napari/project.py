"""The data set on disk that holds the strokes and the names of the classes.

In a layer 0 is unpainted, so each value there is one higher than in the files, where 0 is the background.
"""

import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import segwright
from segwright import InputError
from segwright.napari.view import View

BACKGROUND = 1
"""The background's value in a layer."""
_UNDRAWN = 65535  # what a layer's 0 wraps round to, so no class and no object can have it
_MAX_VOXELS = 2**29
_EXTENSION = re.compile(r"(\.ome|\.seg)?\.[a-z]\w*(\.gz)?$", re.IGNORECASE)


class Project:
    """A data set whose `dataset.json` points to a folder of images. Nothing is written until there is something new."""

    def __init__(self, given: Path, folder: Path | None = None) -> None:
        given = given.resolve()
        if not given.is_dir():
            raise InputError(f"{given}: is not a folder. Give a folder of images.")
        is_project = folder is None and (given / "dataset.json").exists() and (given / "scribbles").is_dir()
        self.folder = given if is_project else (folder or given.parent / f"{given.name}-strokes").resolve()
        self.image_folder = given
        self.classes = ["foreground"]
        self.objects = False
        self._keys: dict[str, object] = {}
        if (self.folder / "dataset.json").exists():
            self._read_description()
        elif self.has_strokes or any(self.folder.glob("[!.]*.*")) or (self.folder / "images").exists():
            raise InputError(f"{self.folder}: holds other files. Choose a new folder: segwright label IMAGES -o DATA")
        if self.image_folder != given and not is_project:
            raise InputError(f"{self.folder}: has the strokes of {self.image_folder}. Choose another folder with -o.")
        if (self.image_folder / "images").is_dir():
            raise InputError(f"{given}: is a data set. Give the folder of its images: {given / 'images'}")
        if self.folder.is_relative_to(self.image_folder):
            raise InputError(f"{self.folder}: lies among the images. Choose another folder with -o.")

    def _read_description(self) -> None:
        path = self.folder / "dataset.json"
        try:
            keys = json.loads(path.read_text("utf-8"))
            self.image_folder = (self.folder / keys["image_folder"]).resolve()
            self.objects = keys["objects"]
            labels = list(keys["labels"].items())
            self.classes = [name for name, _ in labels[1:-1]]
        except (ValueError, LookupError, TypeError, AttributeError):
            labels = None
        if labels != list(self._number_classes().items()):
            raise InputError(f"{path}: is not as `segwright label` writes it. Give IMAGES, and a new folder with -o.")
        self._keys = keys
        self.classes = self.classes or keys.get("classes") or ["foreground"]

    def _number_classes(self) -> dict[str, int]:
        names = ["background", *([] if self.objects else self.classes)]
        return {name: value for value, name in enumerate(names)} | {"ignore": _UNDRAWN}

    @property
    def has_strokes(self) -> bool:
        return bool(self.list_painted())

    def can_teach(self, sheet: "Sheet | None") -> bool:
        """Return whether there may be strokes on the background and on something else. Only `sheet` is looked into."""
        painted = self.list_painted()
        if sheet and painted == {name_case(sheet.path)}:
            return bool(sheet.strokes.max() > BACKGROUND and (self.objects or BACKGROUND in sheet.strokes))
        return bool(painted)

    def list_painted(self) -> set[str]:
        """Return the names of the cases that have strokes."""
        return {name_case(path) for path in self.folder.glob("scribbles/[!.]*")}

    def list_images(self) -> dict[str, Path]:
        """Return the images whose headers can be read, by the names of their cases."""
        images: dict[str, Path] = {}
        for path in sorted(self.image_folder.glob("[!.]*")):
            with suppress(InputError):
                segwright.read(path)
                images.setdefault(name_case(path), path)
        if not images:
            raise InputError(f"{self.image_folder}: has no image that can be read. Give the folder that holds them.")
        split = [name for name in images if name.endswith("_0000") and f"{name[:-1]}1" in images]
        if 3 * len(split) > len({name[:-5] for name in images}) > 1:
            raise InputError(f"{images[split[0]]}: is one of several channel files. Save each case as one file.")
        return images

    def describe(self, classes: list[str], objects: bool) -> None:
        """Save the names of the classes, and whether objects are painted in their place."""
        keys = [re.sub(r"[\s_]", "", name).casefold() for name in ["", "background", "bg", "ignore", *classes]]
        if len(set(keys)) < len(keys):
            raise InputError("Give each class a name of its own, other than background, bg and ignore.")
        self.classes = classes
        self.objects = objects
        self.write_description()

    def write_description(self) -> None:
        """Write `dataset.json`. The images' path is relative, so that both folders can be moved together."""
        images = self.image_folder
        with suppress(ValueError):  # on Windows, they may be on another drive
            images = Path(os.path.relpath(images, self.folder))
        keys = {"image_folder": images.as_posix(), "objects": self.objects, "labels": self._number_classes()}
        keys["classes"] = self.classes if self.objects else []  # kept for a return to classes
        (self.folder / "scribbles").mkdir(parents=True, exist_ok=True)
        aside = self.folder / ".dataset.json"
        aside.write_text(json.dumps(self._keys | keys, indent=2, ensure_ascii=False) + "\n", "utf-8")
        aside.replace(self.folder / "dataset.json")


class Sheet:
    """One image, and the strokes on it."""

    def __init__(self, project: Project, path: Path) -> None:
        image = segwright.read(path)
        if math.prod(image.shape) > _MAX_VOXELS:
            raise InputError(f"{path}: is too large to paint on. Paint on a few crops of it, and then predict it all.")
        self.project = project
        self.path = path
        self._shape = image.shape
        self.view = View(image)
        self.pixels = self.view.show_image()
        is_picture = len(image.shape) == 2 and path.suffix.lower() in (".png", ".jpg", ".jpeg", ".bmp", ".gif")
        extension = ".nii.gz" if image.placed else ".png" if is_picture else ".tif"
        existing = (file for file in project.folder.glob("scribbles/[!.]*") if name_case(file) == name_case(path))
        self._file = next(existing, project.folder / "scribbles" / f"{name_case(path)}{extension}")
        self._saved = self._read_strokes()
        self.strokes = self._saved.copy()

    def _read_strokes(self) -> NDArray[np.uint16]:
        if not self._file.exists():
            return self.view.show(np.zeros(self._shape, np.uint16))
        return self.view.show_mask(segwright.read(self._file)).astype(np.uint16) + 1

    def save(self) -> None:
        """Write what has changed, and keep what another window has saved. An image without strokes has no file."""
        if np.array_equal(self.strokes, self._saved):
            return
        strokes = self.strokes.astype(np.uint16)
        if not (self.project.folder / "dataset.json").exists():
            self.project.write_description()
        merged = np.where(strokes == self._saved, self._read_strokes(), strokes)
        if merged.any():
            self.view.store(merged - 1).save(self._file)
        else:
            self._file.unlink(missing_ok=True)
        self._saved = strokes


def name_case(path: Path) -> str:
    """Return the name by which an image and its strokes are paired."""
    is_plain_folder = path.is_dir() and path.suffix.lower() not in (".zarr", ".n5")
    return path.name if is_plain_folder else _EXTENSION.sub("", path.name)


def explain(error: BaseException) -> str:
    """Return an error as text for the user."""
    return str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
