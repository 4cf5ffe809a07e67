import nibabel as nib
import numpy as np
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from segwright import InputError
from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.images.loading import read_image
from segwright.data.labels.scheme import build_scheme
from segwright.data.labels.smoothing import require_sharp
from segwright.data.labels.values import read_mask, unique_values
from segwright.data.reader import CaseReader

IMAGE, LABEL = toy.blobs((12, 10, 8), 0)


@given(st.sets(st.integers(-500, 100_000), min_size=2, max_size=30))
def test_the_users_values_come_back(values):
    mask = np.random.default_rng(0).permutation(np.repeat(sorted(values), 4)).reshape(1, 2, -1)
    scheme = build_scheme(unique_values(mask), Description())
    assert set(scheme.values) == values
    np.testing.assert_array_equal(scheme.to_values(scheme.to_classes(mask)), mask)


def test_the_ignore_label_is_no_class():
    scheme = build_scheme({0, 1, 2}, Description(classes={"a": (1,)}, ignore=2))
    assert scheme.to_classes(np.array([[0, 1, 2]])).tolist() == [[0, 1, 255]]


def test_colours_are_labels_and_come_back_as_colours(tmp_path):
    colours = np.array([[(0, 0, 0), (255, 0, 0)], [(0, 128, 0), (255, 255, 255)]], np.uint8)
    mask = read_mask(toy.save(tmp_path / "a.png", colours)).array
    scheme = build_scheme(unique_values(mask), Description())
    assert [structure.name for structure in scheme.structures] == ["255", "#008000", "#ff0000"]
    np.testing.assert_array_equal(scheme.to_stored(mask[0]), np.moveaxis(colours, -1, 0))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA"])
def test_a_grey_mask_saved_in_colour_is_the_same_mask(tmp_path, mode):
    grey = np.array([[0, 255], [7, 0]], np.uint8)
    Image.fromarray(grey).convert(mode).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png").array[0], grey)


def test_fractions_need_a_threshold(tmp_path):
    path = toy.save(tmp_path / "a.nii", (LABEL > 0) * np.float32(10.92))
    with pytest.raises(InputError, match=r"10\.92.*threshold"):
        read_mask(path)
    np.testing.assert_array_equal(read_mask(path, threshold=0).array[0], LABEL > 0)


def test_smoothed_masks_are_told_from_many_classes(tmp_path):
    disc = toy.blobs((90, 90), 0, [255])[1]
    jpeg = read_mask(toy.save(tmp_path / "a.jpg", disc)).array[0]
    for mask in (gaussian_filter(disc, 1), jpeg):
        with pytest.raises(InputError, match=r"smoothed.*threshold=127"):
            require_sharp(mask, (), "a", are_classes=True)
    require_sharp(np.arange(100).reshape(10, 10).repeat(5, 0).repeat(5, 1), (), "a", are_classes=True)
    with pytest.raises(InputError, match="4900 different label values"):
        require_sharp(np.arange(4900).reshape(70, 70), (), "a", are_classes=True)


def test_values_without_information_are_dropped_or_filled(tmp_path, caplog):
    rgb = np.random.default_rng(0).integers(0, 255, (6, 7, 3), np.uint8)
    Image.fromarray(rgb).convert("RGBA").save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image([tmp_path / "a.png"]).array, np.moveaxis(rgb, -1, 0))
    holed = IMAGE.copy()
    holed[0, 0, 0] = np.nan
    assert np.isfinite(read_image([toy.save(tmp_path / "b.nii", holed)]).array).all()
    assert "b.nii holds NaN" in caplog.text


def pair(folder, label, affine, **options):
    case = Case("a", (toy.save(folder / "image.nii", IMAGE),), toy.save(folder / "label.nii", label, affine))
    dataset = Dataset(folder, {"a": case}, Description(), {})
    reader = CaseReader("semantic", dataset, **{"threshold": None, "trust_grid": False} | options)
    return reader.read_files(case)[1].array[0]


def test_a_label_in_another_stored_order_or_with_a_rounded_header_is_the_same_label(tmp_path):
    turned = nib.Nifti1Image(LABEL, toy.AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    np.testing.assert_array_equal(pair(tmp_path, np.asarray(turned.dataobj), turned.affine), LABEL)
    np.testing.assert_array_equal(pair(tmp_path, LABEL, toy.AFFINE * (1 + 1e-6 * np.eye(4)[:, :1])), LABEL)


def test_a_label_that_lies_elsewhere_is_refused_unless_the_grid_is_trusted(tmp_path):
    moved = toy.AFFINE.copy()
    moved[1, 3] += 200
    with pytest.raises(InputError, match=r"200 mm.*trust_grid"):
        pair(tmp_path, LABEL, moved)
    np.testing.assert_array_equal(pair(tmp_path, LABEL, moved, trust_grid=True), LABEL)


def test_a_label_of_another_shape_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"label\.nii: has shape 11 x 10 x 8, but .* 12 x 10 x 8"):
        pair(tmp_path, LABEL[1:], toy.AFFINE)
