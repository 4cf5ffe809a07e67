"""The planner's rules for augmentation, the optimizer, the schedule and validation."""

import math
from collections.abc import Mapping

import numpy as np

from segwright.choices import Choices

_MAX_MILD_PASSES = 30  # more passes over the data would overfit without strong augmentation
_MAX_MILD_PRETRAINED_PASSES = 2  # a pretrained encoder overfits sooner
_MILD = {"rotation_degrees": 6.0, "scale": 0.06, "contrast": 0.1, "brightness": 0.1, "gamma": 0.0, "noise": 0.0}
_STRONG = {"rotation_degrees": 10.0, "scale": 0.15, "contrast": 0.15, "brightness": 0.15, "gamma": 0.25, "noise": 0.05}
OPTIMIZERS = {
    "muon": ("Muon learns the most in a given number of steps.", {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.05}),
    "adamw": ("The usual values for AdamW.", {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.01}),
    "adam": ("The usual values for Adam.", {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.0}),
    "sgd": ("nnU-Net's values for SGD.", {"lr": 0.01, "momentum": 0.99, "weight_decay": 3e-5}),
}
"""The reason and the usual settings of each optimizer."""


def choose_augmentation(
    choices: Choices, directed: Mapping[int, str], passes: float, *, is_pretrained: bool = False
) -> None:
    """Choose the augmentation. `directed` axes are not mirrored. The run will see each voxel about `passes` times."""
    spacing = np.array(choices.values["target_spacing"])
    dims = len(spacing)
    evidence = "; ".join(f"along {'zyx'[axis - dims]}, {why}" for axis, why in sorted(directed.items()))
    reason = f"Not the axes where position matters: {evidence}." if directed else "Position matters along no axis."
    free_axes = [axis for axis in range(dims) if axis not in directed and axis != choices.values.get("slice_axis")]
    mirrored = choices.choose("augmentation.mirror_axes", free_axes, reason)
    # Rotation across thick slices, or across a thin slab, would mostly interpolate or pad.
    extent = spacing * choices.values["patch"]
    has_thick_slices = spacing.max() > 3 * spacing.min()
    flat_axis = int(spacing.argmax() if has_thick_slices else extent.argmin())
    is_flat = dims == 3 and (has_thick_slices or extent.max() > 3 * extent.min())
    warp_axes = [axis for axis in range(dims) if not (is_flat and axis == flat_axis)]
    choices.choose("augmentation.warp_axes", warp_axes, "Within the slices only." if is_flat else "")
    plane = warp_axes[-2:]
    is_square = math.isclose(*spacing[plane], rel_tol=0.01) and max(extent[plane]) < 1.5 * min(extent[plane])
    if is_square and set(plane) <= set(mirrored):
        choices.choose("augmentation.turn_axes", plane, "No direction in this plane is special.")
    else:
        choices.choose("augmentation.turn_axes", [])

    is_strong = passes > (_MAX_MILD_PRETRAINED_PASSES if is_pretrained else _MAX_MILD_PASSES)
    often = f"about {passes:,.0f} times" if passes >= 1.5 else "once at most"
    reason = f"{'Strong' if is_strong else 'Mild'}: the run will see each voxel {often}."
    choices.choose_section("augmentation", reason, warp_share=0.7, **(_STRONG if is_strong else _MILD))


def choose_optimization(choices: Choices, steps: int, *, is_pretrained: bool = False) -> None:
    """Choose the optimizer, the schedule and how often to validate, for a run of length `steps`."""
    name = choices.choose("optimizer.name", "muon")
    reason, values = OPTIMIZERS[name]
    if name == "muon":  # each update has a fixed size, so a short run needs a higher rate, a long run a lower
        factor = min(float(np.clip(steps, 400, 3000) / steps) ** 0.5, 3)
        momentum = round(values["momentum"] - 0.05 * max(factor - 1, 0), 2)
        factor *= 2 if is_pretrained else 1  # ImageNet's weights are larger than new ones
        values = values | {"lr": float(f"{values['lr'] * factor:.2g}"), "momentum": momentum}
    if is_pretrained:
        choices.choose("optimizer.slow", ["encoder.backbone."], "Slower, so that what ImageNet taught is kept.")
        choices.choose("optimizer.slow_share", 0.25)
    choices.choose_section("optimizer", reason, **values)
    choices.choose_section("schedule", "A short warm-up, then a long fall to 0 at the budget's end.", name="trapezoid")
    times = int(np.clip(steps // 100, 5, 100))
    reason = "On fixed patches, for about 1% of the time. Whole cases are scored at the end."
    choices.choose_section("validation", reason, times=times, batches=int(np.clip(steps / times / 30, 2, 50)))
