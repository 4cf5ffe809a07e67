"""Pad labels that were cropped to their annotation back to the image's grid, with background."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from segwright.data.images import grids
from segwright.logs import log
from segwright.volumes.box import Box, bounding_box
from segwright.volumes.orientation import corner_offsets, matching_orientation
from segwright.volumes.volume import Volume

_TOLERANCE_VOXELS = 0.1


def may_be_cropped(label: Volume, image: Volume) -> bool:
    """Return whether the label may be a crop of the image's grid. It is decoded only if headers do not suffice."""
    if max(label.shape) == 1:
        return _is_placeholder(label)
    return _cropped_box(label, image) is not None and not _may_have_lost_its_origin(label, image)


def uncrop_label(label: Volume, image: Volume, names: grids.Names) -> Volume:
    """Return a cropped label or an empty placeholder on the image's grid. Any other label is unchanged."""
    if _is_placeholder(label):
        return paste_on_grid(label, image)
    label = _adopt_affine(label, image)
    box = _cropped_box(label, image)
    if box is None or _may_have_lost_its_origin(label, image):
        return label
    result = paste_on_grid(label, image)
    if box.clipped(image.shape) != box:
        foreground = np.count_nonzero(label.array)
        grids.check_fraction_outside(1 - np.count_nonzero(result.array) / foreground if foreground else 0, names)
    log.info("%s has another extent than %s, on the same voxels. What it leaves out is background.", *names)
    return result


def uncrop_pair(predicted: Volume, ground_truth: Volume, names: grids.Names) -> tuple[Volume, Volume]:
    """Return a prediction and its ground truth on a grid enclosing both, if either is cropped. No voxel is lost."""
    if _is_placeholder(ground_truth) or _is_placeholder(predicted):
        grid = predicted if _is_placeholder(ground_truth) else ground_truth
        return paste_on_grid(predicted, grid), paste_on_grid(ground_truth, grid)
    ground_truth = _adopt_affine(ground_truth, predicted)
    small, large = sorted((ground_truth, predicted), key=lambda mask: np.prod(mask.shape))
    if _cropped_box(small, large) is not None and not _may_have_lost_its_origin(small, large):
        grid = enclosing_grid([large, small])
        if predicted is small and not grids.is_slicer_segmentation(predicted):
            log.warning("%s covers only a part of %s. The rest is scored as predicted background.", *names)
        return paste_on_grid(predicted, grid), paste_on_grid(ground_truth, grid)
    is_elsewhere = grids.can_resample(ground_truth, predicted) and not grids.same_grid(ground_truth, predicted)
    if is_elsewhere and grids.is_slicer_segmentation(ground_truth):
        return predicted, grids.resample_to_grid(ground_truth, predicted, (names[1], names[0]), labels=True)
    return predicted, ground_truth


def enclosing_grid(masks: Sequence[Volume]) -> Volume:
    """Return the first mask's grid, enlarged to enclose the other crops of that grid. Use only its geometry."""
    first, *others = [mask for mask in masks if max(mask.shape) > 1] or masks
    boxes = [Box.of(first.shape), *filter(None, (_cropped_box(mask, first) for mask in others))]
    if len(boxes) > 1:  # then a mask with the first mask's shape may be a crop too
        boxes += filter(None, (_lattice_box(mask, first) for mask in others))
    start = np.min([box.start for box in boxes], axis=0)
    shape = tuple((np.max([box.stop for box in boxes], axis=0) - start).tolist())
    if shape == first.shape:
        return first
    shift = np.eye(4)
    shift[: len(start), 3] = start
    return replace(first, voxels=np.broadcast_to(np.uint8(0), (1, *shape)), affine=first.affine @ shift)


def paste_on_grid(mask: Volume, grid: Volume) -> Volume:
    """Return a cropped mask or a placeholder on the grid, padded with 0. Any other mask is unchanged."""
    box = _cropped_box(mask, grid)
    if box is None and not _is_placeholder(mask):
        return mask
    result = replace(grid, voxels=np.zeros((mask.channels, *grid.shape), mask.array.dtype))
    if box is None:
        return result
    inside = box & Box.of(grid.shape)
    result.array[:, *inside.slices] = matching_orientation(mask, grid).apply(mask).array[:, *inside.within(box).slices]
    return result


def _cropped_box(label: Volume, image: Volume) -> Box | None:
    """Return the label's box in the image, or None. A label with the image's shape is misplaced, not cropped."""
    box = _lattice_box(label, image)
    return None if box is None or box.shape == image.shape else box


def _lattice_box(label: Volume, image: Volume) -> Box | None:
    """Return the label's box in the image's indices, or None unless their voxels are aligned."""
    if not grids.can_resample(label, image):
        return None
    orientation = matching_orientation(label, image)
    in_indices = np.linalg.solve(image.affine, orientation.affine(label))
    start = np.rint(in_indices[: len(image.shape), 3]).astype(int)
    shift = np.eye(4)
    shift[: len(start), 3] = start
    exact = Volume(np.broadcast_to(0, (1, *orientation.shape)), shift)
    if np.abs(corner_offsets(in_indices, exact)).max() > _TOLERANCE_VOXELS:
        return None
    return Box.of(orientation.shape, tuple(start.tolist()))


def _may_have_lost_its_origin(label: Volume, image: Volume) -> bool:
    """Return whether the label has the same affine as the image, but does not end where its foreground ends."""
    # Such a header may be a default, or a copy of the image's, on the label of another case or of another crop.
    if grids.is_slicer_segmentation(label) or not np.allclose(label.affine, image.affine, rtol=1e-4, atol=1e-4):
        return False
    foreground_box = bounding_box(np.asarray(label.array.any(0)))
    if foreground_box is None:
        return True
    ends = zip(foreground_box.stop, label.shape, image.shape, strict=True)
    return not all(length == whole or end == length < whole for end, length, whole in ends)


def _adopt_affine(label: Volume, image: Volume) -> Volume:
    """Return the label with the image's affine, if its affine is another reading of the image's header."""
    readings = getattr(image.header, "affines", ())
    if label.shape == image.shape and any(np.allclose(label.affine, affine, atol=1e-3) for affine in readings):
        return label if grids.same_grid(label, image) else replace(label, affine=image.affine, unit=image.unit)
    return label


def _is_placeholder(label: Volume) -> bool:
    """Return whether the label is an empty segmentation, which 3D Slicer saves as one voxel at any position."""
    return max(label.shape) == 1 and not label.array.any()
