"""Mixup, CutMix, plateau, pictures and the gradient monitor for Keras 3's `fit` on TensorFlow.

Each class only converts arrays and calls the code of Segwright's loop. Its settings are that method's in the plan.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from segwright.config import Config
from segwright.data.description import Description
from segwright.data.labels.scheme import build_scheme
from segwright.errors import InputError, format_list
from segwright.logs import show_log
from segwright.methods import cutmix, gradient_monitor, mixing, mixup, plateau
from segwright.planning.observers import PicturesConfig
from segwright.planning.settings import setting_fields, validate_settings
from segwright.reports.drawing import save_picture
from segwright.reports.patch_pictures import Sheets
from segwright.sampling.batch import Batch, Target
from segwright.volumes.box import Array

try:
    import keras
    import tensorflow as tf
except ImportError as error:
    raise ImportError("segwright.keras needs Keras 3 and TensorFlow: pip install 'segwright[keras]'") from error

__all__ = ["CutMix", "GradientMonitor", "Mixup", "Pictures", "Plateau"]
_Section = TypeVar("_Section", bound=Config)


class _MixedDataset(keras.utils.PyDataset):
    _method: type[mixing.Mixing]

    def __init__(self, batches: Sequence[Any], *, seed: int = 0, **settings: Any) -> None:
        """Wrap `batches`, which returns (x, y) by index, as a list or a `PyDataset` does.

        Each set of labels gets a copy of the mixed inputs, with its mixing fraction as the sample weight. So the loss
        must return a value for each sample, as cross-entropy does.
        """
        if not hasattr(batches, "__getitem__"):
            raise InputError("The batches must be given by index: as a list, or a PyDataset. Try list(dataset).")
        super().__init__()
        self._batches = batches
        self._config = _validate(self._method, settings, excluded=("loss", "previews"))
        stream = _Stream(batches)
        self._stream = mixing.MixedStream(self._config, seed, stream) if self._config.alpha > 0 else stream
        self._epoch = 0

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> tuple[Array, Array, Array]:
        batch = self._stream.batch(self._epoch * len(self) + index, 0, 1)
        parts = list(batch.extras.get(self._config.name, ()))
        if self._config.mode == "add" or not parts:
            parts = [(1.0, batch), *((self._config.weight * fraction, part) for fraction, part in parts)]
        x = torch.cat([part.inputs["image"] for _, part in parts])
        y = torch.cat([part.targets["classes"].values for _, part in parts])
        fractions = np.array([fraction * len(parts) for fraction, _ in parts], np.float32)  # Keras takes their mean
        spatial_axes = x.ndim - 2 if y.shape[2:].numel() > 1 else 0
        weights = fractions.repeat(len(x) // len(parts)).reshape(-1, *[1] * spatial_axes)
        return _to_keras(x), _to_keras(y).reshape(-1, *batch.extras["shape"][1:]), weights

    def on_epoch_end(self) -> None:
        self._epoch += 1
        if hasattr(self._batches, "on_epoch_end"):
            self._batches.on_epoch_end()


class Mixup(_MixedDataset):
    """A data set that blends each sample with another of its batch."""

    _method = mixup.Mixup


class CutMix(_MixedDataset):
    """A data set that pastes a box from another sample of its batch into each."""

    _method = cutmix.Cutmix


class Plateau(keras.callbacks.Callback):
    """Reduces the learning rate when `monitor` stalls. Patience counts epochs, and a metric needs a `mode`."""

    def __init__(self, monitor: str = "val_loss", mode: str | None = None, **settings: Any) -> None:
        super().__init__()
        if mode is None and not monitor.endswith("loss"):
            raise InputError(f"Plateau cannot tell which way {monitor} is better. Give mode='min' or 'max'.")
        self._config = _validate(plateau.Plateau, settings | {"mode": mode})
        self._monitor = monitor
        self._state = self._config.initial_state()

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if self._monitor not in logs:
            raise InputError(f"Plateau: nothing is called {self._monitor}. Give one of {format_list(logs, 20)}.")
        rate = float(self.model.optimizer.learning_rate)
        value = -logs[self._monitor] if self._config.mode == "max" else logs[self._monitor]
        if math.isfinite(value) and self._config.update(self._state, value, rate):
            self.model.optimizer.learning_rate = self._config.scale_rate(rate, self._config.factor)


class _BatchCallback(keras.callbacks.Callback):
    def __init__(self, x: Any, y: Any) -> None:
        super().__init__()
        self._x = x
        self._y = y
        self._step = 0


class Pictures(_BatchCallback):
    """Saves figures of the first samples of `x`, with their masks and predictions: by default after each epoch."""

    def __init__(
        self, x: Any, y: Any, folder: str | os.PathLike[str], *, from_logits: bool = False, **settings: Any
    ) -> None:
        super().__init__(x, y)
        defaults = {} if "every" in settings else {"every": 1, "unit": "epoch"}
        self._config = _validate(PicturesConfig, defaults | settings, excluded=("notebook",))
        if np.ndim(y) <= 2:
            raise InputError("Pictures are of masks, and these labels are classes of whole images.")
        self._folder = Path(folder)
        self._from_logits = from_logits

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._step += 1
        if not self._config.is_due(self._step, self.params.get("steps") or 1):
            return
        count = Sheets(self._config, build_scheme({0, 1}, Description())).samples
        x, y = (np.asarray(array)[np.arange(count) % len(array)] for array in (self._x, self._y))
        scores = _to_torch(np.array(self.model(x, training=False), np.float32))
        if self._from_logits:
            scores = scores.sigmoid() if scores.shape[1] == 1 else scores.softmax(1)
        plain = _make_batch(x, y)
        truth = plain.targets["classes"].values.float()
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores, scores], 1)
            truth = torch.cat([1 - truth, truth], 1)
        elif truth.shape[1] == 1:
            truth = torch.cat([truth == index for index in range(scores.shape[1])], 1).float()
        labels = build_scheme(range(scores.shape[1]), Description())
        one_hot = Batch(plain.inputs, {"classes": Target(truth, torch.ones_like(truth[:, :1]))})
        sheets = Sheets(self._config, labels)
        samples = [sheets.slice_patch(one_hot.rows([n]), scores[[n]], [1] * (x.ndim - 2), None) for n in range(count)]
        for kind in self._config.kinds:
            save_picture(self._folder / f"{kind}-{self._step:06d}.png", sheets.draw(kind, samples))


class GradientMonitor(_BatchCallback):
    """Logs the mean gradient of the first and last layers, and keeps it in `history` by step.

    Keras does not expose gradients to callbacks, so they are computed on the batch `x`, `y`.
    """

    def __init__(self, x: Any, y: Any, **settings: Any) -> None:
        super().__init__(x, y)
        self._config = _validate(gradient_monitor.GradientMonitor, settings, excluded=("histograms",))
        self.history: dict[int, dict[str, float | None]] = {}

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._step += 1
        if not self._config.is_reporting(self._step - 1, self.params.get("steps") or 1):
            return
        state = [(v, v.numpy()) for v in self.model.non_trainable_variables + self.model.metrics_variables]
        with tf.GradientTape() as tape:
            loss = self.model.compute_loss(self._x, self._y, self.model(self._x, training=True))
        for variable, value in state:
            variable.assign(value)
        kernels = {w.path.split("/")[-2]: w for w in self.model.trainable_weights if len(w.shape) > 1}
        for name in self._config.layers:
            if name not in kernels:
                raise InputError(f"GradientMonitor: there is no layer {name}. Give some of {format_list(kernels, 40)}.")
        names = list(kernels)
        heads = [name for name in getattr(self.model, "output_names", ()) if name in kernels] or names[-1:]
        watched = {name: kernels[name] for name in (names[0], *heads, *self._config.layers)}
        gradients = {
            name: None if gradient is None else torch.tensor(tf.convert_to_tensor(gradient).numpy())
            for name, gradient in tape.gradient(loss, watched).items()
        }
        with show_log():
            self.history[self._step] = gradient_monitor.log_mean_gradients(gradients, self._step)


@dataclass(frozen=True)
class _Stream:
    batches: Sequence[Any]

    def batch(self, step: int, rank: int, world: int) -> Batch:
        pair = self.batches[step % len(self.batches)]
        if len(pair) != 2:
            raise InputError("Each batch must be a pair of arrays, (x, y).")
        return _make_batch(*map(np.asarray, pair))


def _make_batch(x: Array, y: Array) -> Batch:
    """Convert Keras arrays to a batch. Labels may be per voxel or per image, and one-hot or sparse."""
    image = _to_torch(x.astype(np.float32))
    if y.ndim <= 2:
        values = torch.tensor(y).view(len(y), -1, *[1] * (x.ndim - 2))
    else:
        values = _to_torch(y) if y.ndim == x.ndim else torch.tensor(y)[:, None]
    return Batch({"image": image}, {"classes": Target(values, torch.ones(values.shape))}, extras={"shape": y.shape})


def _to_torch(array: Array) -> Tensor:
    return torch.tensor(array).movedim(_channel_axis(), 1)


def _to_keras(values: Tensor) -> Array:
    return values.movedim(1, _channel_axis()).numpy()


def _channel_axis() -> int:
    return -1 if keras.config.image_data_format() == "channels_last" else 1


def _validate(section: type[_Section], settings: dict[str, Any], excluded: Sequence[str] = ()) -> _Section:
    fields = {key: field for key, field in setting_fields(section) if key not in excluded}
    return section(**validate_settings(settings, "", known=fields))
