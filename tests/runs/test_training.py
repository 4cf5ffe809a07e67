"""Kinds of data, from files to masks."""

import json
import logging
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import tifffile
import toy
from PIL import Image
from safetensors.numpy import load_file

import segwright
from segwright import InputError, Volume
from segwright.runs import final_scores, scoring_time


def train(data, steps=60, **options):
    return segwright.train(data, data.parent / "run", steps=steps, quiet=True, **options)


def stored(data, name):
    return json.loads((data.parent / "run" / name).read_text())


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def test_a_run_leaves_scores_masks_a_picture_and_a_log(toy_run, toy_data):
    scores = json.loads((toy_run / "validation.json").read_text())
    assert scores["mean"]["dice"] == segwright.evaluate(toy_run / "validation", toy_data)["mean"]["dice"] > 0.9
    assert len(Image.open(toy_run / "validation.png").getcolors(10**6)) > 100
    lines = [json.loads(line) for line in (toy_run / "log.jsonl").read_text().splitlines()]
    assert lines[-1]["step"] == toy.RUN_STEPS
    assert lines[-1]["validation"]["pseudo_dice"] > 0.9
    assert set(lines[0]["train"]["main"]["terms"]) == {"dice", "cross_entropy"}


def test_jpeg_pictures_with_masks_of_0_and_255(data, tmp_path):
    model = train(toy.pictures(data, ending=".jpg"), 40, settings=toy.SMALL)
    image, label = toy.blobs((70, 33), 50, [255])
    mask = model.predict(toy.save(tmp_path / "new.jpg", image)).array[0]
    assert toy.dice(mask == 255, label == 255) > 0.85


def test_colour_pictures_with_colour_masks(data):
    palette = np.array([(0, 0, 0), (255, 0, 0), (0, 0, 255)], np.uint8)
    for index in range(5):
        image, label = toy.blobs((40, 40), index)
        toy.save(data / "images" / f"{index}.png", np.stack([image, 255 - image, image / 2], -1))
        toy.save(data / "labels" / f"{index}.png", palette[label])
    mask = train(data, 40, settings=toy.SMALL).predict(data / "images" / "4.png").array
    assert (np.moveaxis(mask, 0, -1) == palette[label]).all(-1).mean() > 0.97


@pytest.mark.slow
def test_regions_from_channel_files_with_an_ignore_label(data):
    for index in range(5):
        image, label = toy.blobs((24, 24, 16), index)
        noise = np.random.default_rng(index).random(image.shape, np.float32)
        toy.save(data / "imagesTr" / f"c{index}_0000.nii.gz", noise)
        toy.save(data / "imagesTr" / f"c{index}_0001.nii.gz", image)
        toy.save(data / "labelsTr" / f"c{index}.nii.gz", np.where(noise > 0.7, 3, label))
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    toy.describe(data, labels=labels, regions_class_order=[1, 2], channel_names={"0": "T1", "1": "T2"})
    mask = train(data, 120).predict(sorted(data.glob("imagesTr/c4_*"))).array[0]
    assert set(np.unique(mask)) == {0, 1, 2}
    assert min(toy.dice(mask == value, label == value) for value in (1, 2)) > 0.8
    assert list(stored(data, "validation.json")["classes"]) == ["whole", "core"]


@pytest.mark.slow
def test_one_anisotropic_tiff_stack_is_split_in_space(data):
    image, label = np.concatenate([toy.blobs((10, 32, 32), seed, [1]) for seed in range(5)], -1).astype(np.uint8)
    for folder, array in (("images", image), ("labels", label)):
        Volume.from_spacing(array[None], (4e-5, 1e-5, 1e-5) if folder == "images" else None).save(
            data / folder / "a.tif"
        )
    mask = train(data).predict(data / "images" / "a.tif")
    mask.save(data / "mask.tif")
    assert "cut in space" in stored(data, "run.json")["split"]
    assert stored(data, "validation.json")["mean"]["dice"] > 0.8
    assert tifffile.imread(data / "mask.tif").shape == label.shape
    assert segwright.read(data / "mask.tif").spacing == pytest.approx((4e-5, 1e-5, 1e-5))


def test_a_budget_too_short_to_start_in_still_gives_a_usable_model(data):
    train(toy.volumes(data, shape=(16, 16, 8)), None, time=0.01)
    assert stored(data, "validation.json")["mean"]["dice"] > 0.6


def test_fold_all_says_that_its_scores_flatter(data):
    train(toy.pictures(data), 2, fold="all", settings=toy.TINY)
    assert len(stored(data, "run.json")["train"]) == 5
    assert "flatter" in stored(data, "validation.json")["split"]


def test_some_empty_masks_are_negatives_and_all_are_an_error(data, caplog):
    caplog.set_level(logging.INFO)
    labels = sorted(toy.pictures(data, 6).glob("labels/*"))
    for path in labels[:3]:
        toy.save(path, np.zeros((40, 48)))
    train(data, 2, settings=toy.TINY)
    assert caplog.text.count("3 case(s) have an empty label") == 1
    for path in labels:
        toy.save(path, np.zeros((40, 48)))
    with pytest.raises(InputError, match="every label is empty"):
        segwright.train(data, data / "other", steps=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"network.residual": True, "network.skips": "concatenate", "network.norm": "instance", "loss.dice": "sample"},
        {
            "optimizer.name": "adamw",
            "optimizer.lr": 0.02,
            "schedule.name": "cosine",
            "accumulate": 2,
            "precision": "fp32",
        },
    ],
)
def test_other_plans_learn_too(data, settings):
    train(toy.pictures(data), 40, settings=toy.SMALL | settings)
    assert stored(data, "validation.json")["mean"]["dice"] > 0.85


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "classes", "least"),
    [pytest.param("hippocampus", ["Anterior", "Posterior"], 0.6, marks=pytest.mark.slow), ("cxr-lungs", ["255"], 0.75)],
)
def test_real_data_is_learnt_in_100_steps(shared, tmp_path, name, classes, least):
    segwright.train(shared / name, tmp_path, steps=100, quiet=True)
    scores = json.loads((tmp_path / "validation.json").read_text())
    assert list(scores["classes"]) == classes
    assert scores["mean"]["dice"] > least


def test_the_stored_order_of_a_single_volume_does_not_change_its_model(tmp_path):
    models = []
    for name, change in (("plain", [[0, 1], [1, 1], [2, 1]]), ("turned", [[2, -1], [0, -1], [1, -1]])):
        data = toy.volumes(tmp_path / name / "data", count=1)
        for path in data.glob("*/*.nii.gz"):
            nib.save(nib.load(path).as_reoriented(change), path)
        train(data, 3, fold=1, settings=toy.TINY)
        models.append(load_file(data.parent / "run" / "checkpoints" / "final.safetensors"))
    assert all(np.array_equal(models[0][key], models[1][key]) for key in models[0])


@pytest.mark.parametrize(
    ("first", "later", "scored"), [(0.7, 0.05, 5), (0.7, 0.2, 5), (0.6, 0.35, 5), (0.6, 0.6, 3), (3, 3, 1)]
)
def test_a_slow_first_case_does_not_cost_the_others_their_scores(tmp_path, monkeypatch, first, later, scored):
    """On a clock that only the cases move, with a second left."""
    clock = [0.0]
    score = final_scores.ValidationCases.save_and_score

    def slowly(*arguments):
        clock[0] += later if clock[0] else first
        return score(*arguments)

    for module in (final_scores, scoring_time):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(final_scores.ValidationCases, "save_and_score", slowly)
    monkeypatch.setattr("segwright.runs.images.plan_scoring", lambda *_: scoring_time.Scoring(1.0, overrun=1.0))
    segwright.train(toy.pictures(tmp_path), tmp_path / "run", steps=1, fold="all", settings=toy.TINY, quiet=True)
    assert len(json.loads((tmp_path / "run/validation.json").read_text())["cases"]) == scored
