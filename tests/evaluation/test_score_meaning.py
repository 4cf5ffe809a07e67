"""A score says what it rests on, and evaluate gives the run's."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy

import segwright
from segwright import Volume, evaluate
from segwright.data.label_record import LabelRecord
from segwright.evaluation.output import format_heading, format_scores
from segwright.runs.scoring_time import reserved_seconds
from segwright.storage.paths import display_path, strip_folders

SQUARE = np.zeros((20, 20), np.uint8)
SQUARE[4:14, 4:14] = 1


def save(root, **masks):
    for name, mask in masks.items():
        toy.save(root / f"{name.replace('_', '/')}.png", mask)
    return root / "ours", root / "labels"


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def scribble_run(tmp_path_factory):
    """Every tenth row is drawn, and 255 marks the others."""
    data = toy.pictures(tmp_path_factory.mktemp("scribbles") / "data", 6, values=(1,))
    for path in (data / "labels").iterdir():
        label = np.full((40, 48), 255)
        label[::10] = segwright.read(path).array[0, ::10]
        toy.save(path, label)
    toy.save(data / "images/case1.png", np.zeros((40, 48)))  # for a warning that names a file
    settings = toy.TINY | {"ignore": 255, "spacing": [2, 2]}
    segwright.train(data, data.parent / "run", steps=30, settings=settings, quiet=True)
    return data.parent / "run"


def test_a_score_on_drawn_voxels_is_named_everywhere(scribble_run):
    scores = json.loads((scribble_run / "validation.json").read_text())
    page = (scribble_run / "report.html").read_text()
    scope = "drawn voxels only, 10.0%"
    assert scores["drawn_share"] == pytest.approx(0.1)
    assert "10.0% of the images" in scores["caveats"][0]
    assert {(row["drawn_share"], row["scope"]) for row in rows(scribble_run / "validation.csv")} == {("0.1", scope)}
    assert scope in format_heading(scores)
    assert "Dice (drawn voxels)" in format_scores(scores)
    assert all(words in page for words in (f"<b>({scope})</b>", "Pseudo-Dice (drawn voxels)", "<li>Only the drawn"))


def test_predict_and_evaluate_give_the_runs_score(scribble_run, tmp_path):
    data = scribble_run.parent / "data"
    own = json.loads((scribble_run / "validation.json").read_text())
    segwright.predict(scribble_run, [data / f"images/{name}.png" for name in own["cases"]], tmp_path, quiet=True)
    predicted = evaluate(tmp_path, data)
    fold = evaluate(scribble_run / "validation", data)
    assert predicted["mean"]["dice"] == fold["mean"]["dice"] == own["mean"]["dice"] > 0.3
    assert (predicted["unit"], predicted["tolerance"], predicted["settings"]["ignore"]) == ("mm", [2, 2], 255)
    assert predicted["missing"] == fold["outside_fold"]
    assert "missing" not in fold


def test_a_mask_that_is_gone_from_a_fold_is_missing(scribble_run, tmp_path):
    run = shutil.copytree(scribble_run, tmp_path / "run")
    first = min((run / "validation").glob("*.png"))
    first.unlink()
    assert evaluate(run / "validation", scribble_run.parent / "data")["missing"] == [first.stem]


def test_nothing_that_is_passed_on_holds_an_absolute_path(scribble_run, tmp_path):
    data = scribble_run.parent / "data"
    evaluate(scribble_run / "validation", data, report=tmp_path / "r.html", csv=tmp_path / "s.csv")
    own = ("report.html", "validation.json", "validation.csv", "checkpoints/final.safetensors")
    for path in (tmp_path / "r.html", tmp_path / "s.csv", *(scribble_run / name for name in own)):
        assert str(scribble_run.parents[1]).encode() not in path.read_bytes(), path
    assert "segwright train data -o NEW_RUN" in (scribble_run / "report.html").read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/mnt/my study/labels/a.png, /b/c/d.png: differ", "labels/a.png, c/d.png: differ"),
        (r"C:\Users\kim\labels\a.png is empty", r"labels\a.png is empty"),
        ("/home/kim/a.png and /home/kim: differ", "a.png and ~: differ"),
        ("--set 'init=\"/home/kim/models/a.pt\"'", "--set 'init=\"models/a.pt\"'"),
        ("TP / (TP + FP) in mm/s, from sub/a.png", "TP / (TP + FP) in mm/s, from sub/a.png"),
    ],
)
def test_paths_in_a_text_lose_their_folders(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/kim")
    assert strip_folders(text) == expected


def test_a_path_is_shown_from_the_working_folder_unless_it_names_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/kim")
    monkeypatch.chdir(tmp_path)
    paths = [tmp_path / "study/data", Path("kim/data"), Path("/mnt/study/data")]
    assert [display_path(path) for path in paths] == ["study/data", "data", "data"]


VOID = np.where(np.arange(20) < 9, SQUARE, 255)


@pytest.mark.parametrize(
    ("record", "ours", "truth", "dice"),
    [
        ({"ignore": 255}, SQUARE, VOID, {"1": 1}),
        ({"threshold": 127}, SQUARE, 100 + 100 * SQUARE, {"foreground": 1}),
        ({"threshold": 127}, SQUARE, SQUARE, {"foreground": 1}),
        ({"threshold": 127, "task": "instances"}, 3 * SQUARE, 200 * SQUARE, {"foreground": 1}),
        ({"soft_labels": True}, SQUARE, 60 + 150 * SQUARE, {"foreground": 1}),
        ({"background": True}, SQUARE, SQUARE, {"0": 1, "1": 1}),
        (
            {"regions": {"whole": [1, 2], "core": [2]}, "regions_class_order": [1, 2]},
            SQUARE,
            2 * SQUARE,
            {"whole": 1, "core": 0},
        ),
    ],
)
def test_the_truth_is_read_as_the_model_read_its_labels(tmp_path, record, ours, truth, dice):
    folders = save(tmp_path, ours_a=ours, labels_a=truth)
    LabelRecord(**record).write(folders[0])
    assert {name: row["dice"] for name, row in evaluate(*folders)["classes"].items()} == dice


def test_the_ignore_value_can_be_given_or_set_aside(tmp_path, command):
    folders = save(tmp_path, ours_a=SQUARE, labels_a=np.where(VOID == 255, 2, VOID))
    assert "1.0000" in command("evaluate", *folders, "--set", "ignore=2").out
    LabelRecord(ignore=2).write(folders[0])
    assert evaluate(*folders, ignore="none")["mean"]["dice"] == pytest.approx(1 / 3)


def test_missing_masks_stand_beside_the_score(tmp_path):
    folders = save(tmp_path, ours_a=SQUARE, **{f"labels_{name}": SQUARE for name in "abcd"})
    scores = evaluate(*folders, csv=tmp_path / "s.csv", report=tmp_path / "s.html")
    assert scores["missing"] == ["b", "c", "d"]
    assert scores["missing_as_failures"] == {"measure": "Mean Dice", "value": 0.25}
    assert "counted as failures: Mean Dice 0.250" in format_scores(scores)
    assert rows(tmp_path / "s.csv")[0]["scope"] == "1 of 4 cases"
    assert "<b>(1 of 4 cases)</b>" in (tmp_path / "s.html").read_text()


@pytest.mark.parametrize(
    ("column", "values", "failed"), [("class", ["x", "y", "x", "y"], 0.25), ("count", [2, 4, 4, 4], 3)]
)
def test_missing_rows_stand_beside_the_score(tmp_path, column, values, failed):
    lines = [f"case,{column}", *(f"{name},{value}" for name, value in zip("abcd", values, strict=True))]
    (tmp_path / "truth.csv").write_text("\n".join(lines))
    (tmp_path / "ours.csv").write_text("\n".join(lines[:2]))
    scores = evaluate(tmp_path / "ours.csv", tmp_path / "truth.csv")
    assert (scores["missing"], scores["missing_as_failures"]["value"]) == (["b", "c", "d"], failed)
    assert "Only 1 of the 4" in format_scores(scores)


def test_predictions_without_a_truth_are_listed(tmp_path):
    ours, labels = save(tmp_path, ours_a=SQUARE, ours_b=SQUARE, labels_a=SQUARE)
    assert evaluate(ours, labels / "a.png")["without_truth"] == ["b.png"]


@pytest.mark.parametrize(
    ("spacing", "tolerance"),
    [((10, 1.5, 1.5), 1.5), ((1.5, 1.5, 10), 1.5), ((1, 4, 4), 4), ((1.4, 1.5), 1.5), ((10, 1), 1)],
)
def test_surface_dice_tolerates_one_voxel_in_plane(tmp_path, spacing, tolerance):
    mask = np.zeros((12,) * len(spacing), np.uint8)
    mask[(slice(2, 6),) * len(spacing)] = 1
    moved = np.roll(mask, 6, int(np.argmin(spacing)))
    for name, array in (("a.nrrd", moved), ("b.nrrd", mask)):
        Volume.from_spacing(array[None], spacing).save(tmp_path / name)
    scores = evaluate(tmp_path / "a.nrrd", tmp_path / "b.nrrd")
    assert scores["tolerance"] == pytest.approx([tolerance] * 2)
    assert scores["mean"]["surface_dice"] < 1
    assert f"Surface Dice ({tolerance} mm)" in format_scores(scores)


def test_each_of_300_parcels_gets_its_own_score(tmp_path):
    truth = np.kron(np.arange(1, 301, dtype=np.uint16).reshape(10, 6, 5), np.ones((4, 4, 4), np.uint16))
    paths = toy.save(tmp_path / "a.nii", np.roll(truth, 1, 0)), toy.save(tmp_path / "b.nii", truth)
    scores = evaluate(*paths, task="semantic")
    assert [row["dice"] for row in scores["classes"].values()] == [0.75] * 300
    assert scores["classes"]["150"]["hd95"] == 1


@pytest.mark.parametrize(
    ("each", "budget", "folds", "seconds", "overrun"),
    [
        (0.1, 20, 1, 0.8, 3),
        (0.5, 60, 1, 8, 15),
        (2, 60, 1, 18, 15),
        (20, 600, 1, 180, np.inf),
        (9, 118, 5, 35.4, np.inf),
        (3, 60, 1, 15, 15),
    ],
)
def test_time_is_kept_for_the_whole_fold_unless_the_budget_is_very_short(each, budget, folds, seconds, overrun):
    assert reserved_seconds(each, 16, budget, folds) == pytest.approx((seconds, overrun))


def test_evaluate_knows_the_images_that_trained_the_model(scribble_run, tmp_path):
    data = scribble_run.parent / "data"
    segwright.predict(scribble_run, data / "images", tmp_path, quiet=True)
    scores = evaluate(tmp_path, data)
    assert scores["training_cases"] == json.loads((scribble_run / "run.json").read_text())["train"]
    assert "4 of these 6 cases trained the model" in format_scores(scores)
