from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segwright.inference.blocks.job import Store
from segwright.metrics.objects import Contingency
from segwright.tasks.instances.agglomeration import agglomerate, agglomerate_subgraph, pool_edges
from segwright.tasks.instances.stitching import Octree, read_faces
from segwright.volumes.blocks import Blocks, chunk_box
from segwright.volumes.box import Box
from segwright.volumes.ids import compute_moments, label_components


def test_the_grid_of_chunks():
    def ends(span):
        return [(*box.start, *box.stop) for box in (chunk_box(Box.of((100,)), (3,), n, span) for n in range(3))]

    assert (ends(1), ends(2)) == ([(0, 33), (33, 66), (66, 100)], [(0, 50), (25, 75), (50, 100)])
    assert chunk_box(Box.of((2, 2, 3)), (2, 2, 3), 7).start == (1, 0, 1)


@pytest.mark.parametrize("side", range(3, 10))
@pytest.mark.parametrize("seed", [0, 1])
def test_ids_are_joined_as_the_whole_would_have_them(tmp_path, seed, side):
    mask = np.random.default_rng([seed, side]).random((7, 29)) < 0.58
    tree, parts = Octree(Store(tmp_path), Blocks(mask.shape, (4, side))), {}
    for index, box in zip(tree.pieces, tree.pieces.boxes(), strict=True):
        seen = box.grown(1).clipped(mask.shape)
        ids, core = label_components(mask[seen.slices], corners=False), box.within(seen)
        parts[index] = ids[core.slices]
        results = {"moments": compute_moments(parts[index], box.start), "edges": np.zeros((0, 4), np.int64)}
        tree.store.finish("decode", index, results | read_faces(ids, core))
    for level, nodes in enumerate(tree.levels):
        for index in nodes:
            tree.store.finish(f"merge{level}", index, tree.merge(level, index))
    total, joined = tree.count_objects(), np.zeros(mask.shape, int)
    for index, ids in parts.items():
        table = dict(zip(*tree.final_numbers(index), strict=True)) | {0: 0}
        joined[tree.pieces.box(index).slices] = np.vectorize(table.get)(ids)
    assert Contingency(label_components(mask, corners=False), joined).accuracy(1) == 1
    assert joined.max() == total
    np.testing.assert_array_equal(np.concatenate(list(tree.read_moments())), compute_moments(joined)[1:])


@given(st.integers(0, 999))
def test_agglomerating_a_part_first_changes_nothing(seed):
    rng, nodes = np.random.default_rng(seed), np.arange(100).reshape(10, 10)
    pairs = [(nodes[y, x], nodes[y + dy, x + 1 - dy]) for y, x, dy in product(range(9), range(9), (0, 1))]
    counts = rng.integers(1000, 9000, len(pairs))
    edges = np.column_stack([pairs, (counts * rng.uniform(0, 255, len(pairs))).astype(int), counts])
    groups, _ = agglomerate_subgraph(edges[edges[:, 1] < 60], np.arange(100) >= 50, 120)
    later = agglomerate(groups.max() + 1, pool_edges(edges, groups), 120)[groups]
    assert groups.max() < 95
    assert Contingency(agglomerate(100, edges, 120).astype(int) + 1, later + 1).accuracy(1) == 1
