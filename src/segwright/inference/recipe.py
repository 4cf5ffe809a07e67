"""What a kind of model does round its networks. Segwright's own is here; nnU-Net's is in `interop`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from segwright.inference.components import keep_largest
from segwright.inference.effort import effort, largest_window
from segwright.planning.decoder import Decoder
from segwright.planning.frame import Frame, Grids
from segwright.planning.likeness import warn_of_unlike_spacing, warn_of_unlike_values
from segwright.planning.normalisation import Normalisation
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.preprocessing import grids_of, preprocess
from segwright.volumes.box import Array, Shape
from segwright.volumes.volume import Volume

_ODD_SPACING = 8
log = logging.getLogger(__name__)


class Recipe(Protocol):
    @property
    def channels(self) -> int:
        """Of an input."""

    @property
    def spacing(self) -> tuple[float, ...]:
        """That the network works at."""

    @property
    def normalisation(self) -> Sequence[Normalisation]: ...

    @property
    def own_network(self) -> str | None:
        """The name of the user's own network, if it is one."""

    @property
    def takes_volumes(self) -> bool: ...

    @property
    def trust_grid(self) -> bool: ...

    @property
    def labels_parts(self) -> bool:
        """Whether it numbers connected parts at the input's resolution, which takes memory."""

    def grids(self, image: Volume, name: object) -> Grids:
        """From the header alone."""

    def preprocess(self, image: Volume, name: object, earlier: Volume | None) -> tuple[Tensor, Frame]:
        """`earlier` holds the classes from a cascade's first stage."""

    def windows(self, shape: Shape, tta: str) -> tuple[Shape, tuple[int, ...]]:
        """The window and the mirrored axes, for an image of that shape on the network's grid."""

    def widest_window(self, shape: Shape) -> Shape:
        """That any crop of such an image can get."""

    def tidy(self, classes: Array) -> Array:
        """Postprocessing, on the input's grid."""


@dataclass(frozen=True)
class OwnRecipe:
    plan: Plan
    data: DataProfile
    device: torch.device
    largest_only: tuple[str, ...] = ()
    decoder: Decoder | None = None
    """As it was tuned, for a model of objects."""

    @property
    def spacing(self) -> tuple[float, ...]:
        return self.plan.target_spacing

    @property
    def normalisation(self) -> Sequence[Normalisation]:
        return self.plan.normalisation

    @property
    def own_network(self) -> str | None:
        return self.plan.custom.network

    @property
    def channels(self) -> int:
        return len(self.data.channels)

    @property
    def takes_volumes(self) -> bool:
        return self.data.dims == 3

    @property
    def trust_grid(self) -> bool:
        return self.plan.trust_grid

    @property
    def labels_parts(self) -> bool:
        fills_holes = self.plan.preprocessing == "nnunet" and any(how.masked for how in self.plan.normalisation)
        return fills_holes or bool(self.largest_only)

    def grids(self, image: Volume, name: object) -> Grids:
        return grids_of(image, self.plan, self.data, name)

    def warn_of_spacing(self, image: Volume, name: object) -> None:
        """From the header alone."""
        if image.unit != "mm" and self.data.unit == "mm" and not self.plan.spacing:
            log.warning("%s states no voxel size. That of the training images is assumed.", name)
        spacing = self.grids(image, name).spacing
        if self.data.seen:
            warn_of_unlike_spacing(spacing, self.data.seen, name)
        else:
            warn_of_odd_spacing(min(spacing), min(self.data.assumed_spacing), name)

    def preprocess(self, image: Volume, name: object, earlier: Volume | None) -> tuple[Tensor, Frame]:
        self.warn_of_spacing(image, name)
        if self.data.seen:
            warn_of_unlike_values(image, self.data.seen, name)
        return preprocess(image, self.plan, self.data, name)

    def windows(self, shape: Shape, tta: str) -> tuple[Shape, tuple[int, ...]]:
        work = effort(shape, self.plan, self.data, tta, self.device)
        return work.window, work.mirror_axes

    def stride(self, shape: Shape, tta: str) -> Shape | None:
        """Of those windows, unless they overlap by half."""
        return effort(shape, self.plan, self.data, tta, self.device).stride

    def widest_window(self, shape: Shape) -> Shape:
        return largest_window(shape, self.plan)

    def tidy(self, classes: Array) -> Array:
        keep_largest(classes, self.data.labels, self.largest_only)
        return classes


def warn_of_odd_spacing(found: float, trained: float, name: object) -> None:
    if max(found, trained) > _ODD_SPACING * min(found, trained):
        log.warning(
            "%s has voxels of %.3g mm, and the training images had %.3g. Check its header.", name, found, trained
        )
