"""The gradient monitor: the mean size of the gradient in the first layer and in the last of each head."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from segwright.engine.frequency import Frequency
from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report
from segwright.errors import InputError, format_list
from segwright.methods.protocols import Method, Observer, Setup

_SAMPLES = 20000
log = logging.getLogger(__name__)


class GradientMonitor(Method, Observer, Frequency):
    every: int | None = 100
    layers: tuple[str, ...] = ()
    """Others to report, by their names in the network."""
    histograms: bool = True

    def applied(self, setup: Setup) -> Setup:
        known = _layers(setup.network)
        if unknown := [name for name in self.layers if name not in known]:
            raise InputError(
                f"gradient_monitor.layers: there is no layer {unknown[0]}. Give some of {format_list(known, 40)}."
            )
        return replace(setup, plugins=(*setup.plugins, Monitor(self, setup.epoch)))

    def looks(self, step: int, epoch: int) -> bool:
        """At the step with that index."""
        return (step == 0 and (self.every is None or self.every > 0)) or self.is_due(step + 1, epoch)


def mean_sizes(gradients: Mapping[str, Tensor | None], step: int) -> dict[str, float | None]:
    """Also logs them. None stands for a gradient that is missing, or has overflowed under fp16."""
    means = {n: g.abs().mean().item() if g is not None and g.isfinite().all() else None for n, g in gradients.items()}
    said = (f"{name} {'missing' if mean is None else format(mean, '.2e')}" for name, mean in means.items())
    log.info("%s", f"Mean |gradient| at step {step}: {', '.join(said)}")
    return means


class Monitor(Plugin):
    """Reports at the first step, and at its frequency. A layer without a gradient is reported as None."""

    name = "gradient_monitor"

    def __init__(self, config: GradientMonitor, epoch: int) -> None:
        super().__init__()
        self._config, self._epoch, self._is_due = config, epoch, False
        self._known: dict[str, nn.Module] = {}
        self._watched: list[str] = []
        self._hooks: list[Any] = []
        self._ran: dict[str, Any] = {}
        self._gradients: dict[str, Tensor] = {}

    def before_step(self, loop: Loop) -> None:
        self._is_due = self._config.looks(loop.step, self._epoch)
        if self._is_due and (layers := _layers(loop.model)) != self._known:  # the network is new, or has changed
            self._known, self._watched = layers, []
            self._hooks = [layer.register_forward_hook(partial(self._note, name)) for name, layer in layers.items()]

    def before_update(self, loop: Loop, scale: float) -> None:
        if not self._is_due:
            return
        if not self._watched:
            for hook in self._hooks:
                hook.remove()
            order = list(self._ran or self._known)  # a compiled network calls no hooks
            last = _ends(self._ran) or order[-1:]
            named = [name for name in self._config.layers if name in self._known]  # a search drops most of its layers
            self._watched, self._ran = list(dict.fromkeys([order[0], *last, *named])), {}
        for name in self._watched:
            if (gradient := self._known[name].get_parameter("weight").grad) is not None:
                self._gradients[name] = gradient.abs() / scale

    def after_step(self, loop: Loop, report: Report) -> None:
        if not self._is_due:
            return
        means = mean_sizes({name: self._gradients.get(name) for name in self._watched}, loop.step)
        found = {name: gradient for name, gradient in self._gradients.items() if means[name] is not None}
        report.measured["gradients"], self._gradients = means, {}
        for name in self._watched if self._config.histograms else ():
            weight = self._known[name].get_parameter("weight").detach().abs()
            for kind, values in (("weights", weight), ("gradients", found.get(name))):
                if values is not None:
                    report.histograms[f"{kind}/{name}"] = values.flatten()[:: values.numel() // _SAMPLES + 1].cpu()

    def _note(self, name: str, layer: nn.Module, inputs: object, output: Any) -> None:
        self._ran[name] = getattr(output, "grad_fn", None)


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those with a trainable kernel or matrix. Norms and biases are left out."""
    weights = {
        name: dict(module.named_parameters(recurse=False)).get("weight") for name, module in model.named_modules()
    }
    return {
        name: model.get_submodule(name)
        for name, w in weights.items()
        if w is not None and w.ndim > 1 and w.requires_grad
    }


def _ends(outputs: dict[str, Any]) -> Sequence[str]:
    """The layers that feed no other, from their outputs' places in the autograd graph."""
    upstream: set[Any] = set()
    pending = [node for node in outputs.values() if node is not None]
    while pending:
        earlier = {node for node, _ in pending.pop().next_functions if node is not None} - upstream
        upstream |= earlier
        pending += earlier
    return [name for name, node in outputs.items() if node is not None and node not in upstream]
