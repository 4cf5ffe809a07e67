"""What a kind of model does round its networks. Segwright's own is here; nnU-Net's is in `interop`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from segwright.data.reading import Reading
from segwright.inference.components import keep_largest
from segwright.inference.effort import effort, largest_window
from segwright.planning.appearance import appearance_of
from segwright.planning.decoder import Decoder
from segwright.planning.doubts import Doubt, report
from segwright.planning.likeness import warn_of_unlike_appearance, warn_of_unlike_spacing
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.preprocessing import grids_of, preprocess
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import Grids, InverseTransform
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.robust import content_of
from segwright.preprocessing.tiles import BoxReader, array_reader
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats import read
from segwright.volumes.volume import Volume

_ODD_SPACING = 8


class Preprocessor(Protocol):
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
    def reading(self) -> Reading: ...

    @property
    def labels_parts(self) -> bool:
        """Whether it numbers connected parts at the input's resolution, which takes memory."""

    def grids(self, image: Volume, name: object) -> Grids:
        """From the header alone."""

    def preprocess(self, image: Volume, name: object, earlier: Volume | None) -> tuple[Tensor, InverseTransform]:
        """`earlier` holds the classes from a cascade's first stage."""

    def windows(self, shape: Shape, tta: str) -> tuple[Shape, tuple[int, ...]]:
        """The window and the mirrored axes, for an image of that shape on the network's grid."""

    def widest_window(self, shape: Shape) -> Shape:
        """That any crop of such an image can get."""

    def tidy(self, classes: Array) -> Array:
        """Postprocessing, on the input's grid."""


@dataclass(frozen=True)
class PlanPreprocessor:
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
    def reading(self) -> Reading:
        return self.data.reading

    @property
    def labels_parts(self) -> bool:
        fills_holes = self.plan.preprocessing == "nnunet" and any(how.masked for how in self.plan.normalisation)
        return fills_holes or bool(self.largest_only)

    def grids(self, image: Volume, name: object) -> Grids:
        return grids_of(image, self.plan, self.data, name)

    def preprocess(self, image: Volume, name: object, earlier: Volume | None) -> tuple[Tensor, InverseTransform]:
        oriented = self.grids(image, name).orientation.apply(image)
        self._warn_of_unlike(image, array_reader(oriented.array), name)
        return preprocess(image, self.plan, self.data, name)

    def warn_of_unlike_files(self, paths: Sequence[Path]) -> None:
        """As `preprocess` does, for an image that is predicted in blocks."""
        self._warn_of_unlike(read(paths[0]), ImageFiles(tuple(paths), self.channels, self.reading).reader(), paths[0])

    def _warn_of_unlike(self, header: Volume, voxels: BoxReader, name: object) -> None:
        """`voxels` reads the image in the network's orientation."""
        seen = self.data.seen
        grids = self.grids(header, name)
        states_spacing = self.reading.with_spacing(header, name).unit == self.data.unit == "mm"
        if self.data.unit == "mm" and not states_spacing and not self.plan.spacing:
            report(Doubt(name, "%s states no voxel size. That of the training images is assumed."))
        if seen is None:
            warn_of_odd_spacing(min(grids.spacing), min(self.data.assumed_spacing), name)
            return
        warn_of_unlike_spacing(grids.spacing, seen, name)
        appearance = appearance_of(*content_of(voxels, grids.orientation.shape, self.normalisation))
        warn_of_unlike_appearance(appearance, seen, self.normalisation, name, states_spacing=states_spacing)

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
        message = "%s has voxels of %.3g mm, and the training images had %.3g. Check its header."
        report(Doubt(name, message, (found, trained)))
