"""The planner's rules for counting and for classifying. Detection needs none of its own."""

import numpy as np

from segwright.planning.choices import Choices
from segwright.planning.crop_rules import shapes_after_crop
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.sizes import Size
from segwright.volumes.box import Array

_SIGMAS_ACROSS = 4
_IMAGES_A_STEP = 2  # times the rung's batch


def choose_counting(choices: Choices, fingerprint: Fingerprint, spacing: Array) -> None:
    across = float(fingerprint.thickness[-1].min() / spacing.min())
    choices.section(
        "count",
        f"The objects are about {across:.0f} of the network's voxels across. Each is a Gaussian that sums to 1.",
        sigma=round(float(np.clip(across / _SIGMAS_ACROSS, 1, 4)), 1),
        dots=not any(case.marks and case.marks.is_outlined for case in fingerprint.cases),
    )
    if choices.given.get("count.optimizers") == "separate":
        adam = {"name": "adam", "lr": 1e-5, "weight_decay": 0}
        goals = [
            {"name": "segmentation"},
            {"name": "density"},
            {"name": "count", "optimizer": adam, "schedule": {"name": "poly"}},
        ]
        choices.choose("count.objectives", goals, "Each has its own moments. The count's is a gentle Adam.")


def choose_whole_images(choices: Choices, fingerprint: Fingerprint, size: Size) -> tuple[Array, Array]:
    """As `choose_grid`, for images that are each resized to one patch."""
    dims = fingerprint.data.dims
    shape = np.median(shapes_after_crop(choices, fingerprint), axis=0)
    extent, spacing = shape * (native := np.median(fingerprint.spacings, axis=0)), native.copy()
    side = size.side[dims] * 0.75
    while np.prod(extent / spacing) > side**dims:
        spacing = np.maximum(native, spacing.min() * 1.02)
    if scale := choices.given.get("input_scale"):
        spacing = native / scale
    lengths = extent / choices.given.get("target_spacing", spacing)
    steps = np.clip(2 ** np.floor(np.log2(np.maximum(lengths, 4) / 4)), 1, 16)
    if (strides := choices.given.get("network.strides")) and all(len(stride) == dims for stride in strides):
        steps = np.prod(strides, axis=0)
    patch = np.maximum(np.rint(lengths / steps) * steps, steps).astype(int).tolist()
    patch = choices.choose("patch", patch, "Each whole image is resized to it.")
    spacing = choices.choose("target_spacing", [float(f"{n:.5g}") for n in extent / patch], "That of the median image.")
    choices.choose("batch", size.batch[dims] * _IMAGES_A_STEP, "An image has one label, so a step needs several.")
    choices.choose("class_balance", 0.5, "Rare classes are drawn more often: at 0 not at all, and at 1 all alike.")
    return np.array(spacing), np.array(patch)
