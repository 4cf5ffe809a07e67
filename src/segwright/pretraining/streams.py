"""Batches of masked samples. Each is of one stage's data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from segwright.data.vocabulary import Vocabulary
from segwright.errors import InputError
from segwright.networks.transformer import patches_of
from segwright.pretraining import masking
from segwright.pretraining.buffer import source_of
from segwright.pretraining.plan import Pretraining
from segwright.pretraining.sources import Source, cached_image, cropped
from segwright.randomness import generator
from segwright.sampling.batch import Batch, Target
from segwright.sampling.transfer import to_device
from segwright.volumes.box import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MaskedStream:
    source: Source
    ids: Sequence[str]
    plan: Pretraining
    vocabulary: Vocabulary | None
    cache: Path
    device: torch.device
    seed: int
    purpose: str
    samples: int
    mixes: bool = False
    in_order: bool = False
    """Whether the samples are dealt in their order, and not drawn with replacement."""
    _encoded: dict[str, Array] = field(default_factory=dict)

    def batch(self, step: int, rank: int, world: int) -> Batch:
        """Partners come from the whole batch, so the number of ranks changes nothing."""
        slots, shared = range(rank, self.samples, world), generator(self.seed, f"{self.purpose} mixing", step)
        partners, shares = shared.permutation(self.samples), shared.random(self.samples)
        needed = {*slots, *(partners[slots].tolist() if self.mixes else ())}
        rngs = {slot: generator(self.seed, self.purpose, step, slot) for slot in needed}
        ids = {
            slot: self.ids[
                (step * self.samples + slot) % len(self.ids) if self.in_order else int(rng.integers(len(self.ids)))
            ]
            for slot, rng in rngs.items()
        }
        if self.source.kind == "text":
            texts = {slot: self._masked_text(ids[slot], rng) for slot, rng in rngs.items()}
            keeps_own = shared.random((self.samples, self.plan.transformer.words)) < shares[0]
            rows = [
                masking.mixed_tokens(texts[n], texts[partners[n]], keeps_own[n]) if self.mixes else texts[n]
                for n in slots
            ]
            inputs, target = self._of_texts(np.stack(rows, 1))
        else:
            images = {slot: self._image(ids[slot], rng) for slot, rng in rngs.items()}
            each = [
                masking.mixed_images(images[n], images[partners[n]], shares[n]) if self.mixes else images[n]
                for n in slots
            ]
            noise = np.stack([rngs[slot].random(self.plan.transformer.tokens(self.source.kind)) for slot in slots])
            inputs, target = self._of_images(torch.stack(each), masking.kept_tokens(noise, self.plan.masking.patches))
        return Batch(inputs, {"hidden": target}, self.source.name, tuple(ids[slot] for slot in slots))

    def read_unmasked(self, ids: Sequence[str]) -> Batch:
        """Those samples with nothing hidden and nothing drawn."""
        if self.source.kind != "text":
            return Batch({"values": torch.stack([self._image(key, None) for key in ids]).to(self.device)}, {})
        tokens, words = to_device(np.stack([self._window(key, None) for key in ids], 1), self.device)
        return Batch({"values": tokens, "attended": words >= 0}, {})

    def _image(self, key: str, rng: np.random.Generator | None) -> Tensor:
        """A damaged file shows only now, and the stage could not resume once it was mended. So another stands in."""
        kind, path = self.source.kind, Path(self.source.samples[key])
        size = self.plan.transformer.size(kind)
        try:
            image = cached_image(path, kind, size, self.cache)
        except InputError as error:
            if not path.exists():
                raise
            image = cached_image(Path(self.source.samples[other := self.source.stand_in(key)]), kind, size, self.cache)
            log.warning("%s", f"{error} In this run, {other} takes its place.")
        return cropped(image, kind, size, rng)

    def _of_images(self, images: Tensor, kept: Array) -> tuple[dict[str, Tensor], Target]:
        images, indices = images.to(self.device), to_device(kept, self.device)
        patches = patches_of(images, self.plan.transformer.token(self.source.kind))
        hidden = torch.ones(patches.shape[:2], device=self.device).scatter_(1, indices, 0)[..., None]
        return {"values": images, "kept": indices}, Target(
            masking.standardised(patches) if self.plan.masking.normalise else patches, hidden
        )

    def _window(self, key: str, rng: np.random.Generator | None) -> Array:
        assert self.vocabulary
        if key not in self._encoded:
            self._encoded[key] = self.vocabulary.encoded(str(self.source.samples[key])).astype(np.int32)
        length = self.plan.transformer.words
        start = int(rng.integers(max(self._encoded[key].shape[1] - length, 0) + 1)) if rng else 0
        return self.vocabulary.window(self._encoded[key], start, length)

    def _masked_text(self, key: str, rng: np.random.Generator) -> Array:
        """Rows: what is shown, whether it is attended to, whether it is chosen, and the truth."""
        tokens, words = self._window(key, rng)
        chosen = masking.chosen_words(words, self.plan.masking.words, rng)
        return np.stack(
            [masking.corrupted(tokens, chosen, self.plan.transformer.vocabulary, rng), words >= 0, chosen, tokens]
        )

    def _of_texts(self, rows: Array) -> tuple[dict[str, Tensor], Target]:
        shown, attended, is_chosen, truth = rows
        chosen = np.flatnonzero(is_chosen)
        inputs = {"values": shown, "attended": attended > 0, "chosen": chosen}
        target = Target(to_device(truth.ravel()[chosen], self.device), torch.ones(len(chosen), device=self.device))
        return {name: to_device(values, self.device) for name, values in inputs.items()}, target


@dataclass(frozen=True)
class Interleaved:
    """All the batches of one update come from one stream."""

    streams: Sequence[MaskedStream]
    batches: list[int]
    """Of each in an epoch."""
    seed: int
    accumulate: int

    def batch(self, step: int, rank: int, world: int) -> Batch:
        return self.streams[source_of(step // self.accumulate, self.batches, self.seed)].batch(step, rank, world)
