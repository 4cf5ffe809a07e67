"""NRRD, MetaImage, DICOM, folders of slices, HDF5 and Zarr."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import h5py
import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import stores
import toy
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from segwright import InputError, Volume, read
from segwright.volumes.box import Box
from segwright.volumes.formats import list_source_files, mask_extension
from segwright.volumes.reading import read_label

ARRAY = np.random.default_rng(0).integers(0, 250, (12, 9, 7)).astype(np.int16)


def zyx(volume):
    return volume.in_order("zyx").array[0]


@pytest.mark.parametrize("kind", stores.WRITERS)
def test_each_format_gives_the_values_and_takes_a_mask_on_its_grid(tmp_path, kind):
    path = stores.store(tmp_path / "Zellkerne é 細胞", "a", kind, ARRAY)
    image = read(path)
    np.testing.assert_array_equal(zyx(image), ARRAY)
    np.testing.assert_array_equal(read(path).read(Box((1, 2, 3), (4, 5, 6))), image.array[:, 1:4, 2:5, 3:6])
    assert image.in_order("zyx").spacing == pytest.approx((1, 1, 1) if kind == "-slices" else stores.SPACING)
    if image.placed:
        np.testing.assert_allclose(image.affine, stores.RAS, atol=1e-6)
    target = tmp_path / "out" / ("a" + mask_extension(path, [0, 300]))
    for value in (1, 300):  # the second replaces the first
        image.holding((image.array > 99).astype(np.uint16) * value).save(target)
    np.testing.assert_array_equal(zyx(read(target)), (ARRAY > 99) * 300)
    np.testing.assert_allclose(read(target).affine, image.affine, atol=1e-6)
    files = {file for file in target.parent.rglob("*") if file.is_file() and file.parent.name != ".segwright"}
    assert files == set(list_source_files(target))


@pytest.mark.parametrize("kind", stores.WRITERS)
def test_a_file_that_is_cut_short_is_named(tmp_path, kind):
    path = stores.store(tmp_path, "broken", kind, ARRAY)
    largest = max(list_source_files(path), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size * 9 // 10 - 20])
    with pytest.raises(InputError, match="broken"):
        _ = read(path).array


def test_itk_sees_a_mask_where_it_sees_its_image(shared, tmp_path):
    samples = json.loads((shared / "formats" / "expected.json").read_text())
    paths = [shared / "formats" / s["path"] for s in samples if s["path"].startswith(("nrrd", "meta", "analyze"))]
    for index, path in enumerate([*paths, shared / "formats/dicom/CT_small.dcm"]):
        image, target = read(path), tmp_path / f"{index}{mask_extension(path, [0])}"
        image.holding(np.ones((1, *image.shape), np.uint8)).save(target)
        before, after = sitk.ReadImage(path), sitk.ReadImage(target)
        for getter in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
            assert getattr(after, getter)() == pytest.approx(getattr(before, getter)(), abs=1e-4), path


@given(
    ending=st.sampled_from([".nii", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd"]),
    turn=st.tuples(*[st.floats(-3, 3)] * 3),
    sizes=st.tuples(*[st.floats(0.01, 9) | st.floats(-9, -0.01)] * 3),
    shear=st.sampled_from([0, 1e-3, 0.3]),
)
def test_any_geometry_survives_writing_and_reading(tmp_path_factory, ending, turn, sizes, shear):
    affine = nib.affines.from_matvec(
        Rotation.from_rotvec(turn).as_matrix() @ (np.eye(3) + shear * np.eye(3, k=1)) * sizes, turn
    )
    path = tmp_path_factory.mktemp("geometry") / f"a{ending}"
    Volume(ARRAY[None], affine).save(path)
    np.testing.assert_array_equal(read(path).array[0], ARRAY)
    np.testing.assert_allclose(read(path).affine, affine, atol=1e-4)


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd", "a.tif", "a.h5", "a.zarr"])
@pytest.mark.parametrize("kind", [".mha", ".h5"])
def test_a_mask_saved_in_another_format_keeps_its_fastest_axis(tmp_path, kind, name):
    read(stores.store(tmp_path, "image", kind, ARRAY)).save(tmp_path / name)
    np.testing.assert_array_equal(zyx(read(tmp_path / name)), ARRAY)


@pytest.mark.parametrize("name", ["a.nii", "a.mha", "a.nrrd", "a.tif", "a.h5", "a.zarr"])
@pytest.mark.parametrize("shape", [(3, 6, 5), (3, 7, 6, 5)])
def test_a_colour_mask_fits_each_format(tmp_path, name, shape):
    colours = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    Volume.from_spacing(colours).save(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name).in_order("zyx").array, colours)


def test_a_header_never_overwrites_a_strangers_voxels(tmp_path):
    (tmp_path / "a.img").write_text("mine")
    with pytest.raises(InputError, match=r"overwrite a\.img"):
        Volume(ARRAY[None], np.eye(4)).save(tmp_path / "a.hdr")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_nrrd_in_micrometres_in_ras_and_with_no_geometry(tmp_path):
    stores.nrrd_file(
        tmp_path / "a.nrrd", ARRAY, stores.RAS, space="right-anterior-superior", **{"space units": ["um"] * 3}
    )
    np.testing.assert_allclose(read(tmp_path / "a.nrrd").affine[:3], stores.RAS[:3] / 1e3)
    read(tmp_path / "a.nrrd").save(tmp_path / "b.nrrd")
    header = nrrd.read_header(str(tmp_path / "b.nrrd"))
    assert header["space units"] == ["um"] * 3
    np.testing.assert_allclose(np.abs(header["space directions"]), stores.RAS[:3, :3])
    nrrd.write(str(tmp_path / "c.nrrd"), ARRAY)
    assert (read(tmp_path / "c.nrrd").unit, read(tmp_path / "c.nrrd").placed) == ("voxel", False)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_a_fourth_axis_holds_channels(tmp_path, name):
    sitk.WriteImage(sitk.GetImageFromArray(np.stack([ARRAY, -ARRAY]), isVector=False), tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name).array, [ARRAY.T, -ARRAY.T])


def test_a_tilted_series_deep_in_an_export_with_other_objects_beside_it(tmp_path, caplog):
    folder = tmp_path / "patient" / "study" / "series"
    stores.dicom(folder, ARRAY, shift=(0, 0.4, 0))
    for kind in ("481.3", "11.1", "66", "104.1"):
        stores.dicom_file(folder / f"{kind}.dcm", None, f"1.2.840.10008.5.1.4.1.1.{kind}")
    stores.dicom_file(folder / "scout.dcm", ARRAY[:, 0], SeriesInstanceUID="1.2.3")
    (folder / "README").write_text("notes")
    volume = read(tmp_path / "patient")
    np.testing.assert_array_equal(zyx(volume), ARRAY)
    assert volume.affine[:3, 2] == pytest.approx([0, -0.4, 2])
    assert "scout.dcm" in caplog.text


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: (folder / "IM35").unlink(), "not evenly spaced: IM28 and IM42 lie 4 mm apart"),
        (lambda folder: stores.dicom(folder, ARRAY, "1.2.4", "B{}"), "several DICOM series"),
        (lambda folder: stores.dicom(folder, ARRAY[:2], names="copy{}"), "lie at one position"),
    ],
)
def test_a_series_that_is_no_even_stack_is_refused(tmp_path, harm, message):
    stores.dicom(tmp_path, ARRAY)
    harm(tmp_path)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_an_x_ray_is_upright_with_bone_bright_and_gets_a_png(tmp_path):
    pixels, kind = ARRAY[0].astype(np.uint8), "1.2.840.10008.5.1.4.1.1.1.1"
    path = stores.dicom_file(
        tmp_path / "a", pixels, kind, ImagerPixelSpacing=[0.2, 0.1], PhotometricInterpretation="MONOCHROME1"
    )
    assert read(path).spacing[:2] == pytest.approx((0.1, 0.2))
    read(path).save(tmp_path / ("b" + mask_extension(path, [0, 1])))
    np.testing.assert_array_equal(Image.open(tmp_path / "b.png"), 255 - pixels)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("a.lsm", None, "Zeiss LSM.*bfconvert"),
        ("a.OIR", None, "Olympus.*bfconvert"),
        ("a.dcm", "481.3", "RTSTRUCT.*label of that series"),
        ("a", "66.4", "DICOM-SEG.*label of that series"),
    ],
)
def test_other_formats_are_refused_by_name_with_a_route(tmp_path, name, kind, message):
    (tmp_path / name).touch()
    if kind:
        stores.dicom_file(tmp_path / name, None, "1.2.840.10008.5.1.4.1.1." + kind)
    for path in (tmp_path / name, tmp_path)[: 2 if kind else 1]:
        with pytest.raises(InputError, match=message):
            read(path)


def test_slices_with_a_gap_or_of_several_kinds(tmp_path, caplog):
    folder = stores.store(tmp_path, "a", "-slices", ARRAY)
    (folder / "slice5.png").unlink()
    assert read(folder).shape == (11, 9, 7)
    assert "missing after slice4.png" in caplog.text
    for name, message in (("slice5.png", "slice5.png has shape"), ("overview.png", "is not one volume")):
        Image.new("L", (3, 3)).save(folder / name)
        with pytest.raises(InputError, match=message):
            read(folder)


def test_hdf5_arrays_are_found_by_role_or_by_path(tmp_path):
    path = tmp_path / "a.h5"
    stores.hdf5(path, ARRAY, "volumes/raw")
    stores.hdf5(path, ARRAY // 100, "volumes/labels/cells")
    assert (read(path).array.max(), read_label(path).array.max()) == (249, 2)
    stores.hdf5(path, ARRAY // 50, "volumes/labels/nuclei")
    assert read_label(path / "volumes/labels/nuclei").array.max() == 4
    with pytest.raises(InputError, match=r"cells, volumes/labels/nuclei.*a\.h5/volumes"):
        read_label(path)
    with pytest.raises(InputError, match="is not an array in that file"):
        read(path / "absent")
    with pytest.raises(InputError, match="may hold other arrays"):
        read(path).save(path)


@pytest.mark.parametrize("how", ["axistags", "axes", "labels"])
def test_hdf5_axes_come_from_the_file(tmp_path, how):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=ARRAY.T[..., None])
        array.attrs[how] = json.dumps({"axes": [{"key": key} for key in "xyzc"]}) if how == "axistags" else "xyzc"
        for dimension, key in zip(array.dims, "xyzc" * (how == "labels"), strict=False):
            dimension.label = key
    np.testing.assert_array_equal(read(tmp_path / "a.h5").array[0], ARRAY)
    read(tmp_path / "a.h5").save(tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as file:
        np.testing.assert_array_equal(np.squeeze(file["x"]), ARRAY.T)


@pytest.mark.parametrize(("axes", "version"), [("tczyx", 2), ("tczyx", 3), ("tcxyz", 2)])
def test_a_zarr_mask_has_its_images_axes_and_transforms(tmp_path, axes, version):
    stores.ome_zarr(tmp_path / "a.zarr", ARRAY, axes, version)
    for path in (tmp_path / "a.zarr" / "s0", tmp_path / "a.zarr"):
        np.testing.assert_array_equal(read(path).array[0], ARRAY)
        assert read(path).spacing == stores.SPACING
    read(path).save(tmp_path / "b.zarr")
    before, after = (zarr.open_group(tmp_path / name, mode="r") for name in ("a.zarr", "b.zarr"))
    (old,), (new,) = (group.attrs.get("ome", group.attrs)["multiscales"] for group in (before, after))
    assert new["axes"] == old["axes"]
    assert new["datasets"][0]["coordinateTransformations"] == old["datasets"][0]["coordinateTransformations"]
    np.testing.assert_array_equal(after["0"], before["s0"])


def test_a_zarr_holds_its_own_label(tmp_path):
    stores.ome_zarr(tmp_path / "a.zarr", ARRAY)
    zarr.create_group(tmp_path / "a.zarr/labels", zarr_format=2, attributes={"labels": ["cells"]})
    stores.ome_zarr(tmp_path / "a.zarr/labels/cells", ARRAY // 100)
    assert (read(tmp_path / "a.zarr").array.max(), read_label(tmp_path / "a.zarr").array.max()) == (249, 2)


def test_a_zarr_that_would_unpickle_is_refused(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=ARRAY, zarr_format=2)
    metadata = json.loads((tmp_path / "a.zarr/.zarray").read_text())
    (tmp_path / "a.zarr/.zarray").write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    with pytest.raises(InputError, match="pickle"):
        read(tmp_path / "a.zarr")


def test_damaged_nrrds_can_be_read_in_threads(tmp_path):
    path = stores.store(tmp_path, "a", ".nrrd", ARRAY)
    path.write_bytes(path.read_bytes()[:-300])

    def is_refused(_):
        with pytest.raises(InputError):
            _ = read(path).array

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(is_refused, range(600)))


@pytest.mark.parametrize("name", ["50% dose.mhd", "a%d.nhdr"])
def test_a_mask_that_would_not_read_back_is_not_kept(tmp_path, name):
    with pytest.raises(InputError, match="could not be written"):
        Volume(ARRAY[None], np.eye(4)).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_voxels_left_by_a_killed_writer_are_replaced(tmp_path):
    toy.touch(tmp_path, "a.zraw", ".12.x/new/a.mhd")
    Volume(ARRAY[None], np.eye(4)).save(tmp_path / "a.mhd")
    np.testing.assert_array_equal(read(tmp_path / "a.mhd").array[0], ARRAY)


def test_a_time_series_gets_its_mask_along_time(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=ARRAY[:, None, None])
    read(tmp_path / "a.zarr").save(tmp_path / "b.zarr")
    np.testing.assert_array_equal(zarr.open(tmp_path / "b.zarr/0"), ARRAY[:, None, None])


def test_a_cut_stack_is_refused_even_if_tifffile_was_silenced(tmp_path, caplog):
    path = stores.store(tmp_path, "a", ".ome.tif", ARRAY)
    path.write_bytes(path.read_bytes()[:-900])
    with caplog.at_level("CRITICAL", "tifffile"), pytest.raises(InputError, match="cut short"):
        read(path)


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.bmp"])
def test_a_palette_is_read_from_the_header(tmp_path, name):
    picture = Image.fromarray(np.eye(4, dtype=np.uint8))
    picture.putpalette([1, 2, 3, 200, 100, 50])
    picture.save(tmp_path / name)
    volume = read(tmp_path / name)
    assert volume.header.palette[volume.array[0, 0, :2]].tolist() == [[200, 100, 50], [1, 2, 3]]
