"""From the fingerprint, the device and the budget to a plan with reasons."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from segwright.engine.budget import LEAST_STEPS
from segwright.engine.hardware import Precision
from segwright.errors import InputError
from segwright.networks.cost import DECODERS, Cost, cost_of, with_transformer
from segwright.networks.on_transformer import FineTuned
from segwright.networks.unet import UNetConfig
from segwright.planning.choices import Choices
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import choose_grid, choose_normalisation
from segwright.planning.mark_rules import choose_counting, choose_whole_images
from segwright.planning.model_rules import choose_model
from segwright.planning.nnunet_rules import choose_as_nnunet, choose_nnunet_validation
from segwright.planning.object_rules import choose_maps
from segwright.planning.plan import Plan, outputs_of
from segwright.planning.settings import Settings, nest_settings, switches
from segwright.planning.sizes import LADDER, Size
from segwright.planning.speed import Speed
from segwright.planning.structure_rules import (
    choose_most_dendrites,
    choose_restructuring,
    restructures,
    structure_costs,
)
from segwright.planning.training_rules import choose_augmentation, choose_labels, choose_training
from segwright.volumes.box import Shape

_CPU_MEMORY = 4 * 2**30
_COPIES_OF_AN_ACTIVATION = 4  # the convolution's output, the norm's, a concatenation and a gradient
_BYTES_A_SCORE = 32
_SECONDS_TO_REPAY_COMPILING, _STEPS_TO_REPAY_COMPILING = 900, 10000
_INPUT_REASONS = {
    **{key.removesuffix(".enabled"): f"--with {name} turns it on." for name, key in switches().items()},
    "preset": "nnunet, or nnunet-resenc-m, -l or -xl, plans as nnU-Net does, whatever the budget.",
    "custom": "Your own network, loss and metrics, by the names of their entry points.",
    "report": "If private, report.html leaves out case names, paths and images.",
    "pictures": "Grids of patches, for TensorBoard. --with pictures also saves them as PNG.",
    "tensorboard": "Scalars and pictures, for: tensorboard --logdir RUN",
    "gradient_monitor": "--with gradient-monitor reports the gradients of the first and last layers.",
    "spacing": "The voxel size in mm, for files that state none.",
    "threshold": "If set, label values above it are one class, and the rest is background.",
    "trust_grid": "If true, a case's files are paired voxel by voxel where their headers disagree.",
    "ignore": "If set, voxels with this label value count neither in training nor in scores.",
    "chunks": "For cases too large to hold: the boxes of them that are read.",
    "input_scale": "If set, the images are resized by these factors, in place of the planner's choice.",
    "sections": "--with sections imitates the faults of serial sections.",
    "maps": "For the task instances: what the network learns.",
    "decoder": "For the task instances: how its maps become objects.",
    "target": "For the task classify: the column of cases.csv that holds the class.",
    "cells": "If set, a network of these cells, as search finds them, with the sizes under network.",
    "grown": "The dendrites of a grown model, which --init takes over.",
    "field": "For texts: the field that holds them.",
    "transformer": "The encoder of a pre-training run, which --init turns on.",
    "soft_labels": "If true, the labels are alpha mattes, and train as they are.",
    "count": "For the task count.",
    "class_balance": "For the task classify.",
    "accumulate": "The number of batches in one update.",
}


@dataclass(frozen=True)
class Resources:
    """Either `steps` is set, or `seconds` and `speed`. With `steps`, no timing can reach the plan."""

    memory_bytes: int
    precision: Precision
    steps: int | None = None
    seconds: float = 0.0
    speed: Speed | None = None
    compiles: bool = False
    """Whether compiling the network is possible, and makes its steps faster."""
    ranks: int = 1


@dataclass(frozen=True)
class PlanResult:
    plan: Plan
    reasons: dict[str, str]
    steps: int
    """Expected."""
    memory_bytes: float
    """Expected, for a training step."""
    step_seconds: float = 0.0
    """Expected, under a budget of time."""


def memory_of(device: torch.device) -> int:
    """What a step may use. On a CPU, time runs out long before memory does."""
    return int(0.8 * torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else _CPU_MEMORY


def make_plan(fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
    if settings.get("preset"):
        if fingerprint.task != "semantic":
            raise InputError(
                f"nnU-Net's presets are for the task semantic, and this is {fingerprint.task}. Leave it out."
            )
        return _preset(fingerprint, resources, settings)
    best = _plan_at(LADDER[0], fingerprint, resources, settings)
    for size in LADDER[1:]:
        planned = _plan_at(size, fingerprint, resources, settings)
        if planned.steps < size.least_steps or planned.memory_bytes > resources.memory_bytes:
            break
        best = planned
    return best


def _plan_at(size: Size, fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
    choices = Choices(settings, fingerprint.data.dims)
    choose_labels(choices, fingerprint)
    spacing, shape = (choose_whole_images if fingerprint.task == "classify" else choose_grid)(
        choices, fingerprint, size
    )
    choose_normalisation(choices, fingerprint)
    outputs = outputs_of(fingerprint.task, fingerprint.data)
    if fingerprint.task == "instances":
        outputs = choose_maps(choices, fingerprint, spacing)
    elif fingerprint.task == "count":
        choose_counting(choices, fingerprint, spacing)
    network, patch, batch = choose_model(choices, size, spacing, shape)
    if batch % resources.ranks:
        batch = choices.choose("batch", math.ceil(batch / resources.ranks) * resources.ranks, "The same for each rank.")
    cost, steps, memory, seconds = _choose_arithmetic(choices, fingerprint, resources, network, patch, batch, outputs)
    choices.reasons["network"] = (
        f"A {size.body} U-Net of {cost.parameters / 1e6:.2g} million parameters: the largest that the budget trains "
        f"well, with {'about ' if resources.speed else ''}{steps} steps."
    )
    samples = batch * settings.get("accumulate", 1)
    passes = steps * samples * np.prod(np.minimum(patch, shape) / shape) / len(fingerprint.all_cases)
    choose_augmentation(choices, fingerprint, spacing, patch, float(passes))
    choose_training(choices, fingerprint, steps)
    choose_most_dendrites(choices, resources.memory_bytes / memory)
    return _finished(choices, steps, memory, seconds)


def _finished(choices: Choices, steps: int, memory: float, seconds: float) -> PlanResult:
    choose_restructuring(choices, steps)
    wanted = max((method.validations for method in choices.plan().methods.values()), default=0)
    if wanted > choices.values["validation.times"]:
        choices.choose("validation.times", wanted, "Often, since a method follows the validation.")
    if choices.given.get("custom.network"):
        choices.reasons["network"] = "Not built, since the network is your own. It stands in for it in the estimates."
    if choices.given.get("search.enabled") or choices.given.get("cells.down"):
        choices.reasons["network"] = "The stages and widths of the network of cells."
    return PlanResult(choices.plan(), _INPUT_REASONS | choices.reasons, steps, memory, seconds)


def _preset(fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
    choices = Choices(settings, fingerprint.data.dims)
    choose_labels(choices, fingerprint)
    network, patch, batch = choose_as_nnunet(choices, fingerprint)
    outputs = fingerprint.data.labels.outputs
    cost, steps, memory, seconds = _choose_arithmetic(choices, fingerprint, resources, network, patch, batch, outputs)
    choices.reasons["network"] = f"nnU-Net's, of {cost.parameters / 1e6:.3g} million parameters, whatever the budget."
    choose_nnunet_validation(choices, steps)
    return _finished(choices, steps, memory, seconds)


def _choose_arithmetic(
    choices: Choices,
    fingerprint: Fingerprint,
    resources: Resources,
    network: UNetConfig,
    patch: Shape,
    batch: int,
    outputs: int,
) -> tuple[Cost, int, float, float]:
    """Precision and compiling. Returns the network's cost, the steps expected, and a step's bytes and seconds."""
    data = fingerprint.data
    why = (
        "This device has no fast 16-bit arithmetic." if resources.precision == "fp32" else "The fastest on this device."
    )
    precision = choices.choose("precision", resources.precision, why)
    cost = cost_of(network, len(data.channels), outputs, patch, DECODERS.get(fingerprint.task, 1))
    if choices.given.get("transformer.enabled"):
        cost = with_transformer(cost, FineTuned(**nest_settings(choices.values)["transformer"]), network, patch)
    usual, most = structure_costs(choices.given)
    samples, scores = (
        batch * choices.given.get("accumulate", 1),
        math.prod(patch) * outputs * (fingerprint.task != "classify"),
    )
    samples *= 3 if choices.given.get("count.optimizers") == "separate" else 1
    steps = resources.steps or LEAST_STEPS
    if seconds := resources.speed.step_seconds(cost * usual, samples, scores) if resources.speed else 0:
        steps = max(int(resources.seconds / seconds), steps)
    repays = resources.seconds > _SECONDS_TO_REPAY_COMPILING or (resources.steps or 0) > _STEPS_TO_REPAY_COMPILING
    repays &= not restructures(choices.given)
    choices.choose("compile", resources.compiles and repays, "Only on a GPU, and only a long run repays the start-up.")
    activation_bytes = most * cost.activations * _COPIES_OF_AN_ACTIVATION * (4 if precision == "fp32" else 2)
    return (
        cost,
        steps,
        batch / resources.ranks * (activation_bytes + scores * _BYTES_A_SCORE) + 16 * cost.parameters,
        seconds,
    )
