"""Estimates how long a training step or a prediction will take. Only runs with a time budget need it."""

from dataclasses import dataclass

from segwright.networks.modules import Cost

# What the rest of a step costs, in operations of a convolution. Fitted to 17 shapes timed on two CPU cores, to about
# 15%. They only choose a size: the schedule follows the clock itself.
_OVERHEAD_SECONDS = 0.01
_FLOPS_PER_ACTIVATION = 1300  # norm, ReLU and the traffic to memory, both ways
_FLOPS_PER_PARAMETER = 7000  # the optimizer
_FLOPS_PER_SCORE = 6000  # one output at one voxel: its target, activation and loss
_FORWARD_SHARE_OF_RATE = 0.6


@dataclass(frozen=True)
class Speed:
    """A device's operations a second, as measured in one convolution's forward and backward pass."""

    flops: float

    def step_seconds(self, cost: Cost, samples: int, scores: int) -> float:
        """Return the time of a training step. `scores` is the number of values that the network gives a sample."""
        work = samples * (3 * cost.flops + cost.activations * _FLOPS_PER_ACTIVATION + scores * _FLOPS_PER_SCORE)
        return _OVERHEAD_SECONDS + (work + cost.parameters * _FLOPS_PER_PARAMETER) / self.flops

    def forward_seconds(self, flops: float) -> float:
        """Return the time of that many operations in prediction."""
        return flops / _FORWARD_SHARE_OF_RATE / self.flops
