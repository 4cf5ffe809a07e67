"""Mixup, CutMix, plateau, pictures and the gradient monitor for Keras 3's `fit` on TensorFlow.

Each only converts arrays, and calls the code that Segwright's own loop calls. Settings are those of its section.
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
from segwright.data.labels import scheme_of
from segwright.errors import InputError, format_list
from segwright.logs import show_log
from segwright.methods import cutmix, gradient_monitor, mixing, mixup, plateau
from segwright.planning.observers import PicturesConfig
from segwright.planning.settings import setting_fields, validate_settings
from segwright.reports.drawing import save_picture
from segwright.reports.patch_sheets import Sample, Sheets
from segwright.sampling.batch import Batch, Target
from segwright.volumes.box import Array

try:
    import keras
    import tensorflow as tf
except ImportError as error:
    raise ImportError(
        "segwright.keras needs Keras 3 and TensorFlow. Install them: pip install 'segwright[keras]'"
    ) from error

__all__ = ["CutMix", "GradientMonitor", "Mixup", "Pictures", "Plateau"]
_Section = TypeVar("_Section", bound=Config)


class _Mixed(keras.utils.PyDataset):
    _method: type[mixing.Mixing]

    def __init__(self, batches: Sequence[Any], *, seed: int = 0, **settings: Any) -> None:
        """`batches` gives (x, y) by index, as a list or a `PyDataset` does.

        Each set of labels gets a copy of the mixed inputs, and its share as a sample weight. So the loss must
        give a value for each sample, as cross-entropy does.
        """
        if not hasattr(batches, "__getitem__"):
            raise InputError("The batches must be given by index: as a list, or a PyDataset. Try list(dataset).")
        super().__init__()
        self._batches, self._config = batches, _section(self._method, settings, without=("loss", "previews"))
        self._stream, self._epoch = mixing.MixedStream(self._config, seed, _Stream(batches)), 0

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> tuple[Array, Array, Array]:
        config, stream = self._config, self._stream if self._config.alpha > 0 else self._stream.stream
        batch = stream.batch(self._epoch * len(self) + index, 0, 1)
        parts = list(batch.extras.get(config.name, ()))
        if config.mode == "add" or not parts:
            parts = [(1.0, batch), *((config.weight * share, part) for share, part in parts)]
        x = torch.cat([part.inputs["image"] for _, part in parts])
        y = torch.cat([part.targets["classes"].values for _, part in parts])
        weights = np.repeat([share * len(parts) for share, _ in parts], len(x) // len(parts))  # Keras takes their mean
        space, like = [1] * (x.ndim - 2) * (y.shape[2:].numel() > 1), batch.extras["shape"]
        return _for_keras(x), _for_keras(y).reshape(-1, *like[1:]), weights.astype(np.float32).reshape(-1, *space)

    def on_epoch_end(self) -> None:
        self._epoch += 1
        if hasattr(self._batches, "on_epoch_end"):
            self._batches.on_epoch_end()


class Mixup(_Mixed):
    _method = mixup.Mixup


class CutMix(_Mixed):
    _method = cutmix.CutMix


class Plateau(keras.callbacks.Callback):
    def __init__(self, monitor: str = "val_loss", mode: str | None = None, **settings: Any) -> None:
        """Patience counts epochs. Anything but a loss needs a `mode`, `min` or `max`."""
        super().__init__()
        if mode is None and not monitor.endswith("loss"):
            raise InputError(f"Plateau cannot tell which way {monitor} is better. Give mode='min' or 'max'.")
        self._config, self._monitor = _section(plateau.Plateau, settings | {"mode": mode}), monitor
        self._state = self._config.fresh_state()

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if self._monitor not in logs:
            raise InputError(f"Plateau: nothing is called {self._monitor}. Give one of {format_list(logs, 20)}.")
        rate, sign = float(self.model.optimizer.learning_rate), -1 if self._config.mode == "max" else 1
        if math.isfinite(value := sign * logs[self._monitor]) and self._config.cuts(self._state, value, rate):
            self.model.optimizer.learning_rate = self._config.scaled(rate, self._config.factor)


class _Periodic(keras.callbacks.Callback):
    _step = 0

    @property
    def _epoch(self) -> int:
        return self.params.get("steps") or 1


class Pictures(_Periodic):
    def __init__(
        self, x: Any, y: Any, folder: str | os.PathLike[str], *, from_logits: bool = False, **settings: Any
    ) -> None:
        """Of the first samples of `x` and their masks, by default after each epoch."""
        super().__init__()
        usual = {} if "every" in settings else {"every": 1, "unit": "epoch"}
        self._config = _section(PicturesConfig, usual | settings, without=("notebook",))
        if np.ndim(y) <= 2:
            raise InputError("Pictures are of masks, and these labels are classes of whole images.")
        self._x, self._y, self._folder, self._from_logits = x, y, Path(folder), from_logits

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._step += 1
        if not self._config.is_due(self._step, self._epoch):
            return
        count = Sheets(self._config, scheme_of({0, 1}, Description())).samples
        x, y = (np.asarray(each)[np.arange(count) % len(each)] for each in (self._x, self._y))
        scores, given = _for_torch(np.array(self.model(x, training=False), np.float32)), _batch(x, y)
        if self._from_logits:
            scores = scores.sigmoid() if scores.shape[1] == 1 else scores.softmax(1)
        truth = given.targets["classes"].values.float()
        if scores.shape[1] == 1:
            scores, truth = (torch.cat([1 - each, each], 1) for each in (scores, truth))
        elif truth.shape[1] == 1:
            truth = torch.cat([truth == index for index in range(scores.shape[1])], 1).float()
        labels = scheme_of(range(scores.shape[1]), Description())
        whole = Batch(given.inputs, {"classes": Target(truth, torch.ones_like(truth[:, :1]))})
        samples = [
            Sample.of(whole.rows([n]), scores[[n]], labels.structure_outputs(), [1] * (x.ndim - 2), None)
            for n in range(count)
        ]
        for kind in self._config.kinds:
            save_picture(
                self._folder / f"{kind}-{self._step:06d}.png", Sheets(self._config, labels).drawn(kind, samples)
            )


class GradientMonitor(_Periodic):
    def __init__(self, x: Any, y: Any, **settings: Any) -> None:
        """Keras shows no callback its gradients, so they are taken on this batch. `history` keeps them, by step."""
        super().__init__()
        self._config = _section(gradient_monitor.GradientMonitor, settings, without=("histograms",))
        self._x, self._y, self.history = x, y, dict[int, dict[str, float | None]]()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._step += 1
        if not self._config.looks(self._step - 1, self._epoch):
            return
        before = [variable.numpy() for variable in self.model.non_trainable_variables + self.model.metrics_variables]
        with tf.GradientTape() as tape:
            loss = self.model.compute_loss(self._x, self._y, self.model(self._x, training=True))
        for variable, value in zip(
            self.model.non_trainable_variables + self.model.metrics_variables, before, strict=False
        ):
            variable.assign(value)
        kernels = {w.path.split("/")[-2]: w for w in self.model.trainable_weights if len(w.shape) > 1}
        if unknown := [name for name in self._config.layers if name not in kernels]:
            raise InputError(
                f"GradientMonitor: there is no layer {unknown[0]}. Give some of {format_list(kernels, 40)}."
            )
        names, ends = list(kernels), [name for name in getattr(self.model, "output_names", ()) if name in kernels]
        found = tape.gradient(
            loss, {name: kernels[name] for name in (names[0], *(ends or names[-1:]), *self._config.layers)}
        )
        gradients = {
            name: None if g is None else torch.tensor(tf.convert_to_tensor(g).numpy()) for name, g in found.items()
        }
        with show_log():
            self.history[self._step] = gradient_monitor.mean_sizes(gradients, self._step)


@dataclass(frozen=True)
class _Stream:
    batches: Sequence[Any]

    def batch(self, step: int, rank: int, world: int) -> Batch:
        if len(pair := self.batches[step % len(self.batches)]) != 2:
            raise InputError("Each batch must be a pair of arrays, (x, y).")
        return _batch(*map(np.asarray, pair))


def _batch(x: Array, y: Array) -> Batch:
    """Labels are dense or of whole images, and one-hot or sparse."""
    image = _for_torch(x.astype(np.float32))
    if y.ndim <= 2:
        values = torch.tensor(y).view(len(y), -1, *[1] * (x.ndim - 2))
    else:
        values = _for_torch(y) if y.ndim == x.ndim else torch.tensor(y)[:, None]
    return Batch({"image": image}, {"classes": Target(values, torch.ones(values.shape))}, extras={"shape": y.shape})


def _for_torch(array: Array) -> Tensor:
    return torch.tensor(array).movedim(_channel_axis(), 1)


def _for_keras(values: Tensor) -> Array:
    return values.movedim(1, _channel_axis()).numpy()


def _channel_axis() -> int:
    return -1 if keras.config.image_data_format() == "channels_last" else 1


def _section(kind: type[_Section], settings: dict[str, Any], without: Sequence[str] = ()) -> _Section:
    return kind(
        **validate_settings(
            settings, "", known={key: field for key, field in setting_fields(kind) if key not in without}
        )
    )
