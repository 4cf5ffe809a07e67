"""The methods' worked checks."""

from types import SimpleNamespace

import numpy as np
import pytest
import rig
import torch
from pydantic import ValidationError
from torch import nn

from segwright import InputError
from segwright.engine.budget import pace_by_steps
from segwright.engine.loop import Loop
from segwright.engine.protocols import Report
from segwright.engine.terms import Term, ratio
from segwright.losses.dice_ce import LossConfig, dice_and_cross_entropy
from segwright.methods.auxiliary_outputs import AuxiliaryOutputs
from segwright.methods.base import Setup
from segwright.methods.cutmix import Cutmix, cut_box
from segwright.methods.early_stopping import EarlyStopping
from segwright.methods.ema import Ema
from segwright.methods.mixup import Mixup
from segwright.methods.plateau import Plateau
from segwright.methods.swa import Swa
from segwright.sampling.batch import Batch, Target

RNG = np.random.default_rng(0)


def batch_of(value, shape=(1, 1)):
    truth = torch.eye(2)[value].view(1, 2, 1, 1).expand(1, 2, *shape)
    return Batch({"image": torch.full((1, 1, *shape), float(value))}, {"y": Target(truth, torch.ones(1, 1, *shape))})


def plugin_of(method, network=None, **parts):
    return method.applied(Setup(network or nn.Identity(), None, **parts)).plugins[0]


def validated(loss, lr=1.0):
    update = SimpleNamespace(names=["dice"], lr=lr, dropped=False, loss=2 * loss, terms={"dice": loss})
    return Report({"main": update}, 0, {"validation": {"loss": loss, "pseudo_dice": -loss, "terms": {"dice": loss}}})


@pytest.mark.parametrize(("drawn", "share"), [(0.05, 0.3), (0.5, 0.5), (0.9, 0.7)])
def test_mixup_keeps_its_share_from_the_ends(drawn, share):
    (own, mixed), (other, _) = Mixup().mix(batch_of(1), batch_of(0), drawn, RNG)
    assert (own, other, mixed.inputs["image"].item()) == pytest.approx((share, 1 - share, share))


def test_the_worked_mixup_loss():
    def criterion(outputs, batch):
        return dice_and_cross_entropy(outputs[0], batch.targets["y"], LossConfig(), regions=False)

    setup = Mixup().applied(Setup(lambda _: torch.tensor([0.8, 0.2]).log().view(1, 2, 1, 1), criterion))
    batch = batch_of(0)
    terms = setup.terms(Batch(batch.inputs, batch.targets, extras={"mixup": Mixup().mix(batch, batch_of(1), 0.3, RNG)}))
    assert list(terms) == ["cross_entropy", "dice", "mixup_loss"]
    assert terms["mixup_loss"].value(terms["mixup_loss"].sums).item() == pytest.approx(1.193550, abs=1e-6)
    assert Mixup(alpha=0).applied(setup) is setup


def test_cutmix_pastes_one_box_into_image_and_labels_and_leaves_the_batch_alone():
    own, corner = batch_of(0, (4, 8)), SimpleNamespace(integers=lambda top: 4 if top == 5 else 0)
    ((_, mixed),) = Cutmix().mix(own, batch_of(1, (4, 8)), 0.75, corner)
    assert mixed.inputs["image"].sum() == mixed.inputs["image"][0, 0, :2, 4:].sum() == 8
    assert torch.equal(mixed.targets["y"].values[:, 1:], mixed.inputs["image"])
    assert own.inputs["image"].sum() == own.targets["y"].values[:, 1].sum() == 0
    assert [cut_box((8, 8, 8), share, RNG).shape for share in (0.875, 1)] == [(4, 4, 4), (0, 0, 0)]


@pytest.mark.parametrize("kind", [tuple, lambda heads: dict(enumerate(heads))])
def test_auxiliary_outputs_are_weighted_as_given(kind):
    class Heads(nn.Module):
        def forward(self, x):
            return kind([x + 1, x + 2, x + 3])

    plain = Setup(Heads(), lambda outputs, _: {"a": Term(torch.stack([outputs[0].sum(), torch.tensor(1)]), ratio)})
    terms = AuxiliaryOutputs().applied(plain).terms(batch_of(0))
    assert [term.weight * term.value(term.sums).item() for term in terms.values()] == pytest.approx([0.7, 0.4, 0.3])
    with pytest.raises(InputError, match="2 numbers, but the network gives 3"):
        AuxiliaryOutputs(weights=(1, 1)).applied(plain).terms(batch_of(0))


def rates_after(values, **config):
    plugin, rates, loop = plugin_of(Plateau(patience=2, **config)), [1.0], SimpleNamespace(step=1)
    for value in values:
        plugin.after_step(loop, validated(value, rates[-1]))
        rates.append(plugin.rate(loop, 1, 1))
    return rates[1:]


@pytest.mark.parametrize("monitor", ["pseudo_dice", "loss", "dice", "train.loss", "train.dice"])
def test_the_worked_plateaus(monitor):
    assert rates_after([1] * 9, cooldown=2, monitor=monitor) == [1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125]
    for smoothing, first_cut in ((5, 11), (1, 7)):
        assert rates_after([5, 4, 3, 2, *[1] * 9], smoothing=smoothing, monitor=monitor).index(0.5) + 1 == first_cut
    assert rates_after([1] * 20, floor=0.3, monitor=monitor)[-1] == 0.3


def test_a_plateau_needs_a_known_name_and_a_direction():
    with pytest.raises(InputError, match="nothing is called accuracy"):
        rates_after([1], monitor="accuracy")
    with pytest.raises(InputError, match="which way"):
        plugin_of(Plateau(monitor="accuracy"), metrics=("accuracy",))


def test_early_stopping_goes_back_to_the_best():
    loop = SimpleNamespace(model=nn.Linear(1, 1), step=0, progress=0)
    plugin, stops = plugin_of(EarlyStopping(patience=2)), []
    for loop.step, loss in enumerate([3, 1, 2, 2]):
        loop.model.weight.data.fill_(loop.step)
        stops.append(bool(plugin.after_step(loop, validated(loss))))
    plugin.finish(loop)
    assert (stops, loop.model.weight.item()) == ([False, False, False, True], 1)


def averaged(method, weights):
    loop, plugin = SimpleNamespace(model=nn.Linear(1, 1)), plugin_of(method)
    for update, weight in enumerate(weights):
        loop.step, loop.progress = update, update / len(weights)
        plugin.before_step(loop)
        loop.model.weight.data.fill_(weight)
        loop.step += 1
        plugin.after_step(loop, None)
    nn.Linear(1, 1).load_state_dict(plugin.tensors)
    return plugin.tensors["weight"].item()


def test_the_worked_averages():
    assert averaged(Swa(start=0, period=1), [1, 2, 6]) == 3
    assert averaged(Swa(start=0.5), range(50)) == (30 + 40) / 2
    assert averaged(Ema(decay=0.1), [1, 2, 6]) == pytest.approx(0.1 * 1.9 + 0.9 * 6)
    with pytest.raises(ValidationError):
        Swa(start=1)


def test_swa_settles_on_its_own_rate_and_measures_batch_norm_anew():
    network, watch = nn.Sequential(nn.BatchNorm2d(1), nn.Conv2d(1, 2, 1)), rig.Watch()

    def batch(step, *_):
        return Batch({"image": torch.full((1, 1, 2, 2), 1.0 + 2 * step)}, batch_of(0, (2, 2)).targets)

    loop = Loop(
        network,
        [rig.phase(SimpleNamespace(batch=batch))],
        [plugin_of(Swa(start=0.25, refresh_batches=2), network), watch],
    )
    loop.run(pace_by_steps(40))
    rates = [report.updates["main"].lr for report in watch.reports]
    assert rates[10] > rates[15] > rates[20]
    assert rates[20:] == pytest.approx([0.05 * 0.01] * 20)
    loop.finish()
    assert (network[0].running_mean.item(), network[0].momentum, network[0].training) == (2, 0.1, True)
