"""Labels that mean the same from file to file, however each was saved."""

import numpy as np
import pytest
import toy
from PIL import Image

import segwright
from segwright.data.description import name_key

BLACK, RED, GREEN = (0, 0, 0), (255, 0, 0), (0, 255, 0)


@pytest.mark.parametrize(
    "names",
    [
        ("Brainstem", "Brain_Stem", "BrainStem", "brain-stem", "Brain stem", "Brain.Stem"),
        ("rib_1_1", "Rib1-1", "rib 1 1"),
    ],
)
def test_spellings_of_one_name_match(names):
    assert len(set(map(name_key, names))) == 1


def test_names_that_differ_do_not_match():
    names = ["rib_1_1", "rib_11", "rib_1.1", "CD4", "CD4+", "CD4-", "CD4-_T", "CD4_T", "1", "-1"]
    assert len(set(map(name_key, names))) == len(names)


def with_masks(root, *cases):
    for seed, names in enumerate(cases):
        image, label = toy.blobs((24, 24), seed)
        toy.save(root / f"images/P{seed}.png", image)
        for value, name in enumerate(names, 1):
            toy.save(root / f"labels/P{seed}/{name}.png", label == value)
    return {name: row["cases"] for name, row in segwright.check(root)["summary"]["classes"].items()}


def test_an_organ_is_one_class_in_any_spelling(tmp_path):
    cases = [("Brainstem", "eye"), ("Brain_Stem", "Eye"), ("P2_BrainStem", "P2_eye")]
    assert with_masks(tmp_path, *cases) == {"Brainstem": 3, "eye": 3}


def test_a_stored_model_s_two_spellings_are_scored_as_one(tmp_path):
    with_masks(tmp_path, ("Brainstem", "eye"), ("Brain_Stem", "eye"))
    for seed in (0, 1):
        toy.save(tmp_path / f"out/P{seed}.png", np.array([0, 1 + seed, 3], np.uint8)[toy.blobs((24, 24), seed)[1]])
    stored = '{"format": 1, "labels": {"Brain_Stem": 1, "Brainstem": 2, "eye": 3}}'
    (tmp_path / "out/label_values.json").write_text(stored)
    scores = segwright.evaluate(tmp_path / "out", tmp_path)["classes"]
    assert {name: row["dice"] for name, row in scores.items()} == {"Brainstem": 1, "eye": 1}


def test_1_and_255_are_one_class_unless_both_are_named(tmp_path):
    for seed, value in enumerate((255, 1, 255)):
        image, label = toy.blobs((24, 24), seed, (1,))
        toy.save(tmp_path / f"data/images/{seed}.png", image)
        toy.save(tmp_path / f"data/labels/{seed}.png", label * value)
        toy.save(tmp_path / f"out/{seed}.png", label * 255)
    classes = segwright.check(tmp_path / "data")["summary"]["classes"]
    assert {name: row["cases"] for name, row in classes.items()} == {"255": 3}
    assert segwright.evaluate(tmp_path / "out", tmp_path / "data")["mean"]["dice"] == 1
    toy.describe(tmp_path / "data", labels={"cyst": 1, "tumour": 255})
    assert list(segwright.check(tmp_path / "data")["summary"]["classes"]) == ["cyst", "tumour"]


def with_palettes(root, palettes, colours=(BLACK, RED, GREEN)):
    """The same picture in each file. With no palette it is saved as RGB."""
    image, label = toy.blobs((24, 24), 0)
    (root / "labels").mkdir()
    for number, palette in enumerate(palettes):
        toy.save(root / f"images/{number}.png", image)
        picture = Image.fromarray(np.array(colours, np.uint8)[label])
        if palette:
            indices = [palette.index(colour) if colour in palette else index for index, colour in enumerate(colours)]
            picture = Image.fromarray(np.array(indices, np.uint8)[label])
            picture.putpalette(np.ravel(palette).tolist())
        picture.save(root / f"labels/{number}.png")
    return segwright.check(root)


@pytest.mark.parametrize(
    ("second", "classes"),
    [([BLACK, RED, GREEN], ["1", "2"]), ([GREEN, BLACK, RED], ["#00ff00", "#ff0000"]), (None, ["#00ff00", "#ff0000"])],
)
def test_palettes_in_another_order_are_read_by_colour(tmp_path, second, classes):
    found = with_palettes(tmp_path, [[BLACK, RED, GREEN], second])["summary"]["classes"]
    assert {name: row["cases"] for name, row in found.items()} == dict.fromkeys(classes, 2)


def test_palettes_of_other_colours_need_names(tmp_path):
    found = with_palettes(tmp_path, [[BLACK, RED, GREEN], [BLACK, (0, 0, 255), (9, 9, 200)]])
    assert "two colours" in found["faults"][0]
    toy.describe(tmp_path, labels={"a": 1, "b": 2})
    assert [row["cases"] for row in segwright.check(tmp_path)["summary"]["classes"].values()] == [2, 2]
