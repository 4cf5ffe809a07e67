import json
import shutil

import pytest
import torch
import toy

import segwright
from segwright.errors import InputError
from segwright.methods.gated_crf import measure_disagreement
from segwright.runs.job import Job
from segwright.runs.opening import open_source
from segwright.runs.unlabelled import list_unlabelled_cases


@pytest.fixture
def data(tmp_path):
    for patient in range(7):
        for visit in range(2):
            image, label = toy.blobs((40, 48), 2 * patient + visit, (1,))
            toy.save(tmp_path / f"data/images/patient{patient}_visit{visit}.png", image)
            if patient < 5 and not visit:
                toy.save(tmp_path / f"data/labels/patient{patient}_visit0.png", label)
    return tmp_path / "data"


def usable(data, fold=0):
    source = open_source(Job.create(data, steps=2, fold=fold))
    return {case.name for case in list_unlabelled_cases(source)}, source.split.validation[0].name


def test_images_without_a_label_are_counted_but_a_label_without_an_image_is_a_fault(data):
    checked = segwright.check(data)
    assert (checked["faults"], checked["summary"]["cases"], checked["summary"]["unlabelled"]) == ([], 5, 9)
    (data / "labels/patient1_visit0.png").rename(data / "labels/patient1_vist0.png")
    (fault,) = segwright.check(data)["faults"]
    assert "no image for patient1_vist0.png" in fault
    assert "patient1_visit0.png" in fault


def test_no_image_of_a_held_out_patient_trains_nor_a_copy(data):
    _, held_out = usable(data)
    shutil.copy(data / f"images/{held_out}.png", data / "images/patient9_visit0.png")
    names, _ = usable(data)
    assert len(names) == 8
    assert names.isdisjoint({held_out.replace("visit0", "visit1"), "patient9_visit0"})
    assert len(usable(data, "all")[0]) == 10


def test_a_tables_groups_hold_for_unlabelled_images_and_one_that_omits_them_bars_them(data):
    names = sorted(path.stem for path in (data / "images").iterdir())
    rows = [f"{name},site{int(name[7]) % 5}" for name in names]
    (data / "cases.csv").write_text("\n".join(["case,group", *rows]))
    used, held_out = usable(data)
    assert used == {n for n in names if not (data / f"labels/{n}.png").exists() and int(n[7]) % 5 != int(held_out[7])}
    (data / "cases.csv").write_text("\n".join(["case,group", *rows[:10:2]]))
    assert usable(data)[0] == set()


@pytest.mark.parametrize("method", ["consistency", "self-training"])
def test_a_method_learns_from_them_and_resumes_only_on_the_same(data, tmp_path, method):
    def train(run, steps=8):
        segwright.train(data, tmp_path / run, steps=steps, methods=[method], settings=toy.BARE, quiet=True)
        return segwright.load(tmp_path / run).network_digests()

    first = train("a")
    assert train("b") == first
    toy.save(data / "images/patient6_visit0.png", toy.blobs((40, 48), 99)[0])
    assert train("c") != first
    with pytest.raises(InputError, match="other data"):
        train("a", 9)


def test_added_labels_all_train_and_the_held_out_cases_stay(data, tmp_path):
    segwright.train(data, tmp_path / "a", steps=2, settings=toy.BARE, quiet=True)
    for patient in (5, 6):
        toy.save(data / f"labels/patient{patient}_visit0.png", toy.blobs((40, 48), 2 * patient, (1,))[1])
    toy.save(data / "labels/patient0_visit0.png", toy.blobs((40, 48), 0, (1,))[1][::-1])
    segwright.train(data, tmp_path / "b", steps=2, init=tmp_path / "a", quiet=True)
    before, after = (json.loads((tmp_path / run / "run.json").read_text()) for run in "ab")
    assert after["validation"] == before["validation"]
    assert set(after["train"]) == {*before["train"], "patient5_visit0", "patient6_visit0"}


def test_the_crf_charges_a_border_only_where_the_image_has_no_edge():
    halves = (torch.arange(32) >= 16).float().expand(1, 1, 32, 32)
    probabilities = torch.cat([halves, 1 - halves], 1)
    on_edge = measure_disagreement(probabilities, 4 * halves, 0.4)
    elsewhere = measure_disagreement(probabilities, 4 * halves.transpose(2, 3), 0.4)
    assert on_edge[0] < 1e-6
    assert elsewhere[0] == 32 * (2 + 4)


def test_a_table_of_patients_bars_the_images_that_it_omits(data):
    rows = [f"{path.stem},P{path.stem[7]}" for path in (data / "labels").iterdir()]
    (data / "cases.csv").write_text("\n".join(["case,patient", *rows]))
    assert usable(data)[0] == set()


def test_a_table_of_cases_may_leave_labels_blank(data):
    rows = [
        f"images/{p.name}," + f"labels/{p.name}" * (data / "labels" / p.name).exists() for p in data.glob("images/*")
    ]
    (data / "table.csv").write_text("\n".join(["image,label", *rows]))
    assert len(usable(data / "table.csv")[0]) == 8


def test_a_converted_copy_of_a_held_out_image_neither_trains_nor_is_suggested(data, tmp_path, caplog):
    _, held_out = usable(data)
    segwright.read(data / f"images/{held_out}.png").save(data / "images/export.tif")
    segwright.train(data, tmp_path / "run", steps=2, methods=["consistency"], settings=toy.BARE, quiet=True)
    assert "export.tif: is a copy of a validation image" in caplog.text
    suggested = {row["case"] for row in segwright.suggest(tmp_path / "run", data / "images", n=99)}
    assert len(suggested) == 8
    assert suggested.isdisjoint({"export", held_out.replace("visit0", "visit1")})
