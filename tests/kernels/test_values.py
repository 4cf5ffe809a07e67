"""Each kernel against PyTorch in double precision, on odd shapes and in every build."""

import copy
import math
from unittest import mock

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import grid_sample, leaky_relu

from segwright.engine.optimizers import Optimizer, OptimizerConfig
from segwright.kernels.convolution import MAX_ROW_LENGTH, Convolution
from segwright.kernels.norm import MAX_CHANNELS, normalise
from segwright.kernels.warp import sample_linearly

pytestmark = pytest.mark.usefixtures("build")
CHANNELS = st.sampled_from([1, 2, 3, 8, 15, 16, 17, 32, 37])
SLOPES = st.sampled_from([1.0, 0.0, 0.01])
THREADS = st.sampled_from([1, 2, 3, 16])
FEW = settings(max_examples=15)


def assert_near(found, exact, tolerance=2e-5):
    assert found.shape == exact.shape
    assert (found - exact).abs().max() <= tolerance * exact.abs().max() + 1e-12


def make_twins(*shapes):
    """Return random tensors that require gradients, in single and in double precision."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    return [x.clone().requires_grad_() for x in tensors], [x.double().requires_grad_() for x in tensors]


def assert_same_gradients(found, exact, inputs, exact_inputs, tolerance=2e-5):
    gradient = torch.randn(exact.shape, generator=torch.Generator().manual_seed(1))
    gradient *= (found > 0) == (exact > 0)  # rounding may put a value on the other side of the activation's kink
    expected = torch.autograd.grad(exact, exact_inputs, gradient.double())
    for pair in zip(torch.autograd.grad(found, inputs, gradient), expected, strict=True):
        assert_near(*pair, tolerance)


def check(convolution, slope=1.0, threads=2, extras=True, output_padding=None):
    sides = (convolution.channels, convolution.width)
    weight_shape = (*(sides if convolution.is_transposed else sides[::-1]), *convolution.kernel)
    shapes = [(convolution.samples, convolution.channels, *convolution.input_size), weight_shape]
    if extras:
        shapes += [(convolution.width,), convolution.output_shape]
    inputs, exact_inputs = make_twins(*shapes)
    x, weight, bias, addend = [*exact_inputs, None, 0][:4]
    dims = len(convolution.kernel)
    geometry = (convolution.stride, convolution.padding, [1] * dims, convolution.is_transposed)
    exact = leaky_relu(torch.convolution(x, weight, bias, *geometry, output_padding or [0] * dims, 1) + addend, slope)
    with mock.patch("torch.get_num_threads", return_value=threads):
        found = convolution(*[*inputs, None, None][:4], slope)
        assert_near(found, exact)
        assert_same_gradients(found, exact, inputs, exact_inputs)
    with torch.no_grad():
        assert torch.equal(convolution(*[*inputs, None, None][:4], slope), found)  # with other threads


def make_winograd(kernel, size, channels, width, samples=1):
    size = size[-len(kernel) :]
    sizes = {"input_size": size, "output_size": size, "stride": (1,) * len(size)}
    counts = {"samples": samples, "channels": channels, "width": width}
    return Convolution(kernel=kernel, padding=tuple(n // 2 for n in kernel), uses_winograd=True, **sizes, **counts)


@FEW
@given(
    convolution=st.builds(
        make_winograd,
        st.sampled_from([(3, 3, 3), (1, 3, 3), (3, 3)]),
        st.tuples(st.integers(1, 6), st.integers(1, 11), st.integers(1, 15)),
        CHANNELS,
        CHANNELS,
        st.integers(1, 3),
    ),
    slope=SLOPES,
    threads=THREADS,
    extras=st.booleans(),
)
@example(convolution=make_winograd((3, 3, 3), (2, 3, 5), 80, 80), slope=0.01, threads=2, extras=True)  # several groups
@example(convolution=make_winograd((3, 3), (9, 7), 144, 80), slope=0.0, threads=1, extras=True)
@example(convolution=make_winograd((3, 3, 3), (9, 10, 13), 16, 16, 2), slope=1.0, threads=3, extras=False)
def test_winograd_gives_the_values_and_gradients_of_the_plain_convolution(convolution, slope, threads, extras):
    check(convolution, slope, threads, extras)


@st.composite
def axes(draw):
    """Draw an axis's size, kernel, stride, padding and output padding."""
    kernel = draw(st.integers(1, 5))
    stride = draw(st.integers(1, 3))
    return draw(st.integers(1, 11)), kernel, stride, draw(st.integers(0, kernel // 2)), draw(st.integers(0, stride - 1))


@given(st.lists(axes(), min_size=2, max_size=3), st.booleans(), CHANNELS, CHANNELS, st.integers(1, 2), SLOPES, THREADS)
@example([(20, 1, 1, 0, 0)] * 2, False, 16, 3, 2, 1.0, 2)  # a head
@example([(6, 2, 2, 0, 0)] * 3, True, 32, 16, 2, 1.0, 2)  # an upsampling
@example([(14, 3, 2, 1, 0)] * 3, False, 16, 32, 2, 0.0, 2)
@example([(2, 2, 1, 0, 0)] * 2, False, MAX_ROW_LENGTH // 4, 1, 1, 1.0, 1)
def test_the_direct_kernel_gives_the_values_and_gradients_of_any_convolution(
    axes, is_transposed, channels, width, samples, slope, threads
):
    size, kernel, stride, padding, output_padding = zip(*axes, strict=True)
    assume(math.prod(size) * math.prod(kernel) * channels * width < 5e7)  # which an emulator does in a moment
    if is_transposed:
        output_size = tuple((n - 1) * s + k - 2 * p + extra for n, k, s, p, extra in axes)
    else:
        output_size = tuple((n + 2 * p - k) // s + 1 for n, k, s, p, _ in axes)
    assume(min(output_size) > 0)
    convolution = Convolution(
        samples=samples,
        channels=channels,
        width=width,
        input_size=size,
        output_size=output_size,
        kernel=kernel,
        stride=stride,
        padding=padding,
        is_transposed=is_transposed,
    )
    check(convolution, slope, threads, output_padding=output_padding if is_transposed else None)


@pytest.mark.parametrize("uses_winograd", [False, True])
@pytest.mark.parametrize("trained", [0, 1])
def test_one_gradient_alone_is_right(uses_winograd, trained):
    convolution = Convolution(**vars(make_winograd((3, 3), (7, 9), 16, 32)) | {"uses_winograd": uses_winograd})
    inputs, exact_inputs = make_twins((1, 16, 7, 9), (32, 16, 3, 3))
    inputs[1 - trained].requires_grad_(False)
    exact = torch.conv2d(*exact_inputs, padding=1)
    assert_same_gradients(convolution(*inputs, None), exact, [inputs[trained]], [exact_inputs[trained]])


@pytest.mark.parametrize("half", [16, 48])
def test_two_inputs_give_the_bits_of_their_concatenation(half):
    convolution = make_winograd((3, 3, 3), (3, 5, 6), 2 * half, 16, 2)
    (first, second, weight, bias), _ = make_twins(*[(2, half, 3, 5, 6)] * 2, (16, 2 * half, 3, 3, 3), (16,))
    with torch.no_grad():
        expected = convolution(torch.cat([first, second], 1), weight, bias, None, 0.01)
        assert torch.equal(convolution.compute_joined_output(first, second, weight, bias, 0.01), expected)


@FEW
@given(
    st.sampled_from(["BatchNorm", "InstanceNorm"]),
    st.lists(st.integers(3, 14), min_size=2, max_size=3),
    st.sampled_from([16, 48]),
    st.integers(1, 3),
    SLOPES,
)
@example("InstanceNorm", [37, 41], 16, 3, 0.01)  # several ranges in each sample
@example("BatchNorm", [3, 3], MAX_CHANNELS, 2, 0.0)
def test_a_norm_gives_the_values_gradients_and_running_statistics_of_pytorchs(kind, size, channels, samples, slope):
    layer = getattr(nn, f"{kind}{len(size)}d")(channels, affine=True)
    (x, weight, bias), (exact_x, *_) = make_twins((samples, channels, *size), (channels,), (channels,))
    layer.load_state_dict({"weight": weight, "bias": bias}, strict=False)
    exact_layer = copy.deepcopy(layer).double()
    found = normalise(layer, 2 * x + 1, slope)
    exact = leaky_relu(exact_layer(2 * exact_x + 1), slope)
    assert_near(found, exact)
    assert_same_gradients(found, exact, [x, *layer.parameters()], [exact_x, *exact_layer.parameters()])
    for pair in zip(layer.buffers(), exact_layer.buffers(), strict=True):
        assert_near(*pair)
    with torch.no_grad():
        assert torch.equal(normalise(layer, 2 * x + 1, slope), found)


def test_a_norm_stays_exact_on_a_flat_image_far_from_zero():
    x = torch.full((1, 16, 150, 150), 1000.0)
    x[..., :9, :9] += torch.randn(16, 9, 9, generator=torch.Generator().manual_seed(0))
    layer = nn.InstanceNorm2d(16, affine=True)
    assert_near(normalise(layer, x, 1.0), copy.deepcopy(layer).double()(x.double()), 1e-4)


@FEW
@given(st.tuples(*[st.integers(1, 7)] * 5), st.tuples(*[st.integers(1, 12)] * 3), st.sampled_from([0.5, 2, 1e12]))
def test_the_warp_samples_as_pytorch_does(shape, patch, spread):
    (values, grid), _ = make_twins(shape, (shape[0], *patch, 3))
    values = values.detach()
    grid = grid.detach() * spread
    exact = grid_sample(values.double(), grid.double(), align_corners=False)
    with mock.patch("segwright.kernels.warp.grid_sample", None):
        torch.testing.assert_close(sample_linearly(values, grid).double(), exact, atol=1e-5, rtol=0)


def step_with_muon(shapes, dtype):
    generator = torch.Generator().manual_seed(0)
    parameters = {str(shape): torch.randn(shape, generator=generator).to(dtype) / 100 for shape in shapes}
    for parameter in parameters.values():
        strengths = torch.logspace(0, -3, len(parameter))[:, None]  # gradients have few strong directions
        parameter.grad = (torch.randn(parameter.shape, generator=generator) * strengths).to(dtype)
    Optimizer(OptimizerConfig(weight_decay=5)).step(parameters, 0.1)
    return parameters.values()


@pytest.mark.parametrize("shapes", [[(16, 16), (48, 208), (32, 80)], [(320, 336)]])
def test_the_muon_kernel_takes_pytorchs_step(shapes):
    with mock.patch("torch.baddbmm", None):
        found = step_with_muon(shapes, torch.float32)
    for pair in zip(found, step_with_muon(shapes, torch.float64), strict=True):
        assert_near(*pair, 1e-3)
