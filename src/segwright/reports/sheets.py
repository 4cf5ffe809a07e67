"""Scores as CSV: a row for each case and class."""

import csv
from contextlib import suppress
from pathlib import Path

from segwright.errors import InputError
from segwright.metrics.scores import Scores
from segwright.storage.atomic import replacing
from segwright.storage.text import read_text

MARK = "case,class,dice,iou,[a-z0-9_,]*_ml(,other_dice)?\r?\n"
"""The header, with no column of the user's."""

_CONFIDENCE = ["case", "confidence"]
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + cell if cell.startswith(_FORMULA) or cell.lstrip().startswith(_FORMULA) else cell


def write_cases(path: Path, scores: Scores) -> None:
    """With a byte-order mark, without which Excel misreads accents. Volumes are blank for 2D or unknown voxels."""
    metrics = list(scores["mean"]) or ["dice", "iou"]
    others = scores["comparison"]["other"]["cases"] if "comparison" in scores else None
    titles = [f"hd95_{scores['unit']}" if metric == "hd95" else metric for metric in metrics]
    titles += ["true_voxels", "predicted_voxels", "true_ml", "predicted_ml", *["other_dice"] * bool(others)]
    with replacing(path) as aside, aside.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["case", "class", *titles])
        for name, case in scores["cases"].items():
            for title, row in case["classes"].items():
                voxels = [row["true_voxels"], row["predicted_voxels"]]
                cells = [
                    *(row[m] for m in metrics),
                    *voxels,
                    *(case.get("voxel_ml") and n * case["voxel_ml"] for n in voxels),
                ]
                cells += [others[name]["classes"].get(title, {}).get("dice")] if others else []
                writer.writerow(
                    [as_text(name), as_text(title), *(f"{c:.6g}" if isinstance(c, float) else c for c in cells)]
                )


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
