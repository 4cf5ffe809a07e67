"""The base classes of a task's `planning` part: its settings, its outputs, and its rules for the planner."""

import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from segwright.choices import Choices
from segwright.config import Config
from segwright.data.case import Case
from segwright.errors import format_list, format_shape
from segwright.networks.architecture import Head
from segwright.networks.unet_rules import fit_patch, fixed_divisor
from segwright.planning.facts import CaseFacts
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import Size, choose_crop, choose_spacing, find_spanned_axes, has_uniform_background
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.symmetry import find_directed_axes, find_upright_axes
from segwright.volumes.box import Array

_MAX_CASE_FRACTION = 0.1  # cropping is turned off if it would harm more than this fraction of the cases
# Neighbouring slices help. But among many cases, a batch of slices from different ones helps more.
_MAX_VOLUMES_FOR_SLABS = 3
_SLAB_SLICES = 4
SPARSE_ANNOTATION_THRESHOLD = 0.5


class TaskPlanning:
    """Plans a task that learns from patches, and whose network outputs a vector for each voxel.

    Most tasks override only `settings` and `output_names`, and perhaps `choose_settings`.
    """

    settings: ClassVar[type[Config]] = Config
    """The task-specific settings. Each field, which may itself be a `Config`, becomes an attribute of the plan."""
    shared_settings: ClassVar[set[str]] = {"chunks", "deep_supervision", "transformer", "search", "cells"}
    """The optional settings that this task supports, out of `preset`, `target`, `ignore`, `structures`, `chunks`,
    `sections`, `custom.loss`, `deep_supervision`, `transformer`, `search` and `cells`. All support the others."""
    ensemble_settings: ClassVar[tuple[str, ...]] = ()
    """The settings or sections copied from the first fold to the others, so that the folds can be ensembled."""
    whole_images: ClassVar[bool] = False
    """Whether each image is resized to one patch."""
    allows_wide_windows: ClassVar[bool] = False
    """Whether predictions stay calibrated in windows that are larger than the training patch."""
    allows_image_side: ClassVar[bool] = False
    """Whether pictures of different sizes may be scaled to one area, where the labels show that scale follows size."""
    allows_slices: ClassVar[bool] = False
    """Whether a volume of thick slices can be learnt and predicted slice by slice."""
    allows_geometric_changes: ClassVar[bool] = True
    """Whether the labels stay valid when an image is cropped, shifted, mirrored, rotated or scaled."""

    def output_names(self, plan: Plan, data: DataProfile) -> list[str]:
        """Return a name for each of the network's outputs, or an empty list if the outputs are the labels' classes.

        With `--init`, each output gets the weights of the same-named output in a pretrained model of the same task.
        """
        return []

    def choose_settings(self, choices: Choices, fingerprint: Fingerprint, spacing: Array) -> None:
        """Choose the task-specific settings from the data. `spacing` is the network's voxel size."""

    def list_further_labels(self, plan: Plan, case: Case) -> list[Path]:
        """Return the files beside a case's label that a run reads. It resumes only while they are unchanged."""
        return []

    def suits_pretrained_encoder(self, fingerprint: Fingerprint) -> bool:
        """Return whether ImageNet's encoder is the default for these 2D images or slices."""
        return False

    def check_plan(self, plan: Plan) -> None:
        """Raise a `ValueError` if the task's settings contradict the rest of the plan."""

    def head(self, plan: Plan, data: DataProfile) -> Head:
        """Return the specification of the network's outputs."""
        outputs = len(self.output_names(plan, data)) or data.labels.outputs
        return Head(outputs, decoders=0 if self.whole_images else 1)

    def describe(self, plan: Plan, data: DataProfile) -> str:
        """Return a few words on what is learnt, for the log."""
        classes = format_list((structure.name for structure in data.labels.structures), 8)
        return f"classes: {classes}" if classes else f"outputs: {format_list(self.output_names(plan, data), 8)}"

    def passes_per_step(self, plan: Plan) -> int:
        """Return how many forward and backward passes a training step makes over each sample."""
        return 1

    def kept_settings(self, plan: Plan) -> dict[str, Any]:
        """Return the task's settings that a run of the same task inherits from the model passed to `--init`."""
        return {}

    def choose_geometry(self, choices: Choices, fingerprint: Fingerprint, size: Size) -> Array:
        """Choose `crop`, `target_spacing`, `patch` and `batch`. Return the median case's shape on that grid."""
        shapes = choose_crop(choices, fingerprint, self.reason_not_to_crop(choices, fingerprint))
        spacing, shape = choose_spacing(choices, fingerprint, size, shapes, self.thickness(fingerprint))
        is_spanned = find_spanned_axes(choices, len(shape))
        dims = int(is_spanned.sum())
        voxels = size.side[dims] ** dims
        batch = size.batch[dims]
        depth = 1
        if not is_spanned.all() and len({case.images for case in fingerprint.all_cases}) <= _MAX_VOLUMES_FOR_SLABS:
            depth = _SLAB_SLICES
            voxels *= 2
            batch //= 2
        plane = fit_patch(choices, size.capacity, np.where(is_spanned, shape, 1), spacing, voxels // depth)
        patch = tuple(np.where(is_spanned, plane, np.minimum(depth, shape)).tolist())
        reason = "It covers" if (patch >= shape).all() else "The largest that this budget trains well; compare it with"
        patch = choices.choose("patch", patch, f"{reason} the median case, {format_shape(shape.tolist())}.")
        # Small images leave room for more of them, but more steps are worth more than a larger batch.
        growth = int(np.clip(voxels / math.prod(patch), 1, size.max_batch_growth))
        choices.choose("batch", batch * growth, "Small: more steps help more than a larger batch.")
        return shape

    def choose_sampling(self, choices: Choices, fingerprint: Fingerprint) -> None:
        """Choose `foreground_share`."""
        if fingerprint.has_scribbles:
            choices.choose("foreground_share", 1.0, "Each patch is sampled at a voxel that was drawn.")
            return
        ignore = fingerprint.data.labels.ignore
        cases = fingerprint.cases
        ignored = np.mean([c.values[ignore].voxels / math.prod(c.shape) if ignore in c.values else 0 for c in cases])
        if ignored > SPARSE_ANNOTATION_THRESHOLD:
            reason = f"{ignored:.0%} of the voxels are ignored, so each patch is sampled at an annotated voxel."
            choices.choose("foreground_share", 1.0, reason)
            return
        fractions = fingerprint.shares[1:]
        rarest = fractions[fractions > 0].min(initial=1)
        limit = 0.005 if choices.values.get("slice_axis") is None else 0.05  # a slice misses more than a 3D patch
        reason = f"The fraction of patches on foreground. The rarest class fills {100 * rarest:.2g}% of the images."
        choices.choose("foreground_share", 0.67 if rarest < limit else 0.33, reason)

    def reason_not_to_crop(self, choices: Choices, fingerprint: Fingerprint) -> str | None:
        """Return the reason why the images' empty borders must not be cut off, if there is one."""
        if not self.allows_geometric_changes:
            return "The label may depend on position or size."
        if choices.values["preprocessing"] != "robust":
            return "Cropping these cases needs preprocessing=robust."
        return self.label_reason_not_to_crop(fingerprint)

    def label_reason_not_to_crop(self, fingerprint: Fingerprint) -> str | None:
        """Return the reason why the labels forbid cropping, if there is one."""
        cases = fingerprint.cases
        if np.mean([case.content.lost_label_fraction > 0.02 for case in cases]) > _MAX_CASE_FRACTION:
            return "The images have a uniform border, but some labels lie in it."
        if np.mean([self.is_one_object(case) for case in cases]) > _MAX_CASE_FRACTION:
            return "Without their uniform border, the images would show no background."
        return None

    def is_one_object(self, case: CaseFacts) -> bool:
        """Return whether cropping would leave almost no background: over 90% of the cropped image is labelled."""
        return case.content_fraction < 1 and case.content.labelled_fraction > 0.9

    def thickness(self, fingerprint: Fingerprint) -> Array:
        """Return the thickness along each axis, in the data's unit, that a coarser grid must still resolve."""
        return np.quantile(fingerprint.thickness, 0.25, axis=0, method="lower")

    def directed_axes(self, fingerprint: Fingerprint) -> dict[int, str]:
        """Return the axes that must not be mirrored, each with the evidence."""
        return find_directed_axes(fingerprint)


class WholeImagePlanning(TaskPlanning):
    """Plans a task with one label for a whole image. The network outputs one vector for each image."""

    shared_settings: ClassVar[set[str]] = {"target", "sections", "transformer"}
    whole_images = True
    allows_geometric_changes = False  # the label cannot move with the image, and may be a position or a size

    def choose_geometry(self, choices: Choices, fingerprint: Fingerprint, size: Size) -> Array:
        dims = fingerprint.data.dims
        shapes = choose_crop(choices, fingerprint, self.reason_not_to_crop(choices, fingerprint))
        native = np.median(fingerprint.spacings, axis=0)
        extent = np.median(shapes, axis=0) * native
        spacing = native
        while np.prod(extent / spacing) > (0.75 * size.side[dims]) ** dims:
            spacing = np.maximum(native, spacing.min() * 1.02)
        if choices.given.get("input_scale"):
            spacing = native / choices.given["input_scale"]
        lengths = extent / choices.given.get("target_spacing", spacing)
        divisor = fixed_divisor(choices, dims) or np.clip(2 ** np.floor(np.log2(np.maximum(lengths, 4) / 4)), 1, 16)
        patch = np.maximum(np.rint(lengths / divisor) * divisor, divisor).astype(int).tolist()
        patch = choices.choose("patch", patch, "Each whole image is resized to it.")
        choices.choose("target_spacing", [float(f"{n:.5g}") for n in extent / patch], "The median image's, resized.")
        choices.choose("batch", 2 * size.batch[dims], "An image has one label, so a step needs several.")
        return np.array(patch)

    def choose_sampling(self, choices: Choices, fingerprint: Fingerprint) -> None:
        choices.choose("foreground_share", 0.0, "Each patch is a whole image.")

    def label_reason_not_to_crop(self, fingerprint: Fingerprint) -> str | None:
        has_borders = np.median([case.content_fraction for case in fingerprint.cases]) < 1
        if has_borders and has_uniform_background(fingerprint, 0, cropped=True):
            return "The images show objects on a uniform background, and their size and position may matter."
        return None

    def directed_axes(self, fingerprint: Fingerprint) -> dict[int, str]:
        return find_upright_axes(fingerprint)
