"""Log the mean absolute gradient of the first layer and of each output layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from segwright.engine.frequency import Frequency
from segwright.engine.loop import Loop
from segwright.engine.protocols import Report
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.methods.base import Method, MethodPlugin, Observer, Setup

_MAX_HISTOGRAM_VALUES = 20000


class GradientMonitor(Method, Observer, Frequency):
    """Logs gradients at the first step, and then every `every` steps or epochs."""

    apply_order = 110
    every: int | None = 100
    layers: tuple[str, ...] = ()
    """More layers to report, by their names in the network."""
    histograms: bool = True

    def applied(self, setup: Setup) -> Setup:
        known = _trainable_layers(setup.network)
        for name in self.layers:
            if name not in known:
                choice = format_list(known, 40)
                raise InputError(f"gradient_monitor.layers: there is no layer {name}. Available layers: {choice}.")
        return replace(setup, plugins=(*setup.plugins, _GradientPlugin(self, setup)))

    def is_reporting(self, step: int, epoch: int) -> bool:
        """Return whether to log at the zero-based `step`. `epoch` is the number of steps per epoch."""
        return (step == 0 and (self.every is None or self.every > 0)) or self.is_due(step + 1, epoch)


def log_mean_gradients(gradients: Mapping[str, Tensor | None], step: int) -> dict[str, float | None]:
    """Log and return each gradient's mean absolute value, or None if it is missing or has overflowed under fp16."""
    means = {n: g.abs().mean().item() if g is not None and g.isfinite().all() else None for n, g in gradients.items()}
    texts = (f"{name} {'missing' if mean is None else format(mean, '.2e')}" for name, mean in means.items())
    log.info("%s", f"Mean |gradient| at step {step}: {', '.join(texts)}")
    return means


class _GradientPlugin(MethodPlugin):
    """Measures the gradients. It finds the first and last layers from the first forward pass that it sees."""

    def __init__(self, config: GradientMonitor, setup: Setup) -> None:
        super().__init__(config, setup)
        self._is_due = False
        self._layers: dict[str, nn.Module] = {}
        self._watched: list[str] = []
        self._hooks: list[Any] = []
        self._output_nodes: dict[str, Any] = {}
        self._gradients: dict[str, Tensor] = {}

    def before_step(self, loop: Loop) -> None:
        self._is_due = self.config.is_reporting(loop.step, self.setup.epoch)
        if not self._is_due:
            return
        layers = _trainable_layers(loop.model)
        if layers != self._layers:  # the network is new, or has changed
            self._layers = layers
            self._watched = []
            self._hooks = [layers[name].register_forward_hook(partial(self._record_output, name)) for name in layers]

    def before_update(self, loop: Loop, scale: float) -> None:
        if not self._is_due:
            return
        if not self._watched:
            for hook in self._hooks:
                hook.remove()
            order = list(self._output_nodes or self._layers)  # a compiled network calls no hooks
            last = _final_layers(self._output_nodes) or order[-1:]
            named = [name for name in self.config.layers if name in self._layers]  # a search may have pruned them
            self._watched = list(dict.fromkeys([order[0], *last, *named]))
            self._output_nodes = {}
        for name in self._watched:
            gradient = self._layers[name].get_parameter("weight").grad
            if gradient is not None:
                self._gradients[name] = gradient.abs() / scale

    def after_step(self, loop: Loop, report: Report) -> None:
        if not self._is_due:
            return
        means = log_mean_gradients({name: self._gradients.get(name) for name in self._watched}, loop.step)
        report.measured["gradients"] = means
        for name in self._watched:
            gradient = self._gradients.pop(name, None)
            if self.config.histograms:
                report.histograms[f"weights/{name}"] = _subsample_abs(self._layers[name].get_parameter("weight"))
                if gradient is not None and means[name] is not None:
                    report.histograms[f"gradients/{name}"] = _subsample_abs(gradient)

    def _record_output(self, name: str, layer: nn.Module, inputs: object, output: Any) -> None:
        base = getattr(output, "_base", None)  # a view's own node leaves the graph if the view is changed in place
        self._output_nodes[name] = getattr(output if base is None else base, "grad_fn", None)


def _subsample_abs(values: Tensor) -> Tensor:
    return values.detach().flatten()[:: values.numel() // _MAX_HISTOGRAM_VALUES + 1].abs().cpu()


def _trainable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules with a trainable kernel or matrix, by name."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    kernels = {name for name, weight in weights.items() if weight.ndim > 1 and weight.requires_grad}
    return {name: module for name, module in model.named_modules() if f"{name}.weight".lstrip(".") in kernels}


def _final_layers(outputs: dict[str, Any]) -> Sequence[str]:
    """Return the layers that feed no other, from their outputs' nodes in the autograd graph."""
    upstream: set[Any] = set()
    pending = [node for node in outputs.values() if node is not None]
    while pending:
        earlier = {node for node, _ in pending.pop().next_functions if node is not None} - upstream
        upstream |= earlier
        pending += earlier
    return [name for name, node in outputs.items() if node is not None and node not in upstream]
