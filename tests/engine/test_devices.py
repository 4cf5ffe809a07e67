"""Choosing a device, and the parts of a GPU's path that a CPU can take. `tests/devices` has the rest."""

import pytest
import rig
import torch

from segwright.engine.budget import pace_by_steps
from segwright.engine.hardware import channels_last, move_network
from segwright.errors import TrainingError


def test_running_ahead_gives_the_same_weights():
    waiting, ahead = rig.loop(optimizer="muon"), rig.loop(optimizer="muon")
    ahead.runs_ahead = True
    for loop in (waiting, ahead):
        loop.run(pace_by_steps(5))
    assert torch.equal(rig.weights(ahead.model), rig.weights(waiting.model))


@pytest.mark.parametrize(("steps", "saves"), [(10, False), (3, False), (10, True)])
def test_running_ahead_names_the_step_of_a_nan_and_never_saves_it(steps, saves):
    class Saver(rig.Watch):
        def after_step(self, loop, report):
            if saves:
                assert all(tensor.isfinite().all() for tensor in loop.snapshot().tensors.values())

    loop = rig.loop(plugins=[Saver()], stream=rig.Noise(poisoned=5))
    loop.runs_ahead = True
    with pytest.raises(TrainingError, match=r"step 3 .*sample4, sample5"):
        loop.run(pace_by_steps(steps))


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("channels", [1, 3, 4, 12, 16])
def test_a_strided_pointwise_kernel_on_few_channels_gets_its_true_gradient(dims, channels):
    torch.manual_seed(0)
    layer = (torch.nn.Conv2d, torch.nn.Conv3d)[dims - 2](channels, 8, 1, 2)
    x, cpu = torch.randn(4, channels, *[20] * dims), torch.device("cpu")
    (expected,) = torch.autograd.grad(layer.double()(x.double()).square().mean(), layer.weight)
    y = move_network(move_network(layer.float(), cpu), cpu)(channels_last(x))
    assert y.is_contiguous() == (channels < 16)
    torch.testing.assert_close(torch.autograd.grad(y.square().mean(), layer.weight)[0], expected.float())
    with torch.no_grad():  # nothing is copied for a prediction
        assert not layer(channels_last(x)).is_contiguous()
