"""The one training loop, and its plug-ins. Outside `engine`, nothing calls backward, steps or starts a collective."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn

from segwright.engine.budget import Pace
from segwright.engine.devices import is_out_of_memory
from segwright.engine.hardware import Precision, autocast, move_network, tune_convolutions
from segwright.engine.optimizers import LossScale
from segwright.engine.protocols import Phase, Report, Restart, Stop, Update
from segwright.engine.ranks import Ranks, pool_batch_norms
from segwright.engine.terms import Objective
from segwright.engine.updates import Updater
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.randomness import torch_seed
from segwright.sampling.batch import Stream
from segwright.storage.checkpoint import Checkpoint


class Plugin:
    """The base class of plug-ins, which read the loop, and return a request to change its course.

    Every rank has its own instance, and all instances must make the same decisions. Only rank 0's state is saved.
    """

    name: str = "Plugin"
    """The key under which its state is saved. By default, the name of its class."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        """Plain data that is saved in each checkpoint and restored on resuming."""
        self.tensors: dict[str, Tensor] = {}
        """Tensors that are saved in each checkpoint, and restored on the CPU."""

    def restart(self, loop: "Loop") -> Restart | None:
        """Return a request to restart, or None. Called before each step, and before `finish` at progress 1."""
        return None

    def restarted(self, loop: "Loop", request: Restart) -> None:
        """Called after any plug-in's restart, which may have changed the weights or the learning rate."""

    def before_step(self, loop: "Loop") -> None:
        """Called before each step, which `loop.step` does not count yet."""

    def before_update(self, loop: "Loop", scale: float) -> None:
        """Called when a phase's gradients are pooled and not yet clipped. They are `scale` times the true gradients."""

    def rate(self, loop: "Loop", planned: float, base: float) -> float:
        """Return an update's learning rate. `planned` is from the schedule and earlier plug-ins, `base` the initial."""
        return planned

    def finish(self, loop: "Loop") -> None:
        """Called at the end, after the last checkpoint is saved. It may change the weights of the final model."""

    def after_step(self, loop: "Loop", report: Report) -> Stop | None:
        """Return a request to stop, or None. `loop.step` and `loop.progress` (1 at the end) include this step."""
        return None


@final
class Loop:
    """Trains a model in phases, with plug-ins.

    `reshape` applies a `Restart`'s architecture to the model, in place. If the device runs out of memory, a batch may
    be split into up to `max_pieces`. With `compiles`, training runs the model through `torch.compile`.
    """

    def __init__(
        self,
        model: nn.Module,
        phases: Sequence[Phase],
        plugins: Sequence[Plugin] = (),
        *,
        seed: int = 0,
        precision: Precision = "fp32",
        ranks: Ranks | None = None,
        reshape: Callable[[nn.Module, Mapping[str, Any]], object] | None = None,
        max_pieces: int = 1,
        compiles: bool = False,
    ) -> None:
        if len({plugin.name for plugin in plugins}) < len(plugins):
            names = format_list((plugin.name for plugin in plugins), 20)
            raise InputError(f"Two plug-ins have the same name, among {names}. Rename yours.")
        self.model = model
        self.phases = phases
        self.plugins = plugins
        self.seed = seed
        self.precision = precision
        self.ranks = ranks or Ranks()
        self.device = next(model.parameters()).device
        pool_batch_norms(model, self.ranks)
        self.loss_scales = {phase.name: LossScale() for phase in phases if precision == "fp16"}
        self.step = 0
        """The number of steps done."""
        self.progress = 0.0
        """The fraction of the budget that is used, from 0 to 1."""
        self.span = (0.0, 1.0)
        """The interval of progress that the schedules run over."""
        self.edits: list[dict[str, Any]] = []
        """Each change of architecture, with its step."""
        self._reshape = reshape
        self.skipped: dict[str, int] = {}
        """For each phase, how many updates in a row were dropped."""
        self.runs_ahead = self.device.type != "cpu"
        """Whether a step is checked for NaN only once the next is queued, so that the device never stands idle."""
        self.pieces = 1
        """The number of passes among which a batch's samples are divided."""
        self._max_pieces = max_pieces if self.ranks.world == 1 else 1  # the other ranks would not know
        self._updaters = {
            phase.name: Updater(self, phase, self._inspect_gradients, partial(self._choose_rate, phase))
            for phase in phases
        }
        if compiles:
            model.compile(dynamic=False)

    @property
    def structure(self) -> dict[str, Any]:
        """The model's architecture settings after all edits."""
        return {key: value for edit in self.edits for key, value in edit["structure"].items()}

    def run(self, pace: Pace) -> Stop | None:
        """Step until the pace reaches 1, or until a plug-in asks to stop, and return that request."""
        self.model.train()
        self.ranks.take_first(self.model.state_dict().values())
        self.progress = self.ranks.highest(pace(self.step))
        self.span = (min(self.span[0], self.progress), self.span[1])  # a larger budget sets the progress back
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(tune_convolutions())
            stack.callback(self._reset_updaters)
            stop = self._step_until_over(pace)
            self._check_pending()
            return stop

    def _step_until_over(self, pace: Pace) -> Stop | None:
        is_cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
        first_step = self.step
        while self.progress < 1:
            began = time.monotonic()
            self._apply_restarts()
            generator.manual_seed(torch_seed(self.seed, "layers", self.step, self.ranks.rank))  # for dropout
            for plugin in self.plugins:
                plugin.before_step(self)
            updates = {phase.name: self._update(phase, self.step == first_step) for phase in self.active_phases()}
            if is_cuda and self.step == first_step:  # cuDNN has tried kernels that take all the memory there is
                torch.cuda.reset_peak_memory_stats(self.device)
            self.step += 1
            self.progress = self.ranks.highest(pace(self.step))  # each rank has its own clock
            report = Report(updates, time.monotonic() - began)
            requests = [plugin.after_step(self, report) for plugin in self.plugins]
            stop = max(filter(None, requests), key=lambda request: request.finished, default=None)
            level = self.ranks.highest(0 if stop is None else 1 + stop.finished)  # 1 pauses, and 2 finishes
            if level:
                self.progress = 1.0 if level > 1 else self.progress
                return stop or Stop("another rank stopped", finished=level > 1)
        return None

    def finish(self) -> None:
        """Let the plug-ins make the final model."""
        self._apply_restarts()
        for plugin in self.plugins:
            plugin.finish(self)

    def active_phases(self) -> list[Phase]:
        """Return the phases that take part in the coming step."""
        return [phase for phase in self.phases if phase.start <= self.progress and phase.is_active()]

    def measure(self, stream: Stream, objective: Objective, batches: int) -> dict[str, Tensor]:
        """Return each term's weighted value over the stream's first batches and all ranks. No state changes."""
        totals: dict[str, Tensor] = {}
        with self.observing():
            for index in range(batches):
                batch = stream.batch(index, self.ranks.rank, self.ranks.world)
                with autocast(self.device, self.precision):
                    terms = objective(self.model, batch)
                totals = {name: term.sums + totals.get(name, 0) for name, term in terms.items()}
        return {name: terms[name].weight * terms[name].value(sums) for name, sums in self.ranks.pool(totals).items()}

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Put the model in evaluation mode without gradients for the block, and restore its modes afterwards."""
        self._check_pending()
        modes = {module: module.training for module in self.model.modules()}
        compiled = self.model._compiled_call_impl
        self.model._compiled_call_impl = None  # compiling it again for these few passes would never pay
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model._compiled_call_impl = compiled
            for module, mode in modes.items():
                module.training = mode

    def _apply_restarts(self) -> None:
        for request in filter(None, (plugin.restart(self) for plugin in self.plugins)):
            self._check_pending()
            self._reset_updaters()
            if request.structure:
                self.edits.append({"step": self.step, "structure": dict(request.structure)})
                self._rebuild()
            self.model.load_state_dict(request.weights, strict=False)
            self.ranks.take_first(self.model.state_dict().values())
            for phase in self.phases:
                phase.optimizer.state = {}
            self.loss_scales = {name: LossScale() for name in self.loss_scales}
            self.span = (self.progress, request.until) if request.until > self.progress else self.span
            for plugin in self.plugins:
                plugin.restarted(self, request)

    def _rebuild(self) -> None:
        """Apply the edited architecture. There is no wrapper to renew: parameters are looked up by name."""
        assert self._reshape, "this loop was given no way to change its model"
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(torch_seed(self.seed, "structure", self.step))
            self._reshape(self.model, self.structure)
        pool_batch_norms(move_network(self.model, self.device).train(), self.ranks)

    def _update(self, phase: Phase, is_first: bool) -> Update:
        """Make the phase's update. If the compiler fails or the memory runs out, try again in a humbler way."""
        while True:
            try:
                return self._updaters[phase.name].update()
            except Exception as error:
                if is_out_of_memory(error) and self.pieces < self._max_pieces:
                    self.pieces = min(2 * self.pieces, self._max_pieces)
                    message = "%s ran out of memory, so each batch is now learnt in %d pieces, which is slower."
                    log.warning(message, self.device, self.pieces)
                elif is_first and self.model._compiled_call_impl and not is_out_of_memory(error):
                    self.model._compiled_call_impl = None
                    cause = str(error).strip().partition("\n")[0]
                    log.warning("The network could not be compiled, so it runs uncompiled: %s", cause)
                else:
                    raise
            self._reset_updaters()

    def _inspect_gradients(self, scale: float) -> None:
        for plugin in self.plugins:
            plugin.before_update(self, scale)

    def _choose_rate(self, phase: Phase) -> float:
        base = phase.optimizer.config.lr
        rate = base * phase.schedule.factor((self.progress - self.span[0]) / (self.span[1] - self.span[0]))
        for plugin in self.plugins:
            rate = plugin.rate(self, rate, base)
        return rate

    def _check_pending(self) -> None:
        for updater in self._updaters.values():
            updater.check_pending()

    def _reset_updaters(self) -> None:
        for updater in self._updaters.values():
            updater.reset()

    def snapshot(self) -> Checkpoint:
        """Return all that is needed to resume exactly as if there had been no break. The tensors are not copied."""
        self._check_pending()
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for phase in self.phases:
            tensors |= {f"optimizer/{phase.name}/{key}": tensor for key, tensor in phase.optimizer.state.items()}
        for plugin in self.plugins:
            tensors |= {f"plugin/{plugin.name}/{key}": tensor for key, tensor in plugin.tensors.items()}
        record = {
            "step": self.step,
            "progress": self.progress,
            "span": self.span,
            "edits": self.edits,
            "structure": self.structure,
            "skipped": self.skipped,
            "loss_scales": {name: asdict(scale) for name, scale in self.loss_scales.items()},
            "plugins": {plugin.name: plugin.state for plugin in self.plugins if plugin.state},
        }
        return Checkpoint(record, tensors)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Resume from a checkpoint that `snapshot` made."""
        record = checkpoint.record
        self.span = tuple(record.get("span", self.span))
        self.edits = list(record.get("edits", ()))
        if self.edits:
            self._rebuild()
        self.model.load_state_dict(checkpoint.group("model"))
        for phase in self.phases:
            phase.optimizer.state = checkpoint.group(f"optimizer/{phase.name}")
        self.step = record["step"]
        self.progress = record["progress"]
        self.skipped = dict(record["skipped"])
        stored = record.get("loss_scales") or {"main": record.get("loss_scale")}  # a record has either key
        self.loss_scales = {name: LossScale(**stored.get(name) or {}) for name in self.loss_scales}
        for plugin in self.plugins:
            plugin.state.update(record["plugins"].get(plugin.name, {}))
            plugin.tensors.update(checkpoint.group(f"plugin/{plugin.name}"))
