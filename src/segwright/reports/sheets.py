"""Tables as CSV: scores, confidences and objects."""

import csv
import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from segwright.errors import InputError
from segwright.metrics.object_scores import TITLES
from segwright.metrics.scores import Scores
from segwright.reports import finding_tables
from segwright.reports.finding_tables import CASE_COLUMNS
from segwright.storage.atomic import replacing, write_text
from segwright.storage.text import read_text
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_MASK_COLUMNS = "class,dice,iou,[a-z0-9_,]*_ml(,true_objects,[a-z0-9_,]*,voi_merge)?(,other_dice)?"
MARK = f"case,({'|'.join([_MASK_COLUMNS, *map(','.join, CASE_COLUMNS.values())])})\r?\n"
"""The header, with no column of the user's."""

_CONFIDENCE = ["case", "confidence"]
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + cell if cell.startswith(_FORMULA) or cell.lstrip().startswith(_FORMULA) else cell


def write_cases(path: Path, scores: Scores) -> None:
    """With a byte-order mark, without which Excel misreads accents."""
    with replacing(path) as aside, aside.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows(
            [as_text(c) if isinstance(c, str) else f"{c:.6g}" if isinstance(c, float) else c for c in row]
            for row in (_finding_rows if "headline" in scores else _mask_rows)(scores)
        )


def _finding_rows(scores: Scores) -> Iterator[list[Any]]:
    yield ["case", *CASE_COLUMNS[scores["task"]]]
    yield from ([name, *finding_tables.cells(scores, name)] for name in scores["cases"])


def _mask_rows(scores: Scores) -> Iterator[list[Any]]:
    """Volumes are blank for 2D or unknown voxels."""
    metrics = list(scores["mean"]) or ["dice", "iou"]
    others = scores["comparison"]["other"]["cases"] if "comparison" in scores else None
    titles = [f"hd95_{scores['unit']}" if metric == "hd95" else metric for metric in metrics]
    titles += ["true_voxels", "predicted_voxels", "true_ml", "predicted_ml"]
    titles += ["true_objects", "predicted_objects", *TITLES] if "objects" in scores else []
    yield ["case", "class", *titles, *["other_dice"] * bool(others)]
    for name, case in scores["cases"].items():
        for title, row in case["classes"].items():
            voxels = [row["true_voxels"], row["predicted_voxels"]]
            cells = [
                *(row[m] for m in metrics),
                *voxels,
                *(case.get("voxel_ml") and n * case["voxel_ml"] for n in voxels),
            ]
            cells += [case["objects"][key] for key in ("true", "predicted", *TITLES)] if "objects" in case else []
            cells += [others[name]["classes"].get(title, {}).get("dice")] if others else []
            yield [name, title, *cells]


def read_confidences(path: Path) -> dict[str, float]:
    """Those that earlier commands wrote to the same folder. Any other file there is refused, not replaced."""
    if not path.exists():
        return {}
    header, *rows = list(csv.reader(read_text(path).splitlines())) or [_CONFIDENCE]
    with suppress(ValueError):
        if header == _CONFIDENCE:
            return {name: float(value) for name, value in rows}
    raise InputError(f"{path}: was edited, and would be overwritten. Rename it, or give another folder to -o.")


def write_confidences(path: Path, confidences: dict[str, float]) -> None:
    """The least sure first."""
    with replacing(path) as aside, aside.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        ranked = sorted(confidences.items(), key=lambda item: item[::-1])
        csv.writer(file).writerows([_CONFIDENCE, *((name, f"{value:.4f}") for name, value in ranked)])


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
