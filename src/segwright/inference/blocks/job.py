"""One volume's prediction in blocks: begun or resumed, run stage by stage, and moved among the results."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from segwright.errors import InputError, format_list
from segwright.inference.blocks.steps import Stage, Steps, find_steps
from segwright.inference.blocks.store import FORMAT, JobRecord, Layout, Store
from segwright.inference.identity import serialise_weights
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.storage.atomic import make_folder, write_text
from segwright.storage.digests import data_digest
from segwright.storage.formats import require_format
from segwright.storage.origins import Origin, last_origin, move_recorded
from segwright.storage.text import read_json
from segwright.volumes import release_0_1
from segwright.volumes.formats import sample_checksum
from segwright.volumes.formats.names import format_name
from segwright.volumes.reading import read
from segwright.volumes.saving import require_replaceable, save_result

_PREDICTION_SETTINGS = {"spacing", "crop", "target_spacing", "normalisation", "patch"}
_DIFFERENCES = {"model": "another model", "options": "other options", "input": "another image"}
_DIGEST_LENGTH = 16
log = logging.getLogger(__name__)


def job_model_digest(model: Model) -> str:
    """Return the digest of all in a model that shapes a block."""
    assert model.task.plan
    settings = (
        model.task.plan.model_dump(include=_PREDICTION_SETTINGS, exclude_defaults=True),  # later releases may add some
        model.labels.values,
        find_steps(model.task).describe_decoding(model.task),
    )
    total = hashlib.sha256(json.dumps(settings).encode())
    for content in chain.from_iterable(serialise_weights(load()) for load in model.ensemble.weights):
        total.update(content)
    return total.hexdigest()[:_DIGEST_LENGTH]


class BlockJob:
    """The prediction of one volume, whose blocks gather in a folder. The same job resumes from what it finds there."""

    def __init__(self, model: Model, images: Sequence[Path], options: Options, folder: Path) -> None:
        self.model = model
        self.images = tuple(path.resolve() for path in images)
        self.options = options
        self.store = Store(folder.resolve())
        self.digests = {
            "model": job_model_digest(model),
            "options": data_digest(_list_given_options(options))[:_DIGEST_LENGTH],
            "input": data_digest(list(map(sample_checksum, images)))[:_DIGEST_LENGTH],
        }
        self._digest = data_digest(self.digests)[:_DIGEST_LENGTH]
        self._read_record()  # refuses a folder that is in the way

    def earlier_layout(self) -> Layout | None:
        """Return this job's layout, if an earlier command began it."""
        record = self._read_record()
        return record.layout if record and not self._list_differences(record) else None

    def describe_conflict(self) -> str | None:
        """Return why the blocks in the folder are not this job's, if they are not."""
        record = self._read_record()
        if (
            record is None
            or not self._list_differences(record)
            or not any(map(Path.is_dir, self.store.folder.iterdir()))
        ):
            return None
        options = format_list((f"{key}={value}" for key, value in record.options.items()), 20) or "no options"
        return (
            f"{self.store.folder}: holds blocks from {' and '.join(self._list_differences(record))}, which cannot be "
            f"mixed with these. It began with {options}, and the command that began it resumes it."
        )

    def discard_other_job(self) -> None:
        """Delete what another job left in the folder."""
        if self.store.record.exists() and self.earlier_layout() is None:
            with self.lock():
                self.clear(keep_record=True)
                self.store.record.unlink()

    def has_written(self, path: Path) -> bool:
        """Return whether the file is a result of this job."""
        if not path.exists():
            return False
        origin = last_origin(path)
        return (origin.job if origin else release_0_1.read_job(path)) == self._digest

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other commands out of the job's folder."""
        make_folder(self.store.folder)
        try:
            with FileLock(self.store.folder / ".lock", timeout=0):
                yield
        except Timeout as error:
            raise InputError(f"{self.store.folder}: another command is working here. Wait for it.") from error

    def run(self, steps: Steps, run_stage: Callable[[Stage], None]) -> None:
        """Take every step that is not done. `run_stage` takes the steps of a stage with a grid, in any order."""
        resumes = self.store.record.exists()
        if not resumes:
            record = JobRecord(marks=self.digests, layout=steps.layout, options=_list_given_options(self.options))
            stored = {"format": FORMAT, **record.model_dump(mode="json", by_alias=True)}
            write_text(self.store.record, json.dumps(stored) + "\n")
        for stage in steps.stages():
            damaged = steps.forget_damaged(stage) if resumes else 0
            if damaged:
                message = "%s: the files of %d finished step(s) are lost or damaged. Those are done again."
                log.warning(message, self.store.folder, damaged)
            if stage.grid:
                run_stage(stage)
            elif not self.store.step(stage.key).exists():
                steps.run(stage)

    def count_finished_blocks(self, layout: Layout) -> int:
        return sum(self.store.step("predict", index).exists() for index in layout.blocks)

    def deliver(self, name: str, path: Path, origin: Origin) -> None:
        """Put that image among the results. A Zarr is only renamed, and any other format is written box by box."""
        image = self.store.image(name)
        if not image.exists() and self.has_written(path):
            return
        voxels = self.store.volume(name).voxels
        origin = origin.model_copy(update={"job": self._digest})
        if format_name(path) != "ome_zarr":
            save_result(read(self.images[0]).holding(voxels), path, origin)  # type: ignore[arg-type]
            return
        require_replaceable(path)
        self.store.finish(f"moving-{name}", (), {})
        move_recorded(image, path, origin)

    def clear(self, *, keep_record: bool = False) -> None:
        """Delete the job's folder. A record that is kept says that this volume is done while others are not."""
        for part in filter(Path.is_dir, sorted(self.store.folder.iterdir(), key=lambda path: path.name != "done")):
            shutil.rmtree(part)
        if not keep_record:
            shutil.rmtree(self.store.folder)

    def _read_record(self) -> JobRecord | None:
        folder = self.store.folder
        path = self.store.record
        if not path.exists():
            if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
                raise InputError(f"{folder}: is in the way of the blocks. Move it, or give another folder to -o.")
            return None
        stored = read_json(path)
        require_format(path, stored.pop("format", None) if isinstance(stored, dict) else None, FORMAT)
        try:
            return JobRecord.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{path}: was changed. Delete {folder} to start afresh.") from error

    def _list_differences(self, record: JobRecord) -> list[str]:
        return [text for name, text in _DIFFERENCES.items() if record.digests.get(name) != self.digests[name]]


def _list_given_options(options: Options) -> dict[str, object]:
    defaults = vars(Options())
    flags = {key: value for key, value in vars(options).items() if key != "settings" and value != defaults[key]}
    return flags | options.settings.model_dump(mode="json", exclude_unset=True, exclude={"name"})
