"""The presets: the plan that nnU-Net would make, `3d_fullres` for volumes and `2d` for 2D images.

The functions that take a `Planner` expect the axes in nnU-Net's order, the coarsest first.
"""

import math
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from segwright.choices import Choices
from segwright.errors import format_shape
from segwright.logs import log
from segwright.networks.architecture import round_up_shape
from segwright.networks.unet import UNetConfig, stage_voxels, unet_cost
from segwright.networks.unet_rules import residual_blocks
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import check_spacing, choose_channel_normalisations, is_ct
from segwright.planning.training_rules import OPTIMIZERS
from segwright.volumes.box import Array, Shape

_NORMALISATION_BY_NAME: dict[str, dict[str, object]] = {
    "nonorm": {"mean": 0.0, "std": 1.0},
    "rgb_to_0_1": {"mean": 0.0, "std": 255.0},
    "rescale_to_0_1": {"unit_range": True},
}
_STEPS_PER_EPOCH = 250
_EPOCHS = 1000
_REFERENCE_BATCH = {2: 12, 3: 2}


def choose_nnunet_plan(choices: Choices, fingerprint: Fingerprint) -> None:
    """Make nnU-Net's choices, except for validation, which depends on the budget."""
    planner = PLANNERS[choices.given["preset"]]
    data = fingerprint.data
    cases = fingerprint.cases
    choices.choose("preprocessing", "nnunet", "nnU-Net's non-zero crop, mask and cubic resampling.")
    crop = choices.choose("crop", True)
    shapes = np.array([case.non_zero_shape if crop else case.shape for case in cases])
    proposed = target_spacing(fingerprint.spacings, shapes).tolist()
    spacing = np.array(choices.choose("target_spacing", proposed, "The median voxel size; finer across thick slices."))
    shape = np.median(np.maximum(np.rint(fingerprint.spacings / spacing * shapes), 1), axis=0)
    check_spacing(fingerprint, spacing, shape)
    _choose_normalisation(choices, fingerprint)

    # nnU-Net's rules break ties by the order of the axes, which starts with the coarsest.
    order = np.arange(data.dims) if data.dims == 2 else np.argsort(np.arange(3) != spacing.argmax(), kind="stable")
    to_input_order = itemgetter(*np.argsort(order))
    labels = len(data.labels.structures) + 1 + (data.labels.ignore is not None)
    fitted, network = fit_patch(planner, spacing[order], shape[order], labels)
    reason = f"The largest that nnU-Net's reference GPU holds; compare the median case, {format_shape(shape.tolist())}."
    patch = tuple(choices.choose("patch", to_input_order(fitted), reason))
    if "patch" in choices.given:
        network = plan_network(planner, np.take(patch, order), spacing[order])
    per_axis = {key: list(map(to_input_order, getattr(network, key))) for key in ("kernels", "strides")}
    planned = UNetConfig.model_validate(network.model_dump() | per_axis)
    choices.choose_section("network", "", **planned.model_dump())
    network = choices.section("network", UNetConfig)
    if network != planned:
        log.warning("The network in your settings is used, and is not that of the preset %s.", choices.given["preset"])
    batch = plan_batch(planner, network, patch, labels, float(shape.prod()) * len(cases))
    batch = choices.choose("batch", batch, "What fits on that GPU, up to a fraction of the data set.")

    _choose_augmentation(choices, patch, order)
    pooled = data.dims == 2 or has_low_resolution(planner, spacing[order], shape[order], labels)
    reason = "Dice in each sample, or over the batch where a patch sees little of a case."
    choices.choose_section("loss", reason, dice="batch" if pooled else "sample")
    choices.choose("foreground_share", (batch - round(0.67 * batch)) / batch, "A third of a batch, rounded.")
    reason, values = OPTIMIZERS[choices.choose("optimizer.name", "sgd")]
    choices.choose_section("optimizer", reason, **values)
    choices.choose_section("schedule", f"nnU-Net trains for {_STEPS_PER_EPOCH * _EPOCHS} steps.", name="poly", warmup=0)
    choices.choose("deep_supervision.enabled", True)


def choose_nnunet_validation(choices: Choices, steps: int) -> None:
    """Validate once in each of nnU-Net's epochs."""
    times = int(np.clip(steps // _STEPS_PER_EPOCH, 5, _EPOCHS))
    reason = "Pseudo-Dice on fixed patches. Whole cases are scored at the end."
    choices.choose_section("validation", reason, times=times, batches=int(np.clip(steps / times / 5, 2, 50)))


def _choose_normalisation(choices: Choices, fingerprint: Fingerprint) -> None:
    cases = fingerprint.cases
    schemes = []
    masked = bool(np.median([math.prod(case.non_zero_shape) / math.prod(case.shape) for case in cases]) < 0.75)
    for index, name in enumerate(fingerprint.data.channels):
        sample = np.concatenate([case.foreground_intensities[index] for case in cases])
        if is_ct(fingerprint, index) and np.ptp(sample) > 0:
            clip = np.percentile(sample, [0.5, 99.5]).tolist()
            schemes.append({"clip": clip, "mean": float(sample.mean()), "std": float(sample.std())})
        else:
            schemes.append(_NORMALISATION_BY_NAME.get(name.lower(), {"masked": masked}))
    reason = "One entry a channel, by its name. What is left out is measured on each image."
    choose_channel_normalisations(choices, schemes, reason)


def _choose_augmentation(choices: Choices, patch: Shape, order: Array) -> None:
    dims = len(patch)
    is_flat = dims == 3 and max(patch) / patch[order[0]] > 3
    degrees = 180
    if dims == 3 and not is_flat:
        degrees = 30
    elif dims == 2 and max(patch) / min(patch) > 1.5:
        degrees = 15
    reason = "nnU-Net's, with its fixed ranges for noise, blur and intensities. It mirrors even left and right classes."
    choices.choose_section("augmentation", reason, recipe="nnunet", mirror_axes=list(range(dims)))
    choices.choose("augmentation.warp_axes", sorted((order[1:] if is_flat else order).tolist()))
    choices.choose("augmentation.rotation_degrees", degrees)


@dataclass(frozen=True)
class Planner:
    """The limits within which one of nnU-Net's planners works."""

    activations: dict[int, float]
    """By number of axes: the activations per sample that fit on the reference GPU, at the reference batch."""
    residual: bool


PLANNERS = {
    "nnunet": Planner({3: 560e6, 2: 85e6}, residual=False),
    "nnunet-resenc-m": Planner({3: 680e6, 2: 135e6}, residual=True),
    "nnunet-resenc-l": Planner({3: 2100e6, 2: 380e6}, residual=True),
    "nnunet-resenc-xl": Planner({3: 3600e6, 2: 560e6}, residual=True),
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
    """Return the largest patch that fits on the planner's GPU for a median case of `shape`, and its network."""
    dims = len(spacing)
    voxels = 256**3 if dims == 3 else 2048**2
    proposed = np.minimum(np.rint(1 / spacing * (voxels / np.prod(1 / spacing)) ** (1 / dims)), shape)
    while True:
        network = plan_network(planner, proposed, spacing)
        patch = round_up_shape(tuple(proposed), network.divisor)
        min_batch = _REFERENCE_BATCH[dims] if planner.residual else 2
        needed = _count_activations(network, patch, labels) / _REFERENCE_BATCH[dims] * min_batch
        if needed <= planner.activations[dims]:
            return patch, network
        step = np.eye(dims, dtype=int)[np.argsort(patch / shape, kind="stable")[-1]]
        proposed = patch - step * plan_network(planner, patch - step * network.divisor, spacing).divisor


def plan_batch(planner: Planner, network: UNetConfig, patch: Shape, labels: int, data_voxels: float) -> int:
    """Return the largest batch that fits on the planner's GPU and covers at most a set fraction of the data set."""
    dims = len(patch)
    fitting = round(planner.activations[dims] / _count_activations(network, patch, labels) * _REFERENCE_BATCH[dims])
    max_fraction = 1 if planner.residual else 0.05
    return max(min(fitting, round(data_voxels * max_fraction / math.prod(patch))), 2)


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
