"""The process that trains and predicts, so that the window neither waits for PyTorch nor dies with it.

It answers each line of JSON on its input with one on its output, and ends with its input. Arrays travel as files.
"""

import json
import os
import shutil
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import segwright
from segwright import InputError, Volume
from segwright.napari.project import explain
from segwright.napari.view import Array, View

_ROUND_SECONDS = 1.5  # a correction shows after the rest of one round and the whole of the next


class Worker:
    """Each public method is a request."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._learner: segwright.Learner | None = None
        self._source: tuple[str, bool] | None = None
        self._model: Any = None
        self._predicting_seconds = 0.0

    def warm_up(self) -> None:
        """Learn from a made-up image, which loads all that the first real round needs."""
        image = np.random.default_rng(0).integers(255, size=(1, 32, 32), dtype=np.uint8)
        strokes = np.full_like(image, 255)
        strokes[0, 8] = 0
        strokes[0, 24] = 1
        with TemporaryDirectory(dir=self._scratch) as folder:
            Volume.from_spacing(image).save(Path(folder, "images", "warm-up.png"))
            Volume.from_spacing(strokes).save(Path(folder, "scribbles", "warm-up.png"))
            segwright.Learner(folder, task="semantic").train(0.01).predict(image[0], tta="none")

    def train(self, data: str, objects: bool) -> int:
        """Train for a round, which is at least as long as a prediction, and return the number of steps so far."""
        if self._learner is None or self._source != (data, objects):
            self._learner = segwright.Learner(data, task="instances" if objects else "semantic")
            self._source = (data, objects)
        self._model = self._learner.train(max(_ROUND_SECONDS, self._predicting_seconds))
        return self._learner.steps

    def preview(self, image: str) -> str:
        """Predict an image quickly, and return the file with its mask."""
        began = time.monotonic()
        mask = self._model.predict(image, tta="none")
        self._predicting_seconds = time.monotonic() - began
        return self._send(View(segwright.read(image)).show_mask(mask))

    def suggest(self, images: list[str]) -> dict[str, Any]:
        """Return which of the images to paint next, and where."""
        best = segwright.suggest(self._model, images, n=1, quiet=True)[0]
        return {"image": str(best["images"][0]), "where": best["where"]}

    def predict(self, images: list[str], out: str) -> str:
        """Write each image's mask. Those of an earlier model are replaced, unless the user has edited them."""
        return f"Wrote {len(segwright.predict(self._model, images, out, overwrite=True, quiet=True))} masks to {out}"

    def save(self, path: str) -> str:
        """Write the model so far."""
        assert self._learner
        return f"Saved {self._learner.save(path)}"

    def apply(self, model: str, image: str) -> str:
        """Predict one of a project's images with a saved model, and return the file with its mask."""
        return self._send(View(segwright.read(image)).show_mask(_predict_mask(model, image)))

    def apply_to_layer(self, model: str, pixels: str, source: str | None) -> str:
        """Predict a layer with a saved model. If it shows a file unchanged, that file supplies the geometry."""
        array = np.load(pixels)
        image = None
        with suppress(InputError):
            image = segwright.read(source) if source else None
        for arrange in (np.asarray, np.transpose):
            if image and np.array_equal(arrange(np.asarray(image)), array):
                return self._send(arrange(np.asarray(_predict_mask(model, source))))
        return self._send(np.asarray(_predict_mask(model, array)))

    def _send(self, mask: Array) -> str:
        path = self._scratch / "mask.npy"
        np.save(path, np.ascontiguousarray(mask))
        return str(path)


def _predict_mask(model: str, image: object) -> Volume:
    mask = segwright.load(model).predict(image)
    if not isinstance(mask, Volume):
        raise InputError(f"{model}: makes no masks. Use it with `segwright predict`.")
    return mask


def serve(scratch: Path) -> None:
    """Answer requests until the input ends."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for a reply
    worker = Worker(scratch)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            reply = {"result": getattr(worker, name)(**arguments)}
        except Exception as error:
            reply = {"error": explain(error), "is_input": isinstance(error, InputError)}
            if not reply["is_input"]:
                traceback.print_exc()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError, KeyboardInterrupt):
        serve(Path(sys.argv[1]))
    shutil.rmtree(sys.argv[1], ignore_errors=True)  # a window that was killed could not
