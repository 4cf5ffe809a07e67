"""The checks warn of real mistakes, and of nothing that is merely unusual."""

from pathlib import Path

import numpy as np
import pytest
import toy
from PIL import Image

import segwright
from segwright.planning.alignment import measure_alignment
from segwright.planning.misplacement import warn_of_misplaced_labels


@pytest.fixture
def warnings_for(caplog):
    def check(images, labels):
        caplog.clear()
        pairs = zip(images, labels, strict=True)
        found = {Path(f"case{n}"): measure_alignment(image[None], label) for n, (image, label) in enumerate(pairs)}
        are_misplaced = warn_of_misplaced_labels({label: case for label, case in found.items() if case}, ["organ"])
        assert are_misplaced == bool(caplog.messages)
        return caplog.messages

    return check


def cells(count=6, shape=(72, 72)):
    """Images with a few bright discs each, and their labels."""
    rng = np.random.default_rng(0)
    grid = np.moveaxis(np.indices(shape), 0, -1)
    labels = [
        np.any([np.linalg.norm(grid - rng.uniform(0, shape), axis=-1) < 7 for _ in range(8)], axis=0).astype(np.uint8)
        for _ in range(count)
    ]
    return [rng.normal(5.0 * label) for label in labels], labels


@pytest.mark.parametrize("harmed", [[2], range(6)], ids=["one", "all"])
@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (np.flipud, "if flipped along y."),
        (np.fliplr, "if flipped along x."),
        (np.transpose, "if transposed."),
        (np.rot90, "if transposed and then flipped along x."),
        (lambda label: np.roll(label, (4, -9), (0, 1)), "if shifted (by about 4 along y and 9 along x, in voxels)"),
    ],
)
def test_a_misplaced_label_is_named_with_the_change_that_mends_it(warnings_for, harm, words, harmed):
    images, labels = cells()
    (warning,) = warnings_for(images, [harm(label) if n in harmed else label for n, label in enumerate(labels)])
    assert words in warning
    assert warning.startswith("case2:" if len(harmed) == 1 else "case0, case1")


def test_swapped_and_shuffled_labels_are_told_from_sound_ones(warnings_for):
    images, labels = cells()
    assert warnings_for(images, labels) == []
    first, second = warnings_for(images, [labels[1], labels[0], *labels[2:]])
    assert (first[:6], second[:6]) == ("case0:", "case1:")
    assert "the image that has the label case1" in first
    (warning,) = warnings_for(images, labels[1:] + labels[:1])
    assert "class organ" in warning
    assert "shuffled" in warning


@pytest.mark.parametrize("count", [1, 3, 12])
def test_an_organ_of_little_contrast_is_not_blamed(warnings_for, count):
    rng = np.random.default_rng(0)
    labels = [toy.blobs((64, 64), seed, (1,))[1] for seed in range(count)]
    assert warnings_for([rng.normal(0.8 * label) for label in labels], labels) == []


def test_strokes_among_ignored_voxels_have_no_outline():
    image, label = toy.blobs((64, 64), 0, (1,))
    strokes = np.full_like(label, 2)
    strokes[::9] = label[::9] * (np.roll(label, 3, 1) == np.roll(label, -3, 1))[::9]
    strokes[np.roll(label, 3, 1) != np.roll(label, -3, 1)] = 2
    assert measure_alignment(image[None], strokes, ignored=2) is None


def test_a_sixteen_bit_copy_of_an_image_is_harmless(tmp_path):
    path = toy.pictures(tmp_path) / "images" / "case1.png"
    Image.fromarray(np.array(Image.open(path)).astype(np.uint16) * 257).save(path)
    assert segwright.check(tmp_path)["warnings"] == []


def test_a_large_lesion_is_not_an_inverted_label(tmp_path):
    toy.pictures(tmp_path, 6, (64, 64))
    label = np.linalg.norm(np.indices((64, 64)) - 31.5, axis=0) < 31
    toy.save(tmp_path / "labels" / "case1.png", 255 * label)
    toy.save(tmp_path / "images" / "case1.png", np.random.default_rng(0).normal(100 + 60 * label, 8))
    assert segwright.check(tmp_path)["warnings"] == []


def test_an_inverted_label_is_found_without_time_to_align_it(monkeypatch, tmp_path):
    monkeypatch.setattr("segwright.planning.facts.measure_alignment", lambda *_: None)
    path = toy.pictures(tmp_path, 6, (64, 64)) / "labels/case1.png"
    toy.save(path, 255 - np.array(Image.open(path)))
    (warning,) = segwright.check(tmp_path)["warnings"]
    assert "case1.png: the label may be inverted" in warning


def test_a_scan_with_finer_voxels_and_the_same_field_of_view_is_no_outlier(tmp_path):
    toy.volumes(tmp_path)
    image, label = toy.blobs((28, 24, 48), 2, (3, 7))
    toy.save(tmp_path / "images" / "case2.nii.gz", image, toy.AFFINE * [1, 1, 1 / 3, 1])
    toy.save(tmp_path / "labels" / "case2.nii.gz", label.astype(np.int16), toy.AFFINE * [1, 1, 1 / 3, 1])
    assert segwright.check(tmp_path)["warnings"] == []


def test_padding_below_air_is_no_outlier_in_ct(tmp_path):
    toy.describe(toy.volumes(tmp_path), channel_names={"0": "CT"})
    for index in range(6):
        image = toy.blobs((28, 24, 16), index, (3, 7))[0]
        image[:3] = -1000
        image[:1] = -3024 if index == 2 else -1000
        toy.save(tmp_path / "images" / f"case{index}.nii.gz", image)
    assert segwright.check(tmp_path)["warnings"] == []
