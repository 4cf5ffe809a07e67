"""A tree of DICOM patients, studies and series: from `check` to a paper's table, and back to DICOM."""

import csv
import json
import shutil

import archives
import numpy as np
import pydicom
import pytest
import toy
from stores import dicom_file

import segwright
from segwright import InputError
from segwright.data.layouts.datasets import find_dataset
from segwright.data.layouts.inputs import group_inputs
from segwright.errors import Faults
from segwright.volumes.structure_sets import read_structure_set, write_structure_set
from segwright.volumes.structures import NamedStructure

PATIENTS = [f"P{index}" for index in range(6)]
SETTINGS = toy.BARE | {"structures": ["Brainstem", {"Parotid": ["Parotid_L", "Parotid_R"]}, "Tumour=GTV*"]}
BOX = [((1, 5), (1, 5), (1, 3))]


@pytest.fixture(scope="module")
def run(train_once):
    return train_once("archive", archives.archive, 60, SETTINGS)


@pytest.fixture
def archive(run, tmp_path):
    return shutil.copytree(run.parent / "data", tmp_path / "archive")


def noise(seed=0):
    return np.random.default_rng(seed).normal(0, 50, (8, 8, 4))


def test_check_says_what_it_took(run):
    checked = segwright.check(run.parent / "data")
    assert checked["faults"] == []
    assert {name: row["cases"] for name, row in checked["summary"]["classes"].items()} == {
        "Brainstem": 5,
        "GTV": 5,
        "Lt Parotid": 6,
    }
    assert checked["summary"]["channels"][0]["name"] == "CT"
    notes = " ".join(checked["notes"])
    for words in (
        "12 series, of which 6",
        "2 CT, and the label 1-1.dcm",
        "aids to planning: couch",
        "'parotid l' and 'lt parotid'",
    ):
        assert words in notes
    assert "Brainstem, from 1 of 6 cases (P2): an organ, so not drawn" in notes
    assert "GTV, from 1 of 6 cases (P1): a lesion, so absent" in notes


def test_every_format_holds_the_same_masks(run, tmp_path):
    data = run.parent / "data"
    masks = segwright.predict(run, data, tmp_path / "masks")
    assert [path.name for path in masks] == [f"{name}.nii.gz" for name in PATIENTS]
    expected = segwright.evaluate(tmp_path / "masks", data)
    assert expected["mean"]["dice"] > 0.5
    assert expected["cases"]["P2"]["classes"]["Brainstem"]["drawn"] is False
    assert expected["cases"]["P1"]["classes"]["Tumour"]["lesion_dice"] in (0, 1)
    for name in ("rtstruct", "dicom-seg", "nifti-per-class"):
        for _ in range(2):
            segwright.predict(run, data, tmp_path / name, format=name)
        assert segwright.evaluate(tmp_path / name, data)["cases"] == expected["cases"]
        assert (tmp_path / name / "volumes.csv").read_text() == (tmp_path / "masks/volumes.csv").read_text()
    assert sorted(path.name for path in (tmp_path / "nifti-per-class/P0").iterdir()) == [
        "Brainstem.nii.gz",
        "Parotid.nii.gz",
        "Tumour.nii.gz",
    ]
    written = read_structure_set(tmp_path / "rtstruct/P0.rtstruct.dcm").structures.values()
    assert [(each.name, each.colour) for each in written] == [
        ("Brainstem", "#0a1409"),
        ("Parotid", "#0a140a"),
        ("Tumour", "#0a1403"),
    ]
    segwright.predict(run, data, tmp_path / "masks", format="rtstruct")
    assert segwright.evaluate(tmp_path / "masks", data)["cases"] == expected["cases"]


def test_a_users_file_in_a_folder_of_classes_is_never_replaced(run, tmp_path):
    series = run.parent / "data/P0/2021-03-04 planning/2 CT"
    (folder,) = segwright.predict(run, series, tmp_path, format="nifti-per-class")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="edited"):
        segwright.predict(run, series, tmp_path, format="nifti-per-class", overwrite=True)
    assert (folder / "notes.txt").exists()


def test_volumes_are_those_of_the_masks(run, tmp_path):
    series = run.parent / "data/P0/2021-03-04 planning/2 CT"
    (path,) = segwright.predict(run, series, tmp_path)
    inside = segwright.read(path).array == 1
    row = next(csv.DictReader((tmp_path / "volumes.csv").read_text("utf-8-sig").splitlines()))
    assert (row["case"], row["class"], int(row["voxels"])) == ("2 CT", "Brainstem", inside.sum())
    assert float(row["ml"]) == pytest.approx(inside.sum() * 0.75 * 1.25 * 2 / 1000)
    assert float(row["mean_intensity"]) == pytest.approx(segwright.read(series).array[inside].mean(), abs=1e-3)
    assert int(row["pieces"]) >= 1


@pytest.mark.parametrize("harm", ["cut label", "cut slice", "lost slice", "other series", "second label"])
def test_a_broken_object_costs_only_its_own_case(archive, harm, caplog):
    study = archive / "P3/2021-03-04 planning"
    label = study / "9 RS/1-1.dcm"
    if harm.startswith("cut"):
        file = label if harm == "cut label" else study / "2 CT/IM14.dcm"
        file.write_bytes(file.read_bytes()[:900])
    elif harm == "lost slice":
        (study / "2 CT/IM14.dcm").unlink()
    elif harm == "other series":
        shutil.rmtree(study / "2 CT")
    else:
        shutil.copy(label, study / "copy.dcm")
    checked = segwright.check(archive)
    (fault,) = checked["faults"]
    assert "P3" in fault
    assert checked["summary"]["cases"] == 5
    segwright.train(archive, archive.parent / "run", steps=1, settings=toy.BARE, quiet=True)
    assert "Its case is left out" in caplog.text


def test_a_broken_series_stops_no_other_prediction(run, archive, tmp_path):
    (archive / "P3/2021-03-04 planning/2 CT/IM14.dcm").unlink()
    with pytest.raises(InputError, match="1 of 6 cases failed"):
        segwright.predict(run, archive, tmp_path / "out", format="rtstruct")
    assert len(list((tmp_path / "out").glob("*.dcm"))) == 5


def test_predictions_in_the_archive_give_way_to_its_labels(run, archive, tmp_path):
    for path in segwright.predict(run, archive, tmp_path / "out", format="rtstruct"):
        shutil.copy(path, archive / path.name[:2])
    assert {case.label.name for case in find_dataset(archive).cases.values()} == {"1-1.dcm"}


def test_series_that_share_a_folder_are_told_apart_and_named_alike_in_prediction(tmp_path):
    for patient in ("A", "B"):
        for number, description in enumerate(("T1", "T2 AX"), 1):
            fields = {"Modality": "MR", "SeriesNumber": number, "SeriesDescription": description}
            slices = archives.series(tmp_path, noise(number), patient, prefix=f"{patient}{number}-", **fields)
        archives.rtstruct(tmp_path / f"RS.{patient}.dcm", slices, {"Prostate": BOX})
    dataset = find_dataset(tmp_path)
    assert dataset.description.channel_names == ("MR T2 AX",)
    np.testing.assert_array_equal(segwright.read(dataset.cases["B"].images[0]).array[0], noise(2).astype(np.int16))
    found = group_inputs([tmp_path], 1, Faults(), volumes=True, namings=[("MR T2 AX",)])
    assert found == {name: case.images for name, case in dataset.cases.items()}
    assert list(group_inputs([tmp_path], 1, Faults(), volumes=True)) == ["A_MR1", "A_MR2", "B_MR1", "B_MR2"]


def test_a_patients_studies_stay_distinct_and_in_one_fold(tmp_path):
    for seed, (patient, study) in enumerate([("x", "first"), ("x", "second"), ("y", "first"), ("z", "first")]):
        slices = archives.series(tmp_path / "cohort" / patient / study / "ct", noise(seed), patient)
        archives.rtstruct(tmp_path / "contours" / f"{seed}", slices, {"Liver": BOX})
    assert list(find_dataset(tmp_path).cases) == ["x_first", "x_second", "y", "z"]
    assert segwright.check(tmp_path)["summary"]["groups"] == 3


def test_labels_are_matched_by_reference_and_a_wrong_name_misleads_nothing(tmp_path):
    scans = {name: archives.series(tmp_path / "images" / name, noise(n), name) for n, name in enumerate("ab")}
    for name, slices in scans.items():
        archives.rtstruct(tmp_path / "labels" / f"RS.{ord(name)}.dcm", slices, {"Liver": BOX})
    assert find_dataset(tmp_path).cases["b"].label.name == "RS.98.dcm"
    (tmp_path / "labels/RS.97.dcm").rename(tmp_path / "labels/b.dcm")
    (tmp_path / "labels/RS.98.dcm").rename(tmp_path / "labels/a.dcm")
    with pytest.raises(InputError, match="drawn on another series"):
        find_dataset(tmp_path)


def test_contours_fit_a_converted_image_by_position(tmp_path):
    for name in "ab":
        archives.rtstruct(
            tmp_path / f"data/labels/{name}.dcm", archives.series(tmp_path / name, noise(ord(name))), {"Liver": BOX}
        )
        segwright.read(tmp_path / name).save(tmp_path / f"data/images/{name}.nii.gz")
    assert segwright.check(tmp_path / "data")["summary"]["classes"]["Liver"]["share"] == 32 / 256


def test_only_dicom_can_be_referred_to(run, toy_data, tmp_path):
    with pytest.raises(InputError, match="is not DICOM"):
        segwright.predict(run, toy_data / "images", tmp_path, format="dicom-seg")
    with pytest.raises(InputError, match="rtstruct, dicom-seg, nifti-per-class"):
        segwright.predict(run, toy_data / "images", tmp_path, format="stl")


def test_the_run_keeps_its_structures(run):
    assert json.loads((run / "validation/label_values.json").read_text())["structures"] == [
        "Brainstem",
        "Parotid=Parotid_L|Parotid_R",
        "Tumour=GTV*",
    ]
    assert "Müller" not in (run / "run.json").read_text()
    assert pydicom.dcmread(next((run.parent / "data").rglob("IM0.dcm"))).PatientName == "Müller^Zoë"


def test_an_organ_without_contours_is_absent_and_named(tmp_path):
    for name, boxes in (("a", BOX), ("b", [])):
        slices = archives.series(tmp_path / name, noise(ord(name)), name)
        archives.rtstruct(tmp_path / name / "rs", slices, {"Kidney_L": boxes})
    checked = segwright.check(tmp_path)
    assert "count as absent: Kidney_L in b" in " ".join(checked["warnings"])
    assert "have an empty label, and count as negatives: b" in " ".join(checked["notes"])


def test_overlapping_segments_on_uneven_oblique_slices_go_round(tmp_path):
    shape = (16, 16, 8)
    masks = [archives.fill(shape, [box]) for box in (((2, 14), (2, 14), (1, 7)), ((5, 10), (5, 10), (2, 6)))]
    structures = [NamedStructure(name, "", None) for name in ("Liver", "Tumour")]
    for name in "abc":
        folder = tmp_path / "archive" / name
        image = np.random.default_rng(ord(name)).normal(0, 5, shape) + 100 * masks[0] + 100 * masks[1]
        archives.series(folder / "ct", image, name, [0, 2, 4, 6, 9, 12, 15, 18], archives.OBLIQUE)
        grid = segwright.read(folder / "ct")
        nearest = np.unique(grid.header.sources, return_inverse=True)[1]
        write_structure_set(
            folder / "seg.dcm", "dicom_seg", folder / "ct", grid, structures, [m[..., nearest] for m in masks]
        )
    data = tmp_path / "archive"
    model = segwright.train(data, tmp_path / "run", steps=40, settings=toy.BARE, quiet=True)
    assert model.labels.overlap
    scores = []
    for name in (None, "rtstruct", "dicom-seg"):
        segwright.predict(model, data, tmp_path / str(name), format=name)
        scores.append(segwright.evaluate(tmp_path / str(name), data, report=tmp_path / f"{name}.html")["cases"])
    assert scores[0] == scores[1] == scores[2]
    assert scores[0]["a"]["classes"]["Liver"]["dice"] > 0.8


def test_radiographs_have_segmentations_without_positions(tmp_path):
    for index in range(3):
        image, label = toy.blobs((24, 32), index, (1,))
        folder = tmp_path / "archive" / f"P{index}" / "study"
        uids = {key: archives.uid(key, index) for key in ("StudyInstanceUID", "SeriesInstanceUID")}
        kind = "1.2.840.10008.5.1.4.1.1.1.1"
        path = dicom_file(
            folder / "dx" / "1.dcm", image.astype(np.uint8), kind, Modality="DX", PatientID=str(index), **uids
        )
        lung = [NamedStructure("Lung", "organ", None)]
        write_structure_set(folder / "2.dcm", "dicom_seg", path, segwright.read(path), lung, [label.T[..., None] > 0])
    data = tmp_path / "archive"
    model = segwright.train(data, tmp_path / "run", steps=40, settings=toy.BARE, quiet=True)
    segwright.predict(model, data, tmp_path / "png")
    segwright.predict(model, data, tmp_path / "seg", format="dicom-seg")
    scores = [segwright.evaluate(tmp_path / name, data)["mean"]["dice"] for name in ("png", "seg")]
    assert scores[0] == scores[1] > 0.7
    with pytest.raises(InputError, match="no position in space"):
        segwright.predict(model, data, tmp_path / "rt", format="rtstruct")
