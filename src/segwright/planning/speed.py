"""How fast this device is. Only runs with a time budget ask."""

import math
import time
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from segwright.engine.hardware import Precision, autocast, channels_last, placed
from segwright.networks.cost import Cost

# What the rest of a step costs, in operations of a convolution. Fitted to 17 shapes timed on two CPU cores, to about
# 15%. They only choose a size: the schedule follows the clock itself.
_OVERHEAD_SECONDS = 0.01
_FLOPS_AN_ACTIVATION = 1300  # norm, ReLU and the traffic to memory, both ways
_FLOPS_A_PARAMETER = 7000  # the optimizer
_FLOPS_A_SCORE = 6000  # one output at one voxel: its target, activation and loss
_FORWARD_SHARE_OF_RATE = 0.6


@dataclass(frozen=True)
class Speed:
    flops: float
    """A second, in one convolution's forward and backward pass."""

    def step_seconds(self, cost: Cost, samples: int, scores: int) -> float:
        """`scores` is the number of values that the network puts out for one sample."""
        work = samples * (3 * cost.flops + cost.activations * _FLOPS_AN_ACTIVATION + scores * _FLOPS_A_SCORE)
        return _OVERHEAD_SECONDS + (work + cost.parameters * _FLOPS_A_PARAMETER) / self.flops

    def forward_seconds(self, flops: float) -> float:
        return flops / _FORWARD_SHARE_OF_RATE / self.flops


@cache
def measure_speed(device: torch.device, precision: Precision) -> Speed:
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
    return Speed(3 * 2 * layer.weight.numel() * 2 * side**3 / fastest)
