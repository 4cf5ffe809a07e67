"""Resample patches for augmentation. Volumes use the C kernel, as PyTorch's `grid_sample` is fast only in 2D."""

import ctypes

from torch import Tensor
from torch.nn.functional import grid_sample

from segwright.kernels import library
from segwright.kernels.library import Job, can_launch

_MAX_VOXELS = 2**30  # the kernel has indices of 32 bits


class _WarpJob(Job):
    """`struct warp` in warp.c."""

    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("input", "grid", "output")],
        ("channels", ctypes.c_int64),
        ("size", ctypes.c_int64 * 3),
        *[(name, ctypes.c_int64) for name in ("slices", "points")],
    )


def sample_linearly(values: Tensor, grid: Tensor) -> Tensor:
    """Return finite values, shaped (samples, channels, *size), at the positions of a grid, as `grid_sample` does."""
    is_batch_of_volumes = values.ndim == grid.ndim == 5 and len(values) == len(grid) and grid.shape[-1] == 3
    fits = is_batch_of_volumes and values.shape[2:].numel() <= _MAX_VOXELS
    if not (fits and can_launch(values, grid)) or values.requires_grad or grid.requires_grad:
        return grid_sample(values, grid, align_corners=False)
    samples, channels, *size = values.shape
    output = values.new_empty(samples, channels, *grid.shape[1:-1])
    job = _WarpJob(channels=channels, size=tuple(size), slices=grid.shape[1], points=grid.shape[2:4].numel())
    job = job.bind(input=values.contiguous(), grid=grid.contiguous(), output=output)
    library.launch("warp", samples * job.slices, job)
    return output
