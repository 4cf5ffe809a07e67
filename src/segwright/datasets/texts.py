"""Texts from a text file, a table or JSON lines, and their word pieces."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from segwright.datasets.table import Table, column_name, read_table
from segwright.errors import InputError, some
from segwright.storage.text import read_text
from segwright.volumes.box import Array

_LINES, _TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
_MOST_BYTES = 2**31
_UNKNOWN = "[UNK]"
log = logging.getLogger(__name__)


def is_text_file(path: Path) -> bool:
    return path.suffix.lower() in (".txt", *_LINES, *_TABLES)


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in _LINES


def read_records(path: Path, field: str | None) -> tuple[Table, dict[int, str]]:
    """The file as a table, and the text of each row that has one. In a text file, each line is a row."""
    wanted = column_name(field or "text")
    if path.suffix.lower() in _TABLES:
        table = read_table(path, wanted.__eq__, _MOST_BYTES) or read_table(path, bool, _MOST_BYTES)
    elif is_json_lines(path):
        table = json_lines(path)
    else:
        lines = enumerate(read_text(path, _MOST_BYTES).split("\n"), 1)
        table = Table(path, [wanted], {number: [line.strip()] for number, line in lines if line.strip()})
    if table is None or not table.rows:
        raise InputError(f"{path}: holds no text. Check that it is the right file.")
    if (cells := table.column(wanted)) is None:
        lack = f"has no field {field}" if field else "does not say which field holds the text"
        raise InputError(f"{path}: {lack}. Give as the field one of {some(filter(None, table.columns), 20)}.")
    if not (texts := {number: text for number, text in cells.items() if text}):
        raise InputError(f"{path}: its field {wanted} is empty in every row. Give another.")
    if blank := [number for number in cells if number not in texts]:
        log.warning("%s: the field %s is missing or empty in row(s) %s, which are left out.", path, wanted, some(blank))
    return table, texts


def json_lines(path: Path) -> Table:
    rows = {}
    for number, line in enumerate(read_text(path, _MOST_BYTES).split("\n"), 1):
        try:
            if line.strip():
                rows[number] = {column_name(key): _as_cell(value) for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}, row {number}: is not one JSON object. Write one on each line.") from error
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    return Table(path, columns, {number: [row.get(key, "") for key in columns] for number, row in rows.items()})


def names_of(table: Table) -> dict[int, str]:
    """From the column `case` or `id`, or else each row's number."""
    names = table.column("case") or table.column("id") or {number: str(number) for number in table.rows}
    rows: dict[str, int] = {}
    for number, name in names.items():
        if not name or rows.setdefault(name, number) != number:
            raise InputError(f"{table.path}, row {number}: needs a case or id of its own. Give it one.")
    return names


def _as_cell(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_as_cell, value))
    return "" if value is None else str(value).encode(errors="replace").decode().strip()


class Vocabulary:
    """Its ids end with the padding and the mask, whatever special tokens the tokenizer has."""

    def __init__(self, stored: str) -> None:
        from tokenizers import Tokenizer

        try:
            self._tokenizer: Tokenizer = Tokenizer.from_str(stored)
        except Exception as error:  # the library raises no narrower kind
            raise InputError(f"The tokenizer cannot be read ({error}). Give a tokenizer.json.") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.stored, self.size = stored, max(self._tokenizer.get_vocab().values()) + 3

    @staticmethod
    def learnt(texts: Iterable[str], size: int) -> "Vocabulary":
        """Byte-pair merges, since WordPiece's training is not repeatable."""
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

        tokenizer = Tokenizer(models.BPE(unk_token=_UNKNOWN))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        tokenizer.train_from_iterator(
            texts, trainers.BpeTrainer(vocab_size=size - 2, special_tokens=[_UNKNOWN], show_progress=False)
        )
        return Vocabulary(tokenizer.to_str())

    def encoded(self, text: str) -> Array:
        """Shape (2, pieces): the ids, and the number of each one's word."""
        found = self._tokenizer.encode(text, add_special_tokens=False)
        return np.array([found.ids or [self.size - 2], [word or 0 for word in found.word_ids] or [0]], np.int64)

    def piece(self, index: int) -> str:
        return self._tokenizer.id_to_token(index) or "_"

    def window(self, encoded: Array, start: int, length: int) -> Array:
        """Padded to that length, where the words are numbered -1."""
        window = np.repeat([[self.size - 2], [-1]], length, 1)
        part = encoded[:, start : start + length]
        window[:, : part.shape[1]] = part
        return window
