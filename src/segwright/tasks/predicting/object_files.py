"""The table of a prediction's objects, with a checksum that tells whether it was edited."""

import csv
import hashlib
import math
from collections.abc import Iterable
from pathlib import Path

from segwright.storage.atomic import replacing, write_text
from segwright.storage.text import read_text
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume


def write_objects(path: Path, sums: Iterable[Array], grid: Volume) -> None:
    """`sums` are `moments` of the objects 1, 2 and so on, in any number of parts. `grid`'s axes run (z, y, x)."""
    dims, (unit, scale) = len(grid.shape), ("mm", 1) if min(grid.spacing) > 0.02 else ("um", 1000)
    sizes = [math.prod(grid.spacing) * scale**dims] * (grid.unit == "mm")
    with replacing(path) as aside:
        with aside.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "voxels", *(f"size_{unit}{dims}" for _ in sizes), *"zyx"[-dims:]])
            for number, (voxels, *totals) in enumerate((row for part in sums for row in part.tolist()), 1):
                centre = (f"{total / voxels:.2f}" for total in totals)
                writer.writerow([number, int(voxels), *(f"{voxels * size:.6g}" for size in sizes), *centre])
        # The old table's too, since a command may be killed between the two files.
        write_text(_checksums_of(path), " ".join(_checksum(each) for each in (aside, path) if each.exists()))


def is_object_table(path: Path) -> bool:
    """As it was written."""
    return _checksums_of(path).exists() and _checksum(path) in read_text(_checksums_of(path)).split()


def _checksums_of(table: Path) -> Path:
    return table.parent / ".checksums" / table.stem


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
