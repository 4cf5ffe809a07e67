"""A pre-training stage: its network, batches and loss, what is measured after it, and the samples that it keeps."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from segwright.choices import nest_settings
from segwright.engine.budget import Budget
from segwright.engine.hardware import autocast, move_network
from segwright.engine.loop import Loop
from segwright.engine.terms import Term
from segwright.engine.validation import Validation
from segwright.errors import format_list
from segwright.inference.checkpoints import checkpoint_path
from segwright.interop.hub import load_vit_weights
from segwright.logs import log
from segwright.methods.base import Setup
from segwright.metrics.scores import Scores
from segwright.planning.observers import TensorBoardConfig
from segwright.pretraining.networks import AUTOENCODERS, MaskedAutoencoder, feature_loss, masked_loss
from segwright.pretraining.plan import Pretraining
from segwright.pretraining.sources import Source
from segwright.pretraining.store import Record, Store
from segwright.pretraining.streams import Interleaved, MaskedStream
from segwright.randomness import generator
from segwright.runs.job import Job
from segwright.runs.trainer import Components, Experiment
from segwright.sampling.batch import Batch
from segwright.storage.checkpoint import Checkpoint, read_checkpoint, read_record
from segwright.storage.paths import strip_folders
from segwright.texts.vocabulary import Vocabulary
from segwright.training.setup import apply_methods, build_methods, plan_validation, seed_weights
from segwright.volumes.box import Array

_HELD_OUT_SAMPLES = 128
_EVALUATION_BATCH = 16
_SECONDS_TO_CLOSE = 1.5  # to save a stage and write the report
_SAMPLES_PER_CLUSTER = 100
_MIN_BATCHES = 12  # per epoch, from the current stage: else a small stage would spend most steps on the buffers


class StageGroup(Experiment):
    """The stages that train together: one, or in joint training all of them. `stages` holds their indices."""

    plan: Pretraining

    def __init__(self, job: Job, store: Store, record: Record, sources: Sequence[Source], stages: range) -> None:
        self.job = job
        self.store = store
        self.record = record
        self.sources = sources
        self.stages = stages
        self.folder = store.folder(stages)
        tensorboard = TensorBoardConfig(**nest_settings(job.settings).get("tensorboard", {}))
        self.plan = plan = record.plan.model_copy(update={"tensorboard": tensorboard})
        self.vocabulary = Vocabulary(record.tokenizer) if record.tokenizer else None
        self._kinds = {source.name: source.kind for source in sources}
        finals = (read_record(store.final(range(stage + 1))) for stage in range(stages.start))
        self._buffers = {stage: list(final["buffer"]) for stage, final in enumerate(finals) if final["buffer"]}
        self._distils = bool(self._buffers) and plan.buffer.loss == "distillation"
        self._clusters = bool(plan.buffer.share) and plan.buffer.choice != "random" and not plan.joint

    def make_resumable(self) -> None:
        """Let a stage that kept only its final weights continue from them, with a fresh optimizer."""
        latest = checkpoint_path(self.folder.root, "latest")
        if self.job.ranks.is_main and self.folder.final.exists() and not latest.exists():
            final = read_checkpoint(self.folder.final)
            Checkpoint({**final.record, "progress": 1.0, "skipped": {}, "plugins": {}}, final.tensors).write(latest)

    def build(self, *, is_resumed: bool) -> Components:
        job = self.job
        stages = (self.record.stages[index] for index in self.stages)
        log.info("%s", f"Stage {format_list((f'{s.name} ({s.kind}, {s.samples} samples)' for s in stages), 12)}:")
        methods = build_methods(job.settings, "pre-training")
        validation = plan_validation(job.settings, methods)
        with seed_weights(job.seed):
            setup = replace(self.make_setup(), validations=validation.times)
            setup = apply_methods(setup, methods, has_classes=False)
        stream = self.sample_training()
        plugins = []
        if (
            methods or job.user_parts.plugins or "validation" in nest_settings(job.settings)
        ):  # nothing else uses validation
            held_out = Interleaved(list(map(self.sample_held_out, self.stages)), [1] * len(self.stages), 0, 1)
            plugins.append(Validation(validation, held_out, self._compute_held_out_loss, None, ()))
        plan = self.record.plan.model_dump(mode="json")
        plan |= {key: strip_folders(plan[key]) for key in ("init", "tokenizer") if plan[key]}
        kinds = self.record.kinds(self.stages)
        tokenizer = self.record.tokenizer if "text" in kinds else None
        return Components(
            setup=setup,
            stream=stream,
            plugins=plugins,
            record={"task": "pretrain", "plan": plan, "kinds": kinds, "tokenizer": tokenizer},
            deadline=job.deadline - _SECONDS_TO_CLOSE,
        )

    def describe_final(self, network: MaskedAutoencoder) -> Mapping[str, Any]:
        losses = self._measure_losses(network.state_dict())
        return {"losses": losses, "buffer": self._choose_buffer(network), "seconds": self.job.elapsed()}

    def score(self) -> Scores:
        checkpoint_path(self.folder.root, "previous").unlink(missing_ok=True)
        if self.stages != self.record.groups[-1]:  # only the last stage can be continued
            checkpoint_path(self.folder.root, "latest").unlink(missing_ok=True)
        return {}  # the losses are in the final checkpoint

    def read_budget(self, checkpoint: Checkpoint) -> Budget:
        return self.store.read_budget(self.record, self.stages, checkpoint.record)

    def make_setup(self) -> Setup:
        """Return the student and its loss. On buffer samples, it is distilled from a frozen copy of its start."""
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

        samples_per_step = self.plan.batch * self.plan.accumulate
        samples = len(self._training_ids(self.stages.start))
        closing_samples = _HELD_OUT_SAMPLES * self.stages.stop / 2 + (samples if self._clusters else 0)
        return Setup(
            network=student,
            criterion=compute_loss,
            forward=forward,
            epoch=max(samples // samples_per_step, 1),
            closing_steps=closing_samples / samples_per_step,
            seed=self.job.seed,
            is_timed=bool(self.job.budget.seconds),
        )

    def sample_training(self) -> Interleaved:
        """Return the batches of these stages, interleaved with batches from the earlier stages' buffers."""
        streams = [self._make_stream(stage, self._training_ids(stage), "training") for stage in self.stages]
        mixup = self._distils and self.plan.buffer.mixup
        for stage, ids in self._buffers.items():
            streams.append(replace(self._make_stream(stage, ids, "rehearsal"), mixup=mixup))
        samples, *sizes = (len(stream.ids) for stream in streams)
        batches = [1] * len(streams) if self.plan.joint else batches_per_epoch(samples, sizes, self.plan.batch)
        return Interleaved(streams, batches, self.record.seed, self.plan.accumulate)

    def sample_held_out(self, stage: int) -> MaskedStream:
        """Return a stage's held-out samples, with the same crops and masks whatever the seed and the later stages."""
        stream = self._make_stream(stage, list(self.record.stages[stage].held_out), "")
        return replace(stream, seed=0, purpose="held out", samples=_EVALUATION_BATCH, in_order=True)

    def _compute_held_out_loss(self, network: Any, batch: Batch) -> dict[str, Term]:
        return {"loss": masked_loss(network.reconstruct(self._kinds[batch.source], batch), batch.targets["hidden"])}

    def _measure_losses(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        """Return the held-out loss of each stage so far, with the encoder in `weights` and that stage's own decoder."""
        batches = _HELD_OUT_SAMPLES // _EVALUATION_BATCH
        losses = {}
        for stage, source in enumerate(self.sources[: self.stages.stop]):
            loop = Loop(self.restore_decoder(stage, weights), [], precision=self.plan.precision)
            measured = loop.measure(self.sample_held_out(stage), self._compute_held_out_loss, batches)
            losses[source.name] = measured["loss"].item()
        return losses

    def restore_decoder(self, stage: int, weights: Mapping[str, Tensor]) -> MaskedAutoencoder:
        """Return a network with the encoder in `weights`, and the decoder that the stage ended with."""
        earlier = {} if stage in self.stages else read_checkpoint(self.store.final(range(stage + 1))).group("model")
        decoder = {name: value for name, value in earlier.items() if not name.startswith("body.")}
        network = self._build_network()
        network.load_state_dict({**weights, **decoder})
        return move_network(network.eval(), self.job.device)

    def _choose_buffer(self, student: MaskedAutoencoder) -> dict[str, str | None]:
        """Return the samples that later stages rehearse, as a checksum of each by its id."""
        stage = self.stages.start
        source = self.sources[stage]
        ids = self._training_ids(stage)
        size = 0 if self.plan.joint else buffer_size(len(ids), self.plan.buffer.share)
        if self._clusters:
            stream = self._make_stream(stage, ids, "")
            features = []
            with Loop(student, []).observing(), autocast(self.job.device, self.plan.precision):
                for first in range(0, len(ids), _EVALUATION_BATCH):
                    batch = stream.read_unmasked(ids[first : first + _EVALUATION_BATCH])
                    features.append(student.embed(source.kind, batch).cpu().numpy())
            chosen = nearest_to_centres(np.concatenate(features), size, cluster_count(len(ids)))
        else:
            chosen = generator(self.record.seed, "buffer", stage).permutation(len(ids))[:size].tolist()
        return source.checksums([ids[index] for index in chosen])

    def _training_ids(self, stage: int) -> list[str]:
        ids = sorted(self.sources[stage].samples)
        return [key for key in ids if key not in self.record.stages[stage].held_out] or ids  # a lone sample is in both

    def _build_student(self) -> MaskedAutoencoder:
        """Return the previous stage's encoder with a fresh decoder. A new kind of data gets a fresh tokenizer."""
        if self.stages.start:
            weights = read_checkpoint(self.store.final(range(self.stages.start))).group("model")
            encoder = {name.removeprefix("body."): value for name, value in weights.items() if name.startswith("body.")}
        else:
            encoder = load_vit_weights(self.plan.init, self.plan.transformer) if self.plan.init else {}
        network = self._build_network()
        network.body.load_state_dict(network.body.state_dict() | encoder)
        return move_network(network, self.job.device)

    def _build_network(self) -> MaskedAutoencoder:
        with seed_weights(self.record.seed, self.stages.start):
            return AUTOENCODERS[self.plan.network](self.plan, self.record.kinds(self.stages))

    def _make_stream(self, stage: int, ids: Sequence[str], purpose: str) -> MaskedStream:
        return MaskedStream(
            source=self.sources[stage],
            ids=ids,
            plan=self.plan,
            vocabulary=self.vocabulary,
            cache=self.store.run.cache,
            device=self.job.device,
            seed=self.record.seed,
            purpose=f"{purpose} of {stage} in {self.stages.start}",
            samples=self.plan.batch,
        )


def buffer_size(samples: int, share: float) -> int:
    """Return how many of a stage's samples its buffer keeps."""
    return max(math.floor(share * samples + 1e-9), 1) if share else 0


def cluster_count(samples: int) -> int:
    """Return the number of k-means clusters that a buffer is selected from."""
    return max(samples // _SAMPLES_PER_CLUSTER, 1)


def nearest_to_centres(features: Array, size: int, clusters: int) -> list[int]:
    """Return `size` row indices: equally many nearest each k-means centre, and then the nearest remaining rows."""
    from scipy.cluster.vq import kmeans2  # SciPy is slow to import

    features = features.astype(float)
    clusters = min(clusters, len(np.unique(features, axis=0)))
    with warnings.catch_warnings(action="ignore"):  # about empty clusters
        centres, assignments = kmeans2(features, clusters, 30, minit="++", seed=0)
    order = np.argsort(np.linalg.norm(features - centres[assignments], axis=1), kind="stable")
    nearest = [order[assignments[order] == cluster][: size // clusters] for cluster in range(clusters)]
    return list(dict.fromkeys(np.concatenate([*nearest, order]).tolist()))[:size]


def batches_per_epoch(samples: int, buffers: list[int], batch: int) -> list[int]:
    """Return the batches per epoch of the current stage, and of each buffer. `buffers` are the buffers' sizes."""
    return [max(samples // batch, _MIN_BATCHES), *(max(size // batch, 1) for size in buffers)]
