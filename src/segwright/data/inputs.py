"""The cases among the files, folders and tables that are given to `predict`."""

import glob
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from segwright.data.case_folders import CaseFolder, images_to_predict, is_case_folder, mask_folder
from segwright.data.case_table import is_table, listed_images, lists_files
from segwright.data.channel_files import in_named_order, warn_of_other_modalities
from segwright.data.class_folders import without_masks
from segwright.data.layout import image_and_label_folders
from segwright.data.naming import PART_OF_DATASET, by_stem, entries_in, in_channel_order, nothing_in, split_channel
from segwright.data.passed_over import GIVE_A_TABLE, folders_below, holds_images, warn_of_passed_over
from segwright.errors import Faults, InputError, format_list
from segwright.storage.origins import holds_predictions
from segwright.storage.text import read_text
from segwright.volumes.formats import read
from segwright.volumes.formats.names import exists, headers_only, image_files, is_collection, stem, subfolders
from segwright.volumes.formats.slices import is_stack

Cases = dict[str, tuple[Path, ...]]
_MOST_LIST_BYTES = 2**26
log = logging.getLogger(__name__)


def group_inputs(
    inputs: Iterable[Path],
    channels: int,
    faults: Faults,
    *,
    volumes: bool = False,
    out: Path | None = None,
    namings: Sequence[Sequence[str]] = (),
) -> Cases:
    """For a model of that many channels. If it takes `volumes`, a folder of slices is one case, and otherwise many.

    What spoils only one case goes to `faults`. No folder of predictions within an input is one, nor is `out`.
    `namings` are the lists of names that the model knows its channels by.
    """
    namings = namings or [[str(index) for index in range(channels)]]
    folders: list[Path] = []
    files: list[Path] = []
    found: list[Cases] = []
    for path in headers_only(list(inputs)):
        with faults.noting():
            if not exists(path):
                raise InputError(f"{path}: does not exist. Check the path.")
            if is_table(path):
                found.append(listed_images(path, faults))
            elif not is_collection(path):
                files.append(path)
            elif _is_known_by_table(path):
                log.info("%s: its cases are those in cases.csv.", path)
                found.append(listed_images(path / "cases.csv", faults))
                continue
            elif volumes and image_files(path) and is_stack(path):
                log.info("%s: its %d files are taken as the slices of one volume.", path, len(image_files(path)))
                files.append(path)
            elif mask_folder(path) and not image_and_label_folders(path) and len(images := image_files(path)) == 1:
                found.append({stem(path): (images[0],)})
            elif is_case_folder(path, names := _naming_in(path, namings)) and (own := _images_in(path, names)):
                found.append({stem(path): own})
            else:
                entries, nested = _in_folder(path, volumes, out, namings, faults)
                files += entries
                found.append(nested)
            if is_collection(path):
                folders.append(path)
    cases: Cases = {}
    for part in (*found, _by_channel(by_stem(files), channels, faults)):
        if both := [name for name in part if name in cases and cases[name] != part[name]]:
            paths = cases[both[0]][0], part[both[0]][0]
            raise InputError(f"{paths[0]} and {paths[1]}: both are the case '{both[0]}'. Rename or remove one.")
        cases |= part
    for folder in folders:
        warn_of_passed_over(folder, (path for paths in cases.values() for path in paths), out, faults)
    warn_of_other_modalities(cases.values(), namings[0])
    return {name: in_named_order(paths, *namings) for name, paths in sorted(cases.items())}


def _is_known_by_table(folder: Path) -> bool:
    """Whether its cases.csv lists the images, which lie in folders of several cases."""
    listed: Cases = {}
    with Faults().noting():  # a table that cannot be read is not needed
        if not image_files(folder) and lists_files(folder / "cases.csv"):
            listed = listed_images(folder / "cases.csv", Faults())
    return len({paths[0].parent for paths in listed.values()}) < len(listed)


def _naming_in(folder: Path, namings: Sequence[Sequence[str]]) -> Sequence[str]:
    """The names of the channels that the folder has a file for, or else the first."""
    return next(filter(CaseFolder.of(folder).channels, namings), namings[0]) if len(namings) > 1 else namings[0]


def _images_in(folder: Path, names: Sequence[str]) -> tuple[Path, ...] | None:
    """The files of the case in that folder. A model of one channel takes the image with its name, among others."""
    if len(names) == 1 and not names[0].isdecimal():
        case = CaseFolder.of(folder)
        if len(case.images) > 1 and (named := case.channels(names)):
            others = [path.name for path in case.images if path not in named]
            log.info("%s: the model has no channel for %s.", folder, format_list(others))
            return named
    return images_to_predict(folder, names)


def _in_folder(
    folder: Path, volumes: bool, out: Path | None, namings: Sequence[Sequence[str]], faults: Faults
) -> tuple[list[Path], Cases]:
    """Its files and stacks, and the cases that have a folder of their own, as in BraTS and TotalSegmentator."""
    nested: Cases = {}
    files = image_files(folder)
    is_flat = bool(files)
    earlier_faults = len(faults)
    for inner in subfolders(folder):
        if (out and inner.resolve() == out.resolve()) or PART_OF_DATASET.fullmatch(inner.name):
            continue
        if holds_predictions(inner):
            continue
        if volumes and is_stack(inner):
            files.append(inner)
            continue
        with faults.noting():
            if not is_flat and (own := _images_in(inner, _naming_in(inner, namings))):
                nested[stem(inner)] = own
    if files or nested or len(faults) > earlier_faults:
        return files, nested
    others = [inner.relative_to(folder) for inner in folders_below(folder, out) if holds_images(inner)]
    if not others or any(PART_OF_DATASET.fullmatch(inner.parts[0]) for inner in others):
        raise nothing_in(folder)
    raise InputError(
        f"{folder}: its images lie in folders that are not one case each directly in it: {format_list(others)}. If each "
        f"file is a case, predict each such folder into a folder of its own. Or {GIVE_A_TABLE}"
    )


def _by_channel(named: dict[str, Path], channels: int, faults: Faults) -> Cases:
    families: dict[str, dict[int, Path]] = defaultdict(dict)
    cases: Cases = {}
    for name, path in named.items():
        base, index = split_channel(name)
        if index is None or base in named:
            cases[name] = (path,)
        else:
            families[base][index] = path
    for base, numbered in families.items():
        with faults.noting():
            if list(numbered) == [0]:
                cases[base] = (numbered[0],)
            elif channels > 1 and 0 in numbered and _are_channels(numbered.values(), channels):
                cases[base] = in_channel_order(base, numbered)
            else:  # serial numbers, not channels
                cases |= {stem(path): (path,) for path in numbered.values()}
    return cases


def _are_channels(paths: Iterable[Path], channels: int) -> bool:
    for path in paths:
        with Faults().noting():  # a damaged file is met again when its case has its turn
            return read(path).channels < channels
    return True


def expanded(inputs: Iterable[Path]) -> list[Path]:
    """With each text file as the paths on its lines, each pattern as its matches, and names joined by `@` apart."""
    paths = []
    for path in inputs:
        if path.suffix.lower() == ".txt" and path.is_file():
            lines = [line.strip().strip('"') for line in read_text(path, _MOST_LIST_BYTES).splitlines() if line.strip()]
            if not lines:
                raise InputError(f"{path}: lists no image. Give one path on each line.")
            paths += [beside if exists(beside := path.parent / line) else Path(line) for line in lines]
        elif exists(path):
            paths.append(path)
        elif "@" in str(path):
            first, *others = map(Path, filter(None, str(path).split("@")))
            paths += [first, *(other if exists(other) else first.parent / other for other in others)]
        else:
            paths += map(Path, sorted(glob.glob(str(path))) or [str(path)])  # noqa: PTH207
    return paths


def holds_classes(folder: Path, *, volumes: bool) -> bool:
    """Whether all its images lie in folders of several cases."""
    inner = subfolders(folder) if is_collection(folder) and not image_files(folder) else []
    if any(PART_OF_DATASET.fullmatch(path.name) for path in inner):
        return False
    return any(len(image_files(p)) + len(subfolders(p)) > 1 and not (volumes and is_stack(p)) for p in inner)


def in_class_folders(root: Path, faults: Faults) -> tuple[Cases, dict[str, Path]]:
    """The cases in the folders within, and the folder of each. Where names recur, they begin with their folder's."""
    found = [
        (folder, name, path)
        for folder in subfolders(root)
        if image_files(folder) or subfolders(folder)
        for name, path in by_stem(without_masks(entries_in(folder)), faults).items()
    ]
    recurs = len({name for _, name, _ in found}) < len(found)
    named = {f"{folder.name}_{name}" if recurs else name: (folder, path) for folder, name, path in found}
    return {name: (path,) for name, (_, path) in named.items()}, {name: folder for name, (folder, _) in named.items()}
