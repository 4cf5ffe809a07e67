"""Masks for files and folders."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from torch import Tensor

from segwright.datasets.inputs import group_inputs
from segwright.datasets.named_masks import write_values
from segwright.engine.hardware import describe, keep_freed_memory
from segwright.errors import Faults, InputError, some
from segwright.inference.memory import Thrift, plan_memory
from segwright.inference.model import Model, Result
from segwright.inference.options import Options
from segwright.planning.frame import Frame
from segwright.reports.palette import Legend
from segwright.reports.picture import write_overlays
from segwright.reports.progress import counted
from segwright.reports.sheets import as_text, read_confidences, write_confidences
from segwright.storage.atomic import make_folder
from segwright.tasks.destinations import Destination, require_nothing_lost
from segwright.volumes.formats import write
from segwright.volumes.volume import Volume

_Read = tuple[Volume, tuple[Tensor, Frame] | None]
log = logging.getLogger(__name__)


def predict_files(
    models: Sequence[Model],
    inputs: Sequence[Path],
    out: Path,
    options: Options,
    *,
    memory: float | None = None,
    overlays: bool = False,
) -> list[Path]:
    """Writes a mask for each case. A bad file costs only its own: the error comes after the others are written.

    `models` are one model on each of the devices that share the cases. `memory` is the most bytes that the process
    may have resident. `overlays` adds a picture of each case.
    """
    model, faults, places = models[0], Faults(), {}
    if memory is not None and (len(models) > 1 or model.recipe.own_network):
        raise InputError("--memory can be kept only on one device, and only with Segwright's or nnU-Net's networks.")
    model.require(options)
    cases = group_inputs(inputs, model.recipe.channels, faults, volumes=model.recipe.takes_volumes, out=out)
    for name, paths in cases.items():
        with faults.noting():
            places[name] = Destination.of(out, name, paths[0], model.labels, options, overlay=overlays)
    if not (cases := {name: cases[name] for name in places}):
        faults.refuse()
    require_nothing_lost(out, places, cases)
    table = out / "confidence.csv"
    if table.exists() and not options.confidence:
        log.warning("%s is from an earlier command, and may not describe these masks. Delete it.", table)
    work = _Work(
        cases,
        places,
        options,
        plan_memory(model, cases, options, memory, out, len(models)),
        read_confidences(table) if options.confidence else {},
    )
    keep_freed_memory(work.thrift.keep_freed)
    make_folder(out)
    write_values(out, model.labels)
    log.info("Device: %s. Predicting %d case(s).", some(describe(each.device) for each in models), len(cases))
    total, names = len(cases) + len(faults), list(cases)
    try:
        with ThreadPoolExecutor() as pool:  # each device but the first has a thread
            shares = [names[n :: len(models)] for n in range(len(models))]
            others = [
                pool.submit(faults.extend, work.faults(*part)) for part in zip(models[1:], shares[1:], strict=True)
            ]
            try:
                faults.extend(work.faults(model, shares[0], counted))
                for other in others:
                    other.result()
            finally:
                work.ended.set()
    except OSError:  # such as a full disk, which ends the command
        for fault in faults:
            log.warning("%s", fault)
        raise
    if options.confidence:
        write_confidences(table, work.confidences)
    faults.refuse(f"{len(faults)} of {total} cases failed; {total - len(faults)} mask(s) were written." * (total > 1))
    return [place.mask for place in places.values()]


@dataclass(frozen=True)
class _Work:
    cases: Mapping[str, Sequence[Path]]
    places: Mapping[str, Destination]
    options: Options
    thrift: Thrift
    confidences: dict[str, float] = field(default_factory=dict)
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
            write(model.mask(image, result.classes), place.mask, source)
            for kind, values in result.maps.items():
                write(image.holding(values), place.maps[kind], source)
            if place.overlay:  # `mask` has postprocessed the classes in place
                masks = {"prediction": image.holding(model.labels.to_values(result.classes)[None])}
                write_overlays(place.overlay, image, masks, Legend.of(model.labels.structures, model.palette))
            if result.confidence is not None:
                self.confidences[as_text(name)] = result.confidence
        return faults
