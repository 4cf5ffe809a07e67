"""What Pascal VOC and COCO files state beyond plain boxes."""

import json

import pytest
import toy

import segwright

BOX = [10, 10, 10, 10]


@pytest.fixture
def data(tmp_path):
    toy.save(tmp_path / "data/images/a.png", toy.blobs((64, 64), 0)[0])
    return tmp_path / "data"


def write_coco(data, *annotations):
    coco = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [{"image_id": 1, "category_id": 1, **own} for own in annotations],
    }
    (data / "coco.json").write_text(json.dumps(coco))


def mean_ap(data, *boxes):
    """The boxes are in order of falling score."""
    rows = [f"a,cell,{1 - number / 10},{box}" for number, box in enumerate(boxes)]
    (table := data.parent / "found.csv").write_text("\n".join(["case,class,score,x0,y0,x1,y1", *rows]))
    return segwright.evaluate(table, data)["mean"]["map"]


def test_voc_counts_from_1_and_its_difficult_objects_count_for_nothing(data):
    form = (
        "<object><name>cell</name><difficult>{2}</difficult>"
        "<bndbox><xmin>{0}</xmin><ymin>{0}</ymin><xmax>{1}</xmax><ymax>{1}</ymax></bndbox></object>"
    )
    (data / "labels").mkdir()
    (data / "labels/a.xml").write_text(f"<annotation>{form.format(11, 14, 0)}{form.format(41, 60, 1)}</annotation>")
    assert mean_ap(data, "10,10,14,14") == 1
    assert mean_ap(data, "40,40,60,60", "10,10,14,14") == 1
    assert mean_ap(data, "20,20,30,30", "10,10,14,14") == 0.5


def test_a_box_within_a_crowd_counts_for_nothing(data):
    write_coco(
        data, {"bbox": BOX}, {"bbox": [30, 30, 30, 30], "iscrowd": 1, "segmentation": {"counts": "0", "size": []}}
    )
    assert mean_ap(data, "35,35,40,40", "50,50,55,55", "10,10,20,20") == 1
    assert mean_ap(data, "0,35,5,40", "10,10,20,20") == 0.5
    assert segwright.check(data)["summary"]["marks"]["classes"] == {"cell": 1}


@pytest.mark.parametrize("outline", [[[10, 10, 20, 10, 20, 20]], {"counts": [70, 5, 4021], "size": [64, 64]}])
def test_outlines_become_boxes_only_on_request(data, outline):
    write_coco(data, {"bbox": BOX, "segmentation": outline})
    assert segwright.check(data)["summary"]["task"] == "semantic"
    assert segwright.check(data, task="detect")["summary"]["task"] == "detect"


@pytest.mark.parametrize("outline", [[], [[]], None, [[10, 10, 20, 10, 20, 20, 10, 20]]])
def test_an_outline_that_is_only_the_box_is_no_fault(data, outline):
    write_coco(data, {"bbox": BOX, "segmentation": outline})
    assert segwright.check(data)["summary"]["task"] == "detect"
