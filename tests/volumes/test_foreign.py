"""SimpleITK's and nibabel's images give the volume that their file does."""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import stores
import tifffile
import toy
from PIL import Image

import segwright
from segwright import InputError, read
from segwright.volumes.foreign import convert_image
from segwright.volumes.orientation import canonical_orientation, count_dims

VALUES = np.random.default_rng(0).integers(0, 200, (4, 5, 6, 3)).astype(np.uint8)


def assert_alike(image, path):
    ours = convert_image(image)
    theirs = read(path)
    if len(ours.shape) < len(theirs.shape):  # NIfTI gives a plane of vectors a third axis
        ours = replace(ours, voxels=ours.array[..., None])
    np.testing.assert_array_equal(ours.array, theirs.array)
    dims = len(ours.shape)
    assert canonical_orientation(ours, count_dims(ours)) == canonical_orientation(theirs, count_dims(theirs))
    assert (ours.unit, ours.placed, ours.order) == (theirs.unit, theirs.placed, theirs.order)
    np.testing.assert_allclose(ours.affine[:, [*range(dims), 3]], theirs.affine[:, [*range(dims), 3]], atol=1e-5)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
@pytest.mark.parametrize(("dims", "is_vector"), [(2, False), (2, True), (3, False), (3, True)])
@pytest.mark.parametrize("is_oblique", [False, True])
def test_a_simpleitk_image_is_read_as_its_file(tmp_path, name, dims, is_vector, is_oblique):
    values = VALUES[0] if dims == 2 else VALUES
    image = sitk.GetImageFromArray(values if is_vector else values[..., 0], isVector=is_vector)
    image.SetSpacing([0.5, 0.75, 2][:dims])
    if is_oblique:
        image.SetOrigin([3, -4, 5][:dims])
        image.SetDirection(np.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, -1]])[:dims, :dims].ravel())
    sitk.WriteImage(image, tmp_path / name)
    assert_alike(image, tmp_path / name)
    assert_alike(sitk.ReadImage(tmp_path / name), tmp_path / name)


def test_a_picture_from_simpleitk_is_not_turned(tmp_path):
    Image.fromarray(VALUES[0]).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", VALUES[..., 0], imagej=True, metadata={"axes": "ZYX"})
    stores.dicom_file(tmp_path / "a.dcm", VALUES[0, ..., 0], "1.2.840.10008.5.1.4.1.1.7")
    for name in ("a.png", "a.tif", "a.dcm"):
        assert_alike(sitk.ReadImage(tmp_path / name), tmp_path / name)
    assert_alike(sitk.GetImageFromArray(VALUES[0], isVector=True), tmp_path / "a.png")


@pytest.mark.parametrize("values", [VALUES, VALUES[..., 0], VALUES[0, ..., 0]])
def test_a_nibabel_image_is_read_as_its_file_and_is_left_unchanged(tmp_path, values):
    image = nib.Nifti1Image(values, toy.AFFINE.copy())
    image.header.set_xyzt_units("micron")
    image.affine[0, 3] += 7
    assert_alike(image, nib.save(image, tmp_path / "a.nii.gz") or tmp_path / "a.nii.gz")
    assert_alike(nib.load(tmp_path / "a.nii.gz"), tmp_path / "a.nii.gz")
    convert_image(image).save(tmp_path / "b.nii")
    np.testing.assert_array_equal(nib.load(tmp_path / "b.nii").affine, nib.load(tmp_path / "a.nii.gz").affine)
    assert not hasattr(image.header, "affines")


def test_other_objects_are_not_taken_and_complex_values_are_refused():
    assert convert_image(VALUES) is None
    np.testing.assert_allclose(convert_image(nib.MGHImage(VALUES[..., 0], stores.RAS)).affine, stores.RAS)
    with pytest.raises(InputError, match="complex"):
        convert_image(sitk.Image([4, 4], sitk.sitkComplexFloat32))


def test_a_model_gives_these_images_the_mask_of_their_file(tmp_path):
    sample = Path(__file__).parents[1] / "samples" / "format-1"
    model = segwright.load(sample / "run")
    path = tmp_path / "scan.nii.gz"
    sitk.WriteImage(sitk.ReadImage(min((sample / "data" / "images").iterdir())), path)
    expected = model.predict(path)
    assert expected.array.any()
    for image in (sitk.ReadImage(path), nib.load(path)):
        model.predict(image).save(tmp_path / "mask.nii.gz")
        mask = read(tmp_path / "mask.nii.gz")
        np.testing.assert_array_equal(mask.array, expected.array)
        np.testing.assert_allclose(mask.affine, expected.affine, atol=1e-4)
    picture = min((sample / "data" / "images").iterdir())
    np.testing.assert_array_equal(
        model.predict(sitk.GetArrayFromImage(sitk.ReadImage(picture))), model.predict(picture)
    )
