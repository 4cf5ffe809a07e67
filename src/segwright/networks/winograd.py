"""A 3D convolution with half the multiplications: Winograd's F(4, 3) across the first axis, 2D convolutions within.

Six mixtures of six slices, each convolved with its own mixture of the kernel's three planes, mix into four slices of
the result. It pays in single precision on a CPU, where the plain convolution already runs at the processor's peak.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

# From Lavin and Gray (2016), for the points 0, 1, -1, 2, -2 and infinity.
_SLICES = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_PLANES = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_RESULTS = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_VALUES_AT_ONCE = 2**19  # in one mixture: all six then stay in the processor's cache
_MOST_GROUPS = 5
_LEAST_WIDTH = 24  # narrower, the mixing costs what it saves


def is_suitable(conv: nn.Conv2d | nn.Conv3d) -> bool:
    """Return whether `Winograd` can replace a convolution, and would be faster."""
    is_plain = conv.stride == conv.dilation == (1, 1, 1) and conv.groups == 1
    return conv.kernel_size == (3, 3, 3) and is_plain and conv.in_channels >= _LEAST_WIDTH


class Winograd(nn.Module):
    """A 3 x 3 x 3 convolution in Winograd's form, for prediction only."""

    kernel_size = dilation = (1, 1, 1)  # no input is too thin for it

    def __init__(self, conv: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        kernels = torch.einsum("mz,oizyx->moiyx", torch.tensor(_PLANES) / 24, conv.weight)
        self.kernels = [kernel.contiguous(memory_format=torch.channels_last) for kernel in kernels]
        # The second mixture goes once into each slice of the result.
        self.biases = [conv.bias if index == 1 else None for index in range(len(kernels))]

    def forward(self, x: Tensor) -> Tensor:
        samples, channels, depth, *plane = x.shape
        x = x.movedim(1, -1).reshape(samples, depth, -1)
        result = x.new_empty(samples, depth, *plane, len(self.kernels[0]))
        rows = 4 * min(max(_VALUES_AT_ONCE // x.shape[2], 1), _MOST_GROUPS)
        for source, target in zip(x, result.flatten(2), strict=True):
            for start in range(0, depth, rows):
                stop = min(start + rows, depth)
                low = max(start - 1, 0)
                high = min(stop + 1, depth)
                groups = -(-(stop - start) // 4)
                before, after = _mixing_matrices(groups)
                mixed = before[:, low - start + 1 : high - start + 1] @ source[low:high]
                mixed = mixed.view(6, groups, *plane, channels).movedim(-1, 2)
                parts = [
                    conv2d(*each, padding=1).movedim(1, -1)
                    for each in zip(mixed, self.kernels, self.biases, strict=True)
                ]
                torch.mm(after[: stop - start], torch.cat(parts).flatten(1), out=target[start:stop])
        return result.movedim(-1, 1)


@cache
def _mixing_matrices(groups: int) -> tuple[Tensor, Tensor]:
    """Return the input and output transforms for several groups of four slices, ordered by mixture, then by group."""
    before = torch.zeros(6, groups, 4 * groups + 2)
    after = torch.zeros(4 * groups, 6, groups)
    for group in range(groups):
        before[:, group, 4 * group : 4 * group + 6] = torch.tensor(_SLICES)
        after[4 * group : 4 * group + 4, :, group] = torch.tensor(_RESULTS)
    return before.flatten(0, 1), after.flatten(1)
