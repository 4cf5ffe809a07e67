"""Dendrites: gated copies of a module, whose outputs are added to its dendrites.

They hang on their modules as hooks, so any network can grow them, and its dendrites parameters keep their names.
"""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from segwright.config import Config
from segwright.networks.copies import copy_module

Activation = Literal["sigmoid", "tanh", "relu"]
CONTAINER_NAME = "dendrites"
"""The network's child that holds them all."""
MAX_DENDRITES = 100
_SPREAD = 0.01


class Site(Config):
    """A module that has, or can grow, `count` dendrites."""

    name: str
    channels: int = Field(ge=1, le=2**16)
    axis: Literal[1, -1] = 1
    """The axis of its output's channels."""
    count: int = Field(default=0, ge=0, le=MAX_DENDRITES)
    activation: Activation = "sigmoid"


class Dendrites(nn.Module):
    """The dendrites of one module."""

    def __init__(self, module: nn.Module, site: Site) -> None:
        super().__init__()
        self._site = site
        self.branches = nn.ModuleList(_random_copy(module) for _ in range(site.count))
        self.gates = nn.ParameterList(torch.zeros(site.channels) for _ in range(site.count))
        self.links = nn.ModuleList(
            nn.ParameterList(torch.zeros(site.channels) for _ in range(earlier)) for earlier in range(site.count)
        )
        """For each dendrite, a weight for each earlier one."""

    def hook(self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Tensor) -> Tensor:
        """Return the module's output with its dendrites' added."""
        shape = (-1, *[1] * (output.ndim - 2 if self._site.axis == 1 else 0))
        earlier: list[Tensor] = []
        for branch, gate, links in zip(self.branches, self.gates, self.links, strict=True):
            drive = branch(*arguments, **options)
            for link, other in zip(links, earlier, strict=True):  # type: ignore[call-overload]
                drive = torch.addcmul(drive, link.view(shape).to(drive.dtype), other)
            earlier.append(getattr(torch, self._site.activation)(drive))
            output = torch.addcmul(output, gate.view(shape).to(output.dtype), earlier[-1])
        return output


class DendriteContainer(nn.ModuleDict):
    """Holds all the dendrites of a network."""

    def forward(self, x: Any) -> Any:
        return x  # a `Sequential` calls all its children


def grow_dendrites(network: nn.Module, sites: tuple[Site, ...]) -> nn.Module:
    """Replace a network's dendrites, in place, by new ones that change no output yet. Absent sites are skipped."""
    if isinstance(getattr(network, CONTAINER_NAME, None), DendriteContainer):
        delattr(network, CONTAINER_NAME)
    modules = dict(network.named_modules())
    for module in modules.values():
        for key, hook in list(module._forward_hooks.items()):
            if isinstance(getattr(hook, "__self__", None), Dendrites):
                del module._forward_hooks[key], module._forward_hooks_with_kwargs[key]
    grown = {site.name: Dendrites(modules[site.name], site) for site in sites if site.count and site.name in modules}
    if grown:
        # A key may hold no dot, and be no attribute of a dictionary.
        network.add_module(
            CONTAINER_NAME,
            DendriteContainer({"on-" + name.replace(".", "-"): dendrites for name, dendrites in grown.items()}),
        )
    for name, dendrites in grown.items():
        modules[name].register_forward_hook(dendrites.hook, with_kwargs=True)
    return network


def _random_copy(module: nn.Module) -> nn.Module:
    """Return a copy with small random parameters, and without the module's hooks."""
    twin = copy_module(module, forward_hooks=False)
    for parameter in (each for each in twin.parameters() if not each.is_meta):
        parameter.data.copy_(_SPREAD * torch.randn(parameter.shape))
        parameter.requires_grad_().grad = None
    for part in twin.modules():
        if hasattr(part, "reset_running_stats"):
            part.reset_running_stats()  # type: ignore[operator]
    return twin
