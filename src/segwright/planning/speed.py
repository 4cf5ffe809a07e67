"""Estimate how long a training step or a prediction will take. Only runs with a time budget need it."""

from dataclasses import dataclass

import torch

from segwright.engine.hardware import Precision, has_kernels
from segwright.engine.probe import measure_convolution_flops
from segwright.networks.architecture import Architecture
from segwright.networks.modules import Cost

# The cost of the rest of a step, in convolution FLOPs. Fitted to 17 shapes timed on two CPU cores, to within about
# 15%. These constants only affect the planned size: the schedule uses the measured time.
_OVERHEAD_SECONDS = 0.01
_FLOPS_PER_ACTIVATION = 1300  # norm, ReLU and memory traffic, forward and backward
_FLOPS_PER_PARAMETER = 7000  # the optimizer
_FLOPS_PER_SCORE = 6000  # one output at one voxel: its target, activation and loss
_RELATIVE_INFERENCE_SPEED = 0.6
_KERNEL_SPEEDUPS = {2: 1.6, 3: 2.0}  # of a lean U-Net, by its axes. Wider networks gain more


@dataclass(frozen=True)
class Speed:
    """A device's FLOPs per second, as measured in one convolution's forward and backward pass."""

    flops: float

    def step_seconds(self, cost: Cost, samples: int, scores: int) -> float:
        """Return the time of a training step. `scores` is the number of output values per sample."""
        work = samples * (3 * cost.flops + cost.activations * _FLOPS_PER_ACTIVATION + scores * _FLOPS_PER_SCORE)
        return _OVERHEAD_SECONDS + (work + cost.parameters * _FLOPS_PER_PARAMETER) / self.flops

    def forward_seconds(self, flops: float) -> float:
        """Return the time that `flops` operations take in prediction."""
        return flops / _RELATIVE_INFERENCE_SPEED / self.flops


def measure_speed(device: torch.device, ranks: int, architecture: Architecture, precision: Precision) -> Speed:
    """Return the speed at which `ranks` such devices together run a network."""
    uses_kernels = precision == "fp32" and architecture.suits_kernels and has_kernels(device)
    speedup = _KERNEL_SPEEDUPS[architecture.dims] if uses_kernels else 1
    return Speed(measure_convolution_flops(device, precision) * speedup * ranks)
