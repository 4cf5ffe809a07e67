"""Choose which patches and words of a sample are hidden, and what the network is shown in their place."""

import math

import numpy as np
from torch import Tensor

from segwright.volumes.box import Array

_MASKED_SHARE = 0.8
_SWAPPED_SHARE = 0.1


def keep_tokens(noise: Array, hidden_share: float) -> Array:
    """Return the indices of the least noise along the last axis. At least one token is kept, and one hidden."""
    count = min(max(math.floor(noise.shape[-1] * (1 - hidden_share) + 1e-9), 1), noise.shape[-1] - 1)
    return np.argsort(noise, kind="stable")[..., :count]


def standardise(patches: Tensor) -> Tensor:
    """Return the patches, shaped (..., values), each with a mean of 0 and a variance of 1."""
    return (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6).sqrt()


def choose_words(words: Array, share: float, rng: np.random.Generator) -> Array:
    """Return a mask of whole words that cover that share of the tokens. `words` has each token's word, or -1."""
    numbers, lengths = np.unique(words[words >= 0], return_counts=True)
    order = rng.permutation(len(numbers))
    return np.isin(words, numbers[order[: np.searchsorted(lengths[order].cumsum(), share * lengths.sum()) + 1]])


def corrupt_tokens(tokens: Array, chosen: Array, vocabulary: int, rng: np.random.Generator) -> Array:
    """Return the tokens with the chosen ones masked, swapped or kept, as BERT does. The last two ids are special."""
    draws = rng.random(len(tokens))
    swaps = rng.integers(vocabulary - 2, size=len(tokens))
    conditions = [chosen & (draws < _MASKED_SHARE), chosen & (draws < _MASKED_SHARE + _SWAPPED_SHARE)]
    return np.select(conditions, [vocabulary - 1, swaps], tokens)
