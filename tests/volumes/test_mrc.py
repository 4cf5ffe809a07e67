"""MRC, against files that mrcfile writes and reads."""

import gzip
import struct

import mrcfile
import numpy as np
import pytest

from segwright import InputError, Volume, read
from segwright.volumes.box import Box
from segwright.volumes.formats import is_read_by_box, mask_extension
from segwright.volumes.reading import read_label

ARRAY = np.random.default_rng(0).integers(-900, 900, (4, 5, 7)).astype(np.int16)


def store(path, array=ARRAY, size=(10, 20, 40), **fields):
    with mrcfile.new(path, array, "gzip" if path.suffix == ".gz" else None) as file:
        file.voxel_size = size
        file.set_extended_header(np.zeros(12, "V1"))
        for name, value in fields.items():
            file.header[name] = value
    return path


@pytest.mark.parametrize("name", ["a.mrc", "a.rec", "a.mrc.gz"])
@pytest.mark.parametrize("array", [ARRAY, ARRAY.astype(">f4"), ARRAY[0]])
def test_rows_are_read_upright_and_a_mask_is_stored_like_its_image(tmp_path, name, array):
    path = store(tmp_path / name, array, origin=(1, 2, 3), nxstart=-5)
    volume = read(path)
    box = Box.of((2,) * array.ndim, (1,) * array.ndim)
    np.testing.assert_array_equal(volume.read(box)[0], array[..., ::-1, :][box.slices])
    assert volume.spacing == pytest.approx((4e-6, 2e-6, 1e-6)[-array.ndim :])
    assert is_read_by_box(path) == (name != "a.mrc.gz")
    target = tmp_path / f"mask{mask_extension(path, [0, 200])}"
    volume.holding((volume.array > 0).astype(np.uint8) * 200).save(target)
    assert mrcfile.validate(target)
    with mrcfile.open(target) as file:
        np.testing.assert_array_equal(file.data, (array > 0) * 200)
        assert file.voxel_size.item() == pytest.approx((10, 20, 40))
        assert (file.header.origin.item(), file.header.nxstart) == ((1, 2, 3), -5)


def test_sizes_follow_the_mapping_of_axes(tmp_path):
    volume = read(store(tmp_path / "a.mrc", mapc=3, mapr=1, maps=2))
    assert volume.spacing == pytest.approx((2e-6, 1e-6, 4e-6))
    volume.save(tmp_path / "b.mrc")
    assert read(tmp_path / "b.mrc").spacing == pytest.approx(volume.spacing)


@pytest.mark.parametrize("size", [0, 1])
def test_an_unknown_size_stays_unknown(tmp_path, size):
    assert read(store(tmp_path / "a.mrc", size=size)).unit == "voxel"


@pytest.mark.parametrize(
    ("fields", "imod_flags", "image", "label"),
    [
        ({}, None, [-128, 1], [-128, 1]),
        ({"dmin": 1, "dmax": 128}, None, [128, 1], [128, 1]),
        ({"dmin": 0, "dmax": 0, "nversion": 0, "map": b"", "machst": 0}, None, [128, 1], [128, 1]),
        ({}, 0, [128, 1], [128, 1]),
        ({}, 1, [-128, 1], [0, 129]),
    ],
)
def test_bytes_are_signed_as_their_writer_meant(tmp_path, fields, imod_flags, image, label):
    path = store(tmp_path / "a.mrc", np.array([[-128, 1]], np.int8), **fields)
    if imod_flags is not None:
        data = path.read_bytes()
        path.write_bytes(data[:152] + b"IMOD" + struct.pack("<i", imod_flags) + data[160:])
    assert read(path).array.ravel().tolist() == image
    assert read_label(path).array.ravel().tolist() == label


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mapr": -2}, "maps its axes"),
        ({"ispg": 401, "mz": 2}, "several volumes"),
        ({"nz": 5}, "cut short"),
        ({"nx": -7}, "not an MRC image"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        read(store(tmp_path / "a.mrc", **fields))


def test_a_packed_file_with_a_wrong_checksum_is_named(tmp_path):
    packed = gzip.compress(store(tmp_path / "a.mrc").read_bytes())
    (tmp_path / "a.mrc.gz").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    with pytest.raises(InputError, match=r"a\.mrc\.gz: cannot be read"):
        _ = read(tmp_path / "a.mrc.gz").array


@pytest.mark.parametrize("array", [np.full((1, 2, 2), 70_000, np.uint32), np.zeros((2, 2, 2), np.uint8)])
def test_what_mrc_cannot_hold_is_not_written(tmp_path, array):
    with pytest.raises(InputError, match=r"Save it as \.ome\.tif"):
        Volume.from_spacing(array).save(tmp_path / "a.mrc")
    assert not list(tmp_path.iterdir())
    assert mask_extension(tmp_path / "a.mrc", [0, 70_000]) == mask_extension(tmp_path / "a.mrc", [-1]) == ".ome.tif"
