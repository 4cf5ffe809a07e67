"""The plan: every choice that shapes a run. Each field is a setting; `docs/reference/settings.md` describes them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator
from torch import nn

from segwright.config import Config, Share
from segwright.data.chunks import Chunks
from segwright.data.labels import LabelScheme
from segwright.data.reading import FIRST_VERSION, Reading
from segwright.data.task_names import TaskName
from segwright.engine.hardware import Precision
from segwright.engine.optimizers import OptimizerConfig
from segwright.engine.schedules import Schedule
from segwright.engine.validation import ValidationConfig
from segwright.errors import format_shape
from segwright.losses.dice_ce import LossConfig
from segwright.methods.auxiliary_outputs import AuxiliaryOutputs
from segwright.methods.cutmix import CutMix
from segwright.methods.deep_supervision import DeepSupervision
from segwright.methods.dendrites import Dendrites
from segwright.methods.early_stopping import EarlyStopping
from segwright.methods.ema import Ema
from segwright.methods.gradient_monitor import GradientMonitor
from segwright.methods.mixup import Mixup
from segwright.methods.own_parts import Custom
from segwright.methods.plateau import Plateau
from segwright.methods.protocols import Method, clash
from segwright.methods.search import Search
from segwright.methods.swa import Swa
from segwright.networks.cells import CellNet, Cells
from segwright.networks.dendrites import Site, grow
from segwright.networks.heads import Classifier, TwoDecoders
from segwright.networks.on_transformer import FineTuned, ImageClassifier, Unetr
from segwright.networks.structure import Structure
from segwright.networks.unet import UNet, UNetConfig
from segwright.planning.counting import Counting
from segwright.planning.decoder import NEEDS, Decoder
from segwright.planning.likeness import Seen
from segwright.planning.observers import PicturesConfig, ReportConfig, TensorBoardConfig
from segwright.planning.provenance import Provenance
from segwright.planning.topology import round_up_shape
from segwright.planning.typical import Typical
from segwright.plugins import load_plugin
from segwright.preprocessing.normalisation import Normalisation
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.maps import Maps
from segwright.sampling.sections import Sections
from segwright.volumes.volume import Unit

Preset = Literal["nnunet", "nnunet-resenc-m", "nnunet-resenc-l", "nnunet-resenc-xl"]

ONLY_FOR = {
    **dict.fromkeys(("preset", "postprocessing", "soft_labels", "loss"), ("semantic",)),
    **dict.fromkeys(("maps", "decoder"), ("instances",)),
    **dict.fromkeys(("target", "class_balance"), ("classify",)),
    "count": ("count",),
    **dict.fromkeys(("deep_supervision", "search", "cells"), ("semantic", "instances", "detect")),
    "transformer": ("semantic", "instances", "detect", "classify"),
    "custom.loss": ("semantic", "classify"),
    "ignore": ("semantic", "instances"),
    "sections": ("semantic", "instances", "classify"),
    "chunks": ("semantic", "instances", "count", "detect"),
}
"""The tasks that a setting is for, unless it is for all."""

PER_AXIS = ("spacing", "target_spacing", "input_scale", "patch", "chunks.grid")


class Postprocessing(Config):
    enabled: bool = False
    """Whether to keep only the largest part of each class for which that helps the validation cases."""


class Plan(Config):
    """Lists with a number for each axis run (z, y, x) or (y, x)."""

    task: TaskName = "semantic"
    target: str | None = None
    field: str | None = None
    soft_labels: bool = False
    preset: Preset | None = None
    spacing: tuple[PositiveFloat, ...] | None = None
    threshold: float | None = None
    trust_grid: bool = False
    ignore: int | None = None
    overlap: bool = False
    partial_labels: bool = False
    chunks: Chunks = Field(default_factory=Chunks)
    preprocessing: Literal["robust", "segwright", "nnunet"] = "segwright"
    crop: bool
    input_scale: tuple[PositiveFloat, ...] | None = None
    target_spacing: tuple[PositiveFloat, ...]
    normalisation: tuple[Normalisation, ...]
    patch: tuple[Annotated[int, Field(ge=1, le=4096)], ...]
    wide_windows: bool = False
    batch: int = Field(ge=1, le=4096)
    accumulate: int = Field(default=1, ge=1, le=4096)
    foreground_share: Share
    network: UNetConfig
    cells: Cells = Field(default_factory=Cells)
    grown: tuple[Site, ...] = ()
    transformer: FineTuned = Field(default_factory=FineTuned)
    augmentation: Augmentation
    sections: Sections = Field(default_factory=Sections)
    loss: LossConfig = Field(default_factory=LossConfig)
    maps: Maps = Field(default_factory=Maps)
    decoder: Decoder = Field(default_factory=Decoder)
    count: Counting = Field(default_factory=Counting)
    class_balance: Share = 0.0
    optimizer: OptimizerConfig
    schedule: Schedule
    precision: Precision
    compile: bool = False
    validation: ValidationConfig
    deep_supervision: DeepSupervision = Field(default_factory=DeepSupervision)
    auxiliary_outputs: AuxiliaryOutputs = Field(default_factory=AuxiliaryOutputs)
    mixup: Mixup = Field(default_factory=Mixup)
    cutmix: CutMix = Field(default_factory=CutMix)
    search: Search = Field(default_factory=Search)
    dendrites: Dendrites = Field(default_factory=Dendrites)
    # In this order, SWA's rate goes over plateau's, and an average goes over the weights that stopping restores.
    plateau: Plateau = Field(default_factory=Plateau)
    early_stopping: EarlyStopping = Field(default_factory=EarlyStopping)
    swa: Swa = Field(default_factory=Swa)
    ema: Ema = Field(default_factory=Ema)
    postprocessing: Postprocessing = Field(default_factory=Postprocessing)
    custom: Custom = Field(default_factory=Custom)
    others: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The sections of other packages' methods. A model predicts without those packages."""
    report: ReportConfig = Field(default_factory=ReportConfig)
    pictures: PicturesConfig = Field(default_factory=PicturesConfig)
    tensorboard: TensorBoardConfig = Field(default_factory=TensorBoardConfig)
    gradient_monitor: GradientMonitor = Field(default_factory=GradientMonitor)

    @property
    def methods(self) -> dict[str, Method]:
        """Those that are turned on."""
        others = {
            name: load_plugin("methods", name)(**keys) for name, keys in self.others.items() if keys.get("enabled")
        }
        return self._own_methods | others

    @property
    def _own_methods(self) -> dict[str, Method]:
        return {name: part for name, part in self if isinstance(part, Method) and part.enabled}

    @property
    def structure(self) -> Structure:
        return Structure(cells=self.cells, grown=self.grown)

    def restructured(self, changes: Mapping[str, Any]) -> Self:
        """The plan of the network that the run's methods left."""
        structure = Structure.model_validate(changes)
        return self.model_copy(update={name: getattr(structure, name) for name in changes})

    def make_network(self, config: UNetConfig, channels: int, outputs: int) -> nn.Module:
        return grow(self._plain_network(config, channels, outputs), self.grown)

    def _plain_network(self, config: UNetConfig, channels: int, outputs: int) -> nn.Module:
        if self.transformer.enabled:
            return (ImageClassifier if self.task == "classify" else Unetr)(self.transformer, config, channels, outputs)
        if self.cells.down or self.search.enabled:
            return CellNet(config, channels, outputs, self.cells, nodes=self.search.nodes, zero=self.search.zero)
        if self.task == "count":
            return TwoDecoders(config, channels, attention=self.count.attention)
        return (Classifier if self.task == "classify" else UNet)(config, channels, outputs)

    def outputs(self, data: "DataProfile") -> int:
        return self.maps.channels or outputs_of(self.task, data)

    @model_validator(mode="after")
    def _suits_its_task(self) -> Self:
        for name, is_set in (
            ("preset", self.preset or self.preprocessing == "nnunet"),
            ("custom.loss", self.custom.loss),
            ("ignore", self.ignore is not None),
            *((name, getattr(self, name)) for name in ("soft_labels", "target", "class_balance")),
            *(
                (name, getattr(self, name).enabled)
                for name in ("postprocessing", "sections", "chunks", "deep_supervision", "transformer", "search")
            ),
            *(
                (name, (part := getattr(self, name)) != type(part)())
                for name in ("loss", "maps", "decoder", "count", "cells")
            ),
        ):
            if is_set and self.task not in ONLY_FOR[name]:
                raise ValueError(f"{name} is for the task {' or '.join(ONLY_FOR[name])}, and this is {self.task}")
        if self.soft_labels and (self.preset or self.threshold is not None or self.ignore is not None):
            raise ValueError("soft_labels cannot go with a preset, a threshold or an ignore label")
        return self

    @model_validator(mode="after")
    def _can_be_decoded(self) -> Self:
        if self.task == "instances" and (needed := NEEDS[self.decoder.name]) not in self.maps.spans:
            raise ValueError(f"the decoder {self.decoder.name} needs the target {needed}")
        offsets, dims = self.maps.offsets.values(), len(self.patch)
        if offsets and (any(len(offset) != dims for offset in offsets) or sum(max(o) == 1 for o in offsets) < dims):
            raise ValueError(
                f"the affinities need {dims} numbers in each offset, and the nearest neighbour on each axis"
            )
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        dims, divisor, augmentation = len(self.patch), self.network.divisor, self.augmentation
        if len(divisor) != dims:
            raise ValueError(f"the network is {len(divisor)}D, but the patch is {dims}D")
        if any(size % step for size, step in zip(self.patch, divisor, strict=True)):
            raise ValueError(
                f"the patch {format_shape(self.patch)} must be a multiple of the network's strides, {format_shape(divisor)}, "
                f"as {format_shape(round_up_shape(self.patch, divisor))} is"
            )
        if self.patch == divisor and (self.batch == 1 or self.network.norm == "instance"):
            raise ValueError(
                f"the patch {format_shape(self.patch)} leaves the deepest stage one voxel, too few to normalise"
            )
        for name in ("mirror_axes", "turn_axes", "warp_axes"):
            axes = getattr(augmentation, name)
            if len(set(axes)) != len(axes) or any(axis >= dims for axis in axes):
                raise ValueError(f"augmentation.{name} must be distinct axes from 0 to {dims - 1}")
        if any(n.clip and n.clip[0] >= n.clip[1] for n in self.normalisation):
            raise ValueError("normalisation: clip must be [low, high]")
        if self.transformer.enabled and (self.custom.network or self.preset or len(self.network.widths) < 2):
            raise ValueError("the transformer needs a network of two widths or more, and not a preset's or your own")
        if self.batch == 1 and (self.mixup.enabled or self.cutmix.enabled):
            raise ValueError("mixup and cutmix need a batch of at least 2")
        return self

    @model_validator(mode="after")
    def _no_job_is_done_twice(self) -> Self:
        if why := clash(self._own_methods):
            raise ValueError(why)
        return self

    @model_validator(mode="after")
    def _structure_can_be_built(self) -> Self:
        name = "search" if self.search.enabled else "cells" if self.cells.down else None
        if self.search.enabled and (self.cells.down or self.grown):
            raise ValueError("search designs a new network, so it cannot go with given cells or dendrites")
        if name and (self.custom.network or self.transformer.enabled or self.network.mobile):
            raise ValueError(f"{name} cannot go with your own network, a transformer or network.mobile")
        if name and (self.deep_supervision.enabled or self.auxiliary_outputs.enabled):
            raise ValueError(f"{name} cannot go with deep-supervision or auxiliary-outputs: it gives one output")
        if name and len(self.network.widths) < 3:
            raise ValueError(f"{name} needs a network of three stages or more, and so a patch of 16 or more")
        if self.compile and (self.search.enabled or self.dendrites.enabled):
            raise ValueError("compile cannot go with search or dendrites, which change the network")
        return self


def outputs_of(task: TaskName, data: "DataProfile") -> int:
    """Counting has two logits and a density. Detection has a centre map for each class, a size and an offset."""
    return {"count": 3, "detect": len(data.labels.structures) + 2 * data.dims}.get(task, data.labels.outputs)


class DataProfile(Config):
    """What a model has to remember of its training data. These are facts, not settings."""

    channels: tuple[str, ...]
    labels: LabelScheme
    unit: Unit
    assumed_spacing: tuple[PositiveFloat, ...]
    """For images that state no voxel size, and for all images if `unit` is voxels."""
    seen: Seen | None = None
    reading: Reading = FIRST_VERSION
    provenance: Provenance | None = None
    typical: Typical | None = None

    @property
    def dims(self) -> int:
        return len(self.assumed_spacing)
