"""Put a case's files in channel order, by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from segwright.data.case import Case
from segwright.data.images.channel_names import channel_key, find_informative_names, format_channels
from segwright.data.naming import split_channel, strip_case_name, strip_common_folder
from segwright.errors import format_list
from segwright.logs import log
from segwright.volumes.formats.names import container, stem

Files = tuple[Path, ...]
_WORD_BREAK = re.compile(r"[\W_]+|(?<=\d)(?=[A-Z][A-Za-z])")  # also within MetaMorph's w1DAPI
# The same number may mean a different channel in each case, so numbers are never matched as channel names.
_SERIAL_NAME = re.compile(r"[a-z]?|(c|ch|channel|w|im|img|image|scan|seq|s|se|ser|series|vol|file|mr|acq|run)?\d+")
_MODALITY = re.compile(r"t[12](c|ce|gd)?|flair|adc|dwi|ct|pet|dapi|[cgry]fp|mcherry|brightfield")
_MODALITY_SYNONYMS = {"t1w": "t1", "t1n": "t1", "t2w": "t2", "t1ce": "t1c", "t1gd": "t1c"}
_EXACT_MATCH_SCORE = 3


def order_channel_files(paths: Sequence[Path], *name_lists: Sequence[str]) -> Files:
    """Return a case's files in the order that `find_file_order` returns."""
    return tuple(paths[index] for index in find_file_order(paths, *name_lists))


def find_file_order(paths: Sequence[Path], *name_lists: Sequence[str]) -> list[int]:
    """Return the index of each channel's file, using the first list of channel names that matches the file names."""
    unchanged = list(range(len(paths)))
    if len(paths) < 2 or _are_numbered(paths):  # a `_0000` suffix takes precedence over names
        return unchanged
    ambiguous: Sequence[str] = ()
    for names in name_lists:
        if len(names) != len(paths):
            continue
        for titles in _list_titles(paths):
            order, is_certain = _assign_titles(titles, names)
            if is_certain:
                if order != unchanged:
                    message = "The files of the case with %s are in another order. They are matched by name to %s."
                    log.info(message, paths[0], format_channels(names))
                return order
            if order != unchanged:
                ambiguous = names
    if ambiguous:
        message = "%s: by their names, these files may not be in the order of the channels %s. They are taken as given."
        log.warning(message, format_list(paths, 12), format_channels(ambiguous))
    return unchanged


def order_files_of_cases(cases: Mapping[str, Case], declared: Sequence[str]) -> dict[str, Case]:
    """Return the cases with their files in the order of the `declared` channels, or else in the most common order."""
    common = find_common_file_names(case.images for case in cases.values())
    if len(common) == len(declared) > 1:
        order, is_certain = _assign_titles(common, declared)
        if is_certain:
            common = tuple(common[index] for index in order)
    warn_of_other_modalities([case.images for case in cases.values()], common)
    ordered = {name: order_channel_files(case.images, common, declared) for name, case in cases.items()}
    return {name: replace(case, images=ordered[name]) for name, case in cases.items()}


def find_common_file_names(cases: Iterable[Files]) -> tuple[str, ...]:
    """Return the channel names in most cases' file names, in the most common order, or () if there are none."""
    found = list(map(parse_channel_names, dict.fromkeys(cases)))
    by_keys = defaultdict(list)
    for names in filter(None, found):
        by_keys[frozenset(map(channel_key, names))].append(names)
    majority = max(by_keys.values(), key=len, default=[])
    if len(majority) < 2 or 2 * len(majority) < len(found):
        return ()
    return Counter(majority).most_common(1)[0][0]


def warn_of_other_modalities(cases: Iterable[Files], names: Sequence[str]) -> None:
    """Warn if a single-channel model's modality, such as `t1`, differs from that in a file's name, such as `t2`."""
    trained = _find_modality(names[0]) if len(names) == 1 else ""
    others = [paths[0] for paths in cases if trained and _find_modality(_strip_folder(paths[0])) not in ("", trained)]
    if others:
        message = "%d image(s) are named as another modality than the model's %s, but are used anyway: %s."
        log.warning(message, len(others), names[0], format_list(others))


def _find_modality(name: str) -> str:
    key = channel_key(name)
    key = _MODALITY_SYNONYMS.get(key, key)
    return key if _MODALITY.fullmatch(key) else ""


def _strip_folder(path: Path) -> str:
    """Return a file's name without the name of its folder: `t1` for `P003/P003_t1.nii`."""
    return strip_case_name(stem(path), path.absolute().parent.name)


def parse_channel_names(paths: Files) -> tuple[str, ...]:
    """Return the distinct part of each file's name, or () if those parts cannot be channel names."""
    if _are_numbered(paths):
        return ()
    candidates = [(_strip_folder(paths[0]),)] if len(paths) == 1 else map(find_informative_names, _list_titles(paths))
    for candidate in candidates:
        names = tuple(re.sub(r"^\d+[\W_]+", "", name) for name in candidate)  # strip a series number
        keys = set(map(channel_key, names))
        if len(keys) == len(paths) and not any(map(_SERIAL_NAME.fullmatch, keys)):
            return names
    return ()


def _are_numbered(paths: Sequence[Path]) -> bool:
    return {split_channel(stem(path))[1] for path in paths} == set(range(len(paths)))


def _list_titles(paths: Sequence[Path]) -> tuple[list[str], list[str]]:
    """Return two lists of titles: the file names, and the names prefixed by distinct folders (`FLAIR/a.nii.gz`)."""
    names = [" ".join([stem(path), *path.relative_to(container(path)).parts]) for path in paths]
    relative = strip_common_folder([container(path).absolute() for path in paths])
    return names, [" ".join([*path.parent.parts, name]) for path, name in zip(relative, names, strict=True)]


def _assign_titles(titles: Sequence[str], names: Sequence[str]) -> tuple[list[int], bool]:
    """Return the index of the title that fits each channel's name best, and whether that assignment is certain."""
    pairs = list(zip(titles, find_informative_names(titles) or titles, strict=True))
    scores = np.array([[_score_match(name, *pair) for pair in pairs] for name in names])
    rows = order = np.arange(len(names))
    if (scores.diagonal() < scores.max(axis=1)).any():
        from scipy.optimize import linear_sum_assignment  # SciPy is slow to import

        tie_breaker = np.eye(len(names)) / (len(names) + 1)
        rows, order = linear_sum_assignment(scores + tie_breaker, maximize=True)
    chosen = scores[rows, order]
    decisive = chosen[chosen > scores.min(axis=1)]
    if not chosen.all():
        decisive = decisive[decisive == _EXACT_MATCH_SCORE]
    return order.tolist(), len(decisive) >= len(names) - 1  # the last file has only one position left


def _score_match(name: str, title: str, distinct_part: str) -> int:
    """Return how well a title matches the channel name. `distinct_part` is the part that is unique to the title."""
    key = channel_key(name)
    if _SERIAL_NAME.fullmatch(key):
        return 0
    if key == channel_key(distinct_part):
        return _EXACT_MATCH_SCORE
    return (key in _list_phrases(title)) + (key in _list_phrases(distinct_part))


def _list_phrases(title: str) -> set[str]:
    """Return the key of each run of consecutive words."""
    words = list(map(channel_key, _WORD_BREAK.split(title)))
    return {"".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2)}
