"""Points, boxes and classes, in each form that they come in."""

import json
import shutil

import numpy as np
import pytest
import toy

import segwright
from segwright.data.annotations import find_points
from segwright.data.task_guess import guess_from_files
from segwright.errors import Faults

ROWS = {f"case{n}": toy.boxes((56, 64), n)[1] for n in range(3)}


@pytest.fixture
def data(tmp_path):
    return toy.box_pictures(tmp_path / "data", 3)


def annotations(data, target=None):
    faults = Faults()
    dataset, task = guess_from_files(data, target, faults)
    assert not faults
    return task, {
        name: case.stratum or (case.annotation.names, case.annotation.corners.tolist())
        for name, case in dataset.cases.items()
    }


def fault(data, **options):
    (only,) = segwright.check(data, **options)["faults"]
    return only


def as_voc(data, rows=ROWS):
    (data / "boxes.csv").unlink()
    (data / "labels").mkdir()
    form = (
        "<object><name>{}</name><bndbox><ymin>{}</ymin><xmin>{}</xmin><ymax>{}</ymax><xmax>{}</xmax></bndbox></object>"
    )
    for case, own in rows.items():
        objects = "".join(form.format(name, *np.add(low, 1), *high) for name, low, high in own)
        (data / "labels" / f"{case}.xml").write_text(f"<annotation>{objects}</annotation>")


def as_coco(data):
    (data / "boxes.csv").unlink()
    coco = {
        "images": [{"id": n, "file_name": f"images/{case}.png"} for n, case in enumerate(ROWS)],
        "categories": [{"id": 7, "name": "dark"}, {"id": 9, "name": "bright"}],
        "annotations": [
            {"image_id": n, "category_id": 7 if name == "dark" else 9, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for n, own in enumerate(ROWS.values())
            for name, (y0, x0), (y1, x1) in own
        ],
    }
    (data / "instances.json").write_text(json.dumps(coco))


@pytest.mark.parametrize("change", [as_voc, as_coco])
def test_each_form_of_boxes_gives_the_same(data, change):
    before = annotations(data)
    assert before == (
        "detect",
        {case: (tuple(r[0] for r in own), [list(r[1:]) for r in own]) for case, own in ROWS.items()},
    )
    change(data)
    assert annotations(data) == before


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same(data):
    before = annotations(data)
    lines = (data / "boxes.csv").read_text().replace(",", ";").splitlines()[1:]
    lines = [
        "My boxes;;;;;",
        "",
        "Filename;Label;XMin;YMin;XMax;YMax",
        *(f"{line.replace(';', '.png;', 1)},0" for line in lines),
        ";;;;;",
    ]
    (data / "boxes.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert annotations(data) == before


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("case1,dark,70,10,90,20", "outside its image"),
        ("case1,dark,20,10,10,20", "ends before it begins"),
        ("case1,,10,10,20,20", "has no class"),
        ("case1,NA,10,10,20,20", "has no class"),
        ("case1,dark,10,,20,20", "has no y0"),
        ("case1,dark,ten,10,20,20", "plain number"),
        ("case9,dark,10,10,20,20", "no image for the case case9"),
    ],
)
def test_a_bad_box_is_named_by_its_file_and_row(data, row, words):
    header, *rows = (data / "boxes.csv").read_text().splitlines()
    (data / "boxes.csv").write_text("\n".join([header, rows[0], row, *rows[1:]]))
    assert all(part in fault(data) for part in ("boxes.csv, row 3", words))


def test_a_bad_box_in_voc_is_named_by_its_file_and_place(data):
    as_voc(data, ROWS | {"case2": [*ROWS["case2"][:1], ("dark", [5, 100], [9, 120])]})
    assert "case2.xml, object 2: the box lies outside" in fault(data)


def test_unknown_columns_are_named(data):
    (data / "boxes.csv").write_text("case,class,left,top,wide,tall\ncase0,a,1,1,5,5\n")
    assert all(part in fault(data) for part in ("boxes.csv", "row 1", "left"))


def test_points_come_alike_from_dots_and_from_tables(tmp_path):
    data = toy.dot_pictures(tmp_path / "data", 3)
    before = segwright.check(data)["summary"]
    assert (before["task"], before["marks"]["a_case"]) == ("count", [6, 9, 12])
    found = {p.stem: np.argwhere(segwright.read(p).array[0]) for p in sorted((data / "labels").iterdir())}
    shutil.rmtree(data / "labels")
    lines = [f"{case},{x},{y}" for case, points in found.items() for y, x in points]
    (data / "points.csv").write_text("\n".join(["case,x,y", *lines]))
    assert segwright.check(data)["summary"] == before
    (data / "points.csv").write_text("\n".join(["case,x,y", "case0,56,3", *lines]))
    assert "points.csv, row 2: the point lies outside" in fault(data)


def test_an_instance_mask_gives_a_point_for_each_object():
    label = toy.cells((56, 64), 0)[1]
    points = find_points(label)
    assert points.mask is not None
    assert sorted(label[tuple(points.centres.astype(int).T)]) == list(range(1, 13))


def test_classes_come_alike_from_folders_and_from_a_column(tmp_path):
    before = annotations(toy.class_folders(tmp_path / "sorted", 3))
    (images := tmp_path / "data" / "images").mkdir(parents=True)
    for path in (tmp_path / "sorted").glob("*/*"):
        shutil.copy(path, images)
    lines = [f"{case},{name}" for case, name in before[1].items()]
    (table := images.parent / "cases.csv").write_text("\n".join(["case,Its Kind", *lines]))
    assert annotations(images.parent, target="its kind") == before
    assert all(part in fault(images.parent, settings={"target": "view"}) for part in ("cases.csv", "row 1", "its_kind"))
    table.write_text("\n".join(["case,kind", "b0,", *lines[1:]]))
    assert "cases.csv, row 2: the case b0 has no kind" in fault(images.parent, settings={"target": "kind"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("case,class,x,y,width,height\ncase0,a,1,1,5,5", "by their corners"),
        ("case,cell_type,x0,y0,x1,y1\ncase0,red,1,1,5,5", "cell_type is not known"),
        ("case,class,x0,y0,x1,y1\ncase0,a,0.1,0.1,0.5,0.5", "in pixels"),
        ("case,class,x0,y0,x1,y1", "no point or box"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(data, text, words):
    (data / "boxes.csv").write_text(text)
    assert all(part in fault(data) for part in ("boxes.csv", words))


def test_a_label_for_an_image_of_another_size_is_refused(data):
    as_voc(data)
    path = data / "labels" / "case1.xml"
    path.write_text(
        path.read_text().replace("<annotation>", "<annotation><size><width>128</width><height>112</height></size>")
    )
    assert "is for an image of 128 x 112" in fault(data)


def test_points_and_boxes_do_not_mix(data):
    as_voc(data, {name: ROWS[name] for name in ("case0", "case1")})
    (data / "labels" / "case2.csv").write_text("x,y\n3,4")
    assert "case2.csv: holds points" in fault(data)


def test_predictions_are_not_taken_for_labels(data, detect_run, tmp_path):
    as_voc(data)
    before = annotations(data)
    for path in list(data.glob("*/*")):
        shutil.copy(path, tmp_path)
    shutil.rmtree(data)
    segwright.predict(detect_run, tmp_path, tmp_path, quiet=True)
    assert annotations(tmp_path) == before


def test_specks_do_not_turn_objects_into_dots():
    mask = np.zeros((30, 30), np.uint8)
    mask[:10, :10] = mask[20, ::10] = 1
    assert len(find_points(mask)) == 4


def test_other_programs_tables_are_scored_alike(data, tmp_path):
    truth = (data / "boxes.csv").read_text().replace("bright", "1").replace("dark", "2")
    (data / "boxes.csv").write_text(truth)
    header, *rows = truth.replace(",1,", ",1.0,").splitlines()
    (tmp_path / "found.csv").write_text(
        "\n".join([f"{header},confidence", "case0,1,0,0,2,2,0.1", *(f"{row},0.9" for row in rows)])
    )
    assert segwright.evaluate(tmp_path / "found.csv", data)["mean"]["map50"] == 1
