"""From maps to objects. The inner loops are bioimage-cpp's and SciPy's."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from segwright.inference.contacts import agglomerated, contacts, pooled
from segwright.planning.decoder import Decoder
from segwright.sampling.maps import Maps
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.ids import components, sizes

UNTUNED = {
    "foreground": 0.5,
    "marker": 0.5,
    "contour": 0.5,
    "distance": 0.2,
    "affinity": 0.5,
    "least_marker": 2,
    "least_size": 8,
}
_GROWTH = 2  # in the plane, by which markers grow back and a synapse's sides reach each other
_MUTEX_STRIDE = 2
_DEEPEST = 8  # voxels. Past it all are alike, so that a fragment does not depend on what lies far away


def bytes_a_voxel(decoder: Decoder, maps: Maps) -> int:
    """The most that decoding holds, with the maps."""
    edges = {"mutex": 200 + 30 * maps.channels, "affinity-components": 130, "agglomeration": 36 + 4 * maps.channels}
    return maps.channels + edges.get(decoder.name, 44)


@dataclass(frozen=True)
class Decoding:
    """One image's maps. Decoding them again with other thresholds repeats only what those change."""

    values: Array
    """Channels first, as bytes."""
    maps: Maps
    scale: tuple[float, ...]
    """How many of these voxels make one of the network's, on each axis."""
    spacing: tuple[float, ...]
    content: Box | None = None
    """If set, no object reaches past it."""
    _graphs: dict[object, Any] = field(default_factory=dict)

    def objects(self, decoder: Decoder) -> Array:
        """Numbered from 1. The sides of synapse k are 2k - 1 and 2k."""
        config = self._config(decoder)
        ids = getattr(self, f"_{decoder.name}".replace("-", "_"))(config)
        if decoder.name == "polarity":
            return ids
        large = _without_small(ids, config["least_size"])
        return large if decoder.small == "remove" else self._joined(large, ids > 0)

    def _config(self, decoder: Decoder) -> dict[str, Any]:
        config = UNTUNED | decoder.model_dump(exclude_none=True)
        return config | {name: config[name] * math.prod(self.scale) for name in ("least_marker", "least_size")}

    def _joined(self, ids: Array, mask: Array) -> Array:
        """With what they lack of the mask given to their neighbours."""
        return ids if np.count_nonzero(ids) == np.count_nonzero(mask) else _flooded(self._height, ids, mask)

    def _map(self, kind: str) -> Array:
        return self.values[self.maps.spans[kind]]

    def _mask(self, config: dict[str, Any]) -> Array:
        mask = np.zeros(self.values.shape[1:], bool)
        mask[(self.content or Box.of(mask.shape)).slices] = True
        if config["foreground"] == 0:
            return mask
        evidence = self._map("binary")[0] if "binary" in self.maps.spans else self._closeness(np.maximum)
        return mask & (evidence > 255 * config["foreground"])

    def _markers(self, config: dict[str, Any], mask: Array) -> Array:
        cores = mask & (self._map("binary")[0] > 255 * config["marker"])
        if "contour" in self.maps.spans:
            cores &= self._map("contour")[0] <= 255 * config["contour"]
        if "distance" in self.maps.spans:
            cores &= self._map("distance")[0] >= 127.5 * (config["distance"] + 1)
        return _without_small(components(cores), config["least_marker"])

    @cached_property
    def _height(self) -> Array:
        """What a watershed floods: low within objects."""
        spans = self.maps.spans
        if "affinity" in spans:
            return -self._closeness(np.add) / np.float32(2 * len(self.scale))
        height = -self._map("distance" if "distance" in spans else "binary")[0].astype(np.float32)
        return height + self._map("contour")[0] if "contour" in spans else height

    def _components(self, config: dict[str, Any]) -> Array:
        if not {"contour", "distance"} & self.maps.spans.keys():
            return components(self._mask(config))
        markers = self._markers(config, mask := self._mask(config))
        return _flooded(self._height, markers, mask & _widened(markers > 0))

    def _watershed(self, config: dict[str, Any]) -> Array:
        """A piece of foreground with no marker is an object too."""
        ids = _flooded(self._height, self._markers(config, mask := self._mask(config)), mask)
        if (left := mask & (ids == 0)).any():
            ids[left] = components(left)[left] + ids.max()
        return ids

    def _polarity(self, config: dict[str, Any]) -> Array:
        pre, post, either = self._map("polarity")
        is_synapse, threshold = either > 255 * config["foreground"], 255 * config["foreground"]
        sides = [(pre > threshold) & (pre >= post), (post > threshold) & (post > pre)]
        sides = [_without_small(components(side & is_synapse), config["least_size"]) > 0 for side in sides]
        synapses = _without_small(components(_widened(is_synapse), corners=False) * (sides[0] | sides[1]), 1)
        return 2 * synapses - sides[0]

    @cached_property
    def _edges(self) -> list[tuple[int, Shape]]:
        """Each affinity's channel, and the step to its other voxel. The nearest neighbours come first."""

        def step(offset: Shape) -> Shape:
            stretched = (max(round(n * scale), 2) * (n > 0) for n, scale in zip(offset, self.scale, strict=True))
            return tuple(-n for n in (offset if max(offset) == 1 else stretched))

        return sorted(((c, step(offset)) for c, offset in self.maps.offsets.items()), key=lambda edge: -min(edge[1]))

    def _closeness(self, join: np.ufunc) -> Array:
        """Each voxel's affinities to its nearest neighbours on both sides, joined."""
        result = np.zeros(self.values.shape[1:], np.int16)
        for channel, step in self._edges[: len(self.scale)]:
            lines, own = (np.moveaxis(array, step.index(-1), 0) for array in (result, self.values[channel]))
            if len(own) > 1:  # at either end, the one neighbour counts twice
                for target, source in (
                    (lines[1:], own[1:]),
                    (lines[:-1], own[1:]),
                    (lines[:1], own[1]),
                    (lines[-1:], own[-1]),
                ):
                    join(target, source, out=target)
        return result

    def _affinity_components(self, config: dict[str, Any]) -> Array:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        mask, pairs = self._mask(config), []
        index = np.arange(mask.size, dtype=np.int32).reshape(mask.shape)
        for channel, step in self._edges[: mask.ndim]:
            own, inside, number = (np.moveaxis(a, step.index(-1), 0) for a in (self.values[channel], mask, index))
            joined = (own[1:] > 255 * config["affinity"]) & inside[1:] & inside[:-1]
            pairs.append(np.stack([number[1:][joined], number[:-1][joined]]))
        ends = np.concatenate(pairs, 1)
        graph = coo_array((np.ones(ends.shape[1], bool), ends), (mask.size, mask.size))
        return _without_small((connected_components(graph, directed=False)[1].reshape(mask.shape) + 1) * mask, 2)

    def _mutex(self, config: dict[str, Any]) -> Array:
        """The nearest neighbours attract, and every affinity repels by what it lacks. Far ones are thinned out."""
        from bioimage_cpp.segmentation import mutex_watershed

        dims, bias = len(self.scale), config["affinity"] - 0.5
        edges = self._edges[:dims] + self._edges
        weights = self.values[[channel for channel, _ in edges]] / np.float32(255) - np.float32(bias)
        weights[dims:] = 1 - weights[dims:]
        strides = [
            1 if size > 2 * min(self.spacing) or len(self._edges) == dims else _MUTEX_STRIDE for size in self.spacing
        ]
        steps = [step for _, step in edges]
        return mutex_watershed(weights, steps, dims, strides=strides, mask=self._mask(config)).astype(np.int32)

    def _agglomeration(self, config: dict[str, Any]) -> Array:
        """Fragments join while the mean affinity across their contact, pooled as they grow, is above the threshold."""
        fragments, edges = self._graph(config)
        groups = agglomerated(int(fragments.max()) + 1, edges, 255 * config["affinity"]).astype(np.int32) + 1
        groups[0] = 0
        return groups[fragments]

    def unjoined(self, decoder: Decoder, core: Box) -> tuple[Array, Array]:
        """For agglomeration in parts: the fragments of all but small objects, and their contacts in the core."""
        config = self._config(decoder)
        objects, (fragments, _) = self._agglomeration(config), self._graph(config)
        kept = fragments * (_without_small(objects, config["least_size"]) > 0)
        del objects
        edges = self._contacts(kept, core)
        return (kept if decoder.small == "remove" else self._joined(kept, fragments > 0)), edges

    def nearest(self, axis: int) -> Array:
        """Each voxel's affinity to the one before it."""
        return self.values[next(channel for channel, step in self._edges if step[axis] == -1)]

    def _graph(self, config: dict[str, Any]) -> tuple[Array, Array]:
        if (key := (config["marker"], config["foreground"])) not in self._graphs:
            self._graphs.clear()
            fragments = self._fragments(config)
            self._graphs[key] = fragments, self._contacts(fragments, Box.of(fragments.shape))
        return self._graphs[key]

    def _contacts(self, fragments: Array, box: Box) -> Array:
        parts = []
        for axis in range(fragments.ndim):
            ids, affinity = (np.moveaxis(each[box.slices], axis, 0) for each in (fragments, self.nearest(axis)))
            apart = ids[1:] != ids[:-1]
            parts.append(contacts(ids[1:][apart], ids[:-1][apart], affinity[1:][apart]))
        return pooled(np.concatenate(parts), np.arange(int(fragments.max()) + 1))

    def _fragments(self, config: dict[str, Any]) -> Array:
        """A watershed from the points that lie deepest within the boundaries, so that a gap in one merges nothing."""
        from bioimage_cpp.distance import distance_transform
        from scipy.ndimage import maximum_filter

        mask = self._mask(config)
        inside = mask & (self._height < -255 * config["marker"])
        depth = distance_transform(inside, np.divide(self.spacing, min(self.spacing)).tolist())
        np.minimum(depth, _DEEPEST * min(self.scale), out=depth)
        reach = [3 if size <= 2 * min(self.spacing) else 1 for size in self.spacing]
        peaks = inside & (depth == maximum_filter(depth, reach))
        del inside, depth
        fragments = _flooded(self._height, components(peaks), mask)
        if (left := mask & (fragments == 0)).any():
            fragments[left] = components(left)[left] + fragments.max()
        return fragments


def _flooded(height: Array, markers: Array, mask: Array) -> Array:
    from bioimage_cpp.segmentation import watershed

    return watershed(height, markers, mask=mask)


def _widened(mask: Array) -> Array:
    from scipy.ndimage import maximum_filter

    return maximum_filter(mask, 2 * _GROWTH + 1, axes=(-2, -1))


def _without_small(ids: Array, least: float) -> Array:
    """And numbered anew."""
    kept = sizes(ids) >= max(least, 1)
    kept[0] = False
    return (np.cumsum(kept, dtype=np.int32) * kept)[ids]
