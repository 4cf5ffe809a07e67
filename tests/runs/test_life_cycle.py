"""Images, texts and pre-training share one life cycle: methods, resuming, a larger budget, and failures."""

import errno
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import toy

import segwright
from segwright.plugins import list_plugins
from segwright.reports.history import read_history
from segwright.runs.saving import Saver
from segwright.storage.checkpoint import read_checkpoint

SAMPLES = Path(__file__).parents[1] / "samples" / "kinds-1"
STEPS = 8
PLAIN = {"precision": "fp32", "tensorboard.enabled": False, "batch": 2}
ENCODER = {"network": "unet", "unet.widths": [4, 8], "transformer.token_2d": 8, "transformer.size_2d": [16, 16]}
PACKAGE = """
from dataclasses import replace

import segwright


class Double(segwright.Method):
    def applied(self, setup):
        def criterion(outputs, batch):
            return {name: replace(term, weight=2.0) for name, term in setup.criterion(outputs, batch).items()}

        return replace(setup, criterion=criterion)
"""
METHODS = {
    "ema": {"ema.decay": 0.9},
    "swa": {"swa.start": 0.3, "swa.period": 2, "swa.refresh_batches": 2},
    "plateau": {"plateau.patience": 1, "plateau.delta": 9},
    "early-stopping": {"early_stopping.patience": 6, "early_stopping.delta": 9},
    "double": {},
}


@dataclass
class Kind:
    name: str
    data: Path

    def train(self, run, steps=STEPS, methods=(), **settings):
        options = {"steps": steps, "methods": methods, "quiet": True}
        if self.name == "pre-training":
            segwright.pretrain(self.data, run, settings=PLAIN | ENCODER | settings, **options)
        elif self.name == "texts":
            settings = PLAIN | {"field": "note", "target": "kind"} | settings
            segwright.train(self.data, run, init=SAMPLES / "encoder", settings=settings, **options)
        else:
            settings = PLAIN | toy.TINY | {"report.private": True, "validation.batches": 1} | settings
            segwright.train(self.data, run, settings=settings, **options)
        return self.folder(run)

    def folder(self, run):
        return run / "stages" / "1" if self.name == "pre-training" else run


@pytest.fixture(scope="module", params=["images", "texts", "pre-training"])
def kind(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("life")
    pictures = toy.pictures(root / "pictures", 3, (24, 24))
    (root / "stages.yaml").write_text("stages: [{name: flat, data: pictures}]")
    data = {"images": pictures, "texts": SAMPLES / "notes.jsonl", "pre-training": root / "stages.yaml"}
    return Kind(request.param, data[request.param])


@pytest.fixture(scope="module")
def plain(kind, tmp_path_factory):
    """A finished run without methods. Tests must not change it."""
    run = tmp_path_factory.mktemp("plain") / "run"
    kind.train(run)
    return run


@pytest.fixture
def package(tmp_path, monkeypatch):
    toy.touch(tmp_path, "site/doubling-1.dist-info/METADATA")
    (tmp_path / "site/doubling-1.dist-info/METADATA").write_text("Name: doubling\nVersion: 1\n")
    (tmp_path / "site/doubling-1.dist-info/entry_points.txt").write_text(
        "[segwright.methods]\ndouble = doubling:Double"
    )
    (tmp_path / "site/doubling.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    list_plugins.cache_clear()
    yield
    list_plugins.cache_clear()
    sys.modules.pop("doubling", None)


def weights(folder, name="final"):
    tensors = read_checkpoint(folder / "checkpoints" / f"{name}.safetensors").group("model")
    return torch.cat([tensors[key].flatten() for key in sorted(tensors)])


def fail_after_step_5(patch, error):
    def after_step(self, loop, report):
        if loop.step == 5:
            self.save_state(loop)
            raise error

    patch.setattr(Saver, "after_step", after_step)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_acts_resumes_to_the_same_bits_and_takes_a_larger_budget(
    kind, plain, package, tmp_path, monkeypatch, method
):
    options = {"methods": [method], **METHODS[method]}
    whole = kind.train(tmp_path / "whole", **options)
    assert not torch.equal(weights(whole), weights(kind.folder(plain)))

    with monkeypatch.context() as patch:
        fail_after_step_5(patch, OSError(errno.ENOSPC, "No space left on device"))
        with pytest.raises(OSError, match=r"Free some space.*the same command resumes"):
            kind.train(tmp_path / "broken", **options)
    resumed = kind.train(tmp_path / "broken", **options)
    assert torch.equal(weights(resumed), weights(whole))

    last_step = read_history(resumed / "log.jsonl")[-1]["step"]
    assert (last_step < STEPS) == (method == "early-stopping")
    kind.train(tmp_path / "broken", STEPS + 2, **options)
    assert read_history(resumed / "log.jsonl")[-1]["step"] == STEPS + 2
    assert torch.equal(weights(resumed, f"final-{last_step}"), weights(whole))


def test_observers_change_no_weight_and_may_join_a_resumed_run(kind, plain, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_after_step_5(patch, torch.OutOfMemoryError())
        with pytest.raises(RuntimeError, match=r"ran out of memory.*batch"):
            kind.train(tmp_path / "run")
    folder = kind.train(tmp_path / "run", methods=["gradient-monitor", "tensorboard"], **{"gradient_monitor.every": 2})
    assert torch.equal(weights(folder), weights(kind.folder(plain)))
    assert all(read_history(folder / "log.jsonl")[-1]["gradients"].values())
    assert any((folder / "tensorboard" / "train").iterdir())


def test_a_finished_run_stays_as_it_is_and_refuses_less_or_other_methods(kind, plain, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    kind.train(run)
    with pytest.raises(segwright.InputError, match=f"has had {STEPS} steps.*give a larger budget"):
        kind.train(run, STEPS - 1)
    with pytest.raises(segwright.InputError, match="give another folder"):
        kind.train(run, STEPS + 1, ["ema"])
    assert torch.equal(weights(kind.folder(run)), weights(kind.folder(plain)))


@pytest.mark.parametrize("method", ["mixup", "deep-supervision", "dendrites", "pictures"])
def test_a_method_that_needs_labelled_images_is_refused(kind, tmp_path, method):
    if kind.name == "images":
        return
    with pytest.raises(segwright.InputError, match=f"^{method} cannot be used for .* These can be used: plateau"):
        kind.train(tmp_path / "run", methods=[method])
    assert not (tmp_path / "run").exists()


def test_stored_runs_of_texts_and_of_pre_training_take_a_larger_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "kinds"))
    settings = json.loads(Path("texts/texts.json").read_text())["settings"]
    for steps in (5, 7):
        segwright.train("notes.jsonl", "texts", steps=steps, init="encoder", settings=settings, quiet=True)
        assert read_history(Path("texts/log.jsonl"))[-1]["step"] == steps
    stored = json.loads(Path("encoder/pretraining.json").read_text())["stages"][-1]["budget"]["steps"]
    for steps in (stored, stored + 2):
        segwright.pretrain("stages.yaml", "encoder", steps=steps, quiet=True)
        assert read_history(Path("encoder/stages/2/log.jsonl"))[-1]["step"] == steps
