"""The folder of an unfinished job. All that its workers share, and all that resuming needs, lies there."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segwright.config import Config
from segwright.storage.atomic import atomic_write
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import read
from segwright.volumes.formats.ome_zarr import Level, level_of
from segwright.volumes.volume import Volume

FORMAT = 1


class Layout(Config):
    """Sizes are in the input's voxels. Blocks of both kinds are whole numbers of chunks."""

    shape: Shape
    chunk: Shape
    block: Shape
    """For the network."""
    piece: Shape
    """For reading and decoding, which need more memory a voxel."""
    halo: Shape
    """That a decoder sees round its piece."""

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.shape, self.block)

    @property
    def pieces(self) -> Blocks:
        return Blocks(self.shape, self.piece)


class Record(Config):
    """`job.json`."""

    marks: dict[str, str]
    """Checksums of the model, the options and the input."""
    layout: Layout
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """Those that were given, for messages."""


@dataclass(frozen=True)
class Store:
    folder: Path

    @property
    def record(self) -> Path:
        return self.folder / "job.json"

    def image(self, name: str) -> Path:
        return self.folder / f"{name}.zarr"

    def is_moved(self, name: str) -> bool:
        """Whether that image has gone to its place among the results."""
        return self.step(f"moving-{name}").exists() and not self.image(name).exists()

    def volume(self, name: str, level: int = 0) -> Volume:
        return read(self.image(name) / str(level))

    def level(self, name: str, level: int = 0) -> Level:
        return level_of(self.image(name) / str(level))

    def stored_bytes(self, name: str, level: int, box: Box) -> int:
        files = (self.image(name) / str(level) / key for key in self.level(name, level).chunk_files(box))
        return sum(file.stat().st_size for file in files if file.exists())

    def step(self, stage: str, index: Shape = ()) -> Path:
        """It exists once the step is done, and holds its results if it has any. No folder gets too many."""
        return self.folder.joinpath("done", stage, *map(str, index[:-1]), f"{index[-1] if index else 0}.npz")

    def finish(self, stage: str, index: Shape, results: Mapping[str, Array]) -> None:
        with atomic_write(self.step(stage, index)) as aside:
            np.savez_compressed(aside, allow_pickle=False, **results)

    def results(self, stage: str, index: Shape, *names: str) -> list[Array]:
        with np.load(self.step(stage, index), allow_pickle=False) as stored:
            return [stored[name] for name in names]
