"""Labels that leave parts undrawn without saying so."""

from pathlib import Path

import numpy as np
import pytest
import toy

import segwright
from segwright import Volume
from segwright.data.labels.conventions import warn_of_unannotated_slices
from segwright.data.labels.scheme import LabelScheme
from segwright.errors import Faults
from segwright.planning.plan import DataProfile
from segwright.runs.opening import open_data

SHAPE = (64, 64)


def checked(root, label, ending=".png", **settings):
    for case in "ab":
        toy.save(root / f"images/{case}{ending}", toy.blobs(label.shape, ord(case))[0])
        toy.save(root / f"labels/{case}{ending}", label)
    return segwright.check(root, settings=settings)


def scribbles(undrawn, values):
    label = np.full(SHAPE, undrawn, np.uint8)
    for row, value in enumerate(values):
        label[10 + 15 * row : 12 + 15 * row, 10:50] = value
    return label


@pytest.mark.parametrize("undrawn", [3, 255])
def test_scribbles_are_refused_until_their_filler_is_declared(tmp_path, undrawn):
    found = checked(tmp_path, scribbles(undrawn, (0, 1, 2)))
    assert f"--set ignore={undrawn}" in found["faults"][0]
    assert found["warnings"] == []
    assert list(segwright.check(tmp_path, settings={"ignore": undrawn})["summary"]["classes"]) == ["1", "2"]
    toy.describe(tmp_path, labels={"tissue": undrawn})
    assert segwright.check(tmp_path)["faults"] == []


def test_strokes_on_0_get_a_warning_whose_remedy_works(tmp_path):
    assert "rename the folder scribbles/" in checked(tmp_path, scribbles(0, (1, 2)))["warnings"][0]
    classes = segwright.check(tmp_path, settings={"ignore": 0})["summary"]["classes"]
    assert [row["share"] for row in classes.values()] == [0.5, 0.5]
    (tmp_path / "labels").rename(tmp_path / "scribbles")
    toy.describe(tmp_path, labels={"background": 1, "cell": 2})
    assert list(segwright.check(tmp_path)["summary"]["classes"]) == ["cell"]


@pytest.mark.parametrize("void", [-1, 255])
def test_a_conventional_void_value_is_refused(tmp_path, void):
    label = toy.blobs((12, 12, 12), 0)[1].astype(np.int16)
    label[:3] = void
    assert f"--set ignore={void}" in checked(tmp_path, label, ".nii")["faults"][0]


def test_a_resumed_run_keeps_the_classes_that_it_learnt(tmp_path):
    checked(tmp_path, np.array([0, 1, 255], np.uint8)[toy.blobs(SHAPE, 0)[1]])
    labels = LabelScheme(values=(0, 1, 255), structures=())
    begun = DataProfile(channels=("0",), labels=labels, unit="voxel", assumed_spacing=(1, 1, 1))
    opened = open_data([tmp_path], {"task": "semantic"}, Faults(), resumed=begun)
    assert np.unique(opened.reader.read(opened.dataset.cases["a"])[1].array).tolist() == [0, 1, 255]


def test_dense_masks_are_no_scribbles(tmp_path):
    label = toy.blobs(SHAPE, 0)[1]
    crossing = scribbles(0, (1,))
    crossing[5:60, 30:32] = 2
    dense = [np.array(values, np.uint8)[label] for values in ((255, 128, 0), (255, 1, 2), (0, 128, 255))]
    for number, mask in enumerate([*dense, scribbles(255, (0,)), scribbles(0, (255,)), crossing]):
        found = checked(tmp_path / str(number), mask)
        assert found["faults"] == []
        assert not any("ignore" in warning for warning in found["warnings"])


def ball(radius=14):
    return (np.linalg.norm(np.indices((32, 32, 32)) - 16, axis=0) < radius).astype(np.uint8)


def warnings_for(mask, caplog, spacing=(1, 1, 1)):
    warn_of_unannotated_slices(Volume.from_spacing(mask[None], spacing), None, Path("a"))
    return caplog.messages


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1, 2)])
@pytest.mark.parametrize("step", [2, 4, 16])
def test_labels_on_some_slices_get_a_warning(caplog, axes, step):
    if len(axes) > 1 and step < 16:
        step *= 4
    is_drawn = (np.indices((32, 32, 32))[list(axes)] % step == 0).any(0)
    assert "only some slices" in warnings_for(ball() * is_drawn, caplog)[0]


def test_slices_of_a_filler_value_get_a_warning(caplog):
    assert "ignore=2" in warnings_for(np.where(np.arange(32) % 4, 2, ball()).astype(np.uint8), caplog)[0]


def test_whole_labels_and_small_lesions_in_thick_slices_get_none(caplog):
    lesion = ball(8) * (np.arange(32) == 16)[:, None, None]
    assert warnings_for(ball(), caplog) == warnings_for(lesion, caplog, (5, 1, 1)) == []
