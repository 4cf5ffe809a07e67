"""How long the napari plug-in keeps its user waiting, on an image of 512 x 512 from path-nuinsseg.

It opens a window: without a screen, run it under xvfb-run. The strokes are made from the set's labels.
"""

import sys
import time
from collections.abc import Callable

import napari
import numpy as np
from data import public_set
from measuring import parser, verdict, workplace
from qtpy.QtCore import QEventLoop, QTimer
from strokes import UNDRAWN, stroke_plane

import segwright
from segwright.napari.panel import Panel
from segwright.napari.project import Project

CORRECTIONS = 5


class Clock:
    """Runs the event loop, and notes the longest time for which it did not turn."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._stall = 0.0
        self._timer = QTimer()
        self._timer.timeout.connect(self._tick)
        self._timer.start(10)

    def _tick(self) -> None:
        now = time.monotonic()
        self._stall = max(self._stall, now - self._last)
        self._last = now

    def wait(self, condition: Callable[[], object]) -> float:
        began = time.monotonic()
        while not condition():
            if time.monotonic() > began + 300:
                sys.exit("Nothing happened for five minutes.")
            loop = QEventLoop()
            QTimer.singleShot(20, loop.quit)
            loop.exec()
        return time.monotonic() - began

    def idle(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() > end)

    def take_stall(self) -> float:
        self._tick()
        stall = self._stall
        self._stall = 0.0
        return stall


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--painting", type=float, default=15, help="the seconds between opening and Train")
    given = arguments.parse_args()
    data = public_set("path-nuinsseg")
    rng = np.random.default_rng(0)
    with workplace(given.keep) as root:
        viewer = napari.Viewer()
        panel = Panel(viewer)
        viewer.window.add_dock_widget(panel)
        clock = Clock()
        clock.idle(1)
        clock.take_stall()
        panel.open(Project(data / "images", root / "strokes"))
        clock.wait(lambda: panel.canvas.sheet)
        clock.idle(0.5)
        stalls = {"opening the folder": clock.take_stall()}

        truth = np.asarray(segwright.read(next((data / "labels").glob(f"{panel.images.currentText()}.*")))) > 0
        strokes = stroke_plane(truth.astype(np.uint8), rng)
        clock.take_stall()
        for value in (0, 1):
            panel.canvas.strokes.data_setitem(np.nonzero(strokes == value), value + 1)
        clock.idle(given.painting)
        refreshes = []
        panel.canvas.prediction.events.data.connect(lambda _: refreshes.append(time.monotonic()))
        panel.train.click()
        first = clock.wait(lambda: refreshes)

        delays = []
        for _ in range(CORRECTIONS):
            clock.idle(rng.uniform(0, 2))
            wrong = np.argwhere(((panel.canvas.prediction.data > 0) != truth) & (strokes == UNDRAWN))
            point = tuple(rng.choice(wrong))
            panel.canvas.strokes.paint(point, int(truth[point]) + 1)
            refreshes.clear()  # the next one is of a round that began before the correction
            delays.append(clock.wait(lambda: len(refreshes) > 1))
        stalls["painting and training"] = clock.take_stall()
        panel.suggest.click()
        suggesting = clock.wait(lambda: panel.images.currentIndex() and panel.canvas.prediction.data.any())
        stalls["going to the suggested image"] = clock.take_stall()
        print(panel.progress.text())
        panel.finish()
        viewer.close()

    print(f"The suggested image and its prediction: {suggesting:.1f} s")
    print("Longest stall of the window:", ", ".join(f"{stall:.2f} s {what}" for what, stall in stalls.items()))
    verdicts = [
        verdict(f"first prediction {first:.1f} s after Train, of at most 10", first <= 10),
        verdict(
            f"refresh {np.median(delays):.1f} s after a correction, and at worst {max(delays):.1f}, of at most 5",
            max(delays) <= 5,
        ),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
