"""A stored run goes on, though a new run would split its data or read its labels otherwise."""

import json
import shutil
from pathlib import Path

import pytest

import segwright
from segwright.engine.loop import Plugin


class Drawn(Plugin):
    def __init__(self):
        super().__init__()
        self.cases = set()

    def after_step(self, loop, report):
        self.cases.update(report.updates["main"].cases)


def test_a_run_of_format_1_keeps_its_split_and_takes_the_cases_it_had_no_time_for(tmp_path):
    sample = shutil.copytree(Path(__file__).parent / "samples" / "patients-1", tmp_path / "sample")
    before = json.loads((sample / "run" / "run.json").read_text())
    drawn = Drawn()
    for steps in (50, 60):
        segwright.train(sample / "data", sample / "run", steps=steps, settings=before["settings"], plugins=[drawn])
    after = json.loads((sample / "run" / "run.json").read_text())
    assert (before["format"], len(before["train"]), after["format"]) == (1, 3, 2)
    assert after["split"] == "nnU-Net's fold 0"
    assert set(before["validation"]) < set(after["validation"])
    assert drawn.cases == set(after["train"])
    assert len(drawn.cases) == 8


@pytest.mark.parametrize("name", ["voc", "spellings"])
def test_a_run_of_format_1_goes_on_though_its_labels_are_read_otherwise(tmp_path, name):
    sample = shutil.copytree(Path(__file__).parent / "samples" / "labels-1" / name, tmp_path / "sample")
    before = json.loads((sample / "run" / "run.json").read_text())
    for steps in (3, 4):
        model = segwright.train(sample / "data", sample / "run", steps=steps, settings=before["settings"], quiet=True)
    assert [each.name for each in model.labels.structures] == [
        s["name"] for s in before["data"]["labels"]["structures"]
    ]


def test_a_run_of_format_2_goes_on_with_its_patients(tmp_path):
    samples = Path(__file__).parent / "samples"
    run = shutil.copytree(samples / "patients-2", tmp_path / "run")
    before = (run / "run.json").read_text()
    drawn = Drawn()
    segwright.train(samples / "patients-1/data", run, steps=8, settings=json.loads(before)["settings"], plugins=[drawn])
    assert (run / "run.json").read_text() == before
    assert len({name.partition("_")[0] for name in drawn.cases}) == 4
    assert drawn.cases == set(json.loads(before)["train"])
