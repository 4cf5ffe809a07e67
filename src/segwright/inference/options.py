"""What a prediction is asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from segwright.config import Config
from segwright.errors import InputError
from segwright.inference.sources import PadMode
from segwright.inference.windows import Blending
from segwright.planning.decoder import Decoder
from segwright.planning.settings import setting_fields, validate_settings

TTA = ("auto", "none", "mirror", "4", "8", "16")
COMBINE = ("mean", "min", "max")
MAPS = ("variance", "entropy", "mutual_information")
_MOST_REPEATS = 1000
_Sizes = tuple[Annotated[int, Field(ge=1, le=4096)], ...]


class Adjustments(Config):
    """What `--set` and `--config` give to a prediction. Lists run (z, y, x), and one number stands for all axes."""

    blending: Blending = "gaussian"
    window: _Sizes | None = None
    stride: _Sizes | None = None
    pad: tuple[Annotated[int, Field(ge=0, le=4096)], ...] | None = None
    """Before and after each axis, or a pair for each."""
    pad_mode: PadMode = "reflect"
    batch_statistics: bool = False
    """Whether batch norm measures each window, in place of its stored statistics."""
    output_scale: tuple[Annotated[float, Field(gt=0, le=8)], ...] | None = None
    store: Literal["float32", "uint8"] = "float32"
    """The last two are for the saved probabilities."""
    name: str | None = None
    """If set, the masks are numbered after it, in the order of the inputs."""
    block: tuple[PositiveInt, ...] | None = None
    halo: Annotated[int, Field(ge=1, le=1024)] | None = None
    decoder: Decoder = Field(default_factory=Decoder)
    """Those of its fields that were given go over the model's."""

    def on_axes(self, name: str, dims: int) -> Any:
        """A picture takes the last two of three."""
        if (values := getattr(self, name)) is None:
            return None
        if len(values) not in (1, dims, 3):
            raise InputError(f"{name} has {len(values)} numbers, but the model is {dims}D. Give one for each axis.")
        return (values * dims)[-dims:]

    def pads(self, dims: int) -> list[tuple[int, int]]:
        if self.pad and len(self.pad) == 2 * dims:
            return list(zip(self.pad[::2], self.pad[1::2], strict=True))
        return [(pad, pad) for pad in self.on_axes("pad", dims) or (0,) * dims]


@dataclass(frozen=True, kw_only=True)
class Options:
    tta: str = "auto"
    combine: str = "mean"
    repeats: int = 1
    """Of all the transforms, each time with other units dropped."""
    probabilities: bool = False
    uncertainty: bool = False
    confidence: bool = False
    more: Adjustments = field(default_factory=Adjustments)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tta", str(self.tta).lower())
        for name, value, known in (("tta", self.tta, TTA), ("combine", self.combine, COMBINE)):
            if value not in known:
                raise InputError(f"{name} cannot be '{value}'. Give one of {', '.join(known)}.")
        if not isinstance(self.repeats, int) or not 1 <= self.repeats <= _MOST_REPEATS:
            raise InputError(f"repeats cannot be {self.repeats}. Give 1 to {_MOST_REPEATS}.")
        if self.uncertainty and self.combine != "mean":
            raise InputError("Uncertainty is measured about the mean, so it cannot go with a minimum or a maximum.")

    @property
    def is_plain(self) -> bool:
        """Whether each pass can simply be added to the others, so that no window's scores are ever held whole."""
        return not self.tta.isdecimal() and self.combine == "mean" and self.repeats == 1 and not self.uncertainty


def adjustments(settings: Mapping[str, Any], where: str = "") -> Adjustments:
    flat = validate_settings(settings, where, known=dict(setting_fields(Adjustments)))
    decoder = {key.partition(".")[2]: flat.pop(key) for key in list(flat) if "." in key}
    return Adjustments(**flat, decoder=Decoder(**decoder))
