"""Search and growth through whole runs."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import toy
from torch import nn

import segwright
from segwright import InputError
from segwright.runs import saving
from segwright.runs.job import Job
from segwright.runs.opening import open_source
from segwright.runs.preparation import prepare
from segwright.storage.checkpoint import read_checkpoint

QUICK = {"network.widths": [8, 8, 8], "patch": 16, "batch": 2, "validation.times": 6, "validation.batches": 2}
QUICK |= {"tensorboard.enabled": False, "report.private": True}
OWN = {"search": {"search.nodes": 2}, "dendrites": {"dendrites.monitor": "loss"}}
CHANGES_AT = {"search": 18, "dendrites": 20}


@pytest.fixture(scope="module")
def data(make_once):
    return make_once("restructuring/data", lambda path: toy.pictures(path, 5, (24, 24)))


@pytest.fixture(scope="module", params=OWN)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def run(make_once, data, name):
    return make_once(f"restructuring/{name}", lambda path: trained(data, path, name))


def trained(data, run, name, *more, steps=60, settings=(), **options):
    settings = QUICK | OWN[name] | dict(settings)
    segwright.train(data, run, steps=steps, methods=[name, *more], settings=settings, quiet=True, **options)
    return final(run)


def final(run):
    return read_checkpoint(run / "checkpoints/final.safetensors")


def events(run):
    return [
        text for line in (run / "log.jsonl").read_text().splitlines() for text in json.loads(line).get("events", ())
    ]


def test_the_saved_network_has_changed_and_predicts(data, run, name, command, tmp_path):
    stored, page = final(run), (run / "report.html").read_text()
    assert any(key.startswith("model/dendrites.") for key in stored.tensors) == (name == "dendrites")
    assert not any("alphas" in key for key in stored.tensors)
    assert events(run)[0].startswith(f"Step {CHANGES_AT[name]}: ")
    assert ("Entropy of the search" in page, "Up cell" in page) == (name == "search",) * 2
    assert "How the network changed" in page
    assert command("predict", run, data / "images", "-o", tmp_path, "--memory", "20GB").status == 0
    assert segwright.evaluate(tmp_path, data)["mean"]["dice"] > 0.8


@pytest.mark.parametrize("offset", [-5, 0, 1])
def test_a_kill_before_at_and_after_the_change_resumes_to_the_same_bits(data, run, name, tmp_path, monkeypatch, offset):
    def dying(self, loop, report):
        if loop.step == CHANGES_AT[name] + offset:
            self.save_state(loop)
        if loop.step == CHANGES_AT[name] + 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(saving.Saver, "after_step", dying)
        with pytest.raises(KeyboardInterrupt):
            trained(data, tmp_path, name)
    assert segwright.load(tmp_path).predict(data / "images/case0.png").shape == (24, 24)
    torch.testing.assert_close(trained(data, tmp_path, name).tensors, final(run).tensors, rtol=0, atol=0)
    assert events(tmp_path) == events(run)


def test_a_finished_run_can_be_given_more(data, run, name, tmp_path):
    before = final(run).record["structure"]
    after = trained(data, shutil.copytree(run, tmp_path / "run"), name, steps=90).record
    assert after["step"] > 60
    assert after["structure"].get("cells") == before.get("cells")


def test_it_fine_tunes_on_other_classes(run, name, tmp_path):
    other = toy.pictures(tmp_path / "data", 3, (24, 24), values=(1, 2))
    segwright.train(other, tmp_path / "run", steps=2, init=run, quiet=True)
    found = json.loads((tmp_path / "run/init.json").read_text())
    assert (found["missing"], sorted(found["reshaped"])) == ([], ["head.bias", "head.weight"])
    assert all("on-head" in key for key in found["unexpected"])


@pytest.mark.slow
def test_found_cells_serve_volumes_and_can_grow(data, toy_data, tmp_path):
    cells = trained(data, tmp_path / "first", "search", settings={"search.share": 0}).record["structure"]["cells"]
    assert "random" in events(tmp_path / "first")[0]
    options = {"config": tmp_path / "first/architecture.json", "settings": {"patch": 8, "network.strides": STRIDES}}
    stored = trained(toy_data, tmp_path / "second", "dendrites", **options)
    assert stored.record["plan"]["cells"] == cells
    assert stored.tensors["model/head.weight"].ndim == 5


STRIDES = [[1, 1, 1], [2, 2, 2], [2, 2, 2]]


@pytest.mark.slow
def test_two_ranks_end_with_identical_weights(data, tmp_path):
    """Each saves its own, from its own random start."""
    (tmp_path / "script.py").write_text(f"""
import os, torch, segwright
from safetensors.torch import save_file

class Keep(segwright.Plugin):
    def finish(self, loop):
        weights = {{key: value.contiguous() for key, value in loop.model.state_dict().items()}}
        save_file(weights, f"{{name}}-{{os.environ['RANK']}}.safetensors", {{"edits": str(len(loop.edits))}})

for name, own in {OWN}.items():
    segwright.train({str(data)!r}, name, steps=60, methods=name, settings={QUICK} | own, plugins=[Keep()])
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "script.py"]
    ended = subprocess.run(torchrun, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert ended.returncode == 0, ended.stderr
    for name in OWN:
        assert len({(tmp_path / f"{name}-{rank}.safetensors").read_bytes() for rank in (0, 1)}) == 1
        assert final(tmp_path / name).record["structure"]


def test_it_combines_with_the_other_methods(data, name, tmp_path):
    more = ["mixup", "cutmix", "plateau", "gradient-monitor"]
    more += ["swa"] if name == "search" else ["deep-supervision"]
    settings = {"gradient_monitor.every": 7, "mixup.previews": 2}
    settings |= {"gradient_monitor.layers": "down.0.edges.down-2-from-0.5.1.conv"} if name == "search" else {}
    stored = trained(data, tmp_path, name, *more, settings=settings)
    assert stored.record["structure"]
    assert json.loads((tmp_path / "validation.json").read_text())["mean"]["dice"] > 0.5


@pytest.mark.parametrize(
    "pair",
    [
        *(("search", other) for other in ("dendrites", "early-stopping", "deep-supervision", "auxiliary-outputs")),
        *(("dendrites", other) for other in ("early-stopping", "swa", "ema")),
    ],
)
def test_what_cannot_go_together_is_refused_by_name(data, tmp_path, pair):
    with pytest.raises(InputError, match=" and ".join(pair)):
        trained(data, tmp_path, *pair)


@pytest.mark.parametrize(("flag", "budget"), [("--steps", "59"), ("--time", "0.1s")])
def test_too_short_a_budget_is_refused_with_one_that_does(data, name, command, tmp_path, flag, budget):
    refused = command("train", data, "-o", tmp_path / "run", "--with", name, flag, budget)
    assert (refused.status, (tmp_path / "run").exists()) == (2, False)
    least = re.search(rf"too short for {name}. The least that would do is {flag} (\w+)", refused.err)[1]
    assert command("plan", data, "-o", tmp_path / "plan.yaml", "--with", name, flag, least).status == 0


def test_a_users_own_network_grows_with_the_fold_all(data, tmp_path):
    def network(channels, outputs):
        block = nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        return nn.Sequential(block, nn.Conv2d(8, outputs, 1))

    stored = trained(data, tmp_path, "dendrites", network=network, fold="all")
    assert [site["name"] for site in stored.record["structure"]["grown"]] == ["0", "1"]
    record = json.loads((tmp_path / "run.json").read_text())
    assert (len(record["train"]), len({*record["validation"]} - {*record["train"]})) == (4, 1)
    assert "come from training cases" not in (tmp_path / "report.html").read_text()
    (mask,) = (tmp_path / "validation").glob("*.png")
    again = segwright.load(tmp_path, network=network).predict(data / "images" / mask.name)
    assert (again.array == segwright.read(mask).array).all()


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_a_module_that_keeps_a_computed_weight_trains_and_grows(data, tmp_path):
    network = nn.Sequential(nn.utils.weight_norm(nn.Conv2d(1, 8, 3, padding=1)), nn.ReLU(), nn.Conv2d(8, 2, 1))
    stored = trained(data, tmp_path, "dendrites", network=network)
    assert [site["name"] for site in stored.record["structure"]["grown"]] == ["0", "2"]
    segwright.load(tmp_path, network=network).predict(next((data / "images").iterdir()))


def test_the_mobile_network_grows_at_half_resolution(tmp_path):
    data = toy.pictures(tmp_path / "data", 5, (48, 48))
    blocks = {"dendrites.modules": ["InvertedResidual", "decoder", "up", "head"]}
    trained(data, tmp_path / "run", "dendrites", settings=blocks | {"network.mobile": True, "input_scale": 0.5})
    assert final(tmp_path / "run").record["plan"]["target_spacing"] == [2, 2]
    assert json.loads((tmp_path / "run/validation.json").read_text())["mean"]["dice"] > 0.8


def cells_of(down, up):
    return {"cells.down": [[[down, 0], ["conv", 1]]], "cells.up": [[[up, 0], ["conv", 1]]]}


def with_dendrites(**counts):
    return {"grown": [{"name": name, "channels": channels, "count": n} for name, (channels, n) in counts.items()]}


@pytest.mark.parametrize(
    "structures",
    [
        ({}, with_dendrites(head=(2, 2)), with_dendrites(head=(2, 1))),
        (cells_of("max-pool", "identity"), cells_of("dilated", "separable") | with_dendrites(head=(2, 1))),
    ],
)
def test_models_that_differ_only_in_structure_are_one_ensemble(data, tmp_path, structures):
    runs, image = [tmp_path / str(n) for n in range(len(structures))], data / "images/case0.png"
    for seed, (run, structure) in enumerate(zip(runs, structures, strict=True)):
        settings = QUICK | structure | {"precision": "fp32"}
        segwright.train(data, run, steps=3, seed=seed, settings=settings, quiet=True)
    mean = sum(segwright.load(run).details(image).probabilities.array for run in runs) / len(runs)
    for model in (runs, segwright.export(runs, tmp_path / "all.safetensors", quiet=True)):
        found = segwright.load(model).details(image, uncertainty=True)
        assert found.probabilities.array == pytest.approx(mean, abs=1e-5)
    segwright.train(data, tmp_path / "more", steps=1, init=tmp_path / "all.safetensors", quiet=True)
    assert json.loads((tmp_path / "more/init.json").read_text())["missing"] == []


@pytest.mark.slow
def test_folds_of_objects_find_their_own_cells_and_predict_together(tmp_path):
    data, run = toy.cell_pictures(tmp_path / "data", 3), tmp_path / "run"
    settings = QUICK | OWN["search"] | {"precision": "fp32"}
    segwright.train(data, run, steps=60, fold="cv", task="instances", methods="search", settings=settings, quiet=True)
    assert len({(run / f"fold_{n}/architecture.json").read_text() for n in (0, 1)}) == 2
    graph = segwright.export(run, tmp_path / "folds.onnx", quiet=True)
    ours, theirs = (segwright.load(m).details(data / "images/case0.png").probabilities.array for m in (run, graph))
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_only_the_heads_dendrites_go_when_the_outputs_change(tmp_path):
    """A counting model's head has two channels of its three outputs, and here a hidden layer has three."""
    dots = toy.dot_pictures(tmp_path / "dots", 3)
    settings = QUICK | {"network.widths": [3, 8, 8]} | with_dendrites(head=(2, 1), **{"encoder.0.0": (3, 1)})
    segwright.train(dots, tmp_path / "count", steps=1, settings=settings, quiet=True)
    masks = toy.pictures(tmp_path / "masks", 3, (24, 24), values=(1, 2, 3))
    for data, kept in ((masks, ["encoder.0.0"]), (dots, ["head", "encoder.0.0"])):
        model = segwright.train(data, data / "run", steps=1, init=tmp_path / "count", quiet=True)
        assert [site.name for site in model.preprocessor.plan.grown] == kept


@pytest.mark.parametrize(("methods", "cost"), [((), 1), (["search"], 5), (["dendrites"], 3)])
def test_time_is_kept_to_score_the_network_that_the_run_may_end_with(data, methods, cost):
    job = Job.create(data, duration="10m", methods=methods, settings=QUICK)
    assert prepare(open_source(job)).planned.plan.final_cost_factor == cost
