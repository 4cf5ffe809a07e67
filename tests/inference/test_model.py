import shutil

import nibabel as nib
import numpy as np
import pytest
import toy
from scipy.ndimage import zoom

import segwright
from segwright import InputError, Volume

IMAGE, LABEL = toy.blobs((28, 24, 16), 99, (3, 7))


@pytest.fixture(scope="module")
def model(toy_run):
    return segwright.load(toy_run)


def least_dice(mask, truth):
    return min(toy.dice(mask == value, truth == value) for value in (3, 7))


@pytest.mark.parametrize("tta", ["auto", "none", "mirror"])
def test_six_small_volumes_are_learnt_in_150_steps(model, tmp_path, tta):
    mask = model.predict(toy.save(tmp_path / "new.nii.gz", IMAGE), tta=tta)
    assert set(np.unique(mask.array)) == {0, 3, 7}
    assert least_dice(mask.array[0], LABEL) > 0.9
    np.testing.assert_array_equal(mask.affine, toy.AFFINE)


def test_the_stored_order_does_not_change_the_mask(model, tmp_path):
    change = [[2, -1], [0, 1], [1, -1]]
    nib.save(nib.Nifti1Image(IMAGE, toy.AFFINE).as_reoriented(change), tmp_path / "turned.nii")
    expected = nib.orientations.apply_orientation(model.predict(Volume(IMAGE[None], toy.AFFINE)).array[0], change)
    np.testing.assert_array_equal(model.predict(tmp_path / "turned.nii").array[0], expected)


def test_a_finer_scan_gets_its_mask_on_its_own_grid_with_no_staircase(model):
    factors = (2, 1, 4)
    image, truth = (
        zoom(array, factors, order=order, grid_mode=True, mode="nearest") for array, order in ((IMAGE, 1), (LABEL, 0))
    )
    mask = model.predict(Volume(image[None], toy.AFFINE / [*factors, 1])).array[0]
    assert least_dice(mask, truth) > 0.85
    assert (mask[..., 0::4] != mask[..., 3::4]).any()


def test_what_the_model_cannot_take_is_explained(model):
    with pytest.raises(InputError, match=r"segwright\.Volume\("):
        model.predict(IMAGE)
    with pytest.raises(InputError, match=r"has 2 channel.*takes 1"):
        model.predict(Volume(np.stack([IMAGE, IMAGE]), toy.AFFINE))
    with pytest.raises(InputError, match="the model is 3D"):
        model.predict(Volume.from_spacing(IMAGE[:1]))
    with pytest.raises(InputError, match="past the limit"):
        model.predict(Volume(IMAGE[None], toy.AFFINE * [1000, 1000, 1000, 1]))


@pytest.mark.parametrize("name", ["final", "best", "latest"])
def test_each_checkpoint_is_a_model_on_its_own(toy_run, tmp_path, name):
    alone = shutil.copy(toy_run / "checkpoints" / f"{name}.safetensors", tmp_path)
    masks = [
        m.predict(Volume(IMAGE[None], toy.AFFINE))
        for m in (segwright.load(alone), segwright.load(toy_run, checkpoint=name))
    ]
    np.testing.assert_array_equal(masks[0].array, masks[1].array)
    assert least_dice(masks[0].array[0], LABEL) > 0.8


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no trained model"):
        segwright.load(tmp_path)
