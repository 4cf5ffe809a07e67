"""The planner's rules for patch, batch and network, at one rung of the ladder."""

import math

import numpy as np
from pydantic import ValidationError

from segwright.errors import format_shape
from segwright.networks.unet import UNetConfig
from segwright.planning.choices import Choices, contradiction
from segwright.planning.settings import nest_settings
from segwright.planning.sizes import RESIDUAL_BLOCKS, Size
from segwright.planning.topology import fit_patch, pooling, round_up_shape
from segwright.volumes.box import Array, Shape


def choose_model(choices: Choices, size: Size, spacing: Array, shape: Array) -> tuple[UNetConfig, Shape, int]:
    """`shape` is the median case at `spacing`. Returns the network, the patch and the batch."""
    dims, given = len(shape), choices.given
    stage_lists = [given.get(f"network.{name}") for name in ("widths", "strides", "kernels", "encoder_blocks")]
    given_stages = next((len(entries) for entries in stage_lists if entries), None)
    stages = given_stages or (5 if size.max_width <= 128 else 6) + (dims == 2 and size.body != "lean")

    if choices.values["task"] == "classify":  # they came with its grid
        patch, batch = tuple(choices.values["patch"]), choices.values["batch"]
    else:
        patch, batch = _patch_and_batch(choices, size, spacing, shape, stages)
    kernels, strides = pooling(patch, spacing, stages, exact=True)
    while given_stages and len(kernels) < given_stages:
        kernels, strides = [*kernels, kernels[-1]], [*strides, strides[0]]
    stages = len(kernels)
    widths = [size.width]
    for stride in strides[1:]:
        widths.append(min(widths[-1] * (2 if math.prod(stride) > 2 else 1), size.max_width))
    encoder = {
        "lean": [1] + [2] * (stages - 1) if stages > 1 else [2],
        "plain": [2] * stages,
        "residual": [RESIDUAL_BLOCKS[min(stage, 3)] for stage in range(stages)],
    }
    lean = size.body == "lean"
    choices.section(
        "network",
        "",
        widths=widths,
        kernels=kernels,
        strides=strides,
        encoder_blocks=encoder[size.body],
        decoder_blocks=[2 if size.body == "plain" else 1] * (stages - 1),
        residual=size.body == "residual",
        skips="add" if lean else "concatenate",
        norm="batch" if lean else "instance",
    )
    network = chosen_network(choices)
    _choose_windows(choices, network)
    return network, patch, batch


def _choose_windows(choices: Choices, network: UNetConfig) -> None:
    """Other norms measure each window, counts and boxes are calibrated on patches, and a given patch is kept."""
    gives_masks = choices.values["task"] in ("semantic", "instances")
    can_widen = gives_masks and network.norm == "batch" and "patch" not in choices.given
    reason = "Large images are predicted in windows of twice the patch." if can_widen else "Windows are as the patch."
    choices.choose("wide_windows", can_widen, reason)


def _patch_and_batch(choices: Choices, size: Size, spacing: Array, shape: Array, stages: int) -> tuple[Shape, int]:
    dims = len(shape)
    voxels = size.side[dims] ** dims
    patch = fit_patch(shape, spacing, voxels, stages)
    if (strides := choices.given.get("network.strides")) and all(len(stride) == dims for stride in strides):
        patch = round_up_shape(patch, tuple(np.prod(strides, axis=0)))
    covers = "It holds" if (patch >= shape).all() else "The largest that this budget trains well; compare"
    patch = tuple(choices.choose("patch", patch, f"{covers} the median case, {format_shape(shape.tolist())}."))
    # Small images leave room for more of them, but more steps are worth more than a larger batch.
    spare = 1 if size.body == "lean" else int(min(max(voxels / math.prod(patch), 1), 4))
    return patch, choices.choose(
        "batch", size.batch[dims] * spare, "Small, since more steps gain more than larger ones."
    )


def chosen_network(choices: Choices) -> UNetConfig:
    try:
        return UNetConfig.model_validate(nest_settings(choices.values)["network"])
    except ValidationError as error:
        raise contradiction(error) from error
