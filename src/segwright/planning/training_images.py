"""Record which images trained a model, by checksum, so that a run which starts from it does not validate on them."""

import hashlib
from collections.abc import Iterable
from typing import Self

import numpy as np

from segwright.config import Config
from segwright.data.images.loading import is_grey
from segwright.volumes.box import Box, Shape
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.volume import Volume

CHECKSUM_LENGTH = 16


class KnownImage(Config):
    """An image, or a box in it, identified by checksums."""

    checksums: tuple[str, ...]
    """The checksum of the files, and of the voxels if they were read. Either checksum identifies the image."""
    box: tuple[Shape, Shape] | None = None
    """The start and the stop of the box, or None for the whole image."""

    def overlaps(self, other: "KnownImage") -> bool:
        """Return whether two parts of one image share a voxel."""
        if self.box is None or other.box is None or len(self.box[0]) != len(other.box[0]):
            return True
        return 0 not in (Box(*self.box) & Box(*other.box)).shape


class TrainingImages(Config):
    """The images that a model trained on, and its validation images."""

    trained: tuple[KnownImage, ...] = ()
    """The images that trained the model, or any model that it started from."""
    held_out: tuple[KnownImage, ...] = ()
    """The validation images of any of those models. A later model may have trained on some of them."""
    trained_other_members: tuple[str, ...] = ()
    """The checksums of the training images of an ensemble's other members. The other fields describe the first."""
    is_complete: bool = True
    """False if the model descends from a model whose training images are unknown."""

    @property
    def held_out_checksums(self) -> set[str]:
        return {checksum for image in self.held_out for checksum in image.checksums} - self.trained_checksums

    @property
    def trained_checksums(self) -> set[str]:
        return {*self.trained_other_members, *(checksum for image in self.trained for checksum in image.checksums)}

    def add_members(self, others: Iterable[Self | None]) -> Self:
        """Return the record of an ensemble of this model and the others."""
        checksums = self.trained_checksums.union(*(other.trained_checksums for other in others if other))
        return self.model_copy(update={"trained_other_members": tuple(sorted(checksums))})


def voxel_checksum(image: Volume, dims: int) -> str | None:
    """Return a checksum that is the same in any format, type and stored order, or None for a constant image."""
    array = canonical_orientation(image, dims).apply(image).array
    array = array[:1] if is_grey(array) else array
    steps = [slice(None, None, length // 48 + 1) for length in array.shape[1:]]
    sample = np.ascontiguousarray(array[:, *steps], np.float32)
    total = array.sum(dtype=np.float64)
    if np.mean(sample == sample.flat[0]) > 0.99:  # the sample may miss all of a sparse image's content
        sample = np.ascontiguousarray(array, np.float32)
    if sample.min() == sample.max():
        return None
    header = f"{array.shape} {total:.9g}"  # the order of summation changes the last digits
    return hashlib.sha256(header.encode() + sample.tobytes()).hexdigest()[:CHECKSUM_LENGTH]
