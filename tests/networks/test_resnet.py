"""The pretrained encoder: its weights, where the planner chooses it, and what happens offline."""

import json
import time
from threading import Event

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import toy
from safetensors.torch import save_file

import segwright
from segwright import InputError
from segwright.networks.resnet import IMAGENET, ResNet18
from segwright.runs import default_weights
from segwright.runs.run_folder import RunFolder

REPOSITORY, REVISION = IMAGENET.split("@")
SNAPSHOT = f"models--{REPOSITORY.replace('/', '--')}/snapshots/{REVISION}"


@pytest.fixture(scope="module")
def published():
    """ResNet-18 by MONAI, whose layers have timm's names, with random weights and statistics."""
    from monai.networks.nets import resnet18

    torch.manual_seed(0)
    network = resnet18(spatial_dims=2, conv1_t_stride=2, bias_downsample=False, shortcut_type="B")
    network(torch.randn(2, 3, 64, 64))
    return network.eval()


@pytest.fixture(scope="module")
def cache(published, tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    (root / SNAPSHOT).mkdir(parents=True)
    save_file(published.state_dict(), root / SNAPSHOT / "model.safetensors")
    return root


@pytest.fixture
def downloaded(cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def load(cache, channels, dims=2, **settings):
    encoder = ResNet18(weights=str(cache / SNAPSHOT), **settings)
    module = encoder.build(channels, dims)
    encoder.load_pretrained(module)
    return module.eval()


def thick_volumes(root, thicknesses=(6, 6, 8, 10), axis=2):
    for index, thickness in enumerate(thicknesses):
        sizes = np.insert([1.0, 1.0], axis, thickness)
        for folder, array in zip(("images", "labels"), toy.blobs((100, 104, 6), index), strict=True):
            toy.save(root / folder / f"case{index}.nii.gz", np.moveaxis(array, 2, axis), np.diag([*sizes, 1]))
    return root


def train(data, run, **settings):
    segwright.train(data, run, steps=2, settings=settings, quiet=True)
    return RunFolder(run).read_record().plan


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_its_features_are_those_of_another_implementation(published, cache, channels):
    image = torch.randn(2, 3 if channels == 3 else 1, 64, 96)
    with torch.no_grad():
        found = load(cache, channels)(image.expand(-1, channels, -1, -1))
        expected = [published.bn1(published.conv1(image.expand(-1, 3, -1, -1))).relu()]
        expected.append(published.layer1(published.maxpool(expected[0])))
        for layer in (published.layer2, published.layer3, published.layer4):
            expected.append(layer(expected[-1]))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_volume_is_encoded_slice_by_slice(cache, axis):
    slices = torch.randn(2, 1, 3, 32, 48)
    module = load(cache, 1, 3, stages=2, slice_axis=axis)
    with torch.no_grad():
        found = module(slices.movedim(2, 2 + axis))[-1].select(2 + axis, 1)
        torch.testing.assert_close(found, module(slices[:, :, 1])[-1], atol=1e-4, rtol=1e-4)


def test_other_weights_are_refused(tmp_path):
    save_file({"conv1.weight": torch.zeros(3)}, tmp_path / "model.safetensors")
    encoder = ResNet18(weights=str(tmp_path))
    with pytest.raises(InputError, match="not a ResNet-18"):
        encoder.load_pretrained(encoder.build(3, 2))


def test_it_is_the_default_in_2d_and_the_model_needs_no_weights_later(tmp_path, published, downloaded, request):
    data = toy.pictures(tmp_path / "data", 3, (100, 110))
    assert train(data, tmp_path / "run", **{"optimizer.lr": 0}).encoder.name == "resnet18"
    request.getfixturevalue("offline")
    model = segwright.load(tmp_path / "run")
    name = "encoder.backbone.3.1.second.conv.weight"
    assert torch.equal(model.ensemble.weights[0]()[name], published.layer3[1].conv2.weight)
    assert model.predict(data / "images/case0.png").shape == (100, 110)


@pytest.mark.parametrize(
    "settings",
    [{"encoder.name": None}, {"network.dropout": 0.1}, {"patch": [40, 40]}, {"network.widths": [16, 32]}],
    ids=json.dumps,
)
def test_settings_for_another_network_turn_it_off(tmp_path, downloaded, settings):
    assert train(toy.pictures(tmp_path / "data", 2, (100, 110)), tmp_path / "run", **settings).encoder.name is None


def test_large_classes_get_whole_images_and_small_ones_full_resolution(tmp_path, downloaded):
    large = train(toy.pictures(tmp_path / "large", 2, (200, 200)), tmp_path / "a")
    assert large.target_spacing[0] * large.patch[0] >= 195
    data = toy.pictures(tmp_path / "small", 2, (400, 400))
    for path in (data / "labels").iterdir():
        toy.save(path, 255 * (np.indices((400, 400)) % 50 < 18).all(0))
    small = train(data, tmp_path / "b")
    assert (small.target_spacing, small.encoder.name) == ((1, 1), "resnet18")


def test_a_saved_plan_can_be_trained_from_scratch(tmp_path, downloaded):
    data = toy.pictures(tmp_path / "data", 2, (100, 110))
    assert train(data, tmp_path / "first").optimizer.slow
    settings = {"encoder.name": None}
    segwright.train(data, tmp_path / "run", steps=1, config=tmp_path / "first/plan.yaml", settings=settings, quiet=True)
    assert RunFolder(tmp_path / "run").read_record().plan.encoder.name is None


def test_random_weights_learn_at_the_full_rate(tmp_path):
    settings = {"encoder.name": "resnet18", "encoder.weights": None}
    assert not train(toy.pictures(tmp_path / "data", 2, (100, 110)), tmp_path / "run", **settings).optimizer.slow


def test_small_images_thin_classes_and_thin_slices_do_not_get_it(tmp_path, downloaded):
    vessels = toy.pictures(tmp_path / "vessels", 2, (100, 110))
    for path in (vessels / "labels").iterdir():
        toy.save(path, 255 * (np.indices((100, 110)).sum(0) % 30 < 4))
    assert train(vessels, tmp_path / "c").encoder.name is None
    assert train(toy.pictures(tmp_path / "small", 2), tmp_path / "a").encoder.name is None
    assert train(thick_volumes(tmp_path / "thin", (2, 2)), tmp_path / "b").encoder.name is None


@pytest.mark.parametrize("axis", [0, 2])
def test_thick_slices_are_seen_as_they_were_acquired(tmp_path, downloaded, axis):
    data = thick_volumes(tmp_path / "data", axis=axis)
    plan = train(data, tmp_path / "run")
    assert plan.slice_axis == plan.encoder.slice_axis == 2 - axis
    assert plan.patch[plan.slice_axis] == 1
    model = segwright.load(tmp_path / "run")
    for path in (data / "images/case0.nii.gz", data / "images/case3.nii.gz"):
        values, _ = model.preprocessor.preprocess(model.preprocessor.open(path))
        assert values.shape[1 + plan.slice_axis] == 6
        assert model.predict(path).shape == segwright.read(path).shape


def test_later_folds_and_fine_tuning_keep_the_encoder_and_the_slices(tmp_path, downloaded):
    data = thick_volumes(tmp_path / "data", (6, 8))
    segwright.train(data, tmp_path / "cv", steps=2, fold="cv", quiet=True)
    other = thick_volumes(tmp_path / "other", (6, 6, 7, 7))
    segwright.train(other, tmp_path / "tuned", steps=2, init=tmp_path / "cv/fold_0", quiet=True)
    for run in ("cv/fold_1", "tuned"):
        plan = RunFolder(tmp_path / run).read_record().plan
        assert (plan.encoder.name, plan.slice_axis) == ("resnet18", 0)


def test_weights_come_from_a_folder_that_the_report_does_not_show(tmp_path, cache, offline):
    settings = {"encoder.name": "resnet18", "encoder.weights": str(cache / SNAPSHOT)}
    train(toy.pictures(tmp_path / "data", 2, (100, 110)), tmp_path / "run", **settings)
    report = (tmp_path / "run/report.html").read_text("utf-8")
    assert REVISION in report
    assert cache.name + "/" not in report


def test_offline_it_says_so_and_trains_from_scratch(tmp_path, offline, caplog):
    assert train(toy.pictures(tmp_path / "data", 2, (100, 110)), tmp_path / "run").encoder.name is None
    assert caplog.text.count("trains from scratch") == 1


@pytest.mark.parametrize("stalling", ["get_hf_file_metadata", "hf_hub_download"])
def test_a_stalled_connection_is_not_waited_for(offline, monkeypatch, stalling):
    released = Event()
    monkeypatch.setattr(default_weights, "_ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, stalling, lambda *_, **__: released.wait(60) and "file")
    assert not default_weights.fetch_default_weights(time.monotonic() + 0.2)
    released.set()


@pytest.mark.integration
def test_a_model_of_slices_predicts_the_same_from_onnx(tmp_path, downloaded):
    data = thick_volumes(tmp_path / "data", (6, 8))
    train(data, tmp_path / "run")
    segwright.export(tmp_path / "run", tmp_path / "model.onnx")
    ours, theirs = (segwright.load(tmp_path / name) for name in ("run", "model.onnx"))
    image = data / "images/case0.nii.gz"
    assert np.mean(ours.predict(image).array == theirs.predict(image).array) > 0.999
