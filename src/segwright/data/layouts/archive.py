"""The layout that a hospital's archive exports: DICOM series, and RTSTRUCTs or DICOM-SEGs that refer to them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segwright.data.case import Case, FoundCases
from segwright.data.description import Description, name_key
from segwright.data.labels.selection import find_class
from segwright.data.layouts.dicom_series import Series, name_series, scan_archive, select_series, walk_folders
from segwright.data.layouts.mask_detection import is_named_like_mask
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.names import SOFTWARE, image_files, innermost_folder, is_dicom, stem
from segwright.volumes.reading import read
from segwright.volumes.structure_sets import is_structure_set, read_structure_set

_TABLE_REMEDY = "pair the files in a table of cases, with the columns image and label"


def holds_structure_sets(root: Path) -> bool:
    """Return whether there is an RTSTRUCT or a DICOM-SEG anywhere below a folder."""
    return any(is_structure_set(file) for folder in walk_folders(root) for file in image_files(folder))


def read_archive(
    root: Path, labels: Path | None, description: Description, selection: Sequence[str]
) -> tuple[FoundCases, Description]:
    """Return a case for each series below `root` that a structure set there, or in `labels`, refers to."""
    archive = scan_archive(root)
    left_out = archive.damaged
    drawn_on = defaultdict(list)
    for path in archive.structure_sets + (scan_archive(labels).structure_sets if labels else []):
        with left_out.collect():
            drawn_on[_find_referenced(path, archive.series, root)].append(path)
    if not drawn_on:
        left_out.refuse()
    peers = [each for each in archive.series if each.is_volume in {labelled.is_volume for labelled in drawn_on}]
    channel = _name_channel(list(drawn_on), peers)
    alike = set(select_series(peers, [channel] if channel else []))
    named = name_series([each for each in peers if each in alike or each in drawn_on], root)
    cases = {}
    for name, series in named.items():
        with left_out.collect():
            if series in drawn_on:
                read(series.path)
                cases[name] = Case(name, (series.path,), _choose_label(series, drawn_on[series], selection))
    if cases:
        first = next(iter(cases.values()))
        message = "A DICOM archive of %d series, of which %d have structures. In %s, the image is %s, and the label %s."
        image = first.images[0].relative_to(root)
        log.info(message, len(archive.series), len(drawn_on), first.name, image, first.label.name)
    if channel and not description.channel_names:
        description = replace(description, channel_names=(channel,))
    return FoundCases(cases, unlabelled=tuple(named.keys() - cases.keys()), left_out=left_out), description


def _find_referenced(path: Path, series: Sequence[Series], root: Path) -> Series:
    structures = read_structure_set(path)
    found = [each for each in series if structures.refers_to(each.frames)]
    if not found:
        raise InputError(f"{path}: refers to a series that is not in {root}. Export that series too.")
    if len(found) > 1:
        listed = format_list(each.path for each in found)
        raise InputError(f"{path}: may belong to any of {listed}. Keep one of those, or {_TABLE_REMEDY}.")
    return found[0]


def _choose_label(series: Series, paths: Sequence[Path], selection: Sequence[str]) -> Path:
    """Return a series' one structure set. Predictions and files without a selected structure give way to others."""
    made_by_others = [path for path in paths if read_structure_set(path).manufacturer != SOFTWARE]
    if not made_by_others:
        log.warning("%s is a prediction of Segwright's, and is taken for the truth, as there is no other.", paths[0])
    paths = made_by_others or paths
    names = {path: [each.name for each in read_structure_set(path).structures.values()] for path in paths}
    paths = [path for path in paths if any(find_class(selection, name) for name in names[path])] or paths
    if len(paths) > 1:
        raise InputError(f"{series.path}: has several labels: {format_list(paths)}. Keep one, or {_TABLE_REMEDY}.")
    return paths[0]


def _name_channel(labelled: Sequence[Series], others: Sequence[Series]) -> str:
    """Return the labelled series' modality, with their description if that tells them from the other series."""
    modalities = {each.first.modality for each in labelled}
    if len(modalities) > 1:
        log.warning("The labels were drawn on %s. One model learns them all.", format_list(sorted(modalities)))
        return ""
    first = labelled[0].first
    peers = [each for each in others if each.first.modality == first.modality]
    own, every = ({name_key(each.first.description) for each in group} for group in (labelled, peers))
    is_distinct = len(own) == 1 < len(every) and first.modality != "CT"
    return f"{first.modality} {first.description}".strip() if is_distinct else first.modality


def find_archive_images(root: Path, names: Sequence[str], faults: Faults, *, volumes: bool) -> dict[str, Path]:
    """Return the series that suit a model's one channel, if `root` is DICOM with more than one case a folder."""
    files = (file for folder in walk_folders(root) for file in image_files(folder))
    if not all(is_dicom(file) or _is_label(file, root) for file in files):
        return {}
    archive = scan_archive(root)
    series = [each for each in archive.series if each.is_volume == volumes]
    if all(_is_direct_entry(each, root) for each in series):
        return {}
    selected = select_series(series, names)
    faults += archive.damaged
    others = [each.path.relative_to(root) for each in series if each not in selected]
    message = f"{root}: is a DICOM archive, with {len(selected)} series to predict."
    if others:
        message += (
            f" {len(others)} other(s) are not like the model's images, and are passed over: {format_list(others)}."
        )
    log.info("%s", message)
    unserved = {each.first.patient for each in series} - {each.first.patient for each in selected}
    if unserved:
        folders = format_list(dict.fromkeys(each.folder for each in series if each.first.patient in unserved))
        log.warning("%d patient(s) have no series like the model's images: %s.", len(unserved), folders)
    return {name: each.path for name, each in name_series(selected, root).items()}


def _is_label(file: Path, root: Path) -> bool:
    return any(map(is_named_like_mask, (stem(file), *file.relative_to(root).parent.parts)))


def _is_direct_entry(series: Series, root: Path) -> bool:
    """Return whether the series is all that the root, or one of its files or folders, holds."""
    if series.path == root or (series.path.is_file() and series.folder == root):
        return True
    return series.path.is_dir() and innermost_folder(root / series.path.relative_to(root).parts[0]) == series.path
