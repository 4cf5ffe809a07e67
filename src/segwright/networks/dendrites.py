"""Dendrites: gated copies of a module, whose outputs are added to the module's.

They are attached as forward hooks, so any network can grow them, and its parameters keep their names.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from segwright.config import Config
from segwright.errors import InputError, format_list
from segwright.networks.blocks import ConvBlock
from segwright.networks.modules import LAYERS, copy_module, record_calls

Activation = Literal["sigmoid", "tanh", "relu"]
MAX_DENDRITES = 100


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
        """Return the module's output plus its dendrites' outputs."""
        shape = (-1, *[1] * (output.ndim - 2 if self._site.axis == 1 else 0))
        earlier: list[Tensor] = []
        for branch, gate, links in zip(self.branches, self.gates, self.links, strict=True):
            drive = branch(*arguments, **options)
            for link, other in zip(links, earlier, strict=True):  # type: ignore[call-overload]
                drive = torch.addcmul(drive, link.view(shape).to(drive.dtype), other)
            earlier.append(getattr(torch, self._site.activation)(drive))
            output = torch.addcmul(output, gate.view(shape).to(output.dtype), earlier[-1])
        return output


class _Container(nn.ModuleDict):
    """Contains all the dendrites of a network, as its child `dendrites`."""

    def forward(self, x: Any) -> Any:
        return x  # a `Sequential` calls all its children


def grow_dendrites(network: nn.Module, sites: tuple[Site, ...]) -> nn.Module:
    """Replace a network's dendrites in place. The new dendrites change no output yet. Absent sites are skipped."""
    if isinstance(getattr(network, "dendrites", None), _Container):
        del network.dendrites
    modules = dict(network.named_modules())
    for module in modules.values():
        for key, hook in list(module._forward_hooks.items()):
            if isinstance(getattr(hook, "__self__", None), Dendrites):
                del module._forward_hooks[key], module._forward_hooks_with_kwargs[key]
    grown = {site.name: Dendrites(modules[site.name], site) for site in sites if site.count and site.name in modules}
    if grown:  # a key cannot contain a dot, or be the name of a `ModuleDict` attribute
        network.dendrites = _Container({"on-" + name.replace(".", "-"): each for name, each in grown.items()})
    for name, dendrites in grown.items():
        modules[name].register_forward_hook(dendrites.hook, with_kwargs=True)
    return network


def _random_copy(module: nn.Module) -> nn.Module:
    """Return a copy with small random parameters, and without the module's hooks."""
    clone = copy_module(module, forward_hooks=False)
    for parameter in (each for each in clone.parameters() if not each.is_meta):
        parameter.data.copy_(0.01 * torch.randn(parameter.shape))
        parameter.requires_grad_().grad = None
    for part in clone.modules():
        if hasattr(part, "reset_running_stats"):
            part.reset_running_stats()  # type: ignore[operator]
    return clone


def select_modules(network: nn.Module, wanted: Sequence[str], excluded: Sequence[str]) -> list[str]:
    """Return the names of the outermost modules that match a name or a type. A container stands for its blocks."""
    if hasattr(network, "dendrites") and not isinstance(network.dendrites, _Container):
        raise InputError("dendrites: they are kept under that name, which your network uses too. Rename that part.")
    modules = {name: each for name, each in network.named_modules() if name.partition(".")[0] not in ("", "dendrites")}

    def matches(name: str, words: Sequence[str]) -> bool:
        return any(word.lower() in (name.lower(), type(modules[name]).__name__.lower()) for word in words)

    def walk(parent: str, is_wanted: bool) -> Iterator[str]:
        for child, module in network.get_submodule(parent).named_children():
            name = f"{parent}.{child}".lstrip(".")
            if name not in modules or matches(name, excluded):
                continue
            inside = [each for each in modules if each.startswith(f"{name}.")]
            is_named = matches(name, wanted)
            if _is_unit(module):
                if is_wanted or is_named or any(matches(each, wanted) for each in inside):
                    yield name
            elif (
                is_named
                and any(isinstance(part, LAYERS) for part in module.modules())
                and not isinstance(module, nn.ModuleList | nn.ModuleDict)
                and type(module) is not nn.Sequential
                and not any(matches(each, excluded) for each in inside)
            ):
                yield name
            else:
                yield from walk(name, is_wanted or is_named)

    for key, words in (("modules", wanted), ("exclude", excluded)):
        unknown = [word for word in words if not any(matches(name, [word]) for name in modules)]
        if unknown:
            types = dict.fromkeys(type(module).__name__ for module in modules.values())
            raise InputError(
                f"dendrites.{key}: the network has no module {unknown[0]}. "
                f"Give a type, of {format_list(types, 12)}, or a name, of {format_list(modules, 12)}."
            )
    return list(walk("", not wanted))


def find_sites(network: nn.Module, names: Sequence[str], run: Callable[[], object]) -> list[Site]:
    """Return a site for each named module that `run` calls, and that returns one tensor."""
    sites: dict[str, Site] = {}
    named = {network.get_submodule(name): name for name in names}
    linear = {module for module in network.modules() if isinstance(module, nn.Linear)}
    is_pooled = False
    for module, _, output in record_calls(linear | named.keys(), run):
        if module in linear:
            is_pooled = output.ndim == 2
        if module in named and isinstance(output, Tensor) and output.ndim > 1:
            # Linear layers have their channels last, unless they only make a gate from a pooled image.
            has_convolution = any(isinstance(part, nn.modules.conv._ConvNd) for part in module.modules())
            axis: Literal[1, -1] = 1 if has_convolution or (is_pooled and output.ndim > 2) else -1
            sites[named[module]] = Site(name=named[module], channels=output.shape[axis], axis=axis)
    if not sites:
        raise InputError("dendrites: the network calls no module that could grow. Name some in dendrites.modules.")
    return list(sites.values())


def _is_unit(module: nn.Module) -> bool:
    """Return whether a module is a layer, or one layer with its norm and activation."""
    layers = sum(isinstance(part, LAYERS) for part in module.modules())
    # It must start with its layer, since the built-in U-Net calls the blocks of its stages one by one.
    is_wrapped = isinstance(module, nn.Sequential) and layers == 1 and isinstance(module[0], LAYERS)
    return is_wrapped or isinstance(module, (ConvBlock, *LAYERS))
