"""Cut texts into word pieces, with a stored tokenizer or a learnt one."""

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.texts.byte_pairs import UNKNOWN, learn_tokenizer, stands_alone
from segwright.volumes.box import Array


class Vocabulary:
    """A tokenizer.json. Its ids end with the padding and the mask, whatever special tokens the tokenizer has."""

    def __init__(self, stored: str) -> None:
        import tokenizers

        try:
            unpadded = json.loads(stored) | {"padding": None, "truncation": None}
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(unpadded))
            # From tokenizers 1.0, only a compiled tokenizer encodes.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # before 1.0, the library raises no narrower kind
            raise InputError(
                f"The tokenizer cannot be read by tokenizers {tokenizers.__version__} ({error}). Give a tokenizer.json."
            ) from error
        self.stored = stored
        self.size: int = max(self._tokenizer.get_vocab().values()) + 3

    @staticmethod
    def learn(texts: Iterable[str], size: int) -> "Vocabulary":
        """Return a byte-pair encoding of these texts, with `size` ids in all."""
        return Vocabulary(learn_tokenizer(texts, size - 2))

    def encode(self, text: str) -> Array:
        """Return the ids of the text's pieces and the number of each one's word, shaped (2, pieces)."""
        ids = self._ids(text)
        if not ids:
            return np.array([[self.size - 2], [0]], np.int64)
        return np.array([ids, self._word_numbers(text, ids)], np.int64)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _word_numbers(self, text: str, ids: list[int]) -> Array:
        """Return the number of each piece's word. A word ends at a space, and on either side of punctuation."""
        word_ends = np.cumsum([len(self._ids(word)) for word in re.findall(r"\s*\S+", text)])
        is_alone = np.array([piece != UNKNOWN and stands_alone(piece[-1]) for piece in map(self.piece, ids)])
        starts_word = np.isin(np.arange(1, len(ids)), word_ends) | is_alone[1:] | is_alone[:-1]
        return np.concatenate([[0], starts_word.cumsum()])

    def piece(self, index: int) -> str:
        """Return the letters of the piece with that id."""
        return self._tokenizer.id_to_token(index) or "_"

    def window(self, encoded: Array, start: int, length: int) -> Array:
        """Return that stretch of an encoded text. In the padding at its end, the words are numbered -1."""
        window = np.repeat([[self.size - 2], [-1]], length, 1)
        part = encoded[:, start : start + length]
        window[:, : part.shape[1]] = part
        return window
