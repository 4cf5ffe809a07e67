"""Mean-linkage agglomeration of fragments.

An edge of their graph is a row of four integers: two nodes, the summed affinity between them in bytes, and the number
of voxel faces that they share.
"""

import heapq

import numpy as np

from segwright.volumes.box import Array

_MAX_WAITING_EDGES = 2_000_000


def find_edges(first: Array, second: Array, affinity: Array) -> Array:
    """Return the edges among the ids on both sides of some faces. The id 0 touches nothing."""
    both = (first > 0) & (second > 0)
    return _sum_edges(first[both], second[both], affinity[both], None)


def pool_edges(edges: Array, groups: Array) -> Array:
    """Return one edge for each pair of groups that touch. `groups` has each node's."""
    nodes = np.sort(groups[edges[:, :2]], 1)
    between = nodes[:, 0] != nodes[:, 1]
    return _sum_edges(nodes[between, 0], nodes[between, 1], edges[between, 2], edges[between, 3])


def agglomerate(count: int, edges: Array, threshold: float) -> Array:
    """Return the group of each of so many nodes. Groups merge while their mean affinity is above the threshold."""
    from bioimage_cpp.graph import UndirectedGraph
    from bioimage_cpp.graph.agglomeration import GaspClusterPolicy

    if not len(edges):
        return np.arange(count)
    graph = UndirectedGraph.from_edges(count, edges[:, :2].astype(np.uint64))
    weights = edges[:, 2] / edges[:, 3] - threshold
    return GaspClusterPolicy(linkage="mean").optimize(graph, weights, edge_sizes=edges[:, 3].astype(float))


def agglomerate_subgraph(edges: Array, is_open: Array, threshold: float) -> tuple[Array, Array]:
    """Return each node's group, from 0, and the edges among the groups that the rest of the graph might still change.

    The rule is that of Lu, Zlateski and Seung (2021): an open node, which lies on the surface, waits, and so does one
    whose best edge leads to one that waits. What is merged here is then what the whole graph would merge. Where
    nothing is open, or the graph has grown too large to wait any longer, all is decided.
    """
    if not is_open.any() or len(edges) > _MAX_WAITING_EDGES:
        return np.unique(agglomerate(len(is_open), edges, threshold), return_inverse=True)[1], edges[:0]
    groups = np.unique(_merge_certain_pairs(edges, is_open.tolist(), threshold), return_inverse=True)[1]
    left = pool_edges(edges, groups)
    waiting = np.union1d(groups[is_open], left[left[:, 2] > threshold * left[:, 3], :2])
    return groups, left[np.isin(left[:, :2], waiting).all(1)]


def _merge_certain_pairs(edges: Array, waits: list[bool], threshold: float) -> Array:
    neighbours: list[dict[int, tuple[int, int]]] = [{} for _ in waits]
    parents = np.arange(len(waits))
    heap: list[tuple[float, int, int, int]] = []

    def connect(a: int, b: int, total: int, count: int) -> None:
        neighbours[a][b] = neighbours[b][a] = total, count
        if total > threshold * count:
            heapq.heappush(heap, (-total / count, a, b, count))

    for edge in edges.tolist():
        connect(*edge)
    while heap:
        _, a, b, count = heapq.heappop(heap)
        if neighbours[a].get(b, (0, 0))[1] != count:  # the edge has been pooled since
            continue
        if waits[a] or waits[b]:
            waits[a] = waits[b] = True
            continue
        a, b = (a, b) if len(neighbours[a]) > len(neighbours[b]) else (b, a)
        parents[b] = a
        del neighbours[a][b], neighbours[b][a]
        while neighbours[b]:
            other, (total, count) = neighbours[b].popitem()
            del neighbours[other][b]
            earlier_total, earlier_count = neighbours[a].get(other, (0, 0))
            connect(a, other, total + earlier_total, count + earlier_count)
    while (parents != parents[parents]).any():
        parents = parents[parents]
    return parents


def _sum_edges(first: Array, second: Array, totals: Array, counts: Array | None) -> Array:
    pairs, indices = np.unique(first.astype(np.int64) << 32 | second, return_inverse=True)
    sums = (np.bincount(indices, weights, len(pairs)).astype(np.int64) for weights in (totals, counts))
    return np.stack([*np.divmod(pairs, 1 << 32), *sums], 1)
