"""The interface of `--init`: what a run takes over from the weights that it starts from."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from torch import nn

from segwright.data.images.rules import ReadingRules
from segwright.errors import InputError
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.planner import PlanResult, Resources
from segwright.planning.settings import Settings


class WarmStart(ABC):
    """Weights at `path` that a run starts from: a trained model, or a pre-trained encoder."""

    path: Path
    file_names: tuple[str, ...] = ()
    """The names by which a case's files are put in the order of the channels that the weights expect."""

    @abstractmethod
    def plan(self, fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
        """Return a plan whose network these weights fit."""

    @abstractmethod
    def load(self, network: nn.Module, plan: Plan, data: DataProfile) -> dict[str, list[str]]:
        """Load the weights. Return the names of the tensors that were loaded, reshaped, missing and unexpected."""

    def order_channels(self, reading: ReadingRules) -> ReadingRules:
        """Return the reading rules with the channels within a file in the order that the weights expect."""
        return reading


def require_kept(kept: Settings, settings: Settings, adjustable: Collection[str]) -> None:
    """Refuse settings that differ from the `kept` ones, unless they are `adjustable`."""
    for key, value in kept.items():
        if settings.get(key, value) != value and key not in adjustable:
            raise InputError(f"--init keeps the model's architecture, so {key} cannot be set. Leave it out.")
