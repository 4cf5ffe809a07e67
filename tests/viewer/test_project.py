"""The data set that the plug-in writes. These tests need no window."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy

import segwright
from segwright.napari.project import Project, Sheet
from segwright.napari.view import View
from segwright.runs.job import Job
from segwright.runs.opening import open_source

CORONAL = np.array([[0, 0, -1, 9], [4, 0, 0, 2], [0, 1, 0, 5], [0, 0, 0, 1.0]])
WRITERS = {
    "a.1.jpg": lambda path: toy.save(path, toy.blobs((30, 40), 0)[0]),
    "a.ome.tif": lambda path: toy.save_ome(path, toy.stained_cells(0)[0], PhysicalSizeX=0.5, PhysicalSizeY=0.5),
    "a.nii.gz": lambda path: toy.save(path, toy.blobs((12, 30, 20), 0)[0], CORONAL),
    "a.nrrd": lambda path: segwright.Volume(toy.blobs((30, 20), 0)[0][None], np.eye(4)).save(path),
    "a.mha": lambda path: segwright.Volume(toy.blobs((12, 30, 20), 0)[0][None], CORONAL).save(path),
    "a.h5": lambda path: segwright.Volume.from_spacing(toy.blobs((8, 30, 20), 0)[0][None], (3, 1, 1)).save(path),
    "a.ome.zarr": lambda path: segwright.Volume.from_spacing(toy.blobs((8, 30, 20), 0)[0][None]).save(path),
}


@pytest.fixture
def project(tmp_path):
    toy.save(tmp_path / "cells" / "a.png", toy.cells((56, 64), 0)[0])
    return Project(tmp_path / "cells")


def open_first(project):
    return Sheet(project, next(iter(project.list_images().values())))


def open_for_training(project):
    return open_source(Job.create(project.folder, steps=1, fold="all"))


@pytest.mark.parametrize("name", WRITERS)
def test_training_finds_each_stroke_on_the_pixels_that_it_was_painted_on(tmp_path, name):
    WRITERS[name](tmp_path / "scans" / name)
    project = Project(tmp_path / "scans")
    before = sorted(project.image_folder.rglob("*"))
    sheet = open_first(project)
    sheet.strokes[..., 3, 2:15] = 1
    sheet.strokes[..., 9, 5:12] = 2
    sheet.save()
    source = open_for_training(project)
    image, label = source.reader.read(source.split.train[0])
    pixels, options = sheet.pixels
    shown = pixels[0] if "channel_axis" in options else pixels
    for value in (0, 1):
        assert np.sort(image.array[0][label.array[0] == value]) == pytest.approx(
            np.sort(shown[sheet.strokes == value + 1])
        )
    assert source.reader.task == "semantic"
    assert np.array_equal(open_first(Project(project.folder)).strokes, sheet.strokes)
    assert sorted(project.image_folder.rglob("*")) == before


def test_even_one_object_is_taken_for_an_object(project):
    project.describe(project.classes, True)
    sheet = open_first(project)
    sheet.strokes[2, 5:50] = 1
    sheet.strokes[20:30, 20:30] = 2
    sheet.save()
    assert open_for_training(project).reader.task == "instances"
    assert Project(project.image_folder).objects


def test_the_two_folders_move_together_and_a_lost_one_is_named(project, tmp_path):
    sheet = open_first(project)
    sheet.strokes[[5, 9]] = [[1], [2]]
    sheet.save()
    for folder in (project.folder, project.image_folder):
        shutil.move(folder, tmp_path / "moved" / folder.name)
    moved = Project(tmp_path / "moved" / "cells")
    assert len(open_for_training(moved).split.train) == 1
    shutil.rmtree(moved.image_folder)
    with pytest.raises(segwright.InputError, match=r"its image_folder, \.\./cells, is not a folder"):
        open_for_training(moved)


def test_training_waits_for_the_background_and_a_class(project):
    sheet = open_first(project)
    answers = []
    for value in (0, 2, 1):
        sheet.strokes[value] = value
        sheet.save()
        answers.append(project.can_teach(sheet))
    assert answers == [False, False, True]


def test_looking_writes_nothing(project):
    open_first(project).save()
    assert not project.folder.exists()


@pytest.mark.parametrize("names", [[""], ["Ignore"], ["BG"], ["a b", "A_B"]])
def test_a_name_that_training_would_misread_is_refused(project, names):
    with pytest.raises(segwright.InputError, match="a name of its own"):
        project.describe(names, False)


def test_no_other_folder_is_written_into(project, tmp_path):
    project.describe(["nucleus"], False)
    other = toy.pictures(tmp_path / "other", 1)
    refusals = {other: "holds other files", project.folder: "has the strokes of", other / "images/in": "lies among"}
    for folder, message in refusals.items():
        with pytest.raises(segwright.InputError, match=message):
            Project(other / "images", folder)
    toy.describe(other, labels={"background": 0})
    with pytest.raises(segwright.InputError, match="is not as"):
        Project(other / "images", other)


def test_keys_that_the_user_added_are_kept(project):
    project.describe(["nucleus"], False)
    path = project.folder / "dataset.json"
    toy.describe(project.folder, **json.loads(path.read_text()), channel_names={"0": "DAPI"})
    Project(project.folder).describe(["cell"], False)
    assert json.loads(path.read_text())["channel_names"] == {"0": "DAPI"}


def test_thick_slices_face_the_viewer_and_a_suggestion_is_found_in_them():
    array = np.zeros((1, 12, 30, 20))
    array[0, 7, 25:28, 2:4] = 1  # anterior, superior, and on the patient's right
    view = View(segwright.Volume(array, CORONAL))
    shown = np.argwhere(view.show_image()[0])
    assert view.scale == (4, 1, 1)
    assert [shown.min(0).tolist(), shown.max(0).tolist()] == [[7, 2, 2], [7, 4, 3]]
    assert view.locate({"y": (7, 7), "z": (25, 27), "x": (2, 3)}).tolist() == [[7, 2, 2], [7, 4, 3]]


def test_thin_slices_stay_axial():
    assert View(segwright.Volume(np.zeros((1, 4, 5, 6)), np.diag([4, 4, 2, 1]))).scale == (1, 2, 2)


def test_the_plug_in_uses_only_public_names():
    used = set()
    for path in (Path(segwright.__file__).parent / "napari").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module == "segwright":
                used |= {alias.name for alias in node.names}
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "segwright":
                used.add(node.attr)
    assert {"Learner", "Volume"} <= used <= set(segwright.__all__)


def test_two_windows_on_one_image_keep_each_others_strokes(project):
    first, second = open_first(project), open_first(project)
    first.strokes[3, 2:9] = 1
    first.save()
    second.strokes[9, 2:9] = 2
    second.save()
    assert np.array_equal(open_first(project).strokes, first.strokes + second.strokes)
