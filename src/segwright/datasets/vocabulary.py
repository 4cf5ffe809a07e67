"""The word pieces of texts."""

from collections.abc import Iterable

import numpy as np

from segwright.errors import InputError
from segwright.volumes.box import Array

_UNKNOWN = "[UNK]"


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
