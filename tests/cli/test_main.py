import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import toy
from PIL import Image

import segwright


def test_plan_edit_train_predict_evaluate(command, tmp_path):
    data, plan, run, out = (
        toy.pictures(tmp_path / "my data", ending=".jpg"),
        *(tmp_path / n for n in ("p.yaml", "r", "o")),
    )
    for _ in range(2):
        assert command("plan", data, "-o", plan, "--steps", 60).status == 0
    plan.write_text(plan.read_text().replace("  lr: ", "  lr: 0.015 # was "))
    assert "would be lost" in command("plan", data, "-o", plan).err

    trained = command("train", data, "-o", run, "--steps", 60, "--config", plan, "--set", "batch=3")
    assert trained.status == 0
    assert re.search(r"50% .* left .*step 30", trained.err)
    recorded = json.loads((run / "run.json").read_text())["plan"]
    assert (recorded["optimizer"]["lr"], recorded["batch"]) == (0.015, 3)

    assert command("predict", run, data / "images", "-o", out, "--checkpoint", "best", "--tta", "mirror").status == 0
    assert sorted(path.name for path in out.glob("[!.]*")) == [f"case{i}.png" for i in range(5)]
    scored = command("evaluate", out, data / "labels", "--json", tmp_path / "s.json", "--spacing", "0.5,0.5")
    dice = json.loads((tmp_path / "s.json").read_text())["mean"]["dice"]
    assert dice > 0.85
    assert re.search(rf"case4 +255.*HD95 \(mm\).*mean +{dice:.4f}", scored.out, re.DOTALL)


@pytest.mark.parametrize(
    ("harm", "options", "message"),
    [
        (lambda data: shutil.rmtree(data), [], "is not a folder"),
        (lambda data: (data / "images/case2.png").unlink(), [], "no image for case2.png"),
        (lambda data: toy.save(data / "labels/case2.png", np.ones((9, 9))), [], "case2.png: has shape 9 x 9"),
        (lambda data: toy.save(data / "labels/case2.png", np.ones((48, 40))), [], "case2.png: has shape 48 x 40"),
        (lambda data: (data / "images/case2.png").write_text("no"), [], "case2.png: cannot be read"),
        (None, ["--set", "bach=2"], "Did you mean 'batch'"),
        (None, ["--set", "batch"], "KEY=VALUE"),
        (None, ["--config", "absent.yaml"], "absent.yaml"),
        (None, ["--time", "1m"], "Both"),
        (None, ["--fold", "7"], "no fold 7"),
        (None, ["--fold", "x"], "fold is 'x'"),
        (None, ["--seed", "-1"], "seed"),
        (None, ["--task", "paint"], "'paint'"),
        (None, ["--device", "cuda:99"], "no device cuda:99"),
    ],
)
def test_wrong_input_gets_status_2_one_message_and_no_run(command, tmp_path, harm, options, message):
    data = toy.pictures(tmp_path / "data")
    if harm:
        harm(data)
    result = command("train", data, "-o", tmp_path / "run", "--steps", 2, *options)
    assert result.status == 2
    assert len(result.err.splitlines()) == 1
    assert message in result.err
    assert not (tmp_path / "run").exists()


def test_one_bad_file_costs_only_its_own_mask(command, toy_run, toy_data, tmp_path):
    inputs = shutil.copytree(toy_data / "images", tmp_path / "in")
    (inputs / "case0.nii.gz").write_text("no")
    (inputs / "case1.nii.gz").rename(inputs / "ct_0000.nii.gz")
    result = command("predict", toy_run, inputs, "-o", tmp_path / "out")
    assert result.status == 2
    assert re.search(r"1 of 6 cases failed.*case0\.nii\.gz", result.err, re.DOTALL)
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 5
    np.testing.assert_array_equal(nib.load(tmp_path / "out" / "ct.nii.gz").affine, toy.AFFINE)


@pytest.mark.parametrize("folder", ["images", "labels", "labelsTs"])
def test_predictions_overwrite_neither_inputs_nor_labels(command, toy_run, toy_data, tmp_path, folder):
    data = shutil.copytree(toy_data, tmp_path / "data")
    shutil.copytree(data / "labels", data / "labelsTs")
    before = (data / folder / "case0.nii.gz").read_bytes()
    result = command("predict", toy_run, data / "images", "-o", data / folder)
    assert (result.status, "overwrite" in result.err) == (2, True)
    assert (data / folder / "case0.nii.gz").read_bytes() == before


@pytest.mark.parametrize("ending", [".nii.gz", ".png", ".tif", ".ome.tif"])
def test_predictions_replace_only_their_own_kind(command, tmp_path, ending):
    sample = Path(__file__).parents[1] / "samples" / "format-1"
    pixels = segwright.read(sample / "data" / "images" / "case0.png").array[0]
    image, mask = (toy.save(tmp_path / folder / f"a{ending}", pixels) for folder in ("in", "out"))
    before = mask.read_bytes()
    result = command("predict", sample / "run", image, "-o", mask.parent)
    assert (result.status, mask.read_bytes()) == (2, before)
    assert "not a mask that Segwright wrote" in result.err
    mask.unlink()
    assert [command("predict", sample / "run", image, "-o", mask.parent).status for _ in range(2)] == [0, 0]


def test_slips_in_predict_get_their_remedy(command, toy_run, toy_data, tmp_path):
    assert "Give a folder" in command("predict", toy_run, toy_data / "images", "-o", tmp_path / "out.png").err
    assert f"Did you mean {toy_data / 'images'}" in command("predict", toy_run, toy_data, "-o", tmp_path).err
    run = shutil.copytree(toy_run, tmp_path / "run")
    shutil.copy(run / "checkpoints/final.safetensors", run / "checkpoints/final-150.safetensors")
    (run / "checkpoints/final.safetensors").write_text("cut short")
    assert "--checkpoint latest" in command("predict", run, toy_data, "-o", tmp_path, "--checkpoint", "final").err
    assert command("predict", run, toy_data / "images", "-o", tmp_path / "o", "--checkpoint", "final-150").status == 0


@pytest.mark.integration
def test_the_demo_scores_a_slab_that_it_did_not_see(command, tmp_path):
    result = command("demo", "-o", tmp_path, "--time", "1s")
    assert result.status == 0
    assert float(re.search(r"mean +([\d.]+)", result.out)[1]) > 0.6
    assert Image.open(re.search(r"Picture: (.*)", result.out)[1]).width > 500
    record = json.loads((tmp_path / "run.json").read_text())
    (mask,) = (path for path in (tmp_path / "predictions").glob("[!.]*") if path.name != "volumes.csv")
    assert mask.name.removesuffix(".nii.gz") not in record["train"] + record["validation"]


def test_help_and_version_do_not_import_torch():
    for option, expected in (("--help", "evaluate"), ("--version", segwright.__version__)):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "segwright", option], capture_output=True, text=True
        )
        assert expected in done.stdout
        assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
