"""The plug-in's widget, which leads from a folder of images to their masks."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from napari.layers import Image
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication, QComboBox, QFileDialog, QLabel, QPushButton, QSizePolicy, QVBoxLayout, QWidget

from segwright import InputError
from segwright.napari.background import Disk, Remote, Then
from segwright.napari.canvas import Canvas
from segwright.napari.palette import Palette
from segwright.napari.project import Project, Sheet, explain

_RETRY_MILLISECONDS = 500
_SAMPLE_IMAGES = 12
_SAMPLE_VOXELS = 2**23
_HOW = "Paint a few strokes on each class and on the background."


class Panel(QWidget):
    """Opens a project, trains on its strokes in rounds, and shows each round's prediction."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self._viewer = napari_viewer
        self._disk = Disk()
        self.remote = Remote()
        self.canvas = Canvas(napari_viewer, self._disk)
        self.project: Project | None = None
        self._paths: list[Path] = []
        self._is_warm = False
        self._is_loading = False
        self._is_in_round = False
        self._trained: Project | None = None

        self._layout = QVBoxLayout(self)
        self._add_button("Open folder…", self._choose_folder)
        self.images = QComboBox()
        self.images.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.images.activated.connect(lambda index: self._go_to(self._paths[index], {}))
        self._layout.addWidget(self.images)
        self.classes = Palette(self.canvas)
        self._layout.addWidget(self.classes)
        self.train = self._add_button("Train", self._start_round)
        self.train.setCheckable(True)
        self.suggest = self._add_button("Suggest next image", self._suggest)
        self.predict = self._add_button("Predict folder", self._predict)
        self.save = self._add_button("Save model…", self._save_model)
        self.apply = self._add_button("Apply saved model to layer…", self._apply_model)
        self.progress = self._add_text()
        self.message = self._add_text()
        self.unsaved = self._add_text()
        self.unsaved.setStyleSheet("font-weight: bold")
        self._layout.addStretch()
        self.setMinimumWidth(240)

        self.classes.failed.connect(self._report)
        self.canvas.saved.connect(self.unsaved.setText)
        self.remote.lost.connect(self._forget_model)
        application = QApplication.instance()
        assert application
        application.aboutToQuit.connect(self.finish)
        self._update()

    def open(self, project: Project) -> None:
        """Show the first of a project's images that has strokes, or else its first."""

        def begin(images: dict[str, Path]) -> None:
            painted = project.list_painted()
            first = next((path for name, path in images.items() if name in painted), next(iter(images.values())))
            self.project = project
            self._paths = list(images.values())
            self.images.clear()
            self.images.addItems(list(images))
            self.classes.open(project)
            self.progress.clear()
            self.message.setText(f"{_HOW} Then press Train. The strokes are saved in {project.folder}")
            self._go_to(first, {})

        self.train.setChecked(False)
        self._load(project.list_images, begin)
        if not self._is_warm:
            self._is_warm = True
            self.remote.ask("warm_up", lambda _: None, self._report)

    def finish(self) -> None:
        """Save the strokes, and stop training."""
        self.canvas.save()
        self.remote.stop()

    def _add_button(self, text: str, action: Callable[[], None]) -> QPushButton:
        button = QPushButton(text)
        button.clicked.connect(action)
        self._layout.addWidget(button)
        return button

    def _add_text(self) -> QLabel:
        label = QLabel()
        label.setTextFormat(Qt.TextFormat.PlainText)
        label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        label.setWordWrap(True)
        label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self._layout.addWidget(label)
        return label

    def _update(self) -> None:
        is_open = self.project is not None and not self._is_loading
        for widget in (self.images, self.classes, self.train):
            widget.setEnabled(is_open)
        for widget in (self.suggest, self.predict, self.save):
            widget.setEnabled(is_open and self._trained is self.project)
        self.train.setText("Pause" if self.train.isChecked() else "Train")
        if self.canvas.sheet and self.canvas.sheet.project is self.project and is_open:
            self.images.setCurrentIndex(self._paths.index(self.canvas.sheet.path))

    def _report(self, error: BaseException) -> None:
        self.message.setText(explain(error))

    def _forget_model(self) -> None:
        self._trained = None
        self._is_in_round = False
        self.train.setChecked(False)
        self.message.setText(
            "The process that trains has ended, perhaps for lack of memory. Press Train to start anew."
        )
        self._update()

    def _choose_folder(self) -> None:
        folder = QFileDialog.getExistingDirectory(self, "A folder of images")
        try:
            if folder:
                self.open(Project(Path(folder)))
        except (InputError, OSError) as error:
            self._report(error)

    def _load(self, read: Callable[[], object], then: Then) -> None:
        """Read something in the background, unless the open image's strokes cannot be saved first."""
        sheet = self.canvas.sheet

        def work() -> object:
            if sheet:
                sheet.save()
            return read()

        def end(action: Then, result: object) -> None:
            if QApplication.mouseButtons() != Qt.MouseButton.NoButton:  # a stroke must not run on into another image
                QTimer.singleShot(_RETRY_MILLISECONDS, lambda: end(action, result))
                return
            self._is_loading = False
            action(result)
            self._update()

        self._is_loading = True
        self._update()
        self._disk.run(work, lambda result: end(then, result), lambda error: end(self._report, error))

    def _go_to(self, path: Path, where: Mapping[str, Sequence[int]]) -> None:
        project = self.project
        sheet = self.canvas.sheet
        assert project

        def show(new: Sheet) -> None:
            is_open = sheet and (sheet.project.folder, sheet.path) == (project.folder, path)
            if is_open:  # it may have been painted on meanwhile
                new.strokes = self.canvas.strokes.data
            self.canvas.show(new)
            self.canvas.save()
            self.canvas.look_at(where)
            self.classes.pick_again()
            self._preview(lambda: None)

        self._load(lambda: Sheet(project, path), show)

    def _start_round(self) -> None:
        self._update()
        project = self.project
        if self._is_in_round or not (project and self.train.isChecked()):
            return
        if not project.can_teach(self.canvas.sheet):
            self._fail_round(InputError(_HOW))
            return

        def trained(steps: int) -> None:
            if self._trained is not project:
                self.message.setText("Paint where the prediction is wrong.")
            self._trained = project
            self.progress.setText(f"Trained for {steps} steps.")
            self._preview(self._end_round)

        self._is_in_round = True
        if self._trained is not project and not self.progress.text():
            self.progress.setText("Starting…")
        self.remote.ask("train", trained, self._fail_round, data=project.folder, objects=project.objects)

    def _end_round(self) -> None:
        self._is_in_round = False
        self._start_round()

    def _fail_round(self, error: BaseException) -> None:
        """Wait for more strokes if they are what is lacking, and otherwise pause."""
        self.progress.setText(explain(error))
        if not isinstance(error, InputError):
            self.train.setChecked(False)
        self._is_in_round = True
        QTimer.singleShot(_RETRY_MILLISECONDS, self._end_round)

    def _preview(self, then: Callable[[], None]) -> None:
        sheet = self.canvas.sheet

        def show(mask: str) -> None:
            if sheet is self.canvas.sheet:
                self.canvas.show_prediction(np.load(mask))
            then()

        def fail(error: BaseException) -> None:
            self._report(error)
            then()

        if sheet and sheet.project is self._trained:
            self.remote.ask("preview", show, fail, image=sheet.path)
        else:
            then()

    def _suggest(self) -> None:
        assert self.project
        sheet = self.canvas.sheet
        project = self.project
        painted = project.list_painted()
        names = map(self.images.itemText, range(len(self._paths)))
        others = [path for name, path in zip(names, self._paths, strict=True) if name not in painted]
        if not (others and sheet):
            self.message.setText("Every image has strokes.")
            return

        def go(best: dict[str, Any]) -> None:
            if self.project is project:
                self.message.setText("The model is least sure here. Paint where it is wrong.")
                self._go_to(Path(best["image"]), best["where"])

        others = [path for path in others if path != sheet.path] or others
        count = min(len(others), _SAMPLE_IMAGES, 1 + math.ceil(_SAMPLE_VOXELS / sheet.strokes.size))
        self.message.setText(f"Comparing {count} images…")
        self.remote.ask("suggest", go, self._report, images=random.sample(others, count))

    def _predict(self) -> None:
        assert self.project
        self.train.setChecked(False)
        self._update()
        self.message.setText(f"Predicting {len(self._paths)} images…")
        out = self.project.folder / "predictions"
        self.remote.ask("predict", self.message.setText, self._report, images=self._paths, out=out)

    def _save_model(self) -> None:
        assert self.project
        default = str(self.project.folder / "model.safetensors")
        path, _ = QFileDialog.getSaveFileName(self, "Save the model", default, "Models (*.safetensors)")
        if path:
            self.remote.ask("save", self.message.setText, self._report, path=Path(path).with_suffix(".safetensors"))

    def _apply_model(self) -> None:
        layer = self._viewer.layers.selection.active
        sheet = self.canvas.sheet if layer in self.canvas.layers else None
        if not (sheet or isinstance(layer, Image)):
            self.message.setText("Select one image layer first.")
            return
        chosen, _ = QFileDialog.getOpenFileName(self, "A model, or any file at the top of a run's folder")
        if not chosen:
            return
        model = Path(chosen) if Path(chosen).suffix in (".safetensors", ".onnx", ".zip") else Path(chosen).parent
        pixels = self.remote.scratch / f"{uuid4()}.npy"

        def show(mask: str) -> None:
            pixels.unlink(missing_ok=True)
            array = np.load(mask)
            place = {key: getattr(layer, key)[-array.ndim :] for key in ("scale", "translate")}
            if array.ndim == layer.ndim:
                place |= {key: getattr(layer, key) for key in ("rotate", "shear", "affine", "units")}
            added = self._viewer.add_labels(
                array, name=f"{model.stem} on {sheet.path.name if sheet else layer}", **place
            )
            self.message.setText(f"Added the layer {added.name}.")

        def send(_: object) -> None:
            self.remote.ask("apply_to_layer", show, self._report, model=model, pixels=pixels, source=layer.source.path)

        self.message.setText(f"Applying {model.name}…")
        if sheet:
            self.remote.ask("apply", show, self._report, model=model, image=sheet.path)
        else:
            self._disk.run(
                lambda: np.save(pixels, layer.data[0] if layer.multiscale else layer.data), send, self._report
            )
