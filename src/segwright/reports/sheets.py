"""Scores as CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from segwright.metrics.object_scores import TITLES
from segwright.metrics.scores import Scores
from segwright.reports import finding_tables
from segwright.reports.caveats import scope_of
from segwright.reports.finding_tables import CASE_COLUMNS
from segwright.storage.atomic import atomic_write

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + cell if cell.startswith(_FORMULA) or cell.lstrip().startswith(_FORMULA) else cell


def write_cases(path: Path, scores: Scores) -> None:
    """With a byte-order mark, without which Excel misreads accents. Any caveats stand in each row, as its `scope`."""
    header, *rows = (_finding_rows if "headline" in scores else _mask_rows)(scores)
    if scope := scope_of(scores):
        header = [*header, "scope"]
        rows = [[*row, scope] for row in rows]
    with atomic_write(path) as aside, aside.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows(
            [as_text(c) if isinstance(c, str) else f"{c:.6g}" if isinstance(c, float) else c for c in row]
            for row in (header, *rows)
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
    titles += ["other_dice"] if others else []
    titles += [f"tolerance_{scores['unit']}"] if "tolerance" in scores else []
    titles += ["drawn_share"] if "drawn_share" in scores else []
    yield ["case", "class", *titles]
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
            cells += [case["tolerance"]] if "tolerance" in scores else []
            cells += [case.get("drawn_share", 1)] if "drawn_share" in scores else []
            yield [name, title, *cells]
