"""The file format of checkpoints and models: safetensors, with one JSON record in its metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from segwright.errors import InputError
from segwright.storage.atomic import atomic_write
from segwright.storage.formats import require_format

FORMAT = 1


class DamagedError(InputError):
    """The file is truncated, or is not a safetensors file."""


@dataclass(frozen=True)
class Checkpoint:
    """A JSON record, and tensors named `group/name`. The weights are the group `model`."""

    record: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def group(self, name: str) -> dict[str, Tensor]:
        """Return the tensors named `name/...`, without that prefix."""
        prefix = f"{name}/"
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}

    def write(self, path: Path, *, keep_as: Path | None = None) -> None:
        """Write the checkpoint atomically. The file that is replaced moves to `keep_as`."""
        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in self.tensors.items()}
        metadata = {"segwright": json.dumps({"format": FORMAT, **self.record}, allow_nan=False)}
        with atomic_write(path, sync=True, keep_as=keep_as) as temporary:
            temporary.write_bytes(save(tensors, metadata))


def read_record(path: Path) -> Mapping[str, Any]:
    """Return a checkpoint's record, without reading its tensors."""
    return read_checkpoint(path, with_tensors=False).record


def read_checkpoint(path: Path, *, with_tensors: bool = True) -> Checkpoint:
    """Return the checkpoint in a file, with its tensors on the CPU, or raise `DamagedError`."""
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {})["segwright"])
            # Copied, since a mapped file could not be replaced on Windows.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys() if with_tensors}  # noqa: SIM118
        version = record.pop("format")
    except (SafetensorError, KeyError, ValueError, RecursionError) as error:
        raise DamagedError(f"{path}: is damaged, or is not a Segwright model ({error}).") from error
    require_format(path, version, FORMAT)
    return Checkpoint(record, tensors)


def is_complete_file(path: Path) -> bool:
    """Return whether a safetensors file exists, and is as long as its header declares."""
    try:
        with safe_open(path, "pt"):
            return True
    except (SafetensorError, FileNotFoundError):
        return False
