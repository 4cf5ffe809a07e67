"""A folder for each case, told from a folder for each class."""

import numpy as np
import pytest
import toy

import segwright
from segwright import InputError
from segwright.data.layouts import case_folders
from segwright.data.layouts.case_folders import find_case_folders
from segwright.data.layouts.datasets import find_dataset
from segwright.data.layouts.inputs import group_inputs
from segwright.errors import Faults


def write(root, images, masks, cases=("P001", "P002", "P003"), shape=(10, 12, 12)):
    """`{}` in a name stands for the case."""
    for seed, case in enumerate(cases):
        image, label = toy.blobs(shape, seed, (1,))
        for number, name in enumerate(images):
            toy.save(root / case / name.format(case), image // (number + 1))
        for name in masks:
            toy.save(root / case / name.format(case), label)
    return root


def names(paths):
    return [path.name for path in paths]


@pytest.mark.parametrize(
    ("case", "images", "mask", "channels"),
    [
        ("P00", ["flair.nii.gz", "t1ce.nii.gz"], "seg.nii.gz", ("flair", "t1ce")),
        ("BraTS20_00", ["{}_flair.nii", "{}_t1.nii", "{}_t2.nii"], "{}_seg.nii", ("flair", "t1", "t2")),
        ("BraTS-GLI-00000-00", ["{}-t1c.nii", "{}-t2f.nii"], "{}-seg.nii", ("t1c", "t2f")),
        ("", ["t1.nii", "t2.nii"], "tumour.nii", ("t1", "t2")),
        ("case_0000", ["imaging.nii.gz"], "segmentation.nii.gz", ()),
        ("case_0000", ["{}.nii"], "{}_GT.nii", ()),
        ("case_0000", ["{}_0000.nii", "{}_0001.nii"], "label.nii", ()),
        ("anna", ["image.png"], "mask.png", ()),
    ],
)
def test_a_folder_with_images_and_a_mask_is_a_case(tmp_path, case, images, mask, channels):
    cases = [f"{case}{number}" for number in (1, 2, 3)]
    write(tmp_path, images, [mask], cases, (24, 24) if mask.endswith("png") else (10, 12, 12))
    dataset = find_dataset(tmp_path)
    assert list(dataset.cases) == cases
    assert dataset.description.channel_names == channels
    for name, found in dataset.cases.items():
        assert names(found.images) == [image.format(name) for image in images]
        assert found.label.name == mask.format(name)
    inputs = group_inputs([tmp_path], len(images), Faults(), namings=[channels] if channels else ())
    assert inputs == {name: found.images for name, found in dataset.cases.items()}
    assert segwright.check(tmp_path)["summary"]["task"] == "semantic"


def test_such_folders_are_trained_on_predicted_and_scored(tmp_path):
    data = write(tmp_path / "data", ["{}_flair.nii", "{}_t1.nii"], ["{}_seg.nii"])
    toy.describe(data, channel_names={"0": "T1", "1": "FLAIR"})
    assert "in this order: P001_t1.nii, P001_flair.nii" in segwright.check(data)["notes"][0]
    model = segwright.train(data, tmp_path / "run", steps=1, settings=toy.TINY, quiet=True)
    masks = segwright.predict(tmp_path / "run", data, tmp_path / "out", quiet=True)
    assert names(masks) == ["P001.nii", "P002.nii", "P003.nii"]
    expected = model.predict([data / "P002/P002_t1.nii", data / "P002/P002_flair.nii"])
    np.testing.assert_array_equal(segwright.read(masks[1]).array, expected.array)
    assert list(segwright.evaluate(tmp_path / "out", data)["cases"]) == ["P001", "P002", "P003"]
    assert names(segwright.predict(tmp_path / "run", data / "P003", tmp_path / "one", quiet=True)) == ["P003.nii"]
    (data / "P003/P003_t1.nii").unlink()
    with pytest.raises(InputError, match="the model's channels are T1, FLAIR"):
        segwright.predict(tmp_path / "run", data / "P003", tmp_path / "none", quiet=True)
    assert "P003: holds P003_flair.nii, but" in segwright.check(data)["faults"][0]


@pytest.mark.parametrize(
    ("cases", "images", "masks", "cause"),
    [
        (("P001", "P002"), ["t1.png"], ["seg.png", "brain.png"], "several masks"),
        (("P001", "P002"), ["t1.png"], ["seg.png", "brain_mask.png"], "several masks"),
        (("P001", "P002"), ["flair.png", "t1.png"], [], "are numbered"),
        (("anna", "bert"), ["flair.png", "t1.png"], [], "each hold flair, t1"),
        (("P001", "P002"), ["{}_1.png", "{}_2.png"], ["{}_1_mask.png", "{}_2_mask.png"], "is a mask"),
        (("benign", "malignant"), ["{} (1).png", "{} (2).png"], ["{} (1)_mask.png", "{} (2)_mask.png"], "is a mask"),
        (("left", "right"), ["{}1.png", "{}2.png"], ["{}1_1stHO.png", "{}2_1stHO.png"], "is a mask"),
    ],
)
def test_folders_that_may_be_no_classes_train_no_classifier(tmp_path, cases, images, masks, cause):
    found = segwright.check(write(tmp_path, images, masks, cases, (24, 24)))
    assert cause in found["faults"][0]
    assert (found["summary"] or {}).get("task") != "classify"


@pytest.mark.parametrize("classes", [("cat", "dog"), ("0", "1"), ("grade_1", "grade_2"), ("01_tumour", "02_stroma")])
def test_folders_that_are_named_like_classes_are_classes(tmp_path, classes):
    found = segwright.check(write(tmp_path, ["img_1.png", "img_2.png", "img_3.png"], [], classes, (24, 24)))
    assert (found["summary"]["task"], tuple(found["summary"]["classes"])) == ("classify", classes)


def test_a_classifier_leaves_out_the_masks_beside_its_images(tmp_path):
    write(tmp_path, ["{}1.png", "{}2.png"], ["{}1_mask.png", "{}2_mask_1.png"], ("benign", "malignant"), (24, 24))
    assert segwright.check(tmp_path, task="classify")["summary"]["cases"] == 4


def test_cases_may_be_sorted_into_cohorts(tmp_path):
    write(tmp_path / "HGG", ["t1.png"], ["seg.png"], ("a", "b"), (24, 24))
    write(tmp_path / "LGG", ["t1.png"], ["seg.png"], ("c",), (24, 24))
    assert list(find_dataset(tmp_path).cases) == ["a", "b", "c"]


def test_a_folder_of_organ_masks_is_no_case(tmp_path):
    write(tmp_path, [], ["liver.png", "tumour_mask.png"], shape=(24, 24))
    toy.save(tmp_path / "P001/spleen.png", np.zeros((24, 24)))
    assert find_case_folders(tmp_path) == []


def test_a_model_of_one_channel_does_not_choose_among_a_case_s_files(tmp_path):
    write(tmp_path, ["flair.png", "t1.png"], ["seg.png"], ("P001",), (24, 24))
    for given in (tmp_path, tmp_path / "P001"):
        faults = Faults()
        assert group_inputs([given], 1, faults) == {}
        assert "nothing says which files" in faults[0]


def test_two_large_folders_of_pictures_are_not_opened_as_channels(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(case_folders, "looks_like_mask", opened.append)
    for kind in ("normal", "pneumonia"):
        toy.touch(tmp_path, *(f"{kind}/{side}{kind[0]}_{n}.png" for side in "ab" for n in range(60)))
    assert find_case_folders(tmp_path) == []
    assert opened == []


@pytest.mark.parametrize("pattern", ["*", "*/*"])
def test_visits_are_predicted_under_the_names_that_they_train_under(tmp_path, pattern):
    visits = [f"{patient}/{visit}" for patient in ("P1", "P2") for visit in ("baseline", "followup")]
    write(tmp_path, ["ct.nii"], ["seg.nii"], visits)
    predicted = group_inputs(sorted(tmp_path.glob(pattern)), 1, Faults(), volumes=True)
    assert predicted == {name: case.images for name, case in find_dataset(tmp_path).cases.items()}
    assert "P1_baseline" in predicted
