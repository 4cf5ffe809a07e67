"""Pre-training from the config to fine-tuning."""

import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy
import yaml

import segwright
from segwright.engine.budget import pace_by_steps
from segwright.engine.loop import Loop
from segwright.interop.hub import load_vit_weights, read_vit_settings
from segwright.networks.transformer import Transformer, TransformerConfig
from segwright.pretraining import sources
from segwright.pretraining.config import open_sources, read_config
from segwright.pretraining.stage import StageGroup
from segwright.pretraining.store import Store
from segwright.reports.history import History, read_history
from segwright.runs.job import Job
from segwright.storage.checkpoint import read_checkpoint
from segwright.training.setup import make_phase

STAGES = [
    {"name": "notes", "data": "notes.jsonl", "field": "note"},
    {"name": "flat", "data": "flat"},
    {"name": "deep", "data": "deep"},
]
SMALL = {
    "transformer": {
        "width": 32,
        "token_2d": 8,
        "size_2d": [32, 32],
        "token_3d": 4,
        "size_3d": [16, 16, 16],
        "words": 12,
        "stochastic_depth": 0.1,
    },
    "decoder": {"width": 16},
    "batch": 4,
    "precision": "fp32",
    "tensorboard": {"enabled": False},
}
STEPS = 30


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("stages"), np.random.default_rng(0)
    toy.pictures(root / "flat", 8)
    toy.volumes(root / "deep", 4)
    words = {
        "well": ["the lungs are clear", "no mass is seen"],
        "ill": ["there is a fracture", "fluid fills the cavity"],
    }
    notes = [
        {"id": f"n{n}", "note": f"Day {n}: {rng.choice(words[kind])}.", "kind": kind}
        for n, kind in enumerate([*words] * 20)
    ]
    (root / "notes.jsonl").write_text("".join(json.dumps(note) + "\n" for note in notes))
    return root


def config(folder, data, stages=STAGES, **more):
    stages = [stage | {"data": str(data / stage["data"])} for stage in stages]
    (folder / "config.yaml").write_text(yaml.safe_dump({"stages": stages, **SMALL, **more}))
    return folder / "config.yaml"


@pytest.fixture(scope="module")
def whole(data):
    segwright.pretrain(config(data, data), data / "run", steps=STEPS, quiet=True)
    return data / "run"


def final(run, stage=3):
    return read_checkpoint(run / "stages" / str(stage) / "checkpoints" / "final.safetensors")


def same(run, other, stage=3, **limits):
    torch.testing.assert_close(
        final(run, stage).tensors, final(other, stage).tensors, **limits or {"rtol": 0, "atol": 0}
    )


def test_each_stage_is_measured_after_each_later_one(whole):
    after = json.loads((whole / "stages.json").read_text())["after"]
    assert {name: list(losses) for name, losses in after.items()} == {
        "notes": ["notes"],
        "flat": ["notes", "flat"],
        "deep": ["notes", "flat", "deep"],
    }
    assert (
        after["deep"]["notes"]
        != after["notes"]["notes"]
        < np.log(Store(whole).read().plan.transformer.vocabulary) - 0.5
    )
    terms = [set(line["train"]["main"]["terms"]) for line in read_history(whole / "stages" / "2" / "log.jsonl")]
    assert set(map(frozenset, terms)) == {frozenset({"flat"}), frozenset({"distillation"})}
    assert (whole / "report.html").read_text().count("data:image/jpeg") == 2


def test_a_stage_that_is_added_trains_alone_and_to_the_same_end(data, whole, tmp_path, command):
    segwright.pretrain(config(tmp_path, data, STAGES[:2]), tmp_path / "run", steps=STEPS, quiet=True)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run" / "stages").rglob("*.*")}
    said = command("pretrain", config(tmp_path, data), "-o", tmp_path / "run", "--steps", STEPS)
    assert (said.status, "After" in said.out) == (0, True)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    same(tmp_path / "run", whole)


def test_a_run_resumes_exactly_in_the_second_stage(data, whole, tmp_path, monkeypatch):
    def breaking(self, loop, report):
        return segwright.Stop("a break", finished=False) if loop.step == 17 and "2" in self._path.parts else None

    with monkeypatch.context() as patch:
        patch.setattr(History, "after_step", lambda *given, usual=History.after_step: usual(*given) or breaking(*given))
        with pytest.raises(Exception, match="interrupted"):
            segwright.pretrain(config(tmp_path, data), tmp_path / "run", steps=STEPS, quiet=True)
    assert segwright.pretrain(config(tmp_path, data), tmp_path / "run", steps=STEPS, quiet=True) == json.loads(
        (whole / "stages.json").read_text()
    )
    same(tmp_path / "run", whole)


@pytest.mark.slow
def test_two_ranks_give_the_weights_of_one(data, tmp_path):
    more = {"transformer": SMALL["transformer"] | {"stochastic_depth": 0}, "optimizer": {"name": "sgd", "lr": 0.05}}
    segwright.pretrain(path := config(tmp_path, data, STAGES[:2], **more), tmp_path / "one", steps=14, quiet=True)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    subprocess.run(
        [*launch, "-m", "segwright", "pretrain", path, "-o", tmp_path / "two", "--steps", "14"], check=True, timeout=200
    )
    same(tmp_path / "one", tmp_path / "two", 2, rtol=1e-3, atol=1e-5)


@pytest.fixture
def group(data, whole):
    job = Job.create(data / "config.yaml", steps=1, device="cpu")
    opened = open_sources(read_config(data / "config.yaml", {})[0])
    return StageGroup(job, Store(whole), Store(whole).read(), opened, range(2, 3))


def test_the_teacher_stays_and_a_buffer_trains_no_decoder(group):
    setup = group.make_setup()
    student = setup.network
    start = group.make_setup().network.eval()
    phase = make_phase(setup, group.sample_training(), group.record.plan)
    batch = phase.stream.streams[2].batch(0, 0, 1)

    def distance(network):
        term = phase.objective(network, batch)["distillation"]
        return term.value(term.sums)

    assert distance(student.eval()) == 0
    Loop(student, [phase]).run(pace_by_steps(5))
    student.zero_grad()
    (moved := distance(student.eval())).backward()
    assert moved > 0
    assert all(name.startswith("body.") for name, p in student.named_parameters() if p.grad is not None)
    student.load_state_dict(start.state_dict())
    assert distance(student) == 0
    other = batch.inputs | {"kept": batch.inputs["kept"].flip(0)}
    assert not torch.equal(student.features("2d", batch), student.features("2d", type(batch)(other, {})))


@pytest.mark.parametrize(
    ("more", "terms"),
    [
        ({"buffer": {"share": 0}}, {"flat"}),
        ({"buffer": {"loss": "replay", "choice": "random"}}, {"flat", "notes"}),
        ({"joint": True}, {"flat", "notes"}),
    ],
)
def test_the_ablations(data, tmp_path, more, terms):
    after = segwright.pretrain(config(tmp_path, data, STAGES[:2], **more), tmp_path / "run", steps=13, quiet=True)[
        "after"
    ]
    assert list(after["flat"]) == ["notes", "flat"]
    assert {
        term
        for line in read_history(tmp_path / "run" / "stages" / "2" / "log.jsonl")
        for term in line["train"]["main"]["terms"]
    } == terms


def test_what_is_wrong_with_the_stages_is_refused_by_name_before_training(data, tmp_path, command):
    (tmp_path / "empty").mkdir()
    shutil.copytree(data / "flat" / "images", tmp_path / "mixed")
    shutil.copy(data / "deep" / "images" / "case0.nii.gz", tmp_path / "mixed" / "odd.nii.gz")
    stages = [
        STAGES[0] | {"field": "report"},
        {"name": "none", "data": tmp_path / "empty"},
        {"name": "both", "data": tmp_path / "mixed"},
    ]
    said = command("pretrain", config(tmp_path, data, stages), "-o", tmp_path / "run")
    assert said.status == 2
    assert all(
        word in said.err for word in ("stage notes", "no field report", "stage none", "stage both", "odd.nii.gz")
    )
    assert not (tmp_path / "run").exists()


def test_a_buffer_that_has_moved_is_named_and_found_in_its_new_place(data, whole, tmp_path):
    run, stages = shutil.copytree(whole, tmp_path / "run"), [*STAGES, {"name": "more", "data": "flat"}]
    stages[1] = {"name": "flat", "data": shutil.copytree(data / "flat", tmp_path / "moved")}
    (rehearsed,) = final(run, 2).record["buffer"]
    (tmp_path / "moved" / "images" / rehearsed).rename(tmp_path / rehearsed)
    with pytest.raises(segwright.InputError, match=f"stage flat.*{rehearsed}"):
        segwright.pretrain(config(tmp_path, data, stages), run, steps=2)
    (tmp_path / rehearsed).rename(tmp_path / "moved" / "images" / rehearsed)
    assert "more" in segwright.pretrain(config(tmp_path, data, stages), run, steps=2, quiet=True)["after"]


@pytest.mark.parametrize(("stages", "more"), [(STAGES[::-1], {}), (STAGES[:2], {}), (STAGES, {"batch": 8})])
def test_finished_stages_are_never_lost(data, whole, tmp_path, stages, more):
    run = shutil.copytree(whole, tmp_path / "run")
    with pytest.raises(segwright.InputError, match="give another folder"):
        segwright.pretrain(config(tmp_path, data, stages, **more), run, steps=STEPS)
    with pytest.raises(segwright.InputError, match="pre-training run"):
        segwright.train(data / "flat", run, steps=1)
    same(run, whole)


@pytest.mark.parametrize("name", [pytest.param("flat", marks=pytest.mark.integration), "deep"])
def test_fine_tuning_loads_the_whole_encoder_and_segments(data, whole, tmp_path, name):
    segwright.train(data / name, tmp_path / "run", steps=50, init=whole, settings={"patch": 16, "batch": 4}, quiet=True)
    found = json.loads((tmp_path / "run" / "init.json").read_text())
    assert all(key.startswith("transformer.") for key in found["loaded"] + found["reshaped"])
    assert not any(key.startswith("transformer.") for key in found["missing"] + found["unexpected"])
    segwright.predict(tmp_path / "run", data / name / "images", tmp_path / "out", quiet=True)
    assert segwright.evaluate(tmp_path / "out", data / name)["mean"]["dice"] > 0.8
    segwright.train(data / name, tmp_path / "again", steps=1, init=tmp_path / "run", quiet=True)
    assert not json.loads((tmp_path / "again" / "init.json").read_text())["missing"]


def test_fine_tuning_classifies_images(whole, tmp_path):
    segwright.train(toy.class_folders(tmp_path / "data"), tmp_path / "run", steps=100, init=whole, quiet=True)
    assert json.loads((tmp_path / "run" / "validation.json").read_text())["mean"]["accuracy"] >= 0.75


def test_fine_tuning_classifies_texts(data, whole, tmp_path, command):
    train = (
        "train",
        data / "notes.jsonl",
        "-o",
        tmp_path / "run",
        "--steps",
        120,
        "--set",
        "field=note",
        "--set",
        "target=kind",
    )
    assert "pre-trained" in command(*train).err
    assert [command(*train, "--init", whole).status for _ in range(2)] == [0, 0]
    assert command("predict", tmp_path / "run", data / "notes.jsonl", "-o", tmp_path / "out").status == 0
    with (tmp_path / "out" / "classes.csv").open() as file:
        assert {row["case"]: row["class"] for row in csv.DictReader(file)}["n1"] == "ill"
    assert segwright.evaluate(tmp_path / "out", data / "notes.jsonl")["mean"]["accuracy"] == 1
    assert segwright.load(tmp_path / "run").predict("Day 3: no mass is seen.")["class"] == "well"


def test_a_run_on_texts_has_the_warnings_and_caveats_of_one_on_images(data, whole, tmp_path, caplog):
    notes = [{"text": "the lungs are clear", "kind": kind} for kind in ["well", "ill"] * 20]
    (tmp_path / "notes.jsonl").write_text("".join(json.dumps(note) + "\n" for note in notes))
    run = tmp_path / "run"
    segwright.train(
        tmp_path / "notes.jsonl", run, steps=3, init=whole, methods="early-stopping", settings={"target": "kind"}
    )
    page = (run / "report.html").read_text()
    assert "never predicts" in caplog.text
    assert all(words in page for words in ("never predicts", "also chose when training stopped", "F1 on validation"))
    assert not any(words in page for words in ("no warnings", "Dice", "patches"))


def test_the_u_net_is_pre_trained_too(data, tmp_path):
    with pytest.raises(segwright.InputError, match="stage notes"):
        segwright.pretrain(config(tmp_path, data, network="unet"), tmp_path / "run", steps=1)
    stages = [STAGES[1], {"name": "again", "data": "flat"}]
    segwright.pretrain(config(tmp_path, data, stages, network="unet"), tmp_path / "run", steps=14, quiet=True)
    segwright.train(data / "flat", tmp_path / "tuned", steps=2, init=tmp_path / "run", quiet=True)
    found = json.loads((tmp_path / "tuned" / "init.json").read_text())
    assert (found["missing"], found["unexpected"]) == (["head.weight", "head.bias"], [])


def ours_and_theirs(name):
    transformers = pytest.importorskip("transformers")
    settings = {key.removeprefix("transformer."): value for key, value in read_vit_settings(name).items()}
    ours, images = (
        Transformer(config := TransformerConfig(**settings), ["2d"]).eval(),
        torch.randn(1, 3, *config.size_2d),
    )
    ours.load_state_dict(load_vit_weights(name, config))
    theirs = transformers.AutoModel.from_pretrained(name).eval()
    with torch.no_grad():
        return theirs.layernorm(ours("2d", images)[-1]), theirs(images).last_hidden_state


@pytest.mark.parametrize("kind", ["ViT", "Dinov2"])
def test_a_vit_in_a_folder_gives_its_own_features_and_starts_a_run(data, tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 7, "image_size": 28}
    more = {"intermediate_size": 96} if kind == "ViT" else {"layerscale_value": 0.5}
    getattr(transformers, f"{kind}Model")(
        getattr(transformers, f"{kind}Config")(**sizes, **more, initializer_range=0.2)
    ).save_pretrained(tmp_path / "vit")
    torch.testing.assert_close(*ours_and_theirs(str(tmp_path / "vit")), atol=1e-4, rtol=1e-4)
    path = config(tmp_path, data, STAGES[1:2], init="vit", transformer={}, optimizer={"lr": 0})
    segwright.pretrain(path, tmp_path / "run", steps=1, quiet=True)
    wanted = load_vit_weights(str(tmp_path / "vit"), Store(tmp_path / "run").read().plan.transformer)
    torch.testing.assert_close(
        {name: final(tmp_path / "run", 1).tensors[f"model/body.{name}"] for name in wanted}, wanted
    )
    model = segwright.train(data / "flat", tmp_path / "tuned", steps=2, init=tmp_path / "run", quiet=True)
    assert model.predict(data / "flat" / "images" / "case0.png").shape == (40, 48)


@pytest.mark.skipif(not os.environ.get("SEGWRIGHT_HUB"), reason="downloads models: set SEGWRIGHT_HUB=1")
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_a_public_vit_gives_its_own_features(name):
    torch.testing.assert_close(*ours_and_theirs(name), atol=2e-3, rtol=1e-3)


def test_a_tokenizer_may_be_named(data, whole, tmp_path):
    (tmp_path / "tokenizer.json").write_text(stored := Store(whole).read().tokenizer)
    stages = [{"name": "other", "data": tmp_path / "other.txt"}]
    (tmp_path / "other.txt").write_text("some other words\n\nand more of them\n")
    segwright.pretrain(
        config(tmp_path, data, stages, tokenizer="tokenizer.json"), tmp_path / "run", steps=1, quiet=True
    )
    assert final(tmp_path / "run", 1).record["tokenizer"] == stored


def test_folders_of_pictures_are_volumes_unless_the_stage_says_otherwise(tmp_path, caplog):
    toy.class_folders(tmp_path / "classes", 3)
    stages = [{"name": "a", "data": "classes"}, {"name": "b", "data": "classes", "dims": 2}]
    opened = open_sources(read_config(config(tmp_path, tmp_path, stages), {})[0])
    assert [(source.kind, len(source.samples)) for source in opened] == [("3d", 2), ("2d", 6)]
    assert caplog.text.count("add dims: 2") == 1


def test_a_finished_run_notices_other_data_under_a_stages_name(data, whole, tmp_path):
    stages = [STAGES[0], STAGES[1] | {"data": toy.cell_pictures(tmp_path / "other", 8)}, STAGES[2]]
    with pytest.raises(segwright.InputError, match="has lost or changed"):
        segwright.pretrain(config(tmp_path, data, stages), shutil.copytree(whole, tmp_path / "run"), steps=STEPS)


def test_a_stages_name_may_have_its_accents_apart(tmp_path):
    (config := tmp_path / "config.yaml").write_text("stages: [{name: Ro\u0308ntgen, data: x}]", "utf-8")
    assert read_config(config, {})[0][0].name == "R\u00f6ntgen"


def test_an_image_that_is_cut_short_costs_only_itself(tmp_path, caplog):
    path = toy.pictures(tmp_path / "flat", 4) / "images/case1.png"
    path.write_bytes(path.read_bytes()[:400])
    segwright.pretrain(config(tmp_path, tmp_path, STAGES[1:2]), tmp_path / "run", steps=4, quiet=True)
    assert any("case1.png" in line and "takes its place" in line for line in caplog.text.splitlines())


@pytest.mark.parametrize("stage", [0, 1])
def test_mixup_blends_images_and_interleaves_texts(group, stage):
    mixed = group.sample_training().streams[1 + stage]
    mixed = replace(mixed, ids=sorted(mixed.source.samples))
    values, plain = (stream.batch(0, 0, 1).inputs["values"] for stream in (mixed, replace(mixed, mixup=False)))
    assert not torch.equal(values, plain)
    if stage == 0:
        assert (values[:, None] == plain).any(1).all()
    else:
        assert (values >= plain.amin(0) - 1e-5).all()
        assert (values <= plain.amax(0) + 1e-5).all()


def patient_folders(root):
    for index in range(4):
        for name, array in zip(("t1", "seg"), toy.blobs((20, 20, 20), index), strict=True):
            toy.save(root / f"P{index}" / f"{name}.nii", array)
    return [{"name": "brains", "data": root}]


def test_the_masks_in_a_folder_for_each_patient_are_left_out(tmp_path):
    (source,) = open_sources(read_config(config(tmp_path, tmp_path, patient_folders(tmp_path / "data")), {})[0])
    assert sorted(source.samples) == [f"P{index}/t1.nii" for index in range(4)]


def test_a_stage_notices_other_images_of_the_same_size(tmp_path):
    path = config(tmp_path, tmp_path, patient_folders(tmp_path / "data"))
    segwright.pretrain(path, tmp_path / "run", steps=1, quiet=True)
    changed = tmp_path / "data" / "P0" / "t1.nii"
    size = changed.stat().st_size
    toy.save(changed, toy.blobs((20, 20, 20), 99)[0])
    assert changed.stat().st_size == size
    with pytest.raises(segwright.InputError, match="holds other samples"):
        segwright.pretrain(path, tmp_path / "run", steps=2, quiet=True)


def test_a_stage_of_an_earlier_release_continues_with_the_samples_it_began_with(tmp_path, monkeypatch):
    path = config(tmp_path, tmp_path, patient_folders(tmp_path / "data"))
    with monkeypatch.context() as patch:
        patch.setattr(sources, "_find_masks", lambda _: {})
        patch.setattr(sources.Source, "digest", sources.Source._digest_sizes)
        segwright.pretrain(path, tmp_path / "run", steps=1, quiet=True)
    segwright.pretrain(path, tmp_path / "run", steps=2, quiet=True)
    assert (Store(tmp_path / "run").read().stages[0].samples, final(tmp_path / "run", 1).record["step"]) == (8, 2)


def test_a_larger_budget_continues_only_the_last_stage(data, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    segwright.pretrain(config(tmp_path, data), run, steps=STEPS + 2, quiet=True)
    assert [final(run, stage).record["step"] for stage in (1, 2, 3)] == [STEPS, STEPS, STEPS + 2]
