"""Read an input and preprocess it onto the network's grid. nnU-Net's preprocessor is in `interop`."""

import os
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segwright.data.images.channel_files import find_file_order, order_channel_files, warn_of_other_modalities
from segwright.data.images.loading import join_volumes, match_channel_count, read_image
from segwright.data.images.rules import ReadingRules
from segwright.errors import InputError
from segwright.inference.options import PredictionSettings
from segwright.inference.window_planning import WindowPlan, largest_window, plan_windows
from segwright.networks.structure import NetworkStructure
from segwright.planning.distribution.appearance import measure_appearance
from segwright.planning.distribution.checks import warn_of_unusual_appearance, warn_of_unusual_spacing
from segwright.planning.distribution.image_warnings import ImageWarning, emit_warning
from segwright.planning.plan import DataProfile, Plan
from segwright.preprocessing.inverse import Grids, InverseTransform
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.pipeline import preprocess
from segwright.preprocessing.robust import ImageMeasurements, measure_image
from segwright.preprocessing.tiles import BoxReader, array_reader
from segwright.volumes.arrays import array_to_volume, is_array, to_volume
from segwright.volumes.box import Box, Shape
from segwright.volumes.calibration import calibrate
from segwright.volumes.foreign import bare_array_error
from segwright.volumes.frames import list_frames
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

Image = Any
"""A file, an array, a volume, a SimpleITK or nibabel image, or a list with one for each channel."""
_MAX_SPACING_RATIO = 8


@dataclass(frozen=True)
class LoadedImage:
    """An image that has been read and cleaned, with its channels in the network's order."""

    volume: Volume
    name: object
    """The image's name in messages: usually the path of its first file."""
    preprocessed: tuple[Tensor, InverseTransform] | None = None
    """The input of the model's first network, if that was computed ahead."""
    read_box: Callable[[Box], Volume] | None = None
    """Reads and cleans a part, if the image has not been read yet. `volume` then gives only its grid."""

    def crop(self, box: Box) -> Volume:
        """Return a part of the image."""
        return self.read_box(box) if self.read_box else self.volume.cropped(box)


class Preprocessor:
    """Reads a model's inputs, preprocesses them, and plans their windows."""

    channels: int
    spacing: tuple[float, ...]
    """The voxel size that the network works at."""
    normalisation: Sequence[Normalisation]
    reading: ReadingRules
    trust_grid: bool
    takes_volumes: bool
    takes_arrays: bool = False
    """Whether its training images had no geometry either, so that a bare array cannot be turned or scaled wrongly."""
    channel_namings: Sequence[tuple[str, ...]] = ()
    """The lists of names by which files are put in the order of the channels."""
    finds_components: bool = False
    """Whether preprocessing labels connected components at the input's resolution, which needs extra memory."""
    target: str | None = None
    """The column or the field that contained the training labels, if they came from a table."""
    text_field: str | None = None
    """For a text classifier, the field that contains the text."""

    @property
    def takes_texts(self) -> bool:
        return self.text_field is not None

    @property
    def dims(self) -> int:
        """The number of spatial axes of the images that it takes."""
        return 3 if self.takes_volumes else 2

    def adapt(self, settings: PredictionSettings) -> "Preprocessor":
        """Return a preprocessor that follows the settings `channels`, `spacing` and `scale`."""
        if settings.channels and len(settings.channels) != self.channels:
            cause = f"--channels picks {len(settings.channels)}, but the model takes {self.channels}."
            raise InputError(f"{cause} Give one for each, in the order of its training.")
        spacing = settings.per_axis("spacing", max(self.dims, min(len(settings.spacing or ()), 3)))
        given = {"requested": settings.channels, "given_spacing": spacing}
        adapted = copy(self)
        adapted.reading = self.reading.model_copy(update={name: value for name, value in given.items() if value})
        return adapted

    def list_frames(self, image: Volume) -> list[Box]:
        """Return the frames of a stack or a time series that are predicted one by one, or else nothing."""
        return list_frames(image, self.dims)

    def open(self, source: Image | LoadedImage) -> LoadedImage:
        """Return the image passed from Python code, with its channels in the network's order."""
        if isinstance(source, LoadedImage):
            return source
        parts: list[Any] = list(source) if isinstance(source, list | tuple) and source else [source]
        if all(isinstance(part, str | os.PathLike) for part in parts):
            paths = order_channel_files(list(map(Path, parts)), *self.channel_namings)
            warn_of_other_modalities([paths], self.channel_namings[0] if self.channel_namings else ())
            return self.read(paths)
        volumes = [self._to_volume(part, is_whole=len(parts) == 1) for part in parts]
        if len(volumes) > 1:
            names = [part.get_filename() if hasattr(part, "get_filename") else None for part in parts]
            order = find_file_order([Path(name or "image") for name in names], *self.channel_namings)
            volumes = [volumes[index] for index in order]
        return LoadedImage(join_volumes(volumes, self.channels, self.reading, trust_grid=self.trust_grid), "The volume")

    def _to_volume(self, image: Any, *, is_whole: bool) -> Volume:
        if not is_array(image):
            return to_volume(image, "The image")
        if not self.takes_arrays:
            raise bare_array_error(image)
        channels = self.channels if is_whole else 1
        if is_whole and (self.reading.requested or self.reading.selected) and len(image.shape) > len(self.spacing):
            channels = min(image.shape[0], image.shape[-1])
        return array_to_volume(image, "The array", len(self.spacing), channels)

    def read(self, paths: Sequence[Path], *, lazily: bool = False) -> LoadedImage:
        """Read one case's files, which are in the order of the channels. A series is always read lazily."""
        files = list(map(read, paths))

        def read_box(box: Box | None) -> Volume:
            options: dict[str, Any] = {"trust_grid": self.trust_grid, "channels": self.channels, "opened": files}
            return read_image(paths, box=box, reading=self.reading, **options)

        if (lazily or self.list_frames(files[0])) and len({file.shape for file in files}) == 1:
            return LoadedImage(calibrate(files[0], self.reading.given_spacing), paths[0], read_box=read_box)
        return LoadedImage(read_box(None), paths[0])

    def grids(self, image: Volume, name: object) -> Grids:
        """Return the image's orientation and voxel sizes, from its header alone."""
        raise NotImplementedError

    def preprocess(self, image: LoadedImage, first_stage: Volume | None = None) -> tuple[Tensor, InverseTransform]:
        """Return the channels-first input and its inverse transform. `first_stage` is a cascade's class indices."""
        raise NotImplementedError

    def plan_windows(self, shape: Shape, tta: str, device: torch.device) -> WindowPlan:
        """Return the windows and the mirrored axes for an image of that shape on the network's grid."""
        raise NotImplementedError

    def largest_window(self, shape: Shape) -> Shape:
        """Return the largest window that any crop of an image of that shape can get."""
        raise NotImplementedError

    def to_record(self) -> dict[str, Any]:
        """Return the plain data from which a model file can rebuild this preprocessor."""
        raise NotImplementedError


class PlanPreprocessor(Preprocessor):
    """Preprocesses as a Segwright run did, and warns of images that are unlike its training data."""

    def __init__(self, plan: Plan, data: DataProfile) -> None:
        self.plan = plan
        self.data = data
        self.channels = len(data.channels)
        self.spacing = plan.target_spacing
        self.normalisation = plan.normalisation
        self.reading = data.reading
        self.trust_grid = plan.trust_grid
        self.takes_volumes = data.dims == 3
        self.takes_arrays = data.unit != "mm"
        self.channel_namings = _list_channel_namings(data)
        self.finds_components = plan.preprocessing == "nnunet" and any(rule.masked for rule in plan.normalisation)
        self.target = plan.target
        self._scale: float | None = None

    def adapt(self, settings: PredictionSettings) -> "PlanPreprocessor":
        adapted = super().adapt(settings)
        assert isinstance(adapted, PlanPreprocessor)
        adapted.data = self.data.model_copy(update={"reading": adapted.reading})
        if isinstance(settings.scale, float):
            adapted._scale = settings.scale
        return adapted

    def grids(self, image: Volume, name: object) -> Grids:
        grids = self.plan.grids(image, self.data, name)
        if self._scale is None:
            return grids
        # A scale compares pixels with pixels, so it includes whatever the voxel sizes account for.
        factor = self._scale * min(grids.spacing) / min(self.data.assumed_spacing)
        sizes = (size if axis == self.plan.slice_axis else factor * size for axis, size in enumerate(grids.target))
        return replace(grids, target=tuple(sizes))

    def preprocess(self, image: LoadedImage, first_stage: Volume | None = None) -> tuple[Tensor, InverseTransform]:
        volume = match_channel_count(image.volume, self.channels, image.name)
        grids = self.grids(volume, image.name)
        measured = self.check_image(volume, array_reader(grids.orientation.apply(volume).array), image.name)
        return preprocess(volume, grids, self.plan, image.name, measured if self.plan.crop else None)

    def check_image(self, header: Volume, read_box: BoxReader, name: object) -> ImageMeasurements | None:
        """Warn if the image is unlike the training images, and return its measurements, if any were taken.

        `read_box` reads the image in the network's orientation.
        """
        seen = self.data.seen
        grids = self.grids(header, name)
        states_spacing = self.reading.resolve_spacing(header, name).unit == self.data.unit == "mm"
        if self.data.unit == "mm" and not (states_spacing or self.plan.spacing or self._scale):
            emit_warning(ImageWarning(name, "%s states no voxel size. That of the training images is assumed."))
        if seen is None:
            warn_of_odd_spacing(min(grids.spacing), min(self.data.assumed_spacing), name)
            return None
        canonical = canonical_orientation(header, self.data.dims).order  # slices in a new plane are unusual too
        warn_of_unusual_spacing([grids.spacing[grids.orientation.order.index(n)] for n in canonical], seen, name)
        measured = measure_image(read_box, grids.orientation.shape, self.normalisation, crop=True)
        appearance = measure_appearance(measured.unpad(read_box), measured.crop)
        has_scale = states_spacing or bool(self._scale or self.plan.image_side)
        warn_of_unusual_appearance(appearance, seen, self.normalisation, name, has_scale=has_scale)
        return measured

    def plan_windows(self, shape: Shape, tta: str, device: torch.device) -> WindowPlan:
        return plan_windows(shape, self.plan, self.data, tta, device)

    def largest_window(self, shape: Shape) -> Shape:
        return largest_window(shape, self.plan, self.plan.architecture(self.data).divisor)

    def to_record(self) -> dict[str, Any]:
        plan = self.plan.model_copy(update=dict(NetworkStructure()))
        parts = {"plan": plan, "structure": self.plan.structure, "data": self.data}
        return {name: part.model_dump(mode="json") for name, part in parts.items()}


def warn_of_odd_spacing(finest: float, trained: float, name: object) -> None:
    """Warn if an image's finest voxel size, in mm, is many times larger or smaller than in training."""
    if max(finest, trained) > _MAX_SPACING_RATIO * min(finest, trained):
        message = "%s has voxels of %.3g mm, and the training images had %.3g. Check its header."
        emit_warning(ImageWarning(name, message, (finest, trained)))


def _list_channel_namings(data: DataProfile) -> list[tuple[str, ...]]:
    file_names = data.reading.file_names
    if len(data.channels) == 1:
        namings = [file_names, data.channels]
    else:  # the name of a single multi-channel file is not a channel name
        namings = [data.channels, file_names if len(file_names) > 1 else ()]
    return [names for names in namings if not all(map(str.isdecimal, names))]
