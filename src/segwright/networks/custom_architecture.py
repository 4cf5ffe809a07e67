"""A custom network as an `Architecture`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from segwright.engine.hardware import channels_last
from segwright.errors import InputError, format_shape
from segwright.networks.architecture import Architecture
from segwright.networks.dendrites import Site, grow_dendrites
from segwright.networks.modules import copy_module, list_outputs
from segwright.plugins import Group, load_plugin
from segwright.volumes.box import Shape

FROM_PYTHON = "python"
"""What a plan stores in place of an entry point's name, for a part that was passed to `train`."""
Network = nn.Module | Callable[[int, int], nn.Module]
"""A module, or a function that builds one from the numbers of input channels and outputs."""


def load_custom_part(name: str, argument: str, group: Group) -> Any:
    """Return the installed network or loss that a plan names. Raise if it came from Python and was not passed again."""
    if name == FROM_PYTHON:
        raise InputError(f"This model's {argument} was given in Python. Give it again, as {argument}=..., in Python.")
    return load_plugin(group, name)


@dataclass(frozen=True, kw_only=True)
class CustomArchitecture(Architecture):
    """A custom network. The planned U-Net is never built, and only stands in for it in cost estimates."""

    name: str
    """The name of its entry point, or `FROM_PYTHON`."""
    source: Network | None = field(default=None, compare=False)
    """What the user passed in Python, which takes precedence over the name."""

    is_custom = True
    has_fixed_window = True
    dropout_remedy = "Add dropout layers to your network, and train it again."
    role = "Not built, since the network is your own. It stands in for yours in the estimates."

    def describe(self) -> str:
        return "with your own network"

    def _build_plain(self) -> nn.Module:
        source = load_custom_part(self.name, "network", "networks") if self.source is None else self.source
        if isinstance(source, nn.Module):
            return copy_module(source)  # the caller's module stays as it was
        return source(self.channels, self.head.outputs)

    def build_for_training(self, patch: Shape, prior: Tensor | None) -> nn.Module:
        network = self._build_plain()
        inputs = channels_last(torch.zeros(1, self.channels, *patch))
        try:
            with torch.no_grad():
                found = tuple(list_outputs(network.cpu().eval()(inputs))[0].shape)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"Your network cannot take an input of {format_shape(inputs.shape)} ({str(error).splitlines()[0]}). "
                "Check its channels and axes, or set a patch that it can take."
            ) from error
        wanted = (1, self.head.outputs, *patch)
        if not self.head.decoders:
            found = (1, math.prod(found))
            wanted = wanted[:2]
        if found != wanted:
            needed = f"this data needs logits of {format_shape(wanted)}"
            raise InputError(f"Your network's first output is {format_shape(found)}, but {needed}.")
        return grow_dendrites(network, self.structure.grown)

    def build_empty(self) -> nn.Module:
        return self.build()

    def kept_settings(self) -> dict[str, Any]:
        return super().kept_settings() | {"custom.network": self.name}

    def is_output_layer(self, site: Site) -> bool:
        return site.channels == self.head.outputs  # any module of that width may be a head
