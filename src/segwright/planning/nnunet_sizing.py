"""nnU-Net's arithmetic for spacing, patch, pooling and batch. Axes are in its order, the coarsest first."""

import math
from dataclasses import dataclass

import numpy as np

from segwright.networks.cost import cost_of
from segwright.networks.unet import UNetConfig
from segwright.planning.sizes import RESIDUAL_BLOCKS
from segwright.planning.topology import round_up_shape
from segwright.volumes.box import Array, Shape

_REFERENCE_BATCH = {2: 12, 3: 2}


@dataclass(frozen=True)
class Planner:
    values: dict[int, float]
    """By number of axes: the activations of one sample that its GPU holds, at the reference batch."""
    most_covered: float
    """The share of the data set that a batch may hold."""
    residual: bool


PLANNERS = {
    "nnunet": Planner({3: 560e6, 2: 85e6}, 0.05, False),
    "nnunet-resenc-m": Planner({3: 680e6, 2: 135e6}, 1, True),
    "nnunet-resenc-l": Planner({3: 2100e6, 2: 380e6}, 1, True),
    "nnunet-resenc-xl": Planner({3: 3600e6, 2: 560e6}, 1, True),
}


def target_spacing(spacings: Array, shapes: Array) -> Array:
    """Both have a row for each case."""
    spacing, shape = np.median(spacings, axis=0), np.median(shapes, axis=0)
    thick = spacing.argmax()
    others = np.delete(spacing, thick).max()
    if len(spacing) == 3 and spacing[thick] > 3 * others and 3 * shape[thick] < np.delete(shape, thick).min():
        low = np.percentile(spacings[:, thick], 10)
        spacing[thick] = others + 1e-5 if low < others else low
    return spacing


def network_for(planner: Planner, patch: Array | Shape, spacing: Array) -> UNetConfig:
    size, spacing, dims = np.array(patch), spacing.copy(), len(spacing)
    reached, kernels, strides = np.zeros(dims, bool), [], [(1,) * dims]
    while (able := size >= 8).any():
        able &= spacing / spacing[able].min() < 2
        if able.sum() == 1 and size[able][0] < 12:
            break
        reached |= spacing / spacing.min() < 2
        kernels.append(tuple(np.where(reached, 3, 1).tolist()))
        strides.append(tuple(np.where(able, 2, 1).tolist()))
        size, spacing = np.where(able, np.ceil(size / 2), size), spacing * strides[-1]
    stages = range(len(strides))
    return UNetConfig(
        widths=tuple(min(32 * 2**stage, 512 if dims == 2 else 320) for stage in stages),
        kernels=(*kernels, (3,) * dims),
        strides=tuple(strides),
        encoder_blocks=tuple(RESIDUAL_BLOCKS[min(stage, 3)] if planner.residual else 2 for stage in stages),
        decoder_blocks=(1 if planner.residual else 2,) * len(kernels),
        residual=planner.residual,
        skips="concatenate",
        norm="instance",
        leak=0.01,
        bias=True,
        init="he",
    )


def fit(planner: Planner, spacing: Array, shape: Array, labels: int) -> tuple[Shape, UNetConfig]:
    """The largest patch that the planner's GPU holds, for a median case of that shape."""
    dims = len(spacing)
    voxels = 256**3 if dims == 3 else 2048**2
    wanted = np.minimum(np.rint(1 / spacing * (voxels / np.prod(1 / spacing)) ** (1 / dims)), shape)
    while True:
        network = network_for(planner, wanted, spacing)
        patch = round_up_shape(tuple(wanted), network.divisor)
        least_batch = _REFERENCE_BATCH[dims] if planner.residual else 2
        if _load(network, patch, labels) / _REFERENCE_BATCH[dims] * least_batch <= planner.values[dims]:
            return patch, network
        step = np.eye(dims, dtype=int)[np.argsort(patch / shape, kind="stable")[-1]]
        wanted = patch - step * network_for(planner, patch - step * network.divisor, spacing).divisor


def batch_for(planner: Planner, network: UNetConfig, patch: Shape, labels: int, data_voxels: float) -> int:
    fitting = round(planner.values[len(patch)] / _load(network, patch, labels) * _REFERENCE_BATCH[len(patch)])
    return max(min(fitting, round(data_voxels * planner.most_covered / math.prod(patch))), 2)


def has_low_resolution(planner: Planner, spacing: Array, shape: Array, labels: int) -> bool:
    """Whether nnU-Net would also plan a cascade: a patch sees a quarter of a case only at half the voxels or fewer."""
    coarse, patch = spacing.copy(), fit(planner, spacing, shape, labels)[0]
    while math.prod(patch) / np.prod(spacing / coarse * shape) < 0.25:
        fine = coarse.max() / coarse > 2
        coarse[fine if fine.any() else ~fine] *= 1.03
        patch = fit(planner, coarse, np.rint(spacing / coarse * shape), labels)[0]
    return bool(np.prod(coarse / spacing) >= 2)


def _load(network: UNetConfig, patch: Shape, labels: int) -> float:
    """nnU-Net also counts a residual shortcut that only pools."""
    pooled = np.cumprod([math.prod(stride) for stride in network.strides])
    widths = network.widths
    shortcuts = sum(
        w * math.prod(patch) / p for before, w, p in zip(widths, widths[1:], pooled[1:], strict=False) if w == before
    )
    return cost_of(network, 1, labels, patch).activations + float(shortcuts) * network.residual
