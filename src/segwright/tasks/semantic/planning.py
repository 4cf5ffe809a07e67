"""The settings and planning rules of semantic segmentation."""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from segwright.choices import Choices
from segwright.config import Config, UnitInterval
from segwright.errors import InputError
from segwright.losses.dice_ce import LossConfig
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.pretrained_rules import has_thick_class
from segwright.planning.task import TaskPlanning
from segwright.tasks.semantic.strays import choose_stray_fractions
from segwright.volumes.box import Array


class Postprocessing(Config):
    """Which pieces of a predicted class are removed."""

    enabled: bool = False
    """Whether to keep only a class's largest component, where that improves the validation score."""
    strays: tuple[UnitInterval, ...] = ()
    """For each class, the fraction of its largest piece below which a piece is removed."""


class SemanticSettings(Config):
    """The settings that only semantic segmentation has."""

    soft_labels: bool = False
    loss: LossConfig = Field(default_factory=LossConfig)
    postprocessing: Postprocessing = Field(default_factory=Postprocessing)


class SemanticPlanning(TaskPlanning):
    """Plans a network with one output for each class or region."""

    settings = SemanticSettings
    shared_settings: ClassVar = TaskPlanning.shared_settings | {
        *("preset", "ignore", "structures", "sections", "custom.loss")
    }
    allows_wide_windows = True
    allows_image_side = True
    allows_slices = True

    def choose_settings(self, choices: Choices, fingerprint: Fingerprint, spacing: Array) -> None:
        reason = "Cross-entropy minus Dice, summed over the batch, since a patch may lack a class."
        choices.choose_section("loss", reason, dice="batch")
        if choices.given.get("soft_labels"):
            choices.choose("loss.dice_weight", 0.0, "Dice would harden a matte.")
            choices.choose("pictures.kinds", ["probability", "matting", "segmentation"])
        labels = fingerprint.data.labels
        fractions = fingerprint.shares
        if not labels.regions and (labels.values[0] != 0 or fractions[0] < fractions[1:].max()):
            reason = f"The value {labels.values[0]} fills {fractions[0]:.0%} of the images, and counts as a class."
            choices.choose("loss.dice_background", True, reason)
        else:
            choices.choose("loss.dice_background", False)
        if fingerprint.has_scribbles and not labels.regions:
            choices.choose("gated_crf.enabled", True, "It carries the strokes out to the edges in the image.")
        strays = [] if choices.given.get("soft_labels") else choose_stray_fractions(fingerprint)
        if strays:
            reason = "A class that is one piece in every label loses the pieces below this share of its largest."
            choices.choose_section("postprocessing", reason, strays=strays)
        given = choices.given.get("postprocessing.strays")
        if given and (labels.regions or len(given) != len(labels.structures)):
            raise InputError("postprocessing.strays needs one number for each class, and cannot go with regions.")

    def suits_pretrained_encoder(self, fingerprint: Fingerprint) -> bool:
        return has_thick_class(fingerprint)

    def kept_settings(self, plan: Plan) -> dict[str, Any]:
        return {} if plan.slice_axis is None else {"slice_axis": plan.slice_axis}

    def check_plan(self, plan: Plan) -> None:
        if plan.soft_labels and (plan.preset or plan.threshold is not None or plan.ignore is not None):
            raise ValueError("soft_labels cannot go with a preset, a threshold or an ignore label")

    def describe(self, plan: Plan, data: DataProfile) -> str:
        kind = "regions" if data.labels.regions else "classes"
        return f"{'overlapping masks' if data.labels.overlap else kind}: {data.labels.describe()}"

    def reason_not_to_crop(self, choices: Choices, fingerprint: Fingerprint) -> str | None:
        cases = fingerprint.cases
        has_chunks = any(case.case.is_chunk for case in cases)
        if choices.values["preprocessing"] == "robust" or choices.given.get("soft_labels") or has_chunks:
            return super().reason_not_to_crop(choices, fingerprint)
        if np.median([case.content_fraction for case in cases]) > 0.75:  # here cropping only saves time
            return "The images have little or no uniform border."
        return self.label_reason_not_to_crop(fingerprint)
