"""A model that classifies texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from segwright.config import Config
from segwright.data.findings import Prediction
from segwright.data.vocabulary import Vocabulary
from segwright.engine.hardware import move_network
from segwright.errors import InputError
from segwright.networks.on_transformer import TextClassifier
from segwright.networks.transformer import TransformerConfig
from segwright.storage.checkpoint import Checkpoint

_MOST_WINDOWS = 32


class TextRecipe(Config):
    """Under `text` in its checkpoints."""

    transformer: TransformerConfig
    tokenizer: str
    classes: tuple[str, ...]
    field: str | None
    target: str | None


class TextModel:
    """Made by `segwright.load` and `segwright.train`. Only `predict` is public."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.recipe, self.device = TextRecipe.model_validate(checkpoint.record["text"]), device
        self._vocabulary = Vocabulary(self.recipe.tokenizer)
        with torch.device("meta"):
            network = TextClassifier(self.recipe.transformer, len(self.recipe.classes))
        try:
            network.load_state_dict(checkpoint.group("model"), assign=True)
        except RuntimeError as error:
            raise InputError("The model's weights do not fit its network. Give another checkpoint.") from error
        self.network = move_network(network.eval(), device)

    def predict(self, text: str) -> dict[str, Any]:
        """Its `class`, and the `probabilities` of all."""
        finding = self.finding(text)
        return {"class": finding.name, "probabilities": finding.probabilities}

    @torch.inference_mode()
    def finding(self, text: str) -> Prediction:
        """The mean over windows that are spread along the text."""
        encoded, length = self._vocabulary.encoded(text), self.recipe.transformer.words
        starts: Sequence[int] = (
            np.linspace(0, max(encoded.shape[1] - length, 0), min(-(-encoded.shape[1] // length), _MOST_WINDOWS))
            .astype(int)
            .tolist()
        )
        tokens, words = torch.from_numpy(np.stack([self._vocabulary.window(encoded, n, length) for n in starts], 1)).to(
            self.device
        )
        each = dict(zip(self.recipe.classes, self.network(tokens, words >= 0).softmax(1).mean(0).tolist(), strict=True))
        return Prediction(name=max(each, key=each.__getitem__), probabilities=each)
