"""Masks for files and folders."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from torch import Tensor

from segwright.datasets.inputs import group_inputs
from segwright.datasets.labels import LabelScheme
from segwright.datasets.layout import is_part_of_dataset
from segwright.datasets.named_masks import write_values
from segwright.engine.hardware import describe, keep_freed_memory
from segwright.errors import Faults, InputError
from segwright.inference.effort import require_tta
from segwright.inference.memory import Thrift, plan_memory
from segwright.inference.model import Model
from segwright.planning.frame import Frame
from segwright.reports.drawing import is_own_picture
from segwright.reports.palette import Legend
from segwright.reports.picture import write_overlays
from segwright.reports.progress import counted
from segwright.storage.atomic import make_folder
from segwright.volumes.box import Array
from segwright.volumes.formats import is_of_another, is_own_mask, mask_ending, write
from segwright.volumes.formats.names import container, ending, innermost
from segwright.volumes.volume import Volume

_Read = tuple[Volume, tuple[Tensor, Frame] | None]
log = logging.getLogger(__name__)


def mask_path(out: Path, case: str, image: Path, labels: LabelScheme) -> Path:
    return out / (case + mask_ending(image, [0] if labels.in_colour else labels.values))


def predict_files(
    model: Model, inputs: Sequence[Path], out: Path, *, tta: str, memory: float | None = None, overlays: bool = False
) -> list[Path]:
    """Writes a mask for each case. A bad file costs only its own: the error comes after the others are written.

    `memory` is the most bytes that the process may have resident. `overlays` adds a picture of each case.
    """
    require_tta(tta)
    faults, targets = Faults(), {}
    cases = group_inputs(inputs, model.recipe.channels, faults, volumes=model.recipe.takes_volumes, out=out)
    for name, paths in cases.items():
        with faults.noting():
            targets[name] = mask_path(out, name, paths[0], model.labels)
    if not (cases := {name: cases[name] for name in targets}):
        faults.refuse()
    _require_nothing_lost(out, list(targets.values()), [path for paths in cases.values() for path in paths])
    pictures = {name: out / "overlays" / f"{name}.png" for name in cases if overlays}
    if foreign := [path for path in pictures.values() if path.exists() and not is_own_picture(path)]:
        raise InputError(f"{foreign[0]}: is not an overlay, and one would overwrite it. Give another folder to -o.")
    thrift = plan_memory(model, cases, tta, memory, out)
    keep_freed_memory(thrift.keep_freed)
    make_folder(out)
    for name, target in targets.items():
        if target.exists() and is_of_another(target, cases[name][0]):
            log.warning("%s was made for another image, and is replaced by the mask of %s.", target, cases[name][0])
    if model.labels.by_name:
        write_values(out, model.labels)
    log.info("Device: %s. Predicting %d case(s).", describe(model.device), len(cases))
    total = len(cases) + len(faults)
    try:
        faults.extend(_faults_in_predicting(model, cases, targets, pictures, tta, thrift))
    except OSError:  # such as a full disk, which ends the command
        for fault in faults:
            log.warning("%s", fault)
        raise
    faults.refuse(f"{len(faults)} of {total} cases failed; {total - len(faults)} mask(s) were written." * (total > 1))
    return list(targets.values())


def _faults_in_predicting(
    model: Model,
    cases: Mapping[str, Sequence[Path]],
    targets: Mapping[str, Path],
    pictures: Mapping[str, Path],
    tta: str,
    thrift: Thrift,
) -> Iterator[str]:
    """While the network works on one case, the next is read and the last is written, if the memory allows."""

    def read(name: str) -> _Read:
        image = model.read(cases[name])
        return image, model.prepare(image, cases[name][0]) if thrift.prepare_ahead else None

    def save(image: Volume, classes: Array, name: str) -> list[str]:
        try:
            write(model.mask(image, classes), targets[name], cases[name][0])
            if name in pictures:  # `mask` has postprocessed the classes in place
                mask = image.holding(model.labels.to_values(classes)[None])
                write_overlays(
                    pictures[name], image, {"prediction": mask}, Legend.of(model.labels.structures, model.palette)
                )
        except InputError as error:
            return [str(error)]
        return []

    names = list(cases)
    ahead: Future[_Read] | None = None
    behind: Future[list[str]] | None = None
    with ThreadPoolExecutor(2) as pool:
        for name, following in zip(counted(names), [*names[1:], None], strict=True):
            reading = ahead or pool.submit(read, name)
            wait([reading])
            ahead = pool.submit(read, following) if following and thrift.overlap else None
            try:
                image, prepared = reading.result()
                classes = model.classes(image, cases[name][0], tta, thrift.allowance, prepared)
            except InputError as error:
                yield str(error)
            else:
                yield from behind.result() if behind else ()
                behind = pool.submit(save, image, classes, name)
                del classes
            reading = image = prepared = None  # type: ignore[assignment]  # before the next is read
            if behind and not (following and thrift.overlap):
                yield from behind.result()
                behind = None


def _require_nothing_lost(out: Path, targets: Sequence[Path], inputs: Sequence[Path]) -> None:
    seen: dict[str, Path] = {}
    for path in targets if sys.platform != "linux" else ():
        if seen.setdefault(path.name.casefold(), path) != path:
            raise InputError(f"{path} and {seen[path.name.casefold()]}: would be one file here. Rename one input.")
    if out.resolve() in {innermost(path).resolve() for path in inputs if path.is_dir()}:
        raise InputError(
            f"-o {out}: is an input's own folder, and its mask would become a part of it. Give another folder."
        )
    if not out.is_dir():
        if ending(out):
            raise InputError(f"-o {out}: is named like a file. Give a folder: each mask takes its image's name.")
        return
    if clash := {container(path).resolve() for path in inputs} & {path.resolve() for path in targets}:
        raise InputError(f"{min(clash)}: is an input, and its mask would overwrite it. Give another folder to -o.")
    in_dataset = any(map(is_part_of_dataset, (out.absolute(), out.resolve())))
    if in_dataset and out.resolve().name.lower().startswith("images"):
        raise InputError(f"-o {out}: belongs to a data set, where a mask would be taken for an image. Give another.")
    for path in filter(Path.exists, targets):
        if in_dataset or not is_own_mask(path):
            what = "belongs to a data set" if in_dataset else "is not a mask that Segwright wrote, or was edited"
            raise InputError(f"{path}: {what}, and a mask would overwrite it. Give another folder to -o.")
