"""Find the patient of each case, in a table, a DICOM header or a name, so that none is on both sides of a split."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from segwright.data.case import Dataset
from segwright.data.layouts.case_table import has_image_column, is_table, read_case_names
from segwright.data.naming import strip_common_folder
from segwright.data.table import Table, read_table
from segwright.errors import format_list
from segwright.volumes.formats.names import format_name, stem

Patients = dict[str, str]  # the patient of each case, by the case's name
_PATIENT_COLUMN = re.compile(
    r"((patient|subject|participant|person|volunteer|donor|animal|mouse|pat|pt|u?subj)"
    r"[\W_]*(id|no|nr|num|number|name|code)?|pid|mrn|(medical_record|hospital|nhs)_(id|no|number))[\W_]*"
)
_NO_PATIENT = re.compile(r"(?!0\Z)(anon\D*|unknown|none|null|n/?a|nan|removed|[-_?0]*)", re.IGNORECASE)  # 0 is an ID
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
_RECORD_NUMBER_DIGITS = 6
# How many groups it takes to believe in a grouping. Fewer may well be classes, sites or magnifications.
_MIN_GROUPS_IF_CERTAIN = 2
_MIN_GROUPS_IF_LIKELY = 3
_MIN_GROUPS_IF_UNLIKELY = 5
log = logging.getLogger(__name__)


def group_by_patient(dataset: Dataset, data: Path) -> Dataset:
    """Return the data set with its cases grouped by patient, unless the folder or table `data` has grouped them."""
    if dataset.parts:
        parts = tuple(group_by_patient(part, part.root) for part in dataset.parts)
        groups = {name: group for part in parts for name, group in part.groups.items()}
        return replace(dataset, parts=parts, groups=groups)
    if len(dataset.cases) < 2:
        return dataset
    listed = _read_table_patients(dataset, data)
    if dataset.groups:
        if len({(patient, dataset.groups[name]) for name, patient in listed.items()}) == len(set(listed.values())):
            return dataset
        log.info("The column group parts a patient's cases, as a study's arms may. The patients decide the split.")
        dataset = replace(dataset, groups={})
    sources = {"the table of cases": listed}
    if listed.keys() != dataset.cases.keys():  # a column of patients that covers all cases decides alone
        stated = _parse_stated_patients(dataset)
        names = {name: name.removeprefix(dataset.prefix) for name in dataset.cases}
        sources["their DICOM headers"] = _read_dicom_patients(dataset)
        sources["their names"] = stated | _infer_other_patients(names, stated, dataset)
        sources["their folders"] = _infer_other_patients(_describe_folders(dataset), stated, dataset)
    return group_cases(dataset, sources)


def find_patient_ids(dataset: Dataset, data: Path) -> Patients:
    """Return the patient of each case whose table, DICOM header or name states one, as another data set may too."""
    return _parse_stated_patients(dataset) | _read_dicom_patients(dataset) | _read_table_patients(dataset, data)


def group_cases(dataset: Dataset, sources: Mapping[str, Patients]) -> Dataset:
    """Return the data set with those cases in one group that any source gives one patient. Messages name sources."""
    sources = {name: patients for name, patients in sources.items() if len(set(patients.values())) < len(patients)}
    groups = _connect_cases(dataset.cases, sources.values())
    members = defaultdict(list)
    for name, group in groups.items():
        members[group].append(name)
    if len(members) == len(groups):
        return dataset
    evidence = " and ".join(sources)
    if len(members) == 1:
        log.warning("By %s, all cases are of one patient. The scores then say nothing of other patients.", evidence)
        return dataset
    example = format_list(next(names for names in members.values() if len(names) > 1), 3)
    remedy = "To group them otherwise, give a cases.csv with the columns case and group."
    message = "Patients: %d in %d cases, by %s; for instance, %s are one. %s"
    log.info(message, len(members), len(groups), evidence, example, remedy)
    return replace(dataset, groups=groups, by_patient=True)


def restore_patient_groups(dataset: Dataset, patients: Mapping[str, str]) -> Dataset:
    """Return the data set with the groups that a run began with, whatever `group_by_patient` would find."""
    if dataset.parts:
        parts = tuple(restore_patient_groups(part, patients) for part in dataset.parts)
        return replace(dataset, parts=parts, groups=dataset.groups | dict(patients))
    if patients.keys().isdisjoint(dataset.cases):
        return dataset
    return replace(dataset, groups={name: patients.get(name, name) for name in dataset.cases}, by_patient=True)


def list_patient_groups(dataset: Dataset) -> Patients:
    """Return the groups that `group_by_patient` found. Each is named after its first case, and so shows no ID."""
    parts = dataset.parts or (dataset,)
    return {name: group for part in parts if part.by_patient for name, group in part.groups.items()}


def read_patient_column(table: Table, names: Mapping[int, str]) -> Patients:
    """Return the patient of each case whose row gives one. `names` has the case of each row."""
    column = next(filter(_PATIENT_COLUMN.fullmatch, table.columns), None)
    if column is None:
        return {}
    index = table.columns.index(column)
    cells = {number: " ".join(row[index].casefold().split()) for number, row in table.rows.items()}
    filled = list(filter(None, cells.values()))
    if len(set(filled)) == len(filled) <= 0.75 * len(cells):
        # A spreadsheet saves merged cells so: each patient stands only in the first of their rows.
        for above, number in pairwise(cells):
            cells[number] = cells[number] or cells[above]
    return _drop_unknown({name: cells[number] for number, name in names.items()})


def _drop_unknown(patients: Patients) -> Patients:
    return {name: patient for name, patient in patients.items() if not _NO_PATIENT.fullmatch(patient)}


def _read_table_patients(dataset: Dataset, data: Path) -> Patients:
    path = data if is_table(data) else dataset.root / "cases.csv"
    table = read_table(path, _PATIENT_COLUMN.fullmatch) if path.is_file() else None
    if table is None:
        return {}
    # The cases may be named in any column, outright or as files. The one that names most of them is taken.
    columns = [{number: row[index] for number, row in table.rows.items()} for index in range(len(table.columns))]
    columns += [{number: stem(Path(cell)) for number, cell in column.items()} for column in columns]
    if has_image_column(path):
        columns.append(read_case_names(path))
    names = {name.removeprefix(dataset.prefix): name for name in dataset.cases}
    candidates = [{number: names[cell] for number, cell in column.items() if cell in names} for column in columns]
    return read_patient_column(table, max(candidates, key=lambda found: len(set(found.values()))))


def _read_dicom_patients(dataset: Dataset) -> Patients:
    cases = [case for case in dataset.cases.values() if format_name(case.images[0]) == "dicom"]
    if not cases:
        return {}
    from segwright.volumes.formats.dicom import read_patient_id  # pydicom is slow to import

    patients = _drop_unknown({case.name: read_patient_id(case.images[0]) or "" for case in cases})
    return patients if len(set(patients.values())) > 1 else {}  # anonymisers often give all the same ID


def _parse_stated_patients(dataset: Dataset) -> Patients:
    patients = {}
    for name, folder in _describe_folders(dataset).items():
        patient = parse_patient_id(name.removeprefix(dataset.prefix)) or parse_patient_id(folder)
        if patient:
            patients[name] = f"patient {patient}"
    return patients


def _describe_folders(dataset: Dataset) -> dict[str, str]:
    """Return the folder of each case's image, below the one that they all share. A date is a visit."""
    paths = strip_common_folder([case.images[0].absolute() for case in dataset.cases.values()])
    folders = ["/".join("visit" if is_date(part) else part for part in path.parent.parts) for path in paths]
    return dict(zip(dataset.cases, folders, strict=True))


def _infer_other_patients(texts: Mapping[str, str], stated: Patients, dataset: Dataset) -> Patients:
    """Return the patients that a text for each case implies, for the cases that state none."""
    texts = {name: text for name, text in texts.items() if name not in stated}
    keys = infer_patients(set(texts.values()))
    patients = {name: keys[text] for name, text in texts.items() if keys.get(text)}
    # Names may begin with the class of a whole image, as `0_001` and `1_001` do, and not with a patient.
    pairs = {(patient, dataset.cases[name].class_names) for name, patient in patients.items()}
    patients_by_class = Counter(classes for _, classes in pairs if len(classes) == 1)
    are_classes = len(patients_by_class) > 1 and max(patients_by_class.values()) == 1
    return {} if are_classes else patients


def _connect_cases(names: Collection[str], sources: Iterable[Patients]) -> dict[str, str]:
    """Return for each case the first of those that a chain of shared patients links it to, by union-find."""
    parents = {name: name for name in sorted(names)}

    def find_root(name: str) -> str:
        while parents[name] != name:
            name = parents[name]
        return name

    for patients in sources:
        first_cases: dict[str, str] = {}
        for name, patient in sorted(patients.items()):
            earlier, later = sorted((find_root(name), find_root(first_cases.setdefault(patient, name))))
            parents[later] = earlier
    return {name: find_root(name) for name in parents}


@dataclass(frozen=True)
class _Token:
    """A word or a number in a name."""

    text: str
    digits: int = 0  # the length of a number as it is written, and 0 for a word
    is_id: bool = False  # whether the number plainly identifies someone: by the word before it, or by its length


def parse_patient_id(text: str) -> str | None:
    """Return the patient that a name or a path states outright, as `patient001` and `sub-01` do."""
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
    """Return how many groups the first of each name's numbers must make to be a patient's, or None if it cannot be."""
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
    """Return the hashes and random codes, whose digits mean nothing alone. Unlike `s01e02`, each has its own form."""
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
    """Return the tokens up to the number with that index. A number as long as a hospital's stands alone."""
    positions = [position for position, token in enumerate(tokens) if token.digits]
    if len(positions) <= index:
        return tokens
    number = tokens[positions[index]]
    return [number] if len(number.text) >= _RECORD_NUMBER_DIGITS else tokens[: positions[index] + 1]


def _join_tokens(tokens: Mapping[str, list[_Token]]) -> dict[str, str]:
    return {name: " ".join(token.text for token in each) or name for name, each in tokens.items()}
