"""Annotation files as labels: each program's shapes and conventions, the layouts, and the errors."""

import base64
import io
import json

import numpy as np
import pytest
import roifile
import tifffile
from PIL import Image
from roifile import ROI_TYPE, ImagejRoi

import segwright
from segwright.data.description import Description
from segwright.data.labels.files import read_label_file
from segwright.data.labels.outlines import list_object_classes
from segwright.errors import Faults, InputError
from segwright.runs.opening import open_data

SHAPE = (24, 32)
CORNERS = [(2 + 7 * column, 3 + 10 * row) for row in range(2) for column in range(4)]
IDS = np.zeros(SHAPE, np.uint8)
for number, (left, top) in enumerate(CORNERS, 1):
    IDS[top : top + 4, left : left + 5] = number


def ring(x, y, width=5, height=4):
    return [[x, y], [x + width, y], [x + width, y + height], [x, y + height]]


def feature(*rings, name=None, kind="annotation"):
    properties = {"objectType": kind} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}


def roi(x, y, width=5, height=4, roitype=ROI_TYPE.RECT, **fields):
    return ImagejRoi(roitype=roitype, left=x, top=y, right=x + width, bottom=y + height, **fields)


def shape(kind, points, label="cell", **others):
    return {"label": label, "shape_type": kind, "points": points, **others}


def labelme(*shapes):
    return {"shapes": shapes, "imagePath": "a.tif", "imageHeight": SHAPE[0], "imageWidth": SHAPE[1]}


def coco(annotations, names="a"):
    return {
        "images": [{"id": name, "file_name": f"x\\{name}.tif", "height": 24, "width": 32} for name in names],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [{"image_id": name, "category_id": 1} | each for name in names for each in annotations],
    }


ROIS = [roi(*corner, name=f"00{n:02}-0010") for n, corner in enumerate(CORNERS)]
FEATURES = [feature(ring(*corner)) for corner in CORNERS]
POLYGONS = [{"segmentation": [[x, y + 1, *np.ravel(ring(x, y)).tolist()]]} for x, y in CORNERS]
SHAPES = labelme(*(shape("polygon", ring(*corner, 4, 3)) for corner in CORNERS))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix in (".zip", ".roi"):
        roifile.roiwrite(path, content, name=[f"{n}" for n in range(len(content))] if path.suffix == ".zip" else None)
    elif path.suffix == ".png":
        Image.fromarray(content).save(path)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, content, imagej=True, metadata={"axes": "ZYX"[-content.ndim :]})
    else:
        path.write_text(json.dumps(content))
    return path


def lay_out(root, image, labels):
    for seed, case in enumerate("ab"):
        write(root / image.format(case), np.random.default_rng(seed).integers(0, 255, SHAPE, np.uint8))
        for name, content in labels.items():
            write(root / name.format(case), content)


def draw(folder, name, content, grid=SHAPE):
    path = write(folder / name, content)
    description = Description(
        grids={path: write(folder / "a.tif", np.zeros(grid, np.uint8))}, outlined_objects=True, ignore=-1
    )
    return read_label_file(path, description, threshold=None).array[0], list_object_classes(path, description)


def open_label(data, **settings):
    faults = Faults()
    opened = open_data([data], settings, faults)
    faults.refuse()
    return opened, opened.reader.read_files(opened.dataset.cases["b"])[1].array[0]


LAYOUTS = [
    ("images/{}.tif", {"labels/{}.zip": ROIS}),
    ("images/{}.tif", {"labels/{}/RoiSet.zip": ROIS}),
    ("images/{}.tif", {f"labels/{{}}/{n}.roi": each for n, each in enumerate(ROIS)}),
    ("images/{}.tif", {"labels/{}.tif.geojson": {"type": "FeatureCollection", "features": FEATURES}}),
    ("images/{}.tif", {"labels/{}_cp_masks.png": IDS, "labels/{}_seg.npy": b"pickle", "labels/{}_rois.zip": ROIS[:1]}),
    ("images/{}.tif", {f"labels/{{}}/cell_{n}.png": (n == IDS).view(np.uint8) for n in range(1, 9)}),
    ("images/{}.tif", {"annotations/train.json": coco(POLYGONS, "ab")}),
    ("images/{}.tif", {"images/{}.json": SHAPES}),
    ("{}.tif", {"_annotations.coco.json": coco(POLYGONS, "ab")}),
    ("{}.tif", {"{}_RoiSet.zip": ROIS}),
    ("{}.tif", {"{}.geojson": FEATURES}),
    ("{}.tif", {"{}/RoiSet.zip": ROIS}),
    ("{}.tif", {"{}_masks.png": IDS, "{}_seg.npy": b"pickle", "{}_flows.tif": IDS}),
    ("{}/image.tif", {"{}/RoiSet.zip": ROIS}),
]


@pytest.mark.parametrize(("image", "labels"), LAYOUTS, ids=[f"{image} {min(labels)}" for image, labels in LAYOUTS])
def test_layouts(tmp_path, image, labels):
    lay_out(tmp_path, image, labels)
    has_ids = any(name.endswith("masks.png") for name in labels)
    opened, label = open_label(tmp_path, **({"task": "instances"} if has_ids else {}))
    assert (opened.reader.task, list(opened.dataset.cases)) == ("instances", ["a", "b"])
    np.testing.assert_array_equal(label, IDS)


@pytest.mark.parametrize(("image", "label"), [("{}.tif", "{}"), ("images/{}.tif", "labels/{}"), ("{}/x.tif", "{}/x")])
def test_cellposes_pickle_is_refused(tmp_path, image, label):
    lay_out(tmp_path, image, {f"{label}_seg.npy": b"pickle"})
    with pytest.raises(InputError, match=r"_seg\.npy: is Cellpose's pickle.*--save_tif"):
        open_label(tmp_path)


def test_a_few_named_regions_are_classes(tmp_path):
    regions = [feature(ring(0, 0, 20, 20), ring(5, 5), name="Tumor"), feature(ring(22, 2), name="Stroma")]
    lay_out(tmp_path, "{}.tif", {"{}.geojson": regions})
    opened, label = open_label(tmp_path)
    assert (opened.reader.task, opened.dataset.description.classes) == ("semantic", {"Stroma": (1,), "Tumor": (2,)})
    assert np.bincount(label.ravel()).tolist() == [24 * 32 - 400, 20, 380]
    assert np.unique(open_label(tmp_path, structures=["Tumor"])[1], return_counts=True)[1][1] == 380
    write(tmp_path / "b.geojson", [*regions, feature(ring(22, 10))])
    with pytest.raises(InputError, match=r"b\.geojson, feature 3: has no class"):
        open_label(tmp_path)
    assert open_label(tmp_path, task="instances")[1].max() == 3


def test_a_parent_annotation_is_no_object_and_bounds_what_is_labelled(tmp_path):
    cells = [feature(ring(*corner), name="T cell", kind="cell") for corner in CORNERS[:4]]
    cells[0]["nucleusGeometry"] = feature(ring(3, 4, 2, 2))["geometry"]
    ids, classes = draw(tmp_path, "a.geojson", [feature(ring(0, 0, 32, 10), name="Tumor"), *cells])
    assert classes == ["T cell"] * 4
    np.testing.assert_array_equal(ids[:10], IDS[:10])
    assert (ids[10:] == -1).all()


def test_imagejs_shapes_have_imagejs_pixels(tmp_path):
    triangle = ImagejRoi.frompoints([[10, 0], [14, 0], [10, 4]])
    ids, _ = draw(tmp_path, "a.zip", [roi(0, 0, 7, 4, ROI_TYPE.OVAL), triangle])
    rows = ["".join(map(str, row)) for row in ids[:4, :14]]
    assert rows == ["01111100002222", "11111110002220", "11111110002200", "01111100002000"]


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["0012-0345", "0012-0345-1", "7"], ["", "", ""]),
        (["cell_1", "Tumor-1", "CD4", "Gleason 3"], ["cell", "Tumor", "CD4", "Gleason 3"]),
        (["IL-1", "IL-1", "IL-2"], ["IL-1", "IL-1", "IL-2"]),
    ],
)
def test_roi_names_are_classes(tmp_path, names, classes):
    rois = [roi(*corner, name=name) for corner, name in zip(CORNERS, names, strict=False)]
    assert draw(tmp_path, "a.zip", rois)[1] == classes


def test_rois_lie_in_their_slices(tmp_path):
    rois = [roi(0, 0, name="0003-0002-0002"), roi(0, 0, name="n-1", position=1), roi(0, 0, name="n-1", z_position=2)]
    assert draw(tmp_path, "a.zip", rois, (4, *SHAPE))[0][:, 0, 0].tolist() == [2, 2, 1, 0]
    with pytest.raises(InputError, match=r"0\.roi: does not say in which of the image's 4 planes"):
        draw(tmp_path, "b.zip", [roi(0, 0)], (4, *SHAPE))


def test_labelmes_groups_masks_and_special_labels(tmp_path):
    picture = io.BytesIO()
    Image.fromarray(np.eye(2, dtype=bool)).save(picture, "png")
    shapes = labelme(
        shape("rectangle", [[4.9, 2.2], [0, 0]], group_id=0),
        shape("circle", [[10, 10], [10, 11]], group_id=0),
        shape("rectangle", [[1, 1], [2, 1]], "_background_"),
        shape("mask", [[20, 5], [21, 6]], "dot", mask=base64.b64encode(picture.getvalue()).decode()),
        shape("rectangle", [[0, 20], [1, 21]], "__ignore__"),
    )
    ids, classes = draw(tmp_path, "a.json", shapes)
    assert classes == ["cell", "dot"]
    assert [np.count_nonzero(ids == value) for value in (1, -1)] == [15 + 5 - 2, 4]
    assert np.argwhere(ids == 2).tolist() == [[5, 20], [6, 21]]


def test_cocos_run_lengths_and_crowds(tmp_path):
    crowd = {"iscrowd": 1, "segmentation": {"size": SHAPE, "counts": [0, 96, 672]}}
    cell = {"iscrowd": "0", "segmentation": {"size": SHAPE, "counts": "c14d00000000eb0"}}  # by pycocotools
    lay_out(tmp_path, "{}.tif", {"all.json": coco([crowd, cell], "ab")})
    expected = np.where(IDS == 1, 1, -1 * (np.arange(32) < 4))
    for task in ("instances", "semantic"):
        np.testing.assert_array_equal(open_label(tmp_path / "all.json", task=task)[1], expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", b"PK", r"a\.zip: cannot be unpacked"),
        ("a.roi", b"Iout", r"a\.roi: cannot be read"),
        ("a.zip", [ROIS[0], roi(1, 1, roitype=ROI_TYPE.LINE)], r"a\.zip, 1\.roi: is of the type line"),
        ("a.zip", [roi(1, 1, position=2)], "but its image has 1 slice"),
        ("a.geojson", b'[{"type": "Feature"', r"a\.geojson: is not valid JSON"),
        ("a.geojson", [FEATURES[0], feature([[0, 0], [1, None], [1, 1]])], "feature 2: cannot be read"),
        ("a.geojson", [{"type": "Point", "coordinates": [1, 1]}], "feature 1: is of the type Point"),
        ("a.geojson", [feature(ring(100, 100))], "lies mostly outside"),
        ("a.json", labelme(shape("polygon", [[0, 0], [1, 1]])), "shape 1: cannot be read"),
        ("a.json", SHAPES | {"imageWidth": 64}, "drawn on an image of 24 x 64"),
        ("a.json", coco([{"segmentation": {"size": SHAPE, "counts": [5, 5]}}]), "annotation 1: .*do not add up"),
        ("a.json", coco([POLYGONS[0], {"bbox": [0, 0, 2, 2]}]), "annotation 2: has no segmentation"),
    ],
)
def test_an_error_names_the_file_and_the_object(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        draw(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content"), [("{}.png", IDS), ("{}.geojson", FEATURES), ("x.json", coco(POLYGONS, "ab"))]
)
def test_evaluate_takes_outlines_on_either_side(tmp_path, name, content):
    lay_out(tmp_path, "data/{}.tif", {"data/{}_RoiSet.zip": ROIS[:6], f"out/{name}": content})
    objects = segwright.evaluate(tmp_path / "out", tmp_path / "data")["objects"]
    assert (objects["true"], objects["predicted"], objects["accuracy"]) == (12, 16, 0.75)


def test_predicted_classes_are_not_scored_as_objects(tmp_path):
    lay_out(tmp_path, "data/{}.tif", {"data/{}_RoiSet.zip": ROIS, "out/{}.png": np.sign(IDS)})
    scores = segwright.evaluate(tmp_path / "out", tmp_path / "data")
    assert "objects" not in scores
    assert scores["classes"]["1"]["dice"] == 1
