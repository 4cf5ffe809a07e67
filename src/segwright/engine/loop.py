"""The one training loop. Nothing else calls backward, steps an optimizer or starts a collective."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import final

import torch
from torch import Tensor, nn

from segwright.engine.budget import Pace
from segwright.engine.gradients import LossScale, unscale_and_clip
from segwright.engine.hardware import Precision, autocast
from segwright.engine.protocols import Phase, Plugin, Report, Stop, Update
from segwright.engine.ranks import Ranks
from segwright.engine.terms import Objective, Term
from segwright.errors import TrainingError, some
from segwright.randomness import torch_seed
from segwright.sampling.batch import Batch, Stream
from segwright.storage.checkpoint import Checkpoint


@final
class Loop:
    def __init__(
        self,
        model: nn.Module,
        phases: Sequence[Phase],
        plugins: Sequence[Plugin] = (),
        *,
        seed: int = 0,
        precision: Precision = "fp32",
        ranks: Ranks | None = None,
    ) -> None:
        self.model, self.phases, self.plugins = model, phases, plugins
        self.seed, self.precision, self.ranks = seed, precision, ranks or Ranks()
        self.device = next(model.parameters()).device
        self.loss_scale = LossScale() if precision == "fp16" else None
        self.step = 0
        """The number of steps done."""
        self.progress = 0.0

    def run(self, pace: Pace) -> Stop | None:
        """Steps until the pace reaches 1, or until a plug-in asks to stop. Returns that request."""
        self.model.train()
        self.progress = pace(self.step)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), torch.enable_grad():
            while self.progress < 1:
                began = time.monotonic()
                self._seed_layers()
                updates = {phase.name: self._update(phase) for phase in self.phases}
                self.step += 1
                self.progress = pace(self.step)
                report = Report(updates, time.monotonic() - began)
                requests = [plugin.after_step(self, report) for plugin in self.plugins]
                if stop := next(filter(None, requests), None):
                    return stop
        return None

    def measure(self, stream: Stream, objective: Objective, batches: int) -> dict[str, Tensor]:
        """Each term's unweighted value over the stream's first batches and all ranks. Changes no state."""
        totals: dict[str, Tensor] = {}
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                for index in range(batches):
                    terms = self._forward(objective, stream.batch(index, self.ranks.rank, self.ranks.world))
                    totals = {name: term.sums + totals.get(name, 0) for name, term in terms.items()}
        finally:
            for module, mode in modes.items():
                module.training = mode
        return {name: terms[name].value(sums) for name, sums in self.ranks.pool(totals).items()}

    def _update(self, phase: Phase) -> Update:
        parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad and phase.trains(name)}
        scale = self.loss_scale.factor if self.loss_scale else 1.0
        means: dict[str, float] = defaultdict(float)
        samples, data_seconds = 0, 0.0
        self.model.zero_grad()
        for part in range(phase.accumulate):
            began = time.monotonic()
            batch = phase.stream.batch(self.step * phase.accumulate + part, self.ranks.rank, self.ranks.world)
            data_seconds += time.monotonic() - began
            samples += len(batch.cases)

            terms = self._forward(phase.objective, batch)
            pooled = self.ranks.pool({name: term.sums for name, term in terms.items()})
            values = torch.stack([term.weight * term.value(pooled[name]) for name, term in terms.items()])
            (values.sum() * (scale / phase.accumulate)).backward(inputs=list(parameters.values()))
            # The sums are pooled, so every rank sees a NaN that arose on any of them.
            for name, value in zip(terms, values.tolist(), strict=True):
                if not math.isfinite(value):
                    raise self._diverged(f"the loss term '{name}' is {value}", batch)
                means[name] += value / phase.accumulate

        self.ranks.add_gradients(parameters.values())
        norm = unscale_and_clip(parameters.values(), scale=scale, limit=phase.optimizer.config.clip_norm)
        rate = phase.optimizer.config.rate * phase.schedule.factor(self.progress)
        if math.isfinite(norm):
            phase.optimizer.step(parameters, rate)
        elif self.loss_scale is None:  # under fp16 an overflow is normal, and costs only this update
            raise self._diverged("the gradient is not finite", batch)
        if self.loss_scale:
            self.loss_scale.update(finite=math.isfinite(norm))
        return Update(dict(means), rate, norm, samples, data_seconds)

    def _forward(self, objective: Objective, batch: Batch) -> Mapping[str, Term]:
        with autocast(self.device, self.precision):
            return objective(self.model, batch)

    def _seed_layers(self) -> None:
        """Dropout and the like draw from torch's own generator, which is keyed by the step like all else."""
        seed = torch_seed(self.seed, "layers", self.step, self.ranks.rank)
        cuda = self.device.type == "cuda"
        (torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator).manual_seed(seed)

    def _diverged(self, what: str, batch: Batch) -> TrainingError:
        return TrainingError(
            f"At step {self.step + 1} {what}, on the cases {some(dict.fromkeys(batch.cases))}. "
            "Check those cases, or lower optimizer.rate."
        )

    def snapshot(self) -> Checkpoint:
        """All that is needed to go on exactly as if there had been no break. The tensors are not copied."""
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for phase in self.phases:
            tensors |= {f"optimizer/{phase.name}/{key}": tensor for key, tensor in phase.optimizer.state.items()}
        record = {
            "step": self.step,
            "progress": self.progress,
            "loss_scale": self.loss_scale and asdict(self.loss_scale),
            "plugins": {plugin.name: plugin.state for plugin in self.plugins if plugin.state},
        }
        return Checkpoint(record, tensors)

    def restore(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.record
        self.model.load_state_dict(checkpoint.group("model"))
        for phase in self.phases:
            phase.optimizer.state = checkpoint.group(f"optimizer/{phase.name}")
        self.step, self.progress = record["step"], record["progress"]
        if self.loss_scale and record["loss_scale"]:
            self.loss_scale = LossScale(**record["loss_scale"])
        for plugin in self.plugins:
            plugin.state.update(record["plugins"].get(plugin.name, {}))
