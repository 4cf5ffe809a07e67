"""The parts of the report that are particular to counts, boxes and classes."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from segwright.metrics.scores import Scores
from segwright.reports import finding_tables as tables
from segwright.reports.drawing import data_url
from segwright.volumes.box import Array

Draw = Callable[[str], Array | None]
"""From a case's name to its picture, if its files are there."""

_AT_EACH_END = 4  # small pictures


def finding_parts(scores: Scores, draw: Draw, *, private: bool) -> dict[str, Any]:
    names, headline = tables.ranked(scores), scores["headline"]
    header, *rows = tables.by_case(scores, names)
    pairs = [(row["true"], row["predicted"]) for row in scores["cases"].values() if scores["task"] == "count"]
    return {
        "headline": f"{tables.TITLES[headline]} {tables.number(scores['mean'][headline])}",
        "interval": scores["intervals"][headline],
        "tables": {
            name: rows
            for name, rows in (
                ("overall", tables.overall(scores)),
                ("classes", tables.by_class(scores)),
                ("confusion", tables.confusion(scores)),
                ("comparison", tables.compared(scores)),
            )
            if rows
        },
        "notes": tables.notes(scores),
        "cases": [header, *([f"case {n}" if private else row[0], *row[1:]] for n, row in enumerate(rows, 1))],
        "pairs": pairs,
        "most": max([1, *map(max, pairs)]) * 1.05,
        "pictures": [
            (caption, data_url(Image.fromarray(picture), "jpeg", quality=88))
            for name, caption in ({} if private else _captions(scores, names)).items()
            if (picture := draw(name)) is not None
        ],
    }


def _captions(scores: Scores, names: list[str]) -> dict[str, str]:
    if scores["task"] == "classify":
        rows = {name: scores["cases"][name] for name in (*names[:_AT_EACH_END], *names[-_AT_EACH_END:])}
        return {
            name: f"{'Right' if r['true'] == r['predicted'] else 'Wrong'}: {name} is {r['true']}"
            for name, r in rows.items()
        }
    roles = {(len(names) - 1) // 2: "Median", len(names) - 1: "Best", 0: "Worst" if len(names) > 1 else "The one"}
    return {names[place]: f"{role} case: {names[place]}" for place, role in sorted(roles.items())}
