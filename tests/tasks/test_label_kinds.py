"""Masks that overlap, scribbles, classes drawn in only some cases, and several data sets."""

import json

import numpy as np
import pytest
import stores
import tifffile
import toy

import segwright
from segwright import InputError
from segwright.runs.job import Job
from segwright.runs.opening import open_source
from segwright.runs.preparation import prepare


def train(data, run, steps=60, **settings):
    settings = toy.SMALL | {"tensorboard.enabled": False} | settings
    model = segwright.train(data, run, steps=steps, settings=settings, quiet=True)
    return model, json.loads((run / "validation.json").read_text())


def crossing(index, shape=(40, 48)):
    """A bright ball, and a band of stripes that crosses it."""
    image, ball = toy.blobs(shape, index, (1,))
    band = np.zeros(shape, np.uint8)
    band[..., 16 + index : 26 + index, :] = 1
    return (image + 50 * band * (np.arange(shape[-1]) % 2 - 0.5)).clip(0, 255).astype(np.uint8), np.stack(
        [ball, band]
    ).astype(np.uint8)


def test_overlapping_channels_are_learnt_and_come_back_as_channels(command, tmp_path):
    for index in range(5):
        image, masks = crossing(index)
        (toy.save(tmp_path / f"images/{index}.png", image).parent.parent / "labels").mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / f"labels/{index}.tif", 255 * masks, imagej=True, metadata={"axes": "CYX"})
    toy.describe(tmp_path, labels={"ball": 1, "band": 2})
    scores = train(tmp_path, tmp_path / "run")[1]
    assert min(row["dice"] for row in scores["classes"].values()) > 0.85
    assert command("predict", tmp_path / "run", tmp_path / "images", "-o", tmp_path / "out", "--overlays").status == 0
    predicted = tifffile.imread(tmp_path / "out/1.tif")
    assert toy.dice(predicted.all(0), crossing(1)[1].all(0)) > 0.8
    found = segwright.evaluate(tmp_path / "run/validation", tmp_path, report=tmp_path / "r.html")
    assert [row["dice"] for row in found["classes"].values()] == [row["dice"] for row in scores["classes"].values()]
    assert train(tmp_path, tmp_path / "run")[1] == scores
    for index in range(5):  # by file, the band comes first
        for name, mask in zip(("ball", "Band"), crossing(index)[1], strict=True):
            toy.save(tmp_path / f"by name/{index}/{name}.png", mask)
    toy.describe(tmp_path / "by name", labels={"band": 1, "ball": 2})
    assert segwright.evaluate(tmp_path / "out", tmp_path / "by name")["mean"]["dice"] > 0.85


@pytest.mark.parametrize("kind", ["files", "slicer", "nifti"])
def test_overlap_is_kept_from_each_kind_of_label(command, tmp_path, kind):
    for index in range(2):
        image, masks = crossing(index, (8, 40, 16))
        masks = np.concatenate([masks, masks[:1] * masks[1:]])  # three, as colours would be
        stores.store(tmp_path / "images", f"c{index}", ".nrrd", image)
        (folder := tmp_path / "labels").mkdir(exist_ok=True)
        for name, mask in zip("123", masks, strict=True):
            if kind == "files":
                stores.store(folder / f"c{index}", f"organ{name}" if name != "3" else "organ3_core", ".nii.gz", mask)
        if kind == "nifti":
            stores.nifti(folder / f"c{index}.nii", 255 * masks)
        if kind == "slicer":
            fields = {f"Segment{n}_{key}": value for n in range(3) for key, value in (("Name", f"s{n}"), ("Layer", n))}
            fields |= {"space directions": [[np.nan] * 3, *stores.LPS[:3, :3].T], "kinds": ["list", *["domain"] * 3]}
            stores.nrrd_file(folder / f"c{index}.seg.nrrd", np.moveaxis(masks, 0, -1), **fields)
    model = train(tmp_path, tmp_path / "run", 2, **toy.TINY)[0]
    assert model.predict(tmp_path / "images/c0.nrrd").array.shape == (3, 16, 40, 8)
    (tmp_path / "out").mkdir()
    segwright.Volume(masks.transpose(0, 3, 2, 1), stores.RAS).save(tmp_path / "out/c1.nrrd")
    rows = segwright.evaluate(tmp_path / "out", tmp_path)["cases"]["c1"]["classes"].values()
    assert [(row["dice"], row["true_voxels"]) for row in rows] == [(1, mask.sum()) for mask in masks]
    flat = train(tmp_path, tmp_path / "flat", 1, overlap=False, **toy.TINY)[0]
    assert flat.predict(tmp_path / "images/c0.nrrd").channels == 1


def test_one_hot_channels_are_plain_classes(tmp_path):
    for index in range(2):
        image, label = toy.blobs((12, 12, 12), index)
        toy.save(tmp_path / f"images/{index}.nii", image)
        toy.save(tmp_path / f"labels/{index}.nii", np.eye(3, dtype=np.uint8)[label])
    classes = segwright.check(tmp_path)["summary"]["classes"]
    assert {name: row["values"] for name, row in classes.items()} == {"1": ["1"], "2": ["2"]}


def test_scribbles_are_enough(tmp_path):
    data = toy.pictures(tmp_path, values=(1,))
    for path in (data / "labels").iterdir():
        label = segwright.read(path).array[0]
        toy.save(path, np.where((np.arange(40) % 8 == 2)[:, None], label, 255))
    model = train(data, tmp_path / "run", ignore=255)[0]
    image, truth = toy.blobs((40, 48), 77, (1,))
    mask = model.predict(segwright.Volume.from_spacing(image[None])).array[0]
    assert set(np.unique(mask)) == {0, 1}
    assert toy.dice(mask == 1, truth == 1) > 0.85


def one_organ(folder, name, seeds):
    """Both balls are in the images, and one is drawn, as 1."""
    for seed in seeds:
        image, label = toy.blobs((40, 48), seed)
        toy.save(folder / f"images/{seed}.png", image)
        toy.save(folder / f"labels/{seed}.png", label == 1 + (name.lower() == "dark"))
    toy.describe(folder, labels={name: 1})
    return folder


def finds_both(model):
    image, truth = toy.blobs((40, 48), 77)
    mask = model.predict(segwright.Volume.from_spacing(image[None])).array[0]
    return min(toy.dice(mask == value, truth == value) for value in (1, 2))


@pytest.mark.slow
def test_data_sets_with_different_organs_give_one_model(command, tmp_path):
    sets = [
        one_organ(tmp_path / n, name, seeds)
        for n, name, seeds in (("a", "Bright", range(2)), ("b", "dark", range(9)), ("c", "DARK", range(9, 12)))
    ]
    model, scores = train(sets, tmp_path / "run")
    assert finds_both(model) > 0.8
    assert {name: row["cases"] for name, row in scores["classes"].items()} == {"Bright": 1, "dark": 3}
    assert finds_both(train(sets, tmp_path / "blind", partial_labels=False)[0]) < 0.5
    assert command("predict", tmp_path / "run", sets[2] / "images", "-o", tmp_path / "out").status == 0
    assert {
        name: row["dice"] > 0.8 for name, row in segwright.evaluate(tmp_path / "out", sets[2])["classes"].items()
    } == {"DARK": True}
    for folder, channel in zip(sets, ("T1", "T2"), strict=False):
        toy.describe(folder, labels={"a": 1}, channel_names={"0": channel})
    assert "has the channels T2" in command("check", *sets).err
    (sets[1] / "dataset.json").unlink()
    assert "must name each class" in command("check", *sets).err


@pytest.mark.parametrize("regions", [False, True])
def test_cases_are_scored_only_on_what_was_drawn(tmp_path, regions):
    data = toy.pictures(tmp_path / "data", values=(1, 2))
    whole = toy.pictures(tmp_path / "whole", values=(1, 2))
    toy.describe(
        data,
        **(
            {"labels": {"a": [1, 3], "b": 2}, "regions_class_order": [1, 2]}
            if regions
            else {"labels": {"a": 1, "b": 2}}
        ),
    )
    for index in range(3):
        toy.save(data / f"labels/case{index}.png", toy.blobs((40, 48), index)[1] == 1)
    assert "annotated.json" in segwright.check(data)["warnings"][0]
    (data / "annotated.json").write_text(json.dumps({f"case{index}.png": ["A"] for index in range(3)}))
    assert segwright.check(data)["warnings"] == []
    scores = segwright.evaluate(whole / "labels", data)
    assert [(row["dice"], row["cases"], row["invented"]) for row in scores["classes"].values()] == [
        (1, 5, 0),
        (1, 2, 0),
    ]
    assert (
        train(data, tmp_path / "run", 3, **{"cutmix.enabled": True, "mixup.enabled": True})[1]["classes"]["b"]["cases"]
        == 0
    )
    (data / "annotated.json").write_text(json.dumps({f"case{index}": ["a"] for index in range(2)}))
    with pytest.raises(InputError, match="other data"):
        train(data, tmp_path / "run", 3, **{"cutmix.enabled": True, "mixup.enabled": True})


@pytest.mark.parametrize(
    ("drawn", "message"),
    [
        ({"case0": ["liver"]}, "'liver' is not a class"),
        ({"case0": [1]}, "holds 2, which"),
        (["case0"], "must give the classes"),
    ],
)
def test_a_wrong_declaration_is_a_fault(tmp_path, drawn, message):
    (toy.pictures(tmp_path, values=(1, 2)) / "annotated.json").write_text(json.dumps(drawn))
    assert message in segwright.check(tmp_path)["faults"][0]


def test_a_class_that_no_case_draws_is_a_fault(tmp_path):
    toy.describe(toy.pictures(tmp_path, 2, values=(1,)), labels={"a": 1, "b": 2})
    (tmp_path / "annotated.json").write_text('{"case0": ["a"], "case1": ["a"]}')
    assert "no case has b drawn" in segwright.check(tmp_path)["faults"][0]


def one_hot(root, channels_of_the_last):
    for index, label in enumerate([np.eye(3)[toy.blobs((12, 12, 12), 0)[1]], channels_of_the_last]):
        toy.save(root / f"images/{index}.nii", toy.blobs((12, 12, 12), index)[0])
        toy.save(root / f"labels/{index}.nii", label.astype(np.uint8))
    return root


def test_a_one_hot_label_without_background_keeps_its_classes(tmp_path):
    found = segwright.check(one_hot(tmp_path, np.eye(3)[np.maximum(toy.blobs((12, 12, 12), 1)[1], 1)]))
    assert (list(found["summary"]["classes"]), found["faults"]) == (["1", "2"], [])


def test_a_first_channel_that_is_the_background_in_only_some_cases_needs_names(tmp_path):
    data = one_hot(tmp_path, np.eye(4)[toy.blobs((12, 12, 12), 1)[1]][..., 1:])
    assert "Name the classes" in segwright.check(data)["faults"][0]
    toy.describe(data, labels={"a": 1, "b": 2, "c": 3})
    assert segwright.check(data)["faults"] == []


@pytest.fixture
def half_drawn(tmp_path):
    """Its undrawn half is bright."""
    image, label = toy.blobs((24, 24, 24), 0)
    toy.save(tmp_path / "images/a.nii", np.concatenate([np.full((40, 24, 24), 3000), image]).astype(np.int16))
    toy.save(tmp_path / "labels/a.nii", np.concatenate([np.full((40, 24, 24), 255), label]).astype(np.uint8))
    job = Job.create(tmp_path, steps=1, settings={"ignore": 255})
    return prepare(open_source(job))


def test_one_half_drawn_case_is_validated_on_what_was_drawn(half_drawn):
    label = half_drawn.source.reader.read(half_drawn.source.split.validation[0])[1].array
    assert np.isin(label, (1, 2)).any()


def test_ignored_voxels_are_no_foreground_to_the_planner(half_drawn):
    assert max(case.foreground_intensities.max() for case in half_drawn.fingerprint.cases) < 3000


def test_valid_masks_are_refused_with_mattes(tmp_path):
    toy.save(toy.pictures(tmp_path, 2) / "valid_masks/case0.png", np.ones((40, 48), np.uint8))
    with pytest.raises(InputError, match="soft_labels cannot go with"):
        train(tmp_path, tmp_path / "run", steps=1, soft_labels=True)


def test_a_named_mask_that_no_region_names_is_a_fault(tmp_path):
    image, label = toy.blobs((12, 12, 12), 0)
    toy.save(tmp_path / "images/a.nii", image)
    for value, name in enumerate(("kidney", "tumour"), 1):
        toy.save(tmp_path / f"labels/a/{name}.nii", (label == value).astype(np.uint8))
    toy.describe(tmp_path, labels={"all": [1, 2], "tumour": 2}, regions_class_order=[1, 2])
    assert "none for the mask kidney" in segwright.check(tmp_path)["faults"][0]


def test_merged_sets_hold_cases_back_though_only_one_has_groups(tmp_path):
    sets = [toy.pictures(tmp_path / name, 2, values=(1,)) for name in "ab"]
    for data in sets:
        toy.describe(data, labels={data.name: 1})
    (sets[0] / "cases.csv").write_text(",case,group,status\n0,case0,p,patient\n1,case1,q,patient\n")  # as pandas saves
    source = open_source(Job.create(sets, fold="all", methods="dendrites"))
    assert (len(source.dataset.groups), len(source.split.train), len(source.split.validation)) == (2, 3, 1)
