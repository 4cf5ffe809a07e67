"""Convolutions and their gradients by the C kernels: Winograd's method, or a direct matrix product."""

import ctypes
import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from segwright.kernels import library
from segwright.kernels.library import PANEL, Job, memory_format

Shape = tuple[int, ...]

MAX_ROW_LENGTH = 40_000
"""The most taps times channels that the direct kernel's scratch memory holds."""
_MIN_RANGE_VOXELS = 256


class _ConvolutionJob(Job):
    """`struct convolution` in convolution.h."""

    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("input", "output", "second", "weights", "packed", "bias", "addend")],
        *[(name, ctypes.c_void_p) for name in ("partner", "weight_gradient", "phases", "tap_order")],
        *[(name, ctypes.c_int64) for name in ("samples", "channels", "split", "width", "taps", "phase_count")],
        *[(name, ctypes.c_int64 * 3) for name in ("input_size", "output_size", "input_step", "output_step")],
        ("weight_steps", ctypes.c_int64 * 3),
        *[(name, ctypes.c_int64) for name in ("ranges", "group")],
        ("slope", ctypes.c_double),
    )

    @property
    def items(self) -> int:
        """The number of pieces of work: each is a group of output channels and a range of voxels."""
        return math.ceil(self.width / self.group) * self.ranges


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """A convolution without dilation or groups, from (samples, channels, *input_size) to `output_shape`."""

    samples: int
    channels: int
    width: int
    input_size: Shape
    output_size: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    is_transposed: bool = False
    uses_winograd: bool = False

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None = None, slope: float = 1
    ) -> Tensor:
        """Return `leaky_relu(convolution(x) + addend, slope)`, channels-last. The weight has PyTorch's shape."""
        if self.uses_winograd and (self.channels % PANEL or self.width % PANEL):
            weight = _pad_channels(_pad_channels(weight, 0), 1)
            y = self._padded(_pad_channels(x, 1), weight, _pad_channels(bias, 0), _pad_channels(addend, 1), slope)
            return y[:, : self.width].clone(memory_format=memory_format(x.ndim))
        x = x.contiguous(memory_format=memory_format(x.ndim))
        if torch.is_grad_enabled():
            return _Function.apply(x, weight, bias, addend, slope, self)
        return self.compute_output(x, weight, bias, addend, slope)

    @property
    def output_shape(self) -> Shape:
        return (self.samples, self.width, *self.output_size)

    @property
    def suits_winograd(self) -> bool:
        """Whether it is a 3 x 3 x 3, 1 x 3 x 3 or 3 x 3 convolution of stride 1 that keeps the size."""
        has_kernel = self.kernel in ((3, 3, 3), (1, 3, 3), (3, 3))
        return has_kernel and max(self.stride) == 1 and self.input_size == self.output_size and not self.is_transposed

    @cached_property
    def transpose(self) -> "Convolution":
        """The convolution that maps the output's gradient to the input's, with the same weight."""
        return replace(
            self,
            channels=self.width,
            width=self.channels,
            input_size=self.output_size,
            output_size=self.input_size,
            is_transposed=not self.is_transposed,
        )

    def compute_output(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, addend: Tensor | None = None, slope: float = 1
    ) -> Tensor:
        """Return the output for a channels-last input, without recording gradients."""
        if addend is not None:
            addend = addend.expand(self.output_shape).contiguous(memory_format=memory_format(x.ndim))
        job = self._prepare(x, weight, is_backward=False)
        job = job.bind(bias=None if bias is None else bias.contiguous(), addend=addend)
        job.slope = slope
        library.launch("winograd_convolve" if self.uses_winograd else "direct_convolve", job.items, job)
        return job.tensors["output"]

    def compute_joined_output(
        self, first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None, slope: float
    ) -> Tensor:
        """Return the output of Winograd's method for two concatenated inputs, each of whole panels of channels."""
        first, second = (x.contiguous(memory_format=memory_format(x.ndim)) for x in (first, second))
        job = self._prepare(first, weight, is_backward=False).bind(second=second, bias=bias)
        job.split = first.shape[1]
        job.slope = slope
        library.launch("winograd_convolve", job.items, job)
        return job.tensors["output"]

    def compute_gradients(self, x: Tensor, weight: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the input and the weight. The input and the output's gradient are channels-last."""
        backward = self.transpose
        if not self.uses_winograd:
            return backward.compute_output(gradient, weight), self.compute_weight_gradient(x, gradient)
        job = backward._prepare(gradient, weight, is_backward=True)
        parts = x.new_empty(job.ranges, len(weight), weight[0].numel())
        job = job.bind(partner=x, weight_gradient=parts)
        library.launch("winograd_convolve", job.items, job)
        return job.tensors["output"], _add_up(parts, weight.shape)

    def compute_weight_gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Return the weight's gradient alone, by the direct kernel."""
        if self.is_transposed:
            return self.transpose.compute_weight_gradient(gradient, x)
        job = self._job.bind(input=x, partner=gradient)
        self._divide(job, uses_winograd=False)
        parts = x.new_empty(job.ranges, self.width, _round_up(job.taps * self.channels))
        library.launch("direct_weight_gradient", job.items, job.bind(weight_gradient=parts))
        return _add_up(parts, (self.width, self.channels, *self.kernel))

    def record_gradients(self, x: Tensor, weight: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `compute_gradients` does, by PyTorch's operator, which can itself be differentiated."""
        axes = zip(self.input_size, self.output_size, self.kernel, self.stride, self.padding, strict=True)
        extra = [
            m - (n - 1) * step - size + 2 * margin if self.is_transposed else 0 for n, m, size, step, margin in axes
        ]
        geometry = (self.stride, self.padding, [1] * len(extra), self.is_transposed, extra, 1)
        return torch.ops.aten.convolution_backward(gradient, x, weight, None, *geometry, [True, True, False])[:2]

    def _prepare(self, x: Tensor, weight: Tensor, *, is_backward: bool) -> _ConvolutionJob:
        """Return a job with the input, an empty output and the packed weights."""
        weight = weight.flatten(2)
        panels = _round_up(self.width) // PANEL
        job = self._job.bind(
            input=x,
            output=library.allocate(self.output_shape),
            weights=weight,
            packed=x.new_empty(panels, self._job.taps, self.channels, PANEL),
        )
        first, second, tap_step = weight.stride()
        job.weight_steps = (second, first, tap_step) if self.is_transposed else (first, second, tap_step)
        self._divide(job, uses_winograd=self.uses_winograd, is_backward=is_backward)
        library.launch("pack_weights", panels * job.taps, job)
        return job

    @cached_property
    def _padded(self) -> "Convolution":
        return replace(self, channels=_round_up(self.channels), width=_round_up(self.width))

    @cached_property
    def _job(self) -> _ConvolutionJob:
        """The part of the job that is the same in every call."""
        phases, tap_order = self._list_phases()
        stride = _make_3d(self.stride, 1)
        job = _ConvolutionJob(
            samples=self.samples,
            channels=self.channels,
            width=self.width,
            taps=len(tap_order),
            phase_count=len(phases),
            input_size=_make_3d(self.input_size, 1),
            output_size=_make_3d(self.output_size, 1),
            input_step=(1, 1, 1) if self.is_transposed else stride,
            output_step=stride if self.is_transposed else (1, 1, 1),
            split=self.channels,
            slope=1,
        )
        return job.bind(phases=torch.tensor(phases, device="cpu"), tap_order=torch.tensor(tap_order, device="cpu"))

    def _list_phases(self) -> tuple[list[list[int]], list[int]]:
        """Return the rows of `struct phase`, and the indices of the phases' taps, one phase after another.

        A transposed convolution is a dense one for each remainder of the output's position by the stride. Each uses
        every `stride`-th tap, in reverse.
        """
        kernel = _make_3d(self.kernel, 1)
        axes = []
        for size, step, margin in zip(kernel, _make_3d(self.stride, 1), _make_3d(self.padding, 0), strict=True):
            if not self.is_transposed:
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
        return phases, order

    def _divide(self, job: _ConvolutionJob, *, uses_winograd: bool, is_backward: bool = False) -> None:
        """Divide a job into groups of output channels and ranges of voxels, so that the threads get equal shares.

        This changes no bit of the output. It does change the order in which a weight's gradient is summed.
        """
        threads = torch.get_num_threads()
        max_ranges = math.ceil(self.samples * math.prod(self.output_size) / _MIN_RANGE_VOXELS)
        if uses_winograd:
            # Larger groups repeat fewer transforms of the input. But in 3D, each thread's transformed kernels then take
            # 3.5 MB of the cache that all threads share, and their gradient as much again.
            is_cache_scarce = self.kernel == (3, 3, 3) and (is_backward or threads > 4)
            job.group = 32 if is_cache_scarce else 64
        else:
            job.group = _round_up(math.ceil(self.width / math.ceil(threads / max_ranges)))
        job.ranges = min(threads // math.gcd(threads, math.ceil(self.width / job.group)), max_ranges)


class _Function(torch.autograd.Function):
    """A `Convolution` in PyTorch's graph."""

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
        slope: float,
        convolution: Convolution,
    ) -> Tensor:
        y = convolution.compute_output(x, weight, bias, addend, slope)
        context.save_for_backward(x, weight, None if slope == 1 else y)
        context.convolution = convolution
        context.slope = slope
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = context.saved_tensors
        if y is not None:
            gradient = torch.where(y > 0, gradient, gradient * context.slope)
        needs_x, needs_weight, needs_bias, needs_addend, *_ = context.needs_input_grad
        bias_gradient = gradient.sum((0, *range(2, x.ndim))) if needs_bias else None
        gradient = gradient.contiguous(memory_format=memory_format(x.ndim))
        convolution = context.convolution
        x_gradient = weight_gradient = None
        if torch.is_grad_enabled():  # the gradients will be differentiated too
            x_gradient, weight_gradient = convolution.record_gradients(x, weight, gradient)
        elif needs_weight and (needs_x or convolution.uses_winograd):
            x_gradient, weight_gradient = convolution.compute_gradients(x, weight, gradient)
        elif needs_weight:
            weight_gradient = convolution.compute_weight_gradient(x, gradient)
        elif needs_x:
            x_gradient = convolution.transpose.compute_output(gradient, weight)
        return x_gradient, weight_gradient, bias_gradient, gradient if needs_addend else None, None, None


def _add_up(parts: Tensor, shape: Shape) -> Tensor:
    """Return a weight's gradient from its parts, which are shaped (ranges, rows, taps and channels, with padding)."""
    total = parts.sum(0) if len(parts) > 1 else parts[0]
    return total[:, : math.prod(shape[1:])].reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _round_up(channels: int) -> int:
    return channels + -channels % PANEL


def _make_3d(values: Shape, first: int) -> Shape:
    return values if len(values) == 3 else (first, *values)


def _pad_channels(values: Any, axis: int) -> Any:
    if values is None:
        return None
    return pad(values, [0, 0] * (values.ndim - 1 - axis) + [0, -values.shape[axis] % PANEL])
