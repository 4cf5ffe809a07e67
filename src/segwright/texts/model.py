"""A text classifier as a `Model`. Its windows are spans of word pieces, and its output is a single voxel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from segwright.config import Config
from segwright.data.labels.scheme import LabelScheme, Structure
from segwright.engine.hardware import move_network
from segwright.errors import InputError
from segwright.inference.ensemble import Ensemble
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.prediction import identity_transform
from segwright.inference.preprocessor import LoadedImage, Preprocessor
from segwright.inference.window_planning import WindowPlan
from segwright.networks.transformer import TextClassifier, TransformerConfig
from segwright.plugins import load_plugin
from segwright.preprocessing.inverse import InverseTransform
from segwright.storage.checkpoint import Checkpoint
from segwright.texts.records import name_rows, read_records
from segwright.texts.vocabulary import Vocabulary
from segwright.volumes.box import Shape
from segwright.volumes.volume import Volume

NO_IMAGE_OPTIONS = "That model classifies texts, and takes none of the options for images."
_MAX_WINDOWS = 32
_ONE_VOXEL = (1, 1)


class TextRecord(Config):
    """The metadata that a text classifier's checkpoints store under `text`."""

    transformer: TransformerConfig
    tokenizer: str
    classes: tuple[str, ...]
    field: str | None
    target: str | None


class TextPreprocessor(Preprocessor):
    """Cuts a text into windows of word pieces, which are spread along it."""

    spacing = (1.0, 1.0)

    def __init__(self, record: TextRecord) -> None:
        self.record = record
        self.target = record.target
        self.text_field = record.field or "text"
        self._vocabulary = Vocabulary(record.tokenizer)

    def read_texts(self, files: Sequence[Path]) -> dict[str, str]:
        """Return the texts by case name. With several files, each name is prefixed with its file's stem."""
        texts = {}
        for path in files:
            records, found = read_records(path, self.record.field)
            prefix = f"{path.stem}_" if len(files) > 1 else ""
            texts.update({prefix + name: found[row] for row, name in name_rows(records).items() if row in found})
        return texts

    def open(self, source: Any) -> LoadedImage:
        """Return a text's windows, as an image shaped (2, windows, pieces): the token ids, and their word indices."""
        if isinstance(source, LoadedImage):
            return source
        encoded = self._vocabulary.encode(source)
        length = self.record.transformer.words
        count = min(-(-encoded.shape[1] // length), _MAX_WINDOWS)
        starts = np.linspace(0, max(encoded.shape[1] - length, 0), count).astype(int)
        windows = np.stack([self._vocabulary.window(encoded, start, length) for start in starts], 1)
        return LoadedImage(Volume.from_spacing(windows), "The text")

    def preprocess(self, image: LoadedImage, first_stage: Volume | None = None) -> tuple[Tensor, InverseTransform]:
        return torch.tensor(image.volume.array), identity_transform(_ONE_VOXEL)

    def plan_windows(self, shape: Shape, tta: str, device: torch.device) -> WindowPlan:
        return WindowPlan(shape)

    def to_record(self) -> dict[str, Any]:
        return {"text": self.record.model_dump(mode="json")}


@dataclass(kw_only=True)
class _TextEnsemble(Ensemble):
    network: nn.Module

    @torch.inference_mode()
    def predict(self, image: Any, *_: Any) -> Iterator[Tensor]:  # type: ignore[override]
        tokens, words = image.to(self.device)
        yield self.network(tokens, words >= 0).softmax(1).mean(0).view(-1, *_ONE_VOXEL)

    def check_options(self, options: Options) -> None:
        if options != Options():
            raise InputError(NO_IMAGE_OPTIONS)


def build_text_model(checkpoint: Checkpoint, device: torch.device) -> Model:
    """Return the model in a text classifier's checkpoint."""
    record = TextRecord.model_validate(checkpoint.record["text"])
    weights = checkpoint.group("model")
    with torch.device("meta"):
        network = TextClassifier(record.transformer, len(record.classes))
    try:
        network.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise InputError("The model's weights do not fit its network. Give another checkpoint.") from error
    structures = tuple(Structure(name=name, values=(index,)) for index, name in enumerate(record.classes))
    labels = LabelScheme.model_construct(values=tuple(range(len(structures))), structures=structures)
    task = load_plugin("tasks", "classify").prediction("classify", labels)
    ensemble = _TextEnsemble(
        architecture=None,  # type: ignore[arg-type]  # it describes networks that take images
        network=move_network(network.eval(), device),
        weights=[weights.copy],
        outputs=task.outputs,
        device=device,
        precision="fp32",
    )
    return Model(TextPreprocessor(record), ensemble, task)
