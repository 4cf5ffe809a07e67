"""Convolutions and their gradients by the C kernels: Winograd's method, or a direct matrix product."""

import ctypes
import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from segwright.kernels import library
from segwright.kernels.library import PANEL, Job, memory_format

Shape = tuple[int, ...]

MAX_ROW_LENGTH = 26_000
"""The most taps times channels that the direct kernel's working memory holds."""
_WINOGRAD_GROUPS = {27: 32, 9: 64}  # by taps: channels whose transformed kernels stay near the core
_MIN_RANGE_VOXELS = 256


class _ConvolutionJob(Job):
    """`struct convolution` in convolution.h."""

    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("input", "output", "weights", "bias", "addend", "phases")],
        *[(name, ctypes.c_int64) for name in ("samples", "channels", "width", "taps", "phase_count")],
        *[(name, ctypes.c_int64 * 3) for name in ("input_size", "output_size", "input_step", "output_step")],
        *[(name, ctypes.c_int64) for name in ("ranges", "group")],
        ("slope", ctypes.c_double),
    )


class _PackingJob(Job):
    """`struct packing` in direct.c."""

    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("weights", "packed", "order")],
        *[(name, ctypes.c_int64) for name in ("width", "taps", "channels", "width_step", "tap_step", "channel_step")],
    )


@dataclass(frozen=True)
class Geometry:
    """A convolution without dilation or groups, from images of `input_size` to images of `output_size`."""

    kernel: Shape
    stride: Shape
    padding: Shape
    input_size: Shape
    output_size: Shape
    is_transposed: bool = False
    uses_winograd: bool = False

    @classmethod
    def of(cls, layer: Any, input_size: Shape) -> "Geometry":
        """Return the geometry of one of PyTorch's convolution layers on images of that size."""
        output_size = []
        for axis, size in enumerate(input_size):
            growth = layer.kernel_size[axis] - 2 * layer.padding[axis]
            if layer.transposed:
                output_size.append((size - 1) * layer.stride[axis] + growth + layer.output_padding[axis])
            else:
                output_size.append((size - growth) // layer.stride[axis] + 1)
        return cls(layer.kernel_size, layer.stride, layer.padding, input_size, tuple(output_size), layer.transposed)

    @property
    def suits_winograd(self) -> bool:
        """Whether it is a 3 x 3 x 3, 1 x 3 x 3 or 3 x 3 convolution that keeps the size."""
        is_centred = self.padding == tuple(size // 2 for size in self.kernel) and self.input_size == self.output_size
        return self.kernel in ((3, 3, 3), (1, 3, 3), (3, 3)) and max(self.stride) == 1 and is_centred

    def transpose(self) -> "Geometry":
        """Return the convolution that maps the output's gradient to the input's, with the same weights."""
        sizes = {"input_size": self.output_size, "output_size": self.input_size}
        return replace(self, is_transposed=not self.is_transposed, **sizes)  # type: ignore[arg-type]


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, addend: Tensor | None = None, slope: float = 1
) -> Tensor:
    """Return `leaky_relu(convolution(x) + addend, slope)`, channels-last. The weight is laid out as in PyTorch."""
    inputs, outputs = weight.shape[:2] if geometry.is_transposed else weight.shape[1::-1]
    if geometry.uses_winograd and (inputs % PANEL or outputs % PANEL):
        bias = None if bias is None else _pad_channels(bias, 0)
        addend = None if addend is None else _pad_channels(addend, 1)
        y = convolve(_pad_channels(x, 1), _pad_channels(_pad_channels(weight, 0), 1), bias, geometry, addend, slope)
        return y[:, :outputs].clone(memory_format=memory_format(x.ndim))
    x = x.contiguous(memory_format=memory_format(x.ndim))
    if torch.is_grad_enabled():
        return _Convolution.apply(x, weight, bias, geometry, addend, slope)
    return _forward(x, weight, bias, geometry, addend, slope)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        addend: Tensor | None,
        slope: float,
    ) -> Tensor:
        y = _forward(x, weight, bias, geometry, addend, slope)
        context.save_for_backward(x, weight, None if slope == 1 else y)
        context.geometry = geometry
        context.slope = slope
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = context.saved_tensors
        geometry = context.geometry
        if y is not None:
            gradient = torch.where(y > 0, gradient, gradient * context.slope)
        gradient = gradient.contiguous(memory_format=memory_format(x.ndim))
        needs_x, needs_weight, needs_bias, _, needs_addend, _ = context.needs_input_grad
        return (
            _forward(gradient, weight, None, geometry.transpose()) if needs_x else None,
            _weight_gradient(x, gradient, geometry) if needs_weight else None,
            gradient.sum((0, *range(2, x.ndim))) if needs_bias else None,
            None,
            gradient if needs_addend else None,
            None,
        )


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, addend: Tensor | None = None, slope: float = 1
) -> Tensor:
    weight = (weight.transpose(0, 1) if geometry.is_transposed else weight).flatten(2)
    width = len(weight)
    layout = memory_format(x.ndim)
    y = torch.empty((len(x), width, *geometry.output_size), dtype=x.dtype, device=x.device, memory_format=layout)
    job = _describe_job(
        x,
        y,
        geometry,
        weights=_pack_weights(weight, geometry),
        bias=None if bias is None else _pad_channels(bias, 0),
        addend=None if addend is None else addend.expand_as(y).contiguous(memory_format=layout),
        slope=slope,
    )
    groups = math.ceil(width / job.group) if geometry.uses_winograd else 1
    job.ranges = _count_ranges(y, groups)
    library.launch("winograd_convolve" if geometry.uses_winograd else "direct_convolve", groups * job.ranges, job)
    return y


def _weight_gradient(x: Tensor, gradient: Tensor, geometry: Geometry) -> Tensor:
    if geometry.is_transposed:
        return _weight_gradient(gradient, x, geometry.transpose())
    channels = x.shape[1]
    width = gradient.shape[1]
    taps = math.prod(geometry.kernel)
    groups = 1
    if geometry.uses_winograd:
        groups = math.ceil(width / _WINOGRAD_GROUPS[taps]) * math.ceil(channels / _WINOGRAD_GROUPS[taps])
    ranges = _count_ranges(gradient, groups)
    parts = x.new_empty(ranges, width, math.ceil(taps * channels / PANEL) * PANEL)
    job = _describe_job(x, gradient, geometry, weights=parts, ranges=ranges)
    library.launch("winograd_weight_gradient" if geometry.uses_winograd else "direct_weight_gradient", groups * ranges, job)
    total = parts.sum(0) if ranges > 1 else parts[0]
    return total[:, : taps * channels].reshape(width, *geometry.kernel, channels).movedim(-1, 1)


def _describe_job(x: Tensor, y: Tensor, geometry: Geometry, **fields: Any) -> _ConvolutionJob:
    phases, taps = _list_phases(geometry.kernel, geometry.stride, geometry.padding, geometry.is_transposed)
    stride = _make_3d(geometry.stride, 1)
    return _ConvolutionJob(
        input=x,
        output=y,
        phases=phases,
        samples=len(x),
        channels=x.shape[1],
        width=y.shape[1],
        taps=len(taps),
        phase_count=len(phases),
        input_size=_make_3d(geometry.input_size, 1),
        output_size=_make_3d(geometry.output_size, 1),
        input_step=(1, 1, 1) if geometry.is_transposed else stride,
        output_step=stride if geometry.is_transposed else (1, 1, 1),
        group=_WINOGRAD_GROUPS.get(len(taps), 0),
        **fields,
    )


def _pack_weights(weight: Tensor, geometry: Geometry) -> Tensor:
    """Return weights of shape (width, channels, taps) as (panels of width, taps in the phases' order, channels, panel)."""
    _, order = _list_phases(geometry.kernel, geometry.stride, geometry.padding, geometry.is_transposed)
    width, channels, taps = weight.shape
    packed = weight.new_empty(math.ceil(width / PANEL), taps, channels, PANEL)
    steps = dict(zip(("width_step", "channel_step", "tap_step"), weight.stride(), strict=True))
    job = _PackingJob(weights=weight, packed=packed, order=order, width=width, taps=taps, channels=channels, **steps)
    library.launch("pack_weights", len(packed) * taps, job)
    return packed


@cache
def _list_phases(kernel: Shape, stride: Shape, padding: Shape, is_transposed: bool) -> tuple[Tensor, Tensor]:
    """Return the rows of `struct phase`, and the indices of the phases' taps, one phase after another.

    A transposed convolution is a dense one for each remainder of the output's position by the stride. Each uses every
    `stride`-th tap, in reverse.
    """
    kernel = _make_3d(kernel, 1)
    axes = []
    for size, step, margin in zip(kernel, _make_3d(stride, 1), _make_3d(padding, 0), strict=True):
        if not is_transposed:
            axes.append([(range(size), -margin, 0)])
            continue
        axes.append([])
        for offset in range(step):
            taps = range((offset + margin) % step, size, step)[::-1]
            axes[-1].append((taps, (offset + margin) // step - len(taps) + 1, offset))
    phases = []
    order: list[int] = []
    for parts in product(*axes):
        taps_by_axis, origins, offsets = zip(*parts, strict=True)
        phases.append([*map(len, taps_by_axis), *origins, *offsets, len(order)])
        order += [(z * kernel[1] + y) * kernel[2] + x for z, y, x in product(*taps_by_axis)]
    return torch.tensor(phases, device="cpu"), torch.tensor(order, device="cpu")


def _count_ranges(y: Tensor, groups: int) -> int:
    """Return into how many ranges to divide the voxels, so that with `groups` each thread gets an equal share."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, groups), math.ceil(y.numel() / y.shape[1] / _MIN_RANGE_VOXELS))


def _make_3d(values: Shape, first: int) -> Shape:
    return values if len(values) == 3 else (first, *values)


def _pad_channels(values: Tensor, axis: int) -> Tensor:
    missing = -values.shape[axis] % PANEL
    return pad(values, [0, 0] * (values.ndim - 1 - axis) + [0, missing]) if missing else values
