"""When volumes are learnt slice by slice, when pictures are scaled to one size, and the warning of blank slices."""

import nibabel as nib
import numpy as np
import pytest
import torch
import toy

import segwright
from segwright.runs.run_folder import RunFolder


def train(data, run, **settings):
    quick = {"validation.times": 1, "validation.batches": 1, "tensorboard.enabled": False, "report.private": True}
    segwright.train(data, run, steps=1, settings=quick | settings, quiet=True)
    return RunFolder(run).read_record().plan


def scans(root, slices, radius, count=4):
    """Each shows a rod along z, in slices four times as thick as their pixels."""
    for index in range(count):
        disc = np.linalg.norm(np.indices((48, 48)).T - 24, axis=-1) < radius
        label = np.repeat(disc[..., None], slices, 2).astype(np.uint8)
        image = np.random.default_rng(index).normal(100 + 50 * label, 8).astype(np.float32)
        toy.save(root / "images" / f"case{index}.nii.gz", image, np.diag([1, 1, 4, 1]))
        toy.save(root / "labels" / f"case{index}.nii.gz", label, np.diag([1, 1, 4, 1]))
    return root


def photographs(root, *, is_zoomed):
    for index, side in enumerate(range(40, 100, 5)):
        disc = np.linalg.norm(np.indices((side, side)).T - side / 2, axis=-1) < (side / 4 if is_zoomed else 14)
        toy.save(root / "images" / f"case{index}.png", np.random.default_rng(index).normal(80 + 90 * disc, 8))
        toy.save(root / "labels" / f"case{index}.png", 255 * disc)
    return root


@pytest.mark.parametrize(
    ("slices", "radius", "count", "depth"),
    [(10, 15, 4, 1), (40, 4, 4, 1), (10, 15, 2, 4), (40, 15, 4, None)],
    ids=["few slices", "a thin class", "few volumes", "a thick class in many slices"],
)
def test_slices_are_chosen_where_coarsening_would_not_make_the_voxels_cubic(tmp_path, slices, radius, count, depth):
    plan = train(scans(tmp_path / "data", slices, radius, count), tmp_path / "run")
    assert plan.slice_axis == (0 if depth else None)
    assert plan.patch[0] == depth if depth else plan.patch[0] > 4


def test_a_setting_turns_slices_off(tmp_path):
    plan = train(scans(tmp_path / "data", 10, 15), tmp_path / "run", slice_axis=None)
    assert plan.slice_axis is None
    assert plan.patch[0] > 4


@pytest.mark.parametrize("setting", [{"patch": [1, 32, 32]}, {"input_scale": 1}, {"target_spacing": [4, 2, 2]}])
def test_settings_that_suit_slices_keep_them(tmp_path, setting):
    assert train(scans(tmp_path / "data", 10, 15), tmp_path / "run", **setting).slice_axis == 0


def turn_to_sagittal(path):
    toy.save(path, np.moveaxis(nib.load(path).get_fdata(dtype=np.float32), 2, 0), np.diag([4, 1, 1, 1]))


def test_each_case_is_cut_along_its_own_slices(tmp_path, caplog):
    data = scans(tmp_path / "data", 10, 15, 5)
    for path in data.glob("*/case[12].nii.gz"):
        turn_to_sagittal(path)
    plan = train(data, tmp_path / "run")
    assert (plan.slice_axis, plan.target_spacing, plan.patch) == (0, (4, 1, 1), (1, 48, 48))
    model = segwright.load(tmp_path / "run")
    path = data / "images/case1.nii.gz"
    assert model.preprocessor.preprocess(model.preprocessor.open(path))[0].shape == (1, 10, 48, 48)
    assert model.predict(path).shape == segwright.read(path).shape

    for path in data.glob("*/case[034].nii.gz"):
        turn_to_sagittal(path)
    segwright.train(data, tmp_path / "tuned", steps=1, init=tmp_path / "run", quiet=True)
    assert RunFolder(tmp_path / "tuned").read_record().plan.patch == (1, 48, 48)


def test_photographs_reach_the_network_at_one_size(tmp_path):
    data = photographs(tmp_path / "data", is_zoomed=True)
    assert train(data, tmp_path / "run").image_side == 68
    model = segwright.load(tmp_path / "run")
    paths = [data / "images/case0.png", data / "images/case11.png"]
    small, large = (model.preprocessor.preprocess(model.preprocessor.open(path))[0] for path in paths)
    assert small.shape == large.shape
    assert model.predict(paths[1]).shape == (95, 95)
    framed = toy.save(tmp_path / "framed.png", np.pad(segwright.read(paths[1]).array[0], 60))
    assert torch.equal(model.preprocessor.preprocess(model.preprocessor.open(framed))[0], large)

    for path in data.glob("*/case[1-8].png"):  # too few are left to show that scale follows size
        path.unlink()
    segwright.train(data, tmp_path / "tuned", steps=1, init=tmp_path / "run", quiet=True)
    assert RunFolder(tmp_path / "tuned").read_record().plan.image_side == 88


def test_crops_of_one_magnification_keep_their_scale(tmp_path):
    assert train(photographs(tmp_path / "data", is_zoomed=False), tmp_path / "run").image_side is None


def test_a_lesion_that_only_leans_to_one_side_is_mirrored(tmp_path):
    for name, columns in (("leaning", np.linspace(12, 44, 100)), ("sided", np.linspace(30, 44, 8))):
        for index, column in enumerate(columns.astype(int)):
            label = np.zeros((16, 48))
            label[6:10, column - 2 : column + 2] = 255
            toy.save(
                tmp_path / name / "images" / f"{index}.png", np.random.default_rng(index).normal(80 + label / 3, 8)
            )
            toy.save(tmp_path / name / "labels" / f"{index}.png", label)
    assert train(tmp_path / "leaning", tmp_path / "a").augmentation.mirror_axes == (0, 1)
    assert train(tmp_path / "sided", tmp_path / "b").augmentation.mirror_axes == (0,)


def test_lungs_are_not_turned_upside_down(shared, tmp_path):
    assert train(shared / "cxr-lungs", tmp_path / "run").augmentation.mirror_axes == (1,)


def test_slices_that_were_skipped_in_drawing_are_reported(tmp_path, command):
    data = scans(tmp_path / "data", 10, 15, 2)
    assert "some slices have no label" not in command("check", data).out
    label = segwright.read(data / "labels/case1.nii.gz")
    values = label.array.copy()
    np.moveaxis(values, values.shape.index(10), 0)[4] = 0
    label.holding(values).save(data / "labels/case1.nii.gz")
    assert "case1.nii.gz: some slices have no label" in command("check", data).out
