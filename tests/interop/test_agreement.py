"""Each kind of nnU-Net model gives the mask that nnU-Net gives, file to file."""

import json
import shutil

import nibabel as nib
import numpy as np
import oracle
import pytest
import tifffile
import toy
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from oracle import configuration
from PIL import Image

import segwright

pytestmark = pytest.mark.integration

FINER = np.diag([-0.7, 0.8, 1.3, 1])
THICK = np.diag([0.8, -0.8, 5, 1])
TURNED = np.array([[0, 0, -0.8, 9], [0.7, 0, 0, 0], [0, -1.3, 0, 4], [0, 0, 0, 1]])
REGIONS = {"labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "in": 3, "ignore": 4}}
REGIONS["regions_class_order"] = [1, 2, 3]
SCHEMES = [f"{name}Normalization" for name in ("CT", "ZScore", "RescaleTo01", "RGBTo01")]
BY_TORCH = {f"resampling_fn_{kind}": "resample_torch_fornnunet" for kind in ("data", "probabilities")}
BY_TORCH |= {f"{key}_kwargs": {"is_seg": False, "force_separate_z": False} for key in BY_TORCH}
KINDS = {
    "plain": ({}, {}, FINER),
    "residual": ({"residual": True}, {"mirror": (0, 1, 2)}, FINER),
    "old plans": ({"old": True}, {"mirror": None}, toy.AFFINE),
    "thick slices": ({}, {}, THICK),
    "thin slices": ({"spacing": [4.0, 0.5, 0.5]}, {}, FINER),
    "wide": ({"network": {"features_per_stage": [24, 24, 32]}}, {"mirror": None}, FINER),
    "transposed": ({}, {"plans": {"transpose_forward": [2, 0, 1]}}, THICK[:, [2, 1, 0, 3]]),
    "2d on a volume": ({"dims": 2}, {"plans": {"transpose_forward": [1, 0, 2]}}, FINER),
    "2d on thick slices": ({"dims": 2, "residual": True}, {}, THICK),
    "regions": ({}, {"dataset": REGIONS}, FINER),
    "folds": ({}, {"folds": "012", "mirror": (2,)}, FINER),
    "channels": ({"normalization_schemes": SCHEMES, "use_mask_for_norm": [False, True, False, False]}, {}, FINER),
    "smaller than the patch": ({"patch_size": [16, 32, 32]}, {}, toy.AFFINE),
    "relu, batch norm": ({"network": {"nonlin": "torch.nn.ReLU", "norm_op": "torch.nn.BatchNorm3d"}}, {}, FINER),
    "torch's resampling": (BY_TORCH, {}, FINER),
    **{
        reader: ({}, {"plans": {"image_reader_writer": reader}}, TURNED)
        for reader in ("SimpleITKIO", "NibabelIO", "NibabelIOWithReorient", "SimpleITKIOWithReorient")
    },
}


def write_case(folder, affine, channels=1):
    for channel in range(channels):
        toy.save(folder / f"case_{channel:04d}.nii.gz", oracle.scan((29, 26, 15), channel), affine)
    return folder


def assert_agree(ours, theirs):
    ours, theirs = segwright.read(ours), segwright.read(theirs)
    assert 0.02 < (theirs.array > 0).mean() < 0.98
    assert (ours.array == theirs.array).mean() >= 0.999
    assert toy.dice(ours.array > 0, theirs.array > 0) >= 0.99


@pytest.mark.parametrize("kind", KINDS)
def test_volumes(command, tmp_path, kind):
    keys, options, affine = KINDS[kind]
    folder = oracle.model(tmp_path, {"own": configuration(**keys)}, **options)
    inputs = write_case(tmp_path / "in", affine, len(keys.get("normalization_schemes", "1")))
    assert command("predict", folder, inputs, "-o", tmp_path / "ours").status == 0
    assert_agree(tmp_path / "ours/case.nii.gz", oracle.predict(folder, inputs, tmp_path / "theirs") / "case.nii.gz")
    np.testing.assert_allclose(nib.load(tmp_path / "ours/case.nii.gz").affine, affine, atol=1e-6)


@pytest.mark.parametrize("reader", ["NibabelIO", "SimpleITKIO"])
def test_a_header_at_odds_with_its_affine_is_read_as_nnunet_reads_it(command, caplog, tmp_path, reader):
    folder = oracle.model(tmp_path, {"own": configuration()}, plans={"image_reader_writer": reader})
    image, inputs = nib.Nifti1Image(oracle.scan((29, 26, 15)), np.eye(4)), tmp_path / "in"
    image.header.set_zooms((0.8, 0.8, 3))
    image.set_qform(np.diag([0.8, 0.8, 3, 1]), code=1, update_affine=False)
    inputs.mkdir()
    nib.save(image, inputs / "case_0000.nii.gz")
    assert command("predict", folder, inputs, "-o", tmp_path / "ours").status == 0
    assert "its pixdim 0.8 x 0.8 x 3" in caplog.text
    assert_agree(tmp_path / "ours/case.nii.gz", oracle.predict(folder, inputs, tmp_path / "theirs") / "case.nii.gz")


def test_channels_are_paired_by_index_with_a_warning(caplog, tmp_path):
    keys = {"normalization_schemes": SCHEMES[:2], "use_mask_for_norm": [False] * 2}
    model = segwright.load(oracle.model(tmp_path, {"own": configuration(**keys)}, mirror=None))
    files = sorted(write_case(tmp_path / "in", FINER, 2).iterdir())
    expected = model.predict(files).array
    toy.save(files[1], segwright.read(files[1]).array[0], FINER * [-1, 1, 1, 1])
    np.testing.assert_array_equal(model.predict(files).array, expected)
    assert "paired voxel by voxel" in caplog.text


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_pictures(command, tmp_path, channels):
    keys = {"normalization_schemes": ["ZScoreNormalization"] * channels, "use_mask_for_norm": [True] * channels}
    options = {"plans": {"image_reader_writer": "NaturalImage2DIO"}, "dataset": {"file_ending": ".png"}}
    folder = oracle.model(tmp_path, {"2d": configuration(2, **keys)}, **options)
    planes = [oracle.scan((50, 61), seed) for seed in range(3)] + [np.full((50, 61), 255)]
    (tmp_path / "in").mkdir()
    Image.fromarray(np.stack(planes[:channels], -1).squeeze().astype(np.uint8)).save(tmp_path / "in/case_0000.png")
    assert command("predict", folder, tmp_path / "in", "-o", tmp_path / "ours").status == 0
    assert_agree(tmp_path / "ours/case.png", oracle.predict(folder, tmp_path / "in", tmp_path / "theirs") / "case.png")


@pytest.mark.parametrize("spacing", [None, [3, 0.8, 0.7]])
def test_stacks_take_their_voxel_size_from_beside_them(command, caplog, tmp_path, spacing):
    options = {"plans": {"image_reader_writer": "Tiff3DIO"}, "dataset": {"file_ending": ".tif"}}
    folder, inputs = oracle.model(tmp_path, {"3d": configuration()}, **options), tmp_path / "in"
    inputs.mkdir()
    tifffile.imwrite(inputs / "case_0000.tif", oracle.scan((15, 26, 29)))
    if spacing:
        (inputs / "case.json").write_text(json.dumps({"spacing": spacing}))
    assert command("predict", folder, inputs, "-o", tmp_path / "ours").status == 0
    assert ("no CASE.json" in caplog.text) == (spacing is None)
    assert_agree(tmp_path / "ours/case.tif", oracle.predict(folder, inputs, tmp_path / "theirs") / "case.tif")


@pytest.mark.parametrize("affine", [FINER, THICK, np.diag([0.5, 0.5, 1, 1])])
def test_a_cascade_runs_its_first_stage_by_itself(command, tmp_path, affine):
    stages = {"3d_fullres": configuration(use_mask_for_norm=[True])}
    stages["3d_lowres"] = {"inherits_from": "3d_fullres", "spacing": [3.0, 1.5, 1.5]}
    stages["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
    inputs, second = write_case(tmp_path / "in", affine), oracle.model(tmp_path, stages)
    assert "needs one 3d_lowres model beside it" in command("predict", second, inputs, "-o", tmp_path / "ours").err
    first = oracle.model(tmp_path, stages, "3d_lowres")
    assert command("predict", second, inputs, "-o", tmp_path / "ours").status == 0
    # Random weights make much of one voxel, so both second stages start from the same first.
    assert command("predict", first, inputs, "-o", tmp_path / "low").status == 0
    theirs = oracle.predict(second, inputs, tmp_path / "theirs", earlier=tmp_path / "low")
    assert_agree(tmp_path / "ours/case.nii.gz", theirs / "case.nii.gz")


def test_folds_can_be_chosen_in_several_ways(tmp_path):
    folder = oracle.model(tmp_path / "Dataset999", {"own": configuration()}, folds=["0", "1", "all"], mirror=None)
    image = write_case(tmp_path / "in", FINER) / "case_0000.nii.gz"

    def mask(path, **options):
        return segwright.load(path, **options).predict(image).array.tobytes()

    one = mask(folder, folds=[1])
    assert one == mask(folder / "fold_1") == mask(folder / "fold_1/checkpoint_final.pth")
    assert one != mask(folder) == mask(folder.parent) == mask(folder, folds=["0", "1"]) != mask(folder, folds="all")


@pytest.mark.parametrize("place", [".", "crossval_results_folds_0_1_2_3_4"])
def test_postprocessing(tmp_path, place):
    folder = oracle.model(tmp_path, {"own": configuration()}, dataset=REGIONS)
    image, steps = write_case(tmp_path / "in", FINER) / "case_0000.nii.gz", [[[1, 2, 3], [2, 3], 3], [2, 3], 1, 2]
    (folder / place).mkdir(exist_ok=True)
    keys = {"postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"] * 4}
    keys["postprocessing_kwargs"] = [{"labels_or_regions": step} for step in steps]
    (folder / place / "postprocessing.json").write_text(json.dumps(keys))
    raw = expected = segwright.load(folder, postprocessing=False).predict(image).array[0]
    for step in ([1, 2, 3], (2, 3), 1, 2):
        expected = remove_all_but_largest_component_from_segmentation(expected, step)
    assert (expected != raw).any()
    np.testing.assert_array_equal(segwright.load(folder).predict(image).array[0], expected)


def test_the_real_hippocampus_model(command, shared, tmp_path):
    folder, inputs = shared.nnunet_model("hippocampus"), tmp_path / "in"
    inputs.mkdir()
    shutil.copy(min((shared / "hippocampus" / "imagesTr").glob("h*")), inputs / "case_0000.nii.gz")
    assert command("predict", folder, inputs, "-o", tmp_path / "ours").status == 0
    assert_agree(
        tmp_path / "ours/case.nii.gz", oracle.predict(folder, inputs, tmp_path / "theirs", half=True) / "case.nii.gz"
    )
