"""Randomness addressed by key, so that there is no generator state to save or to share among ranks."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The same arguments always give the same draws; any other arguments give independent ones."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), len(position), *position])


def torch_seed(seed: int, purpose: str, *position: int) -> int:
    return int(generator(seed, purpose, *position).integers(2**63))
