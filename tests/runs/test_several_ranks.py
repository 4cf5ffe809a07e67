"""Whole runs on two real processes."""

import json
import re
import subprocess
import sys
import time

import psutil
import pytest
import torch
import toy

from segwright.storage.checkpoint import read_checkpoint

pytestmark = pytest.mark.integration

SETTINGS = ["batch=3", "patch=16", "network.widths=4,8,8", "optimizer.name=sgd", "optimizer.lr=0.01", "precision=fp32"]
SETTINGS += ["swa.start=0.5", "swa.period=1", "swa.refresh_batches=2", "plateau.patience=1", "plateau.delta=9"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


@pytest.fixture
def arguments(tmp_path):
    """Three samples, so the ranks' shares are unequal, and labels that leave a class out."""
    data = toy.pictures(tmp_path / "data", values=(1, 2))
    for index in (1, 2):
        toy.save(data / f"labels/case{index}.png", toy.blobs((40, 48), index)[1] == 1)
    (data / "annotated.json").write_text('{"case1": [1], "case2": [1]}')
    return ["train", str(data), "--with", "mixup,cutmix,swa,plateau", *(f"--set={setting}" for setting in SETTINGS)]


def history(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def test_two_ranks_under_torchrun_train_as_one_process(command, arguments, tmp_path):
    assert command(*arguments, "--steps", 6, "-o", tmp_path / "one").status == 0
    ended = subprocess.run(
        [*TORCHRUN, "-m", "segwright", *arguments, "--steps", "6", "-o", tmp_path / "two"],
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert ended.returncode == 0, ended.stderr
    assert (ended.stderr.count("Plan: "), ended.stdout.count("Report: ")) == (1, 1)
    for one, two in zip(history(tmp_path / "one"), history(tmp_path / "two"), strict=True):
        for key in ("terms", "gradient_norm", "lr"):
            assert two["train"]["main"][key] == pytest.approx(one["train"]["main"][key], rel=1e-3)
        assert two["validation"]["loss"] == pytest.approx(one["validation"]["loss"], rel=1e-3)
    one, two = (read_checkpoint(tmp_path / run / "checkpoints/final.safetensors").tensors for run in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_rank_that_dies_ends_the_other_and_one_process_resumes(command, arguments, tmp_path, victim):
    run = tmp_path / "run"
    words = [sys.executable, "-m", "segwright", *arguments, "-o", run, "--device", "cpu:0,1", "--steps", "9000"]
    with psutil.Popen(words, stderr=subprocess.PIPE, text=True) as first:
        while first.poll() is None and not (run / "checkpoints/latest.safetensors").exists():
            time.sleep(0.1)
        [first, *first.children()][victim].kill()
        said = first.communicate(timeout=60)[1]  # which ends when both have closed it
    assert "Another rank has ended" in said
    assert "Traceback" not in said
    step = read_checkpoint(run / "checkpoints/latest.safetensors").record["step"]
    assert command(*arguments, "-o", run, "--steps", step + 2).status == 0
    assert history(run)[-1]["step"] == step + 2


@pytest.mark.slow
def test_a_refusal_ends_all_ranks_with_one_message(arguments, tmp_path):
    words = [
        sys.executable,
        "-m",
        "segwright",
        *arguments[:2],
        "-o",
        tmp_path / "run",
        "--device",
        "cpu:0,1",
        "--set=batch=1",
    ]
    ended = subprocess.run(words, capture_output=True, text=True, timeout=100, check=False)
    assert (ended.returncode, ended.stderr.count("Error: ")) == (2, 1)
    assert "cannot be shared among 2 ranks" in ended.stderr


@pytest.mark.slow
def test_a_script_with_its_own_module_trains_one_model_twice(tmp_path):
    """Each rank makes other random weights. Then a cross-validation stops early on both."""
    data = toy.pictures(tmp_path / "data", 2)
    (tmp_path / "script.py").write_text(
        "import os, sys, torch, segwright\n"
        "torch.manual_seed(int(os.environ['RANK']))\n"
        "data, network = sys.argv[1], torch.nn.Conv2d(1, 2, 3, padding=1)\n"
        "one = segwright.train(data, data + '/own', steps=2, network=network).ensemble.weights[0]()\n"
        "settings = {'early_stopping.patience': 2, 'early_stopping.delta': 9}\n"
        "segwright.train(data, data + '/cv', steps=20, fold='cv', methods='early-stopping', settings=settings)\n"
        "print('weights', one['weight'].sum().item())\n"
    )
    ended = subprocess.run(
        [*TORCHRUN, tmp_path / "script.py", data], capture_output=True, text=True, timeout=200, check=False
    )
    assert ended.returncode == 0, ended.stderr
    first, second = re.findall(r"weights (-?[\d.]+)", ended.stdout)
    assert first == second
    assert [history(data / f"cv/fold_{fold}")[-1]["step"] for fold in (0, 1)] == [3, 3]
