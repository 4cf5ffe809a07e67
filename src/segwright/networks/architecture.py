"""The interface through which the planner, training and inference use a network without knowing its layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from segwright.engine.hardware import Precision
from segwright.networks.cost import Cost
from segwright.networks.dendrites import Site, grow
from segwright.networks.structure import Structure
from segwright.networks.unet import UNet
from segwright.volumes.box import Shape


@dataclass(frozen=True)
class Head:
    """What a task asks a network to put out."""

    outputs: int
    """The number of output channels."""
    decoders: int = 1
    """With 0, the network gives one vector for its whole input."""
    build: Callable[[Callable[[int], UNet]], nn.Module] | None = field(default=None, compare=False)
    """Builds the task's own network from U-Nets. It is given a function from a number of outputs to a new U-Net."""

    @property
    def is_dense(self) -> bool:
        """Whether the network gives a vector for each voxel."""
        return self.decoders > 0


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """A network's description, without weights: how to build it, what it costs, and which inputs it takes."""

    channels: int
    head: Head
    structure: Structure = field(default_factory=Structure)

    is_custom: ClassVar[bool] = False
    """Whether it is the user's own network, whose costs are only guesses."""
    has_fixed_window: ClassVar[bool] = False
    """Whether it must predict in windows of the training patch's size."""
    learns_positions: ClassVar[bool] = False
    """Whether it learns what lies where, so that mirroring an upright image would mislead it."""
    adjustable_settings: ClassVar[tuple[str, ...]] = ()
    """The keys of `kept_settings` that change no weight's shape, so that a run with `--init` may set them."""

    @property
    @abstractmethod
    def divisor(self) -> Shape:
        """What the input's size must be a multiple of, along each axis."""

    @property
    def dims(self) -> int:
        """The number of spatial axes."""
        return len(self.divisor)

    @property
    @abstractmethod
    def allows_wide_windows(self) -> bool:
        """Whether a window larger than the training patch gives the same scores."""

    @property
    @abstractmethod
    def activations_per_voxel(self) -> float:
        """The most values that prediction holds at once, for each voxel of a window."""

    @abstractmethod
    def weight_bytes(self, device: torch.device, precision: Precision) -> int:
        """Return the memory that the weights take in prediction."""

    @abstractmethod
    def describe(self) -> str:
        """Return a few words on its size, for the log."""

    @abstractmethod
    def explain(self, budget_reason: str) -> str:
        """Return the reason that `plan.yaml` gives for the section `network`, from the planner's own."""

    @abstractmethod
    def build_plain(self) -> nn.Module:
        """Return a new network without dendrites."""

    @abstractmethod
    def plain_cost(self, patch: Shape) -> Cost:
        """Return the cost of one forward pass over a patch, without cells or dendrites."""

    def cost(self, patch: Shape) -> Cost:
        """Return the cost of one forward pass over a patch."""
        return self.plain_cost(patch) * self.structure.cost

    def build(self) -> nn.Module:
        """Return a new network with random weights."""
        return grow(self.build_plain(), self.structure.grown)

    @abstractmethod
    def build_for_training(self, patch: Shape, prior: Tensor | None) -> nn.Module:
        """Return a new network to train on such patches. Its outputs start near the logits `prior`, if it can."""

    def load_pretrained(self, network: nn.Module) -> None:  # noqa: B027
        """Load published weights into a network that is about to train from scratch. Most architectures have none."""

    @abstractmethod
    def load_plain(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """Return the trained network with its layers unchanged, on the CPU in single precision."""

    @abstractmethod
    def load_for_prediction(
        self, weights: Mapping[str, Tensor], device: torch.device, precision: Precision, batch_statistics: bool = False
    ) -> nn.Module:
        """Return the trained network in its fastest form, to run under autocast in that precision.

        With `batch_statistics`, Segwright's batch norms take each window's own statistics.
        """

    def kept_settings(self) -> dict[str, Any]:
        """Return the settings that a run must have to start from this network's weights, by dotted key."""
        grown = [site.model_dump() for site in self.structure.grown]
        return {"grown": grown} if grown else {}

    def is_output_layer(self, site: Site) -> bool:
        """Return whether a dendrite's site is a head, which a network with other outputs cannot take over."""
        return site.name.partition(".")[0] in ("head", "side_head")


def round_up_shape(shape: Shape, divisor: Shape) -> Shape:
    """Return the smallest multiple of `divisor` that holds `shape`."""
    return tuple(int(-(-size // step) * step) for size, step in zip(shape, divisor, strict=True))
