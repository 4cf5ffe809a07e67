"""Show any task's scores with their caveats: as text, as a CSV file, and as a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segwright.errors import InputError
from segwright.evaluation.caveats import find_caveats
from segwright.evaluation.evaluator import Evaluation, Evaluator, find_evaluator
from segwright.logs import log
from segwright.metrics.scores import Scores
from segwright.reports.page import Block, Figure, MaskViewer, Page, Row, Section, Table, Text, bold
from segwright.reports.tables import format_interval, format_number, write_csv

_FEW_CASES = 10


def add_caveats(scores: Scores) -> Scores:
    """Return the scores with their `caveats` as text, placed first so that a reader of the JSON sees them."""
    return {"format": None, "caveats": None} | scores | {"caveats": [caveat.text for caveat in find_caveats(scores)]}


def format_scores(scores: Scores) -> str:
    """Return the tables of means, followed by the caveats."""
    caveats = [f"Warning: {caveat.text}" if caveat.is_warning else caveat.text for caveat in find_caveats(scores)]
    return "\n".join([find_evaluator(scores.get("task")).format_summary(scores), *caveats])


def format_heading(scores: Scores) -> str:
    """Return the line that introduces a run's scores."""
    scope = _format_scope(scores)
    return f"Scores on {len(scores['cases'])} whole case(s) ({scores['split']})" + (f" [{scope}]:" if scope else ":")


def write_cases(path: Path, scores: Scores) -> None:
    """Write each case's scores as CSV. Any caveats are repeated in each row's `scope` column."""
    scope = _format_scope(scores)
    rows = find_evaluator(scores.get("task")).csv_rows(scores)
    write_csv(path, [row | {"scope": scope} for row in rows] if scope else rows)


def add_scores(page: Page, evaluation: Evaluation, outlook: Sequence[Section] = ()) -> None:
    """Insert the headline, the caveats, the tables, the pictures and the cases at the top of the page.

    `outlook` goes between the tables and the pictures. A private page gets no pictures, and numbers for case names.
    """
    scores = evaluation.scores
    evaluator = find_evaluator(scores.get("task"))
    ranked = evaluator.rank_cases(scores)
    title, value, interval = evaluator.headline(scores)
    headline = bold(f"{title}{':' if title[-1].isdigit() else ''} {format_number(value)}")
    if interval:
        headline += f" (95% interval {format_interval(interval)})"
    headline += " on 1 case" if len(ranked) == 1 else f" on {len(ranked)} cases"
    if _format_scope(scores):
        headline += " " + bold(f"({_format_scope(scores)})")
    page.summary.insert(0, Text(headline + ".", "headline"))
    unscored = len(scores["cases"]) - len(ranked)
    if unscored:
        page.summary.insert(1, Text(f"In {unscored} more, there was nothing to find, and nothing was found."))
    page.summary += [Text(caveat.text) for caveat in find_caveats(scores) if not caveat.is_warning]
    if len(ranked) < _FEW_CASES:
        narrow = ", and its interval too narrow" if interval else ""
        page.summary.append(Text(f"With so few cases the score is rough{narrow}."))
    page.warnings[:0] = [caveat.text for caveat in find_caveats(scores) if caveat.is_warning]
    header, *rows = evaluator.case_rows(scores, dict.fromkeys([*ranked, *scores["cases"]]))
    if page.private:
        rows = [[f"case {number}", *row[1:]] for number, row in enumerate(rows, 1)]
        pictures = Section([Text("This page is private: it holds no case names, paths or images.", "faint")])
    else:
        pictures = Section(_show_cases(evaluator, evaluation), "What it gets right and wrong", "pictures")
    cases = Section([Table("cases", header, rows, sortable=True)], "Cases, the worst first")
    page.sections[:0] = [*evaluator.summary_sections(scores, evaluation.legend), *outlook, pictures, cases]


def _show_cases(evaluator: Evaluator, evaluation: Evaluation) -> list[Block]:
    scores, legend, load_pair = evaluation
    pictures: list[Any] = []
    for name, caption in evaluator.choose_pictures(scores).items():
        try:
            pair = load_pair(name)
            if pair:
                pictures.append(evaluator.show_case(evaluation, name, caption, pair))
        except InputError as error:  # the user may have changed the files
            log.warning("The report lacks a picture. %s", error)
    if not pictures:
        return []
    noun = "object" if legend.objects else "class"
    return [Row(pictures) if isinstance(pictures[0], Figure) else MaskViewer(pictures, noun)]


def _format_scope(scores: Scores) -> str:
    return "; ".join(caveat.label for caveat in find_caveats(scores))
