"""Parse or infer patient IDs from the names of cases and folders."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

_PATIENT_IDS = (
    r"(?<![a-z0-9])sub-([a-z0-9]+)",  # BIDS
    r"(?<![a-z0-9])tcga-([a-z0-9]{2}-[a-z0-9]{4})",  # the barcode's site and participant
    r"(?<!\d)(\d{3}_s_\d{4})(?!\d)",  # site and subject, as multi-centre studies write them
    r"(?<![a-z])(?:patient|pat|pt|subject|subj|sub|participant|volunteer)[-_ .]?(?:id|no)?[-_ .]?(\d+)",
)
# A view is one of several images of a patient.
_CROPPED_VIEWS = re.compile("tile|patch|crop|roi|slice|section|sec|plane")
_NUMBERED_VIEWS = re.compile(
    "ses|session|visit|v|run|acq|echo|phase|day|week|month|time|timepoint|tp|frame|fr|view|position|field|fov|aug|"
    "row|col|ch"
)
_NAMED_VIEWS = re.compile("left|right|od|os|ed|es|pre|post|before|after|baseline|followup|follow|up")
_COHORT_WORDS = re.compile(
    "class|label|type|grade|stage|group|cohort|site|cent(er|re)|hospital|vendor|scanner|batch|fold|split|part|"
    "(data)?set|train|training|val|test"
)
_ID_WORDS = re.compile("p|id|case|study|sample|specimen|slide|donor|animal|mouse|rat")
_DATE = re.compile(
    r"(?<!\d)(19[89]|20[0-4])\d([-_.]?)(0[1-9]|1[0-2])\2[0-3]\d(?:[-_ t][0-2]\d[-_.:][0-5]\d[-_.:][0-5]\d)?(?!\d)"
)
_COORDINATE = re.compile(r"(?<=[^a-z0-9])([xyzwh]=|[xyz][_-])\d+(?![a-z0-9])")
_COORDINATE_IN_A_WORD = re.compile(r"(?<=[\d ])[xyzt]\d+")
_YEAR = re.compile(r"(19[89]|20[0-4])\d")
_WORD = re.compile(r"\d+(?:\.\d+){4,}|[^\W_]+")  # a DICOM UID is one word
_HASH = re.compile(r"(?=.*\d)(?=.*[a-f])[0-9a-f]{8,}|[\d.]{16,}")
_MIN_RECORD_NUMBER_DIGITS = 6
# The number of groups needed to accept a grouping. Fewer groups may be classes, sites or magnifications.
_MIN_GROUPS_IF_CERTAIN = 2
_MIN_GROUPS_IF_LIKELY = 3
_MIN_GROUPS_IF_UNLIKELY = 5


@dataclass(frozen=True)
class _Token:
    """A word or a number in a name."""

    text: str
    digits: int = 0  # the number of digits as written, or 0 for a word
    is_id: bool = False  # whether the number is clearly an ID, by the preceding word or by its length


def parse_patient_id(text: str) -> str | None:
    """Return the explicit patient ID in a name or a path, such as `patient001` or `sub-01`, or None."""
    for pattern in _PATIENT_IDS:
        match = re.search(pattern, text.casefold())
        if match:
            return match[1].lstrip("0") or "0"
    return None


def is_date(text: str) -> bool:
    """Return whether the text is a date such as `2021-03-05` or `20210305`, perhaps with a time."""
    return bool(_DATE.fullmatch(text))


def infer_patients(names: Collection[str]) -> dict[str, str]:
    """Return a key for each name, shared by names that differ only after their identifier, as `01L` and `01R` do.

    The identifier is the first number that varies, with the words before it. So `benign_001` and `malignant_001`
    are two patients. Words for a patient's views, such as `slice12` or `left`, are left out. The result is empty if
    the names show no patients.
    """
    codes = _find_random_codes(names)
    all_tokens = {name: _tokenise(name, codes) for name in names}
    tokens = {name: _drop_views(all_tokens[name]) for name in names}
    has_views = 2 * sum(tokens[name] != all_tokens[name] for name in names) >= len(names)
    numbers = [[token for token in each if token.digits] for each in tokens.values()]
    for index in range(max(map(len, numbers), default=0)):
        keys = _join_tokens({name: _cut_after_number(tokens[name], index) for name in names})
        needed = _count_groups_needed([each[index:] for each in numbers if each[index:]], has_views)
        if needed and len(set(keys.values())) >= needed:
            return keys
    keys = _join_tokens(tokens)
    are_cropped = any(_CROPPED_VIEWS.fullmatch(token.text) for each in all_tokens.values() for token in each)
    needed = _MIN_GROUPS_IF_LIKELY if are_cropped else _MIN_GROUPS_IF_UNLIKELY
    return keys if has_views and len(set(keys.values())) >= needed else {}


def _count_groups_needed(numbers: Collection[list[_Token]], has_views: bool) -> int | None:
    """Return how many distinct values each name's first number needs to be a patient ID, or None if it cannot be."""
    values = {first.text for first, *_ in numbers}
    if len(values) < 2 or all(map(_YEAR.fullmatch, values)):
        return None
    if has_views or all(first.is_id for first, *_ in numbers):
        return _MIN_GROUPS_IF_CERTAIN
    is_shorter_than_next = any(rest and first.digits < rest[0].digits for first, *rest in numbers)
    return _MIN_GROUPS_IF_UNLIKELY if is_shorter_than_next else _MIN_GROUPS_IF_LIKELY


def _split_words(name: str) -> list[str]:
    """Return the words in lower case. A date is one word, and a coordinate becomes the word `tile`."""
    text = _DATE.sub(lambda date: f" {re.sub(r'[^0-9]', '', date[0])[:8]} ", name.casefold())
    return _WORD.findall(_COORDINATE.sub(" tile ", text))


def _find_random_codes(names: Collection[str]) -> set[str]:
    """Return the hashes and random codes. Unlike `s01e02`, each has a unique pattern of letters and digits."""
    forms = {word: re.sub(r"\d+", "#", word) for name in names for word in _split_words(name)}
    counts = Counter(forms.values())
    unique = {word for word, form in forms.items() if form.count("#") > 1 and counts[form] == 1}
    return unique | set(filter(_HASH.fullmatch, forms))


def _tokenise(name: str, codes: Collection[str]) -> list[_Token]:
    tokens: list[_Token] = []
    for word in _split_words(name):
        if is_date(word):
            tokens.append(_Token(f"date {word}"))
        elif word in codes:
            tokens.append(_Token(word, len(word), is_id=True))
        else:
            spaced = _COORDINATE_IN_A_WORD.sub(" tile ", f" {word}" if tokens else word)
            for text in re.findall(r"\d+|[^\d ]+", spaced):
                tokens.append(_make_token(text, tokens[-1].text if tokens else ""))
    return tokens


def _make_token(text: str, previous: str) -> _Token:
    if not text.isdecimal() or (_COHORT_WORDS.fullmatch(previous) and len(text) < 3):
        return _Token(text)
    return _Token(text.lstrip("0") or "0", len(text), len(text) >= 5 or bool(_ID_WORDS.fullmatch(previous)))


def _drop_views(tokens: list[_Token]) -> list[_Token]:
    kept = []
    view = ""
    for token in tokens:
        if _CROPPED_VIEWS.fullmatch(token.text) or _NUMBERED_VIEWS.fullmatch(token.text):
            view = token.text
        elif view and token.digits:
            view = view if view in ("tile", "patch") else ""  # a tile may have several numbers
        else:
            view = ""
            if not _NAMED_VIEWS.fullmatch(token.text):
                kept.append(token)
    return kept


def _cut_after_number(tokens: list[_Token], index: int) -> list[_Token]:
    """Return the tokens up to the number with that index, or only that number if it is as long as a record number."""
    positions = [position for position, token in enumerate(tokens) if token.digits]
    if len(positions) <= index:
        return tokens
    number = tokens[positions[index]]
    return [number] if len(number.text) >= _MIN_RECORD_NUMBER_DIGITS else tokens[: positions[index] + 1]


def _join_tokens(tokens: Mapping[str, list[_Token]]) -> dict[str, str]:
    return {name: " ".join(token.text for token in each) or name for name, each in tokens.items()}
