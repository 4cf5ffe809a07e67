"""Selects which modules of a network grow dendrites."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from segwright.errors import InputError, format_list
from segwright.networks.blocks import ConvBlock
from segwright.networks.dendrites import CONTAINER_NAME, DendriteContainer, Site

_LAYERS = (nn.modules.conv._ConvNd, nn.Linear)


def select_modules(network: nn.Module, wanted: Sequence[str], excluded: Sequence[str]) -> list[str]:
    """Return the names of the outermost modules that match a name or a type. A container stands for its blocks."""
    if hasattr(network, CONTAINER_NAME) and not isinstance(getattr(network, CONTAINER_NAME), DendriteContainer):
        raise InputError(
            f"dendrites: they are kept under the name {CONTAINER_NAME}, which your network uses. Rename that part."
        )
    modules = {
        name: module for name, module in network.named_modules() if name.partition(".")[0] not in ("", CONTAINER_NAME)
    }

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
                and any(isinstance(part, _LAYERS) for part in module.modules())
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
    """Return a site for each named module that `run` calls, and that gives one tensor."""
    sites: dict[str, Site] = {}
    linear_axes: list[int] = []

    def record_site(name: str, module: nn.Module, inputs: object, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim > 1:
            # Linear layers have their channels last, unless they only make a gate from a pooled image.
            is_last = not any(isinstance(part, nn.modules.conv._ConvNd) for part in module.modules())
            is_last &= output.ndim == 2 or linear_axes[-1:] != [2]
            sites[name] = Site(name=name, channels=output.shape[-1 if is_last else 1], axis=-1 if is_last else 1)

    linear = [module for module in network.modules() if isinstance(module, nn.Linear)]
    hooks = [each.register_forward_hook(lambda _, __, output: linear_axes.append(output.ndim)) for each in linear]
    hooks += [network.get_submodule(name).register_forward_hook(partial(record_site, name)) for name in names]
    run()
    for hook in hooks:
        hook.remove()
    if not sites:
        raise InputError("dendrites: the network calls no module that could grow. Name some in dendrites.modules.")
    return list(sites.values())


def _is_unit(module: nn.Module) -> bool:
    """Return whether a module is a layer, or one layer with its norm and activation."""
    layers = sum(isinstance(part, _LAYERS) for part in module.modules())
    # Only one that starts with its layer: our U-Net calls the blocks of its stages one by one.
    is_wrapped = isinstance(module, nn.Sequential) and layers == 1 and isinstance(module[0], _LAYERS)
    return is_wrapped or isinstance(module, (ConvBlock, *_LAYERS))
