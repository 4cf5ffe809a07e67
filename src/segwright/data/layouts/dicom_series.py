"""Find the DICOM series in a tree of patients, studies and series, choose among them, and name them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from segwright.data.description import name_key
from segwright.errors import Faults, InputError
from segwright.storage.origins import contains_predictions
from segwright.volumes.formats.names import image_files, is_dicom, stem, subfolders
from segwright.volumes.structure_sets import is_structure_set

if TYPE_CHECKING:
    from segwright.volumes.formats.dicom_frames import Frame

_MODALITY_NAMES = {"PT": "PET", "MR": "MRI"}
_MAX_PART_LENGTH = 64


@dataclass(frozen=True, eq=False)
class Series:
    """A scan, or a single picture. `path` is its file, its folder, or `FOLDER/UID` if it shares that with others."""

    path: Path
    folder: Path
    frames: Sequence["Frame"]

    @property
    def first(self) -> "Frame":
        return self.frames[0]

    @property
    def is_volume(self) -> bool:
        return len(self.frames) > 1

    def is_called(self, name: str) -> bool:
        """Return whether a channel's name is this series' modality, its description, both, or its folder's name."""
        modality = self.first.modality
        names = (modality, _MODALITY_NAMES.get(modality, ""), self.first.description, self.folder.name)
        return name_key(name) in map(name_key, (*names, f"{modality} {self.first.description}"))


@dataclass
class Archive:
    """The DICOM objects below a folder."""

    series: list[Series] = field(default_factory=list)
    structure_sets: list[Path] = field(default_factory=list)
    damaged: Faults = field(default_factory=Faults)
    """The errors of damaged files that no series will report when it is read."""


def walk_folders(root: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the folder and all below it, but for folders of predictions and circular links."""
    yield root
    ancestors |= {root.resolve()}
    for folder in subfolders(root):
        if folder.resolve() not in ancestors and not contains_predictions(folder):
            yield from walk_folders(folder, ancestors)


def scan_archive(root: Path) -> Archive:
    """Read the header of every DICOM file below a folder. Localisers, doses and reports are passed over."""
    archive = Archive()
    for folder in walk_folders(root):
        files = list(filter(is_dicom, image_files(folder)))
        if files:
            _scan_folder(folder, files, archive)
    return archive


def _scan_folder(folder: Path, files: Sequence[Path], archive: Archive) -> None:
    from segwright.volumes.formats.dicom import ignore_warnings  # pydicom is slow to import
    from segwright.volumes.formats.dicom_frames import read_frames

    damaged = Faults()
    by_series: dict[str, list[Frame]] = defaultdict(list)
    for file in files:
        with damaged.collect(), ignore_warnings():
            frames = read_frames(file)
            if not isinstance(frames, str):
                by_series[frames[0].series] += [frame for frame in frames if not frame.is_auxiliary]
            elif is_structure_set(file):
                archive.structure_sets.append(file)
    groups = list(filter(None, by_series.values()))
    placed = [group for group in groups if group[0].position is not None]
    if len(placed) > 2 and all(len(group) == 1 for group in placed) and len({g[0].patient for g in placed}) == 1:
        placed = [[group[0] for group in placed]]  # some anonymisers give each slice a series of its own
    stacks = [group for group in placed if len(group) > 1]
    has_own_folder = len(stacks) == 1 and stacks[0][0].path != stacks[0][-1].path
    for stack in stacks:
        path = stack[0].path if stack[0].path == stack[-1].path else folder / stack[0].series
        archive.series.append(Series(folder if has_own_folder else path, folder, stack))
    if not stacks:
        pictures = {frame.path: [frame] for group in groups for frame in group if not frame.index}
        archive.series += [Series(path, folder, frames) for path, frames in pictures.items()]
    if not has_own_folder:
        archive.damaged += damaged


def select_series(series: Sequence[Series], names: Sequence[str]) -> list[Series]:
    """Return the series that bear the first of a channel's names that any bears, or else its modality, or else all."""
    for name in (*names, *(name.split()[0] for name in names if name.strip())):
        selected = [each for each in series if each.is_called(name)]
        if selected:
            return selected
    return list(series)


def name_series(series: Sequence[Series], root: Path) -> dict[str, Series]:
    """Return the series by case name: the patient's folder, and those parts of the path that tell series apart."""
    paths = {each: _list_parts(each, root) for each in series}
    children = defaultdict(set)
    patients = defaultdict(set)
    for each, parts in paths.items():
        for depth, part in enumerate(parts):
            children[parts[:depth]].add(part)
            patients[parts[: depth + 1]].add(each.first.patient)
    has_patients = len({each.first.patient for each in series}) > 1
    named: dict[str, Series] = {}
    for each, parts in paths.items():
        own = next((depth for depth in range(len(parts)) if len(patients[parts[: depth + 1]]) == 1), 0)
        kept = [part for n, part in enumerate(parts) if len(children[parts[:n]]) > 1 or (has_patients and n == own)]
        if not has_patients:
            folders = [root.resolve().name, *each.folder.relative_to(root).parts]
            kept = [name for name in folders if name == each.first.patient and name not in kept][:1] + kept
        name = "_".join(_make_plain(part) for part in kept or [root.resolve().name])
        if named.setdefault(name, each) is not each:
            raise InputError(f"{named[name].path} and {each.path}: both are the case '{name}'. Rename a folder.")
    return dict(sorted(named.items()))


def _list_parts(series: Series, root: Path) -> tuple[str, ...]:
    """Return the folders above a series, and then what tells it from others in its own folder."""
    first = series.first
    folders = series.folder.relative_to(root).parts
    if series.path.is_file():
        return (*folders, stem(series.path))
    return (*folders, first.patient, f"{first.modality}{first.series_number}", first.series[-12:])


def _make_plain(part: str) -> str:
    return re.sub(r"[/\\:*?\"<>|\x00-\x1f]|^\.|^$", "_", part)[-_MAX_PART_LENGTH:]
