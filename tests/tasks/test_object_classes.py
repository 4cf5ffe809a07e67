import csv
import json
import shutil
from functools import partial

import numpy as np
import pytest
import tifffile
import torch
import toy

import segwright
from segwright.errors import InputError
from segwright.metrics.objects import Contingency
from segwright.tasks.instances.classes import count_by_class, embed_classes, make_class_target, pool_classes

NAMES = {1: "negative", 4: "=GFP+"}


@pytest.fixture(scope="module")
def run(train_once):
    return train_once("typed", partial(toy.stained_pictures, typed=True), 100, toy.SMALL)


def test_classes_are_learnt_from_a_class_map_and_scored(run, tmp_path):
    scores = json.loads((run / "validation.json").read_text())["objects"]["classes"]
    assert scores.keys() == set(NAMES.values())
    assert all(row["f1_50"] > 0.8 for row in scores.values())
    assert segwright.evaluate(run, run.parent / "data")["objects"]["classes"] == scores
    image, _, types = toy.stained_cells(11)
    mask = segwright.load(run).predict(toy.save_ome(tmp_path / "a.ome.tif", image))
    assert len(mask.classes) > 8
    assert all(NAMES[types[np.asarray(mask) == number].max()] == name for number, name in mask.classes.items())


@pytest.mark.parametrize("block", [None, 48])
def test_the_tables_give_each_objects_class_as_text(run, tmp_path, block):
    image, _, types = toy.stained_cells(11, (90, 100))
    file = toy.save_ome(tmp_path / "a.ome.tif", image)
    mask = tifffile.imread(segwright.predict(run, file, tmp_path / "out", settings={"block": block}))
    expected = [{1: "negative", 4: "'=GFP+"}[types[mask == number].max()] for number in range(1, mask.max() + 1)]
    for table in ("objects.csv", "objects/a.csv"):
        rows = csv.DictReader((tmp_path / "out" / table).read_text("utf-8-sig").splitlines())
        assert [row["class"] for row in rows] == expected


def test_classes_come_back_from_geojson_and_train_a_model(run, tmp_path):
    shutil.copytree(run.parent / "data/images", tmp_path / "data/images")
    segwright.predict(run, tmp_path / "data/images", tmp_path / "out", format="geojson")
    (tmp_path / "data/labels").mkdir()
    for file in (tmp_path / "out").glob("*.geojson"):
        shutil.copy(file, tmp_path / "data/labels")
    summary = segwright.check(tmp_path / "data", task="instances")["summary"]
    assert summary["objects"]["classes"] == pytest.approx({"negative": 48, "=GFP+": 24}, abs=4)


def test_a_run_does_not_resume_on_a_changed_class_map(run, tmp_path):
    shutil.copytree(run.parent, tmp_path / "copy")
    toy.save(tmp_path / "copy/data/classes/case1.png", toy.stained_cells(1)[1] > 0)
    with pytest.raises(InputError, match="other data"):
        segwright.train(tmp_path / "copy/data", tmp_path / "copy/run", steps=101, settings=toy.SMALL)


def test_an_id_carries_its_class_and_its_parity():
    ids = np.array([[-1, 0, 1, 2, 3, 7]])
    embedded = embed_classes(ids, {1: "B", 2: "a", 3: "unknown"}, ["a", "b"])
    assert len(np.unique(embedded)) == 6
    assert np.array_equal(embedded % 2, ids % 2)
    target = make_class_target(torch.from_numpy(embedded).float()[None, None], 2)
    assert target.values[0, :, 0].tolist() == [[0, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0]]
    assert target.weight.flatten().tolist() == [0, 0, 1, 1, 0, 0]


def test_a_match_needs_the_right_class_and_an_object_without_one_counts_for_nothing():
    table = Contingency(np.array([1, 1, 1, 2, 3, 4, 0]), np.array([5, 5, 0, 6, 7, 0, 8]))
    counts = count_by_class(table, {1: "a", 2: "a", 4: "b"}, {5: "A", 6: "b", 7: "b", 8: "a"})
    pooled = pool_classes([counts])
    assert [pooled["a"][key] for key in ("true", "predicted", "matched", "f1_50")] == [2, 2, 1, 0.5]
    assert pooled["a"]["panoptic_quality"] == pytest.approx(1 / 3)
    assert [pooled["b"][key] for key in ("true", "predicted", "matched")] == [1, 1, 0]
