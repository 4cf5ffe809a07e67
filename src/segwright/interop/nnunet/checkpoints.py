"""Read nnU-Net's checkpoints without executing code, and rename their weights for Segwright's U-Net."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.errors import InputError
from segwright.networks.unet import UNetConfig

_SCALAR = np.float32(0).__reduce__()[0]
_ARRAY = np.zeros(0).__reduce__()[0]
_NUMBER_TYPES = (np.float16, np.float32, np.float64, np.int32, np.int64, np.bool_)
# The training log contains NumPy scalars and arrays, which NumPy 1 pickled under another module name.
_SAFE_GLOBALS: list[Any] = [_SCALAR, (_SCALAR, "numpy.core.multiarray.scalar"), np.dtype]
_SAFE_GLOBALS += [_ARRAY, (_ARRAY, "numpy.core.multiarray._reconstruct"), np.ndarray]
_SAFE_GLOBALS += [type(np.dtype(kind)) for kind in _NUMBER_TYPES]


@dataclass(frozen=True)
class NnUNetCheckpoint:
    """What prediction needs from one of nnU-Net's `.pth` files."""

    trainer: str
    configuration: str
    mirror_axes: tuple[int, ...]
    weights: Mapping[str, Tensor]
    """The weights under nnU-Net's names. They are memory-mapped, and take memory only when they are read."""


def read_nnunet_checkpoint(path: Path) -> NnUNetCheckpoint:
    """Read a `.pth` file. Refuse a file whose loading would execute code."""
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            stored = torch.load(path, "cpu", weights_only=True, mmap=True)
        return NnUNetCheckpoint(
            str(stored.get("trainer_name", "unknown")),
            str(stored["init_args"]["configuration"]),
            tuple(map(int, stored.get("inference_allowed_mirroring_axes") or ())),
            dict(stored["network_weights"]),
        )
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can raise many types of error
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        if refused:
            raise InputError(
                f"{path}: asks to run {refused[1]}, and loading a model never executes code. "
                "If you trust the file, save it again with tensors and plain values only."
            ) from error
        raise InputError(f"{path}: is damaged, or is not a checkpoint of nnU-Net v2. Copy it again.") from error


def rename_weights(weights: Mapping[str, Tensor], config: UNetConfig) -> dict[str, Tensor]:
    """Return the weights under Segwright's names, without aliases. Unknown names stay, so that loading them fails."""
    deepest = len(config.decoder_blocks) - 1  # nnU-Net numbers its decoder stages from the deepest
    rules: list[tuple[str, Any]] = [
        (r"^encoder\.stem\.convs\.0\.", "encoder.0.0."),
        (r"^encoder\.stages\.(\d+)\.0\.convs\.", r"encoder.\1."),
        (r"^encoder\.stages\.(\d+)\.blocks\.(\d+)", lambda m: f"encoder.{m[1]}.{int(m[2]) + (m[1] == '0')}"),
        (r"^decoder\.stages\.(\d+)\.convs", lambda m: f"decoder.{deepest - int(m[1])}"),
        (r"^decoder\.transpconvs\.(\d+)", lambda m: f"up.{deepest - int(m[1])}"),
        (r"^decoder\.seg_layers\.(\d+)", lambda m: f"side_head.{deepest - int(m[1]) - 1}"),
        (r"^side_head\.-1\.", "head."),
        (r"\.conv1\.", ".first."),
        (r"\.conv2\.", ".second."),
        (r"\.skip\.", ".shortcut."),
    ]
    result = {}
    for name, tensor in weights.items():
        name = re.sub(r"^(module\.|_orig_mod\.)+", "", name)
        if not name.startswith("decoder.encoder.") and ".all_modules." not in name:
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            result[name] = tensor
    return result
