"""Which channel each of a case's files holds, as far as their names tell."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.data.case import Case
from segwright.data.channel_names import channel_key, listed, telling_names
from segwright.data.naming import split_channel, without_case_name
from segwright.errors import format_list
from segwright.volumes.formats.names import container, stem

Files = tuple[Path, ...]
_WORD_BREAK = re.compile(r"[\W_]+|(?<=\d)(?=[A-Z][A-Za-z])")  # also within MetaMorph's w1DAPI
# One number may stand for another channel in each case, and a table is how the user says so.
_COUNTER = re.compile(r"[a-z]?|(c|ch|channel|w|im|img|image|scan|seq|s|se|ser|series|vol|file|mr|acq|run)?\d+")
_MODALITY = re.compile(r"t[12](c|ce|gd)?|flair|adc|dwi|ct|pet|dapi|[cgry]fp|mcherry|brightfield")
_SAME_MODALITY = {"t1w": "t1", "t1n": "t1", "t2w": "t2", "t1ce": "t1c", "t1gd": "t1c"}
_EXACT = 3
log = logging.getLogger(__name__)


def in_named_order(paths: Sequence[Path], *namings: Sequence[str]) -> Files:
    """Return a case's files in the order of the first list of channel names that their own names match.

    Files that are numbered `_0000`, or whose names tell nothing, keep their order.
    """
    order = named_order(paths, *namings)
    return tuple(paths[index] for index in order)


def named_order(paths: Sequence[Path], *namings: Sequence[str]) -> list[int]:
    """Return the index of each channel's file, as `in_named_order` finds it."""
    given = list(range(len(paths)))
    if len(paths) < 2 or _are_numbered(paths):
        return given
    doubted: Sequence[str] = ()
    for names in (names for names in namings if len(names) == len(paths)):
        for titles in _titles(paths):
            order, is_clear = _best_order(titles, names)
            if is_clear and order != given:
                log.info(
                    "The files of the case with %s are in another order. They are matched by name to %s.",
                    paths[0],
                    listed(names),
                )
            if is_clear:
                return order
            if order != given:
                doubted = names
    if doubted:
        log.warning(
            "%s: by their names, these files may not be in the order of the channels %s. They are taken as given.",
            format_list(paths, 12),
            listed(doubted),
        )
    return given


def with_ordered_files(cases: Mapping[str, Case], declared: Sequence[str]) -> dict[str, Case]:
    """Return the cases with their files in one order: that of the `declared` channels, or else the most common."""
    usual = usual_file_names(case.images for case in cases.values())
    if len(usual) == len(declared) > 1:
        order, is_clear = _best_order(usual, declared)
        usual = tuple(usual[index] for index in order) if is_clear else usual
    warn_of_other_modalities([case.images for case in cases.values()], usual)
    return {name: replace(case, images=in_named_order(case.images, usual, declared)) for name, case in cases.items()}


def usual_file_names(cases: Iterable[Files]) -> tuple[str, ...]:
    """Return what the files of most cases call their channels, in the most common order. Empty if they share none."""
    found = [_own_names(paths) for paths in dict.fromkeys(cases)]
    by_keys = defaultdict(list)
    for names in filter(None, found):
        by_keys[frozenset(map(channel_key, names))].append(names)
    alike = max(by_keys.values(), key=len, default=[])
    if len(alike) < 2 or 2 * len(alike) < len(found):
        return ()
    return Counter(alike).most_common(1)[0][0]


def warn_of_other_modalities(cases: Iterable[Files], names: Sequence[str]) -> None:
    """Warn of lone files that are called `t2`, where the one channel is called `t1`."""
    if len(names) != 1 or not (wanted := _modality(names[0])):
        return
    others = [paths[0] for paths in cases if _modality(_role(paths[0])) not in ("", wanted)]
    if others:
        log.warning(
            "%d image(s) are named as another kind than the %s of training, and are taken for that: %s.",
            *(len(others), names[0], format_list(others)),
        )


def _modality(name: str) -> str:
    key = _SAME_MODALITY.get(channel_key(name), channel_key(name))
    return key if _MODALITY.fullmatch(key) else ""


def _role(path: Path) -> str:
    """Return a file's name without its folder's."""
    return without_case_name(stem(path), path.absolute().parent.name)


def _own_names(paths: Files) -> tuple[str, ...]:
    """Return what sets each file's name apart, or nothing unless that may be the name of a channel."""
    if _are_numbered(paths):
        return ()
    options = [(_role(paths[0]),)] if len(paths) == 1 else map(telling_names, _titles(paths))
    for names in options:
        names = tuple(re.sub(r"^\d+[\W_]+", "", name) for name in names)  # the number of a series
        keys = set(map(channel_key, names))
        if len(keys) == len(paths) and not any(map(_COUNTER.fullmatch, keys)):
            return names
    return ()


def _are_numbered(paths: Sequence[Path]) -> bool:
    """Return whether the names end in nnU-Net's `_0000`, `_0001`, ..."""
    return {split_channel(stem(path))[1] for path in paths} == set(range(len(paths)))


def _titles(paths: Sequence[Path]) -> tuple[list[str], list[str]]:
    """Return the files' names, and the same after the folders that set them apart, as in `FLAIR/a.nii.gz`."""
    names = [" ".join([stem(path), *path.relative_to(container(path)).parts]) for path in paths]
    folders = [container(path).absolute().parent.parts for path in paths]
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071 (of parts)
    return names, [" ".join([*parts[shared:], name]) for parts, name in zip(folders, names, strict=True)]


def _best_order(titles: Sequence[str], names: Sequence[str]) -> tuple[list[int], bool]:
    """Return the index of the title that fits each name best, and whether the words leave no doubt."""
    own = telling_names(titles) or titles
    fits = np.array([[_fit(name, title, part) for title, part in zip(titles, own, strict=True)] for name in names])
    rows = order = np.arange(len(names))
    if (fits.diagonal() < fits.max(axis=1)).any():
        from scipy.optimize import linear_sum_assignment  # SciPy is slow to import

        staying = np.eye(len(names)) / (len(names) + 1)  # decides a tie
        rows, order = linear_sum_assignment(fits + staying, maximize=True)
    chosen = fits[rows, order]
    telling = chosen[chosen > fits.min(axis=1)]
    # The last file has only one place left, so its name need not tell.
    is_clear = (len(telling) if chosen.all() else np.sum(telling == _EXACT)) >= len(names) - 1
    return order.tolist(), bool(is_clear)


def _fit(name: str, title: str, own_part: str) -> int:
    """Return how surely a title names the channel. `own_part` is what the case's other titles do not share."""
    key = channel_key(name)
    if _COUNTER.fullmatch(key):
        return 0
    if key == channel_key(own_part):
        return _EXACT
    return (key in _phrases(title)) + (key in _phrases(own_part))


def _phrases(title: str) -> set[str]:
    """Return the key of each run of its words."""
    words = [channel_key(word) for word in _WORD_BREAK.split(title)]
    return {"".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop)}
