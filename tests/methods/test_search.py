"""The search's worked checks, and its parts."""

import math

import pytest
import torch
import toy

import segwright
from segwright.engine.hardware import autocast, channels_last, move_network
from segwright.methods.search import Search, count_cost, entropy
from segwright.networks.architecture import Head
from segwright.networks.cells import CellArchitecture, build_operation, discretise, weighted_sum
from segwright.networks.structure import CANDIDATES
from segwright.networks.unet import UNetConfig

THIN = UNetConfig(
    widths=(4, 8, 8, 8),
    kernels=((1, 3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3)),
    strides=((1, 1, 1), (1, 2, 2), (2, 2, 2), (1, 2, 2)),
    encoder_blocks=(1, 1, 1, 1),
    decoder_blocks=(1, 1, 1),
)


def even_shares(nodes, zero=False):
    network = CellArchitecture(network=THIN, channels=1, head=Head(2), nodes=nodes, zero=zero).build()
    return {key: own.tolist() for key, own in network.shares().items()}


def test_a_mixed_edge_and_its_first_step():
    alpha = torch.tensor([0, math.log(2), math.log(5)], dtype=torch.float64, requires_grad=True)
    before = alpha.detach().clone()
    y = weighted_sum(list(torch.tensor([0.0, 4, 8], dtype=torch.float64)), alpha.softmax(0))
    y.backward()
    assert y.item() == pytest.approx(6)
    assert alpha.grad.tolist() == pytest.approx([-0.75, -0.5, 1.25])
    optimizer = Search().optimizer()
    optimizer.config = optimizer.config.model_copy(update={"weight_decay": 0})
    optimizer.step({"alpha": alpha}, optimizer.config.lr)
    assert (alpha - before).tolist() == pytest.approx([3e-4, 3e-4, -3e-4], abs=1e-9)


@pytest.mark.parametrize(("nodes", "count", "kept"), [(3, 9, 6), (4, 14, 8)])
def test_each_node_keeps_two_edges_and_ties_go_to_the_lower_index(nodes, count, kept):
    cells = discretise(even_shares(nodes), nodes)
    assert (len(even_shares(nodes)) / 2, sum(map(len, cells.down)), sum(map(len, cells.up))) == (count, kept, kept)
    assert set(cells.up) == {(("identity", 0), ("conv", 1))}


def test_edges_compare_by_their_share_times_their_candidates():
    shares = even_shares(2) | {
        "down-3-from-0": [0.02, 0.9, 0.02, 0.02, 0.02, 0.02],
        "down-3-from-1": [0.14, 0.14, 0.30, 0.14, 0.14, 0.14],
        "down-3-from-2": [0.165, 0.165, 0.34, 0.165, 0.165],
    }
    assert discretise(shares, 2).down[1] == (("max-pool", 0), ("conv", 1))


def test_zero_is_never_chosen():
    shares = even_shares(1, zero=True) | {"up-2-from-0": [0.1, 0.3, 0, 0, 0, 0.6]}
    assert discretise(shares, 1).up[0][0] == ("conv", 0)


def test_entropy_runs_from_one_to_zero():
    assert (entropy([0.2] * 5), entropy([1, 0, 0])) == pytest.approx((1, 0))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_candidate_takes_thin_and_unequal_axes(precision):
    network = CellArchitecture(network=THIN, channels=2, head=Head(3), zero=True).build()
    network = move_network(network, torch.device("cpu"))
    with autocast(torch.device("cpu"), precision):
        output = network(channels_last(torch.randn(1, 2, 4, 16, 8)))
    output.float().square().mean().backward()
    assert output.shape == (1, 3, 4, 16, 8)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_counted_costs_rank_the_candidates():
    x = torch.ones(1, 32, 8, 8, 8)
    costs = {
        name: count_cost(build_operation(name, "normal", 32, (3, 3, 3), (2, 2, 2)), x) for name in CANDIDATES["normal"]
    }
    assert 0 == costs["identity"] < costs["separable"] < costs["conv"] == costs["dilated"] < costs["excitation"]


def test_each_phase_changes_only_its_own_parameters_from_its_own_cases(tmp_path):
    class Spy(segwright.Plugin):
        def before_update(self, loop, scale):
            now = {name: p.detach().clone() for name, p in loop.model.named_parameters()}
            seen.append(now)

        def after_step(self, loop, report):
            self.before_update(loop, 1)
            for name, update in report.updates.items():
                cases.setdefault(name, set()).update(update.cases)
            return segwright.Stop("enough") if loop.step == 4 else None

    def changed(index):
        return {name.startswith("alphas.") for name, p in seen[index].items() if not p.equal(seen[index + 1][name])}

    seen, cases, data = [], {}, toy.pictures(tmp_path / "data")
    settings = {"network.widths": [4, 4, 4], "patch": 16, "search.warmup": 0, "search.nodes": 1, "validation.times": 60}
    segwright.train(data, tmp_path / "run", steps=60, methods="search", settings=settings, plugins=[Spy()], quiet=True)
    assert [changed(index) for index in range(3)] == [{True}, {False}, set()]  # the third is across a validation
    assert len(cases["architecture"]) == len(cases["search"]) == 2
    assert not cases["architecture"] & cases["search"]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"down": [[["identity", 0]]], "up": [[["conv", 1]]]}, "not identity"),
        ({"down": [[["conv", 2]]], "up": [[["conv", 1]]]}, "sources 0 to 1"),
        ({"down": [[["conv", 0]]]}, "same number of nodes"),
    ],
)
def test_cells_that_cannot_be_built_are_refused(toy_data, tmp_path, cells, words):
    with pytest.raises(segwright.InputError, match=words):
        segwright.train(toy_data, tmp_path / "run", steps=1, settings={"cells": cells}, quiet=True)


def test_a_heavy_cost_weight_finds_the_cheapest_candidates(tmp_path):
    settings = {"network.widths": [4, 4, 4], "patch": 16, "search.nodes": 1, "search.cost_weight": 100}
    model = segwright.train(toy.pictures(tmp_path), tmp_path / "run", steps=60, methods="search", settings=settings)
    cells = model.preprocessor.plan.cells
    assert {name for name, _ in cells.down[0]} <= {"average-pool", "max-pool"}
    assert cells.up[0][0] == ("identity", 0)
