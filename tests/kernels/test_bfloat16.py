"""Shapes at which oneDNN's bfloat16 crashes or gives wrong gradients on a CPU with AMX."""

import pytest
import torch

from segwright.engine.hardware import channels_last, move_network
from segwright.kernels import layers


@pytest.mark.parametrize("module", [layers, torch.nn])
@pytest.mark.parametrize(
    ("kind", "shape", "channels", "kernel", "stride"),
    [
        ("Conv3d", (1, 96, 96), 16, (1, 3, 3), 1),
        ("Conv3d", (2, 64, 64), 32, (1, 3, 3), 1),
        ("Conv3d", (2, 160, 160), 16, (1, 1, 1), 1),
        ("Conv3d", (3, 48, 48), 64, (3, 3, 3), 1),
        ("Conv3d", (4, 128, 128), 16, (3, 3, 3), (1, 2, 2)),
        ("ConvTranspose3d", (2, 96, 96), 16, (1, 2, 2), (1, 2, 2)),
        ("ConvTranspose3d", (2, 96, 96), 16, (2, 2, 2), 2),
    ],
)
def test_gradients_of_large_planes_are_right(module, kind, shape, channels, kernel, stride):
    torch.manual_seed(0)
    padding = tuple((taps - 1) // 2 for taps in kernel)
    layer = move_network(getattr(module, kind)(channels, channels, kernel, stride, padding), torch.device("cpu"))
    x = channels_last(torch.randn(2, channels, *shape)).requires_grad_()
    expected = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(x)
    gradient = torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, [x, layer.weight], gradient.to(y.dtype))) for y in (expected, found)]
    assert found.dtype == torch.bfloat16
    for exact, rounded in zip(*results, strict=True):
        assert (exact - rounded).norm() < 0.02 * exact.norm()
