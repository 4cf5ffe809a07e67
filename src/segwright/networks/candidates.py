"""The operations that an edge of a cell can be."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from segwright.networks.blocks import ConvBlock, Style
from segwright.volumes.box import Shape

Operation = Literal["zero", "identity", "average-pool", "max-pool", "conv", "dilated", "separable", "excitation"]
EdgeKind = Literal["normal", "down", "up"]
_CONVOLUTIONS: tuple[Operation, ...] = ("conv", "dilated", "separable", "excitation")
CANDIDATES: dict[EdgeKind, tuple[Operation, ...]] = {
    "normal": ("identity", *_CONVOLUTIONS),
    "down": ("average-pool", "max-pool", *_CONVOLUTIONS),
    "up": _CONVOLUTIONS,
}
STYLE = Style("group")


def candidates(kind: EdgeKind, *, zero: bool) -> tuple[Operation, ...]:
    """Return the operations that an edge can be. Zero comes last, and has no module."""
    return (*CANDIDATES[kind], "zero") if zero else CANDIDATES[kind]


def build_operation(name: Operation, kind: EdgeKind, width: int, kernel: Shape, stride: Shape) -> nn.Module:
    """Build an operation. A `down` edge divides the size by the stride, and an `up` edge multiplies it."""
    ones = (1,) * len(kernel)
    is_up = kind == "up"
    stride = ones if kind == "normal" else stride
    match name:
        case "conv" | "dilated":
            return ConvBlock(width, width, kernel, stride, STYLE, dilation=1 + (name == "dilated"), transposed=is_up)
        case "separable":
            depthwise = ConvBlock(
                width, width, kernel, stride, Style("none"), act=False, groups=width, transposed=is_up
            )
            return nn.Sequential(depthwise, ConvBlock(width, width, ones, ones, STYLE))
        case "excitation":
            return nn.Sequential(_Excitation(width), ConvBlock(width, width, kernel, stride, STYLE, transposed=is_up))
        case "average-pool" | "max-pool":
            return _Pool("max" if name == "max-pool" else "avg", stride)
    return nn.Identity()


class _Excitation(nn.Module):
    """Weighs each channel by the means of all."""

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = max(width // 4, 1)
        self.gate = nn.Sequential(nn.Linear(width, narrow), nn.ReLU(), nn.Linear(narrow, width), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean(list(range(2, x.ndim))))[(..., *[None] * (x.ndim - 2))]


class _Pool(nn.Module):
    def __init__(self, kind: str, stride: Shape) -> None:
        super().__init__()
        self._function = f"{kind}_pool{len(stride)}d"
        self._stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # In single precision, since PyTorch cannot average 16-bit volumes on a CPU.
        return getattr(functional, self._function)(x.float(), self._stride).to(x.dtype)
