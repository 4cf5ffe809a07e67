"""Pictures, TensorBoard, the history and progress. None of them changes a weight."""

import json
import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
import torch
import toy
from jupyter_client.manager import start_new_kernel
from PIL import Image
from PIL.ImageColor import getrgb
from skimage.color import deltaE_cie76, rgb2lab
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import segwright
from segwright.engine.frequency import Frequency
from segwright.metrics.intervals import bootstrap
from segwright.reports.drawing import COLOURS, ERRORS, cut_out, to_rgb
from segwright.reports.overlays import errors
from segwright.reports.planes import planes
from segwright.runs import saving
from segwright.storage.checkpoint import read_checkpoint

KINDS = ["probability", "tile", "segmentation", "grid"]
# Machado, Oliveira and Fernandes (2009), at full severity
BLINDNESS = {
    "protan": [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    "deutan": [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
    "tritan": [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.303900]],
}


def train(data, run, steps=6, **settings):
    segwright.train(data, run, steps=steps, settings=toy.TINY | settings, quiet=True)
    return read_checkpoint(run / "checkpoints/final.safetensors").tensors


def events(folder):
    return EventAccumulator(str(folder), {"images": 0, "histograms": 0}).Reload()


@pytest.mark.parametrize(("unit", "steps"), [("step", [1, 3, 5, 7, 9]), ("batch", [1, 3, 6, 8]), ("epoch", [9])])
def test_frequencies(unit, steps):
    assert [step for step in range(10) if Frequency(every=2, unit=unit).is_due(step + 1, 5)] == steps
    assert not any(Frequency(every=n, unit=unit).is_due(step, 5) for n in (0, -1) for step in range(1, 11))


def test_a_cut_out_fades_to_grey():
    assert cut_out(np.full((1, 1, 3), 200), np.array([[0.25]])).tolist() == [[[140] * 3]]


@pytest.mark.parametrize(
    ("values", "levels"), [([0, 0.2, 0.4], [0, 51, 102]), ([-1, -0.6, 0.2], [0, 51, 153]), ([-5, 0, 20], [0, 51, 255])]
)
def test_values_with_no_known_normalisation(values, levels):
    assert to_rgb(np.array([[values]]))[0, :, 0].tolist() == levels


def test_errors_are_told_apart():
    assert errors(np.array([0, 1, 1, 0, 1]), np.array([0, 1, 0, 2, 2])).tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("matrix", BLINDNESS.values(), ids=list(BLINDNESS))
@pytest.mark.parametrize(("colours", "least"), [(COLOURS, 9), (ERRORS.values(), 30)])
def test_the_palette_suits_colour_blind_readers(matrix, colours, least):
    seen = ((np.array(list(map(getrgb, colours))) / 255) ** 2.2 @ np.transpose(matrix)).clip(0, 1) ** (1 / 2.2)
    assert min(deltaE_cie76(a, b) for a, b in combinations(rgb2lab(seen), 2)) > least


def test_anatomy_is_shown_with_right_front_and_head_at_the_top_left():
    mask = np.zeros((1, 8, 8, 8), np.uint8)
    mask[0, 0, -1, -1] = 1  # the toy's first axis runs to the left
    shown = planes(None, [segwright.Volume(mask, toy.AFFINE)], 100)
    assert [(plane.title, plane.masks[0][plane.fullest][0, 0]) for plane in shown] == [
        ("Axial", 1),
        ("Coronal", 1),
        ("Sagittal", 1),
    ]


def test_the_bootstrap_agrees_with_theory_and_leaves_absent_classes_out():
    scores = np.random.default_rng(0).normal(0.8, 0.1, (400, 3))
    scores[100:, 1] = scores[1:, 2] = np.nan
    (all_, some, one), _ = bootstrap(scores)
    for (low, high), values in ((all_, scores[:, 0]), (some, scores[:100, 1])):
        half = 1.96 * values.std() / len(values) ** 0.5
        assert (low, high) == pytest.approx((values.mean() - half, values.mean() + half), abs=half / 8)
    assert one is None


@pytest.mark.parametrize("kind", ["volumes", "regions", "one batch an epoch"])
def test_observers_change_no_weight(tmp_path, kind):
    data = (toy.volumes if kind == "volumes" else toy.pictures)(tmp_path / "data", 3, values=(1, 2))
    if kind == "regions":
        toy.describe(data, labels={"all": [1, 2], "core": 2}, regions_class_order=[1, 2])
    plain = train(data, tmp_path / "plain", **{"tensorboard.enabled": False})
    unit = "epoch" if "epoch" in kind else "step"
    settings = {
        "pictures": {"every": 3, "unit": unit, "kinds": KINDS},
        "gradient_monitor": {"enabled": True, "every": 2},
    }
    watched = train(data, tmp_path / "run", **settings)
    assert all(torch.equal(plain[name], watched[name]) for name in plain)
    assert not (tmp_path / "plain/tensorboard").exists()
    expected = {f"{split}-{k}-{step:06d}.png" for split in ("train", "validation") for k in KINDS for step in (3, 6)}
    assert {path.name for path in (tmp_path / "run/pictures").iterdir()} == expected
    board = events(tmp_path / "run/tensorboard/train")
    assert [event.step for event in board.Histograms("gradients/head")] == [1, 2, 4, 6]
    assert len(board.Tags()["histograms"]) == 4


def test_pictures_have_the_inputs_own_colours_and_the_users_palette(tmp_path):
    for index in range(3):
        mask = toy.blobs((32, 32), index)[1]
        toy.save(tmp_path / f"images/{index}.png", np.array([(200, 90, 160), (40, 20, 100), (250, 240, 10)])[mask])
        toy.save(tmp_path / f"labels/{index}.png", mask)
    train(tmp_path, tmp_path / "run", 1, pictures={"enabled": True, "palette": ["red", "#0000ff"]})
    pixels = np.array(Image.open(tmp_path / "run/pictures/validation-probability-000001.png")).reshape(-1, 3)
    for colour in ((200, 90, 160), (40, 20, 100), (255, 0, 0), (0, 0, 255)):
        assert (pixels == colour).all(1).sum() > 500, colour


def test_tensorboard_holds_the_history_with_the_splits_apart(toy_run):
    lines = [json.loads(line) for line in (toy_run / "log.jsonl").read_text().splitlines()]
    assert lines[-1]["device_bytes"] > 1e6
    assert (lines[-1]["seconds_left"], lines[-1]["epoch"]) == (0, toy.RUN_STEPS)
    training, validation = (events(toy_run / "tensorboard" / split) for split in ("train", "validation"))
    assert {"loss", "terms/dice", "lr", "data_seconds", "step_seconds", "device_bytes"} <= set(
        training.Tags()["scalars"]
    )
    assert [e.value for e in training.Scalars("loss")] == pytest.approx(
        [x["train"]["main"]["loss"] for x in lines], abs=1e-6
    )
    scores = [line["validation"]["pseudo_dice"] for line in lines if "validation" in line]
    assert [event.value for event in validation.Scalars("pseudo_dice")] == pytest.approx(scores)
    assert training.Tags()["images"] == validation.Tags()["images"] == ["probability", "tile"]


def test_steps_that_are_made_again_appear_once_and_observers_may_change(tmp_path, monkeypatch):
    def dying(self, loop, report):
        if loop.step == 2:
            self.save_state(loop)
        if loop.step == 5:
            raise KeyboardInterrupt

    data = toy.pictures(tmp_path / "data")
    with monkeypatch.context() as patch:
        patch.setattr(saving.Saver, "after_step", dying)
        with pytest.raises(KeyboardInterrupt):
            train(data, tmp_path / "run")
    for path in (tmp_path / "run/tensorboard/train").iterdir():  # files are read in the order of their names
        path.rename(path.with_name("events.out.tfevents.0"))
    train(data, tmp_path / "run", **{"pictures.enabled": True})
    assert [event.step for event in events(tmp_path / "run/tensorboard/train").Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert list((tmp_path / "run/pictures").iterdir())


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_a_bar_or_ten_lines(command, tmp_path, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    said = command("train", toy.pictures(tmp_path / "data"), "-o", tmp_path / "run", "--steps", 20, *toy.TINY_FLAGS).err
    assert ("━" in said) == ("\x1b" in said) == is_terminal
    assert is_terminal or said.count("  step ") == 10


@pytest.mark.integration
def test_a_notebook_gets_one_bar_and_one_picture(tmp_path):
    data, shown = toy.pictures(tmp_path / "data"), []
    settings = toy.TINY | {"pictures.notebook": True, "pictures.every": 5}
    code = f"import segwright; segwright.train({str(data)!r}, {str(tmp_path / 'run')!r}, steps=15, settings={settings})"
    manager, client = start_new_kernel(kernel_name="python3", cwd=tmp_path)
    try:
        reply = client.execute_interactive(
            f"import sys; assert sys.prefix == {sys.prefix!r}; {code}", output_hook=shown.append, timeout=120
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    new = [message["content"]["data"] for message in shown if message["msg_type"] == "display_data"]
    assert [next(iter(forms)) for forms in new] == ["text/html", "image/png"]
    updates = [
        message["content"]["data"]["text/plain"] for message in shown if message["msg_type"] == "update_display_data"
    ]
    assert "Step 15" in updates
    assert "100%" in updates[-1]


@pytest.mark.integration
def test_tensorboard_does_not_load_tensorflow(tmp_path):
    code = "import segwright, sys; segwright.train(*sys.argv[1:], steps=1); sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, toy.pictures(tmp_path / "data", 2), tmp_path / "run"], check=True)
    assert any((tmp_path / "run" / "tensorboard" / "train").iterdir())
