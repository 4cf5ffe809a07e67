"""Where the kernels run in a network, and that nothing stored depends on them."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import leaky_relu

from segwright.engine import hardware
from segwright.engine.devices import describe_device
from segwright.engine.hardware import channels_last, fastest_precision, move_network
from segwright.kernels import library
from segwright.kernels.layers import Conv2d, Conv3d, ConvTranspose3d, apply_convolution, choose_kernel
from segwright.networks.freezing import freeze
from segwright.networks.unet import UNet, UNetConfig

pytestmark = pytest.mark.usefixtures("installed")
CPU = torch.device("cpu")
STAGES = {"widths": [16, 32], "encoder_blocks": [1, 2], "decoder_blocks": [2]}
NETWORKS = {
    "lean": {"kernels": [(1, 3, 3), (3, 3, 3)], "strides": [(1, 1, 1), (1, 2, 2)]},
    "nnunet": {"kernels": [(3, 3, 3)] * 2, "strides": [(1, 1, 1), (2, 2, 2)], "skips": "concatenate"}
    | {"norm": "instance", "leak": 0.01},
    "residual": {"kernels": [(3, 3)] * 2, "strides": [(1, 1), (2, 2)], "skips": "concatenate", "residual": True},
}


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that run."""
    names = []
    launch = library.launch
    monkeypatch.setattr(library, "launch", lambda name, *job: (names.append(name), launch(name, *job)))
    return names


@pytest.fixture(params=NETWORKS)
def network(request):
    torch.manual_seed(0)
    return move_network(UNet(UNetConfig(**STAGES, **NETWORKS[request.param]), 2, 3), CPU)


def make_input(network, samples=2):
    return channels_last(torch.randn(samples, 2, *(12, 16, 24)[-len(network.config.divisor) :]))


def compute_gradients(network, x):
    return torch.autograd.grad(network(x).square().mean(), list(network.parameters()))


def test_a_network_trains_as_in_double_precision(network, launches):
    x = make_input(network)
    exact = copy.deepcopy(network).double()
    for found, expected in zip(compute_gradients(network, x), compute_gradients(exact, x.double()), strict=True):
        assert (found - expected).norm() < 5e-3 * expected.norm()  # a few voxels lie at an activation's kink
    assert {"winograd_convolve", "direct_convolve", "direct_weight_gradient", "norm_input_gradient"} <= set(launches)
    torch.testing.assert_close(network.state_dict(), exact.state_dict(), check_dtype=False, atol=1e-5, rtol=1e-5)


def test_a_penalty_on_the_gradient_can_be_differentiated(network):
    def differentiate_penalty(network, x):
        (gradient,) = torch.autograd.grad(network(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), network.up[0].weight)[0]

    x = make_input(network)
    expected = differentiate_penalty(copy.deepcopy(network).double(), x.double())
    assert (differentiate_penalty(network, x) - expected).norm() < 1e-2 * expected.norm()


def test_watching_the_convolutions_changes_no_bit(network):
    x = make_input(network)
    expected = compute_gradients(network, x)
    layers = [layer for layer in network.modules() if hasattr(layer, "transposed")]
    seen = []
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: seen.append(layer))
    assert all(map(torch.equal, compute_gradients(network, x), expected))
    assert set(seen) == set(layers)


def test_a_frozen_network_predicts_the_same_whatever_the_batch_and_the_threads(network, launches, monkeypatch):
    x = make_input(network, 3)
    network(x)  # moves the running statistics
    exact = copy.deepcopy(network).double().eval()(x.double())
    frozen = freeze(network.eval().requires_grad_(False), CPU, "fp32")
    launches.clear()
    with torch.inference_mode():
        together = frozen(x)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
        alone = frozen(x[1:2])
    assert "winograd_convolve" in launches
    torch.testing.assert_close(together.double(), exact, atol=1e-4, rtol=0)
    torch.testing.assert_close(alone, together[1:2], atol=0 if x.ndim == 5 else 1e-5, rtol=0)  # 2D has PyTorch's layers


@pytest.mark.filterwarnings("ignore")
def test_traces_and_exported_graphs_hold_pytorchs_operators(network, launches):
    network.eval()
    x, other = make_input(network, 4).chunk(2)
    graphs = [torch.jit.trace(network, x, check_trace=False), torch.export.export(network, (x,)).module()]
    assert not launches
    for graph in graphs:
        torch.testing.assert_close(graph(other), network(other), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layer", "size", "method"),
    [
        (Conv3d(32, 32, 3, padding=1), (20, 20, 20), "winograd"),
        (Conv3d(24, 40, (1, 3, 3), padding=(0, 1, 1)), (3, 30, 30), "winograd"),
        (Conv3d(1, 32, 3, padding=1), (20, 20, 20), "direct"),
        (Conv3d(32, 32, 3, padding=1), (1, 20, 20), "direct"),
        (Conv3d(32, 32, (3, 3, 1), padding=(1, 1, 0)), (20, 20, 20), "direct"),
        (Conv3d(16, 32, 3, 2, 1), (20, 20, 20), "direct"),
        (ConvTranspose3d(32, 16, 3, 2, 1, 1), (6, 6, 6), "direct"),
        (Conv3d(32, 32, 3, padding=1), (3, 3, 3), "pytorch"),
        (Conv2d(32, 32, 3, padding=2, dilation=2), (30, 30), "pytorch"),
        (Conv2d(32, 32, 3, padding=1, groups=2), (30, 30), "pytorch"),
        (Conv2d(32, 32, 3, padding=1, padding_mode="reflect"), (30, 30), "pytorch"),
    ],
)
def test_the_shapes_choose_the_method(layer, size, method):
    x = torch.randn(1, layer.in_channels, *size)
    chosen = choose_kernel(layer, x, x.shape)
    assert method == ("pytorch" if chosen is None else "winograd" if chosen.uses_winograd else "direct")
    exact = leaky_relu(copy.deepcopy(layer).double()(x.double()), 0.1)
    torch.testing.assert_close(apply_convolution(layer, x, slope=0.1).double(), exact, atol=1e-4, rtol=0)


def test_a_wrong_input_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="to have 32 channels"):
        Conv2d(32, 32, 3, padding=1)(torch.zeros(1, 16, 30, 30))


def test_nan_is_not_lost_in_an_activation(network):
    x = make_input(network)
    x[0, 0, 3, 3] = torch.nan
    assert network(x).isnan().any()
    with torch.no_grad():
        assert freeze(network.eval(), CPU, "fp32")(x).isnan().any()


def test_without_the_library_a_network_gives_the_same_and_the_device_line_says_so(network, monkeypatch):
    x = make_input(network)
    expected = network(x)
    assert f"{library.find_instruction_set()} kernels" in describe_device(CPU)
    for module in (library, hardware):
        monkeypatch.setattr(module, "load_library", lambda: None)
    torch.testing.assert_close(network(x), expected, atol=1e-4, rtol=0)
    assert "C compiler" in describe_device(CPU)


def test_a_library_that_cannot_be_loaded_counts_as_absent(monkeypatch, tmp_path):
    name = f"lib-{library.find_instruction_set()}{library.EXTENSION_SUFFIXES[-1]}".lower()
    (tmp_path / name).touch()
    monkeypatch.setattr(library, "__file__", str(tmp_path / "library.py"))
    assert library.load_library.__wrapped__() is None


def test_pytorchs_function_transforms_and_output_size_work():
    layer = ConvTranspose3d(16, 16, 3, 2, 1)
    x = torch.randn(1, 16, 6, 6, 6, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sum(), x)[0]
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).sum())(x), expected)
    assert layer(x, output_size=[12, 12, 12]).shape[2:] == (12, 12, 12)


@pytest.mark.parametrize(
    ("amx", "suits", "expected"), [(False, True, "fp32"), (False, False, "bf16"), (True, True, "bf16")]
)
def test_the_kernels_are_preferred_to_bfloat16_without_amx(monkeypatch, amx, suits, expected):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert fastest_precision(CPU, suits_kernels=suits) == expected


@pytest.mark.integration
@pytest.mark.skipif(library.find_instruction_set() == "NEON", reason="NEON is not optional")
@pytest.mark.parametrize(("capability", "loaded"), [("default", "None"), ("avx2", "lib-avx2")])
def test_pytorchs_capability_variable_limits_the_instruction_set(capability, loaded):
    command = [sys.executable, "-c", "from segwright.kernels.library import load_library; print(load_library())"]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    assert loaded in subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
