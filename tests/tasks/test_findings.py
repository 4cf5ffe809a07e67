"""Counting, detection, classification and soft masks, from the data to the report."""

import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
import toy

import segwright
from segwright.reports.history import read_history
from segwright.sampling.patches import Example
from segwright.storage.checkpoint import read_checkpoint
from segwright.tasks.classify.training import balance_classes

SMALL = {"network.widths": [8, 16, 32]}


def rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scores_of(run):
    return json.loads((run / "validation.json").read_text())


def latest(run):
    return read_checkpoint(run / "checkpoints" / "latest.safetensors").tensors


@pytest.fixture(params=["count", "detect", "classify"])
def run(request):
    return request.getfixturevalue(f"{request.param}_run")


def images_of(run):
    return images if (images := run.parent / "data" / "images").exists() else run.parent / "data"


def test_each_task_is_inferred_and_learnt(count_run, detect_run, classify_run):
    assert scores_of(count_run)["mean"]["mae"] < 1.5
    assert scores_of(detect_run)["mean"]["map50"] > 0.85
    assert scores_of(classify_run)["mean"]["accuracy"] == 1


def test_predict_and_evaluate_give_the_runs_own_scores(run, command, tmp_path):
    assert command("predict", run, images_of(run), "-o", tmp_path / "out", "--overlays").status == 0
    files = ("--json", tmp_path / "s.json", "--report", tmp_path / "r.html", "--csv", tmp_path / "s.csv")
    said = command("evaluate", tmp_path / "out", run.parent / "data", "--compare", tmp_path / "out", *files)
    assert "tell the two apart" in said.out
    assert "<b>" not in said.out
    ours, theirs = json.loads((tmp_path / "s.json").read_text())["cases"], scores_of(run)["cases"]
    for name, case in theirs.items():
        assert (ours[name]["true"], ours[name]["predicted"]) == pytest.approx(
            (case["true"], case["predicted"]), abs=0.01
        )
    assert len(list((tmp_path / "out" / "overlays").glob("[!.]*"))) == len(ours)
    for page in (tmp_path / "r.html", run / "report.html"):
        assert "data:image/jpeg" in page.read_text()
    assert command("evaluate", tmp_path / "out", run.parent / "data", *files).status == 0


def test_a_private_report_names_no_case(run, tmp_path):
    segwright.evaluate(run / "validation", run.parent / "data", report=tmp_path / "r.html", private=True)
    page = (tmp_path / "r.html").read_text()
    assert not any(word in page for word in ("data:image/", *(f">{name}<" for name in scores_of(run)["cases"])))


def test_commands_share_a_table_and_leave_an_edited_one_alone(run, tmp_path):
    (whole,) = segwright.predict(run, images_of(run), tmp_path / "whole", quiet=True)
    for start in (1, 0, 1):
        (table,) = segwright.predict(run, images_of(run), tmp_path / "parts", start=start, step=2, quiet=True)
    assert table.read_text() == whole.read_text()
    table.write_text(edited := table.read_text() + "mine\n")
    with pytest.raises(segwright.InputError, match="was edited"):
        segwright.predict(run, images_of(run), tmp_path / "parts")
    assert table.read_text() == edited


@pytest.mark.parametrize("flags", [["--uncertainty"], ["--combine", "max"], ["--set", "block=16"]])
def test_what_is_for_masks_is_refused(run, command, tmp_path, flags):
    assert command("predict", run, images_of(run), "-o", tmp_path, *flags).status == 2
    assert not list(tmp_path.glob("*.csv"))


def test_any_task_starts_from_any_other(run, count_run, tmp_path):
    segwright.train(run.parent / "data", tmp_path / "run", steps=1, init=count_run, quiet=True)
    found = json.loads((tmp_path / "run" / "init.json").read_text())
    assert not any(name.startswith("encoder") for name in found["missing"])
    assert ("head.weight" in found["loaded"]) == (run == count_run)


def test_cross_validation_pools_every_case_and_predicts_as_one(run, tmp_path):
    settings = toy.BARE | {"report.private": False}
    model = segwright.train(run.parent / "data", tmp_path / "cv", steps=2, fold="cv", settings=settings, quiet=True)
    images = list(images_of(run).rglob("*.png"))
    assert scores_of(tmp_path / "cv")["cases"].keys() == {path.stem for path in images}
    assert model.predict(images[0]).keys() == segwright.load(run).predict(images[0]).keys()


def test_a_density_sums_to_its_count_on_any_grid(count_run, tmp_path):
    segwright.train(
        count_run.parent / "data", tmp_path / "run", steps=40, settings=toy.SMALL | {"input_scale": 0.7}, quiet=True
    )
    (table,) = segwright.predict(tmp_path / "run", images_of(count_run), tmp_path / "out", quiet=True)
    for row in rows(table):
        density = segwright.read(next((tmp_path / "out" / "density").glob(f"{row['case']}.*"))).array
        assert density.shape == segwright.read(tmp_path / "out" / f"{row['case']}.png").array.shape == (1, 48, 56)
        assert 1 < density.sum() == pytest.approx(float(row["count"]), abs=0.01)


def test_counts_are_logged_against_the_true_ones(count_run):
    last = read_history(count_run / "log.jsonl")[-1]
    assert list(last["train"]["main"]["terms"]) == ["segmentation", "density", "count"]
    assert last["counts"]["predicted"] == pytest.approx(last["counts"]["true"], abs=1.2)
    assert sum(last["counts"]["true"]) > 4


class Break(segwright.Plugin):
    def after_step(self, loop, report):
        return segwright.Stop("a break", finished=False) if loop.step == 4 else None


def test_three_optimizers_resume_exactly_and_validation_steps_none(count_run, tmp_path):
    goals = [
        {"name": "segmentation"},
        {"name": "density"},
        {"name": "count", "start": 0.25, "optimizer": {"name": "adam", "lr": 1e-5}},
    ]
    settings = toy.TINY | {"count.optimizers": "separate", "count.attention": True, "count.objectives": goals}
    options = {"steps": 8, "settings": settings, "methods": "mixup", "quiet": True}
    segwright.train(count_run.parent / "data", tmp_path / "whole", **options)
    with pytest.raises(Exception, match="interrupted"):
        segwright.train(count_run.parent / "data", tmp_path / "broken", plugins=[Break()], **options)
    segwright.train(count_run.parent / "data", tmp_path / "broken", **options)
    whole = latest(tmp_path / "whole")
    torch.testing.assert_close(latest(tmp_path / "broken"), whole, rtol=0, atol=0)
    assert [whole[f"optimizer/{name}/count/density.head.bias"] for name in ("density", "count")] == [8, 6]


def test_a_large_image_has_each_box_once(detect_run):
    image, true = toy.boxes((200, 230), 50, 40)
    for tta in ("none", "8"):
        found = [
            box
            for box in segwright.load(detect_run).predict(segwright.Volume.from_spacing(image[None]), tta=tta)["boxes"]
            if box["score"] > 0.25
        ]
        centres = np.array([[box["y0"] + box["y1"], box["x0"] + box["x1"]] for box in found]) / 2
        each = [((low < centres) & (centres < high)).all(1).sum() for _, low, high in true]
        assert max(each) == 1
        assert sum(each) >= 0.9 * len(true)


@pytest.mark.slow
def test_boxes_in_a_volume_follow_its_stored_axes(tmp_path):
    lines = ["case,class,x0,y0,z0,x1,y1,z1"]
    for index in range(5):
        image, own = toy.boxes((40, 32, 24), index, 2)
        toy.save(tmp_path / "data" / "images" / f"case{index}.nii", image, np.diag([-1.0, 1, 1, 1])[:, [1, 0, 2, 3]])
        lines += [",".join(map(str, [f"case{index}", "box", *low, *high])) for _, low, high in own]
    (tmp_path / "data" / "boxes.csv").write_text("\n".join(lines))
    settings = SMALL | {"patch": 24, "batch": 2, "augmentation.warp_share": 0}
    segwright.train(tmp_path / "data", tmp_path / "run", steps=220, fold="all", settings=settings, quiet=True)
    scores = segwright.evaluate(tmp_path / "run" / "validation", tmp_path / "data")
    assert scores["mean"] == pytest.approx(scores_of(tmp_path / "run")["mean"])
    assert scores["mean"]["map50"] > 0.5


@pytest.mark.slow
def test_objects_in_a_volume_are_counted_from_their_masks(tmp_path):
    for index in range(5):
        for folder, array in zip(("images", "labels"), toy.cells((24, 20, 16), index, 2 + index, 4), strict=True):
            toy.save(tmp_path / "data" / folder / f"case{index}.nii", array)
    model = segwright.train(
        tmp_path / "data", tmp_path / "run", steps=120, task="count", settings=SMALL | {"batch": 2}, quiet=True
    )
    found = model.predict(path := tmp_path / "data" / "images" / "case3.nii")
    assert found["count"] == pytest.approx(5, abs=1.5)
    assert (found["density"].affine == nib.load(path).affine).all()
    assert toy.dice(found["mask"].array > 0, segwright.read(tmp_path / "data" / "labels" / path.name).array > 0) > 0.7


def test_a_case_with_no_box_is_missed_in_anothers_table(detect_run, tmp_path):
    header, *lines = (detect_run.parent / "data" / "boxes.csv").read_text().splitlines()
    kept = [line for line in lines if not line.startswith("case0")]
    (tmp_path / "theirs.csv").write_text("\n".join([header, *kept]))
    scores = segwright.evaluate(tmp_path / "theirs.csv", detect_run.parent / "data")
    assert scores["cases"]["case0"]["f1"] == 0
    assert scores["mean"]["map50"] == pytest.approx(len(kept) / len(lines), abs=0.03)


@pytest.mark.parametrize("methods", [["mixup"], ["cutmix"]])
def test_volumes_are_classified_with_mixing(tmp_path, methods):
    data = toy.class_folders(tmp_path / "data", 6, (8, 10, 12), ".nii")
    segwright.train(data, tmp_path / "run", steps=30, methods=methods, settings=SMALL | {"batch": 6}, quiet=True)
    assert scores_of(tmp_path / "run")["mean"]["accuracy"] == 1
    assert read_history(tmp_path / "run" / "log.jsonl")[-1]["train"]["main"]["terms"][f"{methods[0]}_loss"] > 0


def test_a_class_stays_text_in_the_table_and_the_page(classify_run, tmp_path):
    data = shutil.copytree(classify_run.parent / "data", tmp_path / "data")
    (data / "dark").rename(data / "=<i>Dark-1")
    segwright.train(data, tmp_path / "run", steps=30, settings=SMALL | {"batch": 6}, quiet=True)
    (table,) = segwright.predict(tmp_path / "run", data, tmp_path / "out", quiet=True)
    assert {row["class"] for row in rows(table)} == {"bright", "'=<i>Dark-1"}
    assert segwright.evaluate(table, data)["mean"]["auc"] == 1
    assert "<i>Dark" not in (tmp_path / "run" / "report.html").read_text()


def test_your_own_classifier_may_give_a_row_for_each_image(classify_run, tmp_path):
    def network(channels, classes):
        return torch.nn.Sequential(
            torch.nn.Conv2d(channels, 8, 3),
            torch.nn.AdaptiveMaxPool2d(1),
            torch.nn.Flatten(),
            torch.nn.Linear(8, classes),
        )

    loss = torch.nn.CrossEntropyLoss()
    segwright.train(classify_run.parent / "data", tmp_path / "run", steps=80, network=network, loss=loss, quiet=True)
    assert scores_of(tmp_path / "run")["mean"]["accuracy"] == 1


@pytest.mark.parametrize(("power", "rare"), [(0, 2), (0.5, 6), (1, 18)])
def test_rare_classes_are_drawn_more_often(power, rare):
    examples = [Example(str(n), None, None, (), annotations=np.array([[n < 2]])) for n in range(20)]
    assert np.bincount([e.annotations[0, 0] for e in balance_classes(examples, power)]).tolist() == [18, rare]


def test_a_matte_is_learnt_as_it_is(tmp_path):
    for index in range(5):
        alpha = np.kron(
            np.random.default_rng(index).permutation([0, 0.25, 0.75, 1] * 4).reshape(4, 4), np.ones((10, 10))
        )
        toy.save(tmp_path / "data" / "images" / f"case{index}.png", 40 + 160 * alpha)
        toy.save(tmp_path / "data" / "labels" / f"case{index}.png", 255 * alpha)
    settings = toy.TINY | {"soft_labels": True, "batch": 8, "augmentation.brightness": 0, "augmentation.contrast": 0}
    model = segwright.train(
        tmp_path / "data", tmp_path / "run", steps=150, methods="pictures", settings=settings, quiet=True
    )
    found = model.details(tmp_path / "data" / "images" / "case4.png").probabilities.array[1]
    assert [np.median(found[alpha == level]) for level in (0.25, 0.75)] == pytest.approx([0.25, 0.75], abs=0.08)
    assert {path.name.split("-")[1] for path in (tmp_path / "run" / "pictures").iterdir()} >= {
        "matting",
        "segmentation",
    }


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "settings", "task"),
    [("cells-mbm", {}, "count"), ("blood-bccd", {}, "detect"), ("cxr-lungs", {"target": "view"}, "classify")],
)
def test_the_public_sets_show_their_tasks(shared, name, settings, task):
    checked = segwright.check(shared / name, settings=settings)
    assert (checked["faults"], checked["summary"]["task"]) == ([], task)
