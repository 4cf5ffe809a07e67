"""BIDS, labels with a suffix, and tables whose columns are named after channels."""

import numpy as np
import pytest
import toy

import segwright
from segwright import InputError
from segwright.data.layouts.datasets import find_dataset
from segwright.data.layouts.inputs import group_inputs
from segwright.errors import Faults


def write(root, images=(), masks=()):
    for seed, name in enumerate((*images, *masks)):
        image, label = toy.blobs((8, 8, 6), seed, (1,))
        toy.save(root / f"{name}.nii.gz", image if name in images else label.astype(np.uint8))
    return root


def files(cases):
    return {
        name: [path.name.removesuffix(".nii.gz") for path in (*case.images, case.label)] for name, case in cases.items()
    }


def bids(root, masks, roles=("anat/{}_T1w", "anat/{}_FLAIR", "func/{}_task-rest_bold")):
    for session in ("sub-01/ses-a", "sub-01/ses-b", "sub-02/ses-a", "sub-03/ses-a"):
        name = session.replace("/", "_")
        labels = [f"derivatives/{pipeline}/{session}/anat/{name}_{role}" for pipeline, role in masks]
        write(root, [f"{session}/{role.format(name)}" for role in roles], labels * ("03" not in name))
    (root / "participants.tsv").write_text("participant_id\tage\nsub-01\t40\n")
    (root / "dataset_description.json").write_text('{"Name": "toy"}')
    return root


def test_bids_has_a_case_for_each_labelled_session(tmp_path):
    bids(tmp_path, [("manual", "label-L_mask"), ("fmriprep", "desc-brain_mask")])
    dataset = find_dataset(tmp_path)
    assert files(dataset.cases)["sub-01_ses-b"] == [f"sub-01_ses-b_{role}" for role in ("FLAIR", "T1w", "label-L_mask")]
    summary = segwright.check(tmp_path)["summary"]
    assert (summary["cases"], summary["groups"], [each["name"] for each in summary["channels"]]) == (
        3,
        2,
        ["FLAIR", "T1w"],
    )
    found = group_inputs([tmp_path], 2, Faults(), volumes=True, namings=[("T1w", "FLAIR")])
    assert list(found) == [*dataset.cases, "sub-03_ses-a"]
    assert found["sub-02_ses-a"] == dataset.cases["sub-02_ses-a"].images[::-1]
    faults = Faults()
    assert group_inputs([tmp_path], 1, faults, volumes=True) == {}
    assert "has the images FLAIR, T1w" in faults[0]


def test_a_bids_label_that_names_its_image_takes_that_alone(tmp_path):
    bids(tmp_path, [("labels", "T1w_label-liver_seg"), ("labels", "T1w_label-spleen_seg")])
    description = find_dataset(tmp_path).description
    assert (description.channel_names, list(description.classes)) == (("T1w",), ["liver", "spleen"])


def test_of_two_raters_one_is_chosen_by_folder(tmp_path):
    bids(tmp_path, [("anna", "space-orig_dseg"), ("ben", "dseg")])
    with pytest.raises(InputError, match="derivatives/anna/space-orig_dseg, derivatives/ben/dseg"):
        find_dataset(tmp_path)
    (tmp_path / "derivatives/ben/dseg.tsv").write_text("index\tname\n0\tnothing\n1\tthalamus\n")
    assert find_dataset(tmp_path / "derivatives/ben").description.classes == {"thalamus": (1,)}
    assert all("ben" in case.label.parts for case in find_dataset(tmp_path / "derivatives/ben").cases.values())


def test_repeated_runs_are_cases(tmp_path):
    images = ["sub-1/anat/sub-1_run-1_T1w", "sub-1/anat/sub-1_run-2_T1w", "sub-2/anat/sub-2_run-1_T1w"]
    write(tmp_path, images, [f"derivatives/m/{name}_seg" for name in images])
    assert list(find_dataset(tmp_path).cases) == ["sub-1_run-1", "sub-1_run-2", "sub-2"]


@pytest.mark.parametrize(
    ("images", "label", "case"),
    [
        (["P{}"], "P{}_seg", "P1"),
        (["P{}"], "mask_P{}", "P1"),
        (["P{}_0000", "P{}_0001"], "P{}-GT", "P1"),
        (["volume-{}"], "segmentation-{}", "volume-1"),
        (["ct_{}_img"], "ct_{}_label", "ct_1_img"),
    ],
)
def test_a_label_may_say_that_it_is_one(tmp_path, images, label, case):
    for number in (1, 10, 11):
        write(tmp_path, [f"images/{name.format(number)}" for name in images], [f"labels/{label.format(number)}"])
    assert files(find_dataset(tmp_path).cases)[case] == [name.format(1) for name in (*images, label)]
    write(tmp_path, masks=[f"masks found/{case}"])
    for truth in (tmp_path, tmp_path / "labels"):
        assert list(segwright.evaluate(tmp_path / "masks found", truth)["cases"]) == [case]


def test_two_labels_for_one_image_are_not_guessed_between(tmp_path):
    write(tmp_path, ["images/P1"], ["labels/P1_seg", "labels/P1_mask"])
    with pytest.raises(InputError, match="no label for P1"):
        find_dataset(tmp_path)


def test_columns_name_the_channels(tmp_path):
    rows = ["Our cohort", "Patient;FLAIR;T1ce;brain mask;age;Seg"]
    for name in "ab":
        write(tmp_path, [f"{name}/x", f"{name}/y"], [f"{name}/brain", f"{name}/z"])
        rows.append(f"{name};{name}/x.nii.gz;{name}/y.nii.gz;{name}/brain.nii.gz;40;{name}/z.nii.gz")
    table = tmp_path / "cohort.csv"
    table.write_text("\n".join(rows))
    dataset = find_dataset(table)
    assert (files(dataset.cases)["b"], dataset.description.channel_names) == (["x", "y", "z"], ("flair", "t1ce"))
    assert group_inputs([table], 2, Faults(), namings=[("T1ce", "FLAIR")])["b"] == dataset.cases["b"].images[::-1]
    (tmp_path / "raters.csv").write_text(table.read_text().replace("brain mask", "rater2"))
    with pytest.raises(InputError, match="rater2 holds masks"):
        find_dataset(tmp_path / "raters.csv")
    with pytest.raises(InputError, match="but the channels are adc, dwi"):
        find_dataset(toy.describe(tmp_path, channel_names={0: "adc", 1: "dwi"}) or table)
