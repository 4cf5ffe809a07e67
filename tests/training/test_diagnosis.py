"""A run says early why it is not learning."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy

import segwright
from segwright.training.diagnosis import Diagnosis


def findings(caplog):
    return [record for record in caplog.records if record.module == "diagnosis"]


def test_a_run_that_learns_is_left_in_peace(tmp_path, caplog):
    data = toy.pictures(tmp_path / "data", values=(1, 2))
    segwright.train(data, tmp_path / "run", steps=110, settings=toy.SMALL, quiet=True)
    assert caplog.text == ""


def test_labels_of_other_images_are_named_in_the_first_third(tmp_path, caplog):
    data = toy.pictures(tmp_path / "data", 10, (64, 64))
    toy.describe(data, labels={"nucleus": 255})
    for index, path in enumerate((data / "labels").iterdir()):
        toy.save(path, 255 * np.kron(np.random.default_rng(index).random((8, 8)) < 0.3, np.ones((8, 8))))
    segwright.train(data, tmp_path / "run", steps=100, settings=toy.TINY, quiet=True)
    message = findings(caplog)[0].getMessage()
    assert all(words in message for words in ("After 30 steps", "class nucleus", "unrelated to the images", "shuffled"))


def test_a_class_that_is_never_predicted_is_named_alone(tmp_path, caplog):
    data = toy.pictures(tmp_path / "data", values=(1,))
    toy.describe(data, labels={"ball": 1, "ghost": 2})
    for index, path in enumerate(sorted((data / "labels").iterdir())):
        label = segwright.read(path).array[0]
        toy.save(path, np.where((np.random.default_rng(index).random(label.shape) < 0.05) & (label == 0), 2, label))
    settings = toy.TINY | {"loss.dice_weight": 0}
    segwright.train(data, tmp_path / "run", steps=100, settings=settings, quiet=True)
    (finding,) = findings(caplog)
    assert "class ghost is never predicted" in finding.getMessage()
    assert "final model never predicts ghost" in caplog.text


@pytest.mark.parametrize("labels_misplaced", [False, True])
def test_labels_are_blamed_only_if_the_checks_doubt_them(caplog, labels_misplaced):
    never_predicted = torch.tensor([[0], [0], [100], [1000]])
    loop = SimpleNamespace(step=50, progress=0.5, measure=lambda *_: {"counts": never_predicted})
    diagnosis = Diagnosis(
        {"train": None, "validation": None}, None, ["brainstem"], 1, labels_misplaced=labels_misplaced
    )
    diagnosis.after_step(loop, SimpleNamespace(seconds=0, updates={}))
    assert "class brainstem is never predicted" in caplog.text
    assert ("shuffled" in caplog.text) == labels_misplaced


@pytest.mark.parametrize(("waited", "warnings"), [(0.2, 0), (0.7, 1)])
def test_waiting_for_data_is_named_once(caplog, waited, warnings):
    diagnosis = Diagnosis({}, None, ["a"], 1, labels_misplaced=False)
    report = SimpleNamespace(seconds=1.0, updates={"main": SimpleNamespace(data_seconds=waited)})
    for step in range(20):
        diagnosis.after_step(SimpleNamespace(step=step, progress=0.01), report)
    assert caplog.text.count("70% of the time is spent waiting for data") == len(findings(caplog)) == warnings


@pytest.mark.parametrize("names", [{}, {"Kidney_L": 1, "Kidney_R": 2}])
def test_like_organs_on_two_sides_are_told_apart(tmp_path, names):
    for index in range(6):
        half, mask = toy.blobs((32, 16), index, (1,))
        toy.save(tmp_path / "images" / f"{index}.png", np.hstack([half, half[:, ::-1]]))
        toy.save(tmp_path / "labels" / f"{index}.png", np.hstack([mask, 2 * mask[:, ::-1]]))
    toy.describe(tmp_path, labels=names)
    segwright.train(tmp_path, tmp_path / "run", steps=60, quiet=True)
    assert 1 not in json.loads((tmp_path / "run/run.json").read_text())["plan"]["augmentation"]["mirror_axes"]
    assert "along x, " in (tmp_path / "run/plan.yaml").read_text()
    assert json.loads((tmp_path / "run/validation.json").read_text())["mean"]["dice"] > 0.8


@pytest.mark.slow
def test_a_target_of_27_voxels_in_96_cubed_is_learnt(tmp_path):
    for index in range(5):
        rng, label = np.random.default_rng(index), np.zeros((96,) * 3, np.uint8)
        label[tuple(slice(start, start + 3) for start in rng.integers(5, 88, 3))] = 1
        toy.save(tmp_path / "images" / f"{index}.nii", rng.normal(4.0 * label, 1).astype(np.float32), np.eye(4))
        toy.save(tmp_path / "labels" / f"{index}.nii", label, np.eye(4))
    segwright.train(tmp_path, tmp_path / "run", steps=120, quiet=True)
    assert json.loads((tmp_path / "run/validation.json").read_text())["mean"]["dice"] > 0.7
