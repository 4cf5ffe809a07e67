"""Labels that do not come voxel for voxel like their image: cropped, empty, a picture a slice, or a mask a frame."""

import nibabel as nib
import numpy as np
import pytest
import stores
from PIL import Image

import segwright
from segwright import InputError, read
from segwright.data.layouts.datasets import find_dataset
from segwright.data.reader import CaseReader, check_headers
from segwright.errors import Faults

MASK = np.zeros((10, 12, 8), np.uint8)
MASK[2:6, 3:8, 2:5] = 1
MASK[3, 4, 1] = 1
AFFINE = nib.affines.from_matvec(np.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 2]]), [30, -20, 11])


def save(path, array, affine=AFFINE, box=np.s_[:, :, :]):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine).slicer[box], path)
    return path


def labels_of(root, *, trust_grid=False):
    dataset = find_dataset(root)
    faults = Faults()
    cases, _ = check_headers(dataset.cases.values(), faults)
    faults.refuse()
    reader = CaseReader("semantic", dataset, threshold=None, trust_grid=trust_grid)
    return [reader.read_files(case)[1].array[0] for case in cases]


def dice(predictions, truth):
    return segwright.evaluate(predictions, truth)["mean"]["dice"]


@pytest.mark.parametrize("box", [np.s_[:, :, 1:5], np.s_[1:7, 9:1:-1, 1:], np.s_[:, :, :5], np.s_[:, :, 3:4]])
def test_a_cropped_label_is_background_elsewhere(tmp_path, box):
    expected = np.zeros_like(MASK)
    expected[box] = MASK[box]
    save(tmp_path / "data/images/a.nii", MASK * 9)
    save(tmp_path / "data/labels/a.nii", MASK, box=box)
    np.testing.assert_array_equal(labels_of(tmp_path / "data"), [expected])
    predicted = expected.copy()
    predicted[9, 11, 7] = 1  # outside the crop, and a false positive all the same
    save(tmp_path / "out/a.nii", predicted)
    right = 2 * expected.sum() / (2 * expected.sum() + 1)
    assert dice(tmp_path / "out", tmp_path / "data") == pytest.approx(right, abs=1e-4)
    assert dice(tmp_path / "data/labels", tmp_path / "out") == pytest.approx(right, abs=1e-4)


def test_a_label_of_a_cropped_image_is_cut_to_it(tmp_path, caplog):
    save(tmp_path / "images/a.nii", MASK * 9, box=np.s_[1:, :, 2:])
    save(tmp_path / "labels/a.nii", MASK)
    np.testing.assert_array_equal(labels_of(tmp_path), [MASK[1:, :, 2:]])
    assert "lies outside" in caplog.text


@pytest.mark.parametrize(
    ("shift", "depth", "message"), [(0, 7, "has shape"), (0.5, 5, "has shape"), (100, 5, "outside"), (100, 8, "200 mm")]
)
def test_a_label_that_is_no_crop_is_refused(tmp_path, shift, depth, message):
    save(tmp_path / "images/a.nii", MASK * 9)
    save(tmp_path / "labels/a.nii", MASK[..., :depth], AFFINE @ nib.affines.from_matvec(np.eye(3), [0, 0, shift]))
    with pytest.raises(InputError, match=message):
        labels_of(tmp_path)


def test_each_organs_mask_may_have_a_crop_of_its_own(tmp_path):
    other = np.zeros_like(MASK)
    other[7:9, 8:11, 6:] = 1
    save(tmp_path / "images/a.nii", MASK * 9)
    save(tmp_path / "labels/a/aorta.nii", np.zeros((1, 1, 1), np.uint8), np.eye(4))
    save(tmp_path / "labels/a/kidney.nii", other, box=np.s_[7:9, 8:11, 6:])
    save(tmp_path / "labels/a/liver.nii", MASK, box=np.s_[2:6, 3:8, 1:5])
    np.testing.assert_array_equal(labels_of(tmp_path), [2 * other + 3 * MASK])


def test_a_label_that_follows_its_images_qform_is_on_its_grid(tmp_path):
    image = nib.Nifti1Image(MASK * 9, stores.RAS)
    image.set_qform(AFFINE, code=1)
    image.set_sform(AFFINE @ nib.affines.from_matvec(np.eye(3), [5, 0, 0]), code=2)
    save(tmp_path / "labels/a.nii", MASK)
    (tmp_path / "images").mkdir()
    nib.save(image, tmp_path / "images/a.nii")
    np.testing.assert_array_equal(labels_of(tmp_path), [MASK])


@pytest.mark.parametrize("names", [{}, {"lesion": 1}])
def test_an_empty_slicer_segmentation_is_a_negative_case(tmp_path, names):
    (tmp_path / "labels").mkdir()
    for case, value in (("a", 1), ("b", 2), ("c", 0)):
        save(tmp_path / f"images/{case}.nii", MASK * 9, stores.RAS)
        save(tmp_path / f"out/{case}.nii", MASK, stores.RAS)
        stores.slicer(tmp_path / f"labels/{case}.seg.nrrd", MASK.T * value, {"lesion": value})
    empty = tmp_path / "labels/c.seg.nrrd"
    stores.nrrd_file(empty, np.zeros((1, 1, 1), np.uint8), np.eye(4), Segmentation_MasterRepresentation="Binary")
    if names:
        stores.slicer(empty, np.zeros((1, 1, 1), np.uint8), names, np.eye(4))
    np.testing.assert_array_equal(labels_of(tmp_path), [MASK, MASK, 0 * MASK])
    assert segwright.evaluate(tmp_path / "out", tmp_path)["cases"]["c"]["classes"]["lesion"]["dice"] == 0


def series_with_masks(root, image_name, mask_name):
    """The slices are numbered from the head down, so the volume holds them in reverse."""
    (root / "labels/a").mkdir(parents=True)
    for index, plane in enumerate(MASK.T):
        place = {"ImagePositionPatient": [0, 0, -2 * index], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        path = root / f"images/a/{image_name(index)}.dcm"
        stores.dicom_file(path, plane * 9, InstanceNumber=index + 1, PixelSpacing=[1, 1], **place)
        Image.fromarray(plane).save(root / f"labels/a/{mask_name(index)}.png")


def numbered(index):
    return f"IM{index + 1:03}"


def uid(index):
    return f"1.2.{index * 7 % 10}.{index * 3 % 10}"


def hashed(index):
    return f"ID_{index * 2654435761 % 2**32:08x}"


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        (numbered, numbered),
        (uid, uid),
        (hashed, hashed),
        (uid, lambda index: f"{uid(index)}_mask"),
        (numbered, lambda index: f"liver_GT_{index:03}"),
    ],
)
def test_slice_masks_follow_the_names_of_the_dicom_files(tmp_path, image_name, mask_name):
    series_with_masks(tmp_path / "data", image_name, mask_name)
    image = read(tmp_path / "data/images/a")
    np.testing.assert_array_equal(labels_of(tmp_path / "data"), image.array > 0)
    image.holding(image.array // 9).save(tmp_path / "out/a.nii")
    assert dice(tmp_path / "out", tmp_path / "data") == dice(tmp_path / "out", tmp_path / "data/labels") == 1


def test_slice_masks_that_name_no_slice_or_miss_one_are_refused(tmp_path):
    series_with_masks(tmp_path / "unnamed", uid, numbered)
    with pytest.raises(InputError, match=r"by position and in another by number.*trust_grid"):
        labels_of(tmp_path / "unnamed")
    np.testing.assert_array_equal(labels_of(tmp_path / "unnamed", trust_grid=True), [MASK])
    series_with_masks(tmp_path / "gap", numbered, numbered)
    (tmp_path / "gap/labels/a/IM004.png").unlink()
    with pytest.raises(InputError, match=r"no mask for the DICOM slice.*IM004"):
        labels_of(tmp_path / "gap")


def four_dimensional(root, label, step):
    for folder, array in (("images", np.stack([MASK * 9] * 4, -1)), ("labels", label)):
        image = nib.Nifti1Image(array, AFFINE)
        image.header.set_xyzt_units("mm", "sec")
        image.header["pixdim"][4] = step
        (root / folder).mkdir()
        nib.save(image, root / folder / "a.nii")


@pytest.mark.parametrize("step", [0.04, 1])
def test_a_mask_for_each_frame_of_a_cine_is_refused(tmp_path, step):
    four_dimensional(tmp_path, np.stack([np.roll(MASK, frame % 2, 0) * 2 for frame in range(4)], -1), step)
    with pytest.raises(InputError, match=r"fourth axis .* time"):
        labels_of(tmp_path)


@pytest.mark.parametrize("step", [1, 2.5])
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_channels_under_a_time_unit_stay_channels(tmp_path, is_one_hot, step):
    label = MASK * (np.arange(8, dtype=np.uint8) % 3 + 1)
    four_dimensional(tmp_path, np.eye(4, dtype=np.uint8)[label] if is_one_hot else label, step)
    np.testing.assert_array_equal(labels_of(tmp_path), [label])
