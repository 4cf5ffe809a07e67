"""Cut crops from preprocessed cases. On a GPU, the cases stay there for as long as they fit."""

from collections.abc import Sequence
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from segwright.sampling.batch import to_device
from segwright.volumes.box import Array, Box
from segwright.volumes.volume import Volume


class Crops:
    """Reads boxes of volumes onto a device. The values are the same wherever a volume is kept."""

    def __init__(self, device: torch.device, spare_bytes: int = 0) -> None:
        self.device = device
        self._resident: dict[Volume, Tensor] = {}
        self._free_bytes = spare_bytes
        self._lock = Lock()

    def read(self, volumes: Sequence[Volume], boxes: Sequence[Box], fill: int) -> Tensor:
        """Return a box of each volume, shaped (samples, channels, *box), with `fill` beyond the volume."""
        shape = (len(volumes), volumes[0].channels, *boxes[0].shape)
        if not all(map(self._keep_on_device, volumes)):
            host: Array = np.full(shape, fill, volumes[0].voxels.dtype)
            for crop, volume, box in zip(host, volumes, boxes, strict=True):
                inside = box.clipped(volume.shape)
                crop[:, *inside.within(box).slices] = volume.read(inside)
            return to_device(host, self.device)
        crops = self._resident[volumes[0]].new_full(shape, fill)
        for sample, (volume, box) in enumerate(zip(volumes, boxes, strict=True)):
            inside = box.clipped(volume.shape)
            crops[sample][:, *inside.within(box).slices] = self._resident[volume][:, *inside.slices]
        return crops

    def _keep_on_device(self, volume: Volume) -> bool:
        """Return whether the volume is on the device, after copying it there if there is room."""
        with self._lock:
            if self._free_bytes and volume not in self._resident:
                size = int(np.prod(volume.voxels.shape)) * volume.voxels.dtype.itemsize
                if size <= self._free_bytes:
                    self._resident[volume] = to_device(np.array(volume.read(Box.of(volume.shape))), self.device)
                    self._free_bytes -= size
            return volume in self._resident
