"""The plan: every choice that shapes a run. Each field is a setting; `docs/settings.md` describes them."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from segwright.config import Config, Share
from segwright.datasets.labels import LabelScheme
from segwright.engine.hardware import Precision
from segwright.engine.optimizers import OptimizerConfig
from segwright.engine.schedules import Schedule
from segwright.engine.validation import ValidationConfig
from segwright.errors import by
from segwright.losses.dice_ce import LossConfig
from segwright.methods.deep_supervision import DeepSupervision
from segwright.methods.gradient_monitor import GradientMonitor
from segwright.methods.protocols import Method
from segwright.networks.unet import UNetConfig
from segwright.planning.likeness import Seen
from segwright.planning.normalisation import Normalisation
from segwright.planning.observers import PicturesConfig, ReportConfig, TensorBoardConfig
from segwright.planning.topology import rounded_up
from segwright.sampling.augmentation import Augmentation
from segwright.volumes.volume import Unit

Preset = Literal["nnunet", "nnunet-resenc-m", "nnunet-resenc-l", "nnunet-resenc-xl"]
PER_AXIS = ("spacing", "target_spacing", "patch")


class Plan(Config):
    """Lists with a number for each axis run (z, y, x) or (y, x)."""

    preset: Preset | None = None
    spacing: tuple[PositiveFloat, ...] | None = None
    threshold: float | None = None
    trust_grid: bool = False
    preprocessing: Literal["segwright", "nnunet"] = "segwright"
    crop: bool
    target_spacing: tuple[PositiveFloat, ...]
    normalisation: tuple[Normalisation, ...]
    patch: tuple[Annotated[int, Field(ge=1, le=4096)], ...]
    batch: int = Field(ge=1, le=4096)
    accumulate: int = Field(default=1, ge=1, le=4096)
    foreground_share: Share
    network: UNetConfig
    augmentation: Augmentation
    loss: LossConfig
    optimizer: OptimizerConfig
    schedule: Schedule
    precision: Precision
    compile: bool = False
    validation: ValidationConfig
    deep_supervision: DeepSupervision = Field(default_factory=DeepSupervision)
    report: ReportConfig = Field(default_factory=ReportConfig)
    pictures: PicturesConfig = Field(default_factory=PicturesConfig)
    tensorboard: TensorBoardConfig = Field(default_factory=TensorBoardConfig)
    gradient_monitor: GradientMonitor = Field(default_factory=GradientMonitor)

    @property
    def methods(self) -> list[Method]:
        """Those that are turned on."""
        return [value for _, value in self if isinstance(value, Method) and value.enabled]

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        dims, divisor, augmentation = len(self.patch), self.network.divisor, self.augmentation
        if len(divisor) != dims:
            raise ValueError(f"the network is {len(divisor)}D, but the patch is {dims}D")
        if any(size % step for size, step in zip(self.patch, divisor, strict=True)):
            raise ValueError(
                f"the patch {by(self.patch)} must be a multiple of the network's strides, {by(divisor)}, "
                f"as {by(rounded_up(self.patch, divisor))} is"
            )
        if self.patch == divisor and (self.batch == 1 or self.network.norm == "instance"):
            raise ValueError(f"the patch {by(self.patch)} leaves the deepest stage one voxel, too few to normalise")
        for name in ("mirror_axes", "turn_axes", "warp_axes"):
            axes = getattr(augmentation, name)
            if len(set(axes)) != len(axes) or any(axis >= dims for axis in axes):
                raise ValueError(f"augmentation.{name} must be distinct axes from 0 to {dims - 1}")
        if any(n.clip and n.clip[0] >= n.clip[1] for n in self.normalisation):
            raise ValueError("normalisation: clip must be [low, high]")
        return self


class DataProfile(Config):
    """What a model has to remember of its training data. These are facts, not settings."""

    channels: tuple[str, ...]
    labels: LabelScheme
    unit: Unit
    assumed_spacing: tuple[PositiveFloat, ...]
    """For images that state no voxel size, and for all images if `unit` is voxels."""
    seen: Seen | None = None

    @property
    def dims(self) -> int:
        return len(self.assumed_spacing)
