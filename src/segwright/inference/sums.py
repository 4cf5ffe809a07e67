"""Hold the scores that windows are still being added to, as slabs across the first axis."""

import math
import tempfile
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from segwright.volumes.box import Shape


class Sums:
    """Slabs in a device's memory. Each exists from its first use until it is taken."""

    def __init__(self, slab: Shape, device: torch.device) -> None:
        self._shape = slab
        self.device = device
        self._slabs: dict[int, Tensor] = {}

    def slab(self, index: int) -> Tensor:
        """Return that slab, to add to in place."""
        if index not in self._slabs:
            self._slabs[index] = torch.zeros(self._shape, device=self.device)
        return self._slabs[index]

    def take(self, index: int) -> Tensor:
        return self._slabs.pop(index)

    def close(self) -> None:
        self._slabs.clear()


class SumsOnDisk(Sums):
    """Slabs in a temporary file. Only the slab in use is mapped, so the others are not resident."""

    def __init__(self, slab: Shape, folder: Path | None) -> None:
        super().__init__(slab, torch.device("cpu"))
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` closes it)
        self._bytes = 4 * math.prod(slab)
        self._offsets: dict[int, int] = {}
        self._free: list[int] = []

    def slab(self, index: int) -> Tensor:
        if index not in self._offsets:
            self._offsets[index] = self._free.pop() if self._free else len(self._offsets) * self._bytes
            self._file.seek(self._offsets[index])
            self._file.write(bytes(self._bytes))  # a full disk raises here. Through the map it would kill the process
            self._file.flush()
        return torch.from_numpy(np.memmap(self._file, np.float32, "r+", self._offsets[index], self._shape))

    def take(self, index: int) -> Tensor:
        slab = self.slab(index).clone()
        self._free.append(self._offsets.pop(index))
        return slab

    def close(self) -> None:
        self._file.close()
