"""What HDF5, N5 and Zarr state about their arrays."""

import json
import logging

import h5py
import numpy as np
import pytest
import stores
import zarr

from segwright import InputError, read
from segwright.data.images.grids import match_grid
from segwright.data.images.loading import read_image
from segwright.volumes.reading import read_label

STACK = np.random.default_rng(0).integers(1, 250, (5, 6, 8)).astype(np.uint8)


def hdf5(path, own, group=()):
    with h5py.File(path, "w") as file:
        array = file.create_dataset("volumes/raw", data=STACK)
        array.attrs.update(own)
        array.parent.attrs.update(group)
    return path


def n5(path, own, group=(), level="s0", shape=STACK.shape):
    layout = {"dimensions": shape[::-1], "blockSize": shape[::-1], "dataType": "uint8", "compression": {"type": "raw"}}
    (path / level).mkdir(parents=True)
    (path / "attributes.json").write_text(json.dumps(dict(group)))
    (path / level / "attributes.json").write_text(json.dumps(layout | own))
    return path / level


def ome_zarr(path, names="zyx", unit="micrometer", level=({"type": "scale", "scale": [4, 1, 1]},), **more):
    axes = [{"name": name} | ({"unit": unit} if unit else {}) for name in names]
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": level}], **more}
    zarr.create_group(path, zarr_format=2, attributes={"multiscales": [image]}).create_array("0", data=STACK)
    return path


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: hdf5(folder / "a.h5", {}, {"element_size_um": [0.04, 0.008, 0.004]}),
        lambda folder: hdf5(folder / "a.h5", {"resolution": [40, 8, 4], "units": np.bytes_("nm")}),
        lambda folder: n5(folder / "a.n5", {"resolution": [4, 8, 40], "unit": "nm"}),
        lambda folder: n5(folder / "a.n5", {"transform": {"scale": [40, 8, 4], "units": ["nm"] * 3}}),
        lambda folder: n5(
            folder / "a.n5", {"downsamplingFactors": [2, 2, 1]}, {"resolution": [2, 4, 40], "units": ["nm"] * 3}, "s1"
        ),
        lambda folder: ome_zarr(
            folder / "a.zarr", unit="nanometer", coordinateTransformations=[{"type": "scale", "scale": [10, 8, 4]}]
        ),
        lambda folder: (
            zarr.create_array(
                folder / "a.zarr", data=STACK, attributes={"voxel_size": [40, 8, 4], "units": ["nm"] * 3}
            ).store.root
        ),
    ],
)
def test_a_voxel_size_is_found_and_a_mask_keeps_it(tmp_path, write):
    path = write(tmp_path)
    mask = tmp_path / f"mask{next(tmp_path.iterdir()).suffix}"
    read(path).save(mask)
    assert read(path).spacing == pytest.approx((4e-5, 8e-6, 4e-6))
    assert read(mask).spacing == pytest.approx((4e-5, 8e-6, 4e-6))


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: hdf5(folder / "a.h5", {"resolution": [16, 4, 4]}),
        lambda folder: hdf5(folder / "a.h5", {"resolution": [4, 4, 16], "axes": "x, y, z"}),
        lambda folder: hdf5(
            folder / "a.h5",
            {
                "axistags": json.dumps(
                    {"axes": [{"key": k, "resolution": n} for k, n in {"z": 4, "y": 1, "x": 1}.items()]}
                )
            },
        ),
        lambda folder: n5(folder / "a.n5", {"resolution": [4, 4, 16]}),
        lambda folder: ome_zarr(folder / "a.zarr", unit=None),
    ],
)
def test_sizes_without_a_unit_give_the_shape_of_a_voxel_and_no_length(tmp_path, write):
    path = write(tmp_path)
    mask = tmp_path / f"mask{next(tmp_path.iterdir()).suffix}"
    read(path).save(mask)
    for volume in (read(path), read(mask)):
        assert (volume.unit, volume.header.aspect) == ("voxel", (4, 1, 1))


def test_a_size_whose_axes_are_open_is_named_and_not_used(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    assert read(hdf5(tmp_path / "a.h5", {"spacing": [1, 1, 4]})).header.scales == ()
    assert "attribute spacing" in caplog.text


def test_axes_may_have_long_names(tmp_path):
    path = hdf5(tmp_path / "a.h5", {"axes": ["row", "column", "slice"]})
    np.testing.assert_array_equal(read(path).array[0], STACK.transpose(2, 0, 1))


def test_netcdfs_packed_values_are_unpacked_in_an_image(tmp_path):
    path = hdf5(tmp_path / "a.h5", {"scale_factor": 2.0, "add_offset": -100.0})
    np.testing.assert_array_equal(read_image([path]).array[0], STACK * 2.0 - 100)


def test_chunks_in_folders_are_found_where_the_array_does_not_say_so(tmp_path):
    group = zarr.create_group(
        tmp_path / "a.zarr", zarr_format=2, attributes={"multiscales": [{"datasets": [{"path": "0"}]}]}
    )
    group.create_array("0", data=STACK[None, None], chunk_key_encoding={"name": "v2", "separator": "/"})
    metadata = json.loads((tmp_path / "a.zarr/0/.zarray").read_text())
    del metadata["dimension_separator"]
    (tmp_path / "a.zarr/0/.zarray").write_text(json.dumps(metadata))
    np.testing.assert_array_equal(read(tmp_path / "a.zarr").array[0], STACK)
    np.testing.assert_array_equal(read(tmp_path / "a.zarr/0").array[0], STACK)


def test_further_images_of_a_zarr_are_named(tmp_path, caplog):
    zarr.create_group(tmp_path / "a.zarr", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    zarr.create_group(tmp_path / "b.zarr", zarr_format=2, attributes={"plate": {"wells": [{"path": "A/1"}]}})
    well = {"well": {"images": [{"path": "0"}, {"path": "1"}]}}
    zarr.create_group(tmp_path / "b.zarr/A/1", zarr_format=2, attributes=well)
    for name in ("a.zarr/0", "a.zarr/1", "b.zarr/A/1/0", "b.zarr/A/1/1"):
        ome_zarr(tmp_path / name)
    assert read(tmp_path / "a.zarr").shape == read(tmp_path / "b.zarr/A/1/1").shape == STACK.shape
    assert "1 more image" in caplog.text
    with pytest.raises(InputError, match="2 fields of view: A/1/0, A/1/1"):
        read(tmp_path / "b.zarr")


@pytest.mark.parametrize(("origin", "fits"), [([8, 100, 100.5], True), ([0, 0, 0], True), ([8, 100, 300], False)])
def test_a_label_with_another_translation_is_refused(tmp_path, origin, fits):
    image, label = (
        read(ome_zarr(tmp_path / name, level=[{"type": "translation", "translation": place}]))
        for name, place in {"a.zarr": [8, 100, 100], "b.zarr": origin}.items()
    )
    if not fits:
        with pytest.raises(InputError, match="200 voxels away"):
            match_grid(label, image, ("b", "a"), trust_grid="")
    paired = match_grid(label, image, ("b", "a"), trust_grid="" if fits else None)
    np.testing.assert_array_equal(paired.array[0], STACK)


def test_a_mask_takes_no_text_from_its_images_units(tmp_path):
    read(ome_zarr(tmp_path / "a.zarr", unit="Jane Doe")).save(tmp_path / "mask.zarr")
    assert "Jane" not in (tmp_path / "mask.zarr/.zattrs").read_text()


def test_a_large_array_that_holds_nothing_is_no_image_but_may_be_a_mask(tmp_path):
    shape = (40000, 40000)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", shape, np.uint8)
    zarr.create_array(tmp_path / "a.zarr", shape=shape, dtype=np.uint8)
    n5(tmp_path / "a.n5", {}, shape=shape)
    for name in ("a.h5", "a.zarr", "a.n5"):
        assert read_label(tmp_path / name).shape == shape
        with pytest.raises(InputError, match="40000 x 40000 voxels"):
            read(tmp_path / name)


def test_a_virtual_array_without_its_source_is_refused(tmp_path):
    layout = h5py.VirtualLayout(STACK.shape, STACK.dtype)
    layout[:] = h5py.VirtualSource("b.h5", "volumes/raw", STACK.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    with pytest.raises(InputError, match=r"b\.h5, which is missing"):
        read(tmp_path / "a.h5")
    hdf5(tmp_path / "b.h5", {})
    np.testing.assert_array_equal(read(tmp_path / "a.h5").array[0], STACK)


def test_bigdataviewers_layout_is_refused_by_name(tmp_path):
    stores.hdf5(tmp_path / "a.h5", STACK, "t00000/s00/0/cells")
    with pytest.raises(InputError, match=r"BigDataViewer.*bfconvert"):
        read(tmp_path / "a.h5")


def test_a_named_array_is_opened_without_listing_the_others(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["case0/raw"] = np.zeros((4, 5))
    monkeypatch.delattr(h5py.Group, "visititems")
    assert read(tmp_path / "all.h5/case0/raw").shape == (4, 5)
