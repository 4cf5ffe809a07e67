"""Each kind of model in each form: it predicts as before, or is refused by name."""

import io
import json
import shutil
import sys
import zipfile

import numpy as np
import onnx
import oracle
import pytest
import torch
import toy
from bioimageio.core import test_model as check_package
from oracle import configuration
from torch import nn

import segwright
from segwright import InputError
from segwright.interop.exports.normalising import Normalise
from segwright.interop.exports.onnx_running import load_onnx
from segwright.preprocessing.inverse import Grids
from segwright.preprocessing.nnunet import preprocess_as_nnunet
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.pipeline import normalise_channel
from segwright.preprocessing.robust import measure_image
from segwright.preprocessing.tiles import array_reader
from segwright.volumes.orientation import canonical_orientation

pytestmark = pytest.mark.integration

SMALL = {"network.widths": [8, 8, 8], "patch": 16, "batch": 2, "tensorboard.enabled": False, "report.private": True}


def agreement(model, file, image, **options):
    before, after = segwright.load(model, **options).predict(image).array, segwright.load(file).predict(image).array
    assert len(np.unique(before)) > 1
    return (before == after).mean()


def assert_passes(package):
    summary = check_package(package)
    assert summary.status == "passed", summary.format()


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return toy.pictures(tmp_path_factory.mktemp("pictures"), 3, (20, 28))


@pytest.fixture(scope="module")
def graph(toy_run, tmp_path_factory):
    return segwright.export(toy_run, tmp_path_factory.mktemp("graph") / "model.onnx", quiet=True)


def test_onnx_predicts_alike_and_describes_itself(command, toy_run, toy_data, graph, tmp_path):
    wider = toy.save(tmp_path / "wider.nii.gz", toy.blobs((36, 31, 16), 9)[0])
    assert agreement(toy_run, graph, wider) >= 0.999
    assert command("predict", graph, toy_data / "images", "-o", tmp_path / "masks", "--uncertainty").status == 0
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(graph).metadata_props}
    assert (metadata["labels"], metadata["outputs"]) == ({"3": [3], "7": [7]}, ["background", "3", "7"])
    assert metadata["preprocessing"]["spacing"] == [2, 1, 1]
    assert b"unet.py" not in graph.read_bytes()
    image = toy_data / "images/case0.nii.gz"
    assert command("predict", toy_run, image, "-o", tmp_path / "masks").status == 0  # it is the same model


def test_what_onnx_lacks_is_refused(command, toy_run, toy_data, graph, tmp_path):
    for words in (
        ["predict", graph, toy_data / "images", "-o", tmp_path / "o", "--repeats", 2],
        ["predict", graph, toy_data / "images", "-o", tmp_path / "o", "--memory", "9GB"],
        ["predict", toy_run, toy_data / "images", "-o", tmp_path / "o", "--memory", "9GB", "--ensemble", graph],
        ["train", toy_data, "-o", tmp_path / "run", "--init", graph, "--steps", 1],
        ["export", graph, "-o", tmp_path / "again.safetensors"],
    ):
        assert ((result := command(*words)).status, "ONNX" in result.err) == (2, True)
    with pytest.raises(InputError, match="cannot be exported again"):
        segwright.export([toy_run, graph], tmp_path / "both.safetensors", quiet=True)
    (cut := tmp_path / "cut.onnx").write_bytes(graph.read_bytes()[:5000])
    (newer := tmp_path / "newer.onnx").write_bytes(graph.read_bytes().replace(b'{"format": 1', b'{"format": 2'))
    for file, words in ((cut, "damaged"), (newer, "has format 2")):
        with pytest.raises(InputError, match=words):
            segwright.load(file)


def test_onnx_says_so_when_it_cannot_use_the_gpu(graph, caplog, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    assert load_onnx(graph, torch.device("cuda", 0)).device.type == "cpu"
    assert "runs on the CPU" in caplog.text


@pytest.mark.parametrize("is_nnunets", [False, True])
def test_a_packages_masked_normalisation_is_the_predictors(is_nnunets):
    array, how = np.zeros((2, 12, 12), np.float32), Normalisation(masked=True)
    array[:, 2:9, 3:] = np.random.default_rng(0).uniform(50, 90, (2, 7, 9))
    array[1, 4, 5] = 0  # in one channel only, so nnU-Net counts it
    image = segwright.Volume.from_spacing(array)
    if is_nnunets:
        expected, _ = preprocess_as_nnunet(
            image, Grids(canonical_orientation(image, 2), (1, 1), (1, 1)), [how] * 2, "", crop=False
        )
    else:
        expected = torch.stack([normalise_channel(channel, how, 0)[0] for channel in array])
    found = Normalise([how] * 2, "nnunet" if is_nnunets else "segwright")(torch.from_numpy(array)[None])[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("surround", [0, 900])
def test_a_package_takes_what_fills_all_corners_for_the_background_though_holes_are_darker(surround):
    image = np.full((1, 64, 64), surround, np.float32)
    image[0, 12:52, 12:52] = np.random.default_rng(0).normal(300, 60, (40, 40))
    image[0, 28:38, 28:38] = 0
    rules = [Normalisation(masked=True)]
    measured = measure_image(array_reader(image), (64, 64), rules, crop=False)
    expected = measured.normalise_channel(image, 0, rules[0])
    found = Normalise(rules, "robust")(torch.from_numpy(image)[None])[0, 0]
    np.testing.assert_allclose(found, expected, rtol=0.1, atol=0.1)


def test_a_portable_model_stands_alone_and_trains_on(command, toy_run, toy_data, tmp_path):
    run, file = shutil.copytree(toy_run, tmp_path / "run"), tmp_path / "model.safetensors"
    assert [command("export", run, "-o", file).status for _ in range(2)] == [0, 0]
    assert "belongs to that run" in command("export", run, "-o", run / "checkpoints/final.safetensors").err
    assert "unknown extension" in command("export", run, "-o", tmp_path / "model.pt").err
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.write(file)
    assert "would be lost" in command("export", run, "-o", tmp_path / "bundle.zip").err
    assert "SPDX" in command("export", run, "-o", tmp_path / "new.zip", "--license", "nonsense").err
    shutil.rmtree(run)
    assert agreement(toy_run, file, toy_data / "images/case0.nii.gz") == 1
    assert command("train", toy_data, "-o", tmp_path / "more", "--init", file, "--steps", 1).status == 0


def test_a_package_passes_its_own_test_and_says_what_it_leaves(command, toy_run, tmp_path, caplog):
    result = command("export", toy_run, "-o", tmp_path / "my model.zip", "--license", "MIT", "--author", "A: b")
    assert (result.status, "voxels of 2 x 1 x 1 mm" in caplog.text) == (0, True)
    assert b"voxels of 2 x 1 x 1 mm" in zipfile.ZipFile(tmp_path / "my model.zip").read("README.md")
    weights = zipfile.ZipFile(io.BytesIO(zipfile.ZipFile(tmp_path / "my model.zip").read("weights.pt")))
    assert not [name for name in weights.namelist() if b"unet.py" in weights.read(name)]
    assert_passes(tmp_path / "my model.zip")


@pytest.mark.parametrize(
    ("method", "how"), [("search", {"clip": [50, 150], "mean": 100, "std": 20}), ("dendrites", {"masked": True})]
)
@pytest.mark.slow
def test_searched_and_grown_models_export(pictures, tmp_path, method, how):
    settings = SMALL | {"normalisation": [how], "validation.times": 6, "precision": "fp32"}
    settings |= {"search.share": 0, "search.nodes": 2} if method == "search" else {"dendrites.monitor": "loss"}
    segwright.train(pictures, run := tmp_path / "run", steps=60, methods=method, settings=settings, quiet=True)
    assert segwright.load(run).preprocessor.plan.structure.cost > 1
    for ending in ("safetensors", "onnx"):
        file = segwright.export(run, tmp_path / f"model.{ending}", quiet=True)
        assert agreement(run, file, pictures / "images/case0.png") >= 0.999
    assert_passes(segwright.export(run, tmp_path / "model.zip", quiet=True))


@pytest.mark.slow
def test_nnunets_folds_export(tmp_path):
    folder = oracle.model(tmp_path, {"own": configuration(residual=True)}, folds="01")
    image = toy.save(tmp_path / "case.nii.gz", oracle.scan((29, 26, 15)), np.diag([-0.7, 0.8, 1.3, 1]))
    for ending in ("safetensors", "onnx"):
        assert agreement(folder, segwright.export(folder, tmp_path / f"model.{ending}", quiet=True), image) >= 0.999
    assert_passes(segwright.export(folder, tmp_path / "model.zip", folds=[0], quiet=True))


def test_models_of_different_plans_export_only_as_safetensors(pictures, tmp_path):
    runs = [tmp_path / "a", tmp_path / "b"]
    for run, patch in zip(runs, (16, 20), strict=True):
        segwright.train(pictures, run, steps=30, settings=SMALL | {"patch": patch}, quiet=True)
    file = segwright.export(runs, tmp_path / "both.safetensors", quiet=True)
    assert agreement(runs, file, pictures / "images/case0.png") == 1
    with pytest.raises(InputError, match="cannot be expressed in ONNX"):
        segwright.export(runs, tmp_path / "both.onnx", quiet=True)


def test_objects_keep_their_tuned_decoder(cell_run, tmp_path):
    for ending in ("safetensors", "onnx"):
        file = segwright.export(cell_run, tmp_path / f"model.{ending}", quiet=True)
        assert segwright.load(file).task.decoder == segwright.load(cell_run).task.decoder
        ours, theirs = (segwright.load(m).predict(cell_run.parent / "data/images/case0.png") for m in (file, cell_run))
        assert toy.dice(ours.array > 0, theirs.array > 0) > 0.99


@pytest.mark.parametrize(
    ("task", "read"),
    [
        ("count", lambda found: found["count"]),
        ("detect", lambda found: found["boxes"][0]["score"]),
        ("classify", lambda found: found["probabilities"]["dark"]),
    ],
)
@pytest.mark.slow
def test_tables_go_through_onnx_and_not_into_a_package(request, tmp_path, task, read):
    run = request.getfixturevalue(f"{task}_run")
    image, file = min((run.parent / "data").rglob("*.png")), segwright.export(run, tmp_path / "m.onnx", quiet=True)
    assert read(segwright.load(file).predict(image)) == pytest.approx(
        read(segwright.load(run).predict(image)), 0.03, 0.02
    )
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(file).metadata_props}
    sizing = metadata["preprocessing"]
    assert (sizing["resize_to"] == sizing["patch"], sizing["spacing"] is None) == (task == "classify",) * 2
    assert ("logarithm" in metadata["meaning"]) == (task == "detect")
    with pytest.raises(InputError, match="gives a table"):
        segwright.export(run, tmp_path / "m.zip", quiet=True)


def test_onnx_holds_a_users_own_network(pictures, tmp_path):
    network = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 1))
    settings = SMALL | {"precision": "fp32"}
    segwright.train(pictures, run := tmp_path / "run", steps=60, network=network, settings=settings, quiet=True)
    file = segwright.export(run, tmp_path / "model.onnx", network=network, quiet=True)
    assert agreement(run, file, pictures / "images/case0.png", network=network) >= 0.999


def test_a_missing_extra_gives_one_line(command, toy_run, graph, toy_data, tmp_path, monkeypatch):
    for name in ("onnxscript", "onnxruntime"):
        monkeypatch.setitem(sys.modules, name, None)
    for words in (["export", toy_run, "-o", tmp_path / "m.onnx"], ["predict", graph, toy_data, "-o", tmp_path]):
        (line,) = command(*words).err.splitlines()
        assert line.endswith('pip install "segwright[onnx]"')
