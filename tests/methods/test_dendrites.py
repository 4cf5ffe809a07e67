"""The worked checks of dendrite growth, and the choice of modules."""

import pytest
import rig
import torch
from torch import nn

from segwright import InputError, Plugin
from segwright.engine.budget import pace_by_steps
from segwright.engine.loop import Loop
from segwright.methods.base import Setup
from segwright.methods.dendrites import Dendrites, is_gain
from segwright.networks.cells import build_operation
from segwright.networks.dendrites import Site, find_sites, grow_dendrites, select_modules
from segwright.networks.structure import apply_structure
from segwright.networks.unet import UNet, UNetConfig, unet_cost

CONFIG = UNetConfig(
    widths=(4, 8), kernels=((3, 3),) * 2, strides=((1, 1), (2, 2)), encoder_blocks=(1, 2), decoder_blocks=(1,)
)


def size(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_growth_changes_no_output_and_only_the_gates_learn_at_first():
    network, x = UNet(CONFIG, 1, 2).eval(), torch.randn(2, 1, 8, 8)
    before = network(x)
    widths = {"encoder.0.0": 4, "encoder.1.1": 8, "up.0": 4, "head": 2}
    after = grow_dendrites(network, tuple(Site(name=n, channels=c, count=2) for n, c in widths.items())).eval()(x)
    after.square().sum().backward()
    assert after.equal(before)
    for name, parameter in network.dendrites.named_parameters():
        assert parameter.grad.any() == (".gates." in name), name


def test_two_dendrites_by_hand():
    network = nn.Sequential(nn.Linear(1, 1))
    values = {"0.bias": 2, "branches.1.bias": 1, "gates.0": 0.5, "gates.1": -1, "links.1.0": 2}
    for count, wanted in ((1, 2.25), (2, 1.369203)):
        grow_dendrites(network, (Site(name="0", channels=1, axis=-1, count=count),))
        for name, parameter in network.named_parameters():
            parameter.data.fill_(values.get(name.removeprefix("dendrites.on-0."), 0))
        assert network(torch.zeros(1, 1)).item() == pytest.approx(wanted, abs=1e-6)


def test_what_each_dendrite_costs():
    network = nn.Sequential(nn.Conv2d(2, 4, 3))
    assert [size(grow_dendrites(network, (Site(name="0", channels=4, count=n),))) for n in (0, 1, 2, 0)] == [
        76,
        156,
        240,
        76,
    ]


def test_a_gain_needs_a_margin_whatever_the_sign():
    assert [is_gain(score, 0.8, 0) for score in (0.8005, 0.801)] == [False, True]
    assert [is_gain(score, -0.8, 0) for score in (-0.8005, -0.7995, -0.799)] == [False, False, True]
    assert [is_gain(0.8001, 0.8, 1), is_gain(0.80002, 0.8, 2), is_gain(-5, None, 0)] == [True, True, True]


class Scripted(Plugin):
    def __init__(self, scores):
        super().__init__()
        self.scores, self.began, self.ended, self.rates, self.momenta = iter(scores), [], [], [], []

    def before_step(self, loop):
        self.began.append((loop.model[0].weight.detach().clone(), size(loop.model)))
        self.momenta.append(len(loop.phases[0].optimizer.state))

    def after_step(self, loop, report):
        report.measured["validation"] = {"pseudo_dice": (score := next(self.scores)), "loss": score, "terms": {}}
        self.ended.append(loop.model[0].weight.detach().clone())
        self.rates.append(report.updates["main"].lr)


def scripted_run(scores, **settings):
    network, script = rig.network(), Scripted(scores)
    setup = Dendrites(patience=2, **settings).applied(Setup(network, None, validations=100))
    loop = Loop(network, [rig.phase()], [script, *setup.plugins], reshape=apply_structure)
    stop = loop.run(pace_by_steps(100))
    loop.finish()
    return loop, script, stop


def test_a_stall_grows_from_the_best_weights_and_two_failures_end_the_run():
    loop, script, stop = scripted_run([0.5] + [0.6] * 20)
    plain = size(rig.network())
    assert [count > plain for _, count in script.began] == [False] * 4 + [True] * 6
    assert script.began[4][0].equal(script.ended[1])
    assert (script.rates[4], script.momenta[4]) == (script.rates[0], 0)
    assert (stop.reason, size(loop.model)) == ("two cycles in a row brought no gain", plain)
    assert loop.model[0].weight.equal(script.ended[1])


def test_a_cycle_that_wins_keeps_its_dendrites():
    loop, script, _ = scripted_run([0.5, 0.5, 0.5, 0.7] + [0.6] * 20)
    assert [edit["structure"]["grown"][0]["count"] for edit in loop.edits] == [1, 2, 2, 1]
    assert size(loop.model) == script.began[3][1]


@pytest.mark.parametrize(("settings", "steps"), [({"most": 1}, 6), ({"most_parameters": 400}, 3), ({"most": 0}, 3)])
def test_limits_end_the_growth(settings, steps):
    loop, _, stop = scripted_run([0.5, 0.5, 0.5] + [0.7] * 20, **settings)
    assert (loop.step, stop.reason) == (steps, f"dendrites.{next(iter(settings))} is reached")


def test_a_score_of_zero_is_no_stall():
    loop, _, _ = scripted_run([0.0] * 12 + [0.6] * 20)
    assert loop.edits[0]["step"] == 15


def test_an_error_of_zero_is_a_best_to_keep():
    loop, script, _ = scripted_run([0.5, 0.0] + [0.3] * 20, monitor="loss")
    assert loop.model[0].weight.equal(script.ended[1])


def test_the_last_cycle_that_a_limit_allows_gets_the_rest_of_the_budget():
    loop, _, stop = scripted_run([n / 200 for n in range(1, 101)], longest=10, most_parameters=10)
    assert (loop.step, stop) == (100, None)


def test_the_control_restarts_without_growing():
    loop, script, _ = scripted_run([0.5] + [0.6] * 20, grow=False)
    assert (loop.edits, script.momenta[4]) == ([], 0)
    assert script.began[4][0].equal(script.ended[1])


def test_modules_are_chosen_by_type_or_name_and_keep_their_norms():
    network = UNet(CONFIG.model_copy(update={"mobile": True}), 1, 2)
    assert select_modules(network, ["InvertedResidual", "decoder", "up", "head"], []) == [
        *("encoder.1.0", "encoder.1.1", "up.0", "decoder.0.0", "head")
    ]
    assert select_modules(network, ["conv2d"], ["encoder.1", "head"]) == ["encoder.0.0", "decoder.0.0"]
    with pytest.raises(InputError, match="no module stem"):
        select_modules(network, [], ["stem"])


def test_a_users_part_called_dendrites_is_not_replaced():
    assert select_modules(nn.ModuleDict({"dendrites_head": nn.Conv2d(1, 2, 1)}), [], []) == ["dendrites_head"]
    with pytest.raises(InputError, match="Rename that part"):
        select_modules(nn.ModuleDict({"dendrites": nn.Conv2d(1, 2, 1)}), [], [])


def test_a_gate_of_linear_layers_has_its_channels_first_and_a_perceptron_last():
    network = nn.Sequential(build_operation("excitation", "normal", 8, (3, 3), (2, 2))[0], nn.Linear(5, 7))
    sites = find_sites(network, ["0", "1"], lambda: network(torch.ones(2, 8, 6, 5)))
    assert [(site.axis, site.channels) for site in sites] == [(1, 8), (-1, 7)]


def test_the_mobile_networks_cost_is_counted():
    config = CONFIG.model_copy(update={"mobile": True})
    kernels = sum(p.numel() for p in UNet(config, 1, 2).parameters() if p.ndim > 1)
    assert unet_cost(config, 1, 2, (8, 8)).parameters == kernels
