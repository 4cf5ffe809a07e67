"""Flows in 2D: each pixel of an object points to the object's centroid, so pixels that meet there belong together."""

import numpy as np
import torch
from torch import Tensor

from segwright.inference.prediction import Transform
from segwright.volumes.box import Array
from segwright.volumes.ids import compute_moments, label_components

_SOFTENING = 2.0  # within about this many pixels of the centroid a flow shrinks, so that no step overshoots
_STEP = 2.5  # in the network's pixels
_DOUBLINGS = 7  # a path has 128 steps


def number_objects(ids: Tensor) -> Tensor:
    """Return for each voxel a number, below the count of voxels, that its object has in no other sample."""
    samples = torch.arange(len(ids), device=ids.device).view(-1, *[1] * (ids.ndim - 1))
    numbers = ids.clamp_min(0).long() * len(ids) + samples
    if ids.is_cpu and numbers.max() < numbers.numel():
        return numbers
    return torch.searchsorted(numbers.flatten().sort().values, numbers)  # asking a GPU for the maximum would wait


def sum_by_object(numbers: Tensor, values: Tensor) -> Tensor:
    """Return at each voxel the sum of the values over its object, as `number_objects` numbers them."""
    return values.new_zeros(numbers.numel()).index_add_(0, numbers.flatten(), values.flatten())[numbers]


def point_to_centroids(numbers: Tensor) -> Tensor:
    """Return the flows (samples, 2, y, x) of objects (samples, 1, y, x), as `number_objects` numbers them."""
    sizes = sum_by_object(numbers, torch.ones_like(numbers, dtype=torch.float32))
    ranges = [torch.arange(length, device=numbers.device).float() for length in numbers.shape[2:]]
    offsets = []
    for position in torch.meshgrid(ranges, indexing="ij"):
        offsets.append(sum_by_object(numbers, position.expand_as(numbers)) / sizes - position)
    vectors = torch.cat(offsets, 1)
    return vectors * (vectors.square().sum(1, keepdim=True) + _SOFTENING**2).rsqrt()


def follow_flows(flows: Array, mask: Array, scale: tuple[float, ...]) -> Array:
    """Return for each pixel of the mask the id of the sink that it flows to, or 0 if it leaves the mask.

    `flows` are bytes, from -1 to 1. `scale` is the number of these pixels in one of the network's.
    """
    pixels = np.flatnonzero(mask)
    positions = np.unravel_index(pixels, mask.shape)
    steps = np.rint((flows[:, mask] / 127.5 - 1) * _STEP * np.maximum(scale, 1)[:, None]).astype(np.int32)
    following = np.arange(mask.size, dtype=np.int32)
    following[pixels] = np.ravel_multi_index(tuple(positions + steps), mask.shape, mode="clip")
    for _ in range(_DOUBLINGS):
        following[pixels] = following[following[pixels]]
    is_sink = np.zeros(mask.shape, bool)
    is_sink.flat[following[pixels]] = True
    return label_components(is_sink & mask).ravel()[following].reshape(mask.shape)


def reorient_flows(batch: Tensor, transform: Transform, span: slice) -> Tensor:
    """Swap the flows of swapped axes, and reverse those of flipped ones. They are scaled from 0 to 1."""
    flows = batch[:, span].flip(1) if transform.swaps else batch[:, span].clone()
    for axis in transform.flips:
        flows[:, axis] = 1 - flows[:, axis]
    return torch.cat([batch[:, : span.start], flows, batch[:, span.stop :]], 1)


def measure_reach(ids: Array) -> tuple[float, float]:
    """Return how far the objects' pixels lie from their centroids, and the fraction of the objects that flows lose.

    The distance is the 99th percentile. An object is lost if a tenth of its pixels cannot go straight to its centroid.
    """
    moments = compute_moments(ids)
    pixels = np.argwhere(ids > 0)[:: max(np.count_nonzero(ids) // 20_000, 1)]
    if not len(pixels):
        return 0.0, 0.0
    owners = ids[*pixels.T]
    offsets = moments[owners, 1:] / moments[owners, :1] - pixels
    is_blocked = np.zeros(len(pixels), bool)
    for fraction in (0.5, 1):
        is_blocked |= ids[*np.rint(pixels + fraction * offsets).astype(int).T] != owners
    counts = np.bincount(owners)
    lost = np.count_nonzero(np.bincount(owners, is_blocked) > 0.1 * counts) / np.count_nonzero(counts)
    return float(np.percentile(np.linalg.norm(offsets, axis=1), 99)), lost
