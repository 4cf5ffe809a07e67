"""The cases of a prediction that are held whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from torch import Tensor

from segwright.blocks.workers import sharing_cores, twins
from segwright.datasets.findings import Finding
from segwright.errors import Faults, InputError
from segwright.inference.findings import TableModel
from segwright.inference.instances import InstanceModel
from segwright.inference.memory import Thrift
from segwright.inference.model import Model, Result
from segwright.inference.options import Options
from segwright.inference.storing import as_saved
from segwright.planning.frame import Frame
from segwright.reports.drawing import save_picture
from segwright.reports.finding_pictures import finding_picture
from segwright.reports.palette import Legend
from segwright.reports.picture import write_overlays
from segwright.reports.progress import counted
from segwright.reports.sheets import as_text
from segwright.tasks.predicting.destinations import Destination, widened
from segwright.tasks.predicting.object_files import write_objects
from segwright.volumes.formats import write
from segwright.volumes.ids import moments
from segwright.volumes.volume import Volume

_Read = tuple[Volume, tuple[Tensor, Frame] | None]


@dataclass(frozen=True)
class Gathered:
    """What is kept of each case."""

    confidences: dict[str, float] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    masks: dict[str, Path] = field(default_factory=dict)
    """Where they were written."""


def predict_whole(
    models: Sequence[Model],
    cases: Mapping[str, Sequence[Path]],
    places: Mapping[str, Destination],
    options: Options,
    thrift: Thrift,
    faults: Faults,
    gathered: Gathered,
) -> None:
    """Each worker but the first has a thread."""
    work, names, workers = _Work(cases, places, options, thrift, gathered), list(cases), twins(models, thrift.workers)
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
                    image, prepared = reading.result()
                    result = model.infer(image, self.cases[name][0], self.options, self.thrift.allowance, prepared)
                except InputError as error:
                    yield str(error)
                else:
                    yield from behind.result() if behind else ()
                    behind = pool.submit(self._save, model, image, result, name)
                    del result
                reading = image = prepared = None  # type: ignore[assignment]  # before the next is read
                if behind and not (following and self.thrift.overlap):
                    yield from behind.result()
                    behind = None

    def _read(self, model: Model, name: str) -> _Read:
        image = model.read(self.cases[name])
        return image, model.prepare(image, self.cases[name][0]) if self.thrift.prepare_ahead else None

    def _save(self, model: Model, image: Volume, result: Result, name: str) -> list[str]:
        place, source, faults = self.places[name], self.cases[name][0], Faults()
        with faults.noting():
            if result.finding is not None:
                save_beside_table(model, image, result, place, source)
                self.gathered.findings[name] = result.finding
                return faults
            mask = model.mask(image, result.classes)
            write(mask, path := widened(place.mask, mask) if place.objects else place.mask, source)
            self.gathered.masks[name] = path
            if path != place.mask:  # an earlier mask of ours, which would pass for this case's
                place.mask.unlink(missing_ok=True)
            for kind, values in as_saved(image, result.maps, self.options).items():
                write(values, place.maps[kind], source)
            if place.objects and isinstance(model, InstanceModel):
                ids = mask.in_order("zyx")
                write_objects(place.objects, [moments(model.whole(ids.array[0], self.options))[1:]], ids)
            if place.overlay and place.objects:
                write_overlays(place.overlay, image, {"prediction": mask}, Legend.of_objects(model.labels.structures))
            elif place.overlay:  # `mask` has postprocessed the classes in place
                masks = {"prediction": image.holding(model.labels.to_values(result.classes)[None])}
                write_overlays(place.overlay, image, masks, Legend.of(model.labels.structures, model.palette))
            if result.confidence is not None:
                self.gathered.confidences[as_text(name)] = result.confidence
        return faults


def save_beside_table(model: Model, image: Volume, result: Result, place: Destination, source: Path | None) -> None:
    assert result.finding
    assert isinstance(model, TableModel)
    if place.has_mask:
        write(model.mask(image, result.classes), place.mask, source)
    for kind, values in result.maps.items():
        write(image.holding(values), place.maps[kind], source)
    if place.overlay:
        legend = Legend.of(model.labels.structures, model.palette)
        save_picture(
            place.overlay, finding_picture(model.task, image, None, result.finding, result.maps.get("density"), legend)
        )
