"""The inputs that a model takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from segwright.preprocessing.inverse import InverseTransform
from segwright.storage.paths import PathLike
from segwright.volumes.foreign import ForeignImage
from segwright.volumes.volume import Volume

Image = PathLike | Volume | ForeignImage | Sequence[PathLike] | Sequence[Volume | ForeignImage]
"""A file, a volume, a SimpleITK or nibabel image, or a list with one for each channel."""


@dataclass(frozen=True)
class LoadedImage:
    """An image that has been read and cleaned, with its channels in the network's order."""

    volume: Volume
    name: object
    """Its first file, or what else to call it in a message."""
    preprocessed: tuple[Tensor, InverseTransform] | None = None
    """The input of the model's first network, if that was computed ahead."""
