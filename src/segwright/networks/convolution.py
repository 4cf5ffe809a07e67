"""The way to run a convolution that is right and fast for its input."""

from torch import Tensor, autocast, nn


def convolve(conv: nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    if x.is_cpu and any(n < k for n, k in zip(x.shape[2:], conv.kernel_size, strict=True)):
        # oneDNN's bfloat16 kernels give wrong results, or hang, on an input that is thinner than the kernel.
        with autocast("cpu", enabled=False):
            return conv(x.to(conv.weight.dtype)).to(x.dtype)
    return conv(x)
