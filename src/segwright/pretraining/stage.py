"""The network, batches and loss of a pre-training stage, and what is measured and kept after it."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.engine.hardware import autocast, move_network
from segwright.engine.loop import Loop
from segwright.engine.terms import Term
from segwright.interop.hub import load_vit_weights
from segwright.methods.base import Setup
from segwright.networks.transformer import Kind
from segwright.pretraining import buffer
from segwright.pretraining.networks import MaskedAutoencoder, MaskedTransformer, MaskedUNet, feature_loss, masked_loss
from segwright.pretraining.sources import Source
from segwright.pretraining.store import Record, Store
from segwright.pretraining.streams import Interleaved, MaskedStream
from segwright.randomness import generator
from segwright.sampling.batch import Batch
from segwright.storage.checkpoint import read_checkpoint, read_record
from segwright.texts.vocabulary import Vocabulary
from segwright.training.setup import seed_weights

_HELD_OUT_DRAWS = 128
_SAMPLES_AT_ONCE = 16


@dataclass(frozen=True)
class StageGroup:
    """The stages that train together: one, or in joint training all of them. `stages` holds their indices."""

    store: Store
    record: Record
    sources: Sequence[Source]
    stages: range
    device: torch.device

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        """The run's word pieces, if it has a stage of text."""
        return Vocabulary(self.record.tokenizer) if self.record.tokenizer else None

    def make_setup(self) -> Setup:
        """Return the student and its loss. On a buffer's samples, it is held to a frozen copy of its start."""
        plan = self.record.plan
        student = self._build_student()
        teacher = copy.deepcopy(student).eval().requires_grad_(False) if self._distils else None
        distilled = {self.sources[stage].name for stage in self._buffers} if self._distils else set()

        def forward(network: MaskedAutoencoder, batch: Batch) -> list[Tensor]:
            run = network.features if batch.source in distilled else network.reconstruct
            return [run(self._kinds[batch.source], batch)]

        def compute_loss(outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
            if teacher is None or batch.source not in distilled:
                return {batch.source: masked_loss(outputs[0], batch.targets["hidden"])}
            return {"distillation": feature_loss(outputs[0], forward(teacher, batch)[0], batch.inputs.get("attended"))}

        samples_per_step = plan.batch * plan.accumulate
        samples = len(self._training_ids(self.stages.start))
        closing_samples = _HELD_OUT_DRAWS * self.stages.stop / 2 + (samples if self._clusters else 0)
        return Setup(
            network=student,
            criterion=compute_loss,
            forward=forward,
            epoch=max(samples // samples_per_step, 1),
            closing_steps=closing_samples / samples_per_step,
        )

    def sample_training(self) -> Interleaved:
        """Return the batches of these stages, with those of the earlier stages' buffers among them."""
        plan = self.record.plan
        streams = [self._make_stream(stage, self._training_ids(stage), "training") for stage in self.stages]
        for stage, ids in self._buffers.items():
            streams.append(
                replace(self._make_stream(stage, ids, "rehearsal"), mixup=self._distils and plan.buffer.mixup)
            )
        batches = buffer.batches_per_epoch(len(streams[0].ids), list(map(len, self._buffers.values())), plan.batch)
        return Interleaved(streams, [1] * len(streams) if plan.joint else batches, self.record.seed, plan.accumulate)

    def sample_validation(self) -> Interleaved:
        """Return batches of these stages' held-out samples."""
        return Interleaved([self.sample_held_out(stage) for stage in self.stages], [1] * len(self.stages), 0, 1)

    def sample_held_out(self, stage: int) -> MaskedStream:
        """Return a stage's held-out samples, with the same crops and masks whatever the seed and the later stages."""
        stream = self._make_stream(stage, list(self.record.stages[stage].held_out), "")
        return replace(stream, seed=0, purpose="held out", samples=_SAMPLES_AT_ONCE, in_order=True)

    def compute_held_out_loss(self, network: Any, batch: Batch) -> dict[str, Term]:
        """Return the term `loss`: how well the network restores what is hidden in a batch."""
        return {"loss": masked_loss(network.reconstruct(self._kinds[batch.source], batch), batch.targets["hidden"])}

    def measure_losses(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        """Return the held-out loss of each stage so far, with the encoder in `weights` and that stage's own decoder."""
        batches = math.ceil(_HELD_OUT_DRAWS / _SAMPLES_AT_ONCE)
        losses = {}
        for stage, source in enumerate(self.sources[: self.stages.stop]):
            loop = Loop(self.restore_decoder(stage, weights), [], precision=self.record.plan.precision)
            losses[source.name] = loop.measure(self.sample_held_out(stage), self.compute_held_out_loss, batches)[
                "loss"
            ].item()
        return losses

    def restore_decoder(self, stage: int, weights: Mapping[str, Tensor]) -> MaskedAutoencoder:
        """Return a network with the encoder in `weights`, and the decoder that the stage ended with."""
        earlier = {} if stage in self.stages else read_checkpoint(self.store.final(range(stage + 1))).group("model")
        decoder = {name: value for name, value in earlier.items() if not name.startswith("body.")}
        network = self._build_network()
        network.load_state_dict({**weights, **decoder})
        return move_network(network.eval(), self.device)

    def choose_buffer(self, student: MaskedAutoencoder) -> dict[str, str | None]:
        """Return the samples that later stages rehearse, as a checksum of each by its id."""
        plan = self.record.plan
        stage = self.stages.start
        source = self.sources[stage]
        ids = self._training_ids(stage)
        size = 0 if plan.joint else buffer.buffer_size(len(ids), plan.buffer.share)
        if self._clusters:
            stream = self._make_stream(stage, ids, "")
            features = []
            with Loop(student, []).observing(), autocast(self.device, plan.precision):
                for first in range(0, len(ids), _SAMPLES_AT_ONCE):
                    batch = stream.read_unmasked(ids[first : first + _SAMPLES_AT_ONCE])
                    features.append(student.embed(source.kind, batch).cpu().numpy())
            chosen = buffer.nearest_to_centres(np.concatenate(features), size, buffer.cluster_count(len(ids)))
        else:
            chosen = generator(self.record.seed, "buffer", stage).permutation(len(ids))[:size].tolist()
        return source.checksums([ids[index] for index in chosen])

    @cached_property
    def _kinds(self) -> dict[str, Kind]:
        return {source.name: source.kind for source in self.sources}

    @cached_property
    def _buffers(self) -> dict[int, list[str]]:
        """The ids in each earlier stage's buffer, unless it is empty."""
        finals = (read_record(self.store.final(range(stage + 1))) for stage in range(self.stages.start))
        return {stage: list(final["buffer"]) for stage, final in enumerate(finals) if final["buffer"]}

    @property
    def _distils(self) -> bool:
        return bool(self._buffers) and self.record.plan.buffer.loss == "distillation"

    @property
    def _clusters(self) -> bool:
        plan = self.record.plan
        return bool(plan.buffer.share) and plan.buffer.choice != "random" and not plan.joint

    def _training_ids(self, stage: int) -> list[str]:
        ids = sorted(self.sources[stage].samples)
        return [key for key in ids if key not in self.record.stages[stage].held_out] or ids  # a lone sample does both

    def _build_student(self) -> MaskedAutoencoder:
        """Return the stage before's encoder with a fresh decoder. The tokenizer for a new kind of data is fresh too."""
        plan = self.record.plan
        if self.stages.start:
            weights = read_checkpoint(self.store.final(range(self.stages.start))).group("model")
            encoder = {name.removeprefix("body."): value for name, value in weights.items() if name.startswith("body.")}
        else:
            encoder = load_vit_weights(plan.init, plan.transformer) if plan.init else {}
        network = self._build_network()
        network.body.load_state_dict(network.body.state_dict() | encoder)
        return move_network(network, self.device)

    def _build_network(self) -> MaskedAutoencoder:
        with seed_weights(self.record.seed, self.stages.start):
            autoencoder = MaskedUNet if self.record.plan.network == "unet" else MaskedTransformer
            return autoencoder(self.record.plan, self.record.kinds(self.stages))

    def _make_stream(self, stage: int, ids: Sequence[str], purpose: str) -> MaskedStream:
        return MaskedStream(
            source=self.sources[stage],
            ids=ids,
            plan=self.record.plan,
            vocabulary=self.vocabulary,
            cache=self.store.cache,
            device=self.device,
            seed=self.record.seed,
            purpose=f"{purpose} of {stage} in {self.stages.start}",
            samples=self.record.plan.batch,
        )
