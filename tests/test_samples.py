"""What an earlier release stored still opens, whole. Never regenerate a sample: add one for each new format."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import segwright
from segwright.planning.plan import Plan
from segwright.storage.checkpoint import read_checkpoint

STORED = Path(__file__).parent / "samples"
SAMPLES = sorted(STORED.glob("format-*"))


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


@pytest.fixture
def kinds(tmp_path, monkeypatch):
    """A run of each kind, and what else users keep. `expected.json` has what each model gave when it was stored."""
    monkeypatch.chdir(shutil.copytree(STORED / "kinds-1", tmp_path / "kinds"))
    return json.loads(Path("expected.json").read_text())


def essence(model, given):
    found = segwright.load(model).predict(given)
    if isinstance(found, segwright.Volume):
        return np.bincount(found.array.flatten()).tolist()
    if "boxes" in found:
        return [found["boxes"][0][key] for key in ("score", "x0", "y0", "x1", "y1")]
    return [found["count"]] if "count" in found else list(found["probabilities"].values())


def test_each_kind_of_model_gives_what_it_gave(kinds):
    for model, (given, expected) in kinds.items():
        if model.endswith(".onnx") and not find_spec("onnxruntime"):
            continue
        assert essence(model, given) == pytest.approx(expected, rel=0.02), model


@pytest.mark.parametrize("name", ["methods", "searched", "grown", "instances", "count", "detect", "classify"])
def test_each_kind_of_run_goes_on(kinds, name):
    record, latest = json.loads(Path(name, "run.json").read_text()), Path(name, "checkpoints/latest.safetensors")
    steps = read_checkpoint(latest).record["step"] + 3
    segwright.train(record["data_folder"], name, steps=steps, settings=record["settings"], quiet=True)
    assert read_checkpoint(latest).record["step"] == steps


def test_stored_cells_and_a_stored_encoder_serve_new_runs(kinds):
    settings = {"patch": 16, "network.widths": [4, 4, 4]}
    segwright.train("pictures", "again", steps=1, config="searched/architecture.json", settings=settings, quiet=True)
    assert segwright.load("again").preprocessor.plan.cells == segwright.load("searched").preprocessor.plan.cells
    with Path("stages.yaml").open("a") as file:
        file.write("- {name: more, data: cells}\n")
    before = json.loads(Path("encoder/stages.json").read_text())["after"]
    after = segwright.pretrain("stages.yaml", "encoder", steps=2, quiet=True)["after"]
    assert after == before | {"more": after["more"]}


def test_a_vocabulary_is_learnt_as_the_stored_one_was(kinds):
    Path("notes.yaml").write_text(Path("stages.yaml").read_text().split("- {name: flat")[0])
    segwright.pretrain("notes.yaml", "again", steps=2, quiet=True)
    tokenizers = [json.loads(Path(name, "pretraining.json").read_text())["tokenizer"] for name in ("encoder", "again")]
    old, new = (json.loads(tokenizer)["model"] for tokenizer in tokenizers)
    assert (new["vocab"], new["merges"]) == (old["vocab"], old["merges"])


def test_each_sample_is_opened_by_the_tests_that_a_plain_install_runs():
    sources = "".join(path.read_text() for path in STORED.parent.glob("test_samples*.py"))
    assert [path.name for path in STORED.iterdir() if path not in SAMPLES and path.name not in sources] == []


def test_a_stored_table_is_scored_and_stored_blocks_are_resumed(kinds, command):
    assert segwright.evaluate("detect/validation", "boxes")["mean"] == pytest.approx(
        json.loads(Path("detect/validation.json").read_text())["mean"], abs=1e-3
    )
    (job,) = Path("blocks").rglob("job.json")
    assert command("predict", "methods", "large.tif", "-o", "blocks", "--set", "block=16,16").status == 0
    assert not job.exists()
    whole = segwright.load("methods").predict("large.tif").array
    assert (segwright.read("blocks/large.tif").array == whole).mean() > 0.99


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("methods/run.json", "train pictures -o methods --steps 99"),
        ("methods/plan.yaml", "train pictures -o new --config methods/plan.yaml --steps 1"),
        ("methods/checkpoints/final.safetensors", "predict methods pictures/images -o new"),
        ("searched/architecture.json", "train pictures -o new --config searched/architecture.json --steps 1"),
        ("encoder/pretraining.json", "pretrain stages.yaml -o encoder --steps 2"),
        ("detect/validation/predicted.json", "evaluate detect/validation boxes"),
        ("blocks/**/job.json", "predict methods large.tif -o blocks --set block=16,16"),
        ("exports/grown.safetensors", "predict exports/grown.safetensors pictures/images -o new"),
        ("exports/methods.onnx", "predict exports/methods.onnx pictures/images -o new"),
    ],
)
def test_a_newer_format_is_refused(kinds, command, file, words):
    if file.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    (path,) = Path().glob(file)
    path.write_bytes(re.sub(rb'(format[\\"]*: )1', rb"\g<1>9", path.read_bytes(), count=1))
    result = command(*words.split())
    assert (result.status, "has format 9, but this release reads up to" in result.err) == (2, True), result.err
