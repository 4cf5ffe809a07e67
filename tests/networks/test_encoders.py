"""An encoder from another package, found by its entry point."""

import json
from importlib.metadata import EntryPoint
from itertools import pairwise

import numpy as np
import pytest
import torch
import toy
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import segwright
from segwright import InputError
from segwright.networks.encoder import Encoder
from segwright.planning.plan import DataProfile, Plan
from segwright.plugins import list_plugins
from segwright.storage.checkpoint import read_checkpoint

QUICK = {"encoder.name": "pyramid", "precision": "fp32", "tensorboard.enabled": False, "batch": 2}
LOADS = []


class PyramidModule(nn.Module):
    def __init__(self, widths, first_stride, dims):
        super().__init__()
        conv = nn.Conv2d if dims == 2 else nn.Conv3d
        sizes = zip(pairwise(widths), (first_stride, 2), strict=True)
        self.stages = nn.ModuleList(conv(before, after, stride, stride) for (before, after), stride in sizes)
        self.register_buffer("gain", torch.tensor(0.5), persistent=False)

    def forward(self, x):
        first = self.stages[0](x * self.gain).relu()
        return first, self.stages[1](first).relu()


class Pyramid(Encoder):
    width: int = 6
    first_stride: int = 4

    def build(self, channels, dims):
        return PyramidModule([channels, *self.feature_channels()], self.first_stride, dims)

    def feature_channels(self):
        return [self.width, 2 * self.width]

    def feature_strides(self, dims):
        return [self.first_stride, 2 * self.first_stride]

    def load_pretrained(self, module):
        LOADS.append(self.width)
        nn.init.constant_(module.stages[1].bias, 0.25)


class Mistaken(Pyramid):
    def feature_strides(self, dims):
        return [2, 8]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    LOADS.clear()
    for encoder in (Pyramid, Mistaken):
        name = encoder.__name__.lower()
        point = EntryPoint(name, f"{__name__}:{encoder.__name__}", "segwright.encoders")
        monkeypatch.setitem(list_plugins("encoders"), name, point)


def train(data, run, steps=2, settings=None, **options):
    return segwright.train(data, run, steps=steps, settings=QUICK | (settings or {}), quiet=True, **options)


def weights(run):
    return read_checkpoint(run / "checkpoints/final.safetensors").group("model")


def test_it_trains_resumes_predicts_exports_and_starts_another_run(tmp_path, command):
    data = toy.pictures(tmp_path / "data")
    run = tmp_path / "run"
    for steps in (2, 4):
        train(data, run, steps, {"encoder.width": 5, "optimizer.lr": 0}, methods=["deep-supervision"])
    assert weights(run)["encoder.backbone.stages.1.bias"].tolist() == [0.25] * 10
    assert "width: 5" in (run / "plan.yaml").read_text()

    exported = segwright.export(run, tmp_path / "model.safetensors", quiet=True)
    image = min((data / "images").iterdir())
    np.testing.assert_array_equal(
        segwright.load(exported).predict(image).array, segwright.load(run).predict(image).array
    )
    assert command("predict", run, image, "-o", tmp_path / "out", "--memory", "8GB").status == 0

    segwright.train(data, tmp_path / "second", steps=1, init=run, quiet=True)
    assert json.loads((tmp_path / "second/init.json").read_text())["missing"] == []
    with pytest.raises(InputError, match=r"encoder\.width cannot be set"):
        train(data, tmp_path / "third", settings={"encoder.width": 7}, init=run)
    assert LOADS == [5]


@pytest.mark.integration
def test_it_predicts_a_volume_in_blocks_and_through_onnx(tmp_path):
    data = toy.volumes(tmp_path / "data", 2)
    train(data, tmp_path / "run", settings={"encoder.first_stride": 1})
    image = tmp_path / "image.h5"
    segwright.Volume.from_spacing(toy.blobs((20, 24, 28), 5)[0][None]).save(image)
    (mask,) = segwright.predict(tmp_path / "run", image, tmp_path / "out", settings={"block": 16}, quiet=True)
    assert segwright.read(mask).shape == (20, 24, 28)
    pytest.importorskip("onnxscript")
    graph = segwright.export(tmp_path / "run", tmp_path / "model.onnx", quiet=True)
    assert segwright.load(graph).predict(image).shape == (20, 24, 28)


@pytest.mark.parametrize(
    ("task", "make_data"),
    [
        ("instances", toy.cell_pictures),
        ("count", toy.dot_pictures),
        ("detect", toy.box_pictures),
        ("classify", toy.class_folders),
    ],
)
def test_it_gets_the_head_of_any_task(tmp_path, task, make_data):
    train(make_data(tmp_path / "data"), tmp_path / "run", task=task)
    assert "encoder.backbone.stages.0.weight" in weights(tmp_path / "run")
    assert (tmp_path / "run/validation.json").exists()


@pytest.mark.parametrize(("first_stride", "strides"), [(1, [1, 2]), (4, [1, 2, 2, 2]), (14, [1, 2, 7, 2])])
def test_the_patch_and_the_cost_follow_the_encoder(tmp_path, first_stride, strides):
    train(toy.pictures(tmp_path / "data", 2), tmp_path / "run", 1, {"encoder.first_stride": first_stride})
    record = json.loads((tmp_path / "run/run.json").read_text())
    plan = Plan.model_validate(record["plan"])
    assert plan.network.strides == tuple((stride, stride) for stride in strides)
    architecture = plan.architecture(DataProfile.model_validate(record["data"]))
    with FlopCounterMode(display=False) as counter:
        architecture.build()(torch.zeros(1, 1, *plan.patch))
    assert architecture.cost(plan.patch).flops == pytest.approx(counter.get_total_flops())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder.name": "absent"}, "No package offers 'absent'"),
        ({"encoder.widht": 4}, r"Did you mean 'encoder\.width'"),
        ({"encoder.width": "wide"}, r"encoder\.width cannot be 'wide'"),
    ],
)
def test_wrong_settings_are_refused_before_data_is_read(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "no data", tmp_path / "run", settings=settings)


def test_an_encoders_setting_needs_its_name(tmp_path):
    with pytest.raises(InputError, match=r"Set encoder\.name too"):
        segwright.train(tmp_path / "no data", tmp_path / "run", settings={"encoder.width": 4})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder.name": "mistaken"}, "returns feature maps of 6 x 4 x 4, 12 x 2 x 2, but declares 6 x 8 x 8"),
        ({"network.strides": [[1, 1], [2, 2]]}, r"needs network\.strides"),
        ({"network.widths": [8, 8]}, "2 widths need 2"),
        ({"transformer.enabled": True}, "an encoder cannot go with"),
        ({"preset": "nnunet"}, "an encoder cannot go with"),
        ({"search.enabled": True}, "search cannot go with"),
    ],
)
def test_what_does_not_fit_the_encoder_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(toy.pictures(tmp_path / "data", 2), tmp_path / "run", settings=settings)
