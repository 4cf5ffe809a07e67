"""The setting `structures`, and what a missing structure means."""

import json

import numpy as np
import pytest
import toy

import segwright
from segwright.data.labels.anatomy import is_lesion, is_organ, side_key
from segwright.errors import Faults
from segwright.runs.configuration import read_training_config
from segwright.runs.opening import open_data


def write(root, *cases):
    """A case for each list of names. A name that ends in 0 has an empty mask."""
    for index, names in enumerate(cases):
        toy.save(root / f"images/c{index}.nii.gz", toy.blobs((12, 8, 6), index)[0])
        for position, name in enumerate(names):
            mask = np.zeros((12, 8, 6), np.uint8)
            mask[3 * position : 3 * position + 3, 2:6, 1:5] = not name.endswith("0")
            toy.save(root / f"labels/c{index}/{name.removesuffix('0')}.nii.gz", mask)
    return root


def opened(root, **settings):
    faults = Faults()
    data = open_data([root], read_training_config(None, settings).settings, faults)
    faults.refuse()
    return data


def drawn(root, **settings):
    return [case.drawn for case in opened(root, **settings).dataset.cases.values()]


@pytest.mark.parametrize(
    "name", ["GTVp", "PTV_70", "liver_tumor", "Glioma", "kidney cyst", "brain mets", "WMH", "Liver_HCC"]
)
def test_lesions_by_name(name):
    assert (is_lesion(name), is_organ(name)) == (True, False)


@pytest.mark.parametrize(
    "name", ["Parotid_L", "SpinalCord", "spinalcord", "rib_left_3", "Stomach", "LV", "Oesophagus", "Lung_LT"]
)
def test_organs_by_name(name):
    assert (is_lesion(name), is_organ(name)) == (False, True)


def test_sides_by_name():
    assert len({side_key(name) for name in ("Parotid_L", "Lt Parotid", "LeftParotid", "parotid-left")} - {None}) == 1
    assert side_key("Parotid_R") != side_key("Parotid_L") != side_key("Parotid")
    assert side_key("vertebra_L1") is None


def test_a_missing_organ_is_undrawn_and_a_missing_lesion_or_an_empty_mask_is_absent(tmp_path):
    write(tmp_path, ["liver", "spleen", "tumour"], ["liver"], ["liver", "spleen0"])
    assert drawn(tmp_path) == [None, ("liver", "tumour"), None]
    assert drawn(tmp_path, partial_labels=False) == [None] * 3
    (tmp_path / "annotated.json").write_text(json.dumps({"c2": ["liver"]}))
    assert drawn(tmp_path) == [None, None, ("liver",)]


def test_an_unclear_name_asks_for_the_file_in_training_and_scoring(tmp_path):
    write(tmp_path, ["liver", "zone_b"], ["liver"])
    (fault,) = segwright.check(tmp_path)["faults"]
    assert "has no 'zone_b'" in fault
    with pytest.raises(segwright.InputError, match=r"annotated\.json"):
        segwright.evaluate(tmp_path / "labels", tmp_path)
    assert drawn(tmp_path, structures="liver") == [None, None]
    (tmp_path / "annotated.json").write_text("{}")
    assert drawn(tmp_path) == [None, None]


@pytest.mark.parametrize(
    "structures",
    [
        ["cord=Myelon|SpinalCord", "lungs=lung*"],
        {"cord": ["myelon", "spinal_cord"], "lungs": ["Lt Lung", "RightLung"]},
    ],
)
def test_structures_are_selected_renamed_and_merged(tmp_path, structures):
    write(tmp_path, ["Myelon", "Lung_L", "Lung_R", "ring"], ["Lung_R", "Lung_L", "SpinalCord"])
    data = opened(tmp_path, structures=structures)
    assert data.dataset.description.classes == {"cord": (1,), "lungs": (2,)}
    masks = [data.reader.read_mask(case).array[0, ::3, 3, 3].tolist() for case in data.dataset.cases.values()]
    assert masks == [[1, 2, 2, 0], [2, 2, 1, 0]]


def test_values_are_selected_by_their_names_or_numbers_and_scored_so(toy_data, tmp_path):
    settings = toy.BARE | {"structures": "ball=7"}
    model = segwright.train(toy_data, tmp_path / "run", steps=2, settings=settings, quiet=True)
    name, case = segwright.evaluate(model, toy_data)["cases"].popitem()
    truth = segwright.read(toy_data / f"labels/{name}.nii.gz").array
    assert {name: row["true_voxels"] for name, row in case["classes"].items()} == {"ball": (truth == 7).sum()}


@pytest.mark.parametrize(
    ("structures", "message"),
    [("livr", "asks for livr.*They name liver, spleen"), (["a=liver", "b=liver"], "both a and b"), ("sp*", "one name")],
)
def test_a_wrong_selection_is_refused(tmp_path, structures, message):
    with pytest.raises(segwright.InputError, match=message):
        opened(write(tmp_path, ["liver", "spleen"]), structures=structures)


def test_an_organ_with_an_unknown_abbreviation_is_unclear():
    assert not is_organ("Bladder_TCC")


def test_a_merged_organ_that_lacks_a_part_is_not_drawn(tmp_path):
    write(tmp_path, ["Parotid_L", "Parotid_R", "liver"], ["Lt Parotid", "Parotid_R", "liver"], ["Parotid_R", "liver"])
    structures = ["parotid=Parotid_L|Parotid_R", "liver"]
    assert drawn(tmp_path, structures=structures) == [None, None, ("liver",)]
    assert segwright.check(tmp_path, settings={"structures": structures})["faults"] == []
    scores = segwright.evaluate(tmp_path / "labels", tmp_path, structures=structures)
    assert scores["cases"]["c2"]["classes"]["parotid"]["drawn"] is False
