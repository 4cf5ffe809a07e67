"""Telling a folder of one volume's slices from a folder of cases."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segwright.errors import InputError
from segwright.volumes.formats import read_file
from segwright.volumes.formats.names import format_name, image_files, innermost_folder, is_collection, stem
from segwright.volumes.formats.slices import is_numbered


def is_stack(path: Path) -> bool:
    """Return whether the path is a folder of single DICOM slices, or of 2D files that are named as slices are."""
    files = image_files(innermost_folder(path)) if is_collection(path) else []
    if not files:
        return False
    is_series = format_name(path) == "dicom"
    if not is_series and not is_numbered(files) and not _is_named_after_series(path, files):
        return False
    shapes = []
    for file in dict.fromkeys((*files[:2], files[len(files) // 2], files[-1])):
        with suppress(InputError):  # it is reported when the stack is read
            shapes.append(read_file(file).shape)
    return any(min(shape) == 1 for shape in shapes) if is_series else {len(shape) for shape in shapes} == {2}


def is_picture_stack(path: Path) -> bool:
    """Return whether the path is a stack of slices that is no DICOM series, so that only names give its order."""
    return is_collection(path) and format_name(path) == "slices" and is_stack(path)


def _is_named_after_series(folder: Path, files: Sequence[Path]) -> bool:
    """Return whether a folder in `labels/` holds pictures with the names of its case's DICOM files in `images/`."""
    if format_name(files[0]) not in ("picture", "tiff"):
        return False
    root = folder.absolute().parent.parent
    series = (root / images / folder.name for images in ("images", "imagesTr", "imagesTs", "Images"))
    dicom = next((path for path in series if is_collection(path) and format_name(path) == "dicom"), None)
    names = [stem(file) for file in image_files(innermost_folder(dicom))] if dicom else []
    return len(names) > 1 and any(name in stem(files[0]) for name in names)
