"""The colours of classes and of errors."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from segwright.data.labels.scheme import Structure
from segwright.data.labels.values import COLOUR, index_type, value_name
from segwright.volumes.box import Array

# Okabe and Ito's colours, then three of Paul Tol's: both sets were made for colour-blind readers.
COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#d55e00", "#cc79a7", "#0072b2", "#882255", "#332288", "#117733")
ERRORS = {"missed": "#3d7eff", "extra": "#f0381e", "wrong class": "#fff59d"}
_HUES = 251
_GOLDEN = 0.618034


def rgb(colour: str) -> tuple[int, ...]:
    """Return the red, green and blue of a colour written as #rrggbb."""
    return tuple(bytes.fromhex(colour[1:]))


@dataclass(frozen=True)
class Legend:
    """The colours in which the classes, or the objects, of a mask are drawn."""

    structures: Sequence[Structure]
    colours: dict[str, str]
    """The colour of each class, by its name."""
    ignore: int | None = None
    objects: bool = False
    """Whether each value is an object, with a colour of its own."""

    @staticmethod
    def for_classes(
        structures: Sequence[Structure], palette: Sequence[str] = (), ignore: int | None = None
    ) -> "Legend":
        """Return a legend of classes, coloured by the user's palette, a colour mask's colours, or the defaults."""
        colours = {}
        for index, (structure, default) in enumerate(zip(structures, cycle(COLOURS), strict=False)):
            colour = value_name(structure.values[0]) if COLOUR <= structure.values[0] < 2 * COLOUR else default
            colours[structure.name] = palette[index] if index < len(palette) else colour
        return Legend(structures, colours, ignore)

    @property
    def table(self) -> Array:
        """The colours as bytes of shape (1 + structures, 3), with black first."""
        if self.objects:
            hues = (hsv_to_rgb(n * _GOLDEN % 1, 0.9 - 0.35 * (n % 3 == 0), 255 - 55 * (n % 2)) for n in range(_HUES))
            return np.array([(0, 0, 0), *hues], np.uint8)
        return np.array([(0, 0, 0), *map(rgb, self.colours.values())], np.uint8)

    def table_rows(self, values: Array) -> Array:
        """Return each label value's row in `table`. Of nested regions, the later is shown."""
        if self.objects:
            return ((values % _HUES + 1) * (values > 0)).astype(np.uint8)
        if any(structure.bit is not None for structure in self.structures):
            return np.max([s.within(values) * np.uint8(row) for row, s in enumerate(self.structures, 1)], axis=0)
        rows = {value: row for row, structure in enumerate(self.structures, 1) for value in structure.values if value}
        keys = np.array(sorted(rows) or [0])
        indices = np.searchsorted(keys, values).clip(max=len(keys) - 1)
        numbers = np.array([rows.get(key, 0) for key in keys.tolist()], index_type(len(self.structures)))
        return numbers[indices] * (keys[indices] == values)
