"""The controls that name the classes, and choose what the brush paints."""

from napari.utils.colormaps import label_colormap
from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QComboBox, QListWidget, QListWidgetItem, QPushButton, QVBoxLayout, QWidget

from segwright import InputError
from segwright.napari.canvas import Canvas
from segwright.napari.project import BACKGROUND, Project

_COLOURS = label_colormap(49)  # those of a new layer


class Palette(QWidget):
    """Lists the background, and then the classes or one row for objects."""

    failed = Signal(object)

    def __init__(self, canvas: Canvas) -> None:
        super().__init__()
        self._canvas = canvas
        self._project: Project
        self.kind = QComboBox()
        self.kind.addItems(["Classes: a few strokes on each", "Objects: a few painted whole"])
        self.kind.activated.connect(lambda index: self._describe(self._project.classes, bool(index)))
        self.names = QListWidget()
        self.names.setToolTip("Click a class to paint it. Double-click it to rename it.")
        self.names.setMaximumHeight(120)
        self.names.itemClicked.connect(lambda item: self._pick(self.names.row(item)))
        self.names.itemChanged.connect(self._rename, Qt.ConnectionType.QueuedConnection)
        self.add = QPushButton("Add class")
        self.add.clicked.connect(self._add)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in (self.kind, self.names, self.add):
            layout.addWidget(widget)

    def open(self, project: Project, row: int = 1) -> None:
        """List a project's classes, and choose one."""
        self._project = project
        self.kind.setCurrentIndex(project.objects)
        self.add.setText("New object" if project.objects else "Add class")
        self.names.clear()
        for value, name in enumerate(["background", *(["object"] if project.objects else project.classes)], BACKGROUND):
            swatch = QPixmap(16, 16)
            swatch.fill(QColor.fromRgbF(*_COLOURS.map(value)))
            item = QListWidgetItem(QIcon(swatch), name)
            if value > BACKGROUND and not project.objects:
                item.setFlags(item.flags() | Qt.ItemFlag.ItemIsEditable)
            self.names.addItem(item)
        self._pick(row)

    def pick_again(self) -> None:
        """Give the brush the chosen class, or an object that the open image does not have yet."""
        self._pick(self.names.currentRow())

    def _pick(self, row: int) -> None:
        self.names.setCurrentRow(row)
        if self._canvas.strokes:
            is_new = row and self._project.objects
            self._canvas.pick(max(int(self._canvas.strokes.data.max()), BACKGROUND) + 1 if is_new else BACKGROUND + row)

    def _add(self) -> None:
        if self._project.objects:
            self._pick(1)
        else:
            row = self.names.count()
            self._describe([*self._project.classes, f"class {row}"], False, row)

    def _rename(self) -> None:
        names = [self.names.item(row).text().strip() for row in range(1, self.names.count())]
        self._describe(names, False, self.names.currentRow())

    def _describe(self, classes: list[str], objects: bool, row: int = 1) -> None:
        try:
            self._project.describe(classes, objects)
        except (InputError, OSError) as error:
            self.failed.emit(error)
        self.open(self._project, row)
