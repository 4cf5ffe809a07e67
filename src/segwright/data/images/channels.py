"""Match channels by their names, which an image's header or the names of a case's files give."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from segwright.data.case import Case
from segwright.data.naming import split_channel, strip_case_name, strip_common_folder
from segwright.errors import format_list
from segwright.volumes.formats.names import container, stem

Files = tuple[Path, ...]
_WORD_BREAK = re.compile(r"[\W_]+|(?<=\d)(?=[A-Z][A-Za-z])")  # also within MetaMorph's w1DAPI
# One number may stand for another channel in each case, and a table is how the user says so.
_COUNTER = re.compile(r"[a-z]?|(c|ch|channel|w|im|img|image|scan|seq|s|se|ser|series|vol|file|mr|acq|run)?\d+")
_MODALITY = re.compile(r"t[12](c|ce|gd)?|flair|adc|dwi|ct|pet|dapi|[cgry]fp|mcherry|brightfield")
_MODALITY_SYNONYMS = {"t1w": "t1", "t1n": "t1", "t2w": "t2", "t1ce": "t1c", "t1gd": "t1c"}
_EXACT_MATCH = 3
_GENERIC = re.compile(r"(c|ch|chn|chan|channel|w|band|image|series|slice)?\d{0,2}|channel\d+|none|unknown|default")
_COLOURS = {"red", "green", "blue", "cyan", "magenta", "yellow", "gray", "grey", "grays", "r", "g", "b"}
_STAINS_BY_COLOUR = (
    "dapi|hoechst|bfp|405",
    "gfp|fitc|488",
    "rfp|cherry|tritc|tomato|cy3|555|561|568|594",
    "cy5|633|640|647",
    "^(bf|dic|phase|brightfield)$",
)
_WORD = re.compile(r"[^\W_]+")
log = logging.getLogger(__name__)


def order_channel_files(paths: Sequence[Path], *name_lists: Sequence[str]) -> Files:
    """Return a case's files in the order that `find_file_order` gives."""
    return tuple(paths[index] for index in find_file_order(paths, *name_lists))


def find_file_order(paths: Sequence[Path], *name_lists: Sequence[str]) -> list[int]:
    """Return the index of each channel's file, by the first list of channel names that the files' names match."""
    unchanged = list(range(len(paths)))
    if len(paths) < 2 or _are_numbered(paths):  # `_0000` outranks any name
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
    """Return the cases with their files in one order: that of the `declared` channels, or else the most common."""
    common = find_common_file_names(case.images for case in cases.values())
    if len(common) == len(declared) > 1:
        order, is_certain = _assign_titles(common, declared)
        if is_certain:
            common = tuple(common[index] for index in order)
    warn_of_other_modalities([case.images for case in cases.values()], common)
    ordered = {name: order_channel_files(case.images, common, declared) for name, case in cases.items()}
    return {name: replace(case, images=ordered[name]) for name, case in cases.items()}


def find_common_file_names(cases: Iterable[Files]) -> tuple[str, ...]:
    """Return what the files of most cases call their channels, in the most common order. Empty if they share none."""
    found = list(map(_name_channels, dict.fromkeys(cases)))
    by_keys = defaultdict(list)
    for names in filter(None, found):
        by_keys[frozenset(map(channel_key, names))].append(names)
    majority = max(by_keys.values(), key=len, default=[])
    if len(majority) < 2 or 2 * len(majority) < len(found):
        return ()
    return Counter(majority).most_common(1)[0][0]


def warn_of_other_modalities(cases: Iterable[Files], names: Sequence[str]) -> None:
    """Warn of files that are named after another modality, such as `t2`, than a model's only channel, such as `t1`."""
    trained = _find_modality(names[0]) if len(names) == 1 else ""
    others = [paths[0] for paths in cases if trained and _find_modality(_strip_folder(paths[0])) not in ("", trained)]
    if others:
        message = "%d image(s) are named as another kind than the %s of training, and are taken for that: %s."
        log.warning(message, len(others), names[0], format_list(others))


def _find_modality(name: str) -> str:
    key = channel_key(name)
    key = _MODALITY_SYNONYMS.get(key, key)
    return key if _MODALITY.fullmatch(key) else ""


def _strip_folder(path: Path) -> str:
    """Return a file's name without the name of its folder: `t1` for `P003/P003_t1.nii`."""
    return strip_case_name(stem(path), path.absolute().parent.name)


def _name_channels(paths: Files) -> tuple[str, ...]:
    """Return what sets each file's name apart, or nothing unless that may be the name of a channel."""
    if _are_numbered(paths):
        return ()
    candidates = [(_strip_folder(paths[0]),)] if len(paths) == 1 else map(find_informative_names, _list_titles(paths))
    for candidate in candidates:
        names = tuple(re.sub(r"^\d+[\W_]+", "", name) for name in candidate)  # without the number of a series
        keys = set(map(channel_key, names))
        if len(keys) == len(paths) and not any(map(_COUNTER.fullmatch, keys)):
            return names
    return ()


def _are_numbered(paths: Sequence[Path]) -> bool:
    return {split_channel(stem(path))[1] for path in paths} == set(range(len(paths)))


def _list_titles(paths: Sequence[Path]) -> tuple[list[str], list[str]]:
    """Return the files' names, and the same after the folders that set them apart, as in `FLAIR/a.nii.gz`."""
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
        decisive = decisive[decisive == _EXACT_MATCH]
    return order.tolist(), len(decisive) >= len(names) - 1  # the last file has only one position left


def _score_match(name: str, title: str, distinct_part: str) -> int:
    """Return how surely a title names the channel. `distinct_part` is what the case's other titles do not share."""
    key = channel_key(name)
    if _COUNTER.fullmatch(key):
        return 0
    if key == channel_key(distinct_part):
        return _EXACT_MATCH
    return (key in _list_phrases(title)) + (key in _list_phrases(distinct_part))


def _list_phrases(title: str) -> set[str]:
    """Return the key of each run of consecutive words."""
    words = list(map(channel_key, _WORD_BREAK.split(title)))
    return {"".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2)}


def find_informative_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names with "" for each that says nothing, as `Channel:0:1` and `C2` do, or () if all do."""
    names = _strip_title(names)
    keys = list(map(channel_key, names))
    says_nothing = [keys.count(key) > 1 or _GENERIC.fullmatch(key) for key in keys]
    informative = tuple("" if is_empty else name for name, is_empty in zip(names, says_nothing, strict=True))
    return informative if any(informative) else ()


def match_channels(found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Return the index in `found` of each wanted channel, or None if they differ. Unnamed ones fill the gaps."""
    found_keys = list(map(channel_key, found))
    wanted_keys = list(map(channel_key, wanted))
    spare = [index for index, key in enumerate(found_keys) if not key or key not in wanted_keys]
    order = []
    for key in wanted_keys:
        if key and key in found_keys:
            order.append(found_keys.index(key))
            continue
        is_colour = key in _COLOURS  # a display colour may stand for any stain
        compatible = [i for i in spare if not key or not found_keys[i] or (found_keys[i] in _COLOURS) != is_colour]
        if not compatible:
            return None
        spare.remove(compatible[0])
        order.append(compatible[0])
    return order


def are_same_channels(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two lists name the same channels, in any order."""
    return sorted(map(channel_key, first)) == sorted(map(channel_key, second))


def are_different_stains(first: str, second: str) -> bool:
    """Return whether both are well-known stains of different colours: GFP and RFP, but not DAPI and Hoechst."""
    colours = [{each for each in _STAINS_BY_COLOUR if re.search(each, channel_key(name))} for name in (first, second)]
    return all(colours) and set.isdisjoint(*colours)


def format_channels(names: Sequence[str]) -> str:
    """Return the channels' names for a message."""
    return ", ".join(name or "(unnamed)" for name in names)


def channel_key(name: str) -> str:
    """Return the name without letter case, spaces and punctuation."""
    return "".join(_WORD.findall(name)).casefold()


def _strip_title(names: Sequence[str]) -> list[str]:
    """Leave out what all names share at either end: `well3_DAPI.tif` and `well3_GFP.tif` give `DAPI` and `GFP`."""
    if len(names) > 1:
        words = list(map(_WORD.findall, names))
        prefix = os.path.commonprefix(words)  # noqa: RUF071 (of whole words)
        suffix = os.path.commonprefix([each[len(prefix) :][::-1] for each in words])  # noqa: RUF071
        rest = [" ".join(each[len(prefix) : len(each) - len(suffix)]) for each in words]
        title = "".join([*prefix, *reversed(suffix)])
        is_dye_family = title.isalpha() and all(map(str.isdecimal, rest)) and not _GENERIC.fullmatch(title.casefold())
        if title and all(rest) and not is_dye_family:  # such as Alexa 488 and Alexa 594
            return rest
    return [name.strip() for name in names]
