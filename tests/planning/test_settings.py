import re
from pathlib import Path

import pytest

from segwright import InputError
from segwright.planning.settings import all_setting_fields, parse_assignments
from segwright.runs.configuration import read_training_config

EXPECTED = {"optimizer.lr": 0.001, "patch": [32, 64], "crop": False}


@pytest.mark.parametrize(
    "text",
    [
        "optimizer:\n  lr: 0.001\npatch: [32, 64]\ncrop: false\n",
        "\ufeff# mine\r\n\r\nOptimizer.LR: 1e-3\r\npatch:\r\n  - 32\r\n  - 64\r\nCROP: no\r\n",
        '{"optimizer": {"lr": "0.001"}, "patch": [32.0, 64], "crop": false}',
    ],
)
def test_files_as_people_type_them(tmp_path, text):
    (tmp_path / "plan.yaml").write_text(text, encoding="utf-8", newline="")
    assert read_training_config(tmp_path / "plan.yaml", None).settings == EXPECTED


def test_assignments_go_over_the_file(tmp_path):
    (tmp_path / "plan.yaml").write_text("crop: true")
    assignments = parse_assignments(["optimizer.lr=1e-3", "patch=32,64", "crop=False"])
    assert read_training_config(tmp_path / "plan.yaml", assignments).settings == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimiser:\n  lr: 1", "'optimiser' is not a setting.*optimizer"),
        ("optimizer:\n  lrr: 1", "Did you mean 'optimizer.lr'"),
        ("batch: 0", "batch cannot be 0"),
        ("batch: yes", "not a switch"),
        ("optimizer.lr: .nan", "finite"),
        ("optimizer: sgd", "group of settings"),
        ("batch: 2\nbatch: 3", "line 2.*twice"),
        ("optimizer.lr: 1\noptimizer:\n  lr: 2", "twice"),
        ("- batch", "key: value"),
        ("format: 2", "Upgrade"),
        ("batch: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_wrong_file_gets_one_clear_message(tmp_path, text, message):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"plan\.yaml.*{message}"):
        read_training_config(tmp_path / "plan.yaml", None)


def test_the_manual_lists_exactly_the_settings():
    pages = (
        (Path(__file__).parents[2] / "docs" / f"{name}.md").read_text("utf-8")
        for name in ("reference/settings", "reference/methods", "how-to/designing")
    )
    page = "".join(page.partition("| Key |")[2] for page in pages)
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    assert {key for cell in cells for key in re.findall(r"`(.*?)`", cell)} == set(all_setting_fields())


def test_the_plan_says_which_values_came_from_a_file(command, toy_data, tmp_path):
    (tmp_path / "mine.yaml").write_text("batch: 3\ncrop: true\n")
    options = ("--steps", 9, "--config", tmp_path / "mine.yaml", "--set", "crop=false")
    command("plan", toy_data, "-o", tmp_path / "plan.yaml", *options)
    plan = (tmp_path / "plan.yaml").read_text()
    assert "batch: 3  # From the config file." in plan
    assert "crop: false  # Set by you." in plan
