"""Lay out diagrams of a searched network's cells, for SVG."""

from typing import NamedTuple

from segwright.networks.structure import Cells

_INPUT_NAMES = {"down": ("older", "previous"), "up": ("skip", "coarser")}
_NODE_GAP = 130  # pixels
_MARGIN = 40
_CENTRE_Y = 100
_BEND = 22


class Diagram(NamedTuple):
    """One cell, laid out for SVG."""

    title: str
    size: tuple[int, int]
    nodes: list[tuple[float, float, str]]
    edges: list[tuple[str, float, float, str]]  # each edge's SVG path, and its label's x, y and text


def draw_cells(cells: Cells) -> list[Diagram]:
    """Return a diagram of each cell that has nodes: inputs on the left, nodes in a row, and an arc for each edge."""
    diagrams = []
    for cell, inputs in cells:
        if not inputs:
            continue
        first, second = _INPUT_NAMES[cell]
        nodes: list[tuple[float, float, str]] = [(_MARGIN, _CENTRE_Y - 40, first), (_MARGIN, _CENTRE_Y + 40, second)]
        edges = []
        for index, node in enumerate(inputs, 1):
            x1 = _MARGIN + _NODE_GAP * index
            nodes.append((x1, _CENTRE_Y, str(index + 1)))
            for name, source in node:
                x0, y0, _ = nodes[source]
                bend = (1 if source % 2 else -1) * _BEND * min((x1 - x0) / _NODE_GAP - 1, 3)  # past the nodes between
                x = (x0 + x1) / 2
                y = (y0 + _CENTRE_Y) / 2
                edges.append((f"M{x0} {y0}Q{x} {y + 2 * bend} {x1} {_CENTRE_Y}", x, y + bend - 5, name))
        diagrams.append(Diagram(f"{cell.capitalize()} cell", (x1 + _MARGIN, 2 * _CENTRE_Y), nodes, edges))
    return diagrams
