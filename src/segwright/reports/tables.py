"""Format numbers and tables as plain text."""

from collections.abc import Sequence

from markupsafe import Markup


def format_number(value: float | None, form: str = ".3f") -> str:
    """Return the number in that format, or a dash for None."""
    return "-" if value is None else format(value, form)


def format_interval(ends: Sequence[float] | None, form: str = ".3f") -> str:
    """Return an interval as `LOW to HIGH`, or a dash for None."""
    return f"{ends[0]:{form}} to {ends[1]:{form}}" if ends else "-"


def format_table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Return the rows as lines of text, with the first `text_columns` aligned left and the others right."""
    rows = [[cell.striptags() if isinstance(cell, Markup) else cell for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
