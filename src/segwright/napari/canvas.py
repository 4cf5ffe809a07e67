"""The layers of the open image. Whatever changes its strokes is saved."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, QTimer, Signal

from segwright.napari.background import Disk
from segwright.napari.project import Sheet, explain
from segwright.napari.view import Array, measure_contrast

_SAVE_MILLISECONDS = 1000
_BRUSH_PIXELS = 4


class Canvas(QObject):
    """Shows one sheet at a time, as its image, a prediction and the strokes. Other layers are left alone."""

    saved = Signal(str)
    """The strokes were saved, or else the text says why not."""

    def __init__(self, viewer: Any, disk: Disk) -> None:
        super().__init__()
        self._viewer = viewer
        self._disk = disk
        self._saving: Future[object] | None = None
        self.sheet: Sheet | None = None
        self.layers: list[Any] = []
        self.strokes: Any = None
        self.prediction: Any = None
        # napari reports no undo in a hidden layer, and a save that failed must be tried again.
        self._timer = QTimer(self)
        self._timer.timeout.connect(self.save)
        self._timer.start(_SAVE_MILLISECONDS)

    def show(self, sheet: Sheet) -> None:
        """Show another sheet. If it is of the same kind, the layers and their settings stay, which is far quicker."""
        self.save()
        earlier = self.sheet
        self.sheet = None  # so that no save pairs it with the new strokes
        is_alike = earlier and (earlier.strokes.ndim, earlier.pixels[1]) == (sheet.strokes.ndim, sheet.pixels[1])
        images = list(sheet.pixels[0]) if "channel_axis" in sheet.pixels[1] else [sheet.pixels[0]]
        arrays = [*images, np.zeros(sheet.strokes.shape, np.uint8), sheet.strokes]
        present = [layer for layer in self.layers if layer in self._viewer.layers]
        if is_alike and len(present) == len(self.layers) == len(arrays):
            self.strokes.editable = False  # which empties its history of undo
            for layer, array in zip(self.layers, arrays, strict=True):
                layer.data = array
                layer.scale = sheet.view.scale
            self.strokes.editable = True
        else:
            self._replace_layers(present, sheet)
        for index, layer in enumerate(self.layers[:-2]):
            layer.name = sheet.path.name + f" {index}" * (len(images) > 1)
            layer.reset_contrast_limits_range()
            layer.contrast_limits = measure_contrast(images[index])
        self.sheet = sheet
        self._saving = None

    def _replace_layers(self, present: list[Any], sheet: Sheet) -> None:
        for layer in present:
            layer.name = "earlier"  # which frees its name
        pixels, options = sheet.pixels
        scale = sheet.view.scale
        images = self._viewer.add_image(pixels, scale=scale, **options)
        blank = np.zeros(sheet.strokes.shape, np.uint8)
        self.prediction = self._viewer.add_labels(blank, name="prediction", scale=scale, opacity=0.4)
        self.prediction.events.editable.connect(self._lock_prediction)
        self._lock_prediction()
        self.strokes = self._viewer.add_labels(sheet.strokes, name="strokes", scale=scale, opacity=1)
        self.strokes.brush_size = _BRUSH_PIXELS
        # Undo sets the data. napari holds on to a lambda, so saving goes on even if the panel is closed.
        for event in (self.strokes.events.paint, self.strokes.events.set_data):
            event.connect(lambda _: self.save())
        self.layers = [*(images if isinstance(images, list) else [images]), self.prediction, self.strokes]
        # Last, since an emptied canvas can crash Mesa. In a batch, napari collects its garbage only once.
        with self._viewer.layers.batched_update():
            for layer in present:
                self._viewer.layers.remove(layer)

    def look_at(self, where: Mapping[str, Sequence[int]]) -> None:
        """Fill the window with a suggested slice or region, or else show the middle slice."""
        assert self.sheet
        first, last = self.sheet.view.locate(where)
        centre = (first + last) // 2 * np.array(self.sheet.view.scale)
        axes = sorted(range(-len(centre), 0), key=lambda axis: bool(last[axis] > first[axis]))
        dims = self._viewer.dims
        dims.order = (*range(dims.ndim - len(axes)), *(dims.ndim + axis for axis in axes))
        dims.set_point(axes, centre[axes])
        self._viewer.reset_view()
        zoom = min(np.divide(self.sheet.strokes.shape, last - first + 1)[axes[-2:]])
        if zoom > 1:
            self._viewer.scene.camera.center = tuple(centre[axes[-2:]])
            self._viewer.scene.camera.zoom *= zoom

    def pick(self, value: int) -> None:
        """Make the brush paint that value."""
        if self.strokes in self._viewer.layers:
            self._viewer.layers.selection.active = self.strokes
            self.strokes.selected_label = value
            self.strokes.mode = "paint"

    def show_prediction(self, mask: Array) -> None:
        """Show a mask, with each class in the colour of its strokes."""
        self.prediction.data = np.add(mask, mask > 0, dtype=np.min_scalar_type(int(mask.max()) + 1), casting="unsafe")

    def save(self) -> None:
        """Save the strokes soon, if they have changed."""
        if not self.sheet:
            return
        self.sheet.strokes = self.strokes.data
        if not self._saving or self._saving.running() or self._saving.done():
            self._saving = self._disk.run(self.sheet.save, lambda _: self.saved.emit(""), self._report)

    def _report(self, error: BaseException) -> None:
        self.saved.emit(f"The strokes are not saved yet, so keep this window open. {explain(error)}")

    def _lock_prediction(self, _: object = None) -> None:
        self.prediction.editable = False  # what was painted there would be lost
