"""The base class of a task's training part, which makes its targets and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from segwright.data.labels.scheme import LabelScheme
from segwright.engine.devices import CPU, count_free_bytes
from segwright.engine.loop import Plugin
from segwright.engine.protocols import Phase
from segwright.engine.terms import Term
from segwright.errors import InputError
from segwright.methods.base import Setup
from segwright.methods.user_parts import UserParts
from segwright.planning.plan import DataProfile, Plan
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.batch import Batch, Stream, Target
from segwright.sampling.crops import Crops
from segwright.sampling.patches import Example, PatchStream
from segwright.sampling.sections import Sections
from segwright.sampling.targets import Warp
from segwright.training.setup import make_phase

_RESIDENT_FRACTION = 0.1  # of a GPU's free memory, for the cases. The planner leaves a fifth
_MAX_RESIDENT_BYTES = 2**32  # more would take a short run too long to copy


@dataclass(frozen=True)
class Training(ABC):
    """What a network learns from a task's labels. A task writes `make_targets` and `compute_loss`."""

    plan: Plan
    data: DataProfile
    seed: int
    device: torch.device
    user_parts: UserParts = field(default_factory=UserParts)

    has_fixed_loss: ClassVar[bool] = False
    """Whether `compute_loss` runs the same operations on every batch, and reads no value, so a GPU may replay it."""

    @property
    def has_fixed_step(self) -> bool:
        """Whether a step without methods may be replayed. The user's own code may do anything, at any step."""
        is_foreign = self.user_parts.loss is not None or bool(self.user_parts.plugins)
        return self.has_fixed_loss and not is_foreign and self.plan.architecture(self.data).has_fixed_pass

    @abstractmethod
    def make_targets(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        """Return a batch's targets by name, each shaped (samples, channels, *patch).

        `labels` are crops of the cached labels, shaped (samples, 1, *crop). `warp` resamples such crops to the
        augmented patches, and `warp.placements` has each sample's points, boxes or image-level label.
        A target of a whole image has one voxel on each axis.
        """

    @abstractmethod
    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        """Return the named terms of the loss, which add up. `outputs` are the network's, the main one first."""

    def prior(self, shares: Sequence[float]) -> Tensor | None:
        """Return initial logits from each class's fraction of the data, or None. They speed up a short run."""
        return None

    @property
    def classes(self) -> LabelScheme | None:
        """The classes of the target `classes`, if any. Pseudo-Dice, the diagnosis and the figures use them."""
        return None

    @property
    def has_exclusive_classes(self) -> bool:
        """Whether the main output is the logits of a softmax over `classes`, which is the only target."""
        return False

    def class_logits(self, output: Tensor) -> Tensor:
        """Return the part of the network's main output that predicts the target `classes`."""
        return output

    @property
    def outside(self) -> int:
        """The value with which labels are padded beyond an image."""
        return self.data.labels.ignored_index

    def valid_voxels(self, labels: Tensor, warp: Warp) -> Tensor:
        """Return a target's weight, shaped (samples, 1, *patch), which is 0 in padding and ignored voxels."""
        return warp((labels != self.outside).float())

    def sample_patches(self, examples: Sequence[Example], purpose: str, *, augment: bool) -> PatchStream:
        """Return batches of patches with their targets. Each `purpose` has a separate random stream."""
        return PatchStream(
            examples=examples,
            patch=self.plan.patch,
            samples=self.plan.batch,
            foreground_share=self.plan.foreground_share,
            augmentation=self.plan.augmentation if augment else Augmentation(),
            sections=self.plan.sections if augment else Sections(),
            steps_per_example=self.plan.chunks.steps if augment else None,
            jitter=PatchStream.jitter if self.plan.planning.allows_geometric_changes else 0,
            targets=self._make_checked_targets,
            outside=self.outside,
            seed=self.seed,
            purpose=purpose,
            device=self.device,
            crops=self._crops,
        )

    def build_network(self, shares: Sequence[float]) -> nn.Module:
        """Return the planned or custom network, with fresh weights."""
        architecture = self.plan.architecture(self.data, self.user_parts.network)
        return architecture.build_for_training(self.plan.patch, self.prior(shares))

    def make_phases(self, setup: Setup, stream: Stream) -> list[Phase]:
        """Return the updates of a training step. By default, one optimizer minimises all terms."""
        return [make_phase(setup, stream, self.plan)]

    def make_plugins(self, setup: Setup, validation: PatchStream) -> list[Plugin]:
        """Return task-specific plug-ins. They run after validation, and may add to its report."""
        return []

    @cached_property
    def _crops(self) -> Crops:
        if self.device.type in ("cpu", "mps"):  # Apple's GPU lacks some of the warps
            return Crops(CPU)
        return Crops(self.device, min(int(_RESIDENT_FRACTION * count_free_bytes(self.device)), _MAX_RESIDENT_BYTES))

    def _make_checked_targets(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        targets = self.make_targets(labels, warp)
        voxels = (1,) * self.data.dims if self.plan.planning.whole_images else warp.patch
        for name, target in targets.items():
            for shape in (target.values.shape, target.weight.shape):
                if shape[2:] != voxels or shape[0] != len(labels):  # it would broadcast silently in the loss
                    expected = f"({len(labels)}, channels, {', '.join(map(str, voxels))})"
                    cause = f"its target '{name}' has values or a weight of shape {tuple(shape)}, not {expected}"
                    raise InputError(f"The task {self.plan.task} cannot train: {cause}. Fix its make_targets.")
        return targets
