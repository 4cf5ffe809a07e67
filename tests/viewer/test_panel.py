"""The plug-in in napari's window. The tests share one window and one training process, which are slow to start."""

import time
import tomllib
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import toy

import segwright
from segwright.napari.project import Project, Sheet

pytestmark = pytest.mark.viewer


@pytest.fixture(scope="module")
def viewer(request):
    if request.config.option.markexpr != "viewer":
        pytest.skip("needs a display and a process of its own: run make test-viewer")
    import napari

    viewer = napari.Viewer()
    yield viewer
    viewer.close()


@pytest.fixture(scope="module")
def panel(viewer):
    """The widget as napari's menu makes it, from the manifest that the entry point names."""
    import npe2

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    package, name = project["entry-points"]["napari.manifest"]["segwright"].split(":")
    if "segwright" not in npe2.PluginManager.instance():
        npe2.PluginManager.instance().register(npe2.PluginManifest.from_file(files(package) / name))
    panel = viewer.window.add_plugin_dock_widget("segwright")[1]
    yield panel
    panel.finish()


def wait(panel, condition):
    from qtpy.QtCore import QEventLoop, QTimer

    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, (panel.progress.text(), panel.message.text(), panel.unsaved.text())
        loop = QEventLoop()
        QTimer.singleShot(20, loop.quit)
        loop.exec()


def open_folder(panel, folder):
    project = Project(folder)
    panel.open(project)
    wait(panel, lambda: panel.canvas.sheet and panel.canvas.sheet.project is project)
    return project


def paint(panel, mask):
    panel.canvas.strokes.data_setitem(np.nonzero(mask), panel.canvas.strokes.selected_label)


def click_class(panel, row):
    panel.classes.names.itemClicked.emit(panel.classes.names.item(row))


def wait_until_saved(panel):
    sheet = panel.canvas.sheet
    wait(panel, lambda: np.array_equal(Sheet(sheet.project, sheet.path).strokes, panel.canvas.strokes.data))


def find_screen():
    from qtpy.QtWidgets import QApplication

    return next(each for each in QApplication.allWidgets() if each.inherits("QOpenGLWidget") and each.isVisible())


def choose_file(monkeypatch, path):
    for dialog in ("getOpenFileName", "getSaveFileName"):
        monkeypatch.setattr(f"qtpy.QtWidgets.QFileDialog.{dialog}", lambda *_: (str(path), ""))


def test_strokes_undo_erasing_and_names_are_saved_as_they_are_made(viewer, panel, tmp_path):
    from qtpy.QtCore import QPoint, Qt
    from qtpy.QtTest import QTest

    project = open_folder(panel, toy.pictures(tmp_path, 2) / "images")
    strokes = panel.canvas.strokes
    screen = find_screen()
    QTest.mousePress(screen, Qt.MouseButton.LeftButton, pos=screen.rect().center())
    QTest.mouseMove(screen, screen.rect().center() + QPoint(60, 0))
    QTest.mouseRelease(screen, Qt.MouseButton.LeftButton, pos=screen.rect().center() + QPoint(60, 0))
    assert strokes.data[20, 24] == 2
    wait_until_saved(panel)
    strokes.undo()
    wait(panel, lambda: not project.has_strokes)
    strokes.visible = False
    strokes.redo()
    wait(panel, lambda: project.has_strokes)
    strokes.paint((20, 24), 0)
    wait_until_saved(panel)

    panel.classes.add.click()
    assert strokes.selected_label == 3
    panel.classes.names.item(2).setText("<b>noyau é")
    wait(panel, lambda: project.classes == ["foreground", "<b>noyau é"])
    panel.classes.names.item(1).setText("background")
    wait(panel, lambda: "a name of its own" in panel.message.text())
    strokes.paint((5, 5), 3)
    painted = strokes.data.copy()
    panel.images.activated.emit(1)
    wait(panel, lambda: panel.images.currentIndex() == 1)
    strokes.paint((5, 5), 2)
    for _ in range(3):
        strokes.undo()
    assert not strokes.data.any()  # the other image's history is gone
    viewer.layers.remove(strokes)
    open_folder(panel, project.folder)
    assert np.array_equal(panel.canvas.strokes.data, painted)
    assert [panel.classes.names.item(row).text() for row in (1, 2)] == ["foreground", "<b>noyau é"]


def test_strokes_that_cannot_be_saved_stay_on_the_screen_until_they_can(panel, tmp_path):
    project = open_folder(panel, toy.pictures(tmp_path, 2) / "images")
    project.folder.write_text("in the way")
    panel.canvas.strokes.paint((5, 5), 2)
    wait(panel, lambda: "not saved" in panel.unsaved.text())
    panel.images.activated.emit(1)
    wait(panel, panel.images.isEnabled)
    assert panel.canvas.sheet.path.name == "case0.png"
    project.folder.unlink()
    wait(panel, lambda: project.has_strokes and not panel.unsaved.text())


def test_from_strokes_to_the_masks_of_a_folder(viewer, panel, tmp_path, monkeypatch):
    project = open_folder(panel, toy.pictures(tmp_path, 3) / "images")
    truths = [toy.blobs((40, 48), index, (1,))[1] > 0 for index in range(3)]
    panel.train.click()
    assert "Paint a few strokes" in panel.progress.text()
    rows = np.indices((40, 48))[0] % 6 == 0
    paint(panel, rows & truths[0])
    click_class(panel, 0)
    paint(panel, rows & ~truths[0])
    painted = panel.canvas.strokes.data.copy()
    wait(panel, lambda: toy.dice(panel.canvas.prediction.data == 2, truths[0]) > 0.7)
    panel.train.click()
    assert np.array_equal(panel.canvas.strokes.data, painted)
    shown = find_screen().grabFramebuffer()
    panel.canvas.prediction.visible = False
    assert find_screen().grabFramebuffer() != shown

    panel.suggest.click()
    wait(panel, lambda: panel.images.currentIndex() > 0 and panel.canvas.prediction.data.any())
    assert not panel.canvas.strokes.data.any()
    panel.predict.click()
    wait(panel, lambda: "Wrote 3 masks" in panel.message.text())
    assert toy.dice(np.asarray(segwright.read(project.folder / "predictions/case0.png")) == 1, truths[0]) > 0.7
    assert np.array_equal(Sheet(project, project.image_folder / "case0.png").strokes, painted)

    choose_file(monkeypatch, tmp_path / "model.safetensors")
    panel.save.click()
    wait(panel, lambda: "Saved" in panel.message.text())
    viewer.add_image(np.asarray(segwright.read(project.image_folder / "case0.png")), name="own", scale=(2, 2))
    panel.apply.click()
    wait(panel, lambda: "model on own" in viewer.layers)
    assert toy.dice(viewer.layers["model on own"].data == 1, truths[0]) > 0.7
    assert viewer.layers["model on own"].scale.tolist() == [2, 2]
    choose_file(monkeypatch, tmp_path / "absent.safetensors")
    viewer.layers.selection.active = panel.canvas.strokes
    panel.apply.click()
    wait(panel, lambda: str(tmp_path / "absent.safetensors") in panel.message.text())
    for name in ("own", "model on own"):
        viewer.layers.remove(name)


def test_objects_in_a_stack_of_two_channels(viewer, panel, tmp_path):
    image, ids = toy.cells((12, 32, 36), 0, 6)
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 1}
    toy.save_ome(tmp_path / "stacks/a.ome.tif", np.stack([image, image // 2]), "CZYX", **sizes)
    open_folder(panel, tmp_path / "stacks")
    assert [layer.scale.tolist() for layer in viewer.layers] == [[2, 1, 1]] * 4
    panel.canvas.look_at({"x": (7, 7)})
    assert (viewer.dims.displayed, viewer.dims.current_step[2]) == ((0, 1), 7)
    panel.classes.kind.activated.emit(1)
    for value in range(1, 5):
        panel.classes.add.click()
        paint(panel, ids == value)
    click_class(panel, 0)
    paint(panel, (ids == 0) & (np.indices(ids.shape)[1] % 8 == 0))
    assert np.unique(panel.canvas.strokes.data).tolist() == [0, 1, 2, 3, 4, 5]
    panel.train.click()
    wait(panel, lambda: len(np.unique(panel.canvas.prediction.data)) > 2)

    panel.remote.process.kill()
    wait(panel, lambda: "has ended" in panel.message.text())
    assert panel.train.text() == "Train"
    assert not panel.predict.isEnabled()


def test_the_command_opens_a_window_and_closing_it_keeps_the_last_stroke(viewer, command, tmp_path, monkeypatch):
    import napari

    def paint_and_close():
        window = napari.current_viewer()
        panel = window.window.dock_widgets["Segwright"]
        wait(panel, lambda: panel.canvas.sheet)
        assert window.layers[0].rgb
        panel.canvas.strokes.paint((5, 5), 2)
        window.close()

    image = toy.save(tmp_path / "images/a.png", np.random.default_rng(0).integers(255, size=(20, 24, 3)))
    monkeypatch.setattr(napari, "run", paint_and_close)
    result = command("label", image.parent, "-o", tmp_path / "data")
    assert (result.status, result.out) == (0, f"Strokes: {tmp_path / 'data'}\n")
    assert Sheet(Project(tmp_path / "data"), image).strokes[5, 5] == 2
