import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from segwright.networks.cost import cost_of
from segwright.networks.unet import ConvBlock, UNet, UNetConfig

FLAT = {"kernels": [(3, 3)] * 3, "strides": [(1, 1), (2, 2), (2, 1)]}
THICK = {"kernels": [(1, 3, 3), (3, 3, 3), (3, 3, 3)], "strides": [(1, 1, 1), (1, 2, 2), (2, 2, 2)]}
BODIES = [{}, {"skips": "concatenate", "norm": "instance"}, {"residual": True, "skips": "concatenate"}]


@pytest.fixture(params=[axes | body for axes in (FLAT, THICK) for body in BODIES])
def config(request):
    return UNetConfig(widths=(4, 8, 8), encoder_blocks=(1, 2, 2), decoder_blocks=(1, 2), **request.param)


def test_the_counted_cost_is_what_torch_counts(config):
    network, patch = UNet(config, 2, 3), (8, 8, 12)[-len(config.divisor) :]
    with FlopCounterMode(display=False) as counter:
        assert network(torch.zeros(1, 2, *patch)).shape == (1, 3, *patch)
    cost = cost_of(config, 2, 3, patch)
    assert cost.flops == counter.get_total_flops()
    assert cost.parameters == sum(p.numel() for p in network.parameters() if p.ndim > 1)


def test_folding_the_norms_changes_no_output(config):
    torch.manual_seed(0)
    network, x = UNet(config, 1, 2), torch.randn(2, 1, *(8, 8, 12)[-len(config.divisor) :])
    network(3 * x + 1)  # moves the running statistics
    expected = network.eval()(x)
    network.fold_norms()
    assert not any("running_mean" in name for name in network.state_dict())
    torch.testing.assert_close(network(x), expected, atol=1e-4, rtol=0)


def test_instance_norm_stays_exact_on_a_large_flat_channels_last_patch():
    x = torch.full((1, 4, 96, 96, 96), 30.0)
    x[..., :20, :20, :20] += torch.randn(4, 20, 20, 20, generator=torch.Generator().manual_seed(0))
    norm = ConvBlock(4, 4, (1, 1, 1), (1, 1, 1), "instance").norm
    assert norm(x.to(memory_format=torch.channels_last_3d)).double().std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("depth", "dtype"), [(2, torch.float32), (3, torch.bfloat16)])
def test_an_input_thinner_than_the_kernel_is_kept_from_bfloat16(depth, dtype):
    block, seen = ConvBlock(4, 4, (3, 3, 3), (1, 1, 1), "batch"), []
    block.conv.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert block(torch.ones(2, 4, depth, 4, 4, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert seen == [dtype]
