import logging

import numpy as np
import pytest
import toy

from segwright import InputError, Volume, evaluate, read

SQUARE = np.zeros((20, 20), np.uint8)
SQUARE[4:14, 4:14] = 1
MOVED = np.roll(SQUARE, 2, 1)


@pytest.fixture
def write(tmp_path):
    def files(**masks):
        for name, mask in masks.items():
            folder, case = name.split("_", 1)
            toy.save(tmp_path / folder / f"{case}.png", mask)
        return tmp_path / "ours", tmp_path / "labels"

    return files


def test_distances_are_in_mm_of_the_header(tmp_path):
    cube = np.zeros((12, 12, 12), np.uint8)
    cube[2:8, 2:8, 2:8] = 1
    scores = evaluate(toy.save(tmp_path / "a.nii", np.roll(cube, 3, 2)), toy.save(tmp_path / "b.nii", cube))
    assert (scores["unit"], scores["mean"]["hd95"], scores["mean"]["dice"]) == ("mm", 6, 0.5)


def test_pictures_are_measured_in_voxels_until_a_spacing_is_given(write):
    folders = write(ours_a=MOVED, labels_a=SQUARE)
    plain, sized = evaluate(*folders), evaluate(*folders, spacing=(1, 0.25))
    assert (plain["unit"], plain["mean"]["hd95"], sized["unit"], sized["mean"]["hd95"]) == ("voxel", 2, "mm", 0.5)
    assert plain["mean"]["surface_dice"] < evaluate(*folders, tolerance=2)["mean"]["surface_dice"] == 1


def test_names_and_regions_come_from_the_description(write, tmp_path):
    folders = write(ours_a=SQUARE, labels_a=2 * SQUARE, images_a=SQUARE)
    toy.describe(tmp_path, labels={"whole": [1, 2], "core": [2]}, regions_class_order=[1, 2])
    for truth in (folders[1], tmp_path):
        assert {name: row["dice"] for name, row in evaluate(folders[0], truth)["classes"].items()} == {
            "whole": 1,
            "core": 0,
        }


def test_every_case_lists_every_class(write):
    scores = evaluate(*write(ours_a=2 * SQUARE, labels_a=2 * SQUARE, ours_b=MOVED, labels_b=SQUARE), background=True)
    assert [row["dice"] for row in scores["cases"]["a"]["classes"].values()] == [1, None, 1]
    assert [row["cases"] for row in scores["classes"].values()] == [2, 1, 1]


def test_unpaired_masks_are_never_passed_over_in_silence(write, caplog):
    assert list(evaluate(*write(ours_a=SQUARE, labels_a_0000=SQUARE, labels_b=SQUARE))["cases"]) == ["a_0000"]
    assert "no prediction, and are not scored: b" in caplog.text
    with pytest.raises(InputError, match=r"no true mask for c\.png"):
        evaluate(*write(ours_c=SQUARE))


def test_1_against_255_is_one_class(write):
    assert evaluate(*write(ours_a=SQUARE, labels_a=255 * SQUARE))["mean"]["dice"] == 1


def test_other_values_are_pointed_out_and_a_threshold_joins_them(write, caplog):
    folders = write(ours_a=SQUARE, labels_a=200 * SQUARE)
    assert evaluate(*folders)["mean"]["dice"] == 0
    assert "--threshold 0" in caplog.text
    assert evaluate(*folders, threshold=127)["mean"]["dice"] == 1


def test_masks_of_two_shapes_are_refused(write):
    with pytest.raises(InputError, match="has shape 19 x 20"):
        evaluate(*write(ours_a=SQUARE[1:], labels_a=SQUARE))


def test_a_threshold_treats_all_predictions_alike(write):
    two = SQUARE + (SQUARE & MOVED)
    scores = evaluate(*write(ours_a=SQUARE, labels_a=two, ours_b=two, labels_b=two), threshold=1)
    assert [case["classes"]["foreground"]["dice"] for case in scores["cases"].values()] == [0, 1]


def test_a_threshold_leaves_the_ignore_label(write, tmp_path):
    toy.describe(tmp_path, labels={"a": 1, "b": 2, "ignore": 3})
    truth = 2 * SQUARE
    truth[16:] = 3
    assert evaluate(*write(ours_a=SQUARE, labels_a=truth), threshold=0)["classes"]["foreground"]["dice"] == 1


def test_a_speckled_prediction_is_scored(write):
    speckled = np.random.default_rng(0).integers(0, 12, (20, 20))
    assert 0 < evaluate(*write(ours_a=speckled, labels_a=SQUARE + 2 * MOVED))["mean"]["dice"] < 0.1


def test_mm_and_voxels_are_never_averaged(write, tmp_path):
    folders = write(ours_a=MOVED, labels_a=SQUARE)
    for folder in folders:
        Volume.from_spacing(SQUARE[None], (1, 1)).save(folder / "b.tif")
    with pytest.raises(InputError, match=r"a\.png: states no voxel size"):
        evaluate(*folders)
    assert evaluate(*folders, spacing=3)["mean"]["hd95"] == 3


def test_python_shows_the_warnings_too(toy_data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("segwright"), "propagate", False)  # as in a program with no logging set up
    read(toy_data / "labels/case0.nii.gz").save(tmp_path / "case0.nii.gz")
    evaluate(tmp_path, toy_data)
    assert "have no prediction" in capsys.readouterr().err


def test_a_lone_label_in_a_cases_folder_is_read_as_in_training(tmp_path):
    for name in ("c1", "c2"):
        toy.save(tmp_path / f"labels/{name}/{name}_seg.png", SQUARE)
        toy.save(tmp_path / f"out/{name}.png", SQUARE)
    assert evaluate(tmp_path / "out", tmp_path / "labels")["mean"]["dice"] == 1


def test_valid_masks_count_for_a_file_and_for_a_part_of_the_cases(tmp_path):
    for path, mask in {
        "labels/a": SQUARE,
        "out/a": MOVED,
        "valid_masks/a": SQUARE & MOVED,
        "valid_masks/b": MOVED,
    }.items():
        toy.save(tmp_path / f"{path}.png", mask)
    for part in ("", "a.png"):
        assert evaluate(tmp_path / "out" / part, tmp_path / "labels" / part)["mean"]["dice"] == 1
