"""Stray pieces go only for a class that is one piece in every label, and only if they are smaller than any label."""

import numpy as np
import pytest
import toy

import segwright
from segwright import InputError
from segwright.runs.run_folder import RunFolder
from segwright.tasks.semantic.strays import find_divided_values


def organs(root, count=6):
    """Class 1 is always one square, of 100 or 144 pixels. Class 2 is one square too."""
    for index in range(count):
        label = np.zeros((40, 48), np.uint8)
        label[2 : 12 + 2 * (index % 2), 2 : 12 + 2 * (index % 2)] = 1
        label[20:30, 20:30] = 2
        toy.save(
            root / "images" / f"case{index}.png",
            60 + 70 * label + np.random.default_rng(index).normal(0, 4, label.shape),
        )
        toy.save(root / "labels" / f"case{index}.png", label)
    return root


def change(path, box, value):
    label = segwright.read(path).array[0].copy()
    label[box] = value
    toy.save(path, label)


def train(data, run, **settings):
    segwright.train(data, run, steps=1, task="semantic", settings=toy.BARE | settings, quiet=True)
    return RunFolder(run).read_record().plan.postprocessing.strays


def test_pieces_are_counted_for_each_value_without_specks():
    mask = np.zeros((4, 20, 20), np.int16)
    mask[:, :4, :4] = mask[0, 10:12, 10:12] = 300
    mask[:, 4:8, :4] = mask[3, 19, 19] = 7
    assert find_divided_values(mask) == {300}
    assert find_divided_values(0 * mask) == set()


def test_small_pieces_go_and_a_second_structure_stays(tmp_path):
    assert train(organs(tmp_path / "data"), tmp_path / "run") == (0.25, 0.25)
    mask = np.zeros((40, 48), np.uint8)
    mask[:12, :12] = mask[30:38, 30:38] = 1
    expected = mask.copy()
    mask[20:23, 20:23] = 1
    (step,) = segwright.load(tmp_path / "run").postprocessing
    step(mask)
    np.testing.assert_array_equal(mask, expected)
    assert not segwright.load(tmp_path / "run", postprocessing=False).postprocessing


@pytest.mark.parametrize(("box", "value"), [(np.s_[35:38, 40:43], 2), (np.s_[20:30, 20:30], 0)], ids=["two", "none"])
def test_one_label_that_divides_or_lacks_a_class_protects_it(tmp_path, box, value):
    data = organs(tmp_path / "data")
    change(data / "labels/case3.png", box, value)
    assert train(data, tmp_path / "run") == (0.25, 0)


def test_a_class_whose_size_varies_loses_only_what_is_smaller_than_any_label(tmp_path):
    data = organs(tmp_path / "data")
    change(data / "labels/case3.png", np.s_[21:30, 20:30], 0)
    assert train(data, tmp_path / "run") == (0.25, 0.05)


def test_few_cases_prove_nothing(tmp_path):
    assert train(organs(tmp_path / "data", 5), tmp_path / "run") == ()


def test_the_setting_needs_a_number_for_each_class(tmp_path):
    with pytest.raises(InputError, match="one number for each class"):
        train(organs(tmp_path / "data"), tmp_path / "run", **{"postprocessing.strays": [0.1]})


def test_blocks_are_not_refused(tmp_path):
    train(organs(tmp_path / "data"), tmp_path / "run")
    image = toy.save(tmp_path / "large.tif", toy.blobs((64, 64), 0)[0])
    assert segwright.predict(tmp_path / "run", image, tmp_path / "out", settings={"block": 32}, quiet=True)
