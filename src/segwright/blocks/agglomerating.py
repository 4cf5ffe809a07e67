"""Mean-linkage agglomeration of a part of a graph, which leaves undecided whatever the rest might change.

The rule is that of Lu, Zlateski and Seung (2021): a fragment on the surface waits, and so does one whose best contact
is with one that waits. What is merged here is then what the whole graph would merge.
"""

import heapq

import numpy as np

from segwright.inference.contacts import agglomerated, pooled
from segwright.volumes.box import Array

_MOST_EDGES = 2_000_000


def merged(edges: Array, is_open: Array, threshold: float) -> tuple[Array, Array]:
    """Each node's group, numbered from 0, and the contacts among the groups that are still undecided.

    Where nothing is open, or the graph has grown too large to wait any longer, all is decided.
    """
    if not is_open.any() or len(edges) > _MOST_EDGES:
        return np.unique(agglomerated(len(is_open), edges, threshold), return_inverse=True)[1], edges[:0]
    groups = np.unique(_as_far_as_sure(edges, is_open.tolist(), threshold), return_inverse=True)[1]
    left = pooled(edges, groups)
    waiting = np.union1d(groups[is_open], left[left[:, 2] > threshold * left[:, 3], :2])
    return groups, left[np.isin(left[:, :2], waiting).all(1)]


def _as_far_as_sure(edges: Array, waits: list[bool], threshold: float) -> Array:
    near: list[dict[int, tuple[int, int]]] = [{} for _ in waits]
    heap, into = [], np.arange(len(waits))
    for a, b, total, count in edges.tolist():
        near[a][b] = near[b][a] = total, count
        if total > threshold * count:
            heap.append((-total / count, a, b, count))
    heapq.heapify(heap)
    while heap:
        _, a, b, count = heapq.heappop(heap)
        if near[a].get(b, (0, 0))[1] != count:  # it has been pooled since
            continue
        if waits[a] or waits[b]:
            waits[a] = waits[b] = True
            continue
        a, b = (a, b) if len(near[a]) > len(near[b]) else (b, a)
        into[b] = a
        del near[a][b], near[b][a]
        while near[b]:
            other, (total, count) = near[b].popitem()
            del near[other][b]
            before = near[a].get(other, (0, 0))
            total, count = near[a][other] = near[other][a] = total + before[0], count + before[1]
            if total > threshold * count:
                heapq.heappush(heap, (-total / count, a, other, count))
    while (into != into[into]).any():
        into = into[into]
    return into
