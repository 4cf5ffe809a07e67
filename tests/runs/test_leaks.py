"""No case counts as held out that the model has trained on."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import toy
from PIL import Image

import segwright
from segwright.planning.training_images import voxel_checksum
from segwright.predictions.request import Request
from segwright.runs import preparation
from segwright.runs.job import Job
from segwright.runs.opening import open_source
from segwright.runs.preparation import prepare
from segwright.runs.texts.dataset import read_texts


def planned_split(data, **options):
    job = Job.create(data, steps=1, **options)
    split = prepare(open_source(job)).source.split
    return {case.name for case in split.train}, {case.name for case in split.validation}, split.how


def record(run):
    return json.loads((run / "run.json").read_text())


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A run on `case0` to `case9`, beside its `data`."""
    data = toy.pictures(tmp_path_factory.mktemp("start") / "data", 10)
    segwright.train(data, data.parent / "run", steps=1, settings=toy.TINY, quiet=True)
    return data.parent / "run"


@pytest.mark.parametrize("fold", range(5))
def test_added_cases_are_split_and_trained_ones_never_held_out(tmp_path, start, fold):
    train, validation, _ = planned_split(toy.pictures(tmp_path, 20), init=start, fold=fold)
    assert train >= set(record(start)["train"])
    assert len(train | validation) == 20
    assert 2 <= len(validation) <= 6
    assert train.isdisjoint(validation)


def test_renamed_and_converted_cases_are_known_through_an_export(tmp_path, start):
    for path in (start.parent / "data").glob("*/*.png"):
        (tmp_path / "data" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(tmp_path / "data" / path.parent.name / f"new{9 - int(path.stem[4:])}.tif")
    segwright.export(start, tmp_path / "model.safetensors", quiet=True)
    _, validation, _ = planned_split(tmp_path / "data", init=tmp_path / "model.safetensors")
    assert validation == {f"new{9 - int(name[4:])}" for name in record(start)["validation"]}


def test_other_images_of_the_same_names_keep_their_fold(tmp_path, start):
    data = toy.pictures(tmp_path, 10, (44, 48))
    assert planned_split(data, init=start, fold=1) == planned_split(data, fold=1)


def test_what_trained_an_earlier_model_stays_known_and_the_run_resumes(tmp_path, start):
    segwright.train(toy.pictures(tmp_path / "other", 3, (44, 48)), tmp_path / "second", steps=1, init=start, quiet=True)
    for steps in (1, 2):
        segwright.train(start.parent / "data", tmp_path / "third", steps=steps, init=tmp_path / "second", fold=1)
    assert record(tmp_path / "third")["validation"] == record(start)["validation"]


def test_a_cross_validation_divides_the_new_cases(tmp_path, start):
    job = Job.create(toy.pictures(tmp_path, 20), steps=1, init=start, fold="cv")
    folds = [Job(**vars(job) | {"fold": fold}) for fold in range(5)]
    held_out = [case.name for each in folds for case in prepare(open_source(each)).source.split.validation]
    assert sorted(held_out) == sorted({f"case{n}" for n in range(20)} - set(record(start)["train"]))


def test_where_all_cases_have_trained_none_is_called_held_out(tmp_path, start, caplog):
    data = shutil.copytree(start.parent / "data", tmp_path / "data")
    for name in record(start)["validation"]:
        for path in data.glob(f"*/{name}.png"):
            path.unlink()
    train, validation, how = planned_split(data, init=start)
    assert validation < train
    assert "flatter" in how
    assert "too few are left to hold out" in caplog.text


def test_a_run_of_format_1_is_known_by_its_names():
    sample = Path(__file__).parents[1] / "samples" / "format-1"
    _, validation, _ = planned_split(sample / "data", init=sample / "run", fold=1)
    assert validation == set(record(sample / "run")["validation"])


def test_a_model_that_records_no_cases_is_named_as_such():
    sample = Path(__file__).parents[1] / "samples" / "kinds-1"
    assert "may have trained on" in planned_split(sample / "pictures", init=sample / "exports/grown.safetensors")[2]


@pytest.mark.integration
def test_an_nnunet_model_keeps_its_fold_of_its_own_data(shared):
    data = shared / "hippocampus"
    expected = {case.name for case in open_source(Job.create(data)).split.validation}
    assert planned_split(data, init=shared.nnunet_model("hippocampus"), fold=1)[1] == expected


def test_the_slab_of_one_case_is_held_out_only_if_it_never_trained(tmp_path):
    data = toy.pictures(tmp_path / "data", 1, (64, 64))
    segwright.train(data, tmp_path / "run", steps=1, settings=toy.TINY, quiet=True)
    assert planned_split(data, init=tmp_path / "run") == planned_split(data)
    assert "flatter" in planned_split(data, init=tmp_path / "run", fold=1)[2]


def test_a_copy_of_a_validation_image_does_not_train(tmp_path):
    data = toy.pictures(tmp_path, 10)
    train, validation, _ = planned_split(data)
    shutil.copy(data / "images" / f"{min(validation)}.png", data / "images" / f"{min(train)}.png")
    assert planned_split(data)[:2] == (train - {min(train)}, validation)


def test_arrays_of_one_name_in_one_file_are_no_copies(tmp_path):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for n in range(5):
            file[f"c{n}/raw"], file[f"c{n}/seg"] = toy.blobs((40, 48), n)
    rows = [f"c{n},all.h5/c{n}/raw,all.h5/c{n}/seg" for n in range(5)]
    (tmp_path / "cases.csv").write_text("\n".join(["case,image,label", *rows]))
    train, validation, how = planned_split(tmp_path)
    assert (len(train), len(validation), how) == (4, 1, "nnU-Net's fold 0")


def test_a_short_survey_reads_cases_of_the_changed_validation(tmp_path, monkeypatch, start):
    monkeypatch.setattr(preparation, "_MIN_READING_SECONDS", 0)
    job = Job.create(toy.pictures(tmp_path, 11), duration=0.001, init=start, fold=3)
    prepared = prepare(open_source(job))
    assert prepared.fingerprint.unread
    assert {facts.case for facts in prepared.fingerprint.cases} & set(prepared.source.split.validation)


def test_texts_are_split_by_their_column_of_patients(tmp_path):
    rows = [f"n{n},p{n // 4},Note {n},{'ab'[n % 2]}" for n in range(20)]
    (tmp_path / "notes.csv").write_text("\n".join(["case,patient_id,note,kind", *rows]))
    job = Job.create(tmp_path / "notes.csv", settings={"field": "note", "target": "kind"})
    validation = read_texts(job, find_patients=True).split.validation
    assert (len(validation), len({int(case.name[1:]) // 4 for case in validation})) == (4, 1)


def sessions(root, patients, session):
    for patient in patients:
        image, label = toy.blobs((24, 24), 100 * session + patient, (1,))
        toy.save(root / "images" / f"sub-{patient:02}_ses-{session}.png", image)
        toy.save(root / "labels" / f"sub-{patient:02}_ses-{session}.png", label)
    return root


def test_new_images_of_a_trained_patient_are_not_held_out(tmp_path, caplog):
    run = tmp_path / "run"
    segwright.train(sessions(tmp_path / "first", range(8), 1), run, steps=1, fold="all", settings=toy.TINY, quiet=True)
    assert planned_split(sessions(tmp_path / "more", range(10), 2), init=run)[1] <= {"sub-08_ses-2", "sub-09_ses-2"}
    assert "may have trained on these patients" in planned_split(sessions(tmp_path / "same", range(8), 2), init=run)[2]
    assert "patients with the same names" in caplog.text


def test_an_ensemble_knows_what_trained_any_of_its_networks(tmp_path):
    data = toy.pictures(tmp_path / "data", 2)
    model = segwright.train(data, tmp_path / "run", steps=1, fold="cv", settings=toy.TINY, quiet=True)
    request = Request(models=[model], inputs=[data / "images"], out=tmp_path / "out")
    assert [request.is_training_image(case) for case in request.cases] == [True, True]


@pytest.mark.parametrize("as_table", [False, True])
def test_visits_of_the_same_name_are_cases_of_their_patients(tmp_path, as_table):
    rows = ["image,mask"]
    for n in range(6):
        folder = f"P{n // 2}/{['baseline', 'followup'][n % 2]}"
        for name, array in zip(("scan", "seg"), toy.blobs((24, 24), n, (1,)), strict=True):
            toy.save(tmp_path / folder / f"{name}.png", array)
        rows.append(f"{folder}/scan.png,{folder}/seg.png")
    (tmp_path / "list.csv").write_text("\n".join(rows))
    _, validation, _ = planned_split(tmp_path / "list.csv" if as_table else tmp_path)
    assert validation == {"P0_baseline", "P0_followup"}


def test_flat_volumes_that_differ_in_a_speck_are_no_copies():
    volumes = np.zeros((2, 1, 96, 96, 96), np.uint8)
    volumes[0, 0, 10, 10, 10] = volumes[1, 0, 40, 40, 40] = 100
    first, second = (voxel_checksum(segwright.Volume.from_spacing(array), 3) for array in volumes)
    assert first != second
