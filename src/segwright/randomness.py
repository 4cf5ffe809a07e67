"""Randomness addressed by key, so that there is no generator state to save or to share among ranks."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return a generator that is reproducible for the same arguments, and independent for different arguments."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), len(position), *position])


def torch_seed(seed: int, purpose: str, *position: int) -> int:
    """Return a seed for PyTorch that depends only on the arguments."""
    return int(generator(seed, purpose, *position).integers(2**63))
