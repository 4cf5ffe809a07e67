"""The sections of a report that tell how a run trained."""

from collections.abc import Iterable

from segwright.networks.structure import Cells
from segwright.reports import curves
from segwright.reports.cell_diagrams import draw_cells
from segwright.reports.history import seconds_by_part
from segwright.reports.page import Block, Bullets, Row, Section, Table, Text, bar, bold, code
from segwright.storage.paths import strip_folders


def outlook_section(history: curves.History, note: str, *, on_training_cases: bool) -> Section:
    """Return the section on whether more time would help. `note` says what the validation curve shows."""
    if curves.series(history, "validation", "loss") and not curves.series(history, "validation", "pseudo_dice"):
        return Section([])  # a task without classes has no curve of a known scale
    answer, grounds = curves.outlook(history)
    if on_training_cases:
        grounds += " That curve comes from training cases, so it cannot show overfitting."
    return Section([Text(bold(answer) + f" {grounds}"), Text(note, "faint")], "Would more time help?", "outlook")


def structure_section(history: curves.History, cells: Cells) -> Section:
    """Return the section on how the network grew, or on the cells that a search found."""
    events = [text for line in history for text in line.get("events", ())]
    blocks: list[Block] = [Bullets(events)] if events else []
    diagrams = draw_cells(cells)
    if diagrams:
        note = "Each numbered node sums the edges that reach it from the left. A cell puts out all, side by side."
        blocks += [Row(diagrams), Text(note, "faint")]
    return Section(blocks, "How the network changed", "structure")


def curve_section(charts: Iterable[curves.Chart | None]) -> Section:
    """Return the section that shows those of the charts that have lines."""
    drawn = list(filter(None, charts))
    return Section([Row(drawn)] if drawn else [], "Curves, by step", "curves")


def plan_section(rows: Iterable[tuple[str, str, str]]) -> Section:
    """Return the table of each setting, its value and its reason."""
    cells = [[key, code(strip_folders(value)), strip_folders(reason)] for key, value, reason in rows]
    return Section([Table("", ["Setting", "Value", "Reason"], cells, style="words")], "The plan, and why", "plan")


def time_section(history: curves.History, total: float) -> Section:
    """Return the table of where a run's seconds went. For a run that is not finished, give a `total` of 0."""
    parts = seconds_by_part(history, total)
    whole = sum(parts.values()) or 1
    rows = [[name, f"{part:,.1f} s", f"{part / whole:.0%}", bar((0, part / whole))] for name, part in parts.items()]
    return Section([Table("", [], rows)] if rows else [], "Where the time went", "time")
