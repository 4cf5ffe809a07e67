"""The user's own network, loss, metrics and plug-ins."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from segwright.config import Config
from segwright.engine.protocols import Plugin
from segwright.engine.terms import Term, ratio
from segwright.errors import InputError
from segwright.networks.copies import copy_of
from segwright.plugins import load_plugin
from segwright.sampling.batch import Target

FROM_PYTHON = "python"
Network = nn.Module | Callable[[int, int], nn.Module]
"""A module, or what makes one from the numbers of channels and outputs."""
Measure = Callable[..., Any]


class Custom(Config):
    """Each is the name of an entry point, or `python` where it was given in a call."""

    network: str | None = None
    loss: str | None = None
    metrics: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class UserParts:
    network: Network | None = None
    loss: Measure | None = None
    metrics: Mapping[str, Measure] = field(default_factory=dict)
    plugins: Sequence[Plugin] = ()

    @property
    def settings(self) -> dict[str, Any]:
        return {f"custom.{name}": FROM_PYTHON for name in ("network", "loss") if getattr(self, name) is not None}

    def resolved(self, custom: Custom) -> "UserParts":
        """With those that the plan names."""

        def part(given: Any, name: str | None, what: str, group: Any) -> Any:
            if given is None and name == FROM_PYTHON:
                raise InputError(f"This model's {what} was given in Python. Give it again, as {what}=..., in Python.")
            return load_plugin(group, name) if given is None and name else given

        return UserParts(
            network=part(self.network, custom.network, "network", "networks"),
            loss=part(self.loss, custom.loss, "loss", "losses"),
            metrics={name: load_plugin("metrics", name) for name in custom.metrics} | dict(self.metrics),
            plugins=self.plugins,
        )


def built(network: Network, channels: int, outputs: int) -> nn.Module:
    """A module that was given is copied, so that the caller's stays as it was."""
    return copy_of(network) if isinstance(network, nn.Module) else network(channels, outputs)


def takes_weight(measure: Measure) -> bool:
    return "weight" in inspect.signature(measure.forward if isinstance(measure, nn.Module) else measure).parameters


def as_terms(measure: Measure, name: str, output: Tensor, target: Target) -> dict[str, Term]:
    """`measure(output, truth)` gives a mean over the samples, a `Term`, or a mapping of those."""
    if isinstance(measure, nn.Module):
        measure.to(output.device)
    with torch.autocast(output.device.type, enabled=False):
        found = measure(output, target.values, **({"weight": target.counted} if takes_weight(measure) else {}))

    def term(value: Any) -> Term:
        if isinstance(value, Term):
            return value
        mean = torch.as_tensor(value, device=output.device).to(output.dtype).nanmean()
        return Term(torch.stack([mean, torch.ones_like(mean)]) * len(output), ratio)

    return {key: term(value) for key, value in (found if isinstance(found, Mapping) else {name: found}).items()}
