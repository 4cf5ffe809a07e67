"""Measuring how fast a device runs convolutions."""

import math
import time
from functools import cache

import torch
from torch import nn

from segwright.engine.hardware import Precision, autocast, channels_last, move_network

_PROBE_SECONDS = 0.5  # a busy moment can halve the speed for a few tenths of a second


@cache
def measure_convolution_flops(device: torch.device, precision: Precision) -> float:
    """Return the FLOP/s of one convolution's forward and backward pass."""
    width, side = (64, 64) if device.type == "cuda" else (32, 20)
    with torch.random.fork_rng([]):
        layer = move_network(nn.Conv3d(width, width, 3, padding=1, bias=False), device)
        x = channels_last(torch.ones(2, width, side, side, side, device=device))
        fastest = time_layer(layer, x, precision, 5)
        until = time.perf_counter() + _PROBE_SECONDS
        while time.perf_counter() < until:
            fastest = min(fastest, time_layer(layer, x, precision, 1))
        return 3 * 2 * layer.weight.numel() * 2 * side**3 / fastest


@torch.enable_grad()
def time_layer(layer: nn.Module, x: torch.Tensor, precision: Precision, tries: int) -> float:
    """Return the seconds of the fastest of `tries` forward and backward passes. No gradient is kept."""
    x.requires_grad_()
    fastest = math.inf
    for _ in range(tries):
        began = time.perf_counter()
        with autocast(x.device, precision):
            y = layer(x)
        torch.autograd.grad(y, [x, *layer.parameters()], y.detach())[0][(0,) * x.ndim].item()  # synchronises a GPU
        fastest = min(fastest, time.perf_counter() - began)
    return fastest
