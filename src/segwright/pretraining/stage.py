"""One turn of pre-training: its student and teacher, its batches and its objective, and what is measured after it."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from segwright.data.vocabulary import Vocabulary
from segwright.engine.hardware import autocast, move_network
from segwright.engine.loop import Loop
from segwright.engine.optimizers import Optimizer
from segwright.engine.protocols import Phase
from segwright.engine.terms import Term
from segwright.interop.hub import vit_weights
from segwright.pretraining import buffer
from segwright.pretraining.losses import feature_loss, masked_loss
from segwright.pretraining.networks import Masked, masked_network
from segwright.pretraining.sources import Source
from segwright.pretraining.store import Record, Store
from segwright.pretraining.streams import Interleaved, MaskedStream
from segwright.randomness import generator, torch_seed
from segwright.sampling.batch import Batch
from segwright.storage.checkpoint import read_checkpoint, read_record

_HELD_OUT_DRAWS, _AT_ONCE = 128, 16


@dataclass(frozen=True)
class Turn:
    """One stage, or in joint training all of them."""

    store: Store
    record: Record
    sources: Sequence[Source]
    stages: range
    device: torch.device

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return Vocabulary(self.record.tokenizer) if self.record.tokenizer else None

    def student(self) -> Masked:
        """With the body of the stage before, and a fresh decoder. A tokenizer for a new kind is fresh too."""
        network, plan = self._fresh(), self.record.plan
        if self.stages.start:
            weights = read_checkpoint(self.store.final(range(self.stages.start))).group("model")
            earlier = {name.removeprefix("body."): value for name, value in weights.items() if name.startswith("body.")}
        else:
            earlier = vit_weights(plan.init, plan.transformer) if plan.init else {}
        network.body.load_state_dict(network.body.state_dict() | earlier)
        return move_network(network, self.device)

    def phase(self, student: Masked) -> Phase:
        """The teacher is the student as it is now."""
        plan, seed = self.record.plan, self.record.seed
        buffers = {
            n: ids
            for n in range(self.stages.start)
            if (ids := list(read_record(self.store.final(range(n + 1)))["buffer"]))
        }
        distils = bool(buffers) and plan.buffer.loss == "distillation"
        teacher = copy.deepcopy(student).eval().requires_grad_(False) if distils else None
        streams = [self._stream(n, self.training_ids(n), "training") for n in self.stages]
        streams += [
            replace(self._stream(n, ids, "rehearsal"), mixes=distils and plan.buffer.mixup)
            for n, ids in buffers.items()
        ]
        batches = buffer.batches_an_epoch(len(streams[0].ids), list(map(len, buffers.values())), plan.batch)
        kinds, rehearsed = (
            {source.name: source.kind for source in self.sources},
            {self.sources[n].name for n in buffers},
        )

        def objective(_: nn.Module, batch: Batch) -> dict[str, Term]:
            if teacher is None or batch.source not in rehearsed:
                return {
                    batch.source: masked_loss(student.predicted(kinds[batch.source], batch), batch.targets["hidden"])
                }
            ours, theirs = (network.features(kinds[batch.source], batch) for network in (student, teacher))
            return {"distillation": feature_loss(ours, theirs, batch.inputs.get("attended"))}

        return Phase(
            stream=Interleaved(streams, [1] * len(streams) if plan.joint else batches, seed, plan.accumulate),
            objective=objective,
            optimizer=Optimizer(plan.optimizer),
            schedule=plan.schedule,
            accumulate=plan.accumulate,
        )

    def training_ids(self, stage: int) -> list[str]:
        """A lone sample both trains and measures."""
        ids = sorted(self.sources[stage].samples)
        return [key for key in ids if key not in self.record.stages[stage].held_out] or ids

    @property
    def closing_steps(self) -> float:
        """What the buffer and the losses will cost, in training steps."""
        plan = self.record.plan
        clustered = len(self.training_ids(self.stages.start)) * self._clusters
        return (clustered + _HELD_OUT_DRAWS * self.stages.stop / 2) / (plan.batch * plan.accumulate)

    def chosen_buffer(self, student: Masked) -> dict[str, str | None]:
        """With a mark of each sample's content."""
        plan, stage = self.record.plan, self.stages.start
        ids, source = self.training_ids(stage), self.sources[stage]
        size = 0 if plan.joint else buffer.buffer_size(len(ids), plan.buffer.share)
        if self._clusters:
            stream, parts = (
                self._stream(stage, ids, ""),
                (ids[first : first + _AT_ONCE] for first in range(0, len(ids), _AT_ONCE)),
            )
            with Loop(student, []).observing(), autocast(self.device, plan.precision):
                features = np.concatenate(
                    [student.summary(source.kind, stream.whole(part)).cpu().numpy() for part in parts]
                )
            chosen = buffer.nearest_to_centres(features, size, buffer.cluster_count(len(ids)))
        else:
            chosen = generator(self.record.seed, "buffer", stage).permutation(len(ids))[:size].tolist()
        return source.marks([ids[n] for n in chosen])

    def losses(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        """Of each stage so far on its held-out samples, with this body and that stage's own decoder."""
        found = {}
        for stage, source in enumerate(self.sources[: self.stages.stop]):
            network, stream = self.with_decoder_of(stage, weights), self.held_out(stage)

            def objective(
                _: nn.Module, batch: Batch, network: Masked = network, source: Source = source
            ) -> dict[str, Term]:
                return {"loss": masked_loss(network.predicted(source.kind, batch), batch.targets["hidden"])}

            loop = Loop(network, [], precision=self.record.plan.precision)
            found[source.name] = loop.measure(stream, objective, math.ceil(_HELD_OUT_DRAWS / _AT_ONCE))["loss"].item()
        return found

    def with_decoder_of(self, stage: int, weights: Mapping[str, Tensor]) -> Masked:
        network = self._fresh()
        own = {} if stage in self.stages else read_checkpoint(self.store.final(range(stage + 1))).group("model")
        network.load_state_dict(
            {**weights, **{name: value for name, value in own.items() if not name.startswith("body.")}}
        )
        return move_network(network.eval(), self.device)

    def held_out(self, stage: int) -> MaskedStream:
        """The same crops and masks, whatever the seed and the turn."""
        stream = self._stream(stage, list(self.record.stages[stage].held_out), "")
        return replace(stream, seed=0, purpose="held out", samples=_AT_ONCE, in_turn=True)

    @property
    def _clusters(self) -> bool:
        plan = self.record.plan
        return bool(plan.buffer.share) and plan.buffer.choice != "random" and not plan.joint

    def _fresh(self) -> Masked:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(torch_seed(self.record.seed, "weights", self.stages.start))
            return masked_network(self.record.plan, self.record.kinds(self.stages))

    def _stream(self, stage: int, ids: Sequence[str], purpose: str) -> MaskedStream:
        return MaskedStream(
            source=self.sources[stage],
            ids=ids,
            plan=self.record.plan,
            vocabulary=self.vocabulary,
            cache=self.store.root / "cache",
            device=self.device,
            seed=self.record.seed,
            purpose=f"{purpose} of {stage} in {self.stages.start}",
            samples=self.record.plan.batch,
        )
