"""The table of a prediction's objects."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path

from segwright.storage.origins import Origin, write_with_origin
from segwright.volumes.box import Array
from segwright.volumes.saving import require_replaceable
from segwright.volumes.volume import Volume


def write_objects(path: Path, sums: Iterable[Array], grid: Volume, origin: Origin) -> None:
    """`sums` are `moments` of the objects 1, 2 and so on, in any number of parts. `grid`'s axes run (z, y, x)."""
    dims, (unit, scale) = len(grid.shape), ("mm", 1) if min(grid.spacing) > 0.02 else ("um", 1000)
    sizes = [math.prod(grid.spacing) * scale**dims] * (grid.unit == "mm")
    require_replaceable(path)
    with write_with_origin(path, origin) as aside, aside.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "voxels", *(f"size_{unit}{dims}" for _ in sizes), *"zyx"[-dims:]])
        for number, (voxels, *totals) in enumerate((row for part in sums for row in part.tolist()), 1):
            centre = (f"{total / voxels:.2f}" for total in totals)
            writer.writerow([number, int(voxels), *(f"{voxels * size:.6g}" for size in sizes), *centre])
