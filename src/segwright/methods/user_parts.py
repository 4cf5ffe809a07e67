"""The custom network, loss, metrics and plug-ins that a user passes to `train`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from segwright.config import Config
from segwright.engine.loop import Plugin
from segwright.engine.terms import Term, ratio
from segwright.networks.custom_architecture import FROM_PYTHON, Network, load_custom_part
from segwright.plugins import load_plugin
from segwright.sampling.batch import Target

Measure = Callable[..., Any]
"""A loss or a metric: a function of the network's output and the ground truth."""


class Custom(Config):
    """The section `custom` of a plan: the names of entry points, or `python` for a part that was passed to `train`."""

    network: str | None = None
    loss: str | None = None
    metrics: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class UserParts:
    """The parts that the user passed to `train`."""

    network: Network | None = None
    loss: Measure | None = None
    metrics: Mapping[str, Measure] = field(default_factory=dict)
    plugins: Sequence[Plugin] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that record which parts came from Python."""
        return {f"custom.{name}": FROM_PYTHON for name in ("network", "loss") if getattr(self, name) is not None}

    def resolve(self, custom: Custom) -> "UserParts":
        """Return these parts with the installed loss and metrics that a plan names."""
        loss = self.loss
        if loss is None and custom.loss:
            loss = load_custom_part(custom.loss, "loss", "losses")
        metrics = {name: load_plugin("metrics", name) for name in custom.metrics} | dict(self.metrics)
        return replace(self, loss=loss, metrics=metrics)


def takes_weight(measure: Measure) -> bool:
    """Return whether a loss or metric has an argument called `weight`."""
    return "weight" in inspect.signature(measure.forward if isinstance(measure, nn.Module) else measure).parameters


def compute_custom_terms(measure: Measure, name: str, output: Tensor, target: Target) -> dict[str, Term]:
    """Call a custom loss or metric, which may return a mean, a `Term` or a mapping of those, and return named terms."""
    if isinstance(measure, nn.Module):
        measure.to(output.device)
    with torch.autocast(output.device.type, enabled=False):
        result = measure(output, target.values, **({"weight": target.counted} if takes_weight(measure) else {}))

    def term(value: Any) -> Term:
        if isinstance(value, Term):
            return value
        mean = torch.as_tensor(value, device=output.device).to(output.dtype).nanmean()
        return Term(torch.stack([mean, torch.ones_like(mean)]) * len(output), ratio)

    return {key: term(value) for key, value in (result if isinstance(result, Mapping) else {name: result}).items()}
