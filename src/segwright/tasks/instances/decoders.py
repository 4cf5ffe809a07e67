"""Decode predicted maps into objects, and tabulate the objects. The inner loops are bioimage-cpp's and SciPy's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from segwright.predictions.object_measurements import MIN_SPACING_IN_MM
from segwright.tasks.instances.agglomeration import agglomerate, find_edges, pool_edges
from segwright.tasks.instances.flows import follow_flows
from segwright.tasks.instances.settings import Decoder, Maps
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.ids import count_voxels, label_components
from segwright.volumes.volume import Volume

DEFAULT_THRESHOLDS = {
    "foreground": 0.5,
    "marker": 0.5,
    "contour": 0.5,
    "distance": 0.2,
    "affinity": 0.5,
    "certainty": 0.6,
    "least_marker": 2,
    "least_size": 8,
}
_DILATION_VOXELS = 2  # in-plane radius that regrows markers, and connects the two sides of a synapse
_MUTEX_STRIDE = 2
_MAX_DEPTH_VOXELS = 8  # depths are clipped, so that a fragment does not depend on distant voxels

_Thresholds = dict[str, Any]


@dataclass(frozen=True)
class PredictedMaps:
    """One image's maps. Decoding them again with other thresholds repeats only the work that the thresholds affect."""

    values: Array
    """The maps as uint8, channels first."""
    maps: Maps
    scale: tuple[float, ...]
    """The number of these voxels in one network voxel, on each axis."""
    spacing: tuple[float, ...]
    content: Box | None = None
    """If set, objects are limited to this box."""
    _graphs: dict[object, tuple[Array, Array]] = field(default_factory=dict, init=False)

    def decode(self, decoder: Decoder) -> Array:
        """Return the objects' ids, from 1. The sides of synapse k are 2k - 1 and 2k."""
        thresholds = self._fill_thresholds(decoder)
        ids = getattr(self, f"_decode_{decoder.name}".replace("-", "_"))(thresholds)
        if decoder.name == "polarity":
            return ids
        large = _remove_small(ids, thresholds["least_size"])
        return large if decoder.small == "remove" else self._fill_mask(large, ids > 0)

    def decode_fragments(self, decoder: Decoder, core: Box) -> tuple[Array, Array]:
        """Return the fragments without small objects, and their edges in the core, for agglomeration in blocks."""
        thresholds = self._fill_thresholds(decoder)
        is_large = _remove_small(self._decode_agglomeration(thresholds), thresholds["least_size"]) > 0
        fragments, _ = self._fragment_graph(thresholds)
        kept = fragments * is_large
        edges = self._find_edges(kept, core)
        return (kept if decoder.small == "remove" else self._fill_mask(kept, fragments > 0)), edges

    def nearest_affinity(self, axis: int) -> Array:
        """Return each voxel's affinity to the previous voxel along that axis."""
        return self.values[next(channel for channel, step in self._affinity_steps if step[axis] == -1)]

    def _decode_components(self, thresholds: _Thresholds) -> Array:
        mask = self._foreground(thresholds)
        if not {"contour", "distance"} & self.maps.spans.keys():
            return label_components(mask)
        markers = self._find_markers(thresholds, mask)
        return self._flood(markers, mask & _dilate(markers > 0))

    def _decode_watershed(self, thresholds: _Thresholds) -> Array:
        mask = self._foreground(thresholds)
        return self._flood_all(self._find_markers(thresholds, mask), mask)

    def _decode_flow(self, thresholds: _Thresholds) -> Array:
        mask = self._foreground(thresholds)
        basins = _remove_small(follow_flows(self._channels("flow"), mask, self.scale), thresholds["least_size"])
        ids = self._flood_all(basins, mask)
        sums = np.bincount(ids[mask], self._channels("binary")[0][mask], minlength=1)
        return ids * (sums > 255 * thresholds["certainty"] * count_voxels(ids))[ids]

    def _decode_polarity(self, thresholds: _Thresholds) -> Array:
        pre, post, either = self._channels("polarity")
        threshold = 255 * thresholds["foreground"]
        is_synapse = either > threshold
        least_size = thresholds["least_size"]
        is_pre = _remove_small(label_components(is_synapse & (pre > threshold) & (pre >= post)), least_size) > 0
        is_post = _remove_small(label_components(is_synapse & (post > threshold) & (post > pre)), least_size) > 0
        synapses = _remove_small(label_components(_dilate(is_synapse), corners=False) * (is_pre | is_post), 1)
        return 2 * synapses - is_pre

    def _decode_affinity_components(self, thresholds: _Thresholds) -> Array:
        mask = self._foreground(thresholds)
        voxels = np.arange(mask.size, dtype=np.int32).reshape(mask.shape)
        pairs = []
        for axis in range(mask.ndim):
            inside = np.moveaxis(mask, axis, 0)
            nodes = np.moveaxis(voxels, axis, 0)
            joined = np.moveaxis(self.nearest_affinity(axis), axis, 0)[1:] > 255 * thresholds["affinity"]
            joined &= inside[1:] & inside[:-1]
            pairs.append(np.stack([nodes[1:][joined], nodes[:-1][joined]]))
        edges = np.concatenate(pairs, 1)
        graph = scipy.sparse.coo_array((np.ones(edges.shape[1], bool), edges), (mask.size, mask.size))
        _, groups = scipy.sparse.csgraph.connected_components(graph, directed=False)
        return _remove_small((groups.reshape(mask.shape) + 1) * mask, 2)

    def _decode_mutex(self, thresholds: _Thresholds) -> Array:
        """Nearest neighbours attract, and every edge repels by 1 - affinity. Long-range edges are subsampled."""
        from bioimage_cpp.segmentation import mutex_watershed

        dims = len(self.scale)
        channels, steps = map(list, zip(*self._affinity_steps[:dims], *self._affinity_steps, strict=True))
        weights = self.values[channels] / np.float32(255) - np.float32(thresholds["affinity"] - 0.5)
        weights[dims:] = 1 - weights[dims:]
        has_far = len(self._affinity_steps) > dims
        strides = [_MUTEX_STRIDE if has_far and is_fine else 1 for is_fine in self._fine_axes]
        mask = self._foreground(thresholds)
        return mutex_watershed(weights, steps, dims, strides=strides, mask=mask).astype(np.int32)

    def _decode_agglomeration(self, thresholds: _Thresholds) -> Array:
        fragments, edges = self._fragment_graph(thresholds)
        groups = agglomerate(int(fragments.max()) + 1, edges, 255 * thresholds["affinity"]).astype(np.int32) + 1
        groups[0] = 0
        return groups[fragments]

    def _fill_thresholds(self, decoder: Decoder) -> _Thresholds:
        thresholds = DEFAULT_THRESHOLDS | decoder.model_dump(exclude_none=True)
        return thresholds | {name: thresholds[name] * math.prod(self.scale) for name in ("least_marker", "least_size")}

    def _channels(self, kind: str) -> Array:
        return self.values[self.maps.spans[kind]]

    def _foreground(self, thresholds: _Thresholds) -> Array:
        mask = np.zeros(self.values.shape[1:], bool)
        mask[(self.content or Box.of(mask.shape)).slices] = True
        if thresholds["foreground"] == 0:
            return mask
        evidence = self._channels("binary")[0] if "binary" in self.maps.spans else self._reduce_affinities(np.maximum)
        return mask & (evidence > 255 * thresholds["foreground"])

    def _find_markers(self, thresholds: _Thresholds, mask: Array) -> Array:
        cores = mask & (self._channels("binary")[0] > 255 * thresholds["marker"])
        if "contour" in self.maps.spans:
            cores &= self._channels("contour")[0] <= 255 * thresholds["contour"]
        if "distance" in self.maps.spans:
            cores &= self._channels("distance")[0] >= 127.5 * (thresholds["distance"] + 1)
        return _remove_small(label_components(cores), thresholds["least_marker"])

    @cached_property
    def _height(self) -> Array:
        """The landscape that a watershed floods, which is low within objects."""
        spans = self.maps.spans
        if "affinity" in spans:
            return -self._reduce_affinities(np.add) / np.float32(2 * len(self.scale))
        height = -self._channels("distance" if "distance" in spans else "binary")[0].astype(np.float32)
        return height + self._channels("contour")[0] if "contour" in spans else height

    def _flood(self, markers: Array, mask: Array) -> Array:
        from bioimage_cpp.segmentation import watershed

        return watershed(self._height, markers, mask=mask)

    def _flood_all(self, markers: Array, mask: Array) -> Array:
        """Return the watershed, in which a component of the mask that has no marker is an object too."""
        ids = self._flood(markers, mask)
        unreached = mask & (ids == 0)
        if unreached.any():
            ids[unreached] = label_components(unreached)[unreached] + ids.max()
        return ids

    def _fill_mask(self, ids: Array, mask: Array) -> Array:
        """Return the objects, grown into the parts of the mask that they do not cover."""
        return ids if np.count_nonzero(ids) == np.count_nonzero(mask) else self._flood(ids, mask)

    @property
    def _fine_axes(self) -> list[bool]:
        return [size <= 2 * min(self.spacing) for size in self.spacing]

    @cached_property
    def _affinity_steps(self) -> list[tuple[int, Shape]]:
        """Each affinity's channel, and the step to its other voxel on this grid. The nearest neighbours come first."""
        steps = []
        for channel, offset in self.maps.offsets.items():
            scaled = [max(round(n * scale), 2) if n else 0 for n, scale in zip(offset, self.scale, strict=True)]
            steps.append((channel, tuple(-n for n in (scaled if max(offset) > 1 else offset))))
        return sorted(steps, key=lambda pair: -min(pair[1]))

    def _reduce_affinities(self, reduce: np.ufunc) -> Array:
        """Return the sum or the maximum of each voxel's affinities to its nearest neighbours on both sides."""
        result = np.zeros(self.values.shape[1:], np.int16)
        for axis in range(result.ndim):
            lines = np.moveaxis(result, axis, 0)
            affinity = np.moveaxis(self.nearest_affinity(axis), axis, 0)
            if len(affinity) > 1:
                reduce(lines[1:], affinity[1:], out=lines[1:])
                reduce(lines[:-1], affinity[1:], out=lines[:-1])
                reduce(lines[:1], affinity[1], out=lines[:1])  # at either end, the one neighbour counts twice
                reduce(lines[-1:], affinity[-1], out=lines[-1:])
        return result

    def _fragment_graph(self, thresholds: _Thresholds) -> tuple[Array, Array]:
        key = (thresholds["marker"], thresholds["foreground"])
        if key not in self._graphs:
            self._graphs.clear()
            fragments = self._find_fragments(thresholds)
            self._graphs[key] = fragments, self._find_edges(fragments, Box.of(fragments.shape))
        return self._graphs[key]

    def _find_edges(self, fragments: Array, box: Box) -> Array:
        edges = []
        for axis in range(fragments.ndim):
            ids = np.moveaxis(fragments[box.slices], axis, 0)
            affinity = np.moveaxis(self.nearest_affinity(axis)[box.slices], axis, 0)
            differ = ids[1:] != ids[:-1]
            edges.append(find_edges(ids[1:][differ], ids[:-1][differ], affinity[1:][differ]))
        return pool_edges(np.concatenate(edges), np.arange(int(fragments.max()) + 1))

    def _find_fragments(self, thresholds: _Thresholds) -> Array:
        """Return a watershed seeded at distance transform peaks, so that a gap in a boundary merges no objects."""
        from bioimage_cpp.distance import distance_transform

        mask = self._foreground(thresholds)
        inside = mask & (self._height < -255 * thresholds["marker"])
        depth = distance_transform(inside, np.divide(self.spacing, min(self.spacing)).tolist())
        np.minimum(depth, _MAX_DEPTH_VOXELS * min(self.scale), out=depth)
        peaks = inside & (depth == scipy.ndimage.maximum_filter(depth, np.where(self._fine_axes, 3, 1)))
        del inside, depth
        return self._flood_all(label_components(peaks), mask)


def _dilate(mask: Array) -> Array:
    return scipy.ndimage.maximum_filter(mask, 2 * _DILATION_VOXELS + 1, axes=(-2, -1))


def _remove_small(ids: Array, min_size: float) -> Array:
    """Return the objects of at least `min_size` voxels, relabelled consecutively."""
    kept = count_voxels(ids) >= max(min_size, 1)
    kept[0] = False
    return (np.cumsum(kept, dtype=np.int32) * kept)[ids]


def join_sides(ids: Array, decoder: Decoder) -> Array:
    """Return the ids with the two sides of each synapse as one object, if the decoder separates the sides."""
    return ids - ids // 2 if decoder.name == "polarity" else ids


def object_table(moments: Iterable[Array], grid: Volume) -> Iterator[list[Any]]:
    """Yield a header, then each object's id, size and centre.

    `moments` has a row for object 1, 2 and so on, split into any number of arrays. The grid's axes run (z, y, x).
    """
    dims = len(grid.shape)
    unit, scale = ("mm", 1) if min(grid.spacing) > MIN_SPACING_IN_MM else ("um", 1000)
    voxel_sizes = {f"size_{unit}{dims}": math.prod(grid.spacing) * scale**dims} if grid.unit == "mm" else {}
    yield ["id", "voxels", *voxel_sizes, *"zyx"[-dims:]]
    for number, (voxels, *totals) in enumerate((row for part in moments for row in part.tolist()), 1):
        sizes = (f"{voxels * size:.6g}" for size in voxel_sizes.values())
        yield [number, int(voxels), *sizes, *(f"{total / voxels:.2f}" for total in totals)]
