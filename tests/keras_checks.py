"""Run by `test_keras.py`."""

import keras
import numpy as np
import pytest
import torch
from PIL import Image

import segwright
import segwright.keras as ours
from segwright.methods.cutmix import Cutmix
from segwright.methods.mixing import MixedStream
from segwright.methods.mixup import Mixup
from segwright.sampling.batch import Batch, Target

X = np.random.default_rng(0).random((6, 8, 12, 3), np.float32)
MASKS, CLASSES = (X[..., :1] > 0.5).astype(np.float32), np.arange(6) % 2


@pytest.fixture(autouse=True)
def _usual_layout():
    yield
    keras.config.set_image_data_format("channels_last")


def model(rate=0.1):
    keras.utils.set_random_seed(0)
    layers = [keras.Input(X.shape[1:]), keras.layers.Conv2D(4, 1, name="first"), keras.layers.BatchNormalization()]
    made = keras.Sequential([*layers, keras.layers.Conv2D(1, 1, activation="sigmoid", name="last")])
    made.compile(keras.optimizers.SGD(rate), "binary_crossentropy")
    return made


class Ours:
    def batch(self, step, rank, world):
        x, y = (torch.tensor(each).movedim(-1, 1) for each in (X, MASKS))
        return Batch({"image": x}, {"classes": Target(y, torch.ones_like(y))})


@pytest.mark.parametrize(("adapter", "method"), [(ours.Mixup, Mixup), (ours.CutMix, Cutmix)])
def test_the_same_draws_give_the_same_batch_in_both_layouts(adapter, method):
    parts = MixedStream(method(), 5, Ours()).batch(0, 0, 1).extras[method.name]
    wanted = [
        torch.cat([p.inputs["image"] for _, p in parts]),
        torch.cat([p.targets["classes"].values for _, p in parts]),
    ]
    last = adapter([(X, MASKS)], seed=5, mode="replace")[0]
    keras.config.set_image_data_format("channels_first")
    first = adapter([(np.moveaxis(X, -1, 1), np.moveaxis(MASKS, -1, 1))], seed=5, mode="replace")[0]
    assert not np.array_equal(last[0][:6], X)
    for theirs, a, b in zip(wanted, first, last, strict=False):
        assert np.array_equal(a, theirs)
        assert np.array_equal(np.moveaxis(b, -1, 1), theirs)


@pytest.mark.parametrize("adapter", [ours.Mixup, ours.CutMix])
def test_fit_adds_the_mixed_loss_to_the_plain_one(adapter):
    layers = keras.layers
    made = keras.Sequential([keras.Input(X.shape[1:]), layers.Flatten(), layers.Dense(2, "softmax")])
    made.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    seen = []

    class Watched(adapter):
        def __getitem__(self, index):
            seen.append(super().__getitem__(index))
            return seen[-1]

    loss = made.fit(Watched([(X, CLASSES)], weight=0.5), verbose=0, shuffle=False).history["loss"][0]
    x, y, weights = seen[-1]
    each, share = -np.log(np.array(made(x))[np.arange(len(x)), y]).reshape(3, -1).mean(1), weights[6] / 3 / 0.5
    assert loss == pytest.approx(each[0] + 0.5 * (share * each[1] + (1 - share) * each[2]), rel=1e-4)


def test_fit_learns_masks_from_mixed_batches():
    losses = model().fit(ours.CutMix([(X, MASKS)] * 4), epochs=6, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]


def test_plateau_cuts_the_rate():
    made = model(rate=1e-6)
    made.fit(X, MASKS, epochs=5, verbose=0, callbacks=[ours.Plateau("loss", patience=2, smoothing=1, delta=0.01)])
    assert float(made.optimizer.learning_rate) == pytest.approx(1e-6 / 4)
    with pytest.raises(segwright.InputError, match="patience"):
        ours.Plateau(pateince=2)


def test_observers_change_no_weight(tmp_path):
    plain, watched, monitor = model(), model(), ours.GradientMonitor(X, MASKS, every=2)
    plain.fit(X, MASKS, batch_size=3, epochs=2, shuffle=False, verbose=0)
    watched.fit(
        X,
        MASKS,
        batch_size=3,
        epochs=2,
        shuffle=False,
        verbose=0,
        callbacks=[monitor, ours.Pictures(X, MASKS, tmp_path)],
    )
    assert all(map(np.array_equal, plain.get_weights(), watched.get_weights()))
    assert sorted(path.name for path in tmp_path.glob("tile*")) == ["tile-000002.png", "tile-000004.png"]
    assert list(monitor.history) == [1, 2, 4]
    assert all(size > 0 for size in monitor.history[4].values())


def test_both_layouts_give_the_same_picture(tmp_path):
    for layout, axis in (("channels_last", -1), ("channels_first", 1)):
        keras.config.set_image_data_format(layout)
        x, y = np.moveaxis(X, -1, axis), np.moveaxis(MASKS, -1, axis)
        made = keras.Sequential(
            [keras.Input(x.shape[1:]), keras.layers.Lambda(lambda x, a=axis: keras.ops.take(x, [0], a))]
        )
        pictures = ours.Pictures(x, y, tmp_path / layout, every=1)
        pictures.set_model(made)
        pictures.set_params({"steps": 1})
        pictures.on_train_batch_end(0)
    first, second = (np.asarray(Image.open(path)) for path in tmp_path.glob("*/probability*"))
    assert np.array_equal(first, second)
