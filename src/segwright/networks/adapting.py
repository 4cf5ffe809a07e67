"""Loads weights into a network with other inputs or outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from segwright.errors import InputError


@dataclass(frozen=True)
class ShapeChange:
    """How a network's inputs and outputs differ from those that some weights were trained with."""

    old_channels: int
    old_outputs: int
    channels: int
    outputs: Sequence[int | None]
    """For each new output, the old one that it continues, if any."""


def load_matching_weights(
    network: nn.Module, weights: Mapping[str, Tensor], change: ShapeChange
) -> dict[str, list[str]]:
    """Load the weights that fit. Return the names that were `loaded`, `reshaped`, `missing` and `unexpected`."""
    state = network.state_dict()
    names: dict[str, list[str]] = {"loaded": [], "reshaped": [], "missing": []}
    head = _find_head(weights, state, change)
    with torch.no_grad():
        for name, tensor in state.items():
            old = weights.get(name)
            kind = "reshaped"
            if old is None:
                kind = "missing"
            elif name.rpartition(".")[0] == head and old.shape[1:] == tensor.shape[1:] and old.ndim:
                for row, source in enumerate(change.outputs):
                    tensor[row] = tensor[row] if source is None else old[source]
                kind = "loaded" if list(change.outputs) == list(range(len(old))) else kind
            elif old.shape == tensor.shape:
                tensor.copy_(old)
                kind = "loaded"
            elif old.shape[:2] == (*tensor.shape[:1], change.old_channels) and tensor.shape[1:2] == (change.channels,):
                tensor.copy_(old.sum(1, keepdim=True) / change.channels)  # like channels give what they gave before
            else:
                kind = "missing"
            names[kind].append(name)
    if not names["loaded"]:
        raise InputError("--init: none of that model's weights fits this network. Leave the network's settings out.")
    return names | {"unexpected": [name for name in weights if name not in state]}


def _find_head(weights: Mapping[str, Tensor], state: Mapping[str, Tensor], change: ShapeChange) -> str | None:
    """Return the output layer's name: `head`, or in the user's network the last kernel with a row for each output."""
    rows = (change.old_outputs, len(change.outputs))
    names = ["head.weight"] if "head.weight" in weights else reversed(list(weights))
    for name in names:
        if name in state and weights[name].ndim > 1 and (len(weights[name]), len(state[name])) == rows:
            return name.rpartition(".")[0]
    return None
