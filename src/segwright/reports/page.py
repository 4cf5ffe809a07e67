"""`report.html`: one file that loads nothing from elsewhere. The template escapes all text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2

from segwright.metrics.object_scores import TITLES, goodness
from segwright.metrics.scores import Scores, mean_dice
from segwright.networks.cells import Cells
from segwright.reports import curves
from segwright.reports.caveats import caveats_of, scope_of
from segwright.reports.cell_diagrams import draw_cells as diagrams
from segwright.reports.finding_page import Draw, finding_parts
from segwright.reports.finding_tables import number
from segwright.reports.palette import ERRORS, Legend
from segwright.reports.tables import metric_title, score_notes, verdict_of_comparison
from segwright.reports.views import views
from segwright.storage.atomic import write_text
from segwright.storage.paths import without_folders
from segwright.volumes.volume import Volume

_PRIVATE = '<meta name="privacy" content="no cases">'
_MOST_CLASS_COLUMNS = 10
_FOLLOWED = {
    "semantic": "Dice on a few fixed patches. It follows the training, but is not the Dice of whole cases",
    "count": "the Dice of the mask on a few fixed patches. It follows the training, but is not the count's error",
    "detect": "the Dice of the boxes' centres on a few fixed patches. It follows the training, but is not mAP",
    "classify": "the mean F1 of the classes on a few fixed batches",
}

ReadCase = Callable[[str], tuple[Volume | None, Volume, Volume] | None]
"""From a case's name to its image if there is one, its truth and its prediction, on one grid. None if they are gone."""


@dataclass(frozen=True, kw_only=True)
class Training:
    history: curves.History
    plan: Sequence[tuple[str, str, str]]
    """Each setting, its value and its reason."""
    seconds: Mapping[str, float]
    on_training_cases: bool
    on_drawn_voxels: bool = False
    """Whether the labels have an ignore value."""
    task: str = "semantic"
    cells: Cells = field(default_factory=Cells)


@dataclass(frozen=True, kw_only=True)
class Contents:
    title: str
    scores: Scores | None
    """None if the run did not finish."""
    basis: str
    """Which cases were scored."""
    legend: Legend
    warnings: Sequence[str]
    facts: Mapping[str, str] = field(default_factory=dict)
    """What it takes to repeat the result."""
    training: Training | None = None
    private: bool = False
    """Leaves out the cases' names and pictures. The other text must hold none."""


def write_report(
    path: Path, contents: Contents, read_case: ReadCase = lambda _: None, draw: Draw = lambda _: None
) -> None:
    """The pictures of masks come from `read_case`, and those of counts, boxes and classes from `draw`."""
    contents = _without_folders(contents)
    scores, training, found = contents.scores, contents.training, None
    caveats = caveats_of(scores) if scores else []
    scope = scope_of(scores) if scores else ""
    contents = replace(contents, warnings=[*(c.text for c in caveats if c.is_warning), *contents.warnings])
    if scores and "headline" in scores:
        found, scores = finding_parts(scores, draw, private=contents.private), None
    cases = _case_rows(scores, contents.private) if scores else []
    objects = scores and scores.get("objects")
    page = rendered(
        "report.html",
        **vars(contents) | {"scores": scores},
        found=found,
        scope=scope,
        caveats=[caveat.text for caveat in caveats if not caveat.is_warning],
        metric_title=metric_title,
        followed=training and _FOLLOWED.get(training.task, _FOLLOWED["semantic"]),
        notes=score_notes(scores) if scores else [],
        comparison=scores and scores.get("comparison"),
        verdict_of_comparison=verdict_of_comparison,
        cases=cases,
        counted=len(found["cases"]) - 1 if found else sum(case["dice"] is not None for case in cases),
        size=_size_unit(cases),
        columns=list(scores["classes"]) if scores and 1 < len(scores["classes"]) <= _MOST_CLASS_COLUMNS else [],
        shown=[] if contents.private else _shown(cases, contents.legend, read_case),
        errors={name.replace("class", "object" if objects else "class"): colour for name, colour in ERRORS.items()},
        objects=objects,
        titles=TITLES,
        events=[text for line in (training.history if training else ()) for text in line.get("events", ())],
        diagrams=diagrams(training.cells) if training else [],
        outlook=training and curves.outlook(training.history),
        charts=curves.charts(training.history, contents.legend.colours, drawn=training.on_drawn_voxels)
        if training
        else [],
    )
    if not path.is_file() or path.read_text(encoding="utf-8", errors="replace") != page:
        write_text(path, page)


def _without_folders(contents: Contents) -> Contents:
    """A report is passed on, so it must not tell where its data lies."""
    training = contents.training
    if training:
        plan = [(key, without_folders(value), without_folders(reason)) for key, value, reason in training.plan]
        training = replace(training, plan=plan)
    return replace(
        contents,
        basis=without_folders(contents.basis),
        warnings=[without_folders(warning) for warning in contents.warnings],
        facts={name: without_folders(text) for name, text in contents.facts.items()},
        training=training,
    )


def rendered(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("segwright.reports", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["score"] = number
    environment.globals |= {"width": curves.WIDTH, "height": curves.HEIGHT}
    return (
        environment.get_template(template).render(values).encode(errors="replace").decode()
    )  # a name may be no valid text


def is_private(path: Path) -> bool:
    return path.is_file() and _PRIVATE in path.read_text(encoding="utf-8", errors="replace")[:1000]


def _case_rows(scores: Scores, private: bool) -> list[dict[str, Any]]:
    """The worst first. Cases with nothing to score come last."""
    rows = []
    for name, case in scores["cases"].items():
        held = {key: row for key, row in case["classes"].items() if row["dice"] is not None}
        distances = [row["hd95"] for row in held.values() if row.get("hd95") is not None]
        rows.append(
            {
                "name": name,
                "dice": mean_dice(case),
                "objects": case.get("objects"),
                "rank": goodness(case["objects"], scores["objects"]["headline"])
                if "objects" in case
                else mean_dice(case),
                "classes": case["classes"],
                "weakest": min(held, key=lambda key: held[key]["dice"], default=""),
                "hd95": sum(distances) / len(distances) if distances and len(distances) == len(held) else None,
                "voxel_ml": case.get("voxel_ml"),
                "gap": scores["comparison"]["cases"][name] if "comparison" in scores else None,
            }
        )
    rows.sort(key=lambda row: 2 if row["rank"] is None else row["rank"])
    return [row | {"name": f"case {number}"} for number, row in enumerate(rows, 1)] if private else rows


def _size_unit(cases: Sequence[dict[str, Any]]) -> tuple[str, float | None]:
    """The name of the unit for volumes, and how many of it make a mL. Without a voxel size, voxels."""
    if not cases or not all(case["voxel_ml"] for case in cases):
        return "voxels", None
    return ("mL", 1) if cases[0]["voxel_ml"] > 1e-7 else ("\u00b5m\u00b3", 1e12)


def _shown(cases: Sequence[dict[str, Any]], legend: Legend, read_case: ReadCase) -> list[dict[str, Any]]:
    ranked = [case for case in cases if case["dice"] is not None] or cases[:1]
    roles = {(len(ranked) - 1) // 2: "Median case", len(ranked) - 1: "Best case", 0: "Worst case"} if ranked else {}
    roles = {0: "The one case"} if len(ranked) == 1 else roles
    return [
        ranked[place]
        | {"role": role, "views": views(*volumes, legend), "channels": volumes[0].channels if volumes[0] else 1}
        for place, role in sorted(roles.items())
        if (volumes := read_case(ranked[place]["name"]))
    ]
