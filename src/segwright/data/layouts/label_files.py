"""Find annotation files and masks that are named after their images, in a folder of labels or among the images."""

from collections.abc import Collection, Mapping
from pathlib import Path

from segwright.data.layouts.mask_detection import find_paired_masks, is_named_like_mask, rename_after_images, strip_kind
from segwright.data.naming import LAYOUT_FOLDER, index_by_stem
from segwright.errors import InputError
from segwright.volumes.formats.names import image_files, outline_files, outline_format, stem, subfolders
from segwright.volumes.outlines import coco

_OUTLINE_FOLDERS = ("annotations", "rois")
_CELLPOSE_EXTRAS = ("_flows", "_dP", "_cp_output", "_outlines")


def list_outlines(folder: Path, masks: Collection[str] = ()) -> dict[str, Path]:
    """Return the annotation files in a folder and in its cases' folders, by name. A case's mask goes before them."""
    found = [pair for file in outline_files(folder) for pair in name_outlines(file, with_coco=not masks).items()]
    for inner in subfolders(folder):
        files = outline_files(inner)
        is_case = not (LAYOUT_FOLDER.fullmatch(inner.name) or inner.name.lower() in _OUTLINE_FOLDERS)
        if files and is_case and not image_files(inner) and (len(files) == 1 or outline_format(inner)):
            found.append((stem(inner), files[0] if len(files) == 1 else inner))
    taken = set(map(strip_kind, masks))
    outlines: dict[str, Path] = {}
    for name, path in found:
        if strip_kind(name) not in taken and outlines.setdefault(name, path) != path:
            raise InputError(f"{outlines[name]} and {path}: both are the label of '{name}'. Move one away.")
    return outlines


def name_outlines(file: Path, *, with_coco: bool = True) -> dict[str, Path]:
    """Return the label of each case in an annotation file. Only a COCO file can have several."""
    if outline_format(file) != "coco":
        return {stem(file): file}
    names = coco.list_images(file) if with_coco else []
    if len(names) == 1:
        return {stem(file) if names[0].startswith(f"{stem(file)}_") else names[0]: file}
    return {name: file / name for name in names}


def find_loose_labels(data: Path) -> tuple[dict[str, Path], dict[str, Path]] | None:
    """Return the images and the labels by name, if the labels lie among the images, or `data` is a COCO file."""
    root = data if data.is_dir() else data.parent
    if data.is_file() and root.name.lower() in (*_OUTLINE_FOLDERS, "labels"):
        root = root.parent
    folders = {path.name.lower(): path for path in subfolders(root)}
    folder = folders.get("images", root)
    files = index_by_stem((path for path in image_files(folder) if not stem(path).endswith(_CELLPOSE_EXTRAS)), [])
    masks = index_by_stem(find_paired_masks(list(files.values())))
    masks = masks or {name: path for name, path in files.items() if is_named_like_mask(name)}
    images = {name: path for name, path in files.items() if name not in masks}
    if not _pairs_up(masks, images):
        images = files
        masks = {}
    if not images:
        return None
    if data.is_file():
        return images, name_outlines(data)
    labels = dict(masks)
    for place in dict.fromkeys([folder, root, *filter(None, map(folders.get, _OUTLINE_FOLDERS))]):
        labels = list_outlines(place, masks) | labels
    return (images, labels) if _pairs_up(labels, images) else None


def _pairs_up(labels: Mapping[str, Path], images: Collection[str]) -> bool:
    return any(name in images or f"{name}_0000" in images for name in rename_after_images(labels, images))
