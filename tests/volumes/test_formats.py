import json

import nibabel as nib
import numpy as np
import pytest
import tifffile
import toy
from PIL import Image

from segwright import InputError, Volume, read
from segwright.volumes.box import Box
from segwright.volumes.formats import mask_extension
from segwright.volumes.formats.names import file_extension


def test_public_samples_give_the_expected_values_and_positions(shared):
    samples = json.loads((shared / "formats" / "expected.json").read_text())
    assert len(samples) > 40
    for sample in samples:
        volume, name = read(shared / "formats" / sample["path"] / sample.get("dataset", "")), sample["path"]
        array = volume.array.astype(np.float64)
        assert list(array.shape) == sample["shape"], name
        assert [array.sum(), array.min(), array.max()] == pytest.approx([sample[k] for k in ("sum", "min", "max")]), (
            name
        )
        weights = (array - array.min()).sum(0)
        centroid = (np.indices(weights.shape) * weights).reshape(weights.ndim, -1).sum(1) / weights.sum()
        assert centroid == pytest.approx(sample["centroid_index"], abs=0.002), name
        if sample["voxel_size_mm"]:
            assert volume.spacing == pytest.approx(sample["voxel_size_mm"], rel=1e-4, abs=0), name
        else:
            assert volume.unit == "voxel", name
        for segment, ours in zip(sample.get("segments", ()), getattr(volume.header, "segments", ()), strict=True):
            assert [ours.name, ours.layer, ours.value, (array[ours.layer] == ours.value).sum()] == [*segment.values()]
        if sample["centroid_ras_mm"]:
            assert (volume.affine @ [*[*centroid, 0][:3], 1])[:3] == pytest.approx(
                sample["centroid_ras_mm"], abs=0.01
            ), name


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
def test_a_mask_keeps_both_forms_of_a_skewed_header_and_loses_its_scaling(tmp_path, kind):
    sform = toy.AFFINE + np.array([[0, 1e-3, 0, 0]] + [[0] * 4] * 3)
    image = kind(np.linspace(0, 1, 60).reshape(3, 4, 5), None, dtype=np.int16)
    image.set_qform(toy.AFFINE, code=1)
    image.set_sform(sform, code=2)
    nib.save(image, tmp_path / "image.nii")
    mask = np.arange(60, dtype=np.uint8).reshape(1, 3, 4, 5)
    read(tmp_path / "image.nii").holding(mask).save(tmp_path / "mask.nii.gz")
    before, after = nib.load(tmp_path / "image.nii"), nib.load(tmp_path / "mask.nii.gz")
    assert type(after) is kind
    for form in ("get_sform", "get_qform"):
        np.testing.assert_equal(getattr(after, form)(coded=True), getattr(before, form)(coded=True))
    np.testing.assert_array_equal(after.get_fdata(), mask[0])


def test_nifti_in_micrometres_is_read_in_mm_and_written_as_it_was(tmp_path):
    image = nib.Nifti1Image(np.zeros((3, 4, 5), np.uint8), np.diag([500, 500, 2000, 1]))
    image.header.set_xyzt_units("micron")
    nib.save(image, tmp_path / "a.nii")
    volume = read(tmp_path / "a.nii")
    volume.save(tmp_path / "b.nii")
    assert volume.spacing == pytest.approx((0.5, 0.5, 2))
    assert nib.load(tmp_path / "b.nii").header.get_zooms() == (500, 500, 2000)


def test_a_part_of_a_volume_stays_where_it_was(tmp_path):
    whole = read(toy.save(tmp_path / "a.nii", np.arange(60, dtype=np.uint8).reshape(3, 4, 5)))
    whole.cropped(Box((1, 0, 2), (3, 4, 4))).save(tmp_path / "part.nii")
    part = read(tmp_path / "part.nii")
    np.testing.assert_array_equal(part.array, whole.array[:, 1:, :, 2:4])
    np.testing.assert_allclose(part.affine[:, 3], whole.affine @ [1, 0, 2, 1])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32])
@pytest.mark.parametrize("name", ["a.tif", "a.ome.tiff"])
@pytest.mark.parametrize("shape", [(5, 6), (3, 5, 6), (4, 5, 3)])
def test_tiff_masks_keep_values_and_voxel_size(tmp_path, dtype, name, shape):
    spacing = (5e-5, 4.6e-6, 4.5e-6)[-len(shape) :]
    array = np.arange(np.prod(shape), dtype=dtype).reshape(1, *shape)
    Volume.from_spacing(array, spacing).save(tmp_path / name)
    back = read(tmp_path / name)
    np.testing.assert_array_equal(back.array, array)
    assert back.spacing == pytest.approx(spacing, rel=1e-5)


def test_a_tiff_written_page_by_page_is_a_stack(tmp_path):
    stack = np.arange(5 * 6 * 7, dtype=np.uint8).reshape(5, 6, 7)
    for page in stack:
        tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    np.testing.assert_array_equal(read(tmp_path / "a.tif").array[0], stack)


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}])
def test_a_tiff_with_time_and_depth_is_one_volume_after_another(tmp_path, options):
    movie = np.arange(2 * 3 * 2 * 8 * 9, dtype=np.uint16).reshape(2, 3, 2, 8, 9)
    tifffile.imwrite(tmp_path / "a.tif", movie, metadata={"axes": "TZCYX"}, **options)
    volume = read(tmp_path / "a.tif")
    assert np.array_equal(np.asarray(volume), np.moveaxis(movie, 2, 0))
    assert np.array_equal(volume.voxels[:, 2:5, 1:4, :], np.moveaxis(movie, 2, 0).reshape(2, 6, 8, 9)[:, 2:5, 1:4])


def test_png_holds_16_bits(tmp_path):
    array = np.array([[[0, 300], [65535, 1]]], np.uint16)
    Volume.from_spacing(array).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path / "a.png").array, array)


def test_a_jpeg_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    volume = read(tmp_path / "a.jpg")
    assert volume.shape == volume.array.shape[1:] == (8, 4)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.png", "a.tif"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_damaged_file_is_named(tmp_path, name, share):
    noise = np.random.default_rng(0).integers(0, 255, (60, 60) + (4,) * (".nii" in name), np.uint8)
    path = toy.save(tmp_path / name, noise)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        _ = read(path).array


def test_a_mask_is_never_written_lossily(tmp_path):
    with pytest.raises(InputError, match="without loss"):
        Volume.from_spacing(np.zeros((1, 4, 4), np.uint8)).save(tmp_path / "a.jpg")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("image", "values", "expected"),
    [
        ("a.NII.GZ", [0, 1], ".NII.GZ"),
        ("a.b.jpeg", [0, 1], ".png"),
        ("a.png", [0, 70000], ".tif"),
        ("a.png", [-1], ".tif"),
    ],
)
def test_a_mask_takes_the_nearest_ending_that_holds_it(tmp_path, image, values, expected):
    assert file_extension(tmp_path / image)
    assert mask_extension(tmp_path / image, values) == expected
