"""The settings of what a run shows and records. None of them changes a weight."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from segwright.engine.frequency import Frequency
from segwright.methods.base import Observer

Kind = Literal["probability", "tile", "segmentation", "matting", "grid"]


def _parse_colour(name: str) -> str:
    from PIL import ImageColor

    return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(name))


class PicturesConfig(Observer, Frequency):
    """The section `pictures`: figures of patches that are rendered during training."""

    enabled: bool = False
    """Whether the figures are saved as PNG. Setting `every` also enables them."""
    kinds: tuple[Kind, ...] = ("probability", "tile")
    rows: int = Field(default=3, ge=1, le=16)
    palette: tuple[Annotated[str, AfterValidator(_parse_colour)], ...] = ()
    """A colour for each class, in class order. The report uses the same colours."""
    notebook: bool = False


class TensorBoardConfig(Observer):
    """The section `tensorboard`."""

    enabled: bool = True


class ReportConfig(Observer):
    """The section `report`."""

    private: bool = False
    """Whether the report leaves out case names, paths and images."""
