"""Cut texts into word pieces, with a stored tokenizer or a learnt byte-pair encoding (Sennrich et al. 2016)."""

import heapq
import json
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.volumes.box import Array

UNKNOWN = "[UNK]"

Pair = tuple[int, int]


class Vocabulary:
    """Wraps a tokenizer.json. The last two ids are padding and mask, whatever special tokens the tokenizer has."""

    def __init__(self, stored: str) -> None:
        import tokenizers

        try:
            unpadded = json.loads(stored) | {"padding": None, "truncation": None}
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(unpadded))
            # From tokenizers 1.0, only a compiled tokenizer encodes.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # before 1.0, the library raises a plain Exception
            raise InputError(
                f"The tokenizer cannot be read by tokenizers {tokenizers.__version__} ({error}). Give a tokenizer.json."
            ) from error
        self.stored = stored
        self.size: int = max(self._tokenizer.get_vocab().values()) + 3

    @staticmethod
    def learn(texts: Iterable[str], size: int) -> "Vocabulary":
        """Learn a byte-pair encoding with up to `size` ids. It splits text into words like BERT."""
        pieces, merges = _learn_merges(_word_counts(texts), size - 2)  # the tokenizers library cannot train
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
        tokenizer = {  # in the format that every release of tokenizers reads
            "version": "1.0",
            "added_tokens": [{"id": 0, "content": UNKNOWN, **flags}],
            "normalizer": {"type": "BertNormalizer", **cleaning},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {
                "type": "BPE",
                "unk_token": UNKNOWN,
                "vocab": {piece: index for index, piece in enumerate(pieces)},
                "merges": [[pieces[left], pieces[right]] for left, right in merges],
            },
        }
        return Vocabulary(json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")))

    def encode(self, text: str) -> Array:
        """Return the text's token ids and each token's word index, shaped (2, pieces)."""
        ids = self._ids(text)
        if not ids:
            return np.array([[self.size - 2], [0]], np.int64)
        return np.array([ids, self._word_indices(text, ids)], np.int64)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _word_indices(self, text: str, ids: list[int]) -> Array:
        """Return each piece's word index. A word ends at a space, and on either side of punctuation."""
        word_ends = np.cumsum([len(self._ids(word)) for word in re.findall(r"\s*\S+", text)])
        is_alone = np.array([piece != UNKNOWN and _is_whole_word(piece[-1]) for piece in map(self.piece, ids)])
        starts_word = np.isin(np.arange(1, len(ids)), word_ends) | is_alone[1:] | is_alone[:-1]
        return np.concatenate([[0], starts_word.cumsum()])

    def piece(self, index: int) -> str:
        """Return the text of the piece with id `index`."""
        return self._tokenizer.id_to_token(index) or "_"

    def window(self, encoded: Array, start: int, length: int) -> Array:
        """Return `length` pieces of an encoded text from `start`. Padding at the end has the word index -1."""
        window = np.repeat([[self.size - 2], [-1]], length, 1)
        part = encoded[:, start : start + length]
        window[:, : part.shape[1]] = part
        return window


def _is_whole_word(character: str) -> bool:
    """Return whether BERT takes a character for a whole word: it is punctuation or a Chinese ideograph."""
    is_punctuation = character in string.punctuation or unicodedata.category(character).startswith("P")
    return is_punctuation or re.match(r"CJK \w+ IDEOGRAPH", unicodedata.name(character, "")) is not None


def _word_counts(texts: Iterable[str]) -> Counter[str]:
    """Return how often each word occurs, in lower case and without accents or control characters."""
    counts: Counter[str] = Counter()
    for chunk, count in Counter(chunk for text in texts for chunk in text.split()).items():
        characters = unicodedata.normalize("NFD", chunk.replace("\N{REPLACEMENT CHARACTER}", ""))
        kept = (c for c in characters if unicodedata.category(c) not in ("Mn", "Cc", "Cf", "Co", "Cs"))
        spaced = "".join(f" {c} " if _is_whole_word(c) else c.lower() for c in kept)
        for word in spaced.split():
            counts[word] += count
    return counts


def _learn_merges(counts: Mapping[str, int], size: int) -> tuple[list[str], list[Pair]]:
    """Return the pieces, and the pairs of them that were merged. Of equally frequent pairs, the earliest wins."""
    pieces = [UNKNOWN, *sorted({character for word in counts for character in word})]
    ids = {piece: index for index, piece in enumerate(pieces)}
    spellings = {word: [ids[character] for character in word] for word in counts}
    frequencies: Counter[Pair] = Counter()
    words_by_pair: dict[Pair, set[str]] = defaultdict(set)
    for word, spelling in spellings.items():
        for pair in pairwise(spelling):
            frequencies[pair] += counts[word]
            words_by_pair[pair].add(word)

    queue = sorted((-frequency, pair) for pair, frequency in frequencies.items())
    merges: list[Pair] = []
    while queue and len(pieces) < size:
        negated, best = heapq.heappop(queue)
        if -negated != frequencies[best]:  # its frequency has changed, and it was queued again
            continue
        merges.append(best)
        piece = pieces[best[0]] + pieces[best[1]]
        if piece not in ids:
            ids[piece] = len(pieces)
            pieces.append(piece)
        changes: Counter[Pair] = Counter()
        for word in words_by_pair.pop(best):
            for pair in pairwise(spellings[word]):
                changes[pair] -= counts[word]
            spellings[word] = _merge_pair(spellings[word], best, ids[piece])
            for pair in pairwise(spellings[word]):
                changes[pair] += counts[word]
                words_by_pair[pair].add(word)
        frequencies.update(changes)
        for pair, change in changes.items():
            if change and frequencies[pair]:
                heapq.heappush(queue, (-frequencies[pair], pair))
    return pieces, merges


def _merge_pair(spelling: list[int], pair: Pair, piece: int) -> list[int]:
    """Return the spelling with `piece` in place of each occurrence of `pair`, from left to right."""
    merged: list[int] = []
    for index in spelling:
        if merged and (merged[-1], index) == pair:
            merged[-1] = piece
        else:
            merged.append(index)
    return merged
