"""Estimate how many times as large things look in some images as in a model's training."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median

from segwright.data.task_labels import find_labels
from segwright.errors import Faults, InputError, format_list
from segwright.inference.model import Model
from segwright.inference.options import MAX_SCALE, Options, PredictionSettings
from segwright.inference.preprocessor import LoadedImage
from segwright.logs import log, silence_log
from segwright.planning.distribution.image_warnings import ImageWarning, emit_warning
from segwright.planning.distribution.sizes import measure_classes
from segwright.volumes.blocks import chunk_box, count_chunks
from segwright.volumes.box import Box
from segwright.volumes.frames import as_frame
from segwright.volumes.volume import Volume

MAX_SAMPLES = 16
_SAMPLE_VOXELS = 2**20
_CANDIDATE_CROPS = 16
_MAX_ROUNDS = 5
_MAX_PIXEL_RATIO = 1.2
_TOLERANCE = 0.06  # of the logarithm


def measure_ratio(model: Model, mask: Volume) -> float | None:
    """Return how many times as thick a predicted mask's structures are as in training, if that can be told."""
    data = model.task.data
    if not (data and data.size and model.can_rescale):
        return None
    frames = model.preprocessor.list_frames(mask)
    mask = as_frame(mask.cropped(frames[len(frames) // 2]), data.dims) if frames else mask
    grids = model.preprocessor.grids(mask, "The mask")
    mask = mask.holding(mask.array.astype("int32")) if model.task.ids_per_object else mask
    classes = grids.orientation.apply(find_labels(model.task.name).to_classes(mask))
    return data.size.compare(measure_classes(classes.array[0], grids.spacing))


def warn_of_ratio(model: Model, ratios: Mapping[Path, float]) -> None:
    """Warn if the objects that were predicted in these images are, on the whole, much larger or smaller than usual."""
    size = model.task.data.size if model.task.data else None
    if size and ratios and size.is_unusual(median(ratios.values()), len(ratios)):
        message = (
            "%s: the objects look about %.2g times as large as in training. Nothing was rescaled, since they may "
            "really be so. If the magnification differs, the masks are poor and this ratio may be too near 1: "
            "give --scale auto, or the exact ratio."
        )
        names = format_list(sorted(path.name for path in ratios), 4)
        emit_warning(ImageWarning(names, message, (median(ratios.values()),), rank=2))


def estimate_scale(model: Model, readers: Iterable[Callable[[], LoadedImage]]) -> float:
    """Return the scale at which the predicted structures are as thick as in training, in the median of the images."""
    if not (model.task.data and model.task.data.size):
        raise InputError("This model does not record the size of its labels, so --scale needs a number. Give one.")
    samples = []
    errors = Faults()
    for read in readers:
        with errors.collect():
            samples.append(_take_sample(model, read()))
    if not samples:
        errors.refuse()
    pixels = [min(model.preprocessor.grids(sample.volume, sample.name).spacing) for sample in samples]
    if max(pixels) > _MAX_PIXEL_RATIO * min(pixels):
        raise InputError("These images differ in pixel size, so no one --scale suits them. Predict each kind apart.")
    by_pixel_size = min(model.task.data.assumed_spacing) / median(pixels)
    scale = min(max(by_pixel_size, 1 / MAX_SCALE), MAX_SCALE)
    for _ in range(_MAX_ROUNDS):
        scaled = model.adapt(PredictionSettings(scale=scale))
        with silence_log(True):
            masks = (scaled.predict_case(sample, Options(tta="none")).mask for sample in samples)
            ratios = list(filter(None, (measure_ratio(model, mask) for mask in masks if mask)))
        if not ratios:
            raise InputError("--scale auto finds nothing to measure in these images. Give a number.")
        previous = scale
        scale = min(max(by_pixel_size * median(ratios), 1 / MAX_SCALE), MAX_SCALE)
        if abs(math.log(scale / previous)) < _TOLERANCE:
            break
    log.info("Scale: things look %.2f times as large as in training, by %d image(s).", scale, len(ratios))
    return round(scale, 2)


def _take_sample(model: Model, image: LoadedImage) -> LoadedImage:
    """Return the image, or a series' middle frame. Of a large one, return the crop with most contrast."""
    frames = model.preprocessor.list_frames(image.volume)
    whole = frames[len(frames) // 2] if frames else Box.of(image.volume.shape)
    counts = count_chunks(whole.shape, _SAMPLE_VOXELS) if model.task.ids_per_object else (1,) * len(whole.shape)
    numbers = range(0, math.prod(counts), math.ceil(math.prod(counts) / _CANDIDATE_CROPS))
    crops = (image.crop(chunk_box(whole, counts, number)) for number in numbers)
    crop = max(crops, key=lambda each: float(each.array.std()))
    return LoadedImage(as_frame(crop, model.preprocessor.dims) if frames else crop, image.name)
