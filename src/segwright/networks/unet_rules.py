"""The planner's rules for the U-Net: a patch that suits its pooling, and its stages for a patch and a model size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from segwright.choices import Choices
from segwright.config import Config
from segwright.networks.architecture import round_up_shape
from segwright.networks.unet import UNetConfig, Width
from segwright.volumes.box import Array, Shape

_MIN_SIZE_TO_HALVE = 8
_CAPACITIES = (
    ("lean", 16, 64),
    ("lean", 16, 128),
    ("lean", 16, 192),
    ("lean", 32, 256),
    ("plain", 32, 320),
    ("residual", 32, 320),
)
"""For each capacity that the planner can ask for: the kind of U-Net, its first width and its maximum width.

A lean U-Net has additive skips, and one convolution each way at full resolution, where most of the cost is.
"""


class UNetSize(Config):
    """The section `unet` of pre-training."""

    widths: tuple[Width, ...] = Field(default=(16, 32, 64, 128), min_length=2, max_length=8)

    def config(self, dims: int) -> UNetConfig:
        """Return the planner's lean U-Net with these widths."""
        deeper = len(self.widths) - 1
        blocks = {"encoder_blocks": [1] + [2] * deeper, "decoder_blocks": [1] * deeper}
        return UNetConfig.model_validate(isotropic_stages(self.widths, dims) | blocks)


def isotropic_stages(widths: Sequence[int], dims: int) -> dict[str, Any]:
    """Return the widths, kernels and strides of stages that each halve every axis."""
    strides = [[1] * dims] + [[2] * dims] * (len(widths) - 1)
    return {"widths": widths, "kernels": [[3] * dims] * len(widths), "strides": strides}


def residual_blocks(stages: int) -> list[int]:
    """Return the number of blocks in each stage of a residual encoder, as nnU-Net has them."""
    return [(1, 3, 4, 6)[min(stage, 3)] for stage in range(stages)]


def fixed_divisor(choices: Choices, dims: int) -> Shape | None:
    """Return what the patch must be a multiple of, if the strides are settled before it."""
    strides = choices.values.get("network.strides")
    if strides and all(len(stride) == dims for stride in strides):
        return tuple(np.prod(strides, axis=0).tolist())
    return None


def fit_patch(choices: Choices, capacity: int, shape: Array, spacing: Array, voxels: int) -> Shape:
    """Return a patch of at most about `voxels` voxels that suits the pooling, and is as cubic as `shape` allows."""
    stages = _fixed_stages(choices) or _max_stages(capacity, len(shape))
    extent = (shape * spacing).max()
    while True:
        wanted = np.clip(np.rint(extent / spacing), np.minimum(shape, 4), shape).astype(int)
        _, strides = _plan_pooling(tuple(wanted), spacing, stages)
        patch = round_up_shape(tuple(wanted), tuple(np.prod(strides, axis=0)))
        if math.prod(patch) <= voxels or wanted.max() <= 4:
            return round_up_shape(patch, fixed_divisor(choices, len(shape)) or patch)
        extent *= 0.97


def choose_network(choices: Choices, capacity: int, patch: Shape, spacing: Array) -> str:
    """Choose the section `network`, and return a short description of the network."""
    kind, width, max_width = _CAPACITIES[capacity]
    fixed_stages = _fixed_stages(choices)
    kernels, strides = _plan_pooling(patch, spacing, fixed_stages or _max_stages(capacity, len(patch)), exact=True)
    while len(kernels) < fixed_stages:
        kernels.append(kernels[-1])
        strides.append(strides[0])
    if "network.strides" in choices.values.keys() - choices.given.keys():  # set by an encoder
        strides = choices.values["network.strides"]
    else:
        choices.choose("network.strides", strides)
    stages = len(kernels)
    widths = [width]
    for stride in strides[1:]:
        widths.append(min(widths[-1] * (2 if math.prod(stride) > 2 else 1), max_width))
    encoder_blocks = {
        "lean": [1] + [2] * (stages - 1) if stages > 1 else [2],
        "plain": [2] * stages,
        "residual": residual_blocks(stages),
    }
    choices.choose_section(
        "network",
        "",
        widths=widths,
        kernels=kernels,
        encoder_blocks=encoder_blocks[kind],
        decoder_blocks=[2 if kind == "plain" else 1] * (stages - 1),
        residual=kind == "residual",
        skips="add" if kind == "lean" else "concatenate",
        norm="batch" if kind == "lean" else "instance",
    )
    return f"A {kind} U-Net"


def _fixed_stages(choices: Choices) -> int:
    lists = [choices.values.get(f"network.{name}") for name in ("widths", "strides", "kernels", "encoder_blocks")]
    return next((len(entries) for entries in lists if entries), 0)


def _max_stages(capacity: int, dims: int) -> int:
    kind, _, max_width = _CAPACITIES[capacity]
    stages = 5 if max_width <= 128 else 6
    return stages + 1 if dims == 2 and kind != "lean" else stages


def _plan_pooling(patch: Shape, spacing: Array, stages: int, *, exact: bool = False) -> tuple[list[Shape], list[Shape]]:
    """Return the kernels and strides of up to `stages` stages.

    An axis is halved, and convolved along, once its spacing is less than twice the finest spacing. With
    `exact`, only even sizes are halved, so that the patch needs no rounding.
    """
    size = np.array(patch)
    convolved = np.zeros(len(patch), bool)
    kernels: list[Shape] = []
    strides: list[Shape] = [(1,) * len(patch)]
    while True:
        convolved |= spacing < 2 * spacing.min()
        convolved[np.argsort(spacing, kind="stable")[:2]] = True  # a kernel spans at least a plane
        kernels.append(tuple(np.where(convolved & (size > 2), 3, 1).tolist()))
        can_halve = (size >= _MIN_SIZE_TO_HALVE) & ((size % 2 == 0) | (not exact))
        if len(kernels) == stages or not can_halve.any():
            return kernels, strides
        stride = np.where(can_halve & (spacing < 2 * spacing[can_halve].min()), 2, 1)
        strides.append(tuple(stride.tolist()))
        size = -(-size // stride)
        spacing = spacing * stride
