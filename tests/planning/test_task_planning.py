"""The planning part of a task from another package."""

from dataclasses import replace
from importlib.metadata import EntryPoint

import pytest
import toy
import yaml
from pydantic import Field, PositiveFloat

from segwright.config import Config
from segwright.data.image_labels import ImageLabels
from segwright.planning.task import WholeImagePlanning
from segwright.plugins import list_plugins
from segwright.tasks import find_task


class Ageing(Config):
    scale: PositiveFloat = 1.0


class AgeSettings(Config):
    ageing: Ageing = Field(default_factory=Ageing)


class AgePlanning(WholeImagePlanning):
    settings = AgeSettings

    def output_names(self, plan, data):
        return ["age"]

    def choose_settings(self, choices, fingerprint, spacing):
        choices.choose("ageing.scale", len(fingerprint.cases), "One for each case.")


task = replace(find_task("classify"), labels=ImageLabels(), planning=AgePlanning())


@pytest.fixture
def plan(command, tmp_path, monkeypatch):
    monkeypatch.setitem(list_plugins("tasks"), "age", EntryPoint("age", f"{__name__}:task", "segwright.tasks"))
    for index in range(5):
        toy.save(tmp_path / f"data/images/case{index}.png", toy.blobs((32, 32), index)[0].clip(0, 255).astype("uint8"))
    (tmp_path / "data/cases.csv").write_text("case,years\n" + "".join(f"case{n},{20 + n}\n" for n in range(5)))
    words = ["plan", tmp_path / "data", "-o", tmp_path / "plan.yaml", "--task", "age", "--set", "target=years"]
    return lambda *more: command(*words, "--steps", 10, *more)


def test_its_section_is_planned_and_can_be_set(plan, tmp_path):
    assert plan().status == 0
    assert "  scale: 5.0  # One for each case." in (tmp_path / "plan.yaml").read_text()
    assert plan("--set", "ageing.scale=2").status == 0
    assert yaml.safe_load((tmp_path / "plan.yaml").read_text())["ageing"] == {"scale": 2}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("ageing.scale=0", "ageing.scale cannot be 0"),
        ("ageing.scal=2", "Did you mean 'ageing.scale'"),
        ("class_balance=1", "class_balance is for the task classify, and this is age"),
        ("search.enabled=true", "search is for the task"),
    ],
)
def test_wrong_settings_are_refused(plan, setting, message):
    assert message in plan("--set", setting).err
