"""How long a step or a prediction will take. Only runs with a time budget ask."""

from dataclasses import dataclass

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
