"""The folder of an unfinished job, which holds all that its workers share and all that resuming needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from segwright.config import Config
from segwright.storage.atomic import atomic_write
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.ome_zarr import Level, open_level
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

FORMAT = 1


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
    """The margin that a decoder sees round its piece."""

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.shape, self.block)

    @property
    def pieces(self) -> Blocks:
        return Blocks(self.shape, self.piece)


class JobRecord(Config):
    """The content of `job.json`."""

    digests: dict[str, str] = Field(alias="marks")
    """Of the model, the options and the input."""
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

    def is_moved(self, name: str) -> bool:
        """Return whether that image has been moved among the results."""
        return self.step(f"moving-{name}").exists() and not self.image(name).exists()

    def volume(self, name: str, level: int = 0) -> Volume:
        """Open one level of an image's pyramid for reading."""
        return read(self.image(name) / str(level))

    def level(self, name: str, level: int = 0) -> Level:
        """Open one level of an image's pyramid for writing."""
        return open_level(self.image(name) / str(level))

    def stored_bytes(self, name: str, level: int, box: Box) -> int:
        """Return the size of the files that hold that box."""
        files = (self.image(name) / str(level) / key for key in self.level(name, level).chunk_files(box))
        return sum(file.stat().st_size for file in files if file.exists())

    def step(self, stage: str, index: Shape = ()) -> Path:
        """Return the file that holds a step's results once it is done. Nesting keeps each folder small."""
        return self.folder.joinpath("done", stage, *map(str, index[:-1]), f"{index[-1] if index else 0}.npz")

    def finish(self, stage: str, index: Shape, results: Mapping[str, Array]) -> None:
        with atomic_write(self.step(stage, index)) as aside:
            np.savez_compressed(aside, allow_pickle=False, **results)

    def results(self, stage: str, index: Shape, *names: str) -> list[Array]:
        with np.load(self.step(stage, index), allow_pickle=False) as stored:
            return [stored[name] for name in names]
