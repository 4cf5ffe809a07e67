"""Helpers for any `nn.Module`: list its outputs, copy it, and count its cost."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

LAYERS = (nn.modules.conv._ConvNd, nn.Linear)


@dataclass(frozen=True)
class Cost:
    """The cost of one sample's forward pass: FLOPs (two per multiply-add), layer output values, and parameters."""

    flops: float = 0.0
    activations: float = 0.0
    parameters: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.activations + other.activations, self.parameters + other.parameters)

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.flops * factor, self.activations * factor, round(self.parameters * factor))


class MultiScaleNetwork(nn.Module):
    """A network that can be asked for outputs at up to `levels` resolutions."""

    levels: int
    add_side_heads: Callable[[int], None]  # adds heads to N levels after the finest


def layer_cost(weights: int, width: int, positions: float) -> Cost:
    """Return the cost of a layer with `width` output channels, applied at `positions` positions."""
    return Cost(2 * weights * positions, width * positions, weights)


def list_outputs(outputs: Any, image: Tensor | None = None) -> list[Tensor]:
    """Return a tensor, a sequence or a mapping of tensors as a list, with the main output first."""
    outputs = outputs.values() if isinstance(outputs, Mapping) else outputs
    tensors = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    is_stacked = image is not None and tensors[0].ndim > image.ndim  # as MONAI's DynUNet returns them in training
    return list(tensors[0].unbind(1)) if is_stacked else tensors


def copy_module(module: nn.Module, *, forward_hooks: bool = True) -> nn.Module:
    """Return a deep copy, even of a module that contains a non-leaf tensor, as with `weight_norm`."""
    memo: dict[int, object] = {}
    for part in module.modules():
        memo |= {id(x): x.detach().clone() for x in vars(part).values() if isinstance(x, Tensor) and not x.is_leaf}
        if not forward_hooks:
            memo[id(part._forward_hooks)] = OrderedDict()
    return copy.deepcopy(module, memo)


def record_calls(modules: Iterable[nn.Module], run: Callable[[], object]) -> list[tuple[Any, Any, Any]]:
    """Call `run` without gradients, and return the modules' calls as (module, inputs, output), in finishing order."""
    calls = []
    hooks = [module.register_forward_hook(lambda *call: calls.append(call)) for module in modules]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()
    return calls


def count_flops(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> float:
    """Return the FLOPs (two per multiply-add) of a recorded call of one of the `LAYERS`."""
    source = inputs[0] if getattr(layer, "transposed", False) else output
    return 2 * layer.weight.numel() * source.numel() / len(layer.weight)


def count_parameters(module: nn.Module) -> int:
    """Return the number of values that a module learns."""
    return sum(parameter.numel() for parameter in module.parameters())
