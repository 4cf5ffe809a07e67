"""Make a plan, with the reason for each choice, from the fingerprint, the device and the budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from segwright.choices import Choices
from segwright.engine.budget import MIN_STEPS
from segwright.engine.devices import count_free_bytes
from segwright.engine.hardware import Precision
from segwright.errors import InputError
from segwright.networks.architecture import Architecture
from segwright.networks.encoder import choose_encoder
from segwright.networks.unet_rules import choose_network
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import SIZES, Size, choose_normalisation, choose_preprocessing
from segwright.planning.nnunet_rules import choose_nnunet_plan, choose_nnunet_validation
from segwright.planning.plan import Plan, describe_wrong_task, find_planning
from segwright.planning.pretrained_rules import (
    EncoderSize,
    choose_pretrained_encoder,
    list_encoder_sizes,
    uses_pretrained_encoder,
)
from segwright.planning.settings import Settings, build_plan, expand_axes, find_fields
from segwright.planning.speed import Speed
from segwright.planning.symmetry import find_upright_axes
from segwright.planning.task import TaskPlanning
from segwright.planning.training_rules import choose_augmentation, choose_optimization
from segwright.planning.view_rules import align_slices, choose_view, find_slice_axis

_COPIES_OF_AN_ACTIVATION = 4  # the convolution's output, the norm's, a concatenation and a gradient
_BYTES_PER_SCORE = 32
_BYTES_PER_PARAMETER = 16


@dataclass(frozen=True)
class Resources:
    """What a run can use: either `steps`, or `seconds` and `speed`. With `steps`, no timing enters the plan."""

    memory_bytes: int
    precision: Precision
    steps: int | None = None
    seconds: float = 0.0
    speed: Callable[[Architecture, Precision], Speed] | None = None
    slowdown: float = 1.0
    """How many times as long as `speed` says real steps have taken."""
    is_gpu: bool = False
    prefers_kernels: bool = False
    """Whether a network that suits Segwright's CPU kernels is fastest on them, in fp32, whatever `precision` is."""
    compiles: bool = False
    """Whether compiling the network is possible, and makes its steps faster."""
    ranks: int = 1
    has_pretrained_weights: Callable[[], bool] = lambda: False
    """Asked only where the pretrained encoder suits the data, since it may download them."""


@dataclass(frozen=True)
class PlanResult:
    """A plan, the reason for each choice by dotted key, and what its run is expected to take."""

    plan: Plan
    reasons: dict[str, str]
    steps: int
    memory_bytes: float
    """The memory that a training step needs."""
    step_seconds: float = 0.0
    """Known only under a time budget."""


def available_memory(device: torch.device) -> int:
    """Return the bytes that a training step may use. On a CPU, time runs out long before memory does."""
    return 4 * 2**30 if device.type == "cpu" else int(0.8 * count_free_bytes(device))


def make_plan(fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
    """Return the plan of the largest size that the resources train well, or a preset plan. `settings` override it."""
    if settings.get("preset"):
        return _plan_preset(fingerprint, resources, settings)
    settings = expand_axes(settings, fingerprint.data.dims)
    task = find_planning(fingerprint.task)
    slice_axis = find_slice_axis(fingerprint, task, settings)
    fingerprint = align_slices(fingerprint, slice_axis)
    is_pretrained = uses_pretrained_encoder(fingerprint, task, settings, slice_axis, resources.has_pretrained_weights)
    smallest, *others = list_encoder_sizes(fingerprint, task, slice_axis) if is_pretrained else SIZES
    best = _plan_size(smallest, fingerprint, resources, settings, slice_axis)
    for size in others:
        planned = _plan_size(size, fingerprint, resources, settings, slice_axis)
        if planned.steps < size.least_steps or planned.memory_bytes > resources.memory_bytes:
            break
        best = planned
    return best


def _plan_size(
    size: Size, fingerprint: Fingerprint, resources: Resources, settings: Settings, slice_axis: int | None
) -> PlanResult:
    task: TaskPlanning = find_planning(fingerprint.task)
    choices = _start_choices(fingerprint, resources, settings)
    choose_preprocessing(choices)
    choose_view(choices, fingerprint, task, slice_axis)
    if isinstance(size, EncoderSize):
        choose_pretrained_encoder(choices, size)
    choose_encoder(choices, fingerprint.data.dims)
    is_pretrained = isinstance(size, EncoderSize) and bool(choices.values["encoder.weights"])
    shape = task.choose_geometry(choices, fingerprint, size)
    spacing = np.array(choices.values["target_spacing"])
    patch = tuple(choices.values["patch"])
    batch = choices.values["batch"]
    if batch % resources.ranks:
        choices.choose("batch", math.ceil(batch / resources.ranks) * resources.ranks, "The same for each rank.")
    choose_normalisation(choices, fingerprint)
    task.choose_sampling(choices, fingerprint)
    task.choose_settings(choices, fingerprint, spacing)
    for key in sorted(choices.values.keys() - choices.given.keys()):
        if key not in find_fields(key) and not key.startswith("encoder."):
            raise InputError(f"The task {fingerprint.task} chooses '{key}', which is not a setting. Fix its planning.")
    network_name = choose_network(choices, size.capacity, patch, spacing)

    draft, architecture = _draft_plan(choices, fingerprint, resources)
    network_name = f"{network_name} on the encoder," if is_pretrained else network_name
    role = "" if is_pretrained else architecture.role
    choices.reasons["network"] = role or (
        f"{network_name} of {architecture.cost(patch).parameters / 1e6:.2g} million parameters: the largest that the "
        f"budget trains well, with {'about ' if resources.speed else ''}{draft.steps} steps."
    )
    if task.allows_wide_windows and architecture.allows_wide_windows and "patch" not in choices.given:
        choices.choose("wide_windows", True, "Large images are drafted in tiles, or predicted in wide windows.")
    else:
        choices.choose("wide_windows", False, "Images are predicted in windows of the patch's size.")

    directed = task.directed_axes(fingerprint)
    if architecture.learns_positions:
        directed = find_upright_axes(fingerprint) | directed
    samples = draft.steps * draft.plan.batch * draft.plan.accumulate
    passes = samples * np.prod(np.minimum(patch, shape) / shape) / len(fingerprint.all_cases)
    choose_augmentation(choices, directed, float(passes), is_pretrained=is_pretrained)
    if not task.allows_geometric_changes:
        reason = "Intensity changes only, since the label may depend on position, direction or size."
        choices.choose_section("augmentation", reason, mirror_axes=[], turn_axes=[], rotation_degrees=0.0, scale=0.0)
    choose_optimization(choices, draft.steps, is_pretrained=is_pretrained)
    return _finish_plan(choices, draft, resources, resources.memory_bytes / draft.memory_bytes)


def _plan_preset(fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
    if "preset" not in find_planning(fingerprint.task).shared_settings:
        raise InputError(f"nnU-Net's {describe_wrong_task('preset', fingerprint.task)}. Leave it out.")
    choices = _start_choices(fingerprint, resources, settings)
    choose_nnunet_plan(choices, fingerprint)
    draft, architecture = _draft_plan(choices, fingerprint, resources)
    size = f"{architecture.cost(draft.plan.patch).parameters / 1e6:.3g} million parameters"
    choices.reasons["network"] = architecture.role or f"nnU-Net's, of {size}, whatever the budget."
    choose_nnunet_validation(choices, draft.steps)
    return _finish_plan(choices, draft, resources, math.inf)


def _start_choices(fingerprint: Fingerprint, resources: Resources, settings: Settings) -> Choices:
    """Return the user's settings with the choices that follow from the labels and the device alone."""
    choices = Choices(expand_axes(settings, fingerprint.data.dims))
    labels = fingerprint.data.labels
    choices.choose("task", fingerprint.task, "As the labels show.")
    if labels.overlap:
        choices.choose("overlap", True, "The masks overlap, so each gets a sigmoid output.")
    partial = sum(labels.undrawn(case.drawn).any() for case in fingerprint.all_cases)
    if partial:
        reason = f"{partial} labels leave classes unannotated, which may lie in their background."
        choices.choose("partial_labels", True, reason)
    is_slow = resources.precision == "fp32"
    reason = "This device has no fast 16-bit arithmetic." if is_slow else "The fastest on this device."
    choices.choose("precision", resources.precision, reason)
    return choices


def _draft_plan(choices: Choices, fingerprint: Fingerprint, resources: Resources) -> tuple[PlanResult, Architecture]:
    """Return the plan so far, which is enough to estimate a run's steps and memory, and its architecture."""
    plan = build_plan(choices.values)
    architecture = plan.architecture(fingerprint.data)
    if resources.prefers_kernels and architecture.suits_kernels:
        choices.choose("precision", "fp32", "The fastest on this device, with Segwright's own kernels.")
        plan = build_plan(choices.values)
    cost = architecture.cost(plan.patch)
    factors = [method.cost_factors() for method in plan.methods.values()]
    scores = math.prod(plan.patch) * architecture.head.outputs if architecture.head.decoders else 0
    steps = resources.steps or MIN_STEPS
    seconds = 0.0
    if resources.speed:
        speed = resources.speed(architecture, plan.precision)
        samples = plan.batch * plan.accumulate * plan.planning.passes_per_step(plan)
        seconds = speed.step_seconds(cost * math.prod(factor.time for factor in factors), samples, scores)
        seconds *= resources.slowdown
        steps = max(int(resources.seconds / seconds), steps)
    activations = cost.activations * _COPIES_OF_AN_ACTIVATION * math.prod(factor.memory for factor in factors)
    sample_bytes = activations * (4 if plan.precision == "fp32" else 2) + scores * _BYTES_PER_SCORE
    memory = plan.batch / resources.ranks * sample_bytes + _BYTES_PER_PARAMETER * cost.parameters
    return PlanResult(plan, choices.reasons, steps, memory, seconds), architecture


def _finish_plan(choices: Choices, draft: PlanResult, resources: Resources, memory_headroom: float) -> PlanResult:
    """Let the methods make their choices, decide whether to compile, and return the plan."""
    methods = draft.plan.methods.values()
    for method in methods:
        if method.validations > choices.values["validation.times"]:
            choices.choose("validation.times", method.validations, "Often, since a method follows the validation.")
    for method in methods:
        method.choose_settings(choices, draft.steps, memory_headroom)
    is_long = resources.seconds > 900 or (resources.steps or 0) > 10_000
    compiles = resources.compiles and is_long and not any(method.changes_network for method in methods)
    choices.choose("compile", compiles, "Only on a GPU, and only a long run repays the start-up.")
    return replace(draft, plan=build_plan(choices.values))
