import pytest
import toy
from toy import touch

from segwright import InputError
from segwright.data.layouts.datasets import find_dataset
from segwright.data.layouts.inputs import group_inputs
from segwright.data.table import read_groups
from segwright.errors import Faults


def images_of(root):
    return {name: [path.name for path in case.images] for name, case in find_dataset(root).cases.items()}


def test_hidden_and_foreign_files_are_no_cases(tmp_path):
    touch(tmp_path, "Images/a.TIF", "Images/._a.TIF", "Images/.DS_Store", "Images/Thumbs.db", "Labels/a.png")
    assert images_of(tmp_path) == {"a": ["a.TIF"]}


def test_a_suffix_is_a_channel_only_if_the_label_lacks_it(tmp_path):
    touch(tmp_path, *(f"imagesTr/{name}.nii" for name in ("a_0001", "a_0000", "scan_0001", "scan_0002")))
    touch(tmp_path, *(f"labelsTr/{name}.nii" for name in ("a", "scan_0001", "scan_0002")))
    expected = {"a": ["a_0000.nii", "a_0001.nii"], "scan_0001": ["scan_0001.nii"], "scan_0002": ["scan_0002.nii"]}
    assert images_of(tmp_path) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["images/a.png", "images/b.png", "labels/a.png", "labels/c.png"], "no label for b.png; no image for c.png"),
        (["images/a.png", "images/a.jpg", "labels/a.png"], "both are the case 'a'"),
        (["images/a_0000.png", "images/a_0002.png", "labels/a.png"], "lacks the channel file a_0001"),
        (["scans/a.png", "masks/a.png"], "needs the folders images/ and labels/.*masks, scans"),
        (["images/a.pdf", "labels/a.png"], "holds no NIfTI"),
    ],
)
def test_faults_in_the_layout_are_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        find_dataset(touch(tmp_path, *files))


@pytest.mark.parametrize("labels", [{"0": "background", "1": "liver"}, {"background": 0, "liver": 1}, {"liver": "1"}])
def test_decathlon_and_nnunet_name_classes_alike(tmp_path, labels):
    toy.describe(touch(tmp_path, "imagesTr/a.nii", "labelsTr/a.nii"), labels=labels, modality={"0": "CT"})
    description = find_dataset(tmp_path).description
    assert (description.classes, description.channel_names) == ({"liver": (1,)}, ("CT",))


def test_nnunets_explicit_file_list(tmp_path):
    touch(tmp_path, "x/t1.nii", "x/t2.nii", "y/seg.nii")
    toy.describe(tmp_path, dataset={"a": {"images": ["x/t2.nii", "x/t1.nii"], "label": "y/seg.nii"}})
    assert images_of(tmp_path) == {"a": ["t2.nii", "t1.nii"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": {"a": 1,}}', "not valid JSON"),
        ('{"labels": ["a"]}', "labels"),
        ('{"labels": {"a": "one"}}', "labels.a"),
        ('{"labels": {"whole": [1, 2], "core": 2}}', "regions_class_order"),
        ('{"labels": {"core": 2, "whole": [1, 2]}, "regions_class_order": [1, 2]}', "'core' would write 1"),
        ('{"labels": {"core": 2, "whole": [1, 2]}, "regions_class_order": [2, 1]}', "over all of 'core'"),
    ],
)
def test_a_wrong_description_is_named(tmp_path, text, message):
    (touch(tmp_path, "images/a.nii", "labels/a.nii") / "dataset.json").write_text(text)
    with pytest.raises(InputError, match=rf"dataset\.json.*{message}"):
        find_dataset(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "case,group\na,p1\nb,p2\n",
        "\ufeffCase;Group\r\na;p1\r\n;\r\nb;p2\r\n",
        "My study\n\nnote\tGROUP\tcase\nx\tp1\ta.png\ny\tp2\timages/b.png\n",
        'sep=,\n"case", "group" ,\n a , p1\n"b","p2"',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "cases.csv").write_text(text, encoding="utf-8", newline="")
    assert read_groups(tmp_path / "cases.csv", {"a", "b"}) == {"a": "p1", "b": "p2"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case,group\na,p1\n", "no group for b"),
        ("case,group\na,p1\na,p2\nb,p2\n", "groups p1 and p2"),
        ("case,group\n", "no group for"),
        ("", "is empty"),
        ("name,group\na,p1\nb,p2\n", "no column named case"),
    ],
)
def test_a_table_that_could_leak_a_patient_is_refused(tmp_path, text, message):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_groups(tmp_path / "cases.csv", {"a", "b"})


def test_at_prediction_the_models_channels_decide_what_a_suffix_means(tmp_path):
    for name in ("a_0000", "a_0001", "ct_0000", "b", "b_0000"):
        toy.save(tmp_path / f"{name}.png", toy.blobs((8, 8), 0)[0])
    assert list(group_inputs([tmp_path], 1, Faults())) == ["a_0000", "a_0001", "b", "b_0000", "ct"]
    assert [path.name for path in group_inputs([tmp_path], 2, Faults())["a"]] == ["a_0000.png", "a_0001.png"]
