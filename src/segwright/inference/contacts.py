"""Graphs of fragments. An edge is a row of two nodes, their summed affinity in bytes, and the faces that they share."""

import numpy as np

from segwright.volumes.box import Array


def contacts(ours: Array, theirs: Array, affinity: Array) -> Array:
    """From the ids on both sides of some faces. 0 touches nothing."""
    both = (ours > 0) & (theirs > 0)
    return _summed(ours[both], theirs[both], affinity[both], None)


def pooled(edges: Array, groups: Array) -> Array:
    """One edge for each pair of groups that touch."""
    ends = np.sort(groups[edges[:, :2]], 1)
    apart = ends[:, 0] != ends[:, 1]
    return _summed(ends[apart, 0], ends[apart, 1], edges[apart, 2], edges[apart, 3])


def agglomerated(count: int, edges: Array, threshold: float) -> Array:
    """Each node's group, by mean linkage."""
    from bioimage_cpp.graph import UndirectedGraph
    from bioimage_cpp.graph.agglomeration import GaspClusterPolicy

    if not len(edges):
        return np.arange(count)
    graph = UndirectedGraph.from_edges(count, edges[:, :2].astype(np.uint64))
    weights = edges[:, 2] / edges[:, 3] - threshold
    return GaspClusterPolicy(linkage="mean").optimize(graph, weights, edge_sizes=edges[:, 3].astype(float))


def _summed(first: Array, second: Array, totals: Array, counts: Array | None) -> Array:
    pairs, places = np.unique(first.astype(np.int64) << 32 | second, return_inverse=True)
    sums = (np.bincount(places, each, len(pairs)).astype(np.int64) for each in (totals, counts))
    return np.stack([*np.divmod(pairs, 1 << 32), *sums], 1)
