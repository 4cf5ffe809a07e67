"""Every label is surveyed, every image comes to train, and a run notices when its data changes."""

import json
import math
from types import SimpleNamespace

import h5py
import pytest
import toy

import segwright
from segwright.engine.loop import Plugin
from segwright.engine.protocols import Report
from segwright.errors import InputError
from segwright.planning import checksums
from segwright.runs import preparation
from segwright.runs.loader import IncrementalCaseLoader


class Drawn(Plugin):
    def __init__(self):
        super().__init__()
        self.cases = set()

    def after_step(self, loop, report):
        self.cases.update(report.updates["main"].cases)


@pytest.fixture
def no_time_to_survey(monkeypatch):
    monkeypatch.setattr(preparation, "_MIN_READING_SECONDS", 0)


def trained(data, **budget):
    drawn = Drawn()
    model = segwright.train(data, data.parent / "run", settings=toy.TINY, plugins=[drawn], quiet=True, **budget)
    return model, json.loads((data.parent / "run" / "run.json").read_text()), drawn.cases


@pytest.mark.usefixtures("no_time_to_survey")
@pytest.mark.parametrize("rare", ["case3", "case17"])
def test_a_class_in_one_unread_case_is_learnt_and_other_cases_join(tmp_path, rare):
    data = toy.pictures(tmp_path / "data", 30, values=(1,))
    toy.save(data / "labels" / f"{rare}.png", toy.blobs((40, 48), 99, (1, 2))[1])
    model, record, drawn = trained(data, time=0.001)
    assert model.labels.values == (0, 1, 2)
    assert (len(record["train"]), len(record["validation"])) == (24, 6)
    assert rare in record["read_first"]
    assert len(record["read_first"]) < 8
    assert drawn - set(record["read_first"])
    assert trained(data, steps=60)[2] == set(record["train"])


@pytest.mark.usefixtures("no_time_to_survey")
def test_whole_images_join_too_and_keep_every_class(tmp_path):
    data = toy.class_folders(tmp_path / "data", 12)
    for index in range(2):
        toy.save(data / "rare" / f"r{index}.png", toy.blobs((24, 28), 90 + index)[0])
    model, record, drawn = trained(data, time=0.001)
    assert [structure.name for structure in model.labels.structures] == ["bright", "dark", "rare"]
    assert drawn - set(record["read_first"])


@pytest.mark.usefixtures("no_time_to_survey")
def test_a_fault_in_any_label_is_refused_before_training(tmp_path):
    data = toy.volumes(tmp_path / "data", 12)
    for name in ("case2", "case5", "case9"):
        toy.save(data / "labels" / f"{name}.nii.gz", toy.blobs((28, 24, 16), 0)[0])
    with pytest.raises(InputError, match="3 faults"):
        trained(data, time=0.001)


def test_the_loader_passes_over_a_bad_case_and_tells_of_those_left(caplog):
    def load(case):
        if case == "bad":
            raise InputError("bad.png: is damaged.")
        return case

    examples = ["first"]
    loader = IncrementalCaseLoader(examples, ["a", "bad", "b"], load, math.inf)
    assert "1 of the 4 training cases" in loader.warnings[0]
    loader.after_step(SimpleNamespace(progress=0.1), Report({}, seconds=1e6))
    assert examples == ["first", "a", "b"]
    assert "bad.png: is damaged. This case is left out." in caplog.text
    assert loader.warnings == ["1 case(s) could not be loaded, and were left out. `segwright check` lists them."]


def test_a_long_list_of_examples_grows_in_few_steps():
    examples = ["first"] * 1000
    loader = IncrementalCaseLoader(examples, ["late"] * 50, str, math.inf)
    lengths = set()
    while loader.warnings:
        loader.after_step(SimpleNamespace(progress=0.1), Report({}, seconds=1e-6))
        lengths.add(len(examples))
    assert max(lengths) == 1050
    assert len(lengths) <= 4


@pytest.mark.parametrize("most_bytes", [0, 2**32])
@pytest.mark.parametrize("folder", ["images", "labels"])
def test_a_change_to_a_volume_in_chunks_is_noticed(tmp_path, monkeypatch, folder, most_bytes):
    monkeypatch.setattr(checksums, "_MAX_BYTES", most_bytes)
    data = tmp_path / "data"
    for name, array in zip(("images", "labels"), toy.blobs((160, 160), 0, (1,)), strict=True):
        (data / name).mkdir(parents=True)
        with h5py.File(data / name / "a.h5", "w") as file:
            file["main"] = array
    options = {"steps": 1, "settings": toy.TINY | {"chunks.grid": [2, 2]}, "quiet": True}
    segwright.train(data, tmp_path / "run", **options)
    with h5py.File(data / folder / "a.h5", "r+") as file:
        file["main"][:20, -20:] = 1 - file["main"][:20, -20:]
    with pytest.raises(InputError, match="holds a run on other data"):
        segwright.train(data, tmp_path / "run", **options)


@pytest.mark.parametrize("fold", [0, "cv"])
@pytest.mark.parametrize(
    ("make", "place"),
    [
        (toy.pictures, "images"),
        (toy.pictures, "labels/run"),
        (toy.pictures, "images/runs/first"),
        (toy.class_folders, "."),
        (toy.class_folders, "run"),
        (toy.class_folders, "bright"),
        (toy.class_folders, "bright/run"),
    ],
)
def test_a_run_is_not_written_among_the_data(tmp_path, make, place, fold):
    data = make(tmp_path / "data")
    before = sorted(data.rglob("*"))
    with pytest.raises(InputError, match="Give another folder to -o"):
        segwright.train(data, data / place, steps=1, fold=fold, quiet=True)
    assert sorted(data.rglob("*")) == before


def test_a_run_may_lie_beside_the_images_and_labels(tmp_path):
    data = toy.pictures(tmp_path)
    segwright.train(data, data / "run", steps=1, settings=toy.TINY, quiet=True)
    assert segwright.check(data)["summary"]["cases"] == 5
