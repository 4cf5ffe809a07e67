"""Gradient clipping, loss scaling, and optimizers whose state is keyed by name, to survive changes to the network.

They use the functions of `torch.optim` and not its classes, whose first use imports the compiler: that takes over two
seconds, of a budget that may be only a minute. On a GPU the rate may be a tensor, so that a graph can replay a step.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from segwright.config import Config
from segwright.kernels import muon

_LOSS_SCALE_GROWTH_STEPS = 2000
_Pair = tuple[Tensor, Tensor]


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
    """PyTorch's Adam, AdamW or SGD with Nesterov momentum; or Muon for hidden kernels, and plain Adam for the rest."""

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config
        self.state: dict[str, Tensor] = {}
        """The state tensors, keyed `slot/parameter name`."""

    @torch.no_grad()
    def step(self, parameters: Mapping[str, Tensor], rate: float | Tensor) -> None:
        """Update the parameters that have a gradient. The gradients are overwritten."""
        groups: dict[tuple[str, bool], dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in parameters.items():
            if parameter.grad is not None:
                groups[self._choose_rule(name, parameter), name.startswith(self.config.slow)][name] = parameter
        for (rule, is_slow), group in groups.items():
            group_rate = rate * self.config.slow_share if is_slow else rate
            if rule == "sgd":
                self._sgd(group, group_rate)
            elif rule == "muon":
                self._muon(group, group_rate)
            else:
                self._adam(group, group_rate, rule)

    def _choose_rule(self, name: str, parameter: Tensor) -> str:
        """Return the name of the optimizer that updates a parameter, or `undecayed` for Adam without decay."""
        if self.config.name == "muon":
            is_head = any(part.endswith(("head", "embedding")) for part in name.split("."))
            # A first layer or a head has too few channels on one side to be worth treating as a matrix.
            return "muon" if parameter.ndim > 1 and min(parameter.shape[:2]) > 3 and not is_head else "undecayed"
        if self.config.name == "adamw" and parameter.ndim < 2 and not self.config.decays_vectors:
            return "undecayed"
        return self.config.name

    def _slots(self, slot: str, parameters: Mapping[str, Tensor]) -> list[Tensor]:
        for name, parameter in parameters.items():
            key = f"{slot}/{name}"
            stored = self.state.get(key)
            like = parameter.new_empty((), dtype=torch.float32) if slot == "count" else parameter
            if stored is None:
                self.state[key] = torch.zeros_like(like)
            elif stored.device != like.device or stored.stride() != like.stride():
                self.state[key] = torch.empty_like(like).copy_(stored)  # it was just read from a checkpoint
        return [self.state[f"{slot}/{name}"] for name in parameters]

    def _sgd(self, parameters: Mapping[str, Tensor], rate: float | Tensor) -> None:
        weights, gradients = _weights_and_gradients(parameters)
        momentum = self.config.momentum
        sgd(
            weights,
            gradients,
            [*self._slots("momentum", parameters)],
            foreach=weights[0].is_cpu,
            fused=not weights[0].is_cpu,
            weight_decay=self.config.weight_decay,
            momentum=momentum,
            lr=rate,  # type: ignore[arg-type]
            dampening=0,
            nesterov=momentum > 0,
            maximize=False,
        )

    def _adam(self, parameters: Mapping[str, Tensor], rate: float | Tensor, rule: str) -> None:
        weights, gradients = _weights_and_gradients(parameters)
        default_beta2 = 0.95 if self.config.name == "muon" else 0.999
        adam(
            weights,
            gradients,
            self._slots("momentum", parameters),
            self._slots("square", parameters),
            [],
            self._slots("count", parameters),
            foreach=weights[0].is_cpu,
            fused=not weights[0].is_cpu,
            decoupled_weight_decay=rule == "adamw",
            amsgrad=False,
            beta1=self.config.momentum,
            beta2=default_beta2 if self.config.square_decay is None else self.config.square_decay,
            lr=rate,
            weight_decay=0 if rule == "undecayed" else self.config.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, parameters: Mapping[str, Tensor], rate: float | Tensor) -> None:
        weights, gradients = _weights_and_gradients(parameters)
        momenta = self._slots("momentum", parameters)
        torch._foreach_lerp_(momenta, gradients, 1 - self.config.momentum)
        torch._foreach_lerp_(gradients, momenta, self.config.momentum)
        kept = 1 - rate * self.config.weight_decay
        for_kernel: list[_Pair] = []
        others: list[_Pair] = []
        for weight, gradient in zip(weights, gradients, strict=True):
            # The order of a matrix's columns does not matter here, so take them as they lie in memory.
            order = (0, *sorted(range(1, weight.ndim), key=weight.stride().__getitem__, reverse=True))
            matrix = weight.permute(order).view(len(weight), -1)
            update = gradient.permute(order).flatten(1)
            pairs = for_kernel if len(matrix) <= matrix.shape[1] and muon.suits_muon_kernel(matrix, update) else others
            pairs.append((matrix, update))
        if for_kernel:
            muon.apply_muon(for_kernel, float(kept), float(rate))
        if others:
            matrices, updates = map(list, zip(*others, strict=True))
            steps = _orthogonalise(updates, rate)
            torch._foreach_mul_(matrices, kept)
            torch._foreach_sub_(matrices, steps)


def _orthogonalise(updates: list[Tensor], length: float | Tensor) -> list[Tensor]:
    """Return the matrices after Muon's Newton-Schulz steps, times `length`. Those of one height share each product."""
    by_rows: dict[int, list[int]] = defaultdict(list)
    for index, update in enumerate(updates):
        by_rows[min(update.shape)].append(index)
    results = list(updates)
    for rows, indices in by_rows.items():
        grams = updates[indices[0]].new_empty(len(indices), rows, rows)
        for index, gram in zip(indices, grams, strict=True):
            wide = updates[index] if len(updates[index]) == rows else updates[index].T
            torch.mm(wide, wide.T, out=gram)
        for index, factor in zip(indices, newton_schulz(grams) * length, strict=True):
            results[index] = factor @ updates[index] if len(updates[index]) == rows else updates[index] @ factor.T
    return results


def newton_schulz(grams: Tensor) -> Tensor:
    """Return for each Gram matrix G = X Xᵀ the Q for which Q X is X after Muon's Newton-Schulz steps.

    Kernels are far wider than tall, so iterating on the small G is several times cheaper than iterating on X.
    """
    a, b, c = muon.COEFFICIENTS
    norms = grams.diagonal(dim1=1, dim2=2).sum(1).sqrt()[:, None, None] + muon.EPSILON
    grams = grams / norms**2
    result = torch.eye(grams.shape[1], dtype=grams.dtype, device=grams.device) / norms
    for step in range(muon.STEPS):
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        result = factor @ result
        if step + 1 < muon.STEPS:
            grams = factor @ grams @ factor
    return result


def _weights_and_gradients(parameters: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return list(parameters.values()), [p.grad for p in parameters.values() if p.grad is not None]


@dataclass
class LossScale:
    """The factor that enlarges the loss so that fp16 gradients do not underflow."""

    factor: float = 65536.0
    good_steps: int = 0

    def update(self, *, finite: bool) -> None:
        """Halve the factor after an overflow, and double it after many steps without one."""
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.factor /= 2
        elif self.good_steps == _LOSS_SCALE_GROWTH_STEPS:
            self.factor *= 2
            self.good_steps = 0


def unscale_and_clip(
    parameters: Iterable[Tensor], *, scale: float | Tensor, limit: float | None, each: float | None = None
) -> Tensor:
    """Divide gradients by `scale`, clip their L2 norm to `limit` and entries to `each`. Return the unclipped norm."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not gradients:
        return torch.zeros(())
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) / scale
    if limit is not None:
        torch._foreach_mul_(gradients, (limit / norm).clamp_max(1) / scale)
    elif isinstance(scale, Tensor) or scale != 1:
        torch._foreach_div_(gradients, scale)
    if each is not None:
        torch._foreach_clamp_min_(gradients, -each)
        torch._foreach_clamp_max_(gradients, each)
    return norm
