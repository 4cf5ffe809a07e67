"""Lay out diagrams of a searched network's cells, for SVG."""

from typing import NamedTuple

from segwright.networks.structure import Cells

_INPUTS = {"down": ("older", "previous"), "up": ("skip", "coarser")}
_GAP = 130  # pixels
_LEFT = 40
_MIDDLE = 100
_RISE = 22


class Diagram(NamedTuple):
    """One cell, laid out for SVG."""

    title: str
    size: tuple[int, int]
    nodes: list[tuple[float, float, str]]
    edges: list[tuple[str, float, float, str]]  # SVG's path, and the position and the text of its label


def draw_cells(cells: Cells) -> list[Diagram]:
    """Return a diagram of each cell that has nodes: inputs on the left, nodes in a row, and an arc for each edge."""
    diagrams = []
    for cell, inputs in cells:
        if not inputs:
            continue
        first, second = _INPUTS[cell]
        nodes: list[tuple[float, float, str]] = [(_LEFT, _MIDDLE - 40, first), (_LEFT, _MIDDLE + 40, second)]
        edges = []
        for index, node in enumerate(inputs, 1):
            x1 = _LEFT + _GAP * index
            nodes.append((x1, _MIDDLE, str(index + 1)))
            for name, source in node:
                x0, y0, _ = nodes[source]
                bend = (1 if source % 2 else -1) * _RISE * min((x1 - x0) / _GAP - 1, 3)  # past the nodes between
                x = (x0 + x1) / 2
                y = (y0 + _MIDDLE) / 2
                edges.append((f"M{x0} {y0}Q{x} {y + 2 * bend} {x1} {_MIDDLE}", x, y + bend - 5, name))
        diagrams.append(Diagram(f"{cell.capitalize()} cell", (x1 + _LEFT, 2 * _MIDDLE), nodes, edges))
    return diagrams
