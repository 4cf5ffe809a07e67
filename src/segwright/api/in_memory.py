"""Cases that are given as arrays or images. They are written to a temporary folder, and read like any other data."""

import csv
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segwright.data.case import require_plain_name
from segwright.errors import InputError, format_list
from segwright.volumes.arrays import is_array, is_image, pair_volumes, to_volume
from segwright.volumes.formats.names import container, image_files, is_collection
from segwright.volumes.reading import read_label
from segwright.volumes.volume import Volume


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def are_paths(value: object) -> bool:
    """Return whether the value is a path, or a list of paths."""
    return is_path(value) or (isinstance(value, list | tuple) and all(map(is_path, value)))


def name_cases(cases: Any, argument: str) -> dict[str, Any]:
    """Return one image, a list or a dictionary by case name. A list's are called `case_000`, `case_001`, ..."""
    if isinstance(cases, list | tuple) or is_image(cases):
        cases = {f"case_{index:03}": case for index, case in enumerate([cases] if is_image(cases) else cases)}
    if not isinstance(cases, Mapping) or not cases:
        raise InputError(f"{argument} cannot be {cases!r:.60}. Give a path, or a list or a dictionary of images.")
    for name in cases:
        require_plain_name(str(name), argument)
    return {str(name): case for name, case in cases.items()}


def pair_cases(first: dict[str, Any], second: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both images of each case."""
    unpaired = sorted(first.keys() ^ second.keys())
    if unpaired:
        counts = f"There are {len(first)} of one and {len(second)} of the other"
        raise InputError(
            f"{counts}, so {format_list(unpaired)} has no partner. Give both in one order, or by one name."
        )
    return {name: (first[name], second[name]) for name in first}


@contextmanager
def store_training_data(data: object, labels: object) -> Iterator[Any]:
    """Yield the data as `train` and `check` take it from files."""
    if labels is None and are_paths(data):
        yield data
        return
    cases = name_cases(data, "data")
    if labels is not None:
        cases = pair_cases(cases, name_cases(labels, "labels"))
    if not all(isinstance(case, list | tuple) and len(case) == 2 for case in cases.values()):
        raise InputError("The images have no labels. Give those as labels=[...], or give pairs of image and label.")
    with TemporaryDirectory() as folder:
        rows = []
        for name, (image, label) in cases.items():
            channels = list(image) if isinstance(image, list | tuple) and image else [image]
            images = [
                _store_beside(each, label, Path(folder, "images", f"{name}_{n:04}")) for n, each in enumerate(channels)
            ]
            rows.append([name, _store_beside(label, channels[0], Path(folder, "labels", name)), *images])
        yield write_table(Path(folder), ["case", "label"], rows)


@contextmanager
def store_images(cases: Mapping[str, Volume]) -> Iterator[Path]:
    """Yield a table of the cases, as `predict` takes it."""
    with TemporaryDirectory() as folder:
        rows = [[name, _save(volume, Path(folder, "images", name))] for name, volume in cases.items()]
        yield write_table(Path(folder), ["case"], rows)


def store_masks(masks: object, partners: object, folder: Path) -> Path:
    """Return a path for one side of an evaluation. `partners` are the other side, which gives arrays their grid."""
    if is_path(masks):
        return Path(masks)  # type: ignore[arg-type]
    cases = name_cases(masks, folder.name)
    others = {} if is_path(partners) else name_cases(partners, "the other side")
    for name, (mask, partner) in (
        pair_cases(cases, others) if others else {n: (cases[n], None) for n in cases}
    ).items():
        if is_array(mask) and partner is None and _holds_placed_images(Path(partners)):  # type: ignore[arg-type]
            raise InputError(
                f"{name} is a bare array, so it is unclear how it lies in {partners}. Give it as an image."
            )
        mask = read_label(Path(mask)) if is_path(mask) else mask
        file = _store_beside(mask, mask if partner is None else partner, folder / name)
    return file if is_image(masks) and not others else folder


def _holds_placed_images(path: Path) -> bool:
    if not is_collection(path):
        return container(path).exists() and path.suffix != ".csv" and read_label(path).placed
    folders = (path, path / "labels", *sorted(path.glob("**/validation")))
    files = [file for folder in folders if folder.is_dir() for file in image_files(folder)]
    return not files or read_label(files[0]).placed


def _store_beside(image: Any, partner: Any, path: Path) -> Path:
    """Return an image's file. An array is saved on the grid of its `partner`, which is the case's other image."""
    if is_path(image):
        return Path(image).absolute()
    if not is_array(image):
        return _save(to_volume(image, path.name), path)
    partner = read_label(Path(partner)) if is_path(partner) else partner
    return _save(pair_volumes(image, partner, path.name)[0], path)


def _save(volume: Volume, path: Path) -> Path:
    path = path.with_name(path.name + (".nii" if volume.placed else ".tif"))
    volume.save(path)
    return path


def write_table(folder: Path, header: list[str], rows: list[list[Any]]) -> Path:
    """Write a table of cases. Each row has the cells of `header`, and then the case's image files."""
    channels = len(rows[0]) - len(header)
    if any(len(row) != len(rows[0]) for row in rows):
        raise InputError("The cases have different numbers of channels. Give each the same.")
    path = folder / "cases.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([[*header, *(f"image_{index}" for index in range(channels))], *rows])
    return path
