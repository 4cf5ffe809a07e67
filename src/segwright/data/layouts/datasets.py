"""Find a data set's cases in whichever layout it has, and read the layouts with folders of images and of labels."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from segwright.data.case import Case, Dataset, FoundCases, require_plain_name
from segwright.data.description import Description, read_description
from segwright.data.labels.named_masks import detect_object_masks, name_classes, needs_grid
from segwright.data.labels.structure_grids import find_referenced_image
from segwright.data.layouts.archive import holds_structure_sets, read_archive
from segwright.data.layouts.bids import has_bids_labels, read_bids
from segwright.data.layouts.case_folders import find_case_folders, read_case_folders
from segwright.data.layouts.case_table import has_image_column, has_label_paths, is_table, read_table_cases
from segwright.data.layouts.dicom_series import scan_archive
from segwright.data.layouts.label_files import find_loose_labels, list_outlines
from segwright.data.layouts.mask_detection import rename_after_images, strip_kind
from segwright.data.naming import group_channels, index_by_stem, list_entries, order_numbered_channels, split_channel
from segwright.data.scribbles import FOLDER, read_scribble_keys
from segwright.data.table import read_groups
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.formats import CONTAINER_FORMATS
from segwright.volumes.formats.names import (
    CELLPOSE_ENDING,
    CELLPOSE_REFUSAL,
    exists,
    format_name,
    image_files,
    is_collection,
    is_dicom,
    outline_format,
    stem,
)
from segwright.volumes.structure_sets import is_structure_set

_FOLDER_PAIRS = (("images", "labels"), ("imagestr", "labelstr"), ("images", "masks"))
_LABEL_WORD = re.compile("(label|mask|seg|segmentation|gt)s?", re.IGNORECASE)


def find_dataset(
    data: Path,
    faults: Faults | None = None,
    *,
    object_masks: bool = True,
    learnt: Collection[str] = (),
    selection: Sequence[str] = (),
    scribbles: Path | None = None,
    prefers_scribbles: bool = False,
) -> Dataset:
    """Return the data set in a folder or a table. If `faults` is passed, invalid cases are added to it and skipped.

    `object_masks` allows a case's folder of masks to hold one file for each object, and not for each class.
    `learnt` are the classes of a run that is resumed, and `selection` is the setting `structures`. With
    `scribbles`, the labels in that folder count too.
    """
    errors = Faults() if faults is None else faults
    dataset = find_cases(data, errors, selection, scribbles, prefers_scribbles=prefers_scribbles)
    description = dataset.description
    labels = {name: case.label for name, case in dataset.cases.items()}
    if object_masks and not selection:
        with errors.collect():
            images = {case.label: case.images[0] for case in dataset.cases.values()}
            description = detect_object_masks(description, images)
    if dataset.cases:
        description = name_classes(description, labels.values(), errors, learnt, selection)
    with errors.collect():
        description = add_valid_masks(description, dataset.root, labels)
    if faults is None or not dataset.cases:
        errors.refuse()
    return apply_drawn_classes(replace(dataset, description=description))


def apply_drawn_classes(dataset: Dataset) -> Dataset:
    """Return the data set with the drawn classes of its description in its cases."""
    drawn = dataset.description.drawn
    return replace(dataset, cases={name: replace(case, drawn=drawn.get(name)) for name, case in dataset.cases.items()})


def find_cases(
    data: Path,
    faults: Faults,
    selection: Sequence[str] = (),
    scribbles: Path | None = None,
    *,
    prefers_scribbles: bool = False,
) -> Dataset:
    """Return the cases in a folder or a table, with a description that has only what the data set declares."""
    if not (is_table(data) or data.is_dir() or (data.is_file() and outline_format(data) == "coco")):
        raise InputError(f"{data}: is not a folder or a table. Give a folder that holds images/ and labels/.")
    root = data if data.is_dir() else data.parent
    description = Description()
    with faults.collect():
        description = read_description(root)
    if scribbles:
        found = _pair_scribbles(scribbles, faults, prefers_scribbles=prefers_scribbles)
    else:
        found, description = _read_layout(data, description, faults, selection)

    cases = {}
    grids = {}
    for name, case in sorted(found.cases.items()):
        with found.left_out.collect():
            if needs_grid(case.label):
                grids[case.label] = find_referenced_image(case.label, case.images)
            cases[name] = case
    if not cases:
        faults += found.left_out
    unlabelled = (*found.unlabelled, *(found.cases.keys() - cases.keys()))
    unknown = sorted(description.drawn.keys() - cases.keys() - {*unlabelled, *found.unlabelled_images})
    if unknown:
        log.warning("%s lists cases that have no files: %s.", root / "annotated.json", format_list(unknown))
    _check_label_paths(cases, faults)
    groups = found.groups or {}
    if found.groups is None:
        with faults.collect():
            groups = read_groups(root / "cases.csv", cases)
    groups = {name: group for name, group in groups.items() if name in cases}
    description = replace(description, grids=grids)
    dataset = Dataset(root, cases, description, groups, unlabelled=unlabelled, left_out=tuple(found.left_out))
    return replace(dataset, unlabelled_images=found.unlabelled_images)


def find_scribbles(data: Path, is_wanted: bool | None) -> Path | None:
    """Return `scribbles/` if it trains: where it is wanted, and by default if `labels/` lacks a case of it."""
    folder = _find_folders(data).get(FOLDER) if data.is_dir() else None
    folder = folder if folder and _find_scribbled_images(data) else None
    if is_wanted and not folder:
        raise InputError(f"{data}: has no folders images/ and scribbles/, which the setting scribbles is for.")
    dense = _list_dense_labels(data) if folder and is_wanted is None else {}
    if folder and dense and all(name in dense for name in rename_after_images(list_labels(folder, Faults()), dense)):
        log.info("%s trains on its dense labels. --set scribbles=true picks the scribbles.", data)
        return None
    return None if is_wanted is False else folder


def _list_dense_labels(root: Path) -> dict[str, Path]:
    folders = _find_folders(root)
    folder = folders.get("labels") or folders.get("masks")
    return list_labels(folder) if folder and any(folder.glob("[!.]*")) else {}


def _find_scribbled_images(root: Path) -> Path | None:
    """Return the folder that `dataset.json` names, or else `images/`."""
    named = read_scribble_keys(root).image_folder
    if named is None:
        return _find_folders(root).get("images")
    folder = (root / named).resolve()
    if not folder.is_dir():
        raise InputError(f"{root / 'dataset.json'}: its image_folder, {named}, is not a folder. Correct the path.")
    return folder


def _pair_scribbles(folder: Path, faults: Faults, *, prefers_scribbles: bool) -> FoundCases:
    """Return the cases that have scribbles, dense labels or both. Scribbles that are preferred are scored on those."""
    image_folder = _find_scribbled_images(folder.parent)
    assert image_folder
    images = index_by_stem(list_entries(image_folder), faults)
    sparse = rename_after_images(list_labels(folder, faults), images)
    dense = rename_after_images(_list_dense_labels(folder.parent), images)
    found = _pair(images, dense | sparse if prefers_scribbles else sparse | dense, folder.parent, faults)
    if dense and not dense.keys() >= found.cases.keys():
        count = sum(folder in case.label.parents for case in found.cases.values())
        log.info("%d case(s) train on scribbles, and %d on dense labels.", count, len(found.cases) - count)
    cases = {name: replace(case, dense_label=dense.get(name)) for name, case in found.cases.items()}
    return replace(found, cases=cases)


def _find_folders(root: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in root.iterdir() if path.is_dir()}


def _read_layout(
    data: Path, description: Description, faults: Faults, selection: Sequence[str]
) -> tuple[FoundCases, Description]:
    if is_table(data):
        return read_table_cases(data, description, faults)
    if data.is_file():
        loose = find_loose_labels(data)
        if not loose:
            raise InputError(f"{data}: has no images beside it. Put them in its folder, or in images/ there.")
        return _pair(*loose, data, faults), description
    if description.files:
        return FoundCases(_read_described_cases(data, description, faults)), description
    table = data / "cases.csv"
    folders = find_image_and_label_folders(data)
    if folders and not has_label_paths(table):
        if needs_references(*folders):
            return read_archive(*folders, description, selection)
        found = _pair_folders(*folders, faults)
        return replace(found, cases=_keep_listed(found.cases, description)), description
    if has_image_column(table):
        return read_table_cases(table, description, faults)
    if has_bids_labels(data):
        return read_bids(data, description, faults)
    case_folders = find_case_folders(data)
    loose = find_loose_labels(data)
    if loose and len(case_folders) < 2:
        return _pair(*loose, data, faults), description
    if all(is_dicom(mask) for folder in case_folders for mask in folder.masks) and holds_structure_sets(data):
        return read_archive(data, None, description, selection)
    if not case_folders:
        raise _unknown_layout_error(data)
    cases, description = read_case_folders(case_folders, description, faults)
    return FoundCases(cases), description


def holds_cases(folder: Path) -> bool:
    """Return whether a folder has images and masks in any layout but that of `images/` and `labels/`."""
    if has_label_paths(folder / "cases.csv") or read_description(folder).files or has_bids_labels(folder):
        return True
    if find_scribbles(folder, None) or find_case_folders(folder) or find_loose_labels(folder):
        return True
    return holds_structure_sets(folder) and bool(scan_archive(folder).series)


def needs_references(image_folder: Path, label_folder: Path) -> bool:
    """Return whether the labels are DICOM objects that are not named after the images."""
    if not all(map(is_dicom, image_files(label_folder))) or not holds_structure_sets(label_folder):
        return False
    faults = Faults()
    with faults.collect():
        if _pair_folders(image_folder, label_folder, faults).unlabelled_images:
            faults.append("Some images have no label of their name.")
    return bool(faults) and bool(scan_archive(image_folder).series)


def add_valid_masks(
    description: Description, root: Path, labels: Mapping[str, Path], *, strict: bool = True
) -> Description:
    """Return the description with the masks in `valid_masks/`. If `strict`, a mask without a label is an error."""
    folder = root / "valid_masks"
    if not folder.is_dir():
        return description
    masks = index_by_stem(list_entries(folder))
    stray = sorted(masks.keys() - labels.keys())
    if strict and stray:
        raise InputError(f"{folder}: no case is called {format_list(stray)}. A valid mask has its case's name.")
    return description.add_valid_masks({labels[name]: path for name, path in masks.items() if name in labels})


def find_image_and_label_folders(root: Path) -> tuple[Path, Path] | None:
    """Return `images/` and `labels/`, or their equivalents in another layout, if the folder has both."""
    folders = _find_folders(root)
    return next(((folders[a], folders[b]) for a, b in _FOLDER_PAIRS if a in folders and b in folders), None)


def list_labels(folder: Path, faults: Faults | None = None) -> dict[str, Path]:
    """Return each case's label in a folder of labels: a file, or a folder of slices, of masks or of ROIs."""
    try:
        labels = index_by_stem(list_entries(folder), faults)
    except InputError:
        if image_files(folder) or not list_outlines(folder):
            raise
        labels = {}
    for name, path in labels.items():
        file = _find_only_file(path)
        is_whole_label = name in stem(file) or _LABEL_WORD.fullmatch(stem(file)) or is_structure_set(file)
        if is_whole_label:  # or else the mask is named after its class
            labels[name] = file
    pickles = {name: path for name, path in labels.items() if path.name.endswith(CELLPOSE_ENDING)}
    outlines = list_outlines(folder, labels.keys() - pickles.keys())
    exported = set(map(strip_kind, outlines))
    return {
        name: path for name, path in labels.items() if name not in pickles or strip_kind(name) not in exported
    } | outlines


def _find_only_file(path: Path) -> Path:
    files = image_files(path) if is_collection(path) else []
    return files[0] if len(files) == 1 else path


def _pair_folders(image_folder: Path, label_folder: Path, faults: Faults) -> FoundCases:
    images = index_by_stem(list_entries(image_folder), faults)
    return _pair(images, list_labels(label_folder, faults), image_folder.parent, faults)


def _pair(images: Mapping[str, Path], labels: Mapping[str, Path], root: Path, faults: Faults) -> FoundCases:
    labels = rename_after_images(labels, images)
    channels: dict[str, dict[int, Path]] = defaultdict(dict)
    unlabelled = {}
    for name, entry in images.items():
        path = _find_only_file(entry)
        case, index = split_channel(name)
        if name in labels:
            channels[name][0] = path
        elif index is not None and case in labels and case not in images:
            channels[case][index] = path
        elif entry.with_name(name + CELLPOSE_ENDING).exists():
            faults.append(f"{entry.with_name(name + CELLPOSE_ENDING)}: {CELLPOSE_REFUSAL}")
        else:
            unlabelled[name] = path
    orphans = [path.name for name, path in labels.items() if name not in channels]
    if orphans:  # a misspelt name, and the images without a label may show which
        others = f"no label for {format_list((path.name for path in unlabelled.values()), 20)}; " * bool(unlabelled)
        faults.append(
            f"{root}: {others}no image for {format_list(orphans, 20)}. An image and its label share a name (a label "
            "may add _seg, and channels _0000, _0001, ...). Add, rename or move these files, or pair them in a table "
            "of cases."
        )
    cases = {}
    for name, numbered in channels.items():
        with faults.collect():
            cases[name] = Case(name, order_numbered_channels(name, numbered), labels[name])
    files_per_case = max(map(len, channels.values()), default=1)
    return FoundCases(cases, unlabelled_images=group_channels(unlabelled, files_per_case, faults))


def _keep_listed(cases: dict[str, Case], description: Description) -> dict[str, Case]:
    """Return the cases under `training` in the Decathlon's `dataset.json`, or all if there is no such list."""
    listed = {stem(Path(label)) for label in description.listed_labels}
    if not listed or not cases:
        return cases
    if listed.isdisjoint(cases):
        raise InputError(f"{description.path}: none of the cases under 'training' exists. Correct or remove that list.")
    absent = sorted(listed - cases.keys())
    if absent:
        log.warning("%s lists cases that have no files: %s. They are left out.", description.path, format_list(absent))
    unlisted = sorted(cases.keys() - listed)
    if unlisted:
        log.warning("%s does not list %s under 'training'. They are left out.", description.path, format_list(unlisted))
    return {name: case for name, case in cases.items() if name in listed}


def _read_described_cases(root: Path, description: Description, faults: Faults) -> dict[str, Case]:
    """Return the cases whose files nnU-Net's `dataset.json` lists."""
    cases = {}
    for name, (images, label) in description.files.items():
        with faults.collect():
            require_plain_name(name, description.path)
            if not images:
                raise InputError(f"{description.path}: the case '{name}' needs at least one image.")
            paths = [root / os.path.expandvars(path) for path in (*images, label)]
            for path in paths:
                if not exists(path):
                    raise InputError(f"{path}: does not exist, but {description.path} lists it. Correct the path.")
            cases[name] = Case(name, tuple(paths[:-1]), paths[-1])
    return cases


def _check_label_paths(cases: Mapping[str, Case], faults: Faults) -> None:
    by_label = defaultdict(list)
    for case in cases.values():
        by_label[case.label].append(case.name)
        if case.label in case.images and format_name(case.label) not in CONTAINER_FORMATS:
            faults.append(f"{case.label}: is given as both image and label. Give the mask's path.")
    for label, names in by_label.items():
        if len(names) > 1:
            log.warning("%s is the label of several cases: %s. Check that each has its own.", label, format_list(names))


def _unknown_layout_error(root: Path) -> InputError:
    pickles = sorted([*root.glob(f"[!.]*{CELLPOSE_ENDING}"), *root.glob(f"*/[!.]*{CELLPOSE_ENDING}")])
    if pickles:
        return InputError(f"{pickles[0]}: {CELLPOSE_REFUSAL}")
    found = format_list(sorted(path.name for path in root.iterdir() if not path.name.startswith("."))) or "nothing"
    return InputError(
        f"{root}: needs the folders images/ and labels/, or imagesTr/ and labelsTr/, or a folder for each case with "
        "its images and one mask, or a mask or outlines beside each image, or BIDS with masks in derivatives/, or "
        "DICOM with RTSTRUCTs or SEGs. It holds "
        f"{found}. For another layout, give a table of cases, with the columns image and label. To classify, give "
        "--set target=COLUMN for a cases.csv, or --task classify and the folder that holds one for each class."
    )
