"""Predict a stack or a time series frame by frame, and join the results on its grid."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from segwright.inference.prediction import Prediction
from segwright.metrics.objects import Contingency
from segwright.volumes.box import Array, Box
from segwright.volumes.frames import count_time_points
from segwright.volumes.ids import id_type
from segwright.volumes.volume import ObjectMask, Volume, get_classes

_MIN_LINK_IOU = 0.25


def predict_series(
    grid: Volume, frames: Sequence[Box], predict: Callable[[int], Prediction], ids_per_object: int, *, link: bool
) -> Prediction:
    """Return the predictions of the frames, by their index, as one. No two frames share an id unless they are linked.

    `ids_per_object` is 0 for masks of classes. The confidence is that of the least confident frame.
    """
    mask = np.zeros((1, *grid.shape), np.uint8)
    maps: dict[str, Array] = {}
    confidences = []
    classes: dict[int, str] = {}
    used_ids = 0
    for index, box in enumerate(frames):
        prediction = predict(index)
        assert prediction.mask
        values = prediction.mask.array
        if ids_per_object:
            classes |= {used_ids + number: name for number, name in get_classes(prediction.mask).items()}
            last_id = used_ids + int(values.max()) + int(values.max()) % ids_per_object
            values = (values.astype(id_type(last_id)) + used_ids) * (values > 0)
            used_ids = last_id
        mask = mask.astype(np.promote_types(mask.dtype, values.dtype), copy=False)
        mask[:, *box.slices] = values.reshape(1, *box.shape)
        for name, volume in prediction.maps.items():
            if name not in maps:
                maps[name] = np.zeros((volume.channels, *grid.shape), volume.voxels.dtype)
            maps[name][:, *box.slices] = volume.array.reshape(-1, *box.shape)
        confidences.append(prediction.confidence)
    by_time: list[dict[int, str]] = []
    if link:
        mask, by_time = _link_series(mask, len(frames), count_time_points(grid), classes)
        classes = {number: name for each in by_time for number, name in each.items()}
    return Prediction(
        mask=ObjectMask.of(grid.holding(mask), classes, by_time) if classes else grid.holding(mask),
        maps={name: grid.holding(values) for name, values in maps.items()},
        confidence=min((each for each in confidences if each is not None), default=None),
    )


def _link_series(
    mask: Array, frames: int, time_points: int, classes: dict[int, str]
) -> tuple[Array, list[dict[int, str]]]:
    """Link slices within each time point, and then the time points. Return the mask, and each time point's classes.

    Linked slices take the class of most of their voxels. From one time point to the next, a class may change.
    """
    last_ids = np.maximum.accumulate(mask.reshape(time_points, -1).max(1))
    sizes = np.zeros(int(mask.max()) + 1, np.int64)
    for plane in mask[0]:
        sizes += np.bincount(plane.ravel(), minlength=len(sizes))
    partners = np.arange(len(sizes), dtype=mask.dtype)
    for slices in mask.reshape(time_points, frames // time_points, -1):
        _link(slices, partners)
    across_time = np.arange(len(sizes), dtype=mask.dtype)
    _link(mask.reshape(time_points, -1), across_time)

    kept = np.unique(across_time[partners][sizes > 0])
    numbers = np.searchsorted(np.union1d(kept, [0]), np.arange(len(sizes))).astype(id_type(len(kept)))
    for plane in mask[0]:
        plane[...] = numbers[plane]
    votes: list[dict[int, Counter[str]]] = [defaultdict(Counter) for _ in range(time_points)]
    for old, name in classes.items():
        votes[np.searchsorted(last_ids, old)][int(numbers[across_time[partners[old]]])][name] += int(sizes[old])
    by_time = [{number: tally.most_common(1)[0][0] for number, tally in each.items()} for each in votes]
    return mask.astype(numbers.dtype, copy=False), by_time


def _link(frames: Array, partners: Array) -> None:
    """Give each object the id of its best match in the frame before, in place. `partners` records the new ids."""
    for before, frame in pairwise(frames):
        table = Contingency(before, frame)
        taken = set()
        for row in np.argsort(-table.iou)[: np.count_nonzero(table.iou >= _MIN_LINK_IOU)]:
            earlier = table.true_ids[table.true[row]]
            later = table.predicted_ids[table.predicted[row]]
            if earlier not in taken and later not in taken:
                partners[later] = earlier
                taken |= {earlier, later}
        frame[...] = partners[frame]
