"""The settings of instance segmentation: the maps that the network learns, and how they become objects."""

from itertools import accumulate
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor

from segwright.config import Config, UnitInterval
from segwright.volumes.box import Shape

Kind = Literal["binary", "contour", "instance-distance", "signed-distance", "flow", "affinity", "polarity", "types"]
Weighting = Literal["none", "balance", "balance-dilated", "gaps", "sizes"]
_VoxelDistance = Annotated[int, Field(ge=0, le=64)]
_REGULARISER_TARGETS: dict[str, list[tuple[str, ...]]] = {
    "binary": [("binary",)],
    "foreground-distance": [("binary",), ("signed-distance", "instance-distance")],
    "contour-distance": [("contour",), ("signed-distance", "instance-distance")],
    "polarity-overlap": [("polarity",)],
}


class MapLoss(Config):
    """One term of a map's loss, and how it weighs the voxels."""

    name: Literal["bce", "dice", "mse", "mae"]
    weight: NonNegativeFloat = 1.0
    weighting: Weighting = "none"


class Map(Config):
    """One target: its kind, how it is made from the ids, and its losses."""

    kind: Kind
    losses: tuple[MapLoss, ...] = Field(default=(), max_length=8)
    """By default, cross-entropy and Dice, or for a distance the squared error."""
    by_section: bool = False
    """Whether neighbours and distances are taken only within the slices across z."""
    erosion: _VoxelDistance = 0
    dilation: _VoxelDistance = 0
    thickness: _VoxelDistance = 0
    """The voxels by which a contour is widened on each side."""
    between: bool = False
    """Whether a contour runs only between two objects."""
    offsets: tuple[tuple[_VoxelDistance, ...], ...] = Field(default=(), max_length=32)
    """An affinity joins each voxel to the voxel this far before it. By default, its neighbour on each axis."""
    padded: bool = False
    """Whether an instance distance treats the patch's border as background."""
    scales: tuple[PositiveFloat, PositiveFloat] = (8.0, 50.0)
    """The scales of a signed distance, inside and outside, in the finest axis's voxels."""
    classes: tuple[str, ...] = ()
    """For the kind `types`, the objects' classes. They follow from the labels."""

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if any(sum(map(bool, offset)) != 1 for offset in self.offsets) or len(set(self.offsets)) < len(self.offsets):
            raise ValueError("an affinity's offsets must differ, and each run along one axis, as [0, 0, 4] does")
        if self.is_distance and any(loss.name in ("bce", "dice") or loss.weighting != "none" for loss in self.losses):
            raise ValueError("a distance takes the losses mse and mae, with no weighting")
        return self

    @property
    def is_distance(self) -> bool:
        """Whether its values run from -1 to 1."""
        return self.kind.endswith("distance") or self.kind == "flow"

    @property
    def channels(self) -> int:
        return len(self.names)

    @property
    def names(self) -> list[str]:
        if self.kind == "affinity":
            return [f"affinity {','.join(map(str, offset))}" for offset in self.offsets]
        if self.kind == "types":
            return [f"class {name}" for name in self.classes]
        if self.kind == "flow":
            return ["flow y", "flow x"]
        return ["pre", "post", "synapse"] if self.kind == "polarity" else [self.kind]

    def fill_defaults(self, dims: int) -> "Map":
        """Return the target with its default losses and offsets. For 2D images, 3D offsets lose their z."""
        offsets = [offset[-dims:] for offset in self.offsets if any(offset[-dims:])]
        nearest = [tuple(int(axis == other) for other in range(dims)) for axis in range(dims)]
        losses = (MapLoss(name="mse"),) if self.is_distance else (MapLoss(name="bce"), MapLoss(name="dice"))
        offsets = (offsets or nearest) if self.kind == "affinity" else []
        return self.model_copy(update={"offsets": tuple(offsets), "losses": self.losses or losses})


class Regulariser(Config):
    """A loss term on the network's maps alone, which needs no target."""

    name: Literal["binary", "foreground-distance", "contour-distance", "polarity-overlap"]
    weight: NonNegativeFloat = 1.0


class Maps(Config):
    """The section `maps`. The network's channels are divided among the targets, in their order."""

    targets: tuple[Map, ...] = ()
    regularisers: tuple[Regulariser, ...] = ()

    @model_validator(mode="after")
    def _check_kinds(self) -> Self:
        kinds: list[str] = [target.kind for target in self.targets]
        if len(set(kinds)) < len(kinds):
            raise ValueError("each kind of target can be given only once")
        if "flow" in kinds and "binary" not in kinds:
            raise ValueError("the target flow needs the target binary")
        for regulariser in self.regularisers:
            lacking = [options for options in _REGULARISER_TARGETS[regulariser.name] if not set(options) & set(kinds)]
            if lacking:
                raise ValueError(f"the regulariser {regulariser.name} needs the target {' or '.join(lacking[0])}")
        return self

    @property
    def channels(self) -> int:
        return len(self.names)

    @property
    def spans(self) -> dict[str, slice]:
        """Each kind's channels. `distance` is the instance distance, or else the signed distance."""
        ends = list(accumulate((target.channels for target in self.targets), initial=0))
        spans: dict[str, slice] = {t.kind: slice(*ends[i : i + 2]) for i, t in enumerate(self.targets)}
        distance = spans.get("instance-distance") or spans.get("signed-distance")
        return spans | ({"distance": distance} if distance else {})

    @property
    def offsets(self) -> dict[int, Shape]:
        """The offset of each affinity, by channel."""
        first = self.spans["affinity"].start if "affinity" in self.spans else 0
        return dict(enumerate((offset for target in self.targets for offset in target.offsets), first))

    @property
    def names(self) -> list[str]:
        return [name for target in self.targets for name in target.names]

    @property
    def is_signed(self) -> list[bool]:
        """For each channel, whether it is a distance."""
        return [target.is_distance for target in self.targets for _ in target.names]

    def activate(self, logits: Tensor) -> Tensor:
        """Map logits (channels, ...) to values from 0 to 1, for blending. A distance d becomes (d + 1) / 2."""
        rows = [2 * row if signed else row for row, signed in zip(logits, self.is_signed, strict=True)]
        return torch.stack([row.sigmoid() for row in rows])


DecoderName = Literal["components", "watershed", "flow", "polarity", "affinity-components", "agglomeration", "mutex"]
DECODER_TARGETS = {
    "components": "binary",
    "watershed": "binary",
    "flow": "flow",
    "polarity": "polarity",
} | dict.fromkeys(("affinity-components", "agglomeration", "mutex"), "affinity")
"""The target that each decoder reads."""


class Decoder(Config):
    """The section `decoder`. A threshold that is None is tuned on the validation cases."""

    name: DecoderName = "watershed"
    foreground: UnitInterval | None = None
    """The foreground probability above which a voxel belongs to an object."""
    marker: UnitInterval | None = None
    """The foreground probability above which a voxel may seed an object."""
    contour: UnitInterval | None = None
    """The contour probability below which a voxel may seed an object."""
    distance: float | None = Field(default=None, ge=-1, le=1)
    """The distance above which a voxel may seed an object."""
    affinity: UnitInterval | None = None
    """The affinity above which voxels or fragments are joined."""
    certainty: UnitInterval | None = None
    """The mean foreground probability above which an object of the decoder `flow` is kept."""
    least_marker: NonNegativeInt | None = None
    least_size: NonNegativeInt | None = None
    """The minimum size of an object. Like `least_marker`, it is in the network's voxels."""
    small: Literal["remove", "join"] = "remove"
    """What happens to an object smaller than `least_size`."""


class InstanceSettings(Config):
    """The settings that only instance segmentation has."""

    maps: Maps = Field(default_factory=Maps)
    decoder: Decoder = Field(default_factory=Decoder)
