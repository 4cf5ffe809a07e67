"""Sample batches of random crops and texts, with some patches or words hidden. Each batch is from one stage."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from segwright.data.images.loading import is_grey, read_image
from segwright.errors import InputError
from segwright.logs import log
from segwright.networks.transformer import CHANNELS, Kind, patchify
from segwright.pretraining.plan import Pretraining
from segwright.pretraining.sources import Source
from segwright.randomness import generator
from segwright.sampling.batch import Batch, Target, to_device
from segwright.storage.atomic import atomic_write
from segwright.texts.vocabulary import Vocabulary
from segwright.volumes.box import Array, Shape
from segwright.volumes.orientation import canonical_orientation

_MASKED_FRACTION = 0.8
_SWAPPED_FRACTION = 0.1
_MIN_CROP_AREA = 0.2
_MAX_ASPECT = 4 / 3
_CROPS_ACROSS_A_VOLUME = 3
_LOCKS = [Lock() for _ in range(64)]


@dataclass(frozen=True, kw_only=True)
class MaskedStream:
    """Batches of the source's samples in `ids`. The target `hidden` contains the hidden patches or words."""

    source: Source
    ids: Sequence[str]
    plan: Pretraining
    vocabulary: Vocabulary | None
    cache: Path
    device: torch.device
    seed: int
    purpose: str
    samples: int
    mixup: bool = False
    in_order: bool = False  # if False, sample with replacement
    _encoded: dict[str, Array] = field(default_factory=dict)

    def batch(self, step: int, rank: int, world: int) -> Batch:
        """Return this rank's part of a batch. Mixup pairs across the whole batch, so any `world` is equivalent."""
        slots = range(rank, self.samples, world)
        mixing = generator(self.seed, f"{self.purpose} mixing", step)
        partners = mixing.permutation(self.samples)
        fractions = mixing.random(self.samples)
        needed = {*slots, *(partners[slots].tolist() if self.mixup else ())}
        rngs = {slot: generator(self.seed, self.purpose, step, slot) for slot in needed}
        ids = {}
        for slot, rng in rngs.items():
            index = step * self.samples + slot if self.in_order else int(rng.integers(len(self.ids)))
            ids[slot] = self.ids[index % len(self.ids)]
        if self.source.kind == "text":
            texts = {slot: self._mask_text(ids[slot], rng) for slot, rng in rngs.items()}
            if self.mixup:  # ids cannot be interpolated, so each token comes from one text or the other
                is_kept = mixing.random((self.samples, self.plan.transformer.words)) < fractions[0]
                texts = {slot: np.where(is_kept[slot], texts[slot], texts[partners[slot]]) for slot in slots}
            inputs, target = self._collate_texts(np.stack([texts[slot] for slot in slots], 1))
        else:
            images = {slot: self._read_crop(ids[slot], rng) for slot, rng in rngs.items()}
            if self.mixup:
                images = {slot: images[partners[slot]].lerp(images[slot], fractions[slot]) for slot in slots}
            noise = np.stack([rngs[slot].random(self.plan.transformer.tokens(self.source.kind)) for slot in slots])
            inputs, target = self._mask_images(torch.stack([images[slot] for slot in slots]), noise)
        return Batch(inputs, {"hidden": target}, self.source.name, tuple(ids[slot] for slot in slots))

    def read_unmasked(self, ids: Sequence[str]) -> Batch:
        """Return a batch of the samples in `ids`, with no masking and no random crop."""
        if self.source.kind != "text":
            return Batch({"values": torch.stack([self._read_crop(key, None) for key in ids]).to(self.device)}, {})
        tokens, words = to_device(np.stack([self._read_window(key, None) for key in ids], 1), self.device)
        return Batch({"values": tokens, "attended": words >= 0}, {})

    def _read_crop(self, key: str, rng: np.random.Generator | None) -> Tensor:
        path = Path(self.source.samples[key])
        size = self.plan.transformer.size(self.source.kind)
        try:
            image = _load_image(path, size, self.cache)
        except InputError as error:  # damage is only found here, and fixing the file would prevent resuming
            if not path.exists():
                raise
            substitute = self.source.find_substitute(key)
            image = _load_image(Path(self.source.samples[substitute]), size, self.cache)
            log.warning("%s", f"{error} In this run, {substitute} takes its place.")
        return _crop_image(image, self.source.kind, size, rng)

    def _mask_images(self, images: Tensor, noise: Array) -> tuple[dict[str, Tensor], Target]:
        images = to_device(images.numpy(), self.device)
        kept = to_device(keep_tokens(noise, self.plan.masking.patches), self.device)
        patches = patchify(images, self.plan.transformer.token(self.source.kind))
        hidden = torch.ones(patches.shape[:2], device=self.device).scatter_(1, kept, 0)[..., None]
        if self.plan.masking.normalise:
            patches = standardise(patches)
        return {"values": images, "kept": kept}, Target(patches, hidden)

    def _read_window(self, key: str, rng: np.random.Generator | None) -> Array:
        assert self.vocabulary
        if key not in self._encoded:
            self._encoded[key] = self.vocabulary.encode(str(self.source.samples[key])).astype(np.int32)
        length = self.plan.transformer.words
        start = int(rng.integers(max(self._encoded[key].shape[1] - length, 0) + 1)) if rng else 0
        return self.vocabulary.window(self._encoded[key], start, length)

    def _mask_text(self, key: str, rng: np.random.Generator) -> Array:
        """Return four rows: the input tokens, the attention mask, the mask of hidden tokens, and the true tokens."""
        tokens, words = self._read_window(key, rng)
        chosen = choose_words(words, self.plan.masking.words, rng)
        shown = corrupt_tokens(tokens, chosen, self.plan.transformer.vocabulary, rng)
        return np.stack([shown, words >= 0, chosen, tokens])

    def _collate_texts(self, rows: Array) -> tuple[dict[str, Tensor], Target]:
        shown, attended, is_chosen, truth = rows
        chosen = np.flatnonzero(is_chosen)
        inputs = {"values": shown, "attended": attended > 0, "chosen": chosen}
        target = Target(to_device(truth.ravel()[chosen], self.device), torch.ones(len(chosen), device=self.device))
        return {name: to_device(values, self.device) for name, values in inputs.items()}, target


@dataclass(frozen=True)
class Interleaved:
    """Interleaves streams at random, with `batches[i]` from stream i per epoch. An update uses a single stream."""

    streams: Sequence[MaskedStream]
    batches: list[int]
    seed: int
    accumulate: int

    def batch(self, step: int, rank: int, world: int) -> Batch:
        epoch, position = divmod(step // self.accumulate, sum(self.batches))
        order = generator(self.seed, "sources", epoch).permutation(sum(self.batches))
        return self.streams[np.searchsorted(np.cumsum(self.batches), order[position], "right")].batch(step, rank, world)


def keep_tokens(noise: Array, hidden_fraction: float) -> Array:
    """Return the indices of the lowest noise along the last axis. At least one token is kept, and one hidden."""
    count = min(max(math.floor(noise.shape[-1] * (1 - hidden_fraction) + 1e-9), 1), noise.shape[-1] - 1)
    return np.argsort(noise, kind="stable")[..., :count]


def standardise(patches: Tensor) -> Tensor:
    """Return the patches, shaped (..., values), each with a mean of 0 and a variance of 1."""
    return (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6).sqrt()


def choose_words(words: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Return a mask of whole words covering `fraction` of the tokens. `words` is each token's word index, or -1."""
    numbers, lengths = np.unique(words[words >= 0], return_counts=True)
    order = rng.permutation(len(numbers))
    return np.isin(words, numbers[order[: np.searchsorted(lengths[order].cumsum(), fraction * lengths.sum()) + 1]])


def corrupt_tokens(tokens: Array, chosen: Array, vocabulary: int, rng: np.random.Generator) -> Array:
    """Return the tokens with the chosen ones masked, swapped or kept, as BERT does. The last two ids are special."""
    draws = rng.random(len(tokens))
    swaps = rng.integers(vocabulary - 2, size=len(tokens))
    conditions = [chosen & (draws < _MASKED_FRACTION), chosen & (draws < _MASKED_FRACTION + _SWAPPED_FRACTION)]
    return np.select(conditions, [vocabulary - 1, swaps], tokens)


def _load_image(path: Path, size: Shape, cache: Path) -> Array:
    """Return an image, standardised and downsampled to what crops of `size` need. It is cached on first use."""
    key = (str(path.resolve()), size, path.stat().st_mtime_ns if path.exists() else 0)
    file = cache / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.npy"
    with _LOCKS[hash(file) % len(_LOCKS)]:  # two threads may want one image
        if not file.exists():
            with atomic_write(file) as temporary:
                np.save(temporary, _shrink_and_standardise(path, size).clamp(-1e4, 1e4).half().numpy())
    return np.load(file, mmap_mode="r")


def _shrink_and_standardise(path: Path, size: Shape) -> Tensor:
    image = read_image([path])
    image = canonical_orientation(image, len(size)).apply(image)
    values = torch.from_numpy(image.array[: 1 if is_grey(image.array) else None].astype(np.float32, order="C"))
    if len(size) == 2:
        scale = min(max(np.divide(size, image.shape)) / math.sqrt(_MIN_CROP_AREA), 1)
        shape = [max(round(length * scale), 1) for length in image.shape]
    else:
        extent = np.multiply(image.shape, image.spacing)
        spacing = (extent / size).max() / _CROPS_ACROSS_A_VOLUME
        shape = np.rint(extent / np.maximum(image.spacing, spacing)).clip(1).astype(int).tolist()
    values = interpolate(values[None], shape, mode="area")[0]
    axes = tuple(range(1, values.ndim))
    return (values - values.mean(axes, keepdim=True)) / values.std(axes, correction=0, keepdim=True).clamp_min(1e-6)


def _crop_image(image: Array, kind: Kind, size: Shape, rng: np.random.Generator | None) -> Tensor:
    """Return a random crop and flip, as (channels, *size). Without `rng`, a whole 2D image or a volume's centre."""
    if len(image) != CHANNELS[kind]:  # use one channel, repeated as needed
        channel = int(rng.integers(len(image))) if rng else 0
        image = image[channel : channel + 1]
    shape = np.array(image.shape[1:])
    sides = np.minimum(shape, size) if kind == "3d" else shape
    if rng and kind == "2d":
        aspect = _MAX_ASPECT ** rng.uniform(-1, 1)
        area = rng.uniform(_MIN_CROP_AREA, 1) * shape.prod()
        sides = np.rint(np.sqrt(area * np.array([aspect, 1 / aspect]))).clip(1, shape).astype(int)
    starts = rng.integers(shape - sides + 1) if rng else (shape - sides) // 2
    values = torch.from_numpy(np.array(image[:, *map(slice, starts, starts + sides)])).float()
    if kind == "2d":
        values = interpolate(values[None], size, mode="bicubic", antialias=True)[0]
    else:
        values = pad(values, [n for gap in (size - sides)[::-1].tolist() for n in (gap // 2, gap - gap // 2)])
    if rng and rng.random() < 0.5:
        values = values.flip([2] if kind == "2d" else [axis for axis in (1, 2, 3) if rng.random() < 0.5])
    return values.expand(CHANNELS[kind], *size)
