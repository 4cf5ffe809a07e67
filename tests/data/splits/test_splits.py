import json

import numpy as np
import pytest
import toy
from sklearn.model_selection import KFold

from segwright import InputError, read
from segwright.data.layouts.datasets import find_dataset
from segwright.data.splits.folds import split_dataset


def cases(root, count):
    return toy.touch(root, *(f"{folder}/c{i}.png" for folder in ("images", "labels") for i in range(count)))


def names(root, fold):
    result = split_dataset(find_dataset(root), fold, lambda case: read(case.label))
    return [case.name for case in result.train], [case.name for case in result.validation]


@pytest.mark.parametrize("count", [5, 13, 42])
def test_folds_are_nnunets(tmp_path, count):
    keys = np.sort([f"c{i}" for i in range(count)])
    expected = [(list(keys[a]), list(keys[b])) for a, b in KFold(5, shuffle=True, random_state=12345).split(keys)]
    assert [names(cases(tmp_path, count), fold) for fold in range(5)] == expected


def test_a_patient_stays_in_one_fold(tmp_path):
    (cases(tmp_path, 18) / "cases.csv").write_text("case,group\n" + "".join(f"c{i},p{i % 6}\n" for i in range(18)))
    held_out = []
    for fold in range(5):
        train, validation = names(tmp_path, fold)
        assert not {int(name[1:]) % 6 for name in train} & {int(name[1:]) % 6 for name in validation}
        held_out += validation
    assert len(held_out) == len(set(held_out)) == 18


def test_splits_final_is_obeyed(tmp_path):
    (cases(tmp_path, 4) / "splits_final.json").write_text(json.dumps([{"train": ["c3", "c0"], "val": ["c1"]}]))
    assert names(tmp_path, 0) == (["c0", "c3"], ["c1"])
    with pytest.raises(InputError, match="no fold 1"):
        names(tmp_path, 1)


def test_fold_all_trains_on_everything(tmp_path):
    train, validation = names(cases(tmp_path, 12), "all")
    assert len(train) == 12
    assert set(validation) < set(train)


def test_few_cases_have_few_folds(tmp_path):
    assert [len(side) for side in names(cases(tmp_path, 3), 2)] == [2, 1]
    with pytest.raises(InputError, match="0 to 2"):
        names(tmp_path, 3)


@pytest.mark.parametrize("fold", range(5))
def test_one_volume_is_cut_in_space_with_foreground_on_both_sides(tmp_path, fold):
    dataset = find_dataset(toy.volumes(tmp_path, count=1, shape=(60, 40, 20)))
    label = read(dataset.cases["case0"].label)
    result = split_dataset(dataset, fold, lambda _: label)
    covered = np.zeros(label.shape, int)
    for case in (*result.train, *result.validation):
        covered[case.box.slices] += 1
    assert (covered == 1).all()
    assert 0.08 < np.count_nonzero(label.read(result.validation[0].box)) / np.count_nonzero(label.array) < 0.35
