"""ND2, LIF and CZI. benchmarks/vendor_files.py compares microscopes' own files with Bio-Formats."""

import pickle
from functools import partial

import numpy as np
import psutil
import pytest
import tifffile
import vendors

from segwright import InputError, read
from segwright.volumes.box import Box
from segwright.volumes.formats import is_read_by_box, list_images, mask_extension

IMAGES = np.random.default_rng(0).integers(1, 4000, (2, 3, 4, 2, 5, 7, 1), np.uint16)
WRITERS = {
    "a.nd2": vendors.nd2,
    "packed.nd2": partial(vendors.nd2, compression=0),
    "a.lif": vendors.lif,
    "a.czi": vendors.czi,
    "packed.czi": partial(vendors.czi, compression="zstd1:ExplicitLevel=1"),
}


@pytest.fixture(params=WRITERS)
def store(request, tmp_path):
    return partial(WRITERS[request.param], tmp_path / f"細胞 {request.param}")


def stacked(image):
    return image[..., 0].transpose(2, 0, 1, 3, 4).reshape(image.shape[2], -1, *image.shape[3:5])


def test_each_position_of_a_time_series_of_volumes_is_read_by_box(store):
    path = store(IMAGES)
    assert list_images(path) == [path / "1", path / "2"]
    assert is_read_by_box(path / "2")
    for name, image in zip(list_images(path), IMAGES, strict=True):
        volume = pickle.loads(pickle.dumps(read(name)))
        np.testing.assert_array_equal(volume.read(Box((3, 1, 2), (9, 4, 6))), stacked(image)[:, 3:9, 1:4, 2:6])
        np.testing.assert_array_equal(volume.array, stacked(image))
        assert (volume.header.frames, volume.header.channel_names) == (3, vendors.NAMES)
    assert not [file for file in psutil.Process().open_files() if file.path == str(path)]
    with pytest.raises(InputError, match="from 1 to 2"):
        read(path / "3")


@pytest.mark.parametrize(("times", "depth", "axes"), [(1, 1, "YX"), (3, 1, "TYX"), (1, 4, "ZYX"), (3, 4, "TZYX")])
def test_a_mask_has_the_axes_and_calibration_of_its_image(store, tmp_path, times, depth, axes):
    path = store(IMAGES[:1, :times, :depth])
    volume = read(path)
    assert mask_extension(path, [0, 1]) == ".ome.tif"
    volume.holding(volume.array[:1]).save(tmp_path / "mask.ome.tif")
    with tifffile.TiffFile(tmp_path / "mask.ome.tif") as file:
        assert file.series[0].axes == axes
        np.testing.assert_array_equal(file.asarray(), IMAGES[0, :times, :depth, 0].squeeze())
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    for axis in axes.strip("T"):
        assert pixels[f"PhysicalSize{axis}"] == pytest.approx(vendors.MICRONS[axis])
    if times > 1 and path.suffix != ".czi":  # Zeiss's writer records no times
        assert pixels["TimeIncrement"] == pytest.approx(vendors.SECONDS)


def test_a_cameras_colours_are_red_green_blue(store):
    colours = np.arange(105, dtype=np.uint8).reshape(5, 7, 3)
    np.testing.assert_array_equal(read(store([colours[None, None, None]])).array, colours.transpose(2, 0, 1))


@pytest.mark.parametrize("kept", [0, 0.1, 0.6, 0.97])
def test_a_file_that_is_cut_short_is_named(store, kept):
    path = store(IMAGES)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=f"{path.name}.*{'cut short' if kept > 0.5 else 'again'}"):
        _ = read(path / "2").array


def test_a_stopped_acquisition_ends_in_black_planes_with_a_warning(tmp_path, caplog):
    volume = read(vendors.nd2(tmp_path / "a.nd2", IMAGES[:1], lost=3))
    np.testing.assert_array_equal(volume.array[:, :9], stacked(IMAGES[0])[:, :9])
    assert not volume.array[:, 9:].any()
    assert "holds 9 planes, but its axes declare 12" in caplog.text


def test_an_uncalibrated_objective_gives_no_pixel_size(tmp_path):
    assert read(vendors.nd2(tmp_path / "a.nd2", IMAGES[:1, :1, :1], calibrated=False)).unit == "voxel"


def test_each_tile_of_a_leica_mosaic_is_an_image(tmp_path):
    path = vendors.lif(tmp_path / "a.lif", IMAGES, ids=(10, 3, 2, 1))
    assert len(list_images(path)) == 6
    np.testing.assert_array_equal(read(path / "5").array, stacked(IMAGES[1, 1:2]))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.lif", partial(vendors.lif, ids=(5, 3, 2, 1)), "has 3 wavelengths"),
        ("a.lif", partial(vendors.lif, ids=(4, 7, 3, 1)), "xz scan"),
        ("a.nd2", partial(vendors.nd2, compression=1), "JPEG 2000"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, write, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / name, IMAGES))


@pytest.mark.parametrize(
    ("segment", "field", "message"),
    [(b"DIRECTORY", 174, "one of several files"), (b"DIRECTORY", 190, "not a whole"), (b"SUBBLOCK", 78, "not a whole")],
)
def test_a_czi_directory_that_the_library_would_trust_is_refused(tmp_path, segment, field, message):
    path = vendors.czi(tmp_path / "a.czi", IMAGES[:1])
    data = bytearray(path.read_bytes())
    data[data.index(b"ZISRAW" + segment) + field] = 1  # the first tile's file, or its number of axes
    path.write_bytes(data)
    with pytest.raises(InputError, match=message):
        read(path)
