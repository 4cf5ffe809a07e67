"""The settings of the step from maps to objects."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from segwright.config import Config, Share

Name = Literal["components", "watershed", "polarity", "affinity-components", "agglomeration", "mutex"]
NEEDS = {"components": "binary", "watershed": "binary", "polarity": "polarity"} | dict.fromkeys(
    ("affinity-components", "agglomeration", "mutex"), "affinity"
)
"""The target that each decoder reads."""


class Decoder(Config):
    """The section `decoder`. A threshold that is None is tuned on the validation cases."""

    name: Name = "watershed"
    foreground: Share | None = None
    """Above it, a voxel belongs to some object."""
    marker: Share | None = None
    """Above it, a voxel may start an object."""
    contour: Share | None = None
    """Below it, a voxel may start an object."""
    distance: float | None = Field(default=None, ge=-1, le=1)
    """Above it, a voxel may start an object."""
    affinity: Share | None = None
    """Above it, voxels or fragments are joined."""
    least_marker: NonNegativeInt | None = None
    least_size: NonNegativeInt | None = None
    """The smallest object, in the network's voxels, as `least_marker` is."""
    small: Literal["remove", "join"] = "remove"
    """What becomes of an object under that size."""
