"""`segwright label`."""

import os
import sys
from pathlib import Path

from typer import Argument, Option

from segwright.errors import InputError, require_extra


def label(
    images: Path = Argument(help="A folder of images, or the data set of an earlier `segwright label`."),
    data: Path | None = Option(
        None, "-o", "--output", metavar="DATA", help="The data set for the strokes. By default, IMAGES-strokes."
    ),
) -> None:
    """Open the images in napari. Paint a few strokes, press Train, and correct the prediction as it improves."""
    require_extra("napari", "Painting", "napari", "qtpy")
    from segwright.napari.project import Project

    project = Project(images, data)
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"} & os.environ.keys():
        raise InputError("Painting needs a screen, and DISPLAY is not set. Run it on a desktop, or over ssh -X.")
    import napari

    from segwright.napari.panel import Panel

    viewer = napari.Viewer(title="Segwright")
    panel = Panel(viewer)
    viewer.window.add_dock_widget(panel, name="Segwright")
    panel.open(project)
    napari.run()
    panel.finish()
    if project.has_strokes:
        print(f"Strokes: {project.folder}")
