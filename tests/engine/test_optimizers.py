import copy

import pytest
import rig
import torch
from torch import nn

from segwright.engine.hardware import move_network
from segwright.engine.optimizers import Optimizer, OptimizerConfig


def give_gradients(model, seed):
    source = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape, generator=source))


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("adamw", lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.05)),
        ("adam", lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.05)),
        ("sgd", lambda p: torch.optim.SGD(p, 0.01, 0.9, weight_decay=0.05, nesterov=True)),
    ],
)
def test_adam_adamw_and_sgd_are_pytorchs(name, theirs):
    model, reference = rig.network(), rig.network()
    optimizer, oracle = Optimizer(OptimizerConfig(name=name)), theirs(reference.parameters())
    for step in range(5):
        give_gradients(model, step)
        give_gradients(reference, step)
        optimizer.step(dict(model.named_parameters()), 0.01)
        oracle.step()
    torch.testing.assert_close(rig.weights(model), rig.weights(reference), atol=1e-6, rtol=0)


@pytest.mark.parametrize("layer", [nn.Conv3d(8, 16, 3), nn.Conv2d(4, 32, 1), nn.ConvTranspose2d(16, 8, 2)])
def test_muon_is_newton_schulz_on_the_kernel_as_a_matrix(layer):
    layer = move_network(layer, torch.device("cpu"))
    before = copy.deepcopy(layer)
    give_gradients(layer, 0)
    x = layer.weight.grad.flatten(1).double()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    Optimizer(OptimizerConfig(weight_decay=0)).step(dict(layer.named_parameters()), 1.0)
    torch.testing.assert_close((before.weight - layer.weight).flatten(1).double(), x, atol=1e-3, rtol=0)


def test_state_follows_names_when_the_network_grows():
    model, optimizer = rig.network(), Optimizer(OptimizerConfig(name="adamw"))
    for step in range(2):
        give_gradients(model, step)
        optimizer.step(dict(model.named_parameters()), 0.01)
        model.add_module(f"grown{step}", nn.Conv2d(2, 2, 1))
    assert (optimizer.state["count/0.weight"], optimizer.state["count/grown0.weight"]) == (2, 1)
