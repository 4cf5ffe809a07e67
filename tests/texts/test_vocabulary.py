"""Vocabularies give the same ids with every release of tokenizers."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

from segwright.errors import InputError
from segwright.texts.vocabulary import Vocabulary

TEXTS = ["low low low low low", "Lower, lower!", "newest " * 6, "wídest widest widest"]


def pieces(vocabulary, text):
    return [vocabulary.piece(index) for index in vocabulary.encode(text)[0]]


def test_the_most_frequent_pairs_are_merged_first():
    vocabulary = Vocabulary.learn(TEXTS, 19)
    assert json.loads(vocabulary.stored)["model"]["merges"] == [["e", "s"], ["es", "t"], ["l", "o"], ["lo", "w"]]
    assert vocabulary.size == 19
    assert pieces(vocabulary, "LÓWEST z") == ["low", "est", "[UNK]"]


def test_words_end_at_spaces_and_punctuation():
    vocabulary = Vocabulary.learn([*TEXTS, "肺炎"], 21)
    text = " lowest,widest\n low肺炎!"
    assert pieces(vocabulary, text) == ["low", "est", ",", "w", "i", "d", "est", "low", "肺", "炎", "!"]
    assert vocabulary.encode(text)[1].tolist() == [0, 0, 1, 2, 2, 2, 2, 3, 4, 5, 6]
    assert vocabulary.encode(" ").tolist() == [[19], [0]]


def test_a_stored_vocabulary_gives_the_ids_that_it_gave():
    with safe_open(Path(__file__).parents[1] / "samples/kinds-1/exports/texts.safetensors", "np") as file:
        (record,) = file.metadata().values()
    vocabulary = Vocabulary(json.loads(record)["text"]["tokenizer"])
    assert vocabulary.encode("A fracture of the fémur").tolist() == [
        [1, 0, 7, 1, 2, 0, 9, 7, 3, 0, 0, 0, 0, 3, 0, 3, 0, 9, 7],
        [0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4],
    ]


def test_a_tokenizers_own_padding_and_truncation_are_not_applied():
    stored = json.loads(Vocabulary.learn(TEXTS, 19).stored)
    stored["truncation"] = {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0}
    assert pieces(Vocabulary(json.dumps(stored)), "lowest low") == ["low", "est", "low"]


@pytest.mark.parametrize("stored", ["a b c", "[]", '{"model": {"type": "Other"}}'])
def test_a_file_that_is_no_tokenizer_is_refused(stored):
    with pytest.raises(InputError, match="tokenizer cannot be read"):
        Vocabulary(stored)
