"""The planner's rules for how a case is looked at: slice by slice, or scaled to one size."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from segwright.choices import Choices
from segwright.planning.facts import CaseFacts
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import SIZES, THICK_SLICE_RATIO
from segwright.planning.pretrained_rules import asks_for_another_network
from segwright.planning.settings import Settings
from segwright.planning.task import TaskPlanning
from segwright.volumes.box import Array, Box
from segwright.volumes.orientation import order_for_slices

_MIN_SLICED_FRACTION = 0.9  # of the cases
_MAX_FEW_SLICES = 32
_MIN_CASES_TO_SCALE = 10
_MIN_SIDE_SPREAD = 0.1  # the standard deviation of the logarithm
_MIN_TARGET_FRACTION = 0.05  # of an image's side


def find_slice_axis(fingerprint: Fingerprint, task: TaskPlanning, settings: Settings) -> int | None:
    """Return the axis across most cases' slices, if the volumes are to be learnt slice by slice.

    That needs thick slices, and either few of them or a class too thin for a coarser grid. Any other volume has about
    cubic voxels once it is coarsened, and gains from 3D patches.
    """
    if fingerprint.data.dims != 3 or not task.allows_slices:
        return None
    if "slice_axis" in settings or "encoder.slice_axis" in settings:
        return settings.get("slice_axis", settings.get("encoder.slice_axis"))
    _, in_plane, across = np.sort(fingerprint.spacings).T
    if np.mean(across > THICK_SLICE_RATIO * in_plane) < _MIN_SLICED_FRACTION or asks_for_another_network(settings):
        return None
    axis = int(np.bincount(fingerprint.spacings.argmax(1)).argmax())
    thickness = float(np.median(across))
    if _asks_for_3d_patches(settings, axis, thickness):
        return None
    fingerprint = align_slices(fingerprint, axis)
    coarsest = np.delete(task.thickness(fingerprint), axis).min() / SIZES[0].least_across
    has_few = np.median([case.shape[axis] for case in fingerprint.cases]) <= _MAX_FEW_SLICES
    return axis if thickness > THICK_SLICE_RATIO * coarsest or has_few else None


def _asks_for_3d_patches(settings: Settings, axis: int, thickness: float) -> bool:
    def along_axis(key: str, default: float) -> float:
        return (settings.get(key) or [default] * 3)[axis]

    spacing = along_axis("target_spacing", thickness) / along_axis("input_scale", 1)
    is_resampled = not np.isclose(spacing, thickness, rtol=0.1)
    return along_axis("patch", 1) > 1 or is_resampled or bool(settings.get("sections.enabled"))


def align_slices(fingerprint: Fingerprint, slice_axis: int | None) -> Fingerprint:
    """Return the fingerprint as the network will see the cases: each with its own thick axis as `slice_axis`."""
    orders = [order_for_slices(spacing, slice_axis) for spacing in fingerprint.spacings]
    return replace(fingerprint, cases=list(map(_reorder, fingerprint.cases, orders)))


def _reorder(case: CaseFacts, order: list[int]) -> CaseFacts:
    pick = itemgetter(*order)
    box = case.content.box
    values = {
        value: replace(facts, chords=facts.chords[order], centre=facts.centre[order])
        for value, facts in case.values.items()
    }
    content = replace(case.content, box=Box(pick(box.start), pick(box.stop)))
    thumbnail = case.thumbnail.transpose(order)
    return replace(
        case, shape=pick(case.shape), spacing=pick(case.spacing), values=values, content=content, thumbnail=thumbnail
    )


def choose_view(choices: Choices, fingerprint: Fingerprint, task: TaskPlanning, slice_axis: int | None) -> None:
    """Choose `slice_axis` and `image_side`, where they apply."""
    if slice_axis is not None:
        choices.choose("slice_axis", slice_axis, "The slices are thick, so each is seen as it was acquired.")
    is_scale_free = choices.given.keys().isdisjoint({"target_spacing", "input_scale"})
    side = find_image_side(fingerprint) if task.allows_image_side and is_scale_free else None
    if side and _scales_with_image(fingerprint):
        reason = "A larger image shows its classes larger, so each image is first scaled to the median area."
        choices.choose("image_side", side, reason)


def find_image_side(fingerprint: Fingerprint) -> int | None:
    """Return the median side of the pictures' content, if they have no pixel size and their classes are large."""
    if fingerprint.data.dims != 2 or fingerprint.data.unit == "mm" or any(case.case.box for case in fingerprint.cases):
        return None
    sides, widths = _measure_sides_and_widths(fingerprint)
    if np.median(widths - sides) < np.log(_MIN_TARGET_FRACTION):
        return None
    return round(np.median([np.sqrt(np.prod(case.content.box.shape)) for case in fingerprint.cases]))


def _scales_with_image(fingerprint: Fingerprint) -> bool:
    """Return whether the pictures differ in size, and their classes grow with them, as in photographs."""
    sides, widths = _measure_sides_and_widths(fingerprint)
    if len(sides) < _MIN_CASES_TO_SCALE or sides.std() < _MIN_SIDE_SPREAD:
        return False
    (slope, _), covariance = np.polyfit(sides, widths, 1, cov=True)
    return bool(slope > max(0.5, 3 * np.sqrt(covariance[0, 0])))


def _measure_sides_and_widths(fingerprint: Fingerprint) -> tuple[Array, Array]:
    """Return the logarithms of each labelled picture's side, and of its classes' thickness."""
    background = fingerprint.data.labels.values[0]
    cases = [case for case in fingerprint.cases if case.values.keys() - {background}]
    chords = [[facts.chords for value, facts in case.values.items() if value != background] for case in cases]
    return np.log([case.shape for case in cases]).mean(1), np.array([np.log(each).mean() for each in chords])
