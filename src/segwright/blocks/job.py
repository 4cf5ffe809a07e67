"""One volume's job: begun or resumed, run stage by stage, and moved to its place."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from segwright.blocks.joining import Tree
from segwright.blocks.steps import Stage, Steps, Task
from segwright.blocks.store import FORMAT, Layout, Record, Store
from segwright.errors import InputError, format_list
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.storage.atomic import make_folder, write_text
from segwright.storage.digests import digest_of
from segwright.storage.formats import require_format
from segwright.storage.origins import Origin, last_origin, move_recorded
from segwright.storage.text import read_json
from segwright.volumes import legacy_marks
from segwright.volumes.box import Array
from segwright.volumes.formats import read, sample_mark
from segwright.volumes.formats.names import format_name
from segwright.volumes.saving import require_replaceable, save_result

Runner = Callable[[Task, Stage], None]
"""Takes a stage's steps that are not done, anywhere and in any order."""

_PREDICTING = {"spacing", "crop", "target_spacing", "normalisation", "patch"}
_CHANGED = {"model": "another model", "options": "other options", "input": "another image"}
log = logging.getLogger(__name__)


def model_mark(model: Model) -> str:
    recipe = model.recipe
    assert isinstance(recipe, PlanPreprocessor)
    parts = (
        recipe.plan.model_dump(include=_PREDICTING, exclude_defaults=True),  # a later release may add settings
        recipe.data.labels.values,
        recipe.decoder and dict(recipe.decoder),
    )
    total = hashlib.sha256(json.dumps(parts).encode())
    for weights in model.ensemble.weights:
        for _, tensor in sorted(weights().items()):
            total.update(tensor.detach().float().cpu().contiguous().numpy().tobytes())
    return total.hexdigest()[:16]


@dataclass(frozen=True)
class BlockJob:
    model: Model
    images: tuple[Path, ...]
    options: Options
    store: Store
    marks: dict[str, str]

    @staticmethod
    def of(model: Model, images: Sequence[Path], options: Options, folder: Path) -> "BlockJob":
        marks = {
            "model": model_mark(model),
            "options": _mark(_given(options)),
            "input": _mark([*map(sample_mark, images)]),
        }
        return BlockJob(model, tuple(path.resolve() for path in images), options, Store(folder.resolve()), marks)

    def earlier_layout(self) -> Layout | None:
        """That of this job, if an earlier command began it."""
        record = self._earlier_record()
        return record.layout if record and not self._changes(record) else None

    def conflict(self) -> str | None:
        """Says why the blocks in the folder are not this job's, if they are not."""
        record = self._earlier_record()
        if record is None or not self._changes(record) or not any(map(Path.is_dir, self.store.folder.iterdir())):
            return None
        options = format_list((f"{key}={value}" for key, value in record.options.items()), 20) or "no options"
        return (
            f"{self.store.folder}: holds blocks from {' and '.join(self._changes(record))}, which cannot be mixed "
            f"with these. It began with {options}, and the command that began it resumes it."
        )

    def discard_another(self) -> None:
        """Deletes what another job left in the folder."""
        if self.store.record.exists() and self.earlier_layout() is None:
            with self.held():
                self.clear(but_record=True)
                self.store.record.unlink()

    def made(self, path: Path) -> bool:
        """Whether the file is a result of this job."""
        if not path.exists():
            return False
        origin = last_origin(path)
        return (origin.job if origin else legacy_marks.job_of(path)) == _mark(self.marks)

    def has_written(self, mask: Path) -> bool:
        return self.earlier_layout() is not None and self.made(mask)

    @contextmanager
    def held(self) -> Iterator[None]:
        make_folder(self.store.folder)
        try:
            with FileLock(self.store.folder / ".lock", timeout=0):
                yield
        except Timeout as error:
            raise InputError(f"{self.store.folder}: another command is working here. Wait for it.") from error

    def run(self, layout: Layout, runner: Runner, *, pyramid: bool) -> None:
        if not (resumes := self.store.record.exists()):
            record = {
                "format": FORMAT,
                **Record(marks=self.marks, layout=layout, options=_given(self.options)).model_dump(mode="json"),
            }
            write_text(self.store.record, json.dumps(record) + "\n")
        task = Task(self.marks["model"], self.images, self.options, self.store, layout, pyramid)
        steps = Steps(self.model, task)
        for stage in steps.stages():
            if resumes and (lost := steps.forget_damaged(stage)):
                log.warning(
                    "%s: the files of %d finished step(s) are lost or damaged. Those are done again.",
                    self.store.folder,
                    lost,
                )
            if stage.grid:
                runner(task, stage)
            elif not self.store.step(stage.key).exists():
                steps.take(stage)

    def finished_blocks(self, layout: Layout) -> int:
        return sum(self.store.step("predict", index).exists() for index in layout.blocks)

    def objects(self, layout: Layout) -> Iterator[Array]:
        assert isinstance(self.model, InstanceModel)
        return Tree(self.store, layout.pieces).whole_objects()

    def deliver(self, name: str, path: Path, origin: Origin) -> None:
        """A Zarr is only renamed. Any other format is written from it, box by box."""
        image = self.store.image(name)
        if not image.exists() and self.made(path):
            return
        voxels = self.store.volume(name).voxels
        origin = origin.model_copy(update={"job": _mark(self.marks)})
        if format_name(path) != "ome_zarr":
            save_result(read(self.images[0]).holding(voxels), path, origin)  # type: ignore[arg-type]
            return
        require_replaceable(path)
        self.store.finish(f"moving-{name}", (), {})
        move_recorded(image, path, origin)

    def clear(self, *, but_record: bool = False) -> None:
        """The record stays while other volumes of the command are unfinished, and says that this one is done."""
        for part in filter(Path.is_dir, sorted(self.store.folder.iterdir(), key=lambda path: path.name != "done")):
            shutil.rmtree(part)
        if not but_record:
            shutil.rmtree(self.store.folder)

    def _earlier_record(self) -> Record | None:
        folder = self.store.folder
        path = self.store.record
        if not path.exists():
            if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir())):
                raise InputError(f"{folder}: is in the way of the blocks. Move it, or give another folder to -o.")
            return None
        stored = read_json(path)
        require_format(path, stored.pop("format", None) if isinstance(stored, dict) else None, FORMAT)
        try:
            return Record.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{path}: was changed. Delete {folder} to start afresh.") from error

    def _changes(self, record: Record) -> list[str]:
        return [what for name, what in _CHANGED.items() if record.marks.get(name) != self.marks[name]]


def _given(options: Options) -> dict[str, object]:
    usual = asdict(Options())
    own = {key: value for key, value in asdict(options).items() if key != "more" and value != usual[key]}
    return own | options.more.model_dump(
        mode="json",
        exclude_unset=True,
        exclude={"name"} | ({"decoder"} if not options.more.decoder.model_fields_set else set()),
    )


def _mark(value: object) -> str:
    return digest_of(value)[:16]
