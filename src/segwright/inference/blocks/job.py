"""The folder of one volume's unfinished prediction, through which workers share results and a job resumes."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import Field, ValidationError

from segwright.config import Config
from segwright.errors import InputError, format_list
from segwright.inference.ensemble import hash_weights
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.storage.atomic import atomic_write, make_folder, write_text
from segwright.storage.digests import data_digest, file_digest
from segwright.storage.formats import require_format
from segwright.storage.origins import Origin, last_origin, move_recorded
from segwright.storage.text import read_json
from segwright.volumes import release_0_1
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import sample_checksum
from segwright.volumes.formats.names import format_name
from segwright.volumes.reading import read
from segwright.volumes.saving import require_replaceable, save_result
from segwright.volumes.sparse import SparseVoxels
from segwright.volumes.volume import Volume

if TYPE_CHECKING:
    from segwright.volumes.formats.ome_zarr import Level

FORMAT = 1
_PREDICTION_SETTINGS = {"spacing", "crop", "target_spacing", "slice_axis", "image_side", "normalisation", "patch"}
_READING_SETTINGS = ("selected", "requested", "given_spacing")
_DIFFERENCES = {"model": "another model", "options": "other options", "input": "another image"}
_DIGEST_LENGTH = 16


class Layout(Config):
    """How a volume is divided, in its own voxels. Blocks and pieces are whole numbers of chunks."""

    shape: Shape
    chunk: Shape
    """The part that is stored as one file."""
    block: Shape
    """The part that the network predicts in one step."""
    piece: Shape
    """The part that is measured or decoded in one step, which needs more memory for each voxel."""
    halo: Shape
    """The margin that a decoder sees around its piece."""

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.shape, self.block)

    @property
    def pieces(self) -> Blocks:
        return Blocks(self.shape, self.piece)


class JobRecord(Config):
    """The content of `job.json`."""

    digests: dict[str, str] = Field(alias="marks")
    """The digests of the model, the options and the input."""
    layout: Layout
    options: dict[str, Any] = Field(default_factory=dict)
    """The options that were given, for messages."""


@dataclass(frozen=True)
class Store:
    """A job's Zarr images, and a file for each step that is done."""

    folder: Path

    @property
    def record(self) -> Path:
        return self.folder / "job.json"

    def image(self, name: str) -> Path:
        return self.folder / f"{name}.zarr"

    def volume(self, name: str, level: int = 0) -> Volume:
        """Open one level of an image's pyramid for reading."""
        return read(self.image(name) / str(level))

    def level(self, name: str, level: int = 0) -> "Level":
        """Open one level of an image's pyramid for writing."""
        from segwright.volumes.formats.ome_zarr import open_level  # zarr is slow to import

        return open_level(self.image(name) / str(level))

    def on_grid(self, name: str, grid: Volume) -> Volume:
        """Open an image with the geometry and header of `grid`. It knows that a chunk without a file is empty."""
        stored = self.volume(name).voxels
        level = self.level(name)

        def has_content(box: Box) -> bool:
            return level.stored_bytes(box) > 0

        return replace(
            grid, voxels=SparseVoxels(stored.shape, stored.dtype, stored.__getitem__, has_content=has_content)
        )

    def step(self, stage: str, index: Shape = ()) -> Path:
        """Return the file that stores a step's results once it is done. Nesting keeps each folder small."""
        return self.folder.joinpath("done", stage, *map(str, index[:-1]), f"{index[-1] if index else 0}.npz")

    def finish(self, stage: str, index: Shape, results: Mapping[str, Array]) -> None:
        with atomic_write(self.step(stage, index)) as aside:
            np.savez_compressed(aside, allow_pickle=False, **results)

    def results(self, stage: str, index: Shape, *names: str) -> list[Array]:
        with np.load(self.step(stage, index), allow_pickle=False) as stored:
            return [stored[name] for name in names]


def job_model_digest(model: Model) -> str:
    """Return a digest of everything in the model that affects a block's result."""
    assert model.task.plan
    plan = model.task.plan.model_dump(include=_PREDICTION_SETTINGS, exclude_defaults=True)  # later releases add keys
    reading = model.preprocessor.reading
    plan |= {name: getattr(reading, name) for name in _READING_SETTINGS if getattr(reading, name)}
    settings = json.dumps([plan, model.labels.values, model.task.describe_decoding()])
    return hash_weights(model.ensemble.weights, settings.encode())[:_DIGEST_LENGTH]


class BlockJob:
    """The prediction of one volume, whose blocks are saved in a folder. An identical job resumes from them."""

    def __init__(self, model: Model, images: Sequence[Path], options: Options, folder: Path) -> None:
        self.images = tuple(path.resolve() for path in images)
        self.options = replace(options, region=options.region and options.region.resolve())
        self.store = Store(folder.resolve())
        region = {"region": file_digest(options.region)} if options.region else {}
        self.digests = {
            "model": job_model_digest(model),
            "options": data_digest(_list_given_options(options) | region)[:_DIGEST_LENGTH],
            "input": data_digest(list(map(sample_checksum, images)))[:_DIGEST_LENGTH],
        }
        self._digest = data_digest(self.digests)[:_DIGEST_LENGTH]
        self._read_record()  # raises if the folder contains unrelated files

    def earlier_layout(self) -> Layout | None:
        """Return this job's layout, if an earlier command began it."""
        record = self._read_record()
        return record.layout if record and record.digests == self.digests else None

    def describe_conflict(self) -> str | None:
        """Return a message if the folder contains another job's blocks, or else None."""
        record = self._read_record()
        if record is None or record.digests == self.digests or not any(map(Path.is_dir, self.store.folder.iterdir())):
            return None
        differences = [text for name, text in _DIFFERENCES.items() if record.digests.get(name) != self.digests[name]]
        options = format_list((f"{key}={value}" for key, value in record.options.items()), 20) or "no options"
        return (
            f"{self.store.folder}: holds blocks from {' and '.join(differences)}, which cannot be mixed with these. "
            f"It began with {options}, and the command that began it resumes it."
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

    def begin(self, layout: Layout) -> None:
        """Write `job.json`, which identifies the job to later commands, unless it exists."""
        record = JobRecord(marks=self.digests, layout=layout, options=_list_given_options(self.options))
        stored = {"format": FORMAT, **record.model_dump(mode="json", by_alias=True)}
        if not self.store.record.exists():
            write_text(self.store.record, json.dumps(stored) + "\n")

    def count_finished_blocks(self, layout: Layout) -> int:
        return sum(self.store.step("predict", index).exists() for index in layout.blocks)

    def sign(self, origin: Origin) -> Origin:
        """Return the origin of a result, with the mark by which `has_written` knows it."""
        return origin.model_copy(update={"job": self._digest})

    def deliver(self, name: str, grid: Volume, path: Path, origin: Origin) -> None:
        """Move the named image to its output path. A Zarr is only renamed; other formats are written box by box."""
        image = self.store.image(name)
        if not image.exists() and self.has_written(path):
            return
        origin = self.sign(origin)
        if format_name(path) != "ome_zarr":
            save_result(self.store.on_grid(name, grid), path, origin)
            return
        require_replaceable(path)
        self.store.finish(f"moving-{name}", (), {})
        move_recorded(image, path, origin)

    def clear(self, *, keep_record: bool = False) -> None:
        """Delete the job's folder. A kept record marks this volume as done while other volumes are pending."""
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


def _list_given_options(options: Options) -> dict[str, object]:
    defaults = vars(Options())
    flags = {key: value for key, value in vars(options).items() if key != "settings" and value != defaults[key]}
    if options.region:
        flags["region"] = options.region.name
    return flags | options.settings.model_dump(mode="json", exclude_unset=True, exclude={"name"})
