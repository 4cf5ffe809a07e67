"""Giving one id to the parts of an object that lie in different pieces, with no table of them all.

Pieces are merged as in an octree. A node joins what crosses between its children, numbers the objects that are now
whole, and hands up only those that reach its surface. So its work grows with a surface, and not with a volume.

A part's key is its piece's number, shifted, plus its id in the piece.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from segwright.blocks.agglomerating import merged
from segwright.blocks.store import Store
from segwright.inference.contacts import contacts, pooled
from segwright.storage.atomic import atomic_write
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape

_ID_BITS = 28
_MAPPED_FROM = 3
_SAME = 0  # in place of a contact's count
OPEN = -1


def faces(ids: Array, core: Box) -> dict[str, Array]:
    """At each face of the core that has a halo: the ids just inside, negative where the object does not go on."""
    found = {}
    for axis, (side, step) in product(range(ids.ndim), (("low", -1), ("high", 1))):
        edge = core.start[axis] if step < 0 else core.stop[axis] - 1
        if 0 <= edge + step < ids.shape[axis]:
            inner, outer = (ids[core.along(axis, at, at + 1).slices] for at in (edge, edge + step))
            found[f"{side}{axis}"] = np.where(inner == outer, inner, -inner)
    return found


def crossings(ours: Array, theirs: Array) -> Array:
    """Rows of two ids that meet across a face, where over most of their contact both pieces saw one object."""
    ours, theirs = (face[(ours != 0) & (theirs != 0)].astype(np.int64) for face in (ours, theirs))
    pairs, places = np.unique(np.abs(ours) << _ID_BITS | np.abs(theirs), return_inverse=True)
    joined = pairs[
        2 * np.bincount(places, (ours > 0) & (theirs > 0), len(pairs)) > np.bincount(places, minlength=len(pairs))
    ]
    return np.stack(np.divmod(joined, 1 << _ID_BITS), 1)


@dataclass(frozen=True)
class Tree:
    store: Store
    pieces: Blocks
    threshold: float | None = None
    """If set, the parts are fragments, which are also agglomerated while their affinity is above it."""

    @cached_property
    def levels(self) -> list[Blocks]:
        """The nodes of each, as blocks of pieces. The first has one piece in each node, and the last has all."""
        counts = self.pieces.counts
        return [Blocks(counts, (2**level,) * len(counts)) for level in range((max(counts) - 1).bit_length() + 1)]

    def merge(self, level: int, index: Shape) -> dict[str, Array]:
        """For a node whose children are merged: each key's object, and for whole objects their numbers and sums.

        `links` are the edges that leave the node, and `holders` the object at the inner end of each. `edges` lie
        among the objects that it hands up.
        """
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        keys, sums, links, holders, edges = self._leaf(index) if level == 0 else self._children(level, index)
        places = np.searchsorted(keys, holders)
        beyond = np.transpose(np.unravel_index(links[:, 1] >> _ID_BITS, self.pieces.counts)) >> level
        is_closed = (beyond == index).all(1)
        # Both pieces list a link, so sorting brings its two ends together.
        order = np.lexsort(np.sort(links[is_closed, :2], 1).T)
        closed = np.hstack([places[is_closed][order].reshape(-1, 2), links[is_closed][order[::2], 2:]])
        same = closed[closed[:, 3] == _SAME, :2].T
        count, groups = connected_components(coo_array((np.ones(same.shape[1], bool), same), (len(keys),) * 2), False)
        edges = np.vstack(
            [np.hstack([np.searchsorted(keys, edges[:, :2]), edges[:, 2:]]), closed[closed[:, 3] != _SAME]]
        )
        if self.threshold is not None:
            is_open = np.isin(np.arange(count), groups[places[~is_closed]])
            larger, edges = merged(pooled(edges, groups), is_open, self.threshold)
            count, groups = len(np.unique(larger)), larger[groups]
        names, totals = keys[np.unique(groups, return_index=True)[1]], np.zeros((count, sums.shape[1]))
        np.add.at(totals, groups, sums)
        is_open = np.isin(np.arange(count), np.union1d(groups[places[~is_closed]], edges[:, :2]))
        return {
            "keys": keys,
            "objects": names[groups],
            "numbers": np.where(is_open, OPEN, np.cumsum(~is_open))[groups],
            "count": np.array(np.count_nonzero(~is_open)),
            "whole": totals[~is_open],
            "open": names[is_open],
            "sums": totals[is_open],
            "links": links[~is_closed],
            "holders": names[groups[places[~is_closed]]],
            "edges": np.hstack([names[edges[:, :2]], edges[:, 2:]]),
        }

    def count(self) -> dict[str, Array]:
        """The objects that come before each node's, and `total`. They are files, of which a piece reads one entry."""
        total = 0
        for level, nodes in enumerate(self.levels):
            counts = np.fromiter((self._stored(level, i, "count")[0] for i in nodes), np.int64, len(nodes))
            np.save(self.store.folder / f"before{level}.npy", (total + counts.cumsum() - counts).reshape(nodes.counts))
            total += int(counts.sum())
        return {"total": np.array(total)}

    def numbers(self, index: Shape) -> tuple[Array, Array]:
        """A piece's ids, and the final number of each."""
        (keys,) = self._stored(0, index, "keys")
        result, current = np.full(len(keys), OPEN), keys.copy()
        for level in range(len(self.levels)):
            if not (waiting := np.flatnonzero(result == OPEN)).size:
                break
            node = tuple(i >> level for i in index)
            known, objects, numbers = (self._mapped(level, node, name) for name in ("keys", "objects", "numbers"))
            places, before = (
                np.searchsorted(known, current[waiting]),
                np.load(self.store.folder / f"before{level}.npy", "r"),
            )
            current[waiting] = objects[places]
            result[waiting] = np.where(numbers[places] == OPEN, OPEN, numbers[places] + before[node])
        return keys & (1 << _ID_BITS) - 1, result

    def whole_objects(self) -> Iterator[Array]:
        """Their sums, node by node, in the order of their numbers."""
        return (self._stored(level, i, "whole")[0] for level, nodes in enumerate(self.levels) for i in nodes)

    def publish(self, level: int, index: Shape, results: dict[str, Array]) -> None:
        """A high node is consulted by very many pieces, so each maps its tables, and reads only a few pages."""
        for name in ("keys", "objects", "numbers") if level >= _MAPPED_FROM else ():
            with atomic_write(self._table(level, index, name)) as aside:
                np.save(aside, results[name])

    def _table(self, level: int, index: Shape, name: str) -> Path:
        return self.store.step(f"merge{level}", index).with_suffix(f".{name}.npy")

    def _mapped(self, level: int, index: Shape, name: str) -> Array:
        return (
            np.load(self._table(level, index, name), "r")
            if level >= _MAPPED_FROM
            else self._stored(level, index, name)[0]
        )

    def _stored(self, level: int, index: Shape, *names: str) -> list[Array]:
        return self.store.results(f"merge{level}", index, *names)

    def _base(self, index: Shape) -> int:
        return int(np.ravel_multi_index(index, self.pieces.counts)) << _ID_BITS

    def _leaf(self, index: Shape) -> tuple[Array, ...]:
        (sums, edges), links = self.store.results("decode", index, "moments", "edges"), [np.zeros((0, 4), np.int64)]
        for axis, step in product(range(len(index)), (-1, 1)):
            neighbour = (*index[:axis], index[axis] + step, *index[axis + 1 :])
            if 0 <= neighbour[axis] < self.pieces.counts[axis]:
                found = self._across(axis, *sorted((index, neighbour)))
                links.append(found if step > 0 else found[:, [1, 0, 2, 3]])
        present, joined, base = np.flatnonzero(sums[:, 0]), np.concatenate(links), self._base(index)
        return present + base, sums[present], joined, joined[:, 0], edges + np.array([base, base, 0, 0])

    def _across(self, axis: int, first: Shape, second: Shape) -> Array:
        """The links between two neighbours."""
        (ours,), (theirs,) = (
            self.store.results("decode", first, f"high{axis}"),
            self.store.results("decode", second, f"low{axis}"),
        )
        same = crossings(ours, theirs)
        links = np.hstack([same, np.full_like(same, _SAME)])
        if self.threshold is not None:
            links = contacts(np.abs(ours), np.abs(theirs), *self.store.results("decode", second, f"affinity{axis}"))
            links[np.isin(links[:, 0] << _ID_BITS | links[:, 1], same[:, 0] << _ID_BITS | same[:, 1]), 2:] = _SAME
        return links + np.array([self._base(first), self._base(second), 0, 0])

    def _children(self, level: int, index: Shape) -> tuple[Array, ...]:
        children = self.levels[level - 1].touching(self.levels[level].box(index))
        parts = (self._stored(level - 1, child, "open", "sums", "links", "holders", "edges") for child in children)
        keys, sums, *others = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(keys)
        return keys[order], sums[order], *others
