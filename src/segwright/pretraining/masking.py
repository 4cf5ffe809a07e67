"""What is hidden from a sample, what must be told from the rest, and how rehearsed samples are mixed."""

import math

import numpy as np
from torch import Tensor

from segwright.volumes.box import Array

_MASKED, _SWAPPED = 0.8, 0.1


def kept_tokens(noise: Array, hidden: float) -> Array:
    """The indices of the least noise along the last axis. At least one is kept, and one hidden."""
    count = min(max(math.floor(noise.shape[-1] * (1 - hidden) + 1e-9), 1), noise.shape[-1] - 1)
    return np.argsort(noise, kind="stable")[..., :count]


def standardised(patches: Tensor) -> Tensor:
    return (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6).sqrt()


def chosen_words(words: Array, share: float, rng: np.random.Generator) -> Array:
    """Whole words, until they cover that share of the tokens. `words` has each token's word, or -1 in padding."""
    numbers, lengths = np.unique(words[words >= 0], return_counts=True)
    order = rng.permutation(len(numbers))
    return np.isin(words, numbers[order[: np.searchsorted(lengths[order].cumsum(), share * lengths.sum()) + 1]])


def corrupted(tokens: Array, chosen: Array, vocabulary: int, rng: np.random.Generator) -> Array:
    """The vocabulary ends with the padding and the mask."""
    draws, others = rng.random(len(tokens)), rng.integers(vocabulary - 2, size=len(tokens))
    return np.select(
        [chosen & (draws < _MASKED), chosen & (draws < _MASKED + _SWAPPED)], [vocabulary - 1, others], tokens
    )


def mixed_images(own: Tensor, partner: Tensor, share: float) -> Tensor:
    return partner.lerp(own, share)


def mixed_tokens(own: Array, partner: Array, keeps_own: Array) -> Array:
    """For ids and for attention alike. Neither can be interpolated."""
    return np.where(keeps_own, own, partner)
