"""The settings and planning rules of classification."""

from typing import ClassVar

from segwright.choices import Choices
from segwright.config import Config, UnitInterval
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.task import WholeImagePlanning
from segwright.volumes.box import Array


class ClassifySettings(Config):
    """The settings that only classification has."""

    class_balance: UnitInterval = 0.0


class ClassifyPlanning(WholeImagePlanning):
    """Plans a network with one logit for each class."""

    settings = ClassifySettings
    shared_settings: ClassVar = WholeImagePlanning.shared_settings | {"custom.loss"}
    allows_geometric_changes = True

    def output_names(self, plan: Plan, data: DataProfile) -> list[str]:
        return [structure.name for structure in data.labels.structures]

    def choose_settings(self, choices: Choices, fingerprint: Fingerprint, spacing: Array) -> None:
        choices.choose("class_balance", 0.5, "Rare classes are oversampled: at 0 not at all, and at 1 until balanced.")
