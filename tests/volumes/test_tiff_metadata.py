"""What TIFF, ImageJ and OME metadata state about geometry, values and channels."""

import io
import logging
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from segwright import InputError, read
from segwright.data.images.loading import read_image
from segwright.data.images.rules import VERSION_1_RULES
from segwright.volumes.box import Box
from segwright.volumes.formats import is_read_by_box, list_source_files
from segwright.volumes.reading import read_label

STACK = np.random.default_rng(0).integers(0, 250, (5, 6, 8)).astype(np.uint8)
PLANE = STACK[0]
PIXELS = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}
OME = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{}">{}</OME>'


@pytest.fixture
def tiff(tmp_path):
    def write(array, name="a.tif", **options):
        tifffile.imwrite(tmp_path / name, array, **options)
        return tmp_path / name

    return write


def ome_image(*files, depth=None):
    """An Image element with a plane in each of those files, whose names serve as their UUIDs."""
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{name}">{name}</UUID></TiffData>'
        for z, name in enumerate(files)
    )
    sizes = f'SizeX="8" SizeY="6" SizeC="1" SizeT="1" SizeZ="{depth or len(files)}"'
    pixel = 'PhysicalSizeX="2" PhysicalSizeY="2" PhysicalSizeZ="3"'
    return f'<Image><Pixels DimensionOrder="XYCZT" Type="uint8" {sizes} {pixel}>{planes}</Pixels></Image>'


def positions(heights):
    return {"Plane": {"PositionZ": heights, "PositionZUnit": ["nm"] * len(heights)}}


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_the_planes_positions_give_the_step(tiff, axes):
    path = tiff(STACK, "a.ome.tif", metadata={"axes": axes, **PIXELS, **positions([9000, 7010, 5000, 2990, 1000])})
    assert read(path).spacing == pytest.approx((2e-3, 5e-4, 2.5e-4))
    assert VERSION_1_RULES.resolve_spacing(read(path), path).spacing == pytest.approx((2.5e-4, 5e-4, 2.5e-4))


@pytest.mark.parametrize(("planes", "said"), [({}, "no step along z"), (positions([0, 1, 2, 3, 9]), "PositionZ")])
def test_a_missing_step_is_not_invented_and_a_mask_keeps_the_pixel_size(tiff, tmp_path, caplog, planes, said):
    caplog.set_level(logging.INFO)
    image = read(tiff(STACK, "a.ome.tif", metadata={"axes": "ZYX", **PIXELS, **planes}))
    image.holding(image.array // 200).save(tmp_path / "mask.tif")
    assert (image.unit, read(tmp_path / "mask.tif").unit) == ("voxel", "voxel")
    assert [scale.mm for scale in read(tmp_path / "mask.tif").header.scales] == pytest.approx([0, 5e-4, 2.5e-4])
    assert said in caplog.text


@pytest.mark.parametrize(
    ("options", "spacing"),
    [
        ({"resolution": (2e4, 4e4), "resolutionunit": "CENTIMETER"}, (2.5e-4, 5e-4)),
        ({"resolution": (600, 600), "resolutionunit": "INCH"}, None),
        ({"resolution": (2, 4), "imagej": True, "metadata": {"unit": "\\u03BCm"}}, (2.5e-4, 5e-4)),
        ({"resolution": (2, 4), "imagej": True, "metadata": {"unit": "\\u212B", "yunit": "nm"}}, (2.5e-7, 5e-8)),
        ({"resolution": (72, 72), "imagej": True, "metadata": {"unit": "inch"}}, None),
        ({"resolution": (0, 0), "imagej": True, "metadata": {"unit": "um"}}, None),
    ],
)
def test_resolution_tags_give_a_size_unless_they_describe_a_print(tiff, tmp_path, options, spacing):
    read(tiff(PLANE, **options)).save(tmp_path / "copy.tif")
    for volume in (read(tmp_path / "a.tif"), read(tmp_path / "copy.tif")):
        assert volume.unit == ("mm" if spacing else "voxel")
        assert volume.spacing == pytest.approx(spacing or (1, 1))


def test_a_movies_mask_is_a_movie(tiff, tmp_path):
    movie = read(tiff(STACK, imagej=True, resolution=(2, 2), metadata={"axes": "TYX", "unit": "um"}))
    movie.holding(movie.array // 200).save(tmp_path / "mask.tif")
    with tifffile.TiffFile(tmp_path / "mask.tif") as file:
        assert (movie.unit, file.series[0].axes, file.pages.first.resolution) == ("voxel", "TYX", (2, 2))


def test_each_position_of_an_acquisition_gives_its_own_pixels_without_the_others(tiff):
    images = ome_image("gone.ome.tif") + ome_image("b.ome.tif")
    path = tiff(PLANE, "renamed.ome.tif", description=OME.format("b.ome.tif", images), metadata=None)
    np.testing.assert_array_equal(read(path).array[0], PLANE)


def test_an_image_in_several_files_with_a_companion(tiff, tmp_path):
    names = ["a.ome.tif", "b.ome.tif"]
    (tmp_path / "all.companion.ome").write_text(OME.format("all", ome_image(*names)))
    for name, plane in zip(names, STACK, strict=False):
        tiff(plane, name, description=OME.format(name, '<BinaryOnly MetadataFile="all.companion.ome"/>'), metadata=None)
    for name in names:
        np.testing.assert_array_equal(read(tmp_path / name).array[0], STACK[:2])
        np.testing.assert_array_equal(read(tmp_path / name).read(Box((0, 1, 2), (2, 3, 4)))[0], STACK[:2, 1:3, 2:4])
        assert read(tmp_path / name).spacing == pytest.approx((3e-3, 2e-3, 2e-3))
        assert set(list_source_files(tmp_path / name)) == set(tmp_path.iterdir())
    (tmp_path / names[1]).unlink()
    with pytest.raises(InputError, match=r"lie in b\.ome\.tif"):
        read(tmp_path / names[0])


@pytest.mark.parametrize("kind", [{"ome": True}, {"ome": False}, {"shaped": False}])
@pytest.mark.parametrize(
    ("before", "after", "warns"),
    [([PLANE[::2, ::2]], [], False), ([], [PLANE[::2, ::2]], False), ([], [PLANE.T], True)],
)
def test_a_thumbnail_is_passed_over_and_another_image_is_named(tmp_path, caplog, kind, before, after, warns):
    with tifffile.TiffWriter(tmp_path / "a.tif", **kind) as file:
        for plane in (*before, PLANE, *after):
            file.write(plane)
    np.testing.assert_array_equal(read(tmp_path / "a.tif").array[0], PLANE)
    assert ("1 more image" in caplog.text) == warns


def test_pages_that_differ_in_compression_are_one_stack(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for index, plane in enumerate(STACK):
            file.write(plane, compression="zlib" if index % 2 else None, metadata=None)
    np.testing.assert_array_equal(read(tmp_path / "a.tif").array[0], STACK)


@pytest.mark.parametrize("ending", [".tif", ".png"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_an_orientation_tag_turns_an_image_and_its_mask_has_the_same(tmp_path, ending, turn):
    picture = Image.fromarray(PLANE)
    picture.getexif()[274] = turn
    picture.save(tmp_path / f"a{ending}", exif=picture.getexif())
    upright = np.array(ImageOps.exif_transpose(picture))
    image = read(tmp_path / f"a{ending}")
    np.testing.assert_array_equal(image.read(Box((1, 2), (4, 3)))[0], upright[1:4, 2:3])
    np.testing.assert_array_equal(image.array[0], upright)
    np.testing.assert_array_equal(read_image([tmp_path / f"a{ending}"], reading=VERSION_1_RULES).array[0], PLANE)
    mask = tmp_path / f"mask{ending}"
    for volume in (image.holding(image.array), image):  # held, and read by box
        volume.save(mask)
        np.testing.assert_array_equal(read(mask).array[0], upright)
        np.testing.assert_array_equal(tifffile.imread(mask) if is_read_by_box(mask) else Image.open(mask), PLANE)


def test_a_quarter_turn_swaps_the_sides_of_a_pixel(tiff, tmp_path):
    path = tiff(PLANE, "a.ome.tif", metadata=PIXELS, extratags=[(274, "H", 1, 6, True)])
    read(path).save(tmp_path / "b.tif")
    assert read(path).spacing == pytest.approx((2.5e-4, 5e-4))
    assert read(tmp_path / "b.tif").spacing == pytest.approx((2.5e-4, 5e-4))


SHUFFLED = np.random.default_rng(0).integers(0, 256, (3, 256)).astype(np.uint16)
GREEN = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
HEAT = np.clip(3 * np.arange(256) - [[0], [255], [510]], 0, 255).astype(np.uint16) * 256
SIGNED = {"imagej": True, "metadata": {"cf": 0, "c0": -32768.0, "c1": 1.0}}


@pytest.mark.parametrize(
    ("stored", "options", "shown"),
    [
        (PLANE, {"photometric": "miniswhite"}, 255 - PLANE[None]),
        (PLANE.astype(np.uint16), {"photometric": "miniswhite"}, 65535 - PLANE[None].astype(int)),
        (PLANE, {"colormap": SHUFFLED * 257}, SHUFFLED[:, PLANE]),
        (PLANE, {"colormap": SHUFFLED[[0, 0, 0]] * 257}, SHUFFLED[:1, PLANE]),
        (PLANE, {"colormap": GREEN}, PLANE[None]),
        (PLANE, {"colormap": HEAT, "imagej": True}, PLANE[None]),
        (PLANE, {"imagej": True, "metadata": {"cf": 0, "c0": -10.0, "c1": 0.5}}, PLANE[None] / 2 - 10),
    ],
)
def test_an_image_has_the_values_that_it_shows_and_a_label_those_that_it_stores(tiff, stored, options, shown):
    path = tiff(stored, **options)
    np.testing.assert_array_equal(read_image([path]).array, shown)
    np.testing.assert_array_equal(read_label(path).array[0], stored)
    np.testing.assert_array_equal(read_image([path], reading=VERSION_1_RULES).array[0], stored)


def test_imagejs_signed_values_are_signed_in_an_image_and_in_a_label(tiff):
    values = PLANE.astype(int) - 100
    path = tiff((values + 32768).astype(np.uint16), **SIGNED)
    np.testing.assert_array_equal(read_image([path]).array[0], values)
    np.testing.assert_array_equal(read_label(path).array[0], values)


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.tif"), ("YCbCr", "a.tif"), ("CMYK", "a.jpg")])
def test_other_colour_spaces_become_rgb(tmp_path, mode, name):
    picture = Image.new("RGB", (8, 8), (200, 90, 30))
    picture.convert(mode).save(tmp_path / name)
    np.testing.assert_allclose(read_image([tmp_path / name]).array[:, 0, 0], [200, 90, 30], atol=3)
    if mode == "CMYK":
        with pytest.raises(InputError, match="label in CMYK"):
            read_label(tmp_path / name)


def test_premultiplied_colours_are_divided_by_their_alpha(tiff):
    path = tiff(np.full((4, 6, 4), [40, 20, 0, 51], np.uint8), photometric="rgb", extrasamples=["assocalpha"])
    assert read_image([path]).array[:, 0, 0].tolist() == [200, 100, 0, 51]


def test_a_labels_transparent_colour_is_its_background(tmp_path):
    Image.fromarray(np.array([[255, 7]], np.uint8)).save(tmp_path / "a.png", transparency=255)
    assert read_label(tmp_path / "a.png").array[0].tolist() == [[0, 7]]
    assert read(tmp_path / "a.png").array.tolist() == [[[255, 7]]]


@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "zstd", "packbits"])
def test_a_tiff_that_declares_more_than_it_holds_is_refused_by_its_header(tiff, compression):
    blank = tiff(np.zeros((1500, 1500), np.uint8), "blank.tif", compression=compression, rowsperstrip=1500)
    assert read(blank).shape == (1500, 1500)
    path = tiff(PLANE, compression=compression, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[tag].overwrite(40000)
    with pytest.raises(InputError, match=r"40000 x 40000 voxels, but its \d+ bytes cannot hold"):
        read(path)


@pytest.mark.parametrize(
    "description", [OME.format("a.tif", ome_image("a.tif", depth=10**10)), '{"shape": [1000000000, 6, 8]}']
)
def test_a_tiff_that_declares_more_planes_than_it_holds_is_refused_by_its_header(tiff, description):
    with pytest.raises(InputError, match="cannot hold"):
        read(tiff(PLANE, description=description, metadata=None))


@pytest.mark.parametrize(
    ("ending", "layout", "start"), [("png", ">2I", 16), ("bmp", "<2I", 18), ("gif", "<2H", 6), ("jpeg", ">2H", 94)]
)
def test_a_picture_that_declares_more_than_it_holds_is_refused_by_its_header(tmp_path, ending, layout, start):
    Image.new("L", (1500, 1500)).save(tmp_path / f"blank.{ending}", optimize=True)
    assert read(tmp_path / f"blank.{ending}").shape == (1500, 1500)
    Image.new("L", (4, 4)).save(file := io.BytesIO(), ending)
    content = bytearray(file.getvalue())
    struct.pack_into(layout, content, start, 40000, 40000)
    if ending == "png":
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    (tmp_path / f"a.{ending}").write_bytes(content)
    with pytest.raises(InputError, match="40000 x 40000 voxels"):
        read(tmp_path / f"a.{ending}")


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_an_animation_is_refused_as_time(tmp_path, name):
    first, *rest = map(Image.fromarray, STACK)
    first.save(tmp_path / name, save_all=True, append_images=rest)
    with pytest.raises(InputError, match="time points"):
        read(tmp_path / name)
