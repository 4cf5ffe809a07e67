"""Compare and match channel names, such as the names in an image's header."""

import os
import re
from collections.abc import Sequence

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


def find_informative_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names with generic ones (`Channel:0:1`, `C2`) replaced by "", or () if all are generic."""
    names = _strip_common_affixes(names)
    keys = list(map(channel_key, names))
    is_generic = [keys.count(key) > 1 or _GENERIC.fullmatch(key) for key in keys]
    informative = tuple("" if is_empty else name for name, is_empty in zip(names, is_generic, strict=True))
    return informative if any(informative) else ()


def match_channels(found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Return the index in `found` of each wanted channel, or None on a mismatch. Unnamed channels fill the gaps."""
    found_keys = list(map(channel_key, found))
    wanted_keys = list(map(channel_key, wanted))
    unmatched = [index for index, key in enumerate(found_keys) if not key or key not in wanted_keys]
    order = []
    for key in wanted_keys:
        if key and key in found_keys:
            order.append(found_keys.index(key))
            continue
        is_colour = key in _COLOURS  # a display colour may stand for any stain
        compatible = [i for i in unmatched if not key or not found_keys[i] or (found_keys[i] in _COLOURS) != is_colour]
        if not compatible:
            return None
        unmatched.remove(compatible[0])
        order.append(compatible[0])
    return order


def are_same_channels(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two lists name the same channels, in any order."""
    return sorted(map(channel_key, first)) == sorted(map(channel_key, second))


def are_different_stains(first: str, second: str) -> bool:
    """Return whether both are well-known stains of different colours: GFP and RFP, but not DAPI and Hoechst."""
    colours = [{each for each in _STAINS_BY_COLOUR if re.search(each, channel_key(name))} for name in (first, second)]
    return all(colours) and set.isdisjoint(*colours)


def are_different_colours(first: str, second: str) -> bool:
    """Return whether one is a display colour, and the other a stain that is usually shown in another."""
    usual = {"blue": "dapi", "green": "gfp", "red": "rfp"}
    return are_different_stains(*(usual.get(channel_key(name), name) for name in (first, second)))


def format_channels(names: Sequence[str]) -> str:
    """Return the channels' names for a message."""
    return ", ".join(name or "(unnamed)" for name in names)


def channel_key(name: str) -> str:
    """Return the name without letter case, spaces and punctuation."""
    return "".join(_WORD.findall(name)).casefold()


def _strip_common_affixes(names: Sequence[str]) -> list[str]:
    """Strip the names' common prefix and suffix: `well3_DAPI.tif` and `well3_GFP.tif` become `DAPI` and `GFP`."""
    if len(names) > 1:
        words = list(map(_WORD.findall, names))
        prefix = os.path.commonprefix(words)  # noqa: RUF071 (of whole words)
        suffix = os.path.commonprefix([each[len(prefix) :][::-1] for each in words])  # noqa: RUF071
        rest = [" ".join(each[len(prefix) : len(each) - len(suffix)]) for each in words]
        common = "".join([*prefix, *reversed(suffix)])
        is_dye_family = common.isalpha() and all(map(str.isdecimal, rest)) and not _GENERIC.fullmatch(common.casefold())
        if common and all(rest) and not is_dye_family:  # such as Alexa 488 and Alexa 594
            return rest
    return [name.strip() for name in names]
