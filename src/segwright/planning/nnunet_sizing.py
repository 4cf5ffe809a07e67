"""nnU-Net's arithmetic for spacing, patch, pooling and batch. Axes are in its order, the coarsest first."""

import math
from dataclasses import dataclass

import numpy as np

from segwright.networks.architecture import round_up_shape
from segwright.networks.cost import stage_voxels, unet_cost
from segwright.networks.unet import UNetConfig
from segwright.networks.unet_rules import residual_blocks
from segwright.volumes.box import Array, Shape

_REFERENCE_BATCH = {2: 12, 3: 2}


@dataclass(frozen=True)
class Planner:
    """The limits within which one of nnU-Net's planners works."""

    activations: dict[int, float]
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
    """Return the voxel size that nnU-Net trains at. Both arrays are shaped (cases, axes)."""
    spacing = np.median(spacings, axis=0)
    shape = np.median(shapes, axis=0)
    thick = spacing.argmax()
    others = np.delete(spacing, thick).max()
    if len(spacing) == 3 and spacing[thick] > 3 * others and 3 * shape[thick] < np.delete(shape, thick).min():
        low = np.percentile(spacings[:, thick], 10)
        spacing[thick] = others + 1e-5 if low < others else low
    return spacing


def plan_network(planner: Planner, patch: Array | Shape, spacing: Array) -> UNetConfig:
    """Return the U-Net that nnU-Net builds for a patch."""
    size = np.array(patch)
    dims = len(spacing)
    convolved = np.zeros(dims, bool)
    kernels = []
    strides = [(1,) * dims]
    while (can_halve := size >= 8).any():
        can_halve &= spacing / spacing[can_halve].min() < 2
        if can_halve.sum() == 1 and size[can_halve][0] < 12:
            break
        convolved |= spacing / spacing.min() < 2
        kernels.append(tuple(np.where(convolved, 3, 1).tolist()))
        strides.append(tuple(np.where(can_halve, 2, 1).tolist()))
        size = np.where(can_halve, np.ceil(size / 2), size)
        spacing = spacing * strides[-1]
    stages = len(strides)
    return UNetConfig(
        widths=tuple(min(32 * 2**stage, 512 if dims == 2 else 320) for stage in range(stages)),
        kernels=(*kernels, (3,) * dims),
        strides=tuple(strides),
        encoder_blocks=tuple(residual_blocks(stages)) if planner.residual else (2,) * stages,
        decoder_blocks=(1 if planner.residual else 2,) * len(kernels),
        residual=planner.residual,
        skips="concatenate",
        norm="instance",
        leak=0.01,
        bias=True,
        init="he",
    )


def fit_patch(planner: Planner, spacing: Array, shape: Array, labels: int) -> tuple[Shape, UNetConfig]:
    """Return the largest patch that the planner's GPU holds for a median case of that shape, and its network."""
    dims = len(spacing)
    voxels = 256**3 if dims == 3 else 2048**2
    wanted = np.minimum(np.rint(1 / spacing * (voxels / np.prod(1 / spacing)) ** (1 / dims)), shape)
    while True:
        network = plan_network(planner, wanted, spacing)
        patch = round_up_shape(tuple(wanted), network.divisor)
        least_batch = _REFERENCE_BATCH[dims] if planner.residual else 2
        if (
            _count_activations(network, patch, labels) / _REFERENCE_BATCH[dims] * least_batch
            <= planner.activations[dims]
        ):
            return patch, network
        step = np.eye(dims, dtype=int)[np.argsort(patch / shape, kind="stable")[-1]]
        wanted = patch - step * plan_network(planner, patch - step * network.divisor, spacing).divisor


def plan_batch(planner: Planner, network: UNetConfig, patch: Shape, labels: int, data_voxels: float) -> int:
    """Return the largest batch that the planner's GPU holds, within its share of the data set."""
    fitting = round(
        planner.activations[len(patch)] / _count_activations(network, patch, labels) * _REFERENCE_BATCH[len(patch)]
    )
    return max(min(fitting, round(data_voxels * planner.most_covered / math.prod(patch))), 2)


def has_low_resolution(planner: Planner, spacing: Array, shape: Array, labels: int) -> bool:
    """Return whether nnU-Net would plan a cascade: a patch sees a quarter of a case only at half the voxels or less."""
    coarse = spacing.copy()
    patch, _ = fit_patch(planner, spacing, shape, labels)
    while math.prod(patch) / np.prod(spacing / coarse * shape) < 0.25:
        fine = coarse.max() / coarse > 2
        coarse[fine if fine.any() else ~fine] *= 1.03
        patch = fit_patch(planner, coarse, np.rint(spacing / coarse * shape), labels)[0]
    return bool(np.prod(coarse / spacing) >= 2)


def _count_activations(network: UNetConfig, patch: Shape, labels: int) -> float:
    """Count a sample's activations as nnU-Net does, which includes residual shortcuts that only pool."""
    activations = unet_cost(network, 1, labels, patch).activations
    if network.residual:
        stages = zip(network.widths, network.widths[1:], stage_voxels(network, patch)[1:], strict=False)
        activations += sum(width * voxels for before, width, voxels in stages if width == before)
    return activations
