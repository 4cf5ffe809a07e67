"""Choose the images, and the parts of them, whose labels would teach a model most."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy

from segwright.data.splits.patient_names import infer_patients, parse_patient_id
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.preprocessor import LoadedImage
from segwright.planning.distribution.typical_case import measure_texture
from segwright.volumes.box import Array, Box
from segwright.volumes.frames import as_frame
from segwright.volumes.orientation import canonical_orientation, count_dims
from segwright.volumes.volume import Volume

_MIN_DOUBT = 0.02  # lower values are noise, whose sum grows with the image
_REGION_SIDE = 256
_SAME_PATIENT_FACTOR = 0.25


@dataclass(frozen=True)
class Candidate:
    """What a model makes of one unlabelled image."""

    doubt: float
    """The fraction of its mask that the model expects to be wrong, from 0 to 1."""
    where: dict[str, tuple[int, int]]
    """The slice or the region with most doubt: its first index and its last along each axis, counted from 0."""
    texture: Array


def assess(model: Model, image: LoadedImage) -> Candidate:
    """Predict an image, or the middle frame of a series, and return how unsure the model is, and where."""
    frames = model.preprocessor.list_frames(image.volume)
    where = {}
    if frames:
        middle = frames[len(frames) // 2]
        where["plane"] = (middle.start[0], middle.stop[0] - 1)
        image = LoadedImage(as_frame(image.crop(middle), model.preprocessor.dims), image.name)
    prediction = model.predict_case(image, Options(tta="none", probabilities=True, confidence=model.has_confidence))
    assert prediction.mask
    doubt = _measure_doubt(model, prediction.maps["probabilities"].array)
    expected = float(doubt.sum() / max(doubt.sum() + np.count_nonzero(prediction.mask.array), 1))
    texture = measure_texture(image.volume)
    if prediction.confidence is not None:
        expected = 1 - prediction.confidence
    is_blank = all(channel.min() == channel.max() for channel in image.volume.array)
    return Candidate(0.0 if is_blank else expected, where | _find_worst_part(doubt, image.volume), texture)


def _measure_doubt(model: Model, scores: Array) -> Array:
    outputs = model.task.outputs
    if outputs.is_sigmoid:
        ranges = outputs.value_ranges or [(0, 1)] * len(scores)
        scores = scores[[low == 0 for low, _ in ranges]]  # a distance or a flow is no probability
        doubt = np.minimum(scores, 1 - scores).max(0)
    else:
        doubt = 1 - scores.max(0)
    return doubt * (doubt > _MIN_DOUBT)


def _find_worst_part(doubt: Array, image: Volume) -> dict[str, tuple[int, int]]:
    """Return a volume's slice with most doubt, and within a large slice or image the square with most."""
    order = list(canonical_orientation(image, count_dims(image)).order)
    letters = dict(zip(order, "zyx"[-len(order) :], strict=True))
    box = Box.of(doubt.shape)
    if len(order) == 3:
        spacing = np.array(image.spacing)
        across = int(spacing.argmax()) if spacing.max() > 1.5 * np.median(spacing) else order[0]
        index = int(np.moveaxis(doubt, across, 0).sum((1, 2)).argmax())
        box = box.along(across, index, index + 1)
    sides = [_REGION_SIDE if length > 2 * _REGION_SIDE else length for length in box.shape]
    part = doubt[box.slices]
    steps = [16 if side < length else length for side, length in zip(sides, part.shape, strict=True)]
    for axis, step in enumerate(steps):
        part = np.add.reduceat(part, np.arange(0, part.shape[axis], step), axis)
    window = np.ones([math.ceil(side / step) for side, step in zip(sides, steps, strict=True)])
    totals = scipy.signal.correlate(part, window, "valid")
    corner = np.multiply(np.unravel_index(totals.argmax(), totals.shape), steps) + box.start
    box = Box.of(tuple(sides), tuple(corner.tolist())).clipped(doubt.shape)
    narrowed = [axis for axis in order if box.shape[axis] < doubt.shape[axis]]
    return {letters[axis]: (box.start[axis], box.stop[axis] - 1) for axis in narrowed}


def choose(candidates: Mapping[str, Candidate], count: int) -> list[str]:
    """Return the cases to label, the best first: doubtful ones, which are unlike each other and of other patients."""
    names = list(candidates)
    inferred = infer_patients(set(names))
    patients = np.array([parse_patient_id(name) or inferred.get(name) or f"/{name}" for name in names])
    textures = np.array([candidates[name].texture for name in names])
    textures = (textures - textures.mean(0)) / np.maximum(textures.std(0), 1e-6)
    doubts = np.array([candidates[name].doubt for name in names]) + 1e-6
    novelty = np.ones(len(names))
    chosen: list[int] = []
    for _ in range(min(count, len(names))):
        gains = doubts * novelty * np.where(np.isin(patients, patients[chosen]), _SAME_PATIENT_FACTOR, 1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        # Two images at random lie 2 apart by this measure, and copies 0.
        novelty = np.minimum(novelty, np.tanh(np.square(textures - textures[chosen[-1]]).mean(1)))
    return [names[index] for index in chosen]
