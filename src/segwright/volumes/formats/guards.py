"""The checks that every reader shares: errors that name the file, and limits on what a header may declare."""

import logging
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from segwright.errors import InputError, format_shape
from segwright.volumes.base import DecodedOnce, LazyVoxels, Voxels
from segwright.volumes.box import Array, Box, Shape

MAX_CHANNELS = 4096
MAX_VALUES = 2**33  # the limit for a single read, summed over all channels
MAX_GZIP_RATIO = 1100  # gzip cannot pack more than 1032 bytes into one
MAX_LZW_RATIO = 3000  # a code of 12 bits stands for 4,096 bytes at most
MAX_RATIO = 100_000  # for any codec: Zstandard packs about 32,000 zeros into a byte
_LARGE_ARRAY_VALUES = 2**28
CUT_SHORT = "It is cut short, or its header is damaged. Copy or export it again."


@contextmanager
def wrap_errors(path: Path) -> Iterator[None]:
    """Turn any failure in the block into an `InputError` that begins with the path."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(path)):  # the message already names a slice in this folder
            raise
        raise InputError(f"{path}: {error}") from error
    except ImportError:
        raise
    except MemoryError as error:
        raise InputError(f"{path}: does not fit in the free memory. Check its header, or cut it in parts.") from error
    except Exception as error:  # each decoder has its own ways to fail on a damaged file
        raise InputError(f"{path}: cannot be read ({describe_error(error)}). Copy or export it again.") from error


@contextmanager
def capture_log(logger: logging.Logger, pattern: str) -> Iterator[list[logging.LogRecord]]:
    """Yield a list that receives this thread's log records that match the pattern. They are not shown."""
    records = []
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        if record.thread != thread or not re.search(pattern, record.getMessage()):
            return True
        records.append(record)
        return False

    logger.addFilter(passes)
    try:
        yield records
    finally:
        logger.removeFilter(passes)


def describe_error(error: Exception) -> str:
    """Return the last line of an error's message, without the source file and address that ITK puts first."""
    return re.sub(r".*\(0x[0-9a-f]+\): ", "", (str(error).strip() or type(error).__name__).splitlines()[-1])[-200:]


def require_file_size(shape: Shape, needed: float, size: int, packing: float) -> None:
    """Refuse `size` bytes that cannot expand to `needed` at compression ratio `packing`, before memory is filled."""
    if needed > size * packing:
        raise InputError(f"declares {format_shape(shape)} voxels, but its {size:,} bytes cannot hold them. {CUT_SHORT}")


def require_chunks(array: Any, chunks: Shape | None, sizes: Iterable[int], *, label: bool) -> None:
    """Refuse a large array whose stored data (`sizes`, in bytes) is too small for even one chunk."""
    if math.prod(array.shape) <= _LARGE_ARRAY_VALUES:
        return
    needed = math.prod(map(min, chunks or array.shape, array.shape)) * array.dtype.itemsize
    stored = 0
    for size in sizes:
        stored += size
        if stored * MAX_RATIO >= needed:
            return
    if stored or not label:  # chunks that were never written read as a fill value, so a label may have none
        require_file_size(array.shape, needed, stored, MAX_RATIO)


def chunk_sizes(folder: Path) -> Iterator[int]:
    """Yield the size of each chunk file of a Zarr or N5 array."""
    for root, _, names in os.walk(folder, followlinks=True):
        yield from (Path(root, name).stat().st_size for name in names if name[-1].isdecimal())


def guard_voxels(path: Path, voxels: Voxels) -> LazyVoxels:
    """Return a file's voxels in native byte order. Decoding errors are reported with the path."""
    if voxels.shape[0] > MAX_CHANNELS:
        raise InputError(f"declares {voxels.shape[0]:,} channels, and the limit is {MAX_CHANNELS}. Check its axes.")
    dtype = voxels.dtype.newbyteorder("=")
    if dtype.kind not in "buif":
        raise InputError(f"holds {dtype} values. Export it with one real number a voxel and channel.")
    return LazyVoxels(voxels.shape, dtype, partial(_read_guarded, path, voxels), getattr(voxels, "grain", 1))


def _read_guarded(path: Path, voxels: Voxels, key: tuple[slice, ...]) -> Array:
    values = math.prod(voxels.shape if isinstance(voxels, DecodedOnce) else Box.from_key(key, voxels.shape).shape)
    limit = min(MAX_VALUES, psutil.virtual_memory().total // voxels.dtype.itemsize) if values > 2**27 else MAX_VALUES
    with wrap_errors(path):
        if values > limit:
            size = f"{format_shape(voxels.shape[1:])} voxels in {voxels.shape[0]} channel(s)"
            remedy = "Check its header, or cut it in parts."
            raise InputError(f"declares {size}, and the limit here is {limit:,} values. {remedy}")
        array = voxels[key]
        return array.astype(array.dtype.newbyteorder("="), copy=False)
