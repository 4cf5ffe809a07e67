import json

import pytest
import toy

import segwright
from segwright.methods.deep_supervision import level_weights


def test_the_weights_of_the_levels():
    assert level_weights(5) == pytest.approx([8 / 15, 4 / 15, 2 / 15, 1 / 15, 0])
    assert (level_weights(2), level_weights(1)) == ([1, 0], [1])


def test_one_flag_adds_named_terms_and_the_run_resumes_and_predicts(command, tmp_path):
    data, run = toy.pictures(tmp_path / "data", shape=(64, 64)), tmp_path / "run"
    arguments = ("train", data, "-o", run, "--set", "network.widths=8,8,8,8", "--set", "patch=32")
    for steps in (20, 40):
        assert command(*arguments, "--steps", steps, "--with", "Deep_Supervision").status == 0
    last = json.loads((run / "log.jsonl").read_text().splitlines()[-1])["train"]["main"]
    assert {"dice", "cross_entropy", "dice_1", "cross_entropy_1"} <= set(last["terms"])
    assert last["loss"] == pytest.approx(sum(last["terms"].values()))
    mask = segwright.load(run).predict(data / "images" / "case0.png").array
    assert toy.dice(mask > 0, segwright.read(data / "labels" / "case0.png").array > 0) > 0.85
    assert "other settings" in command(*arguments, "--steps", 90).err


def test_an_unknown_method_is_refused_with_the_known_ones(command, toy_data, tmp_path):
    result = command("train", toy_data, "-o", tmp_path / "run", "--with", "magic")
    assert (result.status, "deep-supervision" in result.err) == (2, True)
