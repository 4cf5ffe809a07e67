import io
import json
import re
import struct

import numpy as np
import pytest
import tifffile
import toy
from PIL import Image

import segwright
from segwright.data.images.rules import CURRENT_RULES
from segwright.errors import InputError
from segwright.inference.blocks.steps import Steps
from segwright.metrics.objects import Contingency
from segwright.predictions import command, in_blocks
from segwright.preprocessing.glass import surround_tissue
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.slides import survey_slide
from segwright.volumes.box import Box
from segwright.volumes.objects import find_boxes
from segwright.volumes.slides import is_slide, read_level
from segwright.volumes.sparse import is_blank

PATCH = np.tile(toy.cells((56, 64), 9)[0], (2, 2))
PLACE = Box.of(PATCH.shape, (460, 450))  # across the corner of four chunks
FAST = {"tta": "none", "settings": {"window": [128, 128], "stride": [112, 112]}}
MICRONS = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def shrink(image, factor):
    rows, columns = (length // factor for length in image.shape[:2])
    blocks = image[: rows * factor, : columns * factor].reshape(rows, factor, columns, factor, *image.shape[2:])
    return blocks.mean((1, 3)).round().astype(image.dtype)


def write_pyramid(path, image, factors=(4,), metadata=MICRONS, **options):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(image, tile=(128, 128), subifds=len(factors), metadata=metadata, **options)
        for factor in factors:
            file.write(shrink(image, factor), tile=(128, 128), subfiletype=1, **options)
    return path


def write_region(path, *corners):
    path.write_text(json.dumps({"type": "Polygon", "coordinates": [[*corners, corners[0]]]}))
    return path


def assert_same_objects(ours, theirs):
    assert theirs.max() > 10
    assert Contingency(theirs.astype(np.int32), ours.astype(np.int32)).adapted_rand_error() < 0.03
    assert toy.dice(ours > 0, theirs > 0) > 0.95


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    image = np.random.default_rng(0).normal(60, 4, (1100, 1600)).astype(np.uint8)
    image[PLACE.slices] = PATCH
    return write_pyramid(tmp_path_factory.mktemp("slide") / "a.ome.tif", image)


@pytest.fixture(scope="module")
def on_patch(cell_run):
    return segwright.load(cell_run).predict(PATCH, **FAST).array[0]


def test_a_slide_gives_its_patchs_objects_in_a_pyramid_and_skips_glass(
    cell_run, slide, on_patch, tmp_path, monkeypatch
):
    predicted, predict = [], Steps._predict_tiles
    monkeypatch.setattr(Steps, "_predict_tiles", lambda self, box: predicted.append(box) or predict(self, box))
    seen = {}

    def finish(mask, types):
        seen.update(boxes=find_boxes(mask), blank=is_blank(mask, Box((0, 1024), (1100, 1600))), types=types)
        return {}

    monkeypatch.setattr(command, "predict_in_blocks", lambda *job, **_: in_blocks.predict_in_blocks(*job[:4], finish))
    (path,) = segwright.predict(cell_run, slide, tmp_path, **FAST)
    mask = segwright.read(path)
    assert_same_objects(mask.read(PLACE)[0], on_patch)
    assert np.count_nonzero(mask.array) == np.count_nonzero(mask.read(PLACE.grown(2)))
    assert 0 < sum(np.prod(box.shape) for box in predicted) < 0.15 * mask.array.size
    assert seen == {"boxes": find_boxes(mask), "blank": True, "types": None}
    assert mask.spacing == pytest.approx((0.0005, 0.0005))
    with tifffile.TiffFile(path) as file:
        assert file.is_ome
        levels = [level.asarray() for level in file.series[0].levels]
    assert len(levels) == 3
    for number, level in enumerate(levels):
        np.testing.assert_array_equal(level, mask.array[0, :: 2**number, :: 2**number])


def test_a_slide_resumes_into_geojson_but_not_with_another_region(cell_run, slide, on_patch, tmp_path, monkeypatch):
    region = write_region(tmp_path / "region.geojson", (450, 460), (578, 460), (578, 572), (450, 572))
    text = region.read_text()
    options = FAST | {"region": region, "format": "geojson"}
    with monkeypatch.context() as patch:
        patch.setattr(in_blocks, "write_rows", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            segwright.predict(cell_run, slide, tmp_path / "out", **options)
    region.write_text(text.replace("578", "570"))
    with pytest.raises(InputError, match=r"other options.*region=region\.geojson"):
        segwright.predict(cell_run, slide, tmp_path / "out", **options)
    region.write_text(text)
    monkeypatch.setattr(Steps, "run", None)
    (path,) = segwright.predict(cell_run, slide, tmp_path / "out", **options)
    features = json.loads(path.read_text())["features"]
    assert abs(len(features) - on_patch.max()) <= 2
    points = np.concatenate([np.reshape(each["geometry"]["coordinates"][0], (-1, 2)) for each in features])
    np.testing.assert_allclose([points.min(0), points.max(0)], [(450, 460), (578, 572)], atol=6)


def test_a_model_of_classes_reads_the_level_of_its_pixel_size(tmp_path, monkeypatch):
    image, label = toy.cells((56, 64), 0)
    for folder, array in (("images", image), ("labels", (label > 0).astype(np.uint8))):
        (tmp_path / "data" / folder).mkdir(parents=True)
        segwright.Volume.from_spacing(array[None], (0.002, 0.002)).save(tmp_path / "data" / folder / "a.tif")
    model = segwright.train(tmp_path / "data", tmp_path / "run", task="semantic", steps=30, settings=toy.BARE)
    slide = write_pyramid(tmp_path / "a.tif", np.kron(PATCH, np.ones((4, 4), np.uint8)), (2, 4, 8))
    levels, read = set(), ImageFiles.read
    monkeypatch.setattr(
        ImageFiles, "read", lambda self, box: levels.add(self.level if box.shape[0] > 1 else 2) or read(self, box)
    )
    (path,) = segwright.predict(tmp_path / "run", slide, tmp_path / "out", **FAST)
    assert levels == {2, 3}  # the network's, and the survey's
    expected = model.predict(segwright.Volume.from_spacing(PATCH[None], (0.002, 0.002)), **FAST).array[0]
    assert 0.1 < expected.mean() < 0.5
    assert toy.dice(shrink(segwright.read(path).array[0], 4) > 0, expected > 0) > 0.95


@pytest.mark.parametrize("decoder", ["flow", "watershed"])
def test_a_region_of_a_small_picture_is_that_part_of_its_mask(cell_run, tmp_path, decoder):
    toy.save(tmp_path / "a.png", PATCH)
    region = write_region(tmp_path / "region.geojson", (0, 0), (200.2, 0), (0, 100.1))
    options = {"tta": "none", "settings": FAST["settings"] | {"decoder.name": decoder}}
    (path,) = segwright.predict(cell_run, tmp_path / "a.png", tmp_path / "out", region=region, **options)
    rows, columns = np.indices(PATCH.shape) + 0.5
    inside = 2 * rows + columns < 200.2
    mask = segwright.read(path).array[0]
    assert not mask[~inside].any()
    assert_same_objects(mask, segwright.load(cell_run).predict(PATCH, **options).array[0] * inside)


def test_a_region_that_cannot_apply_is_refused(cell_run, neuron_run, slide, tmp_path):
    region = write_region(tmp_path / "region.geojson", (2000, 0), (2100, 0), (2000, 100))
    tifffile.imwrite(tmp_path / "stack.tif", np.zeros((8, 20, 20), np.uint8))
    inside = {"region": write_region(tmp_path / "inside.geojson", (0, 0), (9, 0), (0, 9)), "overlays": True}
    for run, image, options, message in (
        (cell_run, slide, {}, "outlines nothing within the 1,600 x 1,100 pixels"),
        (cell_run, slide, inside, "--region is predicted in blocks. --overlays"),
        (neuron_run, tmp_path / "stack.tif", {}, "not a 2D image"),
    ):
        with pytest.raises(InputError, match=message):
            segwright.predict(run, image, tmp_path / "out", **{"region": region} | options)


def predicted_cells(path, image):
    write_pyramid(path, image)
    files = ImageFiles((path,), 3 if image.ndim == 3 else 1, CURRENT_RULES)
    return surround_tissue(survey_slide(files))


def test_fat_and_a_lone_nucleus_are_tissue_and_dust_is_not(tmp_path):
    image = np.random.default_rng(0).integers(238, 245, (1024, 1536, 3), np.uint8)
    for start in range(0, 801, 400):  # the walls of four large fat cells
        image[start : start + 4, :800] = image[:800, start : start + 4] = (225, 200, 220)
    image[150:170, 1300:1320] = (90, 60, 140)
    image[800:810, 1300:1310] = 200
    cells = predicted_cells(tmp_path / "a.tif", image)
    assert cells[:13, :13].all()
    assert cells[2, 20]
    assert not cells[6:, 16:].any()


def test_a_dim_cell_beside_bright_tissue_is_kept_in_dark_field(tmp_path):
    image = np.random.default_rng(0).normal(500, 20, (1024, 1024)).astype(np.uint16)
    image += np.linspace(0, 60, 1024, dtype=np.uint16)  # uneven light
    image[:200, :200] += 30000
    image[800:820, 800:820] += 60
    cells = predicted_cells(tmp_path / "a.tif", image)
    assert cells[0, 0]
    assert cells[12, 12]
    assert cells.mean() < 0.25


@pytest.mark.parametrize("colour", [(235, 205, 225), (120, 60, 130), (90,)])
def test_even_tissue_without_glass_is_kept(tmp_path, colour):
    image = np.random.default_rng(0).integers(0, 4, (512, 512, len(colour)), np.uint8) + np.uint8(colour)
    assert predicted_cells(tmp_path / "a.tif", image.squeeze()).all()


def test_an_svs_has_its_pixel_size_and_levels_and_not_its_photos(tmp_path, caplog):
    image = np.random.default_rng(0).integers(0, 255, (300, 410, 3), np.uint8)
    options = {"description": "Aperio Image Library v12\n410x300|AppMag = 20|MPP = 0.4990", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        file.write(image, tile=(64, 64), resolution=(72, 72), **options)
        file.write(shrink(image, 8), **options)
        file.write(shrink(image, 4), tile=(64, 64), **options)
        file.write(np.zeros((400, 400, 3), np.uint8), subfiletype=1, **options)
        file.write(np.zeros((400, 900, 3), np.uint8), subfiletype=9, **options)
    slide = segwright.read(tmp_path / "a.svs")
    assert slide.spacing == pytest.approx((0.000499, 0.000499))
    np.testing.assert_array_equal(slide.read(Box((60, 100), (300, 410))), image[60:, 100:].transpose(2, 0, 1))
    np.testing.assert_array_equal(read_level(tmp_path / "a.svs", 1).array, shrink(image, 4).transpose(2, 0, 1))
    assert not caplog.records
    tifffile.imwrite(tmp_path / "patch.tif", image, **options)
    assert not is_slide(segwright.read(tmp_path / "patch.tif"))


@pytest.mark.parametrize("options", [{"photometric": "minisblack"}, {"photometric": "rgb", "planarconfig": "separate"}])
def test_a_pyramids_channels_are_read_from_pages_or_planes(tmp_path, options):
    image = np.random.default_rng(0).integers(0, 9999, (3, 70, 100), np.uint16)
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        axes = "SYX" if "planarconfig" in options else "CYX"
        file.write(image, tile=(32, 32), subifds=1, compression="zlib", metadata={"axes": axes}, **options)
        file.write(image[:, ::2, ::2], tile=(32, 32), subfiletype=1, **options)
    slide = segwright.read(tmp_path / "a.ome.tif")
    np.testing.assert_array_equal(slide.read(Box((30, 5), (70, 99))), image[:, 30:, 5:99])
    slide.save(tmp_path / "b.ome.tif")
    for name in ("a.ome.tif", "b.ome.tif"):
        np.testing.assert_array_equal(read_level(tmp_path / name, 1).array, image[:, ::2, ::2])


def write_ndpi(path, pictures):
    """Each picture is one JPEG with restart markers, in a directory whose offsets have 64 bits."""
    data, link = bytearray(b"II*\0" + bytes(8)), 4
    for magnification, picture in pictures.items():
        stream = io.BytesIO()
        Image.fromarray(picture).save(stream, "JPEG", subsampling=0, restart_marker_blocks=8)
        jpeg = stream.getvalue()
        starts = [jpeg.index(b"\xff\xda") + 14, *(match.end() for match in re.finditer(rb"\xff[\xd0-\xd7]", jpeg))]
        extras = len(data)
        data += struct.pack(f"<4H2I16s{len(starts)}I", 8, 8, 8, 0, 2000 * abs(magnification), 2, b"Hamamatsu", *starts)
        height, width, _ = picture.shape
        numbers = {256: width, 257: height, 259: 7, 262: 6, 273: len(data), 277: 3, 278: height, 279: len(jpeg)}
        tags = [(tag, 4, 1, value) for tag, value in (numbers | {296: 3, 65420: 1}).items()]
        tags += [(258, 3, 3, extras), (271, 2, 10, extras + 16), (282, 5, 1, extras + 8), (283, 5, 1, extras + 8)]
        tags += [(65421, 11, 1, int(np.float32(magnification).view(np.uint32))), (65426, 4, len(starts), extras + 32)]
        tags += [(65424, 9, 1, 0)]
        data += jpeg + bytes(len(jpeg) % 2)
        struct.pack_into("<Q", data, link, len(data))
        data += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in sorted(tags))
        link = len(data)
        data += bytes(8 + 4 * len(tags))
    path.write_bytes(data)


def test_an_ndpi_has_its_pixel_size_and_levels_and_not_its_macro_image(tmp_path):
    image = np.kron(np.random.default_rng(0).integers(60, 200, (8, 16, 3), np.uint8), np.ones((32, 32, 1), np.uint8))
    write_ndpi(tmp_path / "a.ndpi", {40: image, 10: shrink(image, 4), -1: np.zeros((320, 640, 3), np.uint8)})
    slide = segwright.read(tmp_path / "a.ndpi")
    assert slide.spacing == pytest.approx((0.00025, 0.00025))
    np.testing.assert_allclose(
        slide.read(Box((20, 70), (256, 500))), image[20:, 70:500].transpose(2, 0, 1) + 0.0, atol=3
    )
    level = read_level(tmp_path / "a.ndpi", 1)
    np.testing.assert_allclose(level.array, shrink(image, 4).transpose(2, 0, 1) + 0.0, atol=3)
    assert level.spacing == pytest.approx((0.001, 0.001))


def test_objects_in_blocks_have_the_classes_that_they_have_in_the_whole(tmp_path):
    image, label = toy.cells((56, 64), 0)
    kinds = ((label > 0) * (1 + label % 2)).astype(np.uint8)
    image[kinds == 2] += 70
    for folder, array in (("images", image), ("labels", label), ("classes", kinds)):
        toy.save(tmp_path / "data" / folder / "a.png", array)
    segwright.train(tmp_path / "data", tmp_path / "run", steps=60, settings=toy.BARE | {"patch": 32})
    tifffile.imwrite(tmp_path / "a.tif", image)
    found = []
    for name, settings in (("whole", {}), ("blocks", {"block": [32, 32]})):
        options = {"tta": "none", "format": "geojson", "settings": settings}
        (path,) = segwright.predict(tmp_path / "run", tmp_path / "a.tif", tmp_path / name, **options)
        features = json.loads(path.read_text())["features"]
        found.append(sorted(feature["properties"]["classification"]["name"] for feature in features))
    assert set(found[0]) == {"1", "2"}
    assert found[0] == found[1]
