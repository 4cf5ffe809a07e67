from types import SimpleNamespace

import pytest
import rig
import torch
from torch import nn

from segwright import InputError
from segwright.engine.budget import pace_by_steps
from segwright.engine.loop import Loop
from segwright.engine.optimizers import LossScale
from segwright.engine.terms import Term
from segwright.methods.base import Setup
from segwright.methods.gradient_monitor import GradientMonitor
from segwright.sampling.batch import Batch

STREAM = SimpleNamespace(batch=lambda *_: Batch({"x": torch.tensor([1.0, -3.0])}, {}))


class TwoHeads(nn.Module):
    """Registered in another order than it runs."""

    def __init__(self):
        super().__init__()
        self.left, self.middle, self.right, self.unused, self.stem = (nn.Linear(2, 2) for _ in range(5))

    def forward(self, x):
        x = self.stem(x).relu_() + 1
        return self.right(x).sum() + self.left(self.middle(x)).sum()


def watched(model, **config):
    watch, (monitor,) = rig.Watch(), GradientMonitor(**config).applied(Setup(model, None)).plugins
    phase = rig.phase(STREAM, lambda model, batch: {"y": Term(model(batch.inputs["x"]), torch.sum)})
    return Loop(model, [phase], [monitor, watch]), watch.reports


@pytest.mark.parametrize("scale", [None, LossScale(1024.0)])
def test_the_mean_gradient_is_the_true_one_at_any_loss_scale(scale):
    loop, reports = watched(nn.Sequential(nn.Linear(2, 1)))
    loop.loss_scales = {"main": scale} if scale else {}
    loop.run(pace_by_steps(1))
    assert reports[0].measured["gradients"] == {"0": 2.0}
    assert reports[0].histograms["gradients/0"].tolist() == [1, 3]


def test_two_heads_give_three_entries_and_no_gradient_is_missing(caplog):
    caplog.set_level("INFO")
    loop, reports = watched(TwoHeads(), layers=["unused"])
    loop.run(pace_by_steps(1))
    found = reports[0].measured["gradients"]
    assert {name: mean is None for name, mean in found.items()} == {
        "stem": False,
        "right": False,
        "left": False,
        "unused": True,
    }
    assert "unused missing" in caplog.text


def test_a_layer_whose_output_is_a_view_that_changes_in_place_is_not_taken_for_the_last():
    class Turned(nn.Linear):
        def forward(self, x):
            return super().forward(x)[None]

    loop, reports = watched(nn.Sequential(nn.Linear(2, 2), Turned(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 1)))
    loop.run(pace_by_steps(1))
    assert list(reports[0].measured["gradients"]) == ["0", "3"]


def test_the_layers_are_found_again_when_the_model_changes():
    loop, reports = watched(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), every=1)
    loop.run(pace_by_steps(1))
    loop.model.append(nn.Linear(2, 1))
    loop.run(pace_by_steps(2))
    assert [list(report.measured["gradients"]) for report in reports] == [["0", "1"], ["0", "2"]]


def test_an_unknown_layer_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"no layer neck.*stem"):
        watched(TwoHeads(), layers=["neck"])
