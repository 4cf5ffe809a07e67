"""Another package's task with one number a case gets its intervals, comparison, tables and page from the base class."""

import csv
import json
from importlib.metadata import EntryPoint

import numpy as np
import pytest
import torch
import toy

import segwright
from segwright.data.image_labels import ImageLabels
from segwright.evaluation.table_evaluator import TableEvaluator
from segwright.inference.prediction import Prediction
from segwright.inference.task import TablePrediction
from segwright.losses.basic import squared_error
from segwright.planning.task import WholeImagePlanning
from segwright.plugins import list_plugins
from segwright.sampling.batch import Target
from segwright.tasks import Task
from segwright.training.base import Training


class AgePlanning(WholeImagePlanning):
    def output_names(self, plan, data):
        return ["age"]


class AgeTraining(Training):
    def make_targets(self, labels, warp):
        ages = torch.tensor(np.concatenate([placement.annotations for placement in warp.placements])).float()
        ages = ages[..., None, None]
        return {"age": Target(ages, torch.ones_like(ages))}

    def compute_loss(self, outputs, batch):
        return {"squared_error": squared_error(outputs[0].view(-1, 1, 1, 1), batch.targets["age"])}


class AgePrediction(TablePrediction):
    table = "ages.csv"
    columns = ("value",)

    def decode(self, scores):
        return Prediction(values={"value": scores.join().mean().item()})


class AgeEvaluator(TableEvaluator):
    measures = {"mae": "Mean absolute error"}  # noqa: RUF012
    lower_is_better = True

    def score_case(self, predicted, truth, rules):
        return {"true": truth, "predicted": predicted, "mae": abs(predicted - truth)}


TASK = Task(
    labels=ImageLabels(),
    planning=AgePlanning(),
    training=AgeTraining,
    prediction=AgePrediction,
    evaluation=AgeEvaluator,
)


@pytest.fixture
def data(monkeypatch, tmp_path):
    monkeypatch.setitem(list_plugins("tasks"), "age", EntryPoint("age", f"{__name__}:TASK", "segwright.tasks"))
    for index in range(8):
        toy.save(tmp_path / f"data/images/case{index}.png", toy.blobs((24, 28), index)[0])
    (tmp_path / "data/cases.csv").write_text("case,years\n" + "".join(f"case{n},{n - 2}\n" for n in range(8)))
    return tmp_path / "data"


def write_ages(folder, error):
    folder.mkdir()
    (folder / "ages.csv").write_text("case,value\n" + "".join(f"case{n},{n - 2 + error * n}\n" for n in range(8)))
    return folder


def test_evaluate_finds_the_task_from_its_table(command, data, tmp_path):
    files = ["--json", tmp_path / "s.json", "--csv", tmp_path / "s.csv", "--report", tmp_path / "r.html"]
    near = write_ages(tmp_path / "near", 1)
    far = write_ages(tmp_path / "far", 2)
    result = command("evaluate", near, data, "--set", "target=years", "--compare", far, *files)
    scores = json.loads((tmp_path / "s.json").read_text())
    assert (scores["task"], scores["mean"]) == ("age", {"mae": 3.5})
    assert scores["intervals"]["mae"][0] < 3.5 < scores["intervals"]["mae"][1]
    assert scores["comparison"]["mean"]["mae"]["difference"] == -3.5
    assert "The first predictions are better" in result.out
    with (tmp_path / "s.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file))[3] == {"case": "case3", "true": "1", "predicted": "4", "mae": "3"}
    page = (tmp_path / "r.html").read_text()
    assert all(
        text in page for text in ("Mean absolute error 3.500", "Worst case: case7", "<circle", "data:image/jpeg")
    )


def test_a_run_is_scored_as_evaluate_scores_its_table(data, tmp_path):
    run = tmp_path / "run"
    segwright.train(data, run, task="age", steps=2, settings={"target": "years"}, quiet=True)
    scores = json.loads((run / "validation.json").read_text())
    assert segwright.evaluate(run / "validation", data)["mean"] == pytest.approx(scores["mean"], abs=1e-4)
    assert (run / "validation.png").exists()
    assert all(text in (run / "report.html").read_text() for text in ("Mean absolute error", "Loss term", "data:image"))
