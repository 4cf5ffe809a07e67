"""A searched network's cells as diagrams: the inputs on the left, the nodes in a row, and an arc for each edge."""

from dataclasses import dataclass

from segwright.networks.cells import Cells

_INPUTS = {"down": ("older", "previous"), "up": ("skip", "coarser")}
_GAP, _LEFT, _MIDDLE, _RISE = 130, 40, 100, 22


@dataclass(frozen=True)
class Diagram:
    title: str
    size: tuple[int, int]
    nodes: list[tuple[float, float, str]]
    edges: list[tuple[str, float, float, str]]
    """SVG's path, and the place and the text of its label."""


def diagrams(cells: Cells) -> list[Diagram]:
    found = []
    for cell, nodes in ((cell, nodes) for cell, nodes in cells if nodes):
        places = [(_LEFT, _MIDDLE - 40), (_LEFT, _MIDDLE + 40)]
        places += [(_LEFT + _GAP * (1 + index), _MIDDLE) for index in range(len(nodes))]
        edges = []
        for index, node in enumerate(nodes):
            for name, source in node:
                (x0, y0), (x1, y1) = places[source], places[index + 2]
                bend = (1 if source % 2 else -1) * _RISE * min((x1 - x0) / _GAP - 1, 3)  # past the nodes between
                x, y = (x0 + x1) / 2, (y0 + y1) / 2
                edges.append((f"M{x0} {y0}Q{x} {y + 2 * bend} {x1} {y1}", x, y + bend - 5, name))
        names = [*_INPUTS[cell], *map(str, range(2, len(places)))]
        shown = [(float(x), float(y), name) for (x, y), name in zip(places, names, strict=True)]
        found.append(Diagram(f"{cell.capitalize()} cell", (places[-1][0] + _LEFT, 2 * _MIDDLE), shown, edges))
    return found
