"""What an earlier release stored still opens, whole. Never regenerate a sample: add one for each new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import segwright
from segwright.planning.plan import Plan
from segwright.storage.checkpoint import read_checkpoint

SAMPLES = sorted((Path(__file__).parent / "samples").iterdir())


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


@pytest.mark.parametrize("checkpoint", ["final", "best", "latest"])
def test_a_stored_model_gives_its_stored_mask(sample, checkpoint):
    (stored,) = (sample / "run" / "validation").iterdir()
    mask = segwright.load(sample / "run", checkpoint=checkpoint).predict(sample / "data" / "images" / stored.name)
    assert len(np.unique(mask.array)) == 3
    assert (mask.array == segwright.read(stored).array).mean() > 0.995


def test_a_stored_run_goes_on(sample):
    run = sample / "run"
    record, log = json.loads((run / "run.json").read_text()), (run / "log.jsonl").read_text()
    steps = json.loads(log.splitlines()[-1])["step"] + 3
    segwright.train(sample / "data", run, steps=steps, settings=record["settings"], quiet=True)
    assert (run / "log.jsonl").read_text().startswith(log)
    assert (
        read_checkpoint(run / "checkpoints" / "latest.safetensors").tensors["optimizer/main/count/head.bias"] == steps
    )


def test_a_stored_plan_means_the_same(sample):
    segwright.train(sample / "data", sample / "again", steps=1, config=sample / "run" / "plan.yaml", quiet=True)
    plans = [json.loads((sample / name / "run.json").read_text())["plan"] for name in ("run", "again")]
    assert Plan.model_validate(plans[0]) == Plan.model_validate(plans[1])
