"""Merge several data sets. Classes are matched by name, and a case annotates only the classes of its source."""

from collections.abc import Sequence
from dataclasses import replace

from segwright.data.case import Dataset, Origin
from segwright.data.description import Description, name_key, spelling_key
from segwright.errors import InputError, format_list

_IGNORE = -1


def merge_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Return the merged data set, with each case's name prefixed by the name of its source."""
    titles = [part.root.resolve().name for part in parts]
    prefixes = [f"{title}_" if titles.count(title) == 1 else f"{title}{n}_" for n, title in enumerate(titles, 1)]
    named = [part for part in parts if part.description.channel_names]
    channels = named[0].description.channel_names if named else ()
    for part in named:
        names = part.description.channel_names
        if list(map(name_key, names)) != list(map(name_key, channels)):
            raise InputError(
                f"{part.root}: has the channels {format_list(names)}, but {named[0].root} has {format_list(channels)}. "
                "Give both the same channels, in one order and by the same names."
            )
    classes: dict[str, tuple[str, int]] = {}
    renamed = [_renumber(part, prefix, classes) for part, prefix in zip(parts, prefixes, strict=True)]
    description = Description(
        channel_names=channels,
        classes={name: (value,) for name, value in classes.values()},
        ignore=_IGNORE if any(part.description.ignore is not None for part in parts) else None,
        named={spelling_key(name): value for name, value in classes.values()},
        colours={name: colour for part in reversed(parts) for name, colour in part.description.colours.items()},
        overlap=False,
    )
    cases = {name: case for part in renamed for name, case in part.cases.items()}
    groups = {name: group for part in renamed for name, group in part.groups.items()}
    left_out = tuple(error for part in parts for error in part.left_out)
    return Dataset(parts[0].root, cases, description, groups, tuple(renamed), left_out=left_out)


def _renumber(part: Dataset, prefix: str, classes: dict[str, tuple[str, int]]) -> Dataset:
    """Return a data set with prefixed names and merged values. Its new classes are added to `classes` by `name_key`."""
    description = part.description
    if not description.classes or description.paint is not None:
        remedy = 'Give it a dataset.json such as {"labels": {"liver": 1}}.'
        raise InputError(f"{part.root}: to be merged, it must name each class, and have no regions. {remedy}")
    values = {0: 0}
    names = {}
    for name, (value,) in description.classes.items():
        taken = {value for _, value in classes.values()}
        free = next(v for v in (value, *range(1, len(taken) + 2)) if v not in taken)  # keep the value if it is free
        _, values[value] = classes.setdefault(name_key(name), (name, free))
        names[value] = name
    if description.ignore is not None:
        values[description.ignore] = _IGNORE
    origin = Origin(replace(description, overlap=False), values)
    cases = {}
    for name, case in part.cases.items():
        annotated = tuple(description.classes)
        if case.drawn is not None:
            annotated = tuple(names.get(int(n), n) if n.isdecimal() else n for n in case.drawn)
        cases[prefix + name] = replace(case, name=prefix + name, drawn=annotated, origin=origin)
    groups = {prefix + name: prefix + group for name, group in part.groups.items()}
    return Dataset(part.root, cases, description, groups, prefix=prefix)
