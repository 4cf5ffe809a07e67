"""The options of a prediction, and how it trades memory for speed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveInt
from pydantic.fields import FieldInfo

from segwright.config import Config
from segwright.data.images.channel_selection import Channels
from segwright.errors import InputError
from segwright.inference.sources import PadMode
from segwright.planning.settings import setting_fields, validate_settings
from segwright.plugins import iterate_tasks
from segwright.volumes.calibration import Spacing

Blending = Literal["gaussian", "narrow", "bump", "constant"]
TTA = ("auto", "none", "mirror", "4", "8", "16")
COMBINE = ("mean", "min", "max")
UNCERTAINTY_MAPS = ("variance", "entropy", "mutual_information")
MAX_SCALE = 16
_MAX_REPEATS = 1000
_Sizes = tuple[Annotated[int, Field(ge=1, le=4096)], ...]


class PredictionSettings(Config):
    """The settings of `predict --set` and `--config`. Lists run (z, y, x), and one number stands for all axes.

    Task-specific sections that were given, such as `decoder`, are in `model_extra`.
    """

    model_config = ConfigDict(extra="allow")

    channels: Channels = ()
    """The channels that the network sees, by name or by number from 0. By default, the model finds its own."""
    spacing: Spacing = None
    """The voxel size of files that state none."""
    scale: Annotated[float, Field(ge=1 / MAX_SCALE, le=MAX_SCALE)] | Literal["auto"] | None = None
    """How many times as large things look as in training."""
    blending: Blending = "gaussian"
    window: _Sizes | None = None
    stride: _Sizes | None = None
    pad: tuple[Annotated[int, Field(ge=0, le=4096)], ...] | None = None
    """The voxels to add on both sides of each axis, or a pair for each axis."""
    pad_mode: PadMode = "reflect"
    batch_statistics: bool = False
    """Whether batch norm measures each window, in place of using its stored statistics."""
    output_scale: tuple[Annotated[float, Field(gt=0, le=8)], ...] | None = None
    """The size of the saved probabilities, relative to the image."""
    store: Literal["float32", "uint8"] = "float32"
    """The type of the saved probabilities."""
    name: str | None = None
    """If set, the masks get this name and a number, in the order of the inputs."""
    block: tuple[PositiveInt, ...] | None = None
    halo: Annotated[int, Field(ge=1, le=1024)] | None = None

    def per_axis(self, name: str, dims: int) -> Any:
        """Return that setting with a number for each axis, or None. A 2D model takes the last two of three."""
        values = getattr(self, name)
        if values is None:
            return None
        if len(values) not in (1, dims, 3):
            raise InputError(f"{name} has {len(values)} numbers, but the model is {dims}D. Give one for each axis.")
        return (values * dims)[-dims:]

    def pads(self, dims: int) -> list[tuple[int, int]]:
        """Return the voxels to add before and after each axis."""
        if self.pad and len(self.pad) == 2 * dims:
            return list(zip(self.pad[::2], self.pad[1::2], strict=True))
        return [(pad, pad) for pad in self.per_axis("pad", dims) or (0,) * dims]


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """The memory that a prediction may use beyond its minimum. The budget never changes a result."""

    sum_bytes: float = math.inf
    """The limit for the running sums of window scores. Larger sums go to a file in `scratch`."""
    scratch: Path | None = None
    keeps_all_networks: bool = True
    """Whether an ensemble's networks all stay loaded, or only the one in use."""
    overlaps_io: bool = False
    """Whether the next case is read, and the previous case written, while the network runs."""
    preprocesses_ahead: bool = False
    """Whether the next case is preprocessed too. On a CPU that would only take cores from the network."""
    keeps_freed_memory: bool = False
    workers: int = 1


def ignore_progress(done: float) -> None:
    """Do nothing with a report of progress."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to predict, and which outputs to compute besides the task's default outputs."""

    tta: str = "auto"
    combine: str = "mean"
    repeats: int = 1
    """How often the passes of test-time augmentation are repeated, with Monte-Carlo dropout."""
    probabilities: bool = False
    uncertainty: bool = False
    confidence: bool = False
    format: str | None = None
    """The form in which masks are saved, if not in their image's."""
    region: Path | None = None
    """A GeoJSON file that outlines the part of a slide to predict."""
    link: bool = False
    """Whether objects that overlap in neighbouring frames or slices get one id."""
    settings: PredictionSettings = field(default_factory=PredictionSettings)
    budget: MemoryBudget = field(default_factory=MemoryBudget)
    on_progress: Callable[[float], None] = field(default=ignore_progress, compare=False)
    """Called with the fraction of the windows that is done, from 0 to 1."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tta", str(self.tta).lower())
        for name, value, known in (("tta", self.tta, TTA), ("combine", self.combine, COMBINE)):
            if value not in known:
                raise InputError(f"{name} cannot be '{value}'. Give one of {', '.join(known)}.")
        if not isinstance(self.repeats, int) or not 1 <= self.repeats <= _MAX_REPEATS:
            raise InputError(f"repeats cannot be {self.repeats}. Give 1 to {_MAX_REPEATS}.")
        if self.uncertainty and self.combine != "mean":
            raise InputError("Uncertainty is measured about the mean, so it cannot go with a minimum or a maximum.")

    @property
    def is_additive(self) -> bool:
        """Whether each pass is at most mirrored, and only needs adding to the others."""
        return not self.tta.isdecimal() and self.combine == "mean" and self.repeats == 1 and not self.uncertainty

    @property
    def allows_draft(self) -> bool:
        """Whether no option asks for particular windows, or for several passes over every voxel."""
        settings = self.settings
        sets_windows = settings.window or settings.stride or settings.batch_statistics
        return not sets_windows and settings.blending == "gaussian" and self.combine == "mean" and self.repeats == 1

    def for_part(self, index: int, count: int) -> "Options":
        """Return the options for one of `count` equal parts of the work, whose progress counts towards the whole."""
        return replace(self, on_progress=lambda done: self.on_progress((index + done) / count))


def list_prediction_settings() -> dict[str, FieldInfo]:
    """Return every setting that a prediction takes, including task-specific settings, by dotted key."""
    fields = dict(setting_fields(PredictionSettings))
    for name, section in _task_sections().items():
        fields.update(setting_fields(section, f"{name}."))
    return fields


def parse_settings(settings: Mapping[str, Any] | None) -> PredictionSettings:
    """Validate the user's settings, which may be nested or have dotted keys."""
    flat = validate_settings(settings or {}, "", known=list_prediction_settings())
    for name, section in _task_sections().items():
        keys = [key for key in flat if key.startswith(f"{name}.")]
        if keys:
            flat[name] = section(**{key.partition(".")[2]: flat.pop(key) for key in keys})
    return PredictionSettings(**flat)


def list_task_types() -> list[Any]:
    """Return the `TaskPrediction` class of every usable task."""
    return [task.prediction for _, task in iterate_tasks()]


def _task_sections() -> dict[str, type[Config]]:
    return {name: section for task in list_task_types() for name, section in task.setting_sections.items()}
