"""The Brain Imaging Data Structure: a case for each subject's session, with its label in `derivatives/`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from segwright.data.case import Case, FoundCases
from segwright.data.description import Description, name_key
from segwright.data.layouts.mask_detection import is_named_like_mask
from segwright.data.table import read_table
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.names import image_files, stem
from segwright.volumes.reading import read

Images = dict[str, dict[str, Path]]
"""Each case's images by role, which is a file's name without its case: `T1w`, or `acq-fast_FLAIR`."""
_DATA_TYPES = ("anat", "dwi", "perf", "pet", "ct", "micr")
_CASE_ENTITY = re.compile(r"(sub|ses|sample)-[a-zA-Z0-9]+")
_RUN_ENTITY = re.compile(r"(run|chunk)-\d+")
_STRUCTURE_ENTITY = re.compile(r"label-[a-zA-Z0-9+]+")
_BY_PRODUCT = re.compile(r"desc-(brain|head)_mask|space-(MNI|fs)|desc-a(parc)?(seg|parcaseg)")
_TABLE_REMEDY = "name each case's files in a table of cases, with a column for each channel and one called label"


def find_bids_root(data: Path) -> Path | None:
    """Return the root of the raw images if `data` is a BIDS data set, or one pipeline's folder in its derivatives."""
    parent = data.absolute().parent
    roots = [parent.parent, data] if parent.name == "derivatives" else [data]
    return next((root for root in roots if any(_walk_images(root))), None)


def has_bids_labels(data: Path) -> bool:
    """Return whether `data` is a BIDS data set with masks, or a pipeline's folder of masks in one."""
    return find_bids_root(data) is not None and any(_walk_labels(data))


def read_bids(data: Path, description: Description, faults: Faults) -> tuple[FoundCases, Description]:
    """Return the labelled cases, and the description with the names of their channels."""
    images = _group_images(find_bids_root(data) or data)
    labels = _choose_labels(data)
    by_case = defaultdict(list)
    for path in labels:
        name = next((name for name in (_name_case(path, run=True), _name_case(path)) if name in images), None)
        if name:
            by_case[name].append(path)
        else:
            faults.append(f"{path}: has no images of its subject, session and run. Add them, or {_TABLE_REMEDY}.")
    channels = _choose_channels([images[name] for name in by_case], labels[0], description.channel_names)
    is_per_structure = len(set(map(_find_role, labels))) > 1
    cases = {}
    for name, paths in by_case.items():
        with faults.collect():
            label = _find_own_folder(paths) if is_per_structure or len(paths) > 1 else paths[0]
            cases[name] = Case(name, _select(name, images[name], channels), label)
    unlabelled = tuple(images.keys() - by_case.keys())
    message = (
        "BIDS: the labels are files such as %s, and the channels are, in this order: %s. %d case(s) have no label."
    )
    log.info(message, labels[0].relative_to(data), format_list(channels, 12), len(unlabelled))
    classes = description.classes or _read_class_names(labels[0])
    return FoundCases(cases, unlabelled=unlabelled), replace(
        description, channel_names=tuple(channels), classes=classes
    )


def find_bids_images(root: Path, namings: Sequence[Sequence[str]], faults: Faults) -> dict[str, tuple[Path, ...]]:
    """Return each case's images for a model with any of these lists of channel names, or {} if `root` is not BIDS."""
    images = _group_images(root)
    if not images:
        return {}
    roles = sorted({role for case in images.values() for role in case})
    channels = next((names for names in namings if {*map(name_key, names)} <= {*map(name_key, roles)}), None)
    if channels is None and not len(roles) == len(namings[0]) == 1:
        raise InputError(
            f"{root}: has the images {format_list(roles, 12)}, and the model's channels are "
            f"{format_list(namings[0], 12)}. Give the files themselves, or a table of cases with the columns "
            "image_0, image_1, ..."
        )
    cases = {}
    for name, case in images.items():
        with faults.collect():
            cases[name] = _select(name, case, channels or roles)
    return cases


def _walk_images(root: Path) -> Iterator[Path]:
    subjects = [root] if root.name.startswith(("sub-", "ses-")) else sorted(root.glob("sub-*/"))
    for subject in subjects:
        for session in (subject, *sorted(subject.glob("ses-*/"))):
            for folder in filter(Path.is_dir, (session / name for name in _DATA_TYPES)):
                yield from (path for path in _list_files(folder) if not _is_mask(path))


def _walk_labels(data: Path) -> Iterator[Path]:
    root = data / "derivatives" if (data / "derivatives").is_dir() else data
    for folder in sorted({path.parent for path in root.rglob("sub-*_*") if not path.is_dir()}):
        yield from filter(_is_mask, _list_files(folder))


def _list_files(folder: Path) -> list[Path]:
    return [path for path in image_files(folder) if path.name.startswith("sub-")]


def _is_mask(path: Path) -> bool:
    role = _find_role(path)
    is_probability = role.endswith("probseg")
    return not is_probability and (is_named_like_mask(role) or bool(re.search(r"(^|_)(msk|roi|lesion)\b", role)))


def _name_case(path: Path, *, run: bool = False) -> str:
    parts = stem(path).split("_")
    return "_".join(part for part in parts if _CASE_ENTITY.fullmatch(part) or (run and _RUN_ENTITY.fullmatch(part)))


def _find_role(path: Path) -> str:
    parts = stem(path).split("_")
    return "_".join(part for part in parts if not (_CASE_ENTITY.fullmatch(part) or _RUN_ENTITY.fullmatch(part)))


def _group_images(root: Path) -> Images:
    """Return a case for each session, or for each run where a session repeats an image."""
    sessions = defaultdict(list)
    for path in _walk_images(root):
        sessions[_name_case(path)].append(path)
    images: Images = {}
    for session, paths in sessions.items():
        counts = Counter(map(_find_role, paths))
        single = {_find_role(path): path for path in paths if counts[_find_role(path)] == 1}
        for path in paths:
            if counts[_find_role(path)] > 1:
                images.setdefault(_name_case(path, run=True), dict(single))[_find_role(path)] = path
        if len(single) == len(paths):
            images[session] = single
    return images


def _choose_labels(data: Path) -> list[Path]:
    """Return the masks of the one kind that there is. What preprocessing leaves behind gives way to any other."""
    kinds = defaultdict(list)
    for path in _walk_labels(data):
        pipeline = [part for part in path.relative_to(data).parent.parts[:2] if not part.startswith(("sub-", "ses-"))]
        kinds["/".join([*pipeline, _STRUCTURE_ENTITY.sub("label-*", _find_role(path))])].append(path)
    drawn = [kind for kind in kinds if not _BY_PRODUCT.search(kind)] or list(kinds)
    if len(drawn) > 1:
        raise InputError(
            f"{data}: holds several kinds of mask: {format_list(drawn, 8)}. Give one pipeline's folder in derivatives/ "
            f"as the data, or {_TABLE_REMEDY}."
        )
    if len(kinds) > 1:
        log.info(
            "These masks seem to be left by preprocessing, and are passed over: %s.",
            format_list(sorted(kinds.keys() - drawn)),
        )
    return kinds[drawn[0]]


def _read_class_names(label: Path) -> dict[str, tuple[int, ...]]:
    """Return the classes in the nearest `dseg.tsv` that applies to a label, up to its pipeline's folder."""
    folders = takewhile(lambda folder: folder.name != "derivatives", label.parents[:4])
    tables = (path for folder in folders for path in sorted(folder.glob("*dseg.tsv")))
    path = next((path for path in tables if {*path.stem.split("_")} <= {*stem(label).split("_")}), None)
    table = read_table(path, lambda name: name == "index") if path else None
    if table is None:
        return {}
    names = table.column("name") or {}
    indices = table.column("index") or {}
    return {
        names[row]: (int(cell),) for row, cell in indices.items() if names.get(row) and cell.isdecimal() and int(cell)
    }


def _choose_channels(cases: Sequence[dict[str, Path]], label: Path, declared: Sequence[str]) -> Sequence[str]:
    """Return the declared roles, or the one that the labels are named after, or else those that most cases have."""
    counts = Counter(role for case in cases for role in case)
    roles = sorted((role for role in counts if 2 * counts[role] > len(cases)), key=str.casefold)
    sources = [role for role in counts if _find_role(label).startswith(f"{role}_")]
    examples = {role: path for case in cases for role, path in case.items()}
    return declared or sources[:1] or [role for role in roles if not _is_4d(examples[role])] or roles or list(counts)


def _is_4d(path: Path) -> bool:
    with suppress(InputError):  # it is reported when its case is read
        return read(path).channels > 1
    return False


def _select(name: str, images: dict[str, Path], channels: Iterable[str]) -> tuple[Path, ...]:
    by_key = {name_key(role): path for role, path in images.items()}
    lacking = [channel for channel in channels if name_key(channel) not in by_key]
    if lacking:
        folder = next(iter(images.values())).parents[1]
        raise InputError(f"{folder}: {name} has no {format_list(lacking)}. Add that, or leave the case out of a table.")
    return tuple(by_key[name_key(channel)] for channel in channels)


def _find_own_folder(masks: Sequence[Path]) -> Path:
    """Return the folder of a case's masks, which is read as a file for each structure."""
    folder = masks[0].parent
    if image_files(folder) != sorted(masks) or len(set(map(_find_role, masks))) < len(masks):
        raise InputError(
            f"{folder}: must hold one mask for each structure of one case, and no other image. Move those."
        )
    return folder
