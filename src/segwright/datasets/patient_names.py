"""Which cases belong to one patient, as far as their names show it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

_STATED_PATIENTS = (
    re.compile(r"(?<![a-z0-9])sub-([a-z0-9]+)"),  # BIDS
    re.compile(r"(?<![a-z0-9])tcga-([a-z0-9]{2}-[a-z0-9]{4})"),  # the barcode's site and participant
    re.compile(
        r"(?<![a-z])(?:patient|pat|pt|subject|subj|sub|participant|volunteer|donor|animal|mouse|rat)"
        r"[-_ .]?(?:id|no)?[-_ .]?(\d+)"
    ),
)
_NUMBERED_VIEWS = re.compile(
    "ses|session|visit|run|acq|echo|phase|day|week|month|time|timepoint|tp|frame|fr|slice|section|plane|view|tile|"
    "patch|crop|roi|position|field|fov|aug|row|col|ch"
)
_NAMED_VIEWS = re.compile("left|right|od|os|ed|es|pre|post|before|after|baseline|followup")
_AXES = re.compile("[xyzt]")
_COHORTS = re.compile(
    "class|label|type|grade|stage|group|cohort|site|cent(er|re)|hospital|vendor|scanner|batch|fold|split|part|"
    "(data)?set|train|training|val|test|v"
)
_IDENTIFIERS = re.compile("p|id|case|study|sample|specimen|slide")
_DATE = re.compile(r"(?<!\d)(19[89]|20[0-4])\d([-_.]?)(0[1-9]|1[0-2])\2[0-3]\d(?!\d)")
_YEAR = re.compile(r"(19[89]|20[0-4])\d")
_WORD = re.compile(r"\d+(?:\.\d+){4,}|[^\W_]+")  # a DICOM UID is one word
_HASH = re.compile(r"(?=.*\d)(?=.*[a-f])[0-9a-f]{8,}|[\d.]{16,}")
_DIGITS_OF_A_SERIAL, _DIGITS_OF_AN_IDENTIFIER = 3, 5
_LEAST_GROUPS, _LEAST_GROUPS_OF_WORDS = 3, 5


@dataclass(frozen=True)
class _Part:
    """A word of a name, or a number."""

    text: str
    is_number: bool = False
    is_clear: bool = False
    """Whether the number plainly identifies someone: by the word before it, or by its length."""


def stated_patient(text: str) -> str | None:
    """The patient that a name or a path gives in so many words, as in `patient001` or `sub-01`."""
    for pattern in _STATED_PATIENTS:
        if found := pattern.search(text.casefold()):
            return found[1].lstrip("0") or "0"
    return None


def implied_patients(names: Collection[str]) -> dict[str, str]:
    """A key for each name, shared by names that differ only after their identifier, as `01L` and `01R` do.

    The identifier is the first number that varies, with the words before it. So `benign_001` and `malignant_001`
    are two patients. Words that tell a patient's images apart, such as `slice12` or `left`, are left out.
    """
    random_words = _random_words(names)
    parts = {name: _parts(name, random_words) for name in names}
    kept = {name: _without_views(own) for name, own in parts.items()}
    has_views = kept != parts
    depth = max((sum(part.is_number for part in own) for own in kept.values()), default=0)
    for count in range(1, depth + 1):
        keys = {name: _up_to_number(own, count) for name, own in kept.items()}
        numbers = {key[-1] for key in keys.values() if key and key[-1].is_number}
        is_clear = has_views or all(number.is_clear for number in numbers)
        are_years = all(_YEAR.fullmatch(number.text) for number in numbers)
        if not are_years and len(numbers) >= (2 if is_clear else _LEAST_GROUPS):
            return _as_text(keys)
    whole = _as_text(kept)
    return whole if len(set(whole.values())) >= _LEAST_GROUPS_OF_WORDS else {}


def _words(name: str) -> list[str]:
    dates_joined = _DATE.sub(lambda date: f" {re.sub('[-_.]', '', date[0])} ", name.casefold())
    return _WORD.findall(dates_joined)


def _random_words(names: Collection[str]) -> set[str]:
    """Hashes and random codes, whose digits mean nothing alone. Unlike `s01t02`, such a word has a form of its own."""
    words = {word for name in names for word in _words(name)}
    form_of = {word: re.sub(r"\d+", "#", word) for word in words}
    counts = Counter(form_of.values())
    return {
        word for word, form in form_of.items() if _HASH.fullmatch(word) or (form.count("#") > 1 and counts[form] == 1)
    }


def _parts(name: str, random_words: Collection[str]) -> list[_Part]:
    parts: list[_Part] = []
    for word in _words(name):
        if _DATE.fullmatch(word):
            parts.append(_Part(word))
            continue
        if word in random_words:
            parts.append(_Part(word, is_number=True, is_clear=True))
            continue
        for run in re.findall(r"\d+|\D+", word):
            before = parts[-1].text if parts else ""
            if not run.isdecimal() or (_COHORTS.fullmatch(before) and len(run) < _DIGITS_OF_A_SERIAL):
                parts.append(_Part(run))
            else:
                is_long = len(run) >= _DIGITS_OF_AN_IDENTIFIER
                is_clear = is_long or bool(_IDENTIFIERS.fullmatch(before))
                parts.append(_Part(run.lstrip("0") or "0", is_number=True, is_clear=is_clear))
    return parts


def _without_views(parts: list[_Part]) -> list[_Part]:
    """Without the words that tell one patient's images apart, and their numbers."""
    kept: list[_Part] = []
    follows_view = False
    for part in parts:
        is_axis = _AXES.fullmatch(part.text) and any(earlier.is_number for earlier in kept)
        is_view = bool(is_axis or _NUMBERED_VIEWS.fullmatch(part.text))
        is_its_number = follows_view and part.text.isdecimal()
        if not (is_view or is_its_number or _NAMED_VIEWS.fullmatch(part.text)):
            kept.append(part)
        follows_view = is_view
    return kept


def _up_to_number(parts: list[_Part], count: int) -> list[_Part]:
    places = [place for place, part in enumerate(parts) if part.is_number]
    return parts[: places[count - 1] + 1] if len(places) >= count else parts


def _as_text(keys: Mapping[str, list[_Part]]) -> dict[str, str]:
    return {name: " ".join(part.text for part in key) or name for name, key in keys.items()}
