"""Data that can be used, but probably not as the user meant."""

import numpy as np
import pytest
import tifffile
import toy

import segwright


def plan(command, data, *options):
    return command("plan", data, "-o", data / "plan.yaml", "--steps", 50, *options)


def relabel(data, change):
    for index, path in enumerate(sorted((data / "labels").iterdir())):
        toy.save(path, change(index, segwright.read(path).array[0]))


def numbered(index, _):
    mask = np.zeros((40, 48), int)
    for number in range(20 if index == 0 else 4):
        mask[2 * number : 2 * number + 2, 8:30] = number + 1
    return mask


@pytest.mark.parametrize(
    ("harm", "hint"),
    [
        (lambda data: relabel(data, numbered), "numbered objects"),
        (lambda data: relabel(data, lambda index, mask: 255 - mask), "only 0 is taken"),
    ],
)
def test_a_likely_mistake_is_named(command, caplog, tmp_path, harm, hint):
    caplog.set_level("INFO")
    data = toy.pictures(tmp_path)
    assert plan(command, data).status == 0
    assert hint not in caplog.text
    harm(data)
    assert plan(command, data).status == 0
    assert hint in caplog.text


@pytest.mark.parametrize(("slices", "flat_label"), [(3, False), (4, False), (2, True)])
def test_a_thin_stack_without_axes_is_not_guessed_at(command, tmp_path, slices, flat_label):
    image, label = toy.blobs((slices, 40, 44), 0)
    for folder, array in (("images", image), ("labels", label[0] if flat_label else label)):
        (tmp_path / folder).mkdir()
        colour = {} if flat_label else {"photometric": "rgb", "planarconfig": "separate"}
        tifffile.imwrite(tmp_path / folder / "a.tif", array.astype(np.uint8), **colour)
    assert "with its axes named" in plan(command, tmp_path).err


def test_a_far_finer_grid_is_refused(command, tmp_path):
    assert "far finer" in plan(command, toy.pictures(tmp_path), "--set", "target_spacing=0.01").err


def test_an_image_with_odd_voxels_is_named(toy_run, caplog):
    segwright.load(toy_run).predict(segwright.Volume.from_spacing(np.eye(40)[None, None].repeat(9, 1), (0.1,) * 3))
    assert "Check its header" in caplog.text


def test_python_callers_are_told_what_to_pass(toy_data, tmp_path):
    with pytest.raises(segwright.InputError, match="labels="):
        segwright.train([segwright.read(toy_data / "images" / "case0.nii.gz")], tmp_path)
    with pytest.raises(segwright.InputError, match="settings"):
        segwright.train(toy_data, tmp_path, config={"batch": 2})


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (["--steps", 5, "--set", "validation.batches=50"], "longer than training"),
        (["--time", "1s", "--set", "preset=nnunet", "--set", "batch=4000"], "at least 40 steps"),
        (
            ["--steps", 5, "--set", "preset=nnunet-resenc-m", "--set", "network.residual=false"],
            "not that of the preset",
        ),
    ],
)
def test_settings_at_odds_with_the_budget_or_the_preset_are_named(command, caplog, toy_data, tmp_path, options, hint):
    assert command("plan", toy_data, "-o", tmp_path / "plan.yaml", "--steps", 5, "--set", "preset=nnunet").status == 0
    assert hint not in caplog.text
    assert command("plan", toy_data, "-o", tmp_path / "plan.yaml", *options).status == 0
    assert hint in caplog.text


def test_another_optimizer_under_a_preset_gets_its_own_values(command, toy_data, tmp_path):
    command("plan", toy_data, "-o", tmp_path / "p.yaml", "--set", "preset=nnunet", "--set", "optimizer.name=adamw")
    assert "lr: 0.003" in (tmp_path / "p.yaml").read_text()


def test_folds_given_as_to_nnunet_get_their_remedy(command, tmp_path):
    assert "--folds 0,1,2" in command("predict", tmp_path, tmp_path, "-o", tmp_path, "--folds", 0, 1, 2).err
