"""No patient is on both sides of a split."""

import json
from pathlib import Path

import pytest

from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.layouts.datasets import find_dataset
from segwright.data.splits.folds import count_folds, split_dataset
from segwright.data.splits.patients import group_by_patient, list_patient_groups, restore_patient_groups


def data_set(root, names):
    cases = {name: Case(name, (root / "images" / f"{name}.png",), root / "labels" / f"{name}.png") for name in names}
    return group_by_patient(Dataset(root, dict(sorted(cases.items())), Description(), {}), root)


def patients(dataset):
    return len(set(dataset.groups.values()))


@pytest.mark.parametrize(
    ("pattern", "views"),
    [
        ("patient{n:03}_frame{v}", ("01", "12")),
        ("sub-{n:02}_ses-{v}_T1w", (1, 2)),
        ("sub-control{n}_ses-{v}", ("pre", "post")),
        ("Image_{n:02}{v}", "LR"),
        ("{v}_patient{n}", ("ED", "ES", "ct")),
        ("{v}_{n:03}", ("left", "right")),
        ("BraTS-GLI-{n:05}-{v}", ("000", "001")),
        ("BM_GRAZ_HE_{n:04}_{v}", ("01_000", "01_001", "02_000")),
        ("TCGA-A{n}-A13E-01Z-00-DX{v}", (1, 2)),
        ("s{n:02}z{v}", ("001", "002")),
        ("slice{v}_vol{n}", (1, 2, 3)),
        ("case{n}_2021-03-0{v}", (1, 2)),
        ("P{n}_202{v}0304", (1, 2)),
        ("site{v[0]}_{v[0]}{n}_{v[1]}", ("1a", "1b")),
        ("2021-0{n}-1{v}_44100{n}7", (1, 2)),
        ("V{v}_HC{n:03}", (1, 2)),
        ("002_S_042{n}_{v}", ("a", "b")),
        ("{w} [x={v},y=0,w=256,h=256]", (0, 256)),
        ("slide{n}_x{v}_y0", (0, 256)),
        ("sec{v}_mouse{n}", (1, 2)),
        ("{h}_tile_{v}", (0, 1, 2)),
        ("{w}_{v}", ("left", "right")),
    ],
)
def test_names_show_their_patient(tmp_path, pattern, views):
    words = ["ames", "bell", "cole", "dunn", "eddy", "ford", "gray"]
    owners = {
        pattern.format(n=n, v=view, w=word, h=f"{n * 2654435761 % 16**10:010x}a"): n
        for n, word in enumerate(words, 1)
        for view in views
    }
    dataset = data_set(tmp_path, owners)
    assert patients(dataset) == len(words)
    for fold in range(count_folds(dataset)):
        found = split_dataset(dataset, fold, None)
        assert {owners[case.name] for case in found.train}.isdisjoint(owners[case.name] for case in found.validation)


@pytest.mark.parametrize(
    ("pattern", "kinds"),
    [
        ("{k}_{n:03}", ("benign", "malignant", "normal")),
        ("{k} ({n})", ("benign", "malignant")),
        ("{k}_case{n}", ("benign", "malignant")),
        ("class{k}_{n:03}", (0, 1, 2)),
        ("site{k}_{n:03}", (1, 2, 3, 4)),
        ("img_{k}_{n:03}", (2019, 2020, 2021)),
        ("{k}_{n:03}", (1, 2)),
        ("2021-0{k}-04_{n:03}", (1, 2, 3)),
        ("BraTS{k}_Training_{n:03}", (20,)),
        ("0{k}-{n:03}", (1, 2, 3)),
        ("{k}T_{n:03}", (3, 7)),
        ("{k}x_img{n:02}", (20, 40)),
        ("S{k}-10{n}{k}", (19, 20, 21)),
        ("{k}_{n:02}", ("U2OS", "A549", "HEK293")),
        ("gleason{k}_{n:03}", (3, 4, 5)),
        ("{k}_mouse{n}", ("WT", "KO")),
        ("tile_{k}_{n}", (0, 256, 512, 768, 1024)),
        ("Snap_2024-03-05_14-1{k}-1{n}", (0, 1, 2)),
        ("slice_{n:03}", ("",)),
        ("tile_{k}_{n}", ("",)),
        ("1.2.840.1136{k}.2.55.{n}", (1, 2, 3)),
    ],
)
def test_names_that_show_no_patient_keep_the_folds_of_nnunet(tmp_path, pattern, kinds):
    dataset = data_set(tmp_path, [pattern.format(k=kind, n=n) for kind in kinds for n in range(1, 9)])
    assert split_dataset(dataset, 0, None).how == "nnU-Net's fold 0"


@pytest.mark.parametrize(
    ("name", "count"),
    [("mr-acdc", 40), ("fundus-chase", 10), ("cells-mbm", 5), ("cells-dense", 2)]
    + [(name, 0) for name in ("us-busi", "hippocampus", "endo-kvasir", "nuclei-dsb2018", "path-monuseg", "mr-atrium")],
)
def test_public_sets_have_their_published_patients(shared, name, count):
    dataset = group_by_patient(find_dataset(shared / name), shared / name)
    assert patients(dataset) == count
    found = split_dataset(dataset, 0, None)
    assert len(found.train) > 2 * len(found.validation)


@pytest.mark.parametrize(
    "header",
    [
        "case,patient",
        "File;Patient ID",
        "image_name,subject_id",
        "id,Participant",
        "case,Patient No.",
        "case,Patient #",
        "case,USUBJID",
        "case,Medical Record Number",
    ],
)
def test_a_column_of_patients_groups_the_cases(tmp_path, header):
    separator = ";" if ";" in header else ","
    rows = [f"{name}.png{separator}{'AaBbC'[n]}" for n, name in enumerate("vwxyz")]
    (tmp_path / "cases.csv").write_text("\n".join([header, *rows]))
    assert data_set(tmp_path, "vwxyz").groups == {"v": "v", "w": "v", "x": "x", "y": "x", "z": "z"}


def test_a_column_of_patients_goes_over_the_names(tmp_path):
    names = [f"{n}_{side}" for n in range(4) for side in "LR"]
    (tmp_path / "cases.csv").write_text("\n".join(["case,patient", *(f"{name},{name}" for name in names)]))
    assert not data_set(tmp_path, names).groups


def test_the_folders_of_listed_images_show_their_patient(tmp_path):
    paths = {name: Path(tmp_path, f"Patient {n // 2}", f"{name}.png") for n, name in enumerate("abcdef")}
    dataset = Dataset(tmp_path, {name: Case(name, (path,), path) for name, path in paths.items()}, Description(), {})
    assert patients(group_by_patient(dataset, tmp_path)) == 3


@pytest.mark.parametrize(
    ("folder", "count"),
    [
        ("P{p:03}/2021-{n:02}-15", 6),
        ("{p:03}", 6),
        ("{w}/2021{n:02}15", 6),
        ("HC{p}/{v}", 6),
        ("{v}/scan{n}", 0),
        ("{w}", 0),
        ("site{p}", 0),
    ],
)
def test_a_folder_above_the_images_may_be_the_patient(tmp_path, folder, count):
    cases = {}
    for n, name in enumerate("abcdefghijkl"):
        word = ["ames", "bell", "cole", "dunn", "eddy", "ford"][n // 2]
        place = folder.format(p=n // 2, n=n + 1, w=word, v=["baseline", "followup"][n % 2])
        cases[name] = Case(name, (tmp_path / place / "scan.png",), tmp_path / place / "seg.png")
    assert patients(group_by_patient(Dataset(tmp_path, cases, Description(), {}), tmp_path)) == count


def test_merged_cells_give_their_patient_to_the_rows_below(tmp_path):
    (tmp_path / "cases.csv").write_text("case,patient\nv,A\nw,\nx,B\ny,\nz,C\n")
    assert data_set(tmp_path, "vwxyz").groups == {"v": "v", "w": "v", "x": "x", "y": "x", "z": "z"}


@pytest.mark.parametrize(("arms", "expected"), [("abab", "wwyy"), ("aabb", "aabb")])
def test_a_group_column_yields_to_the_patients_only_where_it_parts_one(tmp_path, arms, expected):
    rows = [f"{name},P{n // 2},{arms[n]}" for n, name in enumerate("wxyz")]
    (tmp_path / "cases.csv").write_text("\n".join(["case,patient,group", *rows]))
    given = Dataset(tmp_path, data_set(tmp_path, "wxyz").cases, Description(), dict(zip("wxyz", arms, strict=True)))
    found = group_by_patient(given, tmp_path)
    assert "".join(found.groups.values()) == expected
    assert restore_patient_groups(given, list_patient_groups(found)).groups == found.groups


def test_one_patient_is_split_by_case_with_a_warning(tmp_path, caplog):
    dataset = data_set(tmp_path, [f"patient1_slice{n}" for n in range(5)])
    assert len(split_dataset(dataset, 0, None).validation) == 1
    assert "all cases are of one patient" in caplog.text


def test_a_given_split_that_parts_a_patient_is_kept_with_a_warning(tmp_path, caplog):
    fold = {"train": ["patient1_a", "patient2_a"], "val": ["patient1_b", "patient3_a"]}
    (tmp_path / "splits_final.json").write_text(json.dumps([fold]))
    found = split_dataset(data_set(tmp_path, fold["train"] + fold["val"]), 0, None)
    assert [case.name for case in found.validation] == fold["val"]
    assert "1 validation case(s) have their patient in training" in found.how
    assert "holds out patient1_b, but" in caplog.text


def test_stored_groups_give_the_same_folds(tmp_path):
    dataset = data_set(tmp_path, [f"patient{n}_frame{m}" for n in range(8) for m in range(2)])
    plain = Dataset(tmp_path, dataset.cases, Description(), {})
    assert split_dataset(restore_patient_groups(plain, list_patient_groups(dataset)), 1, None) == split_dataset(
        dataset, 1, None
    )
    assert split_dataset(restore_patient_groups(plain, {}), 1, None).how == "nnU-Net's fold 1"
