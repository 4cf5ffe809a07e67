"""Draw batches of labelled texts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from segwright.randomness import generator
from segwright.sampling.batch import Batch, Target, to_device
from segwright.texts.vocabulary import Vocabulary
from segwright.volumes.box import Array


@dataclass(frozen=True, kw_only=True)
class TextStream:
    """Batches of random windows of `length` word pieces, from texts that are drawn with replacement."""

    names: Sequence[str]
    encoded: Sequence[Array]
    labels: Array
    """One-hot, shaped (texts, classes)."""
    probabilities: Array
    """Each text's chance of being drawn."""
    vocabulary: Vocabulary
    length: int
    samples: int
    seed: int
    device: torch.device

    def batch(self, step: int, rank: int, world: int) -> Batch:
        """Return that rank's share of the step's batch, with the inputs `tokens` and `attended`."""
        rng = generator(self.seed, "texts", step)
        chosen = rng.choice(len(self.names), self.samples, p=self.probabilities)[rank::world]
        windows = []
        for index, position in zip(chosen, rng.random(self.samples)[rank::world], strict=True):
            starts = max(self.encoded[index].shape[1] - self.length, 0) + 1
            windows.append(self.vocabulary.window(self.encoded[index], int(position * starts), self.length))
        tokens, words = to_device(np.stack(windows, 1), self.device)
        values = to_device(self.labels[chosen][..., None], self.device)
        return Batch(
            inputs={"tokens": tokens, "attended": words >= 0},
            targets={"classes": Target(values, torch.ones_like(values[:, :1]))},
            cases=tuple(self.names[index] for index in chosen),
        )
