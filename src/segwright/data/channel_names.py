"""Matching the channels of two images by the names that their files state."""

import re
from collections.abc import Sequence
from itertools import takewhile

_GENERIC = re.compile(r"(c|ch|chn|chan|channel|w|band|image|series|slice)?\d{0,2}|channel\d+|none|unknown|default")
_COLOURS = {"red", "green", "blue", "cyan", "magenta", "yellow", "gray", "grey", "grays", "r", "g", "b"}
_STAINS_BY_COLOUR = (
    re.compile(r"dapi|hoechst|bfp|405"),
    re.compile(r"gfp|fitc|488"),
    re.compile(r"rfp|cherry|tritc|tomato|cy3|555|561|568|594"),
    re.compile(r"cy5|633|640|647"),
    re.compile(r"^(bf|dic|phase|brightfield)$"),
)
_WORD = re.compile(r"[^\W_]+")


def telling_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names with "" for each that says nothing of its channel, or () if none says anything.

    `Channel:0:1` and `C2` only count. What all names share at either end is the image's title, and is left out:
    `well3_DAPI.tif` and `well3_GFP.tif` give `DAPI` and `GFP`.
    """
    names = _without_title(names)
    keys = [channel_key(name) for name in names]
    is_telling = [keys.count(key) == 1 and not _GENERIC.fullmatch(key) for key in keys]
    if not any(is_telling):
        return ()
    return tuple(name if tells else "" for name, tells in zip(names, is_telling, strict=True))


def channel_order(found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Return the index in `found` of each wanted channel, or None if the two name different channels.

    Both are `telling_names` of one length. Channels without a name fill the places that are left, in order.
    """
    found_keys = [channel_key(name) for name in found]
    wanted_keys = [channel_key(name) for name in wanted]
    spare = [index for index, key in enumerate(found_keys) if not key or key not in wanted_keys]
    order = []
    for key in wanted_keys:
        if key and key in found_keys:
            order.append(found_keys.index(key))
            continue
        fitting = [index for index in spare if not _conflict(found_keys[index], key)]
        if not fitting:
            return None
        spare.remove(fitting[0])
        order.append(fitting[0])
    return order


def are_other_stains(first: str, second: str) -> bool:
    """Return whether both are well-known names, and of unlike colours: GFP and RFP, but not DAPI and Hoechst."""
    ours = {stains for stains in _STAINS_BY_COLOUR if stains.search(channel_key(first))}
    theirs = {stains for stains in _STAINS_BY_COLOUR if stains.search(channel_key(second))}
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def listed(names: Sequence[str]) -> str:
    """Return the names for a message."""
    return ", ".join(name or "(unnamed)" for name in names)


def channel_key(name: str) -> str:
    """Return the name without letter case, spaces and punctuation."""
    return "".join(_WORD.findall(name)).casefold()


def _conflict(first: str, second: str) -> bool:
    """Return whether two unlike keys name different channels. A display colour may stand for any stain."""
    return bool(first and second) and (first in _COLOURS) == (second in _COLOURS)


def _shared_start(words: Sequence[Sequence[str]]) -> int:
    """Return the number of leading words that all the lists have in common."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))))


def _without_title(names: Sequence[str]) -> list[str]:
    words = [_WORD.findall(name) for name in names]
    if len(names) < 2:
        return [name.strip() for name in names]
    before = _shared_start(words)
    after = _shared_start([each[before:][::-1] for each in words])
    own = [" ".join(each[before : len(each) - after]) for each in words]
    shared = "".join(words[0][:before] + words[0][len(words[0]) - after :])
    is_dye_family = shared.isalpha() and all(map(str.isdecimal, own)) and not _GENERIC.fullmatch(shared.casefold())
    if not shared or is_dye_family or not all(own):  # as in Alexa 488 and Alexa 594
        return [name.strip() for name in names]
    return own
