"""Predict the cases that fit in memory, on one thread or several."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from threading import Event

from segwright.errors import Faults, InputError
from segwright.inference.blocks.workers import assign_models, share_cores
from segwright.inference.budget import MemoryBudget
from segwright.inference.inputs import LoadedImage
from segwright.inference.model import Model
from segwright.inference.prediction import Prediction
from segwright.predictions.destinations import Destination
from segwright.predictions.request import Request
from segwright.predictions.writing import write_prediction
from segwright.reports.drawing import save_picture
from segwright.reports.progress import track_items
from segwright.storage.origins import Origin, write_with_origin
from segwright.volumes.saving import require_replaceable
from segwright.volumes.volume import Volume


class WholeCases:
    """Predicts cases that are each held whole, and remembers which are written, even if the command ends early."""

    def __init__(self, request: Request, destinations: Mapping[str, Destination], budget: MemoryBudget) -> None:
        self._request = request
        self._destinations = destinations
        self._budget = budget
        self._ended = Event()
        self.summaries: dict[str, Prediction] = {}
        """The prediction of each case that is written, without its mask and its maps."""
        self.masks: dict[str, Path | None] = {}

    def predict(self) -> None:
        """Predict and write all the cases, and note a fault for each that fails. This thread is the first worker."""
        faults = self._request.faults
        cases = list(self._destinations)
        count = self._budget.workers
        first, *others = assign_models(self._request.models, count)
        with share_cores(count if first.device.type == "cpu" else 1), ThreadPoolExecutor(count) as pool:
            futures = [
                pool.submit(faults.extend, self._predict_share(model, cases[number::count]))
                for number, model in enumerate(others, 1)
            ]
            try:
                faults.extend(self._predict_share(first, cases[::count], track_items))
                for future in futures:
                    future.result()
            finally:
                self._ended.set()

    def _predict_share(
        self, model: Model, cases: Sequence[str], show_progress: Callable[[Sequence[str]], Iterable[str]] = iter
    ) -> Iterator[str]:
        """Yield the faults. If memory allows, the next case is read and the last is written while the network runs."""
        next_read: Future[tuple[LoadedImage, Origin]] | None = None
        last_write: Future[list[str]] | None = None
        with ThreadPoolExecutor(2) as pool:
            for index, case in enumerate(show_progress(cases)):
                if self._ended.is_set():
                    return
                overlaps = self._budget.overlaps_io and index + 1 < len(cases)
                reading = next_read or pool.submit(self._read, model, case)
                wait([reading])
                next_read = pool.submit(self._read, model, cases[index + 1]) if overlaps else None
                try:
                    image, origin = reading.result()
                    prediction = model.predict_case(image, self._request.options, self._budget)
                except InputError as error:
                    yield str(error)
                else:
                    if last_write:
                        yield from last_write.result()
                    last_write = pool.submit(self._write, case, image.volume, prediction, origin)
                    del prediction
                reading = image = None  # type: ignore[assignment]  # before the next is read
                if last_write and not overlaps:
                    yield from last_write.result()
                    last_write = None

    def _read(self, model: Model, case: str) -> tuple[LoadedImage, Origin]:
        image = self._request.listing.read(model, case)
        if self._budget.preprocesses_ahead:
            image = model.preprocess_ahead(image)
        return image, self._request.origin(case)

    def _write(self, case: str, image: Volume, prediction: Prediction, origin: Origin) -> list[str]:
        request = self._request
        destination = self._destinations[case]
        faults = Faults()
        with faults.collect():
            mask = write_prediction(request.model.task, prediction, destination, request.options, origin)
            if destination.overlay and request.draw_overlay:
                require_replaceable(destination.overlay)
                with write_with_origin(destination.overlay, origin) as aside:
                    save_picture(aside, request.draw_overlay(image, prediction))
            self.masks[case] = mask
            self.summaries[case] = Prediction(values=prediction.values, confidence=prediction.confidence)
        return faults
