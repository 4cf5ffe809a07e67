"""Muon's Newton-Schulz steps by the C kernels, which compute only half of each symmetric product."""

import ctypes

from torch import Tensor

from segwright.kernels import library
from segwright.kernels.library import PANEL, Job, can_launch

_MAX_SIZE = 128  # as in muon.c: a thread takes a whole matrix, so PyTorch shares larger ones better


class _NewtonSchulzJob(Job):
    """`struct newton_schulz` in muon.c."""

    _fields_ = (
        ("grams", ctypes.c_void_p),
        ("results", ctypes.c_void_p),
        ("size", ctypes.c_int64),
        ("steps", ctypes.c_int64),
        ("coefficients", ctypes.c_double * 3),
    )


def suits_newton_schulz_kernel(grams: Tensor) -> bool:
    """Return whether the kernel should take these Gram matrices, shaped (batch, size, size)."""
    return can_launch(grams) and grams.shape[1] % PANEL == 0 and grams.shape[1] <= _MAX_SIZE


def run_newton_schulz(grams: Tensor, coefficients: tuple[float, float, float], steps: int) -> Tensor:
    """Return the product of the steps' factors for each Gram matrix of trace 1."""
    results = grams.new_empty(grams.shape)
    job = _NewtonSchulzJob(size=grams.shape[1], steps=steps, coefficients=coefficients)
    library.launch("newton_schulz", len(grams), job.bind(grams=grams.contiguous(), results=results))
    return results
