"""`check` reports every fault at once and names likely mistakes. `train` does the same."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import toy
from PIL import Image
from scipy.ndimage import zoom

import segwright
from segwright.data import reader
from segwright.runs.final_scores import score_run


@pytest.fixture
def data(toy_data, tmp_path):
    return shutil.copytree(toy_data, tmp_path / "data")


def change(path, voxels=lambda array: array, affine=toy.AFFINE):
    toy.save(path, voxels(np.asarray(nib.load(path).dataobj)), affine)


def image(data, index):
    return data / "images" / f"case{index}.nii.gz"


def label(data, index):
    return data / "labels" / f"case{index}.nii.gz"


def test_sound_data_is_summarised(command, data, tmp_path):
    result = command("check", data, "--json", tmp_path / "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    assert (result.status, result.err, found["faults"], found["warnings"]) == (0, "", [], [])
    assert found == segwright.check(data)
    assert found["summary"]["spacing"]["median"] == [2, 1, 1]
    assert {name: row["cases"] for name, row in found["summary"]["classes"].items()} == {"3": 6, "7": 6}
    assert all(text in result.out for text in ("Cases: 6, 3D", "16 x 24 x 28", "2 x 1 x 1 mm", "6 of 6"))


def test_all_faults_are_reported_at_once(command, tmp_path):
    data = toy.volumes(tmp_path / "data", count=9)
    image(data, 0).unlink()
    image(data, 1).write_bytes(b"junk")
    change(label(data, 2), lambda array: array[:-1])
    change(label(data, 3), affine=toy.AFFINE + 200 * np.eye(4, k=3))
    change(label(data, 4), lambda array: (array > 0) * 10.92)
    change(image(data, 5), lambda array: np.stack([array, -array], -1))
    causes = ["no image for", "cannot be read", "has shape", "200 mm.*trust_grid", "10.92.*threshold", "2 channel"]
    result = command("check", data)
    lines = result.err.splitlines()[1:]
    assert (result.status, len(lines)) == (2, 6)
    assert "Cases: 3" in result.out
    for index, cause in enumerate(causes):
        (line,) = (line for line in lines if f"case{index}.nii.gz" in line)
        assert re.search(cause, line)
    for stage in ((0, 1, 2), (3, 4, 5)):  # names and headers first, so that it refuses at once
        result = command("train", data, "-o", tmp_path / "run", "--steps", 5)
        assert result.status == 2
        assert all(f"case{index}.nii.gz" in result.err for index in stage)
        assert not (tmp_path / "run").exists()
        for index in stage:
            image(data, index).unlink(missing_ok=True)
            label(data, index).unlink(missing_ok=True)


def shuffle(data):
    contents = [label(data, index).read_bytes() for index in range(6)]
    for index in range(6):
        label(data, index).write_bytes(contents[index - 1])


def undraw(data):
    for index in range(3):
        change(label(data, index), lambda array: array * (array != 7))


def duplicate(data):
    toy.save(image(data, 4), np.asarray(nib.load(image(data, 1)).dataobj).astype(np.float64))
    shutil.copy(label(data, 1), label(data, 4))


def as_ct(data, harm):
    toy.describe(data, channel_names={"0": "CT"})
    change(image(data, 2), harm)


def respace(data):
    for path in (image(data, 2), label(data, 2)):
        change(path, affine=toy.AFFINE * [3, 3, 1, 1])


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda data: change(label(data, 2), lambda a: a[:, ::-1]), ["case2.nii.gz", "flipped along y"]),
        (lambda data: change(label(data, 2), lambda a: np.roll(a, 12, 1)), ["case2.nii.gz", "not seem to lie on"]),
        (shuffle, ["class 3, class 7", "shuffled"]),
        (
            lambda data: [change(label(data, i), lambda a: a - 1) for i in range(6)],
            ["No label holds 0", "-1 is scored"],
        ),
        (undraw, ["7 from 3", "not drawn", "annotated.json"]),
        (duplicate, ["case1 = case4", "different folds"]),
        (respace, ["case2.nii.gz (2 x 3 x 3 mm)", "spacing is an outlier"]),
        (lambda data: as_ct(data, lambda a: a * 50), ["case2.nii.gz", "intensity range is an outlier"]),
        (lambda data: as_ct(data, lambda a: a + 1024), ["case2.nii.gz", "intensity range is an outlier"]),
        (lambda data: change(image(data, 2), lambda a: a * 0 + 5), ["case2.nii.gz", "one constant value"]),
    ],
)
def test_check_and_train_name_a_likely_mistake(data, tmp_path, caplog, harm, words):
    harm(data)
    found = segwright.check(data)
    (warning,) = (warning for warning in found["warnings"] if all(word in warning for word in words))
    assert (found["faults"], caplog.text) == ([], "")
    segwright.train(data, tmp_path / "run", steps=1, settings=toy.BARE)
    assert warning in caplog.text


def test_copies_in_one_group_are_no_leak(data):
    duplicate(data)
    (data / "cases.csv").write_text("case,group\n" + "".join(f"case{i},{i % 3}\n" for i in range(6)))
    assert segwright.check(data)["warnings"] == []


def test_train_decodes_each_file_once(data, tmp_path, monkeypatch):
    names, decode = [], reader.CaseReader._decode
    monkeypatch.setattr(reader.CaseReader, "_decode", lambda self, case: names.append(case.name) or decode(self, case))
    before_scoring = []
    monkeypatch.setattr("segwright.runs.images.score_run", lambda *a: before_scoring.extend(names) or score_run(*a))
    segwright.train(data, tmp_path / "run", steps=1, settings=toy.TINY)
    assert sorted(before_scoring) == [f"case{index}" for index in range(6)]


@pytest.mark.parametrize("how", ["resized", "jpeg"])
def test_a_smoothed_mask_is_a_fault_that_a_threshold_mends(tmp_path, how):
    data = toy.pictures(tmp_path)
    path = data / "labels" / "case1.png"
    mask = np.array(Image.open(path))
    path.unlink()
    toy.save(
        path.with_suffix(".jpg") if how == "jpeg" else path,
        zoom(mask[::4, ::4], 4, order=1) if how == "resized" else mask,
    )
    (fault,) = segwright.check(data)["faults"]
    assert all(word in fault for word in ("case1", "looks smoothed", "threshold=127"))
    assert list(segwright.check(data, settings={"threshold": 127})["summary"]["classes"]) == ["foreground"]


def test_colours_are_shown_as_labels_however_many(tmp_path):
    data = toy.pictures(tmp_path, 2, (280, 250))
    for index, colours in enumerate([[[0, 0, 0], [255, 0, 0], [0, 128, 0]]] * 2):
        toy.save(data / "labels" / f"case{index}.png", np.array(colours)[toy.blobs((280, 250), index)[1]])
    assert list(segwright.check(data)["summary"]["classes"]) == ["#008000", "#ff0000"]
    ids = np.arange(70000).reshape(280, 250)
    toy.save(data / "labels" / "case0.png", np.stack([ids >> 16, ids >> 8, ids], -1))
    assert (
        "70000 different colours, each one label (0, 1, #000001" in segwright.check(data, task="semantic")["faults"][0]
    )


def test_empty_masks_are_negatives_until_all_are(data):
    for index in range(6):
        change(label(data, index), lambda array: array * 0)
        found = segwright.check(data)
        if index == 3:
            assert (found["faults"], [note[:31] for note in found["notes"]]) == (
                [],
                ["4 case(s) have an empty label, "],
            )
    assert "every label is empty" in found["faults"][0]


@pytest.mark.parametrize(
    "name", ["em-isbi2012", "path-nuinsseg", "abdomen-totalseg", "mr-brats", "mr-atrium", "cxr-lungs"]
)
def test_public_data_raises_no_false_alarm(shared, name):
    found = segwright.check(shared / name)
    assert found["faults"] + found["warnings"] == []


def test_the_blank_sections_of_the_mitochondria_are_found(shared):
    (warning,) = segwright.check(shared / "em-vnc-mito")["warnings"]
    assert "some slices have no label" in warning


def test_shuffled_lungs_are_seen_through(shared, tmp_path):
    paths = [p for p in sorted((shared / "cxr-lungs" / "labels").iterdir()) if Image.open(p).size == (256, 256)][:12]
    rows = [f"{a.parent.parent / 'images' / a.name},{b}" for a, b in zip(paths, paths[1:] + paths[:1], strict=True)]
    (tmp_path / "cases.csv").write_text("\n".join(["image,label", *rows]))
    assert any("unrelated to the images" in warning for warning in segwright.check(tmp_path)["warnings"])


@pytest.mark.parametrize(
    ("harm", "words"), [(lambda mask: 255 - mask, "may be inverted"), (np.flipud, "flipped along y")]
)
def test_one_wrong_label_among_small_pictures(tmp_path, harm, words):
    path = toy.pictures(tmp_path, 6, (64, 64)) / "labels/case1.png"
    toy.save(path, harm(np.array(Image.open(path))))
    assert [words in warning and "case1.png" in warning for warning in segwright.check(tmp_path)["warnings"]] == [True]
