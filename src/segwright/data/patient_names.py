"""Which cases belong to one patient, as far as their names show it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

_STATED_PATIENTS = (
    re.compile(r"(?<![a-z0-9])sub-([a-z0-9]+)"),  # BIDS
    re.compile(r"(?<![a-z0-9])tcga-([a-z0-9]{2}-[a-z0-9]{4})"),  # the barcode's site and participant
    re.compile(r"(?<!\d)(\d{3}_s_\d{4})(?!\d)"),  # site and subject, as multi-centre studies write them
    re.compile(r"(?<![a-z])(?:patient|pat|pt|subject|subj|sub|participant|volunteer)[-_ .]?(?:id|no)?[-_ .]?(\d+)"),
)
_CUTS = re.compile("tile|patch|crop|roi|slice|section|sec|plane")
_NUMBERED_VIEWS = re.compile(
    "ses|session|visit|v|run|acq|echo|phase|day|week|month|time|timepoint|tp|frame|fr|view|position|field|fov|aug|"
    "row|col|ch"
)
_NAMED_VIEWS = re.compile("left|right|od|os|ed|es|pre|post|before|after|baseline|followup|follow|up")
_COHORTS = re.compile(
    "class|label|type|grade|stage|group|cohort|site|cent(er|re)|hospital|vendor|scanner|batch|fold|split|part|"
    "(data)?set|train|training|val|test"
)
_IDENTIFIERS = re.compile("p|id|case|study|sample|specimen|slide|donor|animal|mouse|rat")
_DATE = re.compile(
    r"(?<!\d)(19[89]|20[0-4])\d([-_.]?)(0[1-9]|1[0-2])\2[0-3]\d(?:[-_ t][0-2]\d[-_.:][0-5]\d[-_.:][0-5]\d)?(?!\d)"
)
_COORDINATE = re.compile(r"(?<=[^a-z0-9])([xyzwh]=|[xyz][_-])\d+(?![a-z0-9])")
_COORDINATE_IN_A_WORD = re.compile(r"(?<=[\d ])[xyzt]\d+")
_YEAR = re.compile(r"(19[89]|20[0-4])\d")
_WORD = re.compile(r"\d+(?:\.\d+){4,}|[^\W_]+")  # a DICOM UID is one word
_HASH = re.compile(r"(?=.*\d)(?=.*[a-f])[0-9a-f]{8,}|[\d.]{16,}")
_DIGITS_OF_A_SERIAL = 3
_DIGITS_OF_AN_IDENTIFIER = 5
_DIGITS_OF_A_RECORD_NUMBER = 6
_LEAST_IF_CLEAR, _LEAST_IF_LIKELY, _LEAST_IF_DOUBTFUL = 2, 3, 5
"""The groups that it takes to believe in a grouping. Fewer may well be classes, sites or magnifications."""


@dataclass(frozen=True)
class _Part:
    """A word of a name, or a number."""

    text: str
    digits: int = 0
    """Of a number as it is written. 0 for a word."""
    is_clear: bool = False
    """Whether the number plainly identifies someone: by the word before it, or by its length."""


def stated_patient(text: str) -> str | None:
    """The patient that a name or a path gives in so many words, as in `patient001` or `sub-01`."""
    for pattern in _STATED_PATIENTS:
        if found := pattern.search(text.casefold()):
            return found[1].lstrip("0") or "0"
    return None


def is_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text))


def implied_patients(names: Collection[str]) -> dict[str, str]:
    """A key for each name, shared by names that differ only after their identifier, as `01L` and `01R` do.

    The identifier is the first number that varies, with the words before it. So `benign_001` and `malignant_001`
    are two patients. Words that tell a patient's images apart, such as `slice12` or `left`, are left out.
    """
    random_words = _random_words(names)
    parts = {name: _parts(name, random_words) for name in names}
    kept = {name: _without_views(own) for name, own in parts.items()}
    has_views = 2 * sum(kept[name] != parts[name] for name in names) >= len(names)
    numbers = {name: [part for part in own if part.digits] for name, own in kept.items()}
    for place in range(max(map(len, numbers.values()), default=0)):
        keys = _as_text({name: _identifier(own, place) for name, own in kept.items()})
        least = _least_groups([own[place:] for own in numbers.values() if own[place:]], has_views=has_views)
        if least and len(set(keys.values())) >= least:
            return keys
    keys = _as_text(kept)
    are_cut = any(_CUTS.fullmatch(part.text) for own in parts.values() for part in own)
    least = _LEAST_IF_LIKELY if are_cut else _LEAST_IF_DOUBTFUL
    return keys if has_views and len(set(keys.values())) >= least else {}


def _least_groups(numbers: Collection[list[_Part]], *, has_views: bool) -> int | None:
    """How many groups the first of each name's numbers must make, to be taken for a patient. None if it is not one."""
    values = {first.text for first, *_ in numbers}
    if len(values) < 2 or all(map(_YEAR.fullmatch, values)):
        return None
    if has_views or all(first.is_clear for first, *_ in numbers):
        return _LEAST_IF_CLEAR
    is_shorter_than_the_next = any(rest and first.digits < rest[0].digits for first, *rest in numbers)
    return _LEAST_IF_DOUBTFUL if is_shorter_than_the_next else _LEAST_IF_LIKELY


def _words(name: str) -> list[str]:
    """A date is one word, and a coordinate becomes the word `tile`."""
    text = _DATE.sub(lambda date: f" {re.sub(r'[^0-9]', '', date[0])[:8]} ", name.casefold())
    return _WORD.findall(_COORDINATE.sub(" tile ", text))


def _random_words(names: Collection[str]) -> set[str]:
    """Hashes and random codes, whose digits mean nothing alone. Unlike `s01e02`, such a word has a form of its own."""
    words = {word for name in names for word in _words(name)}
    form_of = {word: re.sub(r"\d+", "#", word) for word in words}
    counts = Counter(form_of.values())
    return {
        word for word, form in form_of.items() if _HASH.fullmatch(word) or (form.count("#") > 1 and counts[form] == 1)
    }


def _parts(name: str, random_words: Collection[str]) -> list[_Part]:
    parts: list[_Part] = []
    for word in _words(name):
        if is_date(word):
            parts.append(_Part(f"date {word}"))
            continue
        if word in random_words:
            parts.append(_Part(word, len(word), is_clear=True))
            continue
        spaced = _COORDINATE_IN_A_WORD.sub(" tile ", f" {word}" if parts else word)
        for run in re.findall(r"\d+|[^\d ]+", spaced):
            before = parts[-1].text if parts else ""
            is_of_a_cohort = _COHORTS.fullmatch(before) and len(run) < _DIGITS_OF_A_SERIAL
            if not run.isdecimal() or is_of_a_cohort:
                parts.append(_Part(run))
            else:
                is_clear = len(run) >= _DIGITS_OF_AN_IDENTIFIER or bool(_IDENTIFIERS.fullmatch(before))
                parts.append(_Part(run.lstrip("0") or "0", len(run), is_clear))
    return parts


def _without_views(parts: list[_Part]) -> list[_Part]:
    """Without the words that tell one patient's images apart, and their numbers. A tile may have several."""
    kept: list[_Part] = []
    view = ""
    for part in parts:
        if _CUTS.fullmatch(part.text) or _NUMBERED_VIEWS.fullmatch(part.text):
            view = part.text
        elif view and part.digits:
            view = view if view in ("tile", "patch") else ""
        else:
            view = ""
            if not _NAMED_VIEWS.fullmatch(part.text):
                kept.append(part)
    return kept


def _identifier(parts: list[_Part], place: int) -> list[_Part]:
    """The name up to its number at that place, counted from 0. A number as long as a hospital's stands alone."""
    ends = [index for index, part in enumerate(parts) if part.digits]
    if len(ends) <= place:
        return parts
    number = parts[ends[place]]
    return [number] if len(number.text) >= _DIGITS_OF_A_RECORD_NUMBER else parts[: ends[place] + 1]


def _as_text(keys: Mapping[str, list[_Part]]) -> dict[str, str]:
    return {name: " ".join(part.text for part in key) or name for name, key in keys.items()}
