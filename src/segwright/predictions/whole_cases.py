"""The cases of a prediction that are held whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from torch import Tensor

from segwright.blocks.workers import sharing_cores, twins
from segwright.data.findings import Prediction
from segwright.errors import Faults, InputError
from segwright.inference.findings import TableModel
from segwright.inference.instances import InstanceModel
from segwright.inference.memory import Thrift
from segwright.inference.model import Model, Result
from segwright.inference.options import Options
from segwright.inference.storing import as_saved
from segwright.predictions.destinations import Destination, widened
from segwright.predictions.object_files import write_objects
from segwright.preprocessing.inverse import InverseTransform
from segwright.reports.drawing import save_picture
from segwright.reports.finding_pictures import finding_picture
from segwright.reports.palette import Legend
from segwright.reports.picture import write_overlays
from segwright.reports.progress import counted
from segwright.storage.origins import Origin, delete, write_with_origin
from segwright.volumes.ids import moments
from segwright.volumes.saving import require_replaceable, save_result
from segwright.volumes.volume import Volume

_Read = tuple[Volume, Origin, tuple[Tensor, InverseTransform] | None]


@dataclass(frozen=True)
class Gathered:
    """What is kept of each case."""

    confidences: dict[str, float] = field(default_factory=dict)
    findings: dict[str, Prediction] = field(default_factory=dict)
    masks: dict[str, Path] = field(default_factory=dict)
    """Where they were written."""


def predict_whole(
    models: Sequence[Model],
    cases: Mapping[str, Sequence[Path]],
    places: Mapping[str, Destination],
    origin_of: Callable[[str], Origin],
    options: Options,
    thrift: Thrift,
    faults: Faults,
    gathered: Gathered,
) -> None:
    """Each worker but the first has a thread."""
    work = _Work(cases, places, origin_of, options, thrift, gathered)
    names = list(cases)
    workers = twins(models, thrift.workers)
    with sharing_cores(len(workers) if models[0].device.type == "cpu" else 1), ThreadPoolExecutor(len(workers)) as pool:
        shares = [names[n :: len(workers)] for n in range(len(workers))]
        others = [pool.submit(faults.extend, work.faults(*part)) for part in zip(workers[1:], shares[1:], strict=True)]
        try:
            faults.extend(work.faults(workers[0], shares[0], counted))
            for other in others:
                other.result()
        finally:
            work.ended.set()


@dataclass(frozen=True)
class _Work:
    cases: Mapping[str, Sequence[Path]]
    places: Mapping[str, Destination]
    origin_of: Callable[[str], Origin]
    options: Options
    thrift: Thrift
    gathered: Gathered
    ended: Event = field(default_factory=Event)

    def faults(
        self, model: Model, names: Sequence[str], shown: Callable[[Sequence[str]], Iterable[str]] = iter
    ) -> Iterator[str]:
        """While the network works on one case, the next is read and the last is written, if the memory allows."""
        ahead: Future[_Read] | None = None
        behind: Future[list[str]] | None = None
        with ThreadPoolExecutor(2) as pool:
            for name, following in zip(shown(names), [*names[1:], None], strict=bool(names)):
                if self.ended.is_set():
                    return
                reading = ahead or pool.submit(self._read, model, name)
                wait([reading])
                ahead = pool.submit(self._read, model, following) if following and self.thrift.overlap else None
                try:
                    image, origin, prepared = reading.result()
                    result = model.infer(image, self.cases[name][0], self.options, self.thrift.allowance, prepared)
                except InputError as error:
                    yield str(error)
                else:
                    yield from behind.result() if behind else ()
                    behind = pool.submit(self._save, model, image, result, name, origin)
                    del result
                reading = image = prepared = None  # type: ignore[assignment]  # before the next is read
                if behind and not (following and self.thrift.overlap):
                    yield from behind.result()
                    behind = None

    def _read(self, model: Model, name: str) -> _Read:
        image = model.read(self.cases[name])
        prepared = model.prepare(image, self.cases[name][0]) if self.thrift.prepare_ahead else None
        return image, self.origin_of(name), prepared

    def _save(self, model: Model, image: Volume, result: Result, name: str, origin: Origin) -> list[str]:
        place = self.places[name]
        faults = Faults()
        with faults.noting():
            if result.finding is not None:
                save_beside_table(model, image, result, place, origin)
                self.gathered.findings[name] = result.finding
                return faults
            mask = model.mask(image, result.classes)
            path = widened(place.mask, mask) if place.objects else place.mask
            save_result(mask, path, origin)
            if path != place.mask:  # an earlier mask of ours would pass for this case's
                require_replaceable(place.mask)
                delete(place.mask)
            for kind, values in as_saved(image, result.maps, self.options).items():
                save_result(values, place.maps[kind], origin)
            if place.objects and isinstance(model, InstanceModel):
                ids = mask.in_order("zyx")
                write_objects(place.objects, [moments(model.whole(ids.array[0], self.options))[1:]], ids, origin)
            if place.overlay:
                if place.objects:
                    legend = Legend.of_objects(model.labels.structures)
                else:  # `model.mask` has postprocessed the classes in place
                    mask = image.holding(model.labels.to_values(result.classes)[None])
                    legend = Legend.of(model.labels.structures, model.palette)
                require_replaceable(place.overlay)
                with write_with_origin(place.overlay, origin) as aside:
                    write_overlays(aside, image, {"prediction": mask}, legend)
            if result.confidence is not None:
                self.gathered.confidences[name] = result.confidence
            self.gathered.masks[name] = path
        return faults


def save_beside_table(model: Model, image: Volume, result: Result, place: Destination, origin: Origin) -> None:
    """Writes the mask, the maps and the overlay that go with a case's rows."""
    assert result.finding
    assert isinstance(model, TableModel)
    if place.has_mask:
        save_result(model.mask(image, result.classes), place.mask, origin)
    for kind, values in result.maps.items():
        save_result(image.holding(values), place.maps[kind], origin)
    if place.overlay:
        legend = Legend.of(model.labels.structures, model.palette)
        picture = finding_picture(model.task, image, None, result.finding, result.maps.get("density"), legend)
        require_replaceable(place.overlay)
        with write_with_origin(place.overlay, origin) as aside:
            save_picture(aside, picture)
