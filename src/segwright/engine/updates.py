"""One phase's updates: its batches, their gradients, and the optimizer's step, with what each can do wrong."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn

from segwright.engine import graphs
from segwright.engine.feed import Feed
from segwright.engine.hardware import Precision, autocast
from segwright.engine.optimizers import LossScale, unscale_and_clip
from segwright.engine.protocols import Phase, Readback, Update
from segwright.engine.ranks import Ranks
from segwright.errors import TrainingError, format_list
from segwright.logs import log
from segwright.sampling.batch import Batch

_MAX_SKIPPED_UPDATES = 10


class LoopState(Protocol):
    """What updates read of their loop, and the two tables that they keep there for its checkpoints."""

    model: nn.Module
    device: torch.device
    precision: Precision
    ranks: Ranks
    step: int
    pieces: int
    runs_ahead: bool
    loss_scales: dict[str, LossScale]
    skipped: dict[str, int]


@dataclass(frozen=True)
class _Unchecked:
    step: int
    update: Update
    scale: float


class Updater:
    """Makes a phase's updates. On a GPU it only queues them, and checks each one while the next runs."""

    def __init__(
        self, loop: LoopState, phase: Phase, inspect: Callable[[float], None], choose_rate: Callable[[], float]
    ) -> None:
        """`inspect` is called with the loss scale when the gradients are ready, and then `choose_rate`."""
        self._loop = loop
        self._phase = phase
        self._inspect = inspect
        self._choose_rate = choose_rate
        self._feed = Feed(phase.stream, loop.ranks.rank, loop.ranks.world, loop.device)
        self._unchecked: _Unchecked | None = None
        self._graph: graphs.UpdateGraph | None = None
        self._updates_since_reset = 0
        self._names: list[str] = []
        self._cases: list[str] = []
        self._data_seconds = 0.0

    def update(self) -> Update:
        """Make the update of the loop's current step."""
        loop = self._loop
        loss_scale = loop.loss_scales.get(self._phase.name)
        scale = loss_scale.factor if loss_scale else 1.0
        self._cases = []
        self._data_seconds = 0.0
        if not loop.runs_ahead or self._phase.optimizer.config.non_finite == "skip":
            return self._update_if_finite(scale)

        update = self._queue_update(scale)
        self._updates_since_reset += 1
        self._prepare_next_batch()
        self.check_pending()  # the update before this one, which the device has had time to finish
        self._unchecked = _Unchecked(loop.step, update, scale)
        return update

    def check_pending(self) -> None:
        """Check the update that was applied unchecked. This must precede any measuring or saving."""
        unchecked = self._unchecked
        if unchecked is None:
            return
        cause = self._find_non_finite(unchecked.update)
        if cause:
            raise _divergence_error(unchecked.step, cause, unchecked.update.cases)
        loss_scale = self._loop.loss_scales.get(self._phase.name)
        if loss_scale and loss_scale.factor == unchecked.scale:  # an overflow counts once, though it is seen late
            loss_scale.update(finite=math.isfinite(unchecked.update.gradient_norm))
        self._unchecked = None

    def reset(self) -> None:
        """Free the graph and the waiting batches, as the network or the optimizer's state is about to change."""
        self._feed.close()
        self._graph = None
        self._updates_since_reset = 0

    def _update_if_finite(self, scale: float) -> Update:
        loop = self._loop
        phase = self._phase
        skips = phase.optimizer.config.non_finite == "skip"
        # A forward pass that yields NaN also leaves it in the norms' running statistics.
        buffers = {buffer: buffer.clone() for buffer in loop.model.buffers()} if skips else {}
        parameters = self._list_parameters()
        losses = self._differentiate(parameters, self._take_batches(), scale)
        self._inspect(scale)
        update = self._describe(self._clip(parameters, losses, scale), self._choose_rate())
        self._prepare_next_batch()

        cause = self._find_non_finite(update)
        loop.skipped[phase.name] = loop.skipped.get(phase.name, 0) + 1 if cause else 0
        if cause:
            if not skips or loop.skipped[phase.name] >= _MAX_SKIPPED_UPDATES:
                raise _divergence_error(loop.step, cause, update.cases)
            for buffer, before in buffers.items():
                buffer.copy_(before)
            return replace(update, dropped=True)
        finite = math.isfinite(update.gradient_norm)
        if finite:
            phase.optimizer.step(parameters, update.lr)
        if phase.name in loop.loss_scales:
            loop.loss_scales[phase.name].update(finite=finite)
        return update

    def _queue_update(self, scale: float) -> Update:
        batches: Iterable[Batch] = self._take_batches()
        if self._graph or self._is_due_for_capture():
            (batch,) = batches = list(batches)
            self._graph = self._graph or self._capture(batch)
            if self._graph and self._graph.takes(batch):
                rate = self._choose_rate()
                return self._describe(self._graph.run(batch, rate, scale), rate)
        parameters = self._list_parameters()
        losses = self._differentiate(parameters, batches, scale)
        self._inspect(scale)
        numbers = self._clip(parameters, losses, scale)
        update = self._describe(numbers, self._choose_rate())
        self._step(parameters, update.lr, numbers[-1])
        return update

    def _is_due_for_capture(self) -> bool:
        loop = self._loop
        is_one_pass = self._phase.accumulate * loop.pieces * loop.ranks.world == 1
        is_warm = self._updates_since_reset == graphs.WARM_UP_UPDATES
        return is_warm and is_one_pass and self._phase.is_fixed and graphs.has_graphs(loop.device)

    def _capture(self, example: Batch) -> graphs.UpdateGraph | None:
        def update(batch: Batch, rate: Tensor, scale: Tensor) -> Tensor:
            parameters = self._list_parameters()
            numbers = self._clip(parameters, self._differentiate(parameters, [batch], scale), scale)
            self._step(parameters, rate, numbers[-1])
            return numbers

        try:
            return graphs.UpdateGraph(update, example, self._loop.device)
        except RuntimeError as error:
            log.info("Steps are slower, as they cannot be replayed as a graph: %s", str(error).partition("\n")[0])
            return None

    def _take_batches(self) -> Iterator[Batch]:
        loop = self._loop
        for part in range(self._phase.accumulate):
            for piece in range(loop.pieces):
                began = time.monotonic()
                batch = self._feed.take(loop.step * self._phase.accumulate + part, piece, loop.pieces)
                self._data_seconds += time.monotonic() - began
                self._cases += batch.cases
                yield batch

    def _prepare_next_batch(self) -> None:
        if self._loop.runs_ahead and self._loop.pieces == 1:
            self._feed.prepare((self._loop.step + 1) * self._phase.accumulate)

    def _list_parameters(self) -> dict[str, Tensor]:
        return {
            name: p for name, p in self._loop.model.named_parameters() if p.requires_grad and self._phase.trains(name)
        }

    def _differentiate(
        self, parameters: dict[str, Tensor], batches: Iterable[Batch], scale: float | Tensor
    ) -> list[Tensor]:
        """Give the parameters `scale` times their gradients, over all batches and ranks. Return each term's value."""
        loop = self._loop
        count = self._phase.accumulate * loop.pieces
        losses: dict[str, Tensor] = {}
        loop.model.zero_grad()
        for batch in batches:
            with autocast(loop.device, loop.precision):
                terms = self._phase.objective(loop.model, batch)
            pooled = loop.ranks.pool({name: term.sums for name, term in terms.items()})
            values = torch.stack([term.weight * term.value(pooled[name]) for name, term in terms.items()])
            (values.sum() * (scale / count)).backward(inputs=list(parameters.values()))
            for name, value in zip(terms, values.detach() / count, strict=True):
                losses[name] = value + losses.get(name, 0)
        loop.ranks.add_gradients(parameters.values())
        self._names = list(losses)
        return list(losses.values())

    def _clip(self, parameters: dict[str, Tensor], losses: list[Tensor], scale: float | Tensor) -> Tensor:
        """Unscale and clip the gradients. Return the losses, followed by the gradient's norm."""
        config = self._phase.optimizer.config
        norm = unscale_and_clip(parameters.values(), scale=scale, limit=config.clip_norm, each=config.clip_value)
        return torch.stack([*losses, norm.to(losses[0])])

    def _step(self, parameters: dict[str, Tensor], rate: float | Tensor, norm: Tensor) -> None:
        """Step without waiting for the norm. After an overflow of fp16, the step has no gradient and no length."""
        if self._phase.name in self._loop.loss_scales:
            has_overflowed = ~norm.isfinite()
            for parameter in parameters.values():
                if parameter.grad is not None:
                    parameter.grad.masked_fill_(has_overflowed, 0)
            rate = rate * (~has_overflowed).float()
        self._phase.optimizer.step(parameters, rate)

    def _describe(self, numbers: Tensor, rate: float) -> Update:
        return Update(self._names, Readback(numbers), self._cases, rate, self._data_seconds)

    def _find_non_finite(self, update: Update) -> str | None:
        """Describe an update's non-finite value, if any. Sums and gradients are pooled, so all ranks agree."""
        for name, value in update.terms.items():
            if not math.isfinite(value):
                return f"the loss term '{name}' is {value}"
        is_normal = math.isfinite(update.gradient_norm) or self._loop.loss_scales  # fp16 is expected to overflow
        return None if is_normal else "the gradient is not finite"


def _divergence_error(step: int, cause: str, cases: Iterable[str]) -> TrainingError:
    remedy = "Check those cases, or start a new run with a lower optimizer.lr or with optimizer.non_finite=skip."
    return TrainingError(f"At step {step + 1} {cause}, on the cases {format_list(dict.fromkeys(cases))}. {remedy}")
