"""Build a report page from generic blocks, and write it as one HTML file that loads nothing from elsewhere.

All text is escaped. Markup comes only from `bold`, `code`, `faint`, `chip` and `bar`, whose results can be joined to
plain text with `+`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from segwright.reports import curves
from segwright.reports.cell_diagrams import Diagram
from segwright.reports.drawing import ERRORS
from segwright.reports.overlays import View
from segwright.storage.atomic import write_text
from segwright.storage.paths import strip_folders

_PRIVATE = '<meta name="privacy" content="no cases">'
bold = Markup("<b>{}</b>").format
code = Markup("<code>{}</code>").format
faint = Markup('<span class="faint">{}</span>').format
chip = Markup('<i class="chip" style="background: {}"></i>').format  # a small square of a CSS colour
_LOADER = jinja2.PackageLoader("segwright.reports", "assets")
_TEMPLATES = jinja2.Environment(
    loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters["kind"] = lambda block: type(block).__name__
_TEMPLATES.globals |= {"width": curves.WIDTH, "height": curves.HEIGHT, "chip": chip, "errors": ERRORS}


class Text(NamedTuple):
    """A paragraph. Its style is empty, `headline` or `faint`."""

    content: str
    style: str = ""


class Table(NamedTuple):
    """Rows of text under a header, which may be empty."""

    id: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    sortable: bool = False
    style: str = "scroll"  # `scroll` limits the height, and `words` aligns all cells to the left


class Scatter(NamedTuple):
    """A plot of predicted against true values, with the diagonal on which they agree."""

    points: Sequence[tuple[float, float]]


class Figure(NamedTuple):
    """An image as a data URL, or some paragraphs, under a title."""

    title: str
    url: str = ""
    texts: Sequence[Text] = ()


class MaskViewer(NamedTuple):
    """The slices of some cases, with true outlines, predicted outlines and errors that can be switched off."""

    cases: Sequence[tuple[str, Sequence[View]]]  # the title of each case, and its views
    noun: str  # what one colour stands for: `class` or `object`


class Row(NamedTuple):
    """Blocks side by side, as far as they fit."""

    blocks: Sequence["Block"]


Block = Text | Table | curves.Chart | Scatter | Diagram | Figure | MaskViewer | Row


class Section(NamedTuple):
    """Blocks under a heading. A section without blocks is not shown."""

    blocks: Sequence[Block]
    title: str = ""
    id: str = ""


@dataclass(kw_only=True)
class Page:
    """The contents of a report, from top to bottom."""

    title: str
    summary: list[Block]
    warnings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    facts: Mapping[str, str]  # what is needed to reproduce the result, such as the command and the versions
    private: bool = False  # marks the file as free of case names and images. The caller must omit them


def write_page(path: Path, page: Page) -> None:
    """Write the page, unless the file is up to date. Reports get shared, so warnings and facts lose any folders."""
    facts = {name: strip_folders(text) for name, text in page.facts.items()}
    page = replace(page, warnings=list(map(strip_folders, page.warnings)), facts=facts)
    html = render_template("page.html", page=page)
    html = html.encode(errors="replace").decode()  # a file name may not be valid Unicode
    if _read(path) != html:
        write_text(path, html)


def render_template(name: str, **values: object) -> str:
    """Return one of the assets, filled in. All text is escaped."""
    return _TEMPLATES.get_template(name).render(**values)


def is_private(path: Path) -> bool:
    """Return whether the file is a page that was written as private."""
    return _PRIVATE in _read(path)[:1000]


def bar(span: Sequence[float] | None, tick: float | None = None) -> Markup:
    """Return a scale from 0 to 1, with a shaded span and a tick."""
    parts = Markup()
    if span:
        parts += Markup('<i style="left: {:.1%}; right: {:.1%}"></i>').format(span[0], 1 - span[1])
    if tick is not None:
        parts += Markup('<b style="left: {:.1%}"></b>').format(tick)
    return Markup('<div class="scale">{}</div>').format(parts)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
