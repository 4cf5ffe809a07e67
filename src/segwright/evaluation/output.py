"""Show any task's scores, with their caveats: as text for the terminal, as a CSV file, and as a report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segwright.evaluation.caveats import find_caveats, format_scope
from segwright.evaluation.evaluator import Evaluation, Evaluator, find_evaluator
from segwright.metrics.scores import Scores
from segwright.reports.csv_files import write_csv
from segwright.reports.page import Block, Page, Section, Table, Text, bold
from segwright.reports.tables import format_interval, format_number

_FEW_CASES = 10


def format_scores(scores: Scores) -> str:
    """Return the tables of means, and last the caveats."""
    caveats = [f"Warning: {caveat.text}" if caveat.is_warning else caveat.text for caveat in find_caveats(scores)]
    return "\n".join([find_evaluator(scores.get("task")).format_summary(scores), *caveats])


def format_cases(scores: Scores) -> str:
    """Return a table of each case's scores."""
    return find_evaluator(scores.get("task")).format_cases(scores)


def format_heading(scores: Scores) -> str:
    """Return the line that introduces a run's scores."""
    scope = format_scope(scores)
    return f"Scores on {len(scores['cases'])} whole case(s) ({scores['split']})" + (f" [{scope}]:" if scope else ":")


def write_cases(path: Path, scores: Scores) -> None:
    """Write each case's scores as CSV. Any caveats stand in each row, as its `scope`."""
    scope = format_scope(scores)
    header, *rows = find_evaluator(scores.get("task")).csv_rows(scores)
    write_csv(path, [[*header, "scope"], *([*row, scope] for row in rows)] if scope else [header, *rows])


def add_scores(page: Page, evaluation: Evaluation, outlook: Sequence[Section] = ()) -> Page:
    """Return the page with the headline, tables, pictures and cases before its own sections.

    `outlook` goes between the tables and the pictures. A private page gets no pictures, and numbers for case names.
    """
    scores, legend, _ = evaluation
    evaluator = find_evaluator(scores.get("task"))
    ranked = evaluator.rank_cases(scores)
    caveats = find_caveats(scores)
    summary = [*_headline(evaluator, scores, len(ranked)), *page.summary]
    summary += [Text(caveat.text) for caveat in caveats if not caveat.is_warning]
    if len(ranked) < _FEW_CASES:
        narrow = ", and its interval too narrow" if evaluator.headline(scores)[2] else ""
        summary.append(Text(f"With so few cases the score is rough{narrow}."))
    header, *rows = evaluator.case_rows(scores, dict.fromkeys([*ranked, *scores["cases"]]))
    if page.private:
        rows = [[f"case {number}", *row[1:]] for number, row in enumerate(rows, 1)]
        pictures = Section([Text("This page is private: it holds no case names, paths or images.", "faint")])
    else:
        pictures = Section(evaluator.picture_blocks(evaluation), "What it gets right and wrong", "pictures")
    sections = [
        *evaluator.summary_sections(scores, legend),
        *outlook,
        pictures,
        Section([Table("cases", header, rows, sortable=True)], "Cases, the worst first"),
        *page.sections,
    ]
    warnings = [*(caveat.text for caveat in caveats if caveat.is_warning), *page.warnings]
    return replace(page, summary=summary, warnings=warnings, sections=sections)


def _headline(evaluator: Evaluator, scores: Scores, scored: int) -> list[Block]:
    title, value, interval = evaluator.headline(scores)
    text = bold(f"{title}{':' if title[-1].isdigit() else ''} {format_number(value)}")
    if interval:
        text += f" (95% interval {format_interval(interval)})"
    text += " on 1 case" if scored == 1 else f" on {scored} cases"
    scope = format_scope(scores)
    if scope:
        text += " " + bold(f"({scope})")
    blocks: list[Block] = [Text(text + ".", "headline")]
    if scored < len(scores["cases"]):
        blocks.append(
            Text(f"In {len(scores['cases']) - scored} more, there was nothing to find, and nothing was found.")
        )
    return blocks
