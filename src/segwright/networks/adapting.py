"""Loading weights into a network with other inputs or outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from segwright.errors import InputError


@dataclass(frozen=True)
class Change:
    old_channels: int
    old_outputs: int
    channels: int
    outputs: Sequence[int | None]
    """For each new output, the old one that it continues, if any."""


def load_adapted(network: nn.Module, weights: Mapping[str, Tensor], change: Change) -> dict[str, list[str]]:
    """Returns the names that were `loaded`, `reshaped`, `missing` (they stay as they were) and `unexpected`."""
    own = network.state_dict()
    found: dict[str, list[str]] = {"loaded": [], "reshaped": [], "missing": []}
    heads = {name.rpartition(".")[0] for name in weights if name in own and _is_head(name, weights, own, change)}
    with torch.no_grad():
        for name, tensor in own.items():
            old, kind = weights.get(name), "reshaped"
            if old is None:
                kind = "missing"
            elif name.rpartition(".")[0] in heads and old.shape[1:] == tensor.shape[1:] and old.ndim:
                for row, source in enumerate(change.outputs):
                    tensor[row] = tensor[row] if source is None else old[source]
                kind = "loaded" if list(change.outputs) == list(range(len(old))) else kind
            elif old.shape == tensor.shape:
                tensor.copy_(old)
                kind = "loaded"
            elif old.ndim > 1 and (old.shape[1], tensor.shape[1], len(old)) == (
                change.old_channels,
                change.channels,
                len(tensor),
            ):
                tensor.copy_(old.sum(1, keepdim=True) / change.channels)  # like channels give what they gave before
            else:
                kind = "missing"
            found[kind].append(name)
    if not found["loaded"]:
        raise InputError("--init: none of that model's weights fits this network. Leave the network's settings out.")
    return found | {"unexpected": [name for name in weights if name not in own]}


def _is_head(name: str, weights: Mapping[str, Tensor], own: Mapping[str, Tensor], change: Change) -> bool:
    """Ours is named so. In another network, it is the last kernel with a row for each output."""

    def fits(key: str) -> bool:
        return (
            key in own
            and weights[key].ndim > 1
            and (len(weights[key]), len(own[key])) == (change.old_outputs, len(change.outputs))
        )

    return fits(name) and name == ("head.weight" if "head.weight" in weights else [*filter(fits, weights)][-1])
