"""The planner's rules for sampling, augmentation, loss, optimizer and validation."""

import math

import numpy as np

from segwright.planning.choices import Choices
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.symmetry import directed_axes, upright_axes
from segwright.volumes.box import Array, Shape

_PASSES_TO_OVERFIT = 30
_MOSTLY_IGNORED = 0.5
OPTIMIZERS = {
    "muon": ("Muon reaches a given Dice in the fewest steps.", {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.05}),
    "adamw": ("The usual values for AdamW.", {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.01}),
    "adam": ("The usual values for Adam.", {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.0}),
    "sgd": ("nnU-Net's values for SGD.", {"lr": 0.01, "momentum": 0.99, "weight_decay": 3e-5}),
}


def choose_augmentation(
    choices: Choices, fingerprint: Fingerprint, spacing: Array, patch: Shape, passes: float
) -> None:
    """`passes` is how often the run is expected to see each voxel."""
    dims = len(spacing)
    directed = (upright_axes if fingerprint.task == "classify" else directed_axes)(fingerprint)
    if choices.given.get("transformer.enabled"):  # it has learnt what lies where
        directed = upright_axes(fingerprint) | directed
    names = "zyx"[-dims:]
    evidence = "; ".join(f"along {names[axis]}, {why}" for axis, why in sorted(directed.items()))
    mirrored = choices.choose(
        "augmentation.mirror_axes",
        [axis for axis in range(dims) if axis not in directed],
        f"Not where position tells something: {evidence}." if directed else "No class keeps to one side of any axis.",
    )
    # Rotation across thick slices, or across a thin slab, would mostly interpolate or pad.
    extent = np.array(patch) * spacing
    odd = int(spacing.argmax()) if spacing.max() > 3 * spacing.min() else int(extent.argmin())
    is_flat = dims == 3 and (spacing.max() > 3 * spacing.min() or extent.max() > 3 * extent.min())
    warped = [axis for axis in range(dims) if not (is_flat and axis == odd)]
    choices.choose("augmentation.warp_axes", warped, "Within the slices only." if is_flat else "")
    plane = warped[-2:]
    turns = set(plane) <= set(mirrored) and math.isclose(*spacing[plane], rel_tol=0.01)
    turns = turns and max(extent[plane]) < 1.5 * min(extent[plane])
    reason = "No direction in this plane is special." if turns else ""
    choices.choose("augmentation.turn_axes", plane if turns else [], reason)

    strong = passes > _PASSES_TO_OVERFIT
    often = f"about {passes:,.0f} times" if passes >= 1.5 else "once at most"
    choices.section(
        "augmentation",
        f"{'Strong' if strong else 'Mild'}: the run will see each voxel {often}.",
        warp_share=0.7,
        rotation_degrees=10.0 if strong else 6.0,
        scale=0.15 if strong else 0.06,
        contrast=0.15 if strong else 0.1,
        brightness=0.15 if strong else 0.1,
        gamma=0.25 if strong else 0.0,
        noise=0.05 if strong else 0.0,
    )


def choose_labels(choices: Choices, fingerprint: Fingerprint) -> None:
    labels = fingerprint.data.labels
    choices.choose("task", fingerprint.task, "As the labels show.")
    why = "The masks overlap, so each gets a sigmoid output." if labels.overlap else "A voxel has one class."
    choices.choose("overlap", labels.overlap, why)
    partial = sum(labels.undrawn(case.drawn).any() for case in fingerprint.all_cases)
    why = (
        f"{partial} labels leave classes out. Those may lie in their background."
        if partial
        else "Every class is drawn."
    )
    choices.choose("partial_labels", bool(partial), why)


def choose_training(choices: Choices, fingerprint: Fingerprint, steps: int) -> None:
    shares = fingerprint.shares
    rarest = shares[1:][shares[1:] > 0].min(initial=1)
    ignore = fingerprint.data.labels.ignore
    ignored = np.mean(
        [c.values[ignore].voxels / math.prod(c.shape) if ignore in c.values else 0 for c in fingerprint.cases]
    )
    if fingerprint.task == "classify":
        choices.choose("foreground_share", 0.0, "Each patch is a whole image.")
    elif ignored > _MOSTLY_IGNORED:
        choices.choose(
            "foreground_share", 1.0, f"{ignored:.0%} of the voxels are ignored, so each patch lies on drawn ones."
        )
    else:
        choices.choose(
            "foreground_share",
            0.67 if rarest < 0.005 else 0.33,
            f"The share of patches placed on a class. The rarest class fills {100 * rarest:.2g}% of the images.",
        )
    if fingerprint.task != "semantic":
        choices.reasons["loss"] = "For the task semantic."
    else:
        _choose_loss(choices, fingerprint)

    name = choices.choose("optimizer.name", "muon")
    reason, values = OPTIMIZERS[name]
    if name == "muon":  # each update has a fixed size, so a short run needs larger ones and a long run smaller
        factor = min(float(np.clip(steps, 400, 3000) / steps) ** 0.5, 3)
        momentum = round(values["momentum"] - 0.05 * max(factor - 1, 0), 2)
        values = values | {"lr": float(f"{values['lr'] * factor:.2g}"), "momentum": momentum}
    choices.section("optimizer", reason, **values)
    choices.section("schedule", "A short warm-up, then a long fall to 0 at the end of the budget.", name="trapezoid")
    times = int(np.clip(steps // 100, 5, 100))
    choices.section(
        "validation",
        "Pseudo-Dice on fixed patches, for about 1% of the time. Whole cases are scored at the end.",
        times=times,
        batches=int(np.clip(steps / times / 30, 2, 50)),
    )


def _choose_loss(choices: Choices, fingerprint: Fingerprint) -> None:
    choices.section("loss", "Cross-entropy minus Dice, summed over the batch, since a patch may lack a class.")
    choices.choose("loss.dice", "batch")
    if choices.given.get("soft_labels"):
        choices.choose("loss.dice_weight", 0.0, "Dice would harden a matte.")
        choices.choose("pictures.kinds", ["probability", "matting", "segmentation"])
    labels, shares = fingerprint.data.labels, fingerprint.shares
    is_minor = not labels.regions and (labels.values[0] != 0 or shares[0] < shares[1:].max())
    choices.choose(
        "loss.dice_background",
        bool(is_minor),
        f"The value {labels.values[0]} fills {shares[0]:.0%} of the images, and counts as a class." if is_minor else "",
    )
