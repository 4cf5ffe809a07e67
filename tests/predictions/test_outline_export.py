"""Masks that are written as outlines come back as the same masks."""

import json
import zipfile

import numpy as np
import pytest
import roifile
import tifffile

from segwright.data.description import Description
from segwright.data.labels.files import read_label_file
from segwright.data.labels.outlines import list_object_classes
from segwright.data.labels.scheme import LabelScheme, Structure
from segwright.errors import InputError
from segwright.inference.task import TaskPrediction
from segwright.predictions import outline_export
from segwright.predictions.earlier_results import find_earlier_results
from segwright.predictions.mask_formats import find_extension, save_in_format
from segwright.storage.origins import Origin
from segwright.volumes.base import LazyVoxels
from segwright.volumes.box import Box
from segwright.volumes.outlines import read_drawing
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

FORMATS = ("geojson", "rois", "coco")
NAMES = {1: "007", 2: "CD4+/type 2"}
SCHEME = LabelScheme(values=(0, 1, 2), structures=tuple(Structure(name=NAMES[v], values=(v,)) for v in NAMES))


def noise(shape, values):
    """Has holes, islands in holes, and pixels that meet only in corners."""
    return np.random.default_rng(0).choice([0, 1, 1, 1, *range(1, values + 1)], shape).astype(np.uint8)


def save(folder, name, array, task, classes=None, axes="YX"):
    image = folder / "a.tif"
    tifffile.imwrite(image, array, imagej=True, metadata={"axes": axes})
    path = folder / "out" / f"a{find_extension(name, image)}"
    save_in_format(name, read(image), image, TaskPrediction(task, SCHEME), path, Origin(model="m"), classes or {})
    return path, image


@pytest.mark.parametrize("name", FORMATS)
def test_objects_come_back_with_their_classes(tmp_path, name):
    ids = noise((23, 31), 3)
    path, image = save(tmp_path, name, ids, "instances", NAMES | {3: "007"})
    description = Description(grids={path: image}, outlined_objects=True)
    np.testing.assert_array_equal(read_label_file(path, description, threshold=None).array[0], ids)
    assert list_object_classes(path, description) == ["007", "CD4+/type 2", "007"]


@pytest.mark.parametrize("name", FORMATS)
def test_classes_come_back_from_tiles(tmp_path, name, monkeypatch):
    monkeypatch.setattr(outline_export, "_TILE", (1, 23, 9))
    values = noise((23, 31), 2)
    path, image = save(tmp_path, name, values, "semantic")
    description = Description(grids={path: image}, named={"007": 1, "cd4+/type 2": 2})
    np.testing.assert_array_equal(read_label_file(path, description, threshold=None).array[0], values)
    part = read_label_file(path, description, threshold=None, box=Box((3, 7), (20, 12)))
    np.testing.assert_array_equal(part.array[0], values[3:20, 7:12])


@pytest.mark.parametrize("name", ["geojson", "rois"])
@pytest.mark.parametrize(("axes", "last"), [("ZYX", (2, 0)), ("TYX", (0, 2)), ("TZYX", (2, 1))])
def test_each_outline_has_its_plane(tmp_path, name, axes, last):
    ids = noise((2, 3, 8, 9)[-len(axes) :], 2)
    path, image = save(tmp_path, name, ids, "instances", axes=axes)
    label = read_label_file(path, Description(grids={path: image}, outlined_objects=True), threshold=None)
    np.testing.assert_array_equal(label.array.reshape(ids.shape), ids)
    if name == "geojson":
        plane = json.loads(path.read_text())["features"][-1]["geometry"]["plane"]
        assert (plane["z"], plane["t"]) == last
    else:
        roi = roifile.roiread(path)[-1]
        assert (max(roi.z_position - 1, 0), max(roi.t_position - 1, 0)) == last


def test_coco_refuses_a_stack(tmp_path):
    with pytest.raises(InputError, match=r"a\.tif: COCO is for single planes"):
        save(tmp_path, "coco", noise((3, 8, 9), 2), "instances", axes="ZYX")


def test_geojson_rings_are_closed_and_do_not_touch_themselves(tmp_path):
    path, _ = save(tmp_path, "geojson", noise((23, 31), 2), "semantic")
    polygons = json.loads(path.read_text())["features"][0]["geometry"]["coordinates"]
    assert max(map(len, polygons)) > 1
    for ring in (ring for rings in polygons for ring in rings):
        assert ring[0] == ring[-1]
        assert len(set(map(tuple, ring))) == len(ring) - 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_mask_is_read_in_parts(tmp_path, name):
    array = np.zeros((1, 4, 70_000), np.uint8)
    array[0, 1:3, 69_000:69_005] = 1

    def read_part(key):
        assert array[key].size < array.size / 10
        return array[key]

    mask = Volume.from_spacing(LazyVoxels(array.shape, array.dtype, read_part))
    for task in ("instances", "semantic"):
        path = tmp_path / f"{task}.{ {'rois': 'zip', 'coco': 'coco.json'}.get(name, name) }"
        save_in_format(name, mask, tmp_path / "a.tif", TaskPrediction(task, SCHEME), path, Origin(), {})
        np.testing.assert_array_equal(read_drawing(path).fill(Box.of(mask.shape)), array[0])


@pytest.mark.parametrize("name", FORMATS)
def test_a_result_is_replaced_unless_it_was_edited(tmp_path, name):
    save(tmp_path, name, noise((8, 9), 2), "instances")
    path, _ = save(tmp_path, name, np.zeros((8, 9), np.uint8), "instances")
    assert not read_drawing(path).outlines
    assert list(find_earlier_results(path.parent)[path].inputs) == ["a"]
    if name == "rois":
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("new.roi", roifile.ImagejRoi().tobytes())
    else:
        path.write_text(path.read_text() + " ")
    with pytest.raises(InputError, match="was edited"):
        save(tmp_path, name, noise((8, 9), 2), "instances")
