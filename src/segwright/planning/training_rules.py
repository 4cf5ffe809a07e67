"""The planner's rules for augmentation and the axes that it may mirror, the optimizer, schedule and validation."""

import math
import re
from collections.abc import Mapping

import numpy as np

from segwright.choices import Choices
from segwright.planning.fingerprint import Fingerprint
from segwright.volumes.box import Array

_PASSES_TO_OVERFIT = 30
_MILD = {"rotation_degrees": 6.0, "scale": 0.06, "contrast": 0.1, "brightness": 0.1, "gamma": 0.0, "noise": 0.0}
_STRONG = {"rotation_degrees": 10.0, "scale": 0.15, "contrast": 0.15, "brightness": 0.15, "gamma": 0.25, "noise": 0.05}
OPTIMIZERS = {
    "muon": ("Muon learns the most in a given number of steps.", {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.05}),
    "adamw": ("The usual values for AdamW.", {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.01}),
    "adam": ("The usual values for Adam.", {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.0}),
    "sgd": ("nnU-Net's values for SGD.", {"lr": 0.01, "momentum": 0.99, "weight_decay": 3e-5}),
}
"""The reason and the usual settings of each optimizer."""
_ENOUGH_CASES = 5
_OFF_CENTRE = 0.03  # of the image's length
_STANDARD_ERRORS = 4


def choose_augmentation(choices: Choices, directed: Mapping[int, str], passes: float) -> None:
    """Choose the augmentation. `directed` axes are not mirrored. The run will see each voxel about `passes` times."""
    spacing = np.array(choices.values["target_spacing"])
    dims = len(spacing)
    evidence = "; ".join(f"along {'zyx'[axis - dims]}, {why}" for axis, why in sorted(directed.items()))
    reason = f"Not the axes where position matters: {evidence}." if directed else "Position matters along no axis."
    free_axes = [axis for axis in range(dims) if axis not in directed]
    mirrored = choices.choose("augmentation.mirror_axes", free_axes, reason)
    # Rotation across thick slices, or across a thin slab, would mostly interpolate or pad.
    extent = spacing * choices.values["patch"]
    has_thick_slices = spacing.max() > 3 * spacing.min()
    flat_axis = int(spacing.argmax() if has_thick_slices else extent.argmin())
    is_flat = dims == 3 and (has_thick_slices or extent.max() > 3 * extent.min())
    warped = [axis for axis in range(dims) if not (is_flat and axis == flat_axis)]
    choices.choose("augmentation.warp_axes", warped, "Within the slices only." if is_flat else "")
    plane = warped[-2:]
    is_square = math.isclose(*spacing[plane], rel_tol=0.01) and max(extent[plane]) < 1.5 * min(extent[plane])
    if is_square and set(plane) <= set(mirrored):
        choices.choose("augmentation.turn_axes", plane, "No direction in this plane is special.")
    else:
        choices.choose("augmentation.turn_axes", [])

    is_strong = passes > _PASSES_TO_OVERFIT
    often = f"about {passes:,.0f} times" if passes >= 1.5 else "once at most"
    reason = f"{'Strong' if is_strong else 'Mild'}: the run will see each voxel {often}."
    choices.choose_section("augmentation", reason, warp_share=0.7, **(_STRONG if is_strong else _MILD))


def choose_optimization(choices: Choices, steps: int) -> None:
    """Choose the optimizer, the schedule and how often to validate, for a run of that many steps."""
    name = choices.choose("optimizer.name", "muon")
    reason, values = OPTIMIZERS[name]
    if name == "muon":  # each update has a fixed size, so a short run needs larger ones and a long run smaller
        factor = min(float(np.clip(steps, 400, 3000) / steps) ** 0.5, 3)
        momentum = round(values["momentum"] - 0.05 * max(factor - 1, 0), 2)
        values = values | {"lr": float(f"{values['lr'] * factor:.2g}"), "momentum": momentum}
    choices.choose_section("optimizer", reason, **values)
    choices.choose_section("schedule", "A short warm-up, then a long fall to 0 at the budget's end.", name="trapezoid")
    times = int(np.clip(steps // 100, 5, 100))
    reason = "On fixed patches, for about 1% of the time. Whole cases are scored at the end."
    choices.choose_section("validation", reason, times=times, batches=int(np.clip(steps / times / 30, 2, 50)))


def find_directed_axes(fingerprint: Fingerprint) -> dict[int, str]:
    """Return the axes along which position says something about the class, each with the evidence."""
    structures = fingerprint.data.labels.structures
    centres = np.full((len(fingerprint.cases), len(structures), fingerprint.data.dims), np.nan)
    for row, case in zip(centres, fingerprint.cases, strict=True):
        for index, structure in enumerate(structures):
            parts = [case.values[value] for value in structure.values if value in case.values]
            if parts:
                centre = np.average([p.centre for p in parts], axis=0, weights=[p.voxels for p in parts])
                row[index] = (centre * case.shape - case.content.box.start) / case.content.box.shape  # borders aside

    directed = {}
    for axis in range(fingerprint.data.dims):
        positions = centres[..., axis]
        # The gap between two classes holds even where the field of view moves from case to case.
        gaps = _bias(positions[:, :, None] - positions[:, None, :], limit_in_few_cases=0.15)
        offsets = _bias(positions - 0.5)
        if gaps.any():
            first, second = np.unravel_index(gaps.argmax(), gaps.shape)
            directed[axis] = f"classes {structures[first].name} and {structures[second].name} usually lie in one order"
        elif offsets.any():
            directed[axis] = f"class {structures[offsets.argmax()].name} usually lies on the same side of the image"
    sided = [each.name for each in structures if re.search(r"(?i)left|right|(?<![a-z])[lr](?![a-z])", each.name)]
    if len(sided) > 1:
        directed[fingerprint.data.dims - 1] = f"{sided[0]} and {sided[1]} are named by side"
    return directed


def find_upright_axes(fingerprint: Fingerprint) -> dict[int, str]:
    """Return the axes along which whole images all differ from their mirror images in one way, with the evidence."""
    thumbnails = np.array([case.thumbnail for case in fingerprint.cases])
    found = {}
    for axis in range(fingerprint.data.dims):
        asymmetry = (thumbnails - np.flip(thumbnails, axis + 1)).reshape(len(thumbnails), -1)
        # Each image's agreement with the mean of the others.
        agreement = (asymmetry * (asymmetry.sum(0) - asymmetry)).mean(1) / max(len(asymmetry) - 1, 1)
        if _bias(agreement[:, None]).any():
            found[axis] = "the images all face the same way"
    return found


def _bias(samples: Array, limit_in_few_cases: float = np.inf) -> Array:
    """Return the size of the mean over the first axis where it is clearly not 0, and else 0. NaN is no sample."""
    counts = np.isfinite(samples).sum(0)
    mean = np.nansum(samples, 0) / np.maximum(counts, 1)
    error = np.sqrt(np.nansum((samples - mean) ** 2, 0) / np.maximum(counts * (counts - 1), 1))
    # With few cases chance cannot be ruled out, so only a wide gap counts, and only if the whole set is that small.
    limit = np.where(counts >= _ENOUGH_CASES, np.maximum(_STANDARD_ERRORS * error, _OFF_CENTRE), np.inf)
    if len(samples) < _ENOUGH_CASES:
        limit = np.full(mean.shape, limit_in_few_cases)
    return np.where(np.abs(mean) > limit, np.abs(mean), 0)
