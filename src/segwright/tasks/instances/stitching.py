"""Decode a large volume in pieces, and give the parts of each object one id, without a global table of objects.

Pieces are merged as in an octree. A node joins the parts that touch across its children, numbers the objects that are
then complete, and passes only the objects at its surface to its parent. So its work grows with area, not volume.

A part's key is its piece's number, shifted left by `_ID_BITS`, plus its id in the piece.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from torch import Tensor

from segwright.inference.blocks.job import Store
from segwright.inference.blocks.steps import Results, Stage, Steps
from segwright.inference.prediction import quantise
from segwright.storage.atomic import atomic_write
from segwright.tasks.instances.agglomeration import agglomerate_subgraph, find_edges, pool_edges
from segwright.tasks.instances.decoders import DEFAULT_THRESHOLDS, join_sides, object_table
from segwright.tasks.instances.settings import Decoder
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.ids import compute_moments, id_type
from segwright.volumes.volume import Volume

_ID_BITS = 28
_FIRST_MAPPED_LEVEL = 3
_TABLES = ("keys", "objects", "numbers")
_SAME_OBJECT = 0  # in place of an edge's number of faces
_UNNUMBERED = -1


def read_faces(ids: Array, core: Box) -> dict[str, Array]:
    """Return the ids just inside each face of the core that has a halo, negative where the object ends at the face."""
    faces = {}
    for axis, (side, step) in product(range(ids.ndim), (("low", -1), ("high", 1))):
        edge = core.start[axis] if step < 0 else core.stop[axis] - 1
        if 0 <= edge + step < ids.shape[axis]:
            inner = ids[core.along(axis, edge, edge + 1).slices]
            outer = ids[core.along(axis, edge + step, edge + step + 1).slices]
            faces[f"{side}{axis}"] = np.where(inner == outer, inner, -inner)
    return faces


@dataclass(frozen=True)
class Octree:
    """The tree over a volume's decoded pieces. Its nodes' results are saved in the store."""

    store: Store
    pieces: Blocks
    threshold: float | None = None
    """If set, the parts are fragments, which are also agglomerated while their affinity exceeds this threshold."""

    @cached_property
    def levels(self) -> list[Blocks]:
        """Each level's nodes, as blocks of pieces. The first level has one piece per node, and the last all."""
        counts = self.pieces.counts
        return [Blocks(counts, (2**level,) * len(counts)) for level in range((max(counts) - 1).bit_length() + 1)]

    def merge(self, level: int, index: Shape) -> dict[str, Array]:
        """Merge a node's children. Return each key's object, and the numbers and moments of the whole objects.

        `links` are the edges that leave the node, and `holders` the object at the inner end of each link. `edges`
        connect the objects that are passed to the parent.
        """
        keys, sums, links, holders, edges = self._read_children(level, index) if level else self._read_leaf(index)
        rows = np.searchsorted(keys, holders)
        far_nodes = np.transpose(np.unravel_index(links[:, 1] >> _ID_BITS, self.pieces.counts)) >> level
        is_inner = (far_nodes == index).all(1)
        # Both pieces list a link, so sorting brings its two ends together.
        order = np.lexsort(np.sort(links[is_inner, :2], 1).T)
        inner = np.hstack([rows[is_inner][order].reshape(-1, 2), links[is_inner][order[::2], 2:]])
        is_same = inner[:, 3] == _SAME_OBJECT
        graph = scipy.sparse.coo_array((np.ones(is_same.sum(), bool), inner[is_same, :2].T), (len(keys), len(keys)))
        count, groups = scipy.sparse.csgraph.connected_components(graph, directed=False)
        edges = np.vstack([np.hstack([np.searchsorted(keys, edges[:, :2]), edges[:, 2:]]), inner[~is_same]])
        on_surface = rows[~is_inner]
        if self.threshold is not None:
            is_open = np.isin(np.arange(count), groups[on_surface])
            merged, edges = agglomerate_subgraph(pool_edges(edges, groups), is_open, self.threshold)
            count = len(np.unique(merged))
            groups = merged[groups]
        group_keys = keys[np.unique(groups, return_index=True)[1]]
        totals = np.zeros((count, sums.shape[1]))
        np.add.at(totals, groups, sums)
        is_open = np.isin(np.arange(count), np.union1d(groups[on_surface], edges[:, :2]))
        results = {
            "keys": keys,
            "objects": group_keys[groups],
            "numbers": np.where(is_open, _UNNUMBERED, np.cumsum(~is_open))[groups],
            "count": np.array(np.count_nonzero(~is_open)),
            "whole": totals[~is_open],
            "open": group_keys[is_open],
            "sums": totals[is_open],
            "links": links[~is_inner],
            "holders": group_keys[groups[on_surface]],
            "edges": np.hstack([group_keys[edges[:, :2]], edges[:, 2:]]),
        }
        if level >= _FIRST_MAPPED_LEVEL:  # many pieces read a high node, and each memory-maps only a few pages
            for name in _TABLES:
                with atomic_write(self._table_path(level, index, name)) as aside:
                    np.save(aside, results[name])
        return results

    def count_objects(self) -> int:
        """Return the number of objects, and save for each node how many objects are numbered before it."""
        total = 0
        for level, nodes in enumerate(self.levels):
            counts = np.fromiter((self._read(level, index, "count")[0] for index in nodes), np.int64, len(nodes))
            np.save(self.store.folder / f"before{level}.npy", (total + counts.cumsum() - counts).reshape(nodes.counts))
            total += int(counts.sum())
        return total

    def final_numbers(self, index: Shape) -> tuple[Array, Array]:
        """Return a piece's ids, and the final number of each."""
        (keys,) = self._read(0, index, "keys")
        result = np.full(len(keys), _UNNUMBERED)
        current = keys.copy()
        for level in range(len(self.levels)):
            waiting = np.flatnonzero(result == _UNNUMBERED)
            if not waiting.size:
                break
            node = tuple(i >> level for i in index)
            if level < _FIRST_MAPPED_LEVEL:
                node_keys, objects, numbers = self._read(level, node, *_TABLES)
            else:
                node_keys, objects, numbers = (np.load(self._table_path(level, node, name), "r") for name in _TABLES)
            rows = np.searchsorted(node_keys, current[waiting])
            before = np.load(self.store.folder / f"before{level}.npy", "r")[node]
            current[waiting] = objects[rows]
            result[waiting] = np.where(numbers[rows] == _UNNUMBERED, _UNNUMBERED, numbers[rows] + before)
        return keys & (1 << _ID_BITS) - 1, result

    def read_moments(self) -> Iterator[Array]:
        """Yield the moments of all objects, node by node, in the order of their numbers."""
        return (self._read(level, index, "whole")[0] for level, nodes in enumerate(self.levels) for index in nodes)

    def _table_path(self, level: int, index: Shape, name: str) -> Path:
        return self.store.step(f"merge{level}", index).with_suffix(f".{name}.npy")

    def _read(self, level: int, index: Shape, *names: str) -> list[Array]:
        return self.store.results(f"merge{level}", index, *names)

    def _first_key(self, index: Shape) -> int:
        return int(np.ravel_multi_index(index, self.pieces.counts)) << _ID_BITS

    def _read_leaf(self, index: Shape) -> tuple[Array, ...]:
        sums, edges = self.store.results("decode", index, "moments", "edges")
        found = [np.zeros((0, 4), np.int64)]
        for axis, step in product(range(len(index)), (-1, 1)):
            neighbour = (*index[:axis], index[axis] + step, *index[axis + 1 :])
            if 0 <= neighbour[axis] < self.pieces.counts[axis]:
                across = self._find_links(axis, *sorted((index, neighbour)))
                found.append(across if step > 0 else across[:, [1, 0, 2, 3]])
        links = np.concatenate(found)
        present = np.flatnonzero(sums[:, 0])
        base = self._first_key(index)
        return present + base, sums[present], links, links[:, 0], edges + np.array([base, base, 0, 0])

    def _find_links(self, axis: int, first: Shape, second: Shape) -> Array:
        (before,) = self.store.results("decode", first, f"high{axis}")
        (after,) = self.store.results("decode", second, f"low{axis}")
        same = _match_faces(before, after)
        if self.threshold is None:
            links = np.full((len(same), 4), _SAME_OBJECT)
            links[:, 0], links[:, 1] = np.divmod(same, 1 << _ID_BITS)
        else:
            links = find_edges(np.abs(before), np.abs(after), *self.store.results("decode", second, f"affinity{axis}"))
            links[np.isin(links[:, 0] << _ID_BITS | links[:, 1], same), 2:] = _SAME_OBJECT
        return links + np.array([self._first_key(first), self._first_key(second), 0, 0])

    def _read_children(self, level: int, index: Shape) -> tuple[Array, ...]:
        children = self.levels[level - 1].touching(self.levels[level].box(index))
        parts = (self._read(level - 1, child, "open", "sums", "links", "holders", "edges") for child in children)
        keys, sums, *others = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(keys)
        return keys[order], sums[order], *others


def _match_faces(before: Array, after: Array) -> Array:
    """Return the pairs of ids, each packed in one integer, that both pieces joined over most of their contact."""
    touching = (before != 0) & (after != 0)
    before = before[touching].astype(np.int64)
    after = after[touching].astype(np.int64)
    pairs, indices = np.unique(np.abs(before) << _ID_BITS | np.abs(after), return_inverse=True)
    agreeing = np.bincount(indices, (before > 0) & (after > 0), len(pairs))
    return pairs[2 * agreeing > np.bincount(indices, minlength=len(pairs))]


class InstanceSteps(Steps):
    """Stores the network's `maps`, decodes each piece into `parts`, and numbers the whole objects in `mask`."""

    task: Any
    first_images = ("maps", "parts")

    @cached_property
    def decoder(self) -> Decoder:
        return self.task.choose_decoder(self.options)

    @cached_property
    def octree(self) -> Octree:
        affinity = DEFAULT_THRESHOLDS["affinity"] if self.decoder.affinity is None else self.decoder.affinity
        return Octree(self.store, self.layout.pieces, 255 * affinity if self.decoder.name == "agglomeration" else None)

    def encode(self, scores: Tensor) -> Array:
        return quantise(scores)

    def encode_background(self) -> Array:
        return quantise(self.task.outputs.background(len(self.layout.shape)))

    def decoding_stages(self) -> Iterator[Stage]:
        yield Stage(
            "decode", self.layout.pieces, "decoding", ("parts", "types") if self._class_channels else ("parts",)
        )
        for level, nodes in enumerate(self.octree.levels):
            yield Stage("merge", nodes, "joining", level=level)
        yield Stage("count", images=("mask",))
        yield Stage("number", self.layout.pieces, "numbering", ("mask",))

    def case_table(self) -> Iterable[list[Any]]:
        return object_table(self.octree.read_moments(), self.header)

    def open_types(self) -> Volume | None:
        return self.store.on_grid("types", self.header) if self._class_channels else None

    @cached_property
    def _maps(self) -> Volume:
        return self.store.volume("maps")

    @property
    def _class_channels(self) -> slice | None:
        return self.task.plan.maps.spans.get("types")

    def _begin(self) -> None:
        super()._begin()
        self.create_image("parts", 1, np.dtype(np.int32))
        if self._class_channels:
            self.create_image("types", 1, np.dtype(np.uint8))

    def _decode(self, index: Shape) -> Results:
        piece = self.layout.pieces.box(index)
        context = piece.grown(self.layout.halo).clipped(self.layout.shape)
        core = piece.within(context)
        is_agglomerated = self.decoder.name == "agglomeration"
        faces = {axis: core.along(axis, first, first + 1) for axis, first in enumerate(core.start) if is_agglomerated}
        results = {"edges": np.zeros((0, 4), np.int64)}
        filled = self.area.bound(piece)
        if not filled:
            results |= {f"affinity{axis}": np.zeros(face.shape, np.uint8) for axis, face in faces.items()}
            blank = np.broadcast_to(np.int32(0), context.shape)
            return {"moments": np.zeros((1, 1 + len(index))), **read_faces(blank, core), **results}
        decoded = context if is_agglomerated else filled.grown(self.layout.halo) & context
        maps = self.task.wrap_maps(self._maps.read(decoded), self.inverse)
        maps = replace(maps, content=(decoded & self.inverse.crop).within(decoded))
        if is_agglomerated:
            ids, results["edges"] = maps.decode_fragments(self.decoder, core)
            results |= {f"affinity{axis}": maps.nearest_affinity(axis)[face.slices] for axis, face in faces.items()}
        else:
            ids = maps.decode(self.decoder)
        self.area.clear_outside(ids[None], decoded, 0)
        inner = filled.within(decoded).slices
        self.open_level("parts").put(filled, ids[None, *inner])
        if self._class_channels:
            types = 1 + maps.values[self._class_channels, *inner].argmax(0, keepdims=True)
            self.open_level("types").put(filled, types.astype(np.uint8))
        objects = np.zeros(context.shape, ids.dtype)
        objects[decoded.within(context).slices] = join_sides(ids, self.decoder)
        moments = compute_moments(objects[filled.within(context).slices], filled.start)
        edges = results["edges"]
        results["edges"] = edges[np.isin(edges[:, :2], np.flatnonzero(moments[:, 0])).all(1)]  # within the area
        return {"moments": moments, **read_faces(objects, core), **results}

    def _merge(self, index: Shape, level: int) -> Results:
        return self.octree.merge(level, index)

    def _count(self) -> Results:
        total = self.octree.count_objects()
        largest = 2 * total if self.decoder.name == "polarity" else total
        dtype: np.dtype[Any] = id_type(largest)
        is_signed = self.is_slide and dtype == np.uint32 and largest < 2**31  # QuPath does not support uint32
        self.create_image("mask", 1, np.dtype(np.int32) if is_signed else dtype)
        return {"total": np.array(total)}

    def _number(self, index: Shape) -> None:
        piece = self.area.bound(self.layout.pieces.box(index))
        if not piece:
            return
        ids, numbers = self.octree.final_numbers(index)
        mask = self.store.level("mask")
        parts = self.store.volume("parts").read(piece)
        table = np.zeros(int(parts.max()) + 2, mask.array.dtype)
        if self.decoder.name == "polarity":
            table[2 * ids - 1] = 2 * numbers - 1
            table[2 * ids] = 2 * numbers
        else:
            table[ids] = numbers
        mask.put(piece, table[parts])
