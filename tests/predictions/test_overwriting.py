"""What a prediction may replace, and where it may write. The stored models serve, so nothing is trained."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import segwright
from segwright import InputError
from segwright.inference.blocks.job import BlockJob
from segwright.predictions.command import Workload
from segwright.predictions.earlier_results import clear_validation
from segwright.storage import digests
from segwright.storage.origins import Origin, unedited_origin, write_recorded_text
from segwright.tasks.semantic.prediction import SemanticPrediction

KINDS = Path(__file__).parents[1] / "samples/kinds-1"
FIRST = KINDS / "methods"
SECOND = KINDS / "grown"
IMAGES = KINDS / "pictures/images"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(model, inputs, out="out", **options):
    return segwright.predict(model, inputs, out, tta="none", quiet=True, **options)


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def names(folder="out"):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def refused(cause, *arguments, **options):
    before = contents()
    with pytest.raises(InputError, match=cause):
        predict(*arguments, **options)
    assert contents() == before


def scan(patient, source):
    Path(patient).mkdir()
    return shutil.copy(source, f"{patient}/scan.png")


@pytest.mark.parametrize(
    ("model", "images"),
    [
        ("methods", "pictures/images"),
        ("instances", "cells/images"),
        ("count", "dots/images"),
        ("detect", "boxes/images"),
    ],
)
def test_another_input_of_the_same_name_needs_overwrite(model, images):
    model = KINDS / model
    first = scan("p01", KINDS / images / "case0.png")
    second = scan("p02", KINDS / images / "case1.png")
    predict(model, first, overlays=True)
    refused("another input.*--overwrite", model, second)
    (replaced,) = predict(model, second, overwrite=True)
    (fresh,) = predict(model, second, "fresh")
    assert replaced.read_bytes() == fresh.read_bytes()
    assert not list(Path("out").glob("earlier*")) + list(Path("out").glob("overlays/*.png"))


def test_other_texts_in_the_same_rows_need_overwrite():
    for name in ("first", "second"):
        Path(f"{name}.txt").write_text(f"the {name} fracture\n")
    for _ in range(2):
        segwright.predict(KINDS / "texts", "first.txt", "out")
    with pytest.raises(InputError, match="another input"):
        segwright.predict(KINDS / "texts", "second.txt", "out")
    (table,) = segwright.predict(KINDS / "texts", "second.txt", "out", overwrite=True)
    assert len(table.read_text().splitlines()) == 2


def test_the_same_model_and_inputs_need_no_flag_wherever_they_lie(caplog):
    predict(FIRST, IMAGES / "case0.png", confidence=True)
    shutil.copytree("out", "copy")
    images = shutil.copytree(IMAGES, "moved")
    export = segwright.export(FIRST, "model.safetensors")
    predict(export, images, "copy", confidence=True, probabilities=True)
    assert not caplog.text
    segwright.predict(FIRST, images, "copy", tta="mirror", confidence=True)
    assert "probabilities is from an earlier command" in caplog.text
    assert names("copy") == ["case0.png", "case1.png", "case2.png", "confidence.csv", "probabilities"]


def test_another_model_needs_overwrite_and_deletes_only_what_it_replaces(caplog):
    predict(FIRST, IMAGES, confidence=True, probabilities=True)
    before = contents("out")
    images = Path(shutil.copytree(IMAGES, "in"))
    (images / "case2.png").rename("new.png")
    (images / "case1.png").write_text("cut short")
    refused("another model", SECOND, "new.png")
    with pytest.raises(InputError, match="1 of 2 cases failed"):
        predict(SECOND, images, overwrite=True)
    assert names() == ["case0.png", "earlier-1"]
    assert names("out/earlier-1") == ["case1.png", "case2.png", "confidence.csv", "probabilities"]
    assert Path("out/earlier-1/case1.png").read_bytes() == before[Path("out/case1.png")]
    assert "case1.png, case2.png" in caplog.text


def test_a_run_that_was_trained_further_is_another_model():
    run = shutil.copytree(FIRST, "run")
    predict(run, IMAGES / "case0.png")
    mask = Path(run, "validation/case0.png")
    Image.fromarray(np.asarray(Image.open(mask))[::-1]).save(mask)
    corrected = mask.read_bytes()
    record = json.loads(Path(run, "run.json").read_text())
    steps = json.loads(Path(run, "log.jsonl").read_text().splitlines()[-1])["step"] + 2
    segwright.train(KINDS / "pictures", run, steps=steps, settings=record["settings"], quiet=True)
    refused("another checkpoint", run, IMAGES / "case0.png")
    assert Path(run, "validation/earlier-1/case0.png").read_bytes() == corrected
    clear_validation(mask.parent)
    assert names(mask.parent) == ["earlier-1"]


@pytest.mark.parametrize("name", ["case0.png", "overlays/case0.png", "confidence.csv"])
def test_a_corrected_result_is_never_replaced(name):
    options = {"confidence": True, "overlays": True}
    predict(FIRST, IMAGES / "case0.png", **options)
    path = Path("out", name)
    if name.endswith(".csv"):
        path.write_text("case,confidence\ncase0,0.1234\n")
    else:
        segwright.Volume.from_spacing(segwright.read(path).array[:, ::-1]).save(path)
    for model in (FIRST, SECOND):
        refused("was edited", model, IMAGES / "case0.png", overwrite=True, **options)


def test_a_corrected_mask_keeps_its_label_values(monkeypatch):
    label_record = SemanticPrediction.label_record
    for model, organ in ((FIRST, "liver"), (SECOND, "kidney")):
        monkeypatch.setattr(
            SemanticPrediction,
            "label_record",
            lambda task, organ=organ: label_record(task).model_copy(update={"labels": {organ: 1}}),
        )
        if organ == "liver":
            predict(model, IMAGES)
            Image.new("L", (20, 20)).save("out/case1.png")
    refused("case1.png: was edited.*other classes", SECOND, IMAGES / "case0.png", overwrite=True)
    Path("out/case1.png").unlink()
    predict(SECOND, IMAGES / "case0.png", overwrite=True)
    assert "kidney" in Path("out/label_values.json").read_text()
    assert "liver" in Path("out/earlier-1/label_values.json").read_text()


def test_shares_run_at_once_and_keep_another_model_out(monkeypatch):
    predict(SECOND, IMAGES, confidence=True)
    with ThreadPoolExecutor(3) as pool:
        options = {"step": 3, "confidence": True, "overwrite": True}
        list(pool.map(lambda start: predict(FIRST, IMAGES, start=start, **options), range(3)))
    predict(FIRST, IMAGES, "whole", confidence=True)
    for name in names("whole"):
        assert Path("out", name).read_bytes() == Path("whole", name).read_bytes()
    monkeypatch.setattr(Workload, "run", lambda *_: predict(SECOND, IMAGES, "empty"))
    with pytest.raises(InputError, match="another model is predicting"):
        predict(FIRST, IMAGES, "empty")


def test_an_array_is_the_same_input_when_its_file_gains_another():
    for name in ("first", "second"):
        with h5py.File("in.h5", "a") as file:
            file[name] = segwright.read(IMAGES / "case0.png").array[0]
        predict(FIRST, "in.h5/first")
    refused("another input", FIRST, "in.h5/second")


def test_numbered_masks_leave_with_their_list():
    predict(FIRST, IMAGES, settings={"name": "x"})
    refused("lists other images", FIRST, IMAGES / "case0.png", settings={"name": "x"})
    predict(FIRST, IMAGES / "case0.png", settings={"name": "x"}, overwrite=True)
    assert names() == ["earlier-1", "images.txt", "x_0.png"]
    assert names("out/earlier-1") == ["images.txt", "x_1.png", "x_2.png"]


def test_a_classifier_may_share_a_folder_with_masks():
    predict(FIRST, IMAGES)
    predict(KINDS / "classify", IMAGES)
    predict(SECOND, IMAGES, overwrite=True)
    assert names() == ["case0.png", "case1.png", "case2.png", "classes.csv", "predicted.json"]


def test_overwrite_discards_another_models_blocks(monkeypatch):
    arguments = {"inputs": KINDS / "large.tif", "settings": {"block": 16}}
    with monkeypatch.context() as patch:
        patch.setattr(BlockJob, "deliver", lambda *_: Path("absent").read_bytes())
        with pytest.raises(OSError, match="resumes"):
            predict(FIRST, **arguments)
    refused("blocks from another model.*--overwrite", SECOND, **arguments)
    predict(SECOND, **arguments, overwrite=True)
    assert names() == ["large.tif"]
    refused("another model", FIRST, **arguments)


def test_a_kill_between_a_record_and_its_file_leaves_the_old_file_known(monkeypatch):
    path = Path("a.txt")
    write_recorded_text(path, "old", Origin(model="old"))
    rename = Path.replace
    monkeypatch.setattr(Path, "replace", lambda self, target: target == path or rename(self, target))
    for _ in range(2):
        write_recorded_text(path, "new", Origin(model="new"))
    assert unedited_origin(path) == Origin(model="old")


def test_a_huge_input_is_known_by_samples_from_all_over_it(monkeypatch):
    monkeypatch.setattr(digests, "_MAX_HASHED_INPUT_BYTES", 0)
    monkeypatch.setattr(digests, "_SAMPLE_BYTES", 4)
    files = [Path("a"), Path("b")]
    for file in files:
        file.write_bytes(bytes(2**16))
    before = digests.input_digest(files, None)
    files[1].write_bytes(bytes(2**16 - 300) + b"\1" * 200 + bytes(100))
    assert digests.input_digest(files, None) != before


@pytest.fixture
def data():
    shutil.copytree(KINDS / "pictures", "data")
    shutil.copytree(KINDS / "classes", "classes")
    Path("jpgs").mkdir()
    for image in IMAGES.iterdir():
        Image.open(image).save(f"jpgs/new_{image.stem}.jpg")
        case = Path("cases", image.stem)
        (case / "segmentations").mkdir(parents=True)
        shutil.copy(image, case / "image.png")
        shutil.copy(image.parents[1] / "labels" / image.name, case / "segmentations/organ.png")
        Path("brats", image.stem).mkdir(parents=True)
        for role in ("flair", "seg"):
            shutil.copy(image, Path("brats", image.stem, f"{role}.png"))
    Path("link").symlink_to("data/labels")
    Path("also").symlink_to("jpgs")


@pytest.mark.usefixtures("data")
def test_no_prediction_spoils_a_data_set():
    places = "jpgs also data/../jpgs data data/images data/images/out data/labels link link/out data/valid_masks"
    for out in (*places.split(), "classes/dark", "brats/out", "cases/out", "cases/case0", "cases/case0/segmentations"):
        refused("another folder to -o", FIRST, "jpgs", out, overwrite=True)
    refused("holds images", FIRST, "jpgs/new_case0.jpg", "also")
    refused("holds images", FIRST, IMAGES, "jpgs")
    for out in ("classes/dark", "classes/out"):
        refused("belongs to a data set", KINDS / "classify", "jpgs", out, overlays=True)


@pytest.mark.usefixtures("data")
def test_ordinary_places_for_predictions_stay_open(caplog):
    shutil.copytree(IMAGES, "project/images")
    for out in ("project/masks", "data/predictions", "jpgs/out", "cases/case0/predicted"):
        for _ in range(2):
            predict(FIRST, "jpgs", out)
    assert len(predict(FIRST, "jpgs")) == 3
    assert not caplog.text


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize(
    "words",
    [
        "check data --json link/found.json",
        "check data --json data/dataset.json",
        "evaluate data/labels data --csv data/cases.csv",
        "evaluate data/labels data --csv link/scores.csv",
        "evaluate data/labels data --report data/images/report.html",
        "plan data --steps 1 -o data/images/plan.png",
        "export RUN -o data/labels/model.safetensors",
    ],
)
def test_no_other_output_spoils_a_data_set(command, words):
    before = contents()
    result = command(*[FIRST if word == "RUN" else word for word in words.split()])
    assert (result.status, contents()) == (2, before)
    assert "data" in result.err


@pytest.mark.parametrize("option", ["--json", "--csv", "--report"])
def test_scores_replace_earlier_ones_unless_those_were_edited(command, option):
    path = Path("scores" + {"--report": ".html"}.get(option, option.replace("--", ".")))
    arguments = ("evaluate", KINDS / "pictures/labels/case0.png", KINDS / "pictures/labels/case0.png", option, path)
    assert [command(*arguments).status for _ in range(2)] == [0, 0]
    path.write_bytes(path.read_bytes() + b"my note\n")
    assert "was edited" in command(*arguments).err
