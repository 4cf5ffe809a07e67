"""Muon's update by the C kernels, which compute only half of each symmetric product."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from segwright.kernels import library
from segwright.kernels.library import PANEL, Job, can_launch

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients for the Newton-Schulz steps."""
STEPS = 5
EPSILON = 1e-7
"""Added to an update's norm."""
_MAX_SIZE = 320  # as in muon.c: a thread takes a whole matrix, so PyTorch shares larger ones better


class _MuonJob(Job):
    """`struct muon` in muon.c."""

    _fields_ = (
        ("layers", ctypes.c_void_p),
        *[(name, ctypes.c_int64) for name in ("count", "taken", "steps")],
        ("coefficients", ctypes.c_double * 3),
        *[(name, ctypes.c_double) for name in ("epsilon", "kept", "rate")],
    )


def suits_muon_kernel(matrix: Tensor, update: Tensor) -> bool:
    """Return whether the kernel should update this matrix."""
    size, columns = matrix.shape
    fits = size % PANEL == 0 and columns % PANEL == 0 and size <= _MAX_SIZE
    return fits and matrix.is_contiguous() and update.is_contiguous() and can_launch(matrix, update)


def apply_muon(pairs: Sequence[tuple[Tensor, Tensor]], kept: float, rate: float) -> None:
    """Multiply each matrix by `kept`, and subtract `rate` times its orthogonalised update, in place."""
    largest_first = sorted(pairs, key=lambda pair: -len(pair[0]) * pair[0].numel())  # so that threads end together
    layers = [[matrix.data_ptr(), update.data_ptr(), *matrix.shape] for matrix, update in largest_first]
    job = _MuonJob(count=len(layers), steps=STEPS, coefficients=COEFFICIENTS, epsilon=EPSILON, kept=kept, rate=rate)
    library.launch("muon", torch.get_num_threads(), job.bind(layers=torch.tensor(layers, device="cpu")))
    torch.autograd.graph.increment_version([matrix for matrix, _ in pairs])
