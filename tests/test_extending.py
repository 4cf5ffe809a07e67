"""Two tasks and an encoder that exist only in this file, offered by entry point, and taken through every command."""

import csv
import json
import re
import sys
from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
import toy
import yaml
from torch import nn

import segwright
from segwright import Term
from segwright.extending import (
    ClassMasks,
    Config,
    Encoder,
    ImageLabels,
    MaskEvaluator,
    Prediction,
    TableEvaluator,
    TablePrediction,
    Target,
    Task,
    TaskPlanning,
    TaskPrediction,
    Training,
    WholeImagePlanning,
    ratio,
)
from segwright.plugins import list_plugins


class RegressionSettings(Config):
    value_scale: float = 1.0


class RegressionPlanning(WholeImagePlanning):
    settings = RegressionSettings

    def output_names(self, plan, data):
        return ["value"]

    def choose_settings(self, choices, fingerprint, spacing):
        largest = max(abs(case.details) for case in fingerprint.cases)
        choices.choose("value_scale", largest, "The largest label, so that targets lie within 1.")


class RegressionTraining(Training):
    def make_targets(self, labels, warp):
        values = [placement.annotations[0, 0] / self.plan.value_scale for placement in warp.placements]
        values = torch.tensor(values, dtype=torch.float32, device=labels.device).view(-1, 1, *[1] * self.data.dims)
        return {"value": Target(values, torch.ones_like(values))}

    def compute_loss(self, outputs, batch):
        target = batch.targets["value"]
        errors = (outputs[0].view_as(target.values) - target.values) ** 2
        sums = torch.stack([(errors * target.weight).sum(), target.weight.sum()])
        return {"squared_error": Term(sums, ratio)}


class RegressionPrediction(TablePrediction):
    table = "values.csv"
    columns = ("value",)

    def decode(self, scores):
        return Prediction(values={"value": scores.join().mean().item() * self.plan.value_scale})


class RegressionEvaluator(TableEvaluator):
    measures: ClassVar = {"mae": "Mean absolute error"}
    lower_is_better = True

    def score_case(self, predicted, truth, rules):
        return {"true": truth, "predicted": predicted, "mae": abs(predicted - truth)}


regress = Task(
    labels=ImageLabels(),
    planning=RegressionPlanning(),
    training=RegressionTraining,
    prediction=RegressionPrediction,
    evaluation=RegressionEvaluator,
)


class SignedPlanning(TaskPlanning):
    def output_names(self, plan, data):
        return ["inside"]


class SignedTraining(Training):
    def make_targets(self, labels, warp):
        inside = warp((labels == 1).float())
        return {"inside": Target(2 * inside - 1, self.valid_voxels(labels, warp))}

    def compute_loss(self, outputs, batch):
        target = batch.targets["inside"]
        hinge = (1 - outputs[0].float() * target.values).relu()
        sums = torch.stack([(hinge * target.weight).sum(), target.weight.sum()])
        return {"hinge": Term(sums, ratio)}


class SignedPrediction(TaskPrediction):
    def decide(self, scores):
        return (scores[0] > 0).byte()


signed = Task(
    labels=ClassMasks(),
    planning=SignedPlanning(),
    training=SignedTraining,
    prediction=SignedPrediction,
    evaluation=MaskEvaluator,
)


class Pyramid(nn.ModuleList):
    def forward(self, x):
        features = []
        for stage in self:
            x = stage(x)
            features.append(x)
        return features


class PyramidEncoder(Encoder):
    width: int = 8

    def build(self, channels, dims):
        convolution = nn.Conv2d if dims == 2 else nn.Conv3d
        first = nn.Sequential(convolution(channels, self.width, 3, 2, 1), nn.GELU())
        second = nn.Sequential(convolution(self.width, 2 * self.width, 3, 2, 1), nn.GELU())
        return Pyramid([first, second])

    def feature_channels(self):
        return [self.width, 2 * self.width]

    def feature_strides(self, dims):
        return [2, 4]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Installs this file as the package `mine`."""
    folder = tmp_path / "site/mine-1.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(
        "[segwright.tasks]\nregress = mine:regress\nsigned = mine:signed\n"
        "[segwright.encoders]\npyramid = mine:PyramidEncoder\n"
    )
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    list_plugins.cache_clear()
    yield
    list_plugins.cache_clear()


def discs(root, count=20):
    """Pictures of one bright disc each, with its area in `cases.csv`."""
    rng = np.random.default_rng(0)
    lines = ["case,area"]
    for index in range(count):
        inside = np.hypot(*(np.indices((32, 32)) - 15.5)) < rng.uniform(3, 14)
        toy.save(root / f"images/d{index}.png", (60 + 120 * inside + rng.normal(0, 8, (32, 32))).astype(np.uint8))
        lines.append(f"d{index},{inside.sum()}")
    (root / "cases.csv").write_text("\n".join(lines))
    return root


def run_every_command(command, data, folder, *flags, steps):
    """Checks, plans, trains from that plan, resumes, predicts and evaluates. Returns the plan and the scores."""

    def run(*words):
        result = command(*words)
        assert result.status == 0, result.err

    run("check", data, *flags)
    run("plan", data, "-o", folder / "plan.yaml", "--steps", steps, *flags)
    train = ("train", data, "-o", folder / "run", "--config", folder / "plan.yaml", "--steps")
    run(*train, steps // 2)
    first = (folder / "run/log.jsonl").read_text()
    run(*train, steps)
    whole = (folder / "run/log.jsonl").read_text()
    assert whole.startswith(first)
    assert json.loads(whole.splitlines()[-1])["step"] == steps
    run("predict", folder / "run", data / "images", "-o", folder / "out", "--overlays")
    assert any((folder / "out/overlays").glob("*.png"))
    scores = segwright.evaluate(folder / "out", data, report=folder / "report.html", csv=folder / "scores.csv")
    for page in (folder / "report.html", folder / "run/report.html"):
        assert "data:image/" in page.read_text(encoding="utf-8")
    return yaml.safe_load((folder / "plan.yaml").read_text()), scores


@pytest.mark.parametrize("encoder", [(), ("--set", "encoder.name=pyramid")], ids=["unet", "pyramid"])
def test_a_task_with_a_table(installed, command, tmp_path, encoder):
    data = discs(tmp_path / "data")
    flags = ("--task", "regress", "--set", "target=area", *encoder)
    plan, scores = run_every_command(command, data, tmp_path, *flags, steps=60)

    areas = np.array([case["true"] for case in scores["cases"].values()])
    assert plan["value_scale"] == areas.max()
    assert scores["mean"]["mae"] < 0.5 * np.abs(areas - np.median(areas)).mean()
    with (tmp_path / "out/values.csv").open() as file:
        written = {row["case"]: float(row["value"]) for row in csv.DictReader(file)}
    result = segwright.load(tmp_path / "run").predict(data / "images/d3.png")
    assert result["value"] == pytest.approx(written["d3"], rel=1e-4)
    validation = json.loads((tmp_path / "run/validation.json").read_text())
    for name, case in validation["cases"].items():
        assert case["predicted"] == pytest.approx(written[name], rel=1e-4)
    assert "Mean absolute error" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_a_task_with_masks(installed, command, tmp_path):
    data = toy.pictures(tmp_path / "data")
    plan, scores = run_every_command(command, data, tmp_path, "--task", "signed", *toy.TINY_FLAGS, steps=40)
    assert plan["task"] == "signed"
    assert scores["mean"]["dice"] > 0.8
    assert "hinge" in (tmp_path / "run/log.jsonl").read_text()


def test_an_encoder(installed, command, tmp_path):
    data = toy.pictures(tmp_path / "data")
    flags = ("--set", "encoder.name=pyramid", "--set", "encoder.width=6", "--set", "patch=32")
    plan, scores = run_every_command(command, data, tmp_path, *flags, steps=30)
    assert plan["encoder"] == {"name": "pyramid", "width": 6}
    assert scores["mean"]["dice"] > 0.8


def test_a_model_whose_task_is_not_installed_names_it(installed, tmp_path):
    segwright.train(toy.pictures(tmp_path / "data"), tmp_path / "run", task="signed", steps=2, settings=toy.TINY)
    (tmp_path / "site/mine-1.dist-info/entry_points.txt").write_text("")
    list_plugins.cache_clear()
    with pytest.raises(segwright.InputError, match=r"task signed.*[Ii]nstall"):
        segwright.load(tmp_path / "run")


@pytest.fixture
def offer(installed, monkeypatch):
    """Offers the task `variant`, which is `regress` with other parts, or a name that cannot be imported."""

    def offer(value=f"{__name__}:variant", **parts):
        monkeypatch.setitem(globals(), "variant", replace(regress, **parts))
        monkeypatch.setitem(list_plugins("tasks"), "variant", EntryPoint("variant", value, "segwright.tasks"))

    return offer


def train_briefly(folder, task="variant", **settings):
    data = discs(folder / "data", 6)
    segwright.train(data, folder / "run", task=task, steps=2, settings={"target": "area"} | settings, quiet=True)
    return data


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"Volume mL": 1.5}, 1.5),
        ({"y": 1.5, "x": -2.0}, [1.5, -2.0]),
        ({"side": "left", "size": 1e-7}, ["left", 1e-7]),
    ],
)
def test_a_table_has_the_columns_of_the_prediction(offer, command, tmp_path, values, expected):
    class Fixed(RegressionPrediction):
        table = "fixed.csv"
        columns = tuple(values)

        def decode(self, scores):
            return Prediction(values=values)

    class Matches(RegressionEvaluator):
        def score_case(self, predicted, truth, rules):
            return {"true": [truth, truth], "predicted": predicted, "mae": float(predicted != expected)}

    offer(prediction=Fixed, evaluation=Matches)
    data = train_briefly(tmp_path)
    assert json.loads((tmp_path / "run/validation.json").read_text())["mean"] == {"mae": 0}
    result = command("predict", tmp_path / "run", data / "images/d0.png", "-o", tmp_path / "out", "--overlays")
    assert result.status == 0, result.err
    scores = segwright.evaluate(tmp_path / "out", data, report=tmp_path / "report.html", csv=tmp_path / "scores.csv")
    assert scores["cases"]["d0"]["predicted"] == expected
    assert ">Mae<" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    (tmp_path / "other.csv").write_text("case,weight\nd0,1\n")
    with pytest.raises(segwright.InputError, match=f"count for count.*{', '.join(values)} for variant"):
        segwright.evaluate(tmp_path / "other.csv", data)


def test_the_scatter_plot_spans_its_points(installed, tmp_path):
    (tmp_path / "cases.csv").write_text("case,label\na,100\nb,101\n")
    (tmp_path / "values.csv").write_text("case,value\na,100\nb,101\n")
    segwright.evaluate(tmp_path / "values.csv", tmp_path / "cases.csv", report=tmp_path / "report.html")
    left, right = re.findall(r'<circle[^>]* cx="([\d.]+)"', (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert abs(float(right) - float(left)) > 200


@pytest.mark.parametrize("is_allowed", [False, True])
def test_whole_images_move_only_if_the_task_allows_it(offer, tmp_path, is_allowed):
    offsets = []

    class Planning(RegressionPlanning):
        if is_allowed:
            allows_geometric_changes = True

    class Recording(RegressionTraining):
        def make_targets(self, labels, warp):
            for placement in warp.placements:
                shift = placement.centre - (np.array(placement.shape) - 1) / 2
                offsets.append(np.abs(shift).sum() + np.abs(placement.pose - np.eye(2)).sum())
            return super().make_targets(labels, warp)

    offer(planning=Planning(), training=Recording)
    train_briefly(tmp_path)
    assert any(offsets) == is_allowed
    assert yaml.safe_load((tmp_path / "run/plan.yaml").read_text())["crop"] == is_allowed


class FlatTraining(RegressionTraining):
    def make_targets(self, labels, warp):
        return {"value": super().make_targets(labels, warp)["value"].map(lambda values: values[:, 0])}


class MisspeltPlanning(RegressionPlanning):
    def choose_settings(self, choices, fingerprint, spacing):
        choices.choose("value_scael", 2.0)


class Undecoded(TablePrediction):
    table = "values.csv"
    columns = ("value",)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"training": FlatTraining}, r"variant.*'value'.*\(\d+, 1, 1\).*\(\d+, channels, 1, 1\)"),
        ({"planning": MisspeltPlanning()}, "task variant chooses 'value_scael'"),
        ({"value": "no_such_package:task"}, "variant.*No module named 'no_such_package'"),
        ({"prediction": Undecoded}, "variant.*Undecoded lacks decode"),
        ({"training": Training}, "variant.*lacks compute_loss"),
        ({"evaluation": TableEvaluator}, "variant.*lacks score_case.*lacks measures"),
    ],
)
def test_a_faulty_task_is_refused_by_name(offer, tmp_path, parts, message):
    offer(**parts)
    with pytest.raises(segwright.InputError, match=message):
        train_briefly(tmp_path, value_scale=2)


def test_a_broken_task_is_named_rather_than_its_settings(offer, tmp_path):
    offer("no_such_package:task")
    with pytest.raises(segwright.InputError, match="no_such_package"):
        train_briefly(tmp_path, its_setting=2)
    with pytest.raises(segwright.InputError, match="no_such_package"):
        segwright.train(tmp_path / "data", tmp_path / "run", settings={"its_setting": 2, "task": "variant"})


@pytest.mark.parametrize("parts", [{"value": "no_such_package:task"}, {"evaluation": TableEvaluator}])
def test_a_broken_task_leaves_the_others_working(offer, command, tmp_path, parts):
    offer(**parts)
    data = train_briefly(tmp_path, "regress")
    assert command("predict", tmp_path / "run", data / "images", "-o", tmp_path / "out").status == 0
    assert segwright.evaluate(tmp_path / "out", data)["task"] == "regress"
    assert "is not a setting" in command("plan", data, "--set", "nonsense=1").err


@pytest.mark.parametrize("page", ["new-task.md", "new-encoder.md"])
def test_the_manual_shows_this_code(page):
    text = (Path(__file__).parents[1] / "docs/how-to" / page).read_text(encoding="utf-8")
    blocks = [part.partition("```")[0] for part in text.split("```python\n")[1:]]
    definitions = [block for block in blocks if not block.startswith(("import", "from"))]
    assert definitions
    for block in definitions:
        assert block in Path(__file__).read_text(encoding="utf-8")
