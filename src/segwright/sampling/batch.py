"""Batches with their weighted targets, the streams that make them, and their transfer to the training device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate


@dataclass(frozen=True)
class Target:
    """The target values of an output, shaped (samples, channels, ...), and each voxel's weight in the loss."""

    values: Tensor
    weight: Tensor
    """Broadcasts to `values`. Padding and ignored voxels have weight 0."""
    undrawn: Tensor | None = None
    """For exclusive classes, broadcasts to `values`: 1 where the class is unannotated, so background may contain it."""

    @property
    def counted(self) -> Tensor:
        """The weight of each channel, which is 0 where its class is unannotated."""
        return self.weight if self.undrawn is None else self.weight * (1 - self.undrawn)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Target":
        """Return the target with a function applied to each of its tensors."""
        undrawn = None if self.undrawn is None else change(self.undrawn.expand_as(self.values))
        return Target(change(self.values), change(self.weight), undrawn)


@dataclass(frozen=True)
class Batch:
    """The named inputs and targets of one forward pass."""

    inputs: Mapping[str, Tensor]
    targets: Mapping[str, Target]
    source: str = ""
    """The data source that the batch came from, for objectives that treat sources differently."""
    cases: tuple[str, ...] = ()
    """The name of each sample's case, for messages."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Data added by training methods, keyed by the method's name."""

    def tensors(self) -> list[Tensor]:
        """Return the tensors of the inputs and the targets."""
        parts = [part for target in self.targets.values() for part in vars(target).values() if part is not None]
        return [*self.inputs.values(), *parts]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with a function applied to each of its `tensors`."""
        targets = {
            name: Target(**{key: change(part) for key, part in vars(target).items() if part is not None})
            for name, target in self.targets.items()
        }
        return replace(self, inputs={name: change(values) for name, values in self.inputs.items()}, targets=targets)

    def rows(self, indices: list[int]) -> "Batch":
        """Return the batch of the samples at the given indices."""
        chosen = to_device(np.array(indices), self.tensors()[0].device)  # indexing by a list would wait for a GPU
        targets = {name: target.map(lambda values: values[chosen]) for name, target in self.targets.items()}
        inputs = {name: values[chosen] for name, values in self.inputs.items()}
        return Batch(inputs, targets, self.source, tuple(self.cases[i] for i in indices if self.cases))

    def resize_targets(self, output: Tensor) -> "Batch":
        """Return the batch with its targets resized to the spatial shape of `output`, by nearest neighbour."""

        def resize(values: Tensor) -> Tensor:
            size = output.shape[2:]
            return values if values.shape[2:] == size else interpolate(values, size, mode="nearest-exact")

        return replace(self, targets={name: target.map(resize) for name, target in self.targets.items()})


class Stream(Protocol):
    """A source of batches. It keeps no state, so a resumed run gets the same batches."""

    def batch(self, step: int, rank: int, world: int) -> Batch:
        """Return this rank's part of the step's batch, on the training device."""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return the array as a tensor on the device. A copy to a GPU is only queued, which needs pinned memory."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=device.type != "mps")


def noise_like(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return standard normal noise with the image's shape and device. Only its seed is sampled on the CPU."""
    torch_rng = torch.Generator(image.device).manual_seed(int(rng.integers(2**63)))
    return torch.randn(image.shape, generator=torch_rng, device=image.device)
