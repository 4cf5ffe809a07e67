"""The user's own network, loss, metric and method. The examples are those of the manual."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import toy
from torch import nn

import segwright
from segwright import InputError
from segwright.plugins import list_plugins

EXAMPLES = re.findall(
    r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/how-to/extending.md").read_text("utf-8")
)
PACKAGE = """
from torch import nn

class Two(nn.Module):
    def __init__(self, channels, outputs):
        super().__init__()
        self.body = nn.Conv2d(channels, 8, 3, padding=1)
        self.head, self.side = nn.Conv2d(8, outputs, 1), nn.Conv2d(8, outputs, 2, 2)

    def forward(self, x):
        x = self.body(x).relu()
        return {"main": self.head(x), "side": self.side(x)}

def squares(logits, truth, weight):
    return ((logits.softmax(1) - truth) ** 2 * weight).mean()
"""


def last_line(run):
    return json.loads((run / "log.jsonl").read_text().splitlines()[-1])


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "site" / "mine-1.dist-info").mkdir(parents=True)
    (folder.parent / "mine.py").write_text(EXAMPLES[1] + PACKAGE)
    (folder / "METADATA").write_text("Name: mine\nVersion: 1\n")
    points = {
        "methods": "freeze = mine:Freeze",
        "networks": "two = mine:Two",
        "losses": "squares = mine:squares",
        "metrics": "error = mine:squares",
    }
    (folder / "entry_points.txt").write_text(
        "".join(f"[segwright.{group}]\n{line}\n" for group, line in points.items())
    )
    monkeypatch.syspath_prepend(folder.parent)
    list_plugins.cache_clear()
    yield
    list_plugins.cache_clear()
    sys.modules.pop("mine", None)


def test_the_manuals_monai_example(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    toy.volumes(tmp_path / "DATA", 2)
    toy.save(tmp_path / "scan.nii.gz", toy.blobs((28, 24, 16), 9)[0])
    exec(EXAMPLES[0].replace('time="10m"', "steps=2").replace('"patch": 32', '"patch": 16'), names := {})
    assert names["mask"].shape == (28, 24, 16)
    line = last_line(tmp_path / "RUN")
    assert list(line["train"]["main"]["terms"]) == ["custom"]
    assert all(0 <= line["metrics"][split]["accuracy"] <= 1 for split in ("train", "validation"))
    assert "Metric: accuracy" in (tmp_path / "RUN/report.html").read_text()
    assert "was given in Python" in command("predict", "RUN", "scan.nii.gz", "-o", "out").err


@pytest.mark.parametrize(
    ("rule", "words"), [({"least_steps": 9}, "too short for freeze"), ({"excludes": {"ema": "no"}}, "freeze and ema")]
)
def test_an_installed_method_is_held_to_its_own_rules(package, tmp_path, monkeypatch, rule, words):
    monkeypatch.setattr(f"mine.Freeze.{next(iter(rule))}", *rule.values())
    with pytest.raises(InputError, match=words):
        segwright.train(toy.pictures(tmp_path, 2), tmp_path / "run", steps=2, methods=["freeze", "ema"], quiet=True)


def test_parts_from_entry_points_work_on_the_command_line(package, command, tmp_path):
    data, run = toy.pictures(tmp_path / "data"), tmp_path / "run"
    settings = [
        "custom.network=two",
        "custom.loss=squares",
        "custom.metrics=error",
        "freeze.prefix=body",
        "freeze.share=1",
    ]
    settings += ["plateau.monitor=error", "plateau.mode=min"]
    arguments = [
        "train",
        data,
        "-o",
        run,
        "--with",
        "freeze,auxiliary-outputs,plateau",
        *(f"--set={s}" for s in settings),
    ]
    weights = []
    for steps in (2, 4):
        assert command(*arguments, "--steps", steps).status == 0
        weights.append(segwright.load(run).ensemble.weights[0]())
    assert [torch.equal(weights[0][key], weights[1][key]) for key in ("body.weight", "head.weight")] == [True, False]
    assert list(last_line(run)["train"]["main"]["terms"]) == ["custom", "custom_1"]
    assert command("predict", run, data / "images", "-o", tmp_path / "out").status == 0
    assert command("train", data, "-o", tmp_path / "b", "--steps", 1, "--config", run / "plan.yaml").status == 0
    assert "Did you mean 'freeze.share'" in command(*arguments, "--set", "freeze.shar=1").err
    assert (
        "No package offers 'three'" in command("train", data, "-o", tmp_path / "c", "--set", "custom.network=three").err
    )


def test_a_plug_in_from_python_keeps_its_state_and_can_end_the_run(tmp_path):
    class Counter(segwright.Plugin):
        name = "counter"

        def after_step(self, loop, report):
            self.state["steps"] = self.state.get("steps", 0) + 1
            return segwright.Stop("enough") if self.state["steps"] == 5 else None

    for steps in (3, 50):
        segwright.train(
            toy.pictures(tmp_path), tmp_path / "run", steps=steps, plugins=[Counter()], settings=toy.TINY, quiet=True
        )
    assert last_line(tmp_path / "run")["step"] == 5
    assert (tmp_path / "run/validation.json").exists()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"network": nn.Conv2d(1, 5, 1)}, "first output is 1 x 5"),
        ({"network": nn.Conv2d(3, 2, 1)}, "cannot take an input of 1 x 1"),
        ({"network": nn.Conv2d(1, 2, 1), "methods": "deep-supervision"}, "returns one"),
        ({"loss": lambda logits, truth: logits.mean(), "settings": {"ignore": 9}}, "argument called weight"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(tmp_path, parts, message):
    with pytest.raises(InputError, match=message):
        segwright.train(toy.pictures(tmp_path), tmp_path / "run", steps=1, quiet=True, **parts)


def test_each_fold_gets_a_fresh_plug_in_which_needs_no_name(tmp_path):
    class Counter(segwright.Plugin):
        def after_step(self, loop, report):
            report.measured["counted"] = self.state["n"] = self.state.get("n", 0) + 1

    for steps in (1, 2):
        segwright.train(
            toy.pictures(tmp_path, 2),
            tmp_path / "run",
            steps=steps,
            fold="cv",
            plugins=[Counter()],
            settings=toy.TINY,
            quiet=True,
        )
    assert [last_line(tmp_path / f"run/fold_{fold}")["counted"] for fold in (0, 1)] == [2, 2]


def test_outputs_stacked_in_one_tensor_are_several(tmp_path):
    from monai.networks.nets import DynUNet

    network = DynUNet(2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [4] * 4, deep_supervision=True)
    options = {"network": network, "methods": "auxiliary-outputs", "settings": {"patch": 32}, "quiet": True}
    segwright.train(toy.pictures(tmp_path), tmp_path / "run", steps=1, **options)
    assert "dice_1" in last_line(tmp_path / "run")["train"]["main"]["terms"]
