"""The presets: the plan that nnU-Net would make, `3d_fullres` for volumes and `2d` for pictures."""

import logging
import math

import numpy as np

from segwright.choices import Choices
from segwright.errors import format_shape
from segwright.networks.unet import UNetConfig
from segwright.planning import nnunet_sizing
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import check_channel_count, check_spacing, is_ct
from segwright.planning.training_rules import OPTIMIZERS
from segwright.volumes.box import Array, Shape

_NORMALISATION_BY_NAME: dict[str, dict[str, object]] = {
    "nonorm": {"mean": 0.0, "std": 1.0},
    "rgb_to_0_1": {"mean": 0.0, "std": 255.0},
    "rescale_to_0_1": {"unit_range": True},
}
_STEPS_PER_EPOCH = 250
_EPOCHS = 1000
log = logging.getLogger(__name__)


def choose_nnunet_plan(choices: Choices, fingerprint: Fingerprint) -> None:
    """Make nnU-Net's choices, but for the validation, which follows the budget."""
    planner = nnunet_sizing.PLANNERS[choices.given["preset"]]
    data = fingerprint.data
    cases = fingerprint.cases
    choices.choose("preprocessing", "nnunet", "Its crop to what is not 0, its mask and its cubic resampling.")
    crop = choices.choose("crop", True)
    shapes = np.array([case.non_zero_shape if crop else case.shape for case in cases])
    wanted = nnunet_sizing.target_spacing(fingerprint.spacings, shapes).tolist()
    spacing = np.array(choices.choose("target_spacing", wanted, "The median voxel size; finer across thick slices."))
    shape = np.median(np.maximum(np.rint(fingerprint.spacings / spacing * shapes), 1), axis=0)
    check_spacing(fingerprint, spacing, shape)
    _choose_normalisation(choices, fingerprint)

    # Its rules break ties by the order of the axes, which starts with the coarsest.
    order = np.arange(data.dims) if data.dims == 2 else np.argsort(np.arange(3) != spacing.argmax(), kind="stable")
    back = np.argsort(order)
    labels = len(data.labels.structures) + 1 + (data.labels.ignore is not None)
    fitted, network = nnunet_sizing.fit_patch(planner, spacing[order], shape[order], labels)
    reason = f"The largest that nnU-Net's reference GPU holds; compare the median case, {format_shape(shape.tolist())}."
    patch = tuple(choices.choose("patch", _reorder(fitted, back), reason))
    if "patch" in choices.given:
        network = nnunet_sizing.plan_network(planner, _reorder(patch, order), spacing[order])
    per_axis = {key: [_reorder(entry, back) for entry in getattr(network, key)] for key in ("kernels", "strides")}
    planned = UNetConfig.model_validate(network.model_dump() | per_axis)
    choices.choose_section("network", "", **planned.model_dump())
    network = choices.section("network", UNetConfig)
    if network != planned:
        log.warning("The network in your settings is used, and is not that of the preset %s.", choices.given["preset"])
    batch = nnunet_sizing.plan_batch(planner, network, patch, labels, float(shape.prod()) * len(cases))
    batch = choices.choose("batch", batch, "What that GPU holds, within a share of the data set.")

    _choose_augmentation(choices, patch, order)
    pooled = data.dims == 2 or nnunet_sizing.has_low_resolution(planner, spacing[order], shape[order], labels)
    choices.choose_section(
        "loss",
        "Dice in each sample, or over the batch where a patch sees little of a case.",
        dice="batch" if pooled else "sample",
    )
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


def _reorder(values: Shape, order: Array) -> Shape:
    return tuple(values[axis] for axis in order)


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
    check_channel_count(choices.choose("normalisation", schemes, reason), fingerprint)


def _choose_augmentation(choices: Choices, patch: Shape, order: Array) -> None:
    dims = len(patch)
    is_flat = dims == 3 and max(patch) / patch[order[0]] > 3
    degrees = 180
    if dims == 3 and not is_flat:
        degrees = 30
    elif dims == 2 and max(patch) / min(patch) > 1.5:
        degrees = 15
    choices.choose_section(
        "augmentation",
        "nnU-Net's, with its own fixed ranges for noise, blur and intensities. It mirrors even sided classes.",
        recipe="nnunet",
        mirror_axes=list(range(dims)),
        warp_axes=sorted(order[1:].tolist() if is_flat else order.tolist()),
        rotation_degrees=degrees,
    )
