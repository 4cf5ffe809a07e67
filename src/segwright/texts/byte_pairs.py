"""Learn a byte-pair encoding (Sennrich et al. 2016) from texts. The tokenizers library can only apply one."""

import heapq
import json
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

UNKNOWN = "[UNK]"

Pair = tuple[int, int]


def learn_tokenizer(texts: Iterable[str], size: int) -> str:
    """Return a tokenizer.json with `size` pieces, or with as many as the texts' characters and words call for.

    It cleans and splits text as BERT does. It is in the format that every release of tokenizers reads.
    """
    pieces, merges = _learn_merges(_word_counts(texts), size)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": UNKNOWN, **flags}],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "BPE",
            "unk_token": UNKNOWN,
            "vocab": {piece: index for index, piece in enumerate(pieces)},
            "merges": [[pieces[left], pieces[right]] for left, right in merges],
        },
    }
    return json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))


def stands_alone(character: str) -> bool:
    """Return whether BERT takes a character for a whole word: it is punctuation or a Chinese ideograph."""
    is_punctuation = character in string.punctuation or unicodedata.category(character).startswith("P")
    return is_punctuation or re.match(r"CJK \w+ IDEOGRAPH", unicodedata.name(character, "")) is not None


def _word_counts(texts: Iterable[str]) -> Counter[str]:
    """Return how often each word occurs, in lower case and without accents or control characters."""
    counts: Counter[str] = Counter()
    for chunk, count in Counter(chunk for text in texts for chunk in text.split()).items():
        characters = unicodedata.normalize("NFD", chunk.replace("\N{REPLACEMENT CHARACTER}", ""))
        kept = (c for c in characters if unicodedata.category(c) not in ("Mn", "Cc", "Cf", "Co", "Cs"))
        spaced = "".join(f" {c} " if stands_alone(c) else c.lower() for c in kept)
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
