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
    """The settings of an optimizer, and of the clipping of its gradients."""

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
    """Muon, or PyTorch's Adam, AdamW or SGD with Nesterov momentum.

    Muon orthogonalises the updates of the hidden kernels, and uses Adam without decay for the rest.
    """

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config
        self.state: dict[str, Tensor] = {}
        """Keyed `slot/parameter name`."""

    @torch.no_grad()
    def step(self, parameters: Mapping[str, Tensor], rate: float) -> None:
        """Update the parameters that have a gradient. The gradients are overwritten."""
        active = {name: p for name, p in parameters.items() if p.grad is not None}
        slow = {name: active.pop(name) for name in list(active) if name.startswith(self.config.slow)}
        self._step(active, rate)
        self._step(slow, rate * self.config.slow_share)

    def _step(self, active: Mapping[str, Tensor], rate: float) -> None:
        config = self.config
        if config.name == "sgd":
            self._sgd(active, rate)
        elif config.name == "adam":
            for weight, gradient in zip(*_weights_and_gradients(active), strict=True):
                gradient.add_(weight, alpha=config.weight_decay)
            self._adam(active, rate, 0)
        elif config.name == "adamw":
            undecayed = {name: p for name, p in active.items() if p.ndim < 2 and not config.decays_vectors}
            self._adam({name: p for name, p in active.items() if name not in undecayed}, rate, config.weight_decay)
            self._adam(undecayed, rate, 0)
        else:
            # A first layer or a head has too few channels on one side to be worth seeing as a matrix.
            kernels = {
                name: p for name, p in active.items() if p.ndim > 1 and min(p.shape[:2]) > 3 and not _is_head(name)
            }
            self._muon(kernels, rate)
            self._adam({name: p for name, p in active.items() if name not in kernels}, rate, 0)

    def _slots(self, slot: str, parameters: Mapping[str, Tensor]) -> list[Tensor]:
        for name, parameter in parameters.items():
            key = f"{slot}/{name}"
            if key not in self.state:
                self.state[key] = torch.zeros(()) if slot == "count" else torch.zeros_like(parameter)
            elif slot != "count" and _layout(self.state[key]) != _layout(parameter):  # just read from a checkpoint
                self.state[key] = torch.empty_like(parameter).copy_(self.state[key])
        return [self.state[f"{slot}/{name}"] for name in parameters]

    def _sgd(self, parameters: Mapping[str, Tensor], rate: float) -> None:
        if not parameters:
            return
        weights, gradients = _weights_and_gradients(parameters)
        velocity = self._slots("momentum", parameters)
        torch._foreach_add_(gradients, weights, alpha=self.config.weight_decay)
        torch._foreach_mul_(velocity, self.config.momentum)
        torch._foreach_add_(velocity, gradients)
        torch._foreach_add_(gradients, velocity, alpha=self.config.momentum)
        torch._foreach_add_(weights, gradients, alpha=-rate)

    def _adam(self, parameters: Mapping[str, Tensor], rate: float, decay: float) -> None:
        if not parameters:
            return
        weights, gradients = _weights_and_gradients(parameters)
        momenta = self._slots("momentum", parameters)
        squares = self._slots("square", parameters)
        counts = self._slots("count", parameters)
        beta1 = self.config.momentum
        beta2 = _SQUARE_DECAY[self.config.name] if self.config.square_decay is None else self.config.square_decay
        torch._foreach_add_(counts, 1)
        steps = [count.item() for count in counts]
        torch._foreach_lerp_(momenta, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        scales = torch._foreach_sqrt(squares)
        torch._foreach_div_(scales, [(1 - beta2**t) ** 0.5 for t in steps])
        torch._foreach_add_(scales, 1e-8)
        if decay:
            torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_addcdiv_(weights, momenta, scales, [-rate / (1 - beta1**t) for t in steps])

    def _muon(self, parameters: Mapping[str, Tensor], rate: float) -> None:
        if not parameters:
            return
        weights, gradients = _weights_and_gradients(parameters)
        momenta = self._slots("momentum", parameters)
        torch._foreach_lerp_(momenta, gradients, 1 - self.config.momentum)
        torch._foreach_lerp_(gradients, momenta, self.config.momentum)
        by_rows: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight, gradient in zip(weights, gradients, strict=True):
            # The order of a matrix's columns does not matter here, so take them as they lie in memory.
            order = (0, *sorted(range(1, weight.ndim), key=weight.stride().__getitem__, reverse=True))
            matrix = weight.permute(order).view(len(weight), -1)
            update = gradient.permute(order).flatten(1)
            if len(matrix) > matrix.shape[1]:
                matrix = matrix.T
                update = update.T
            by_rows[len(matrix)].append((matrix, update))
        for pairs in by_rows.values():
            factors = newton_schulz(torch.stack([update @ update.T for _, update in pairs]))
            for (matrix, update), factor in zip(pairs, factors, strict=True):
                matrix.addmm_(factor, update, beta=1 - rate * self.config.weight_decay, alpha=-rate)


def newton_schulz(grams: Tensor) -> Tensor:
    """Return for each Gram matrix G = X Xᵀ the Q for which Q X is X after Muon's Newton-Schulz steps.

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


def _weights_and_gradients(parameters: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return list(parameters.values()), [p.grad for p in parameters.values() if p.grad is not None]
