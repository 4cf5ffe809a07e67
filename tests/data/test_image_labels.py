"""One label a case: another package's number from a column, and a classifier's class."""

from dataclasses import replace

import pytest
import toy

import segwright
from segwright.data.image_labels import ImageLabels
from segwright.errors import Faults
from segwright.planning.cache import Cache
from segwright.plugins import list_plugins
from segwright.reports.check_summary import format_check
from segwright.runs.job import Job
from segwright.runs.opening import open_data, open_source
from segwright.runs.preparation import prepare
from segwright.tasks import classify

TASK = replace(classify.task, labels=ImageLabels())
SETTINGS = {"task": "measure", "target": "age"}


@pytest.fixture
def ages(monkeypatch, tmp_path):
    """A data folder with a number for each picture, and a task that reads those."""
    point = list_plugins("tasks")["classify"]
    monkeypatch.setitem(list_plugins("tasks"), "measure", type(point)("measure", f"{__name__}:TASK", point.group))
    for index in range(5):
        toy.save(tmp_path / "images" / f"case{index}.png", toy.blobs((24, 28), index)[0])
    (tmp_path / "cases.csv").write_text("case,age\n" + "".join(f"case{n},{n / 2}\n" for n in range(5)))
    return tmp_path


def test_a_number_is_read_from_its_column(ages):
    opened = open_data([ages], SETTINGS, Faults())
    labels = {name: opened.reader.read(case)[1] for name, case in opened.dataset.cases.items()}
    assert labels == {f"case{n}": n / 2 for n in range(5)}
    assert TASK.labels.find_truth(ages, "age", Faults()) == labels


def test_each_training_example_has_its_number(ages, tmp_path_factory):
    job = Job.create(ages, steps=1, task="measure", settings={"target": "age"})
    prepared = prepare(open_source(job))
    source = prepared.source
    cache = Cache(tmp_path_factory.mktemp("cache"), source.reader, prepared.planned.plan, prepared.fingerprint.data)
    assert cache.example(source.dataset.cases["case3"]).annotations.tolist() == [[1.5]]


def test_labels_without_classes_pass_the_checks(ages):
    checked = segwright.check(ages, task="measure", settings={"target": "age"})
    assert (checked["faults"], checked["warnings"], checked["summary"]["classes"]) == ([], [], {})
    assert format_check(checked).startswith("Task: measure\nCases: 5")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("case1,old", "row 7: age is 'old'"),
        ("case1,inf", "not a finite number"),
        ("case1,", "the case case1 has no age"),
        ("case1,-0.5", "rows 3 and 7 give case1 two labels"),
    ],
)
def test_a_wrong_cell_is_named_with_its_row(ages, row, words):
    with (ages / "cases.csv").open("a") as table:
        table.write(row)
    (fault,) = segwright.check(ages, task="measure", settings={"target": "age"})["faults"]
    assert words in fault


@pytest.mark.parametrize("task", [None, "classify"])
def test_class_folders_are_read_beside_a_table_that_names_no_cases(tmp_path, task):
    """A resumed run names the task that its first command left to the labels."""
    data = toy.class_folders(tmp_path, 3)
    (data / "cases.csv").write_text("site,scanner\nA,B\n")
    assert segwright.check(data, task=task)["faults"] == []
