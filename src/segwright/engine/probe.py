"""How fast a device runs convolutions."""

import math
import time
from functools import cache

import torch
from torch import nn

from segwright.engine.hardware import Precision, autocast, channels_last, placed


@cache
def convolution_rate(device: torch.device, precision: Precision) -> float:
    """Operations a second, in one convolution's forward and backward pass."""
    width, side = (64, 64) if device.type == "cuda" else (32, 20)
    with torch.random.fork_rng([]), torch.enable_grad():
        layer = placed(nn.Conv3d(width, width, 3, padding=1, bias=False), device)
        x = channels_last(torch.ones(2, width, side, side, side, device=device)).requires_grad_()
        fastest = math.inf
        for _ in range(5):
            began = time.perf_counter()
            with autocast(device, precision):
                y = layer(x)
            torch.autograd.grad(y, [x, layer.weight], y.detach())[0][0, 0, 0, 0, 0].item()  # `item` waits for a GPU
            fastest = min(fastest, time.perf_counter() - began)
    return 3 * 2 * layer.weight.numel() * 2 * side**3 / fastest
