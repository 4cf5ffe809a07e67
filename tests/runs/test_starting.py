"""`--init`."""

import json

import numpy as np
import pytest
import torch
import toy

import segwright
from segwright.storage.checkpoint import read_checkpoint

STILL = {"optimizer.lr": 0}


def stored(run, name):
    return json.loads((run / name).read_text())


def weights(run):
    return read_checkpoint(run / "checkpoints/final.safetensors").group("model")


def test_a_few_steps_from_a_model_keep_its_skill(toy_data, toy_run, tmp_path):
    segwright.train(toy_data, tmp_path, steps=3, init=toy_run, quiet=True)
    assert (
        stored(tmp_path, "validation.json")["mean"]["dice"] > 0.9 * stored(toy_run, "validation.json")["mean"]["dice"]
    )
    assert [kind for kind, names in stored(tmp_path, "init.json").items() if names] == ["format", "loaded"]


def test_other_channels_classes_and_spacing(command, toy_run, tmp_path, caplog):
    caplog.set_level("INFO")
    for index in range(3):
        image, label = toy.blobs((20, 20, 20), index, (9, 7))
        label[:3] = 4
        toy.save(tmp_path / f"images/{index}.nii", np.stack([image, image], -1), np.diag([3, 3, 3, 1]))
        toy.save(tmp_path / f"labels/{index}.nii", label, np.diag([3, 3, 3, 1]))
    arguments = ["train", tmp_path, "-o", tmp_path / "run", "--steps", 1, "--init", toy_run, "--set", "optimizer.lr=0"]
    assert command(*arguments).status == 0
    assert stored(tmp_path / "run", "init.json")["reshaped"] == ["encoder.0.0.conv.weight", "head.weight", "head.bias"]
    assert "reshaped: encoder.0.0.conv.weight, head.weight, head.bias; missing: none" in caplog.text
    plans, (old, new) = (
        [stored(run, "run.json")["plan"] for run in (toy_run, tmp_path / "run")],
        map(weights, (toy_run, tmp_path / "run")),
    )
    assert (plans[1]["network"], plans[1]["target_spacing"]) == (plans[0]["network"], [3, 3, 3])
    assert torch.equal(new["head.weight"][[0, 2]], old["head.weight"][[0, 2]])  # the background, and the value 7
    torch.testing.assert_close(new["encoder.0.0.conv.weight"].sum(1), old["encoder.0.0.conv.weight"].sum(1))
    assert "cannot be set" in command(*arguments[:3], tmp_path / "b", *arguments[4:], "--set", "network.widths=8,8").err
    assert (
        "is a 3D model"
        in command("train", toy.pictures(tmp_path / "flat"), "-o", tmp_path / "c", "--init", toy_run).err
    )


@pytest.mark.integration
def test_an_nnunet_model_can_be_started_from(shared, tmp_path):
    model, data = shared.nnunet_model("hippocampus"), shared / "hippocampus"
    rows = [f"{data}/imagesTr/{path.name},{path}" for path in sorted((data / "labelsTr").glob("h*"))[:3]]
    (tmp_path / "cases.csv").write_text("\n".join(["image,label", *rows]))
    segwright.train(
        tmp_path,
        tmp_path / "run",
        steps=1,
        init=model,
        settings=STILL | {"batch": 1, "tensorboard.enabled": False},
        quiet=True,
    )
    assert stored(tmp_path / "run", "init.json")["missing"] == []
    assert stored(tmp_path / "run", "validation.json")["mean"]["dice"] > 0.75


def test_a_run_is_not_given_another_start(toy_data, toy_run, tmp_path):
    segwright.train(toy_data, tmp_path, steps=1, settings=toy.BARE, quiet=True)
    with pytest.raises(segwright.InputError, match="started from no model"):
        segwright.train(toy_data, tmp_path, steps=2, init=toy_run, settings=toy.BARE, quiet=True)
