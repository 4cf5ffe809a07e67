"""A task that writes only its targets and its loss trains, and is judged by its validation loss."""

from dataclasses import replace

import toy

import segwright
from segwright.losses.basic import squared_error
from segwright.reports.history import read_history
from segwright.sampling.batch import Target
from segwright.tasks import semantic
from segwright.training.base import Training


class SignedMask(Training):
    def make_targets(self, labels, warp):
        return {"sign": Target(2 * warp((labels == 1).float()) - 1, self.valid_voxels(labels, warp))}

    def compute_loss(self, outputs, batch):
        return {"error": squared_error(outputs[0][:, 1:] - outputs[0][:, :1], batch.targets["sign"])}


def test_the_best_model_and_the_methods_follow_the_loss(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(semantic, "task", replace(semantic.task, training=SignedMask))
    caplog.set_level("INFO")
    segwright.train(
        toy.pictures(tmp_path / "data"),
        tmp_path / "run",
        steps=40,
        methods=["plateau", "pictures"],
        settings=toy.TINY | {"plateau.patience": 2, "plateau.delta": 9, "validation.times": 5},
        metrics={"size": lambda output, truth: output.abs().mean()},
    )
    lines = [line for line in read_history(tmp_path / "run" / "log.jsonl") if "validation" in line]
    first, last = lines[0]["validation"], lines[-1]["validation"]
    assert "pseudo_dice" not in last
    assert last["loss"] < first["loss"]
    assert last["best"]
    assert lines[-1]["metrics"]["validation"]["size"] > 0
    assert "loss has stalled" in caplog.text
    assert (tmp_path / "run" / "report.html").exists()
