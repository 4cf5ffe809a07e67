"""The planner's rules for how a case is looked at: slice by slice, or scaled to one size."""

import numpy as np

from segwright.choices import Choices
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import SIZES, THICK_SLICE_RATIO
from segwright.planning.pretrained_rules import asks_for_another_network
from segwright.planning.settings import Settings
from segwright.planning.task import TaskPlanning

_VOLUME_SETTINGS = {"patch", "target_spacing", "input_scale", "sections.enabled"}  # they ask for 3D patches
_MIN_SLICED_FRACTION = 0.9  # of the cases, whose slices must lie across the same axis
_MAX_FEW_SLICES = 32
_MIN_CASES_TO_SCALE = 10
_MIN_SIDE_SPREAD = 0.1  # the standard deviation of the logarithm
_MIN_TARGET_FRACTION = 0.05  # of an image's side


def find_slice_axis(fingerprint: Fingerprint, task: TaskPlanning, settings: Settings) -> int | None:
    """Return the axis across the slices, if the volumes are to be learnt slice by slice.

    That needs thick slices, and either few of them or a class too thin for a coarser grid. Any other volume has about
    cubic voxels once it is coarsened, and gains from 3D patches.
    """
    if fingerprint.data.dims != 3 or not task.allows_slices:
        return None
    if "slice_axis" in settings or "encoder.slice_axis" in settings:
        return settings.get("slice_axis", settings.get("encoder.slice_axis"))
    if asks_for_another_network(settings) or not settings.keys().isdisjoint(_VOLUME_SETTINGS):
        return None
    spacings = fingerprint.spacings
    axis = int(np.median(spacings, axis=0).argmax())
    is_thick = spacings[:, axis] > THICK_SLICE_RATIO * np.delete(spacings, axis, 1).max(1)
    if is_thick.mean() < _MIN_SLICED_FRACTION:
        return None
    coarsest = np.delete(task.thickness(fingerprint), axis).min() / SIZES[0].least_across
    stays_thick = np.median(spacings[:, axis]) > THICK_SLICE_RATIO * coarsest
    has_few = np.median([case.shape[axis] for case in fingerprint.cases]) <= _MAX_FEW_SLICES
    return axis if stays_thick or has_few else None


def choose_view(choices: Choices, fingerprint: Fingerprint, task: TaskPlanning, settings: Settings) -> None:
    """Choose `slice_axis` and `image_side`, where they apply."""
    slice_axis = find_slice_axis(fingerprint, task, settings)
    if slice_axis is not None:
        choices.choose("slice_axis", slice_axis, "The slices are thick, so each is seen as it was acquired.")
    is_scale_free = settings.keys().isdisjoint({"target_spacing", "input_scale"})
    if task.allows_image_side and is_scale_free and _scales_with_image(fingerprint):
        side = np.median([np.sqrt(np.prod(case.shape)) for case in fingerprint.cases])
        reason = "A larger image shows its classes larger, so each image is first scaled to the median area."
        choices.choose("image_side", round(side), reason)


def _scales_with_image(fingerprint: Fingerprint) -> bool:
    """Return whether the pictures differ in size, and their large classes grow with them, as in photographs."""
    data = fingerprint.data
    background = data.labels.values[0]
    cases = [case for case in fingerprint.cases if case.values.keys() - {background}]
    if data.dims != 2 or data.unit == "mm" or len(cases) < _MIN_CASES_TO_SCALE or any(c.case.box for c in cases):
        return False
    sides = np.log([case.shape for case in cases]).mean(1)
    chords = [[facts.chords for value, facts in case.values.items() if value != background] for case in cases]
    widths = np.array([np.log(each).mean() for each in chords])
    if sides.std() < _MIN_SIDE_SPREAD or np.median(widths - sides) < np.log(_MIN_TARGET_FRACTION):
        return False
    (slope, _), covariance = np.polyfit(sides, widths, 1, cov=True)
    return bool(slope > max(0.5, 3 * np.sqrt(covariance[0, 0])))
