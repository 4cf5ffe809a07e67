"""Map between the user's label values, class indices and a network's outputs."""

from collections.abc import Collection, Iterable
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from segwright.config import Config
from segwright.data.description import MAX_CLASSES, Description, name_key
from segwright.data.labels.values import COLOUR_OFFSET, index_type, map_values, smallest_type, value_name
from segwright.errors import InputError, format_list
from segwright.volumes.box import Array


class Structure(Config):
    """A class, or a region made of several label values."""

    name: str
    values: tuple[int, ...]
    bit: int | None = None  # if masks may overlap: this structure's bit in a label value

    def within(self, mask: Array) -> Array:
        """Return a boolean mask of the voxels that belong to this structure."""
        if self.bit is not None:
            return (mask.astype(np.int32, copy=False) >> self.bit & 1).astype(bool) & (mask > 0)
        return np.logical_or.reduce([mask == value for value in self.values])

    def is_among(self, names: Collection[str] | None) -> bool:
        """Return whether `names` contains this structure's name or value. None means all structures."""
        keys = {name_key(self.name), *(map(str, self.values) if len(self.values) == 1 and self.bit is None else ())}
        return names is None or not keys.isdisjoint(map(name_key, names))


BACKGROUND = Structure(name="0", values=(0,))


class LabelScheme(Config):
    """The classes or regions that a model learns, with the user's label values for them."""

    values: tuple[int, ...] = Field(min_length=1, max_length=MAX_CLASSES + 1)  # by class index. 0 is the background
    structures: tuple[Structure, ...]  # what is scored. With regions, also the network's sigmoid outputs
    paint: tuple[int, ...] | None = None  # with regions: the value that each writes, later ones over earlier ones
    ignore: int | None = None
    by_name: bool = False  # whether the labels named their classes, so that Segwright chose the values
    object_classes: tuple[str, ...] = ()  # in masks of objects, the classes that an object can have

    @model_validator(mode="after")
    def _regions_paint_known_values(self) -> Self:
        if self.paint and (len(self.paint) != len(self.structures) or not set(self.paint) <= set(self.values)):
            raise ValueError("each region must paint one of the label values")
        return self

    @property
    def overlap(self) -> bool:
        """Whether a label value has one bit per structure. `values` then lists the combinations seen in training."""
        return any(structure.bit is not None for structure in self.structures)

    @property
    def regions(self) -> bool:
        """Whether the outputs are sigmoids."""
        return self.paint is not None or self.overlap

    @property
    def in_colour(self) -> bool:
        return max(self.values) >= COLOUR_OFFSET and all(
            0 <= v < 256 or COLOUR_OFFSET <= v < 2 * COLOUR_OFFSET for v in self.values
        )

    @property
    def outputs(self) -> int:
        """The number of output channels: one for each region, or for each class and the background."""
        return len(self.structures) if self.regions else len(self.values)

    @property
    def index_type(self) -> np.dtype[np.integer]:
        return index_type(len(self.values))

    @property
    def ignored_index(self) -> int:
        """The class index of voxels that the loss ignores: the ignore label and padding."""
        return int(np.iinfo(self.index_type).max)

    def membership(self) -> Array:
        """Return which classes belong to which output, shaped (outputs, classes)."""
        if not self.regions:
            return np.eye(len(self.values), dtype=bool)
        return np.array([np.isin(self.values, region.values) for region in self.structures])

    def structure_outputs(self) -> list[int]:
        if self.regions:
            return list(range(self.outputs))
        return [self.values.index(structure.values[0]) for structure in self.structures]

    def structure_indices(self, names: Iterable[str]) -> list[int]:
        """Return the index of the structure of each name, in any spelling, or 0 where they have no names."""
        indices = {name_key(structure.name): index for index, structure in enumerate(self.structures)}
        return [indices.get(name_key(name), 0) for name in names]

    def to_classes(self, mask: Array) -> Array:
        table = {value: index for index, value in enumerate(self.values)}
        if self.ignore is not None:
            table[self.ignore] = self.ignored_index
        return map_values(mask, table, self.index_type)

    def undrawn(self, drawn: Collection[str] | None) -> Array:
        """Return whether each output is unannotated in a label that annotates only the classes in `drawn`."""
        result = np.zeros(self.outputs, bool)
        result[self.structure_outputs()] = [not structure.is_among(drawn) for structure in self.structures]
        return result & (self.regions | (np.arange(self.outputs) > 0))

    def to_values(self, classes: Array) -> Array:
        """Return predicted class indices as label values. With overlap, a prediction already contains the values."""
        if self.overlap:
            return classes.astype(np.int32, copy=False)
        values = np.array(self.values, smallest_type(min(self.values), max(self.values)))
        are_indices = np.array_equal(values, range(len(values)))  # a copy is ten times as fast as a look-up
        return classes.astype(values.dtype) if are_indices else values[classes]

    def to_stored(self, values: Array) -> Array:
        """Return a mask as it is saved: channels first, and in RGB or one channel per class if the labels were."""
        if self.overlap:
            return np.stack([structure.within(values) for structure in self.structures]).view(np.uint8)
        if not self.in_colour:
            return values[None]
        return np.stack([np.where(values >= COLOUR_OFFSET, values >> shift, values) for shift in (16, 8, 0)]).astype(
            np.uint8
        )

    def describe(self) -> str:
        if self.overlap:
            return format_list((structure.name for structure in self.structures), 8)
        named = ((s.name, " + ".join(map(value_name, s.values))) for s in self.structures)
        return format_list((name if name == values else f"{name} ({values})" for name, values in named), 8)


def list_structures(found: Collection[int], description: Description) -> tuple[Structure, ...]:
    """Return the declared classes or regions, then a class for each other non-zero value in `found`."""
    if description.overlap:
        names = [name for name, _ in sorted(description.classes.items(), key=lambda item: item[1])]
        names += [str(bit + 1) for bit in range(len(names), max(0, *found).bit_length())]
        values = [tuple(v for v in sorted(found) if v > 0 and v >> bit & 1) or (1 << bit,) for bit in range(len(names))]
        return tuple(Structure(name=name, values=values[bit], bit=bit) for bit, name in enumerate(names))
    declared = [Structure(name=name, values=values) for name, values in description.classes.items()]
    known = {0, description.ignore, *(value for structure in declared for value in structure.values)}
    others = sorted(set(found) - known)
    if others and description.paint is not None:
        raise InputError(f"{description.path}: no region holds the label value(s) {format_list(others)}. Add them.")
    return (*declared, *(Structure(name=value_name(value), values=(value,)) for value in others))


def build_scheme(found: Collection[int], description: Description) -> LabelScheme:
    """Return the scheme for labels with these values. A declared class that never occurs gets no output."""
    structures = list_structures(found, description)
    values = set(found) - {description.ignore}
    if description.overlap:
        values |= {0}
    elif description.paint is None:
        structures = tuple({s.values: s for s in structures if s.values[0] in values}.values())
    else:
        values |= {0, *description.paint}
    return LabelScheme(
        values=tuple(sorted(values, key=lambda value: (value != 0, value))),
        structures=structures,
        paint=description.paint,
        ignore=description.ignore,
        by_name=bool(description.named or (description.overlap and description.classes)) and description.paint is None,
    )
