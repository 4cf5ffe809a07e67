"""Optimizers whose state is keyed by parameter name, so that it survives changes to the network.

They are written on torch's fused list operations rather than `torch.optim`, whose first use imports the compiler:
over two seconds of a budget that may be a minute.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from segwright.config import Config

_SQUARE_DECAY = {"muon": 0.95, "adamw": 0.999, "adam": 0.999}
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients for Muon
_NEWTON_SCHULZ_STEPS = 5


class OptimizerConfig(Config):
    name: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    lr: NonNegativeFloat = 0.01
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.05
    square_decay: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Adam's second beta, if not the usual one."""
    decays_vectors: bool = True
    """Whether AdamW's decay acts on biases and other parameters of one axis."""
    slow: tuple[str, ...] = ()
    """Parameters whose names begin with one of these take `slow_share` of the rate."""
    slow_share: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat | None = 12.0
    """The limit on the joint L2 norm of all gradients."""
    clip_value: PositiveFloat | None = None
    """The limit on each gradient's entries, applied after that on the norm."""
    non_finite: Literal["raise", "skip"] = "raise"
    """What a loss or gradient that is not finite does: stop the run, or drop the update."""


class Optimizer:
    """`muon` orthogonalises the updates of the hidden kernels, and uses Adam without decay for the rest.

    `adam`, `adamw` and `sgd` (with Nesterov momentum) are PyTorch's.
    """

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config
        self.state: dict[str, Tensor] = {}
        """Keyed `slot/parameter name`."""

    @torch.no_grad()
    def step(self, parameters: Mapping[str, Tensor], rate: float) -> None:
        """Updates the parameters that have a gradient. The gradients are used up."""
        active = {name: p for name, p in parameters.items() if p.grad is not None}
        slow = {name: active.pop(name) for name in list(active) if name.startswith(self.config.slow)}
        self._step(active, rate)
        self._step(slow, rate * self.config.slow_share)

    def _step(self, active: Mapping[str, Tensor], rate: float) -> None:
        config = self.config
        if config.name == "sgd":
            self._sgd(active, rate)
        elif config.name == "adam":
            for weight, gradient in zip(*_lists(active), strict=True):
                gradient.add_(weight, alpha=config.weight_decay)
            self._adam(active, rate, 0)
        elif config.name == "adamw":
            spared = {name: p for name, p in active.items() if p.ndim < 2 and not config.decays_vectors}
            self._adam({name: p for name, p in active.items() if name not in spared}, rate, config.weight_decay)
            self._adam(spared, rate, 0)
        else:
            # A first layer or a head has too few channels on one side to be worth seeing as a matrix.
            kernels = {
                name: p for name, p in active.items() if p.ndim > 1 and min(p.shape[:2]) > 3 and not _is_head(name)
            }
            self._muon(kernels, rate)
            self._adam({name: p for name, p in active.items() if name not in kernels}, rate, 0)

    def _slots(self, slot: str, parameters: Mapping[str, Tensor]) -> list[Tensor]:
        for name, parameter in parameters.items():
            if (key := f"{slot}/{name}") not in self.state:
                self.state[key] = torch.zeros(()) if slot == "count" else torch.zeros_like(parameter)
            elif slot != "count" and _layout(self.state[key]) != _layout(parameter):  # just read from a checkpoint
                self.state[key] = torch.empty_like(parameter).copy_(self.state[key])
        return [self.state[f"{slot}/{name}"] for name in parameters]

    def _sgd(self, parameters: Mapping[str, Tensor], rate: float) -> None:
        if not parameters:
            return
        weights, gradients, velocity = *_lists(parameters), self._slots("momentum", parameters)
        torch._foreach_add_(gradients, weights, alpha=self.config.weight_decay)
        torch._foreach_mul_(velocity, self.config.momentum)
        torch._foreach_add_(velocity, gradients)
        torch._foreach_add_(gradients, velocity, alpha=self.config.momentum)
        torch._foreach_add_(weights, gradients, alpha=-rate)

    def _adam(self, parameters: Mapping[str, Tensor], rate: float, decay: float) -> None:
        if not parameters:
            return
        weights, gradients = _lists(parameters)
        means, squares, counts = (self._slots(slot, parameters) for slot in ("momentum", "square", "count"))
        first, second = self.config.momentum, self.config.square_decay
        second = _SQUARE_DECAY[self.config.name] if second is None else second
        torch._foreach_add_(counts, 1)
        steps = [count.item() for count in counts]
        torch._foreach_lerp_(means, gradients, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - second)
        scales = torch._foreach_sqrt(squares)
        torch._foreach_div_(scales, [(1 - second**t) ** 0.5 for t in steps])
        torch._foreach_add_(scales, 1e-8)
        if decay:
            torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_addcdiv_(weights, means, scales, [-rate / (1 - first**t) for t in steps])

    def _muon(self, parameters: Mapping[str, Tensor], rate: float) -> None:
        if not parameters:
            return
        weights, gradients, means = *_lists(parameters), self._slots("momentum", parameters)
        torch._foreach_lerp_(means, gradients, 1 - self.config.momentum)
        torch._foreach_lerp_(gradients, means, self.config.momentum)
        by_rows: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight, gradient in zip(weights, gradients, strict=True):
            # The order of a matrix's columns does not matter here, so take them as they lie in memory.
            order = (0, *sorted(range(1, weight.ndim), key=weight.stride().__getitem__, reverse=True))
            matrix, update = weight.permute(order).view(len(weight), -1), gradient.permute(order).flatten(1)
            if len(matrix) > matrix.shape[1]:
                matrix, update = matrix.T, update.T
            by_rows[len(matrix)].append((matrix, update))
        for pairs in by_rows.values():
            whiteners = newton_schulz(torch.stack([update @ update.T for _, update in pairs]))
            for (matrix, update), whitener in zip(pairs, whiteners, strict=True):
                matrix.addmm_(whitener, update, beta=1 - rate * self.config.weight_decay, alpha=-rate)


def newton_schulz(grams: Tensor) -> Tensor:
    """For each G = X Xᵀ, the Q for which Q X is X after Muon's Newton-Schulz steps: nearly orthogonal.

    Kernels are far wider than tall, so iterating on the small G is several times cheaper than iterating on X.
    """
    a, b, c = _NEWTON_SCHULZ
    norms = grams.diagonal(dim1=1, dim2=2).sum(1).sqrt()[:, None, None] + 1e-7
    grams = grams / norms**2
    result = torch.eye(grams.shape[1], device=grams.device) / norms
    for step in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        result = factor @ result
        if step + 1 < _NEWTON_SCHULZ_STEPS:
            grams = factor @ grams @ factor
    return result


def _is_head(name: str) -> bool:
    return any(part.endswith(("head", "embedding")) for part in name.split("."))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.stride()


def _lists(parameters: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return list(parameters.values()), [p.grad for p in parameters.values() if p.grad is not None]
