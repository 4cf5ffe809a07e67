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
from segwright.errors import InputError, some
from segwright.inference.instances import InstanceModel
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.recipe import OwnRecipe
from segwright.storage.atomic import make_folder, replacing_set, write_text
from segwright.storage.formats import require_format
from segwright.storage.text import read_json
from segwright.volumes.box import Array
from segwright.volumes.formats import is_from_job, ome_zarr, read, sample_mark, write
from segwright.volumes.formats.names import format_name
from segwright.volumes.formats.signature import signature_by_box

Runner = Callable[[Task, Stage], None]
"""Takes a stage's steps that are not done, anywhere and in any order."""

_PREDICTING = {"spacing", "crop", "target_spacing", "normalisation", "patch"}
_CHANGED = {"model": "another model", "options": "other options", "input": "another image"}
log = logging.getLogger(__name__)


def model_mark(model: Model) -> str:
    recipe = model.recipe
    assert isinstance(recipe, OwnRecipe)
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
        """That of the unfinished job in the folder, which must be this one."""
        folder, path = self.store.folder, self.store.record
        if not path.exists():
            if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir())):
                raise InputError(f"{folder}: is in the way of the blocks. Move it, or give another folder to -o.")
            return None
        stored = read_json(path)
        require_format(path, stored.pop("format", None) if isinstance(stored, dict) else None, FORMAT)
        try:
            record = Record.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{path}: was changed. Delete {folder} to start afresh.") from error
        if changed := [what for name, what in _CHANGED.items() if record.marks.get(name) != self.marks[name]]:
            if not any(map(Path.is_dir, folder.iterdir())):  # it only says that an earlier job was finished
                path.unlink()
                return None
            raise InputError(
                f"{folder}: holds blocks from {' and '.join(changed)}, which cannot be mixed with these. "
                f"It began with {some((f'{k}={v}' for k, v in record.options.items()), 20) or 'no options'}. "
                "Repeat the command that began it, delete that folder, or give another to -o."
            )
        return record.layout

    def has_written(self, mask: Path) -> bool:
        return self.store.record.exists() and is_from_job(mask, _mark(self.marks))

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

    def deliver(self, name: str, path: Path) -> None:
        """A Zarr is only renamed. Any other format is written from it, box by box."""
        if not (image := self.store.image(name)).exists() and is_from_job(path, _mark(self.marks)):
            return
        volume = self.store.volume(name)
        line = signature_by_box(volume, self.images[0], _mark(self.marks))
        if format_name(path) != "ome_zarr":
            write(read(self.images[0]).holding(volume.voxels), path, line=line)  # type: ignore[arg-type]
            return
        ome_zarr.sign(image, line)
        self.store.finish(f"moving-{name}", (), {})
        with replacing_set(path) as aside:
            image.rename(aside)

    def clear(self, *, but_record: bool = False) -> None:
        """The record stays while other volumes of the command are unfinished, and says that this one is done."""
        for part in filter(Path.is_dir, sorted(self.store.folder.iterdir(), key=lambda path: path.name != "done")):
            shutil.rmtree(part)
        if not but_record:
            shutil.rmtree(self.store.folder)


def _given(options: Options) -> dict[str, object]:
    usual = asdict(Options())
    own = {key: value for key, value in asdict(options).items() if key != "more" and value != usual[key]}
    return own | options.more.model_dump(
        mode="json",
        exclude_unset=True,
        exclude={"name"} | ({"decoder"} if not options.more.decoder.model_fields_set else set()),
    )


def _mark(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
