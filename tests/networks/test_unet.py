import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from segwright.engine.hardware import move_network
from segwright.networks.architecture import Architecture, Head
from segwright.networks.blocks import ConvBlock, Style
from segwright.networks.freezing import freeze as freeze_network
from segwright.networks.unet import UNet, UNetConfig, unet_cost

FLAT = {"kernels": [(3, 3)] * 3, "strides": [(1, 1), (2, 2), (2, 1)]}
THICK = {"kernels": [(1, 3, 3), (3, 3, 3), (3, 3, 3)], "strides": [(1, 1, 1), (1, 2, 2), (2, 2, 2)]}
BODIES = [
    {},
    {"skips": "concatenate", "norm": "instance", "bias": True, "leak": 0.01},
    {"residual": True, "skips": "concatenate"},
]


@pytest.fixture(params=[axes | body for axes in (FLAT, THICK) for body in BODIES])
def config(request):
    return UNetConfig(widths=(4, 8, 8), encoder_blocks=(1, 2, 2), decoder_blocks=(1, 2), **request.param)


def test_the_counted_cost_is_what_torch_counts(config):
    network, patch = UNet(config, 2, 3), (8, 8, 12)[-len(config.divisor) :]
    with FlopCounterMode(display=False) as counter:
        assert network(torch.zeros(1, 2, *patch)).shape == (1, 3, *patch)
    cost = unet_cost(config, 2, 3, patch)
    assert cost.flops == counter.get_total_flops()
    assert cost.parameters == sum(p.numel() for p in network.parameters() if p.ndim > 1)


def test_freezing_changes_no_output(config):
    torch.manual_seed(0)
    network, x = UNet(config, 1, 2), torch.randn(2, 1, *(8, 8, 12)[-len(config.divisor) :])
    network(3 * x + 1)  # moves the running statistics
    architecture = Architecture(network=config, channels=1, head=Head(2))
    quick = freeze_network(architecture.load(network.state_dict()), torch.device("cpu"), "fp32")
    half = freeze_network(architecture.load(network.state_dict()), torch.device("cpu"), "bf16")
    assert not any("running_mean" in name for name in quick.state_dict())
    expected = network.eval()(x)
    torch.testing.assert_close(quick(x), expected, atol=1e-4, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(half(x).float(), expected, atol=0.1, rtol=0)
        assert network.train()(x).dtype == torch.bfloat16


@pytest.mark.parametrize("freeze", [False, True])
def test_instance_norm_stays_exact_on_a_large_flat_channels_last_patch(freeze):
    x = torch.full((1, 4, 96, 96, 96), 30.0)
    x[..., :20, :20, :20] += torch.randn(4, 20, 20, 20, generator=torch.Generator().manual_seed(0))
    shape = {"kernels": [(1, 1, 1)], "strides": [(1, 1, 1)], "encoder_blocks": [1], "decoder_blocks": []}
    network = UNet(UNetConfig(widths=[4], norm="instance", **shape), 1, 1)
    network = freeze_network(network.eval().requires_grad_(False), torch.device("cpu"), "bf16") if freeze else network
    normal = network.encoder[0][0].norm(x.to(memory_format=torch.channels_last_3d)).double()
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize(("depth", "exact"), [(2, True), (3, False)])
def test_an_input_thinner_than_the_kernel_is_kept_from_bfloat16(depth, exact):
    torch.manual_seed(0)
    block, x = ConvBlock(4, 4, (3, 3, 3), (1, 1, 1), Style("batch"), act=False), torch.randn(2, 4, depth, 4, 4)
    block.norm = torch.nn.Identity()
    expected = block(x).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(block(x), expected) == exact


@pytest.mark.parametrize("layer_type", [torch.nn.Conv3d, torch.nn.ConvTranspose3d])
@pytest.mark.parametrize(("depth", "exact"), [(2, True), (3, False)])
def test_so_is_that_of_a_layer_of_the_users_network(layer_type, depth, exact):
    torch.manual_seed(0)
    layer = move_network(layer_type(4, 4, 3, padding=1), torch.device("cpu"))
    x = torch.randn(2, 4, depth, 4, 4)
    expected = layer(x).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), expected) == exact
