"""`evaluate RUN DATA`, and the folder of `--paper`."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import toy

import segwright

NAME = "=a_b & <c> 100%|"


def visits(root):
    for index in range(6):
        image, label = toy.blobs((16, 16, 8), index)
        toy.save(root / f"images/patient{index // 2}_day{index}.nii.gz", image)
        toy.save(root / f"labels/patient{index // 2}_day{index}.nii.gz", label.astype(np.uint8))
    toy.describe(root, labels={"liver": 1, "tumour": 2})
    return root


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_a_cross_validation_is_scored_out_of_fold(tmp_path, command):
    data = visits(tmp_path / "data")
    segwright.train(data, tmp_path / "run", fold="cv", steps=12, settings=toy.BARE, quiet=True)
    flags = ("--paper", tmp_path / "paper", "--json", tmp_path / "s.json", "--tolerance", "1.5,Liver=3")
    assert command("evaluate", tmp_path / "run", data, *flags).status == 0
    scores = json.loads((tmp_path / "s.json").read_text())
    assert scores["mean"]["dice"] == pytest.approx(
        json.loads((tmp_path / "run/validation.json").read_text())["mean"]["dice"]
    )
    assert (len(scores["cases"]), scores["held_out"], scores["tolerance"]) == (6, True, [1.5, 3])
    assert len({case["patient"] for case in scores["cases"].values()}) == 3
    assert ["lesion_dice" in rows for rows in scores["statistics"].values()] == [False, True]
    assert "Surface Dice at 3 mm" in (tmp_path / "paper/table.md").read_text()
    methods = (tmp_path / "paper/methods.txt").read_text()
    for words in (
        "to segment liver and tumour",
        "4 cases in each fold, for 12 steps",
        "3-fold",
        "6 cases of 3 patients",
    ):
        assert words in methods
    (tmp_path / "run/validation.json").unlink()
    assert "is not finished" in command("evaluate", tmp_path / "run", data).err


@pytest.fixture
def masks(tmp_path):
    for index in range(8):
        label = toy.blobs((16, 16, 8), index, (1,))[1].astype(np.uint8)
        for folder, shift in (("data/labels", 0), ("near", 1), ("far", 2 + index % 2)):
            toy.save(
                tmp_path / folder / f"c{index}.nii.gz",
                np.roll(label, shift, 0) * (np.arange(8) < 8 - shift * (index % 3)).astype(np.uint8),
            )
    toy.describe(tmp_path / "data", labels={NAME: 1})
    return tmp_path


def test_the_tables_agree_and_names_stay_text(masks):
    scores = segwright.evaluate(
        masks / "near", masks / "data/labels", compare=masks / "far", paper=masks / "paper", vessels=True
    )
    dice = [case["classes"][NAME]["dice"] for case in scores["cases"].values()]
    rows = read_csv(masks / "paper/table.csv")
    assert (rows[0]["class"], float(rows[0]["median"])) == (f"'{NAME}", pytest.approx(np.median(dice), abs=1e-5))
    assert {"assd", "sensitivity", "precision", "volume_error", "cldice"} <= {row["score"] for row in rows}
    assert float(read_csv(masks / "paper/comparison.csv")[0]["p_holm"]) == pytest.approx(2 / 256)
    assert (
        rf"| =a\_b \& \<c\> 100%\| | Dice | 8 | {np.mean(dice):.3f} ± {np.std(dice, ddof=1):.3f} |"
        in (masks / "paper/table.md").read_text()
    )
    assert r"=a\_b \& \textless{}c\textgreater{} 100\%\textbar{} & Dice & 8" in (masks / "paper/table.tex").read_text()
    plot = ElementTree.parse(masks / "paper/bland_altman.svg")
    texts = [text.text for text in plot.findall(".//{*}text")]
    assert {NAME, f"bias: {scores['statistics'][NAME]['volume_difference_ml']['mean']:.3g}"} <= set(texts)
    assert len(plot.findall(".//{*}circle")) == 8


def test_a_later_paper_replaces_only_what_is_unedited(masks):
    segwright.evaluate(masks / "near", masks / "data/labels", compare=masks / "far", paper=masks / "paper")
    segwright.evaluate(masks / "near", masks / "data/labels", paper=masks / "paper")
    assert not list(masks.glob("paper/comparison.*"))
    (masks / "paper/methods.txt").write_text("our words")
    with pytest.raises(segwright.InputError, match="was edited"):
        segwright.evaluate(masks / "near", masks / "data/labels", paper=masks / "paper")


@pytest.mark.parametrize(
    ("tolerance", "message"), [("livr=2", "not a class"), ("1,5", "is not a distance"), ("1=-2", "at least 0")]
)
def test_a_wrong_tolerance_is_refused(masks, command, tolerance, message):
    assert message in command("evaluate", masks / "near", masks / "data/labels", "--tolerance", tolerance).err


def test_an_unnamed_class_counts_as_lesions_once_a_case_lacks_it(masks):
    def scored():
        return segwright.evaluate(masks / "far", masks / "near")["statistics"]["1"]

    assert "lesion_dice" not in scored()
    toy.save(masks / "near/c0.nii.gz", np.zeros((16, 16, 8), np.uint8))
    assert scored()["false_positives"]["mean"] == 1 / 8


def test_a_comparison_says_that_the_other_model_trained_on_these_cases(toy_run, toy_data, tmp_path):
    segwright.predict(toy_run, toy_data / "images", tmp_path / "out", tta="none")
    scores = segwright.evaluate(toy_data / "labels", toy_data, compare=tmp_path / "out", paper=tmp_path / "paper")
    assert len(scores["other_training_cases"]) == 4
    assert "4 of these 6 cases trained the other model" in (tmp_path / "paper/comparison.md").read_text()
