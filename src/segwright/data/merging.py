"""Several data sets as one. Their classes are matched by name, and each case draws only its own set's."""

from collections.abc import Sequence
from dataclasses import replace

from segwright.data.case import Dataset, Origin
from segwright.data.description import Description, name_key, spelling_key
from segwright.errors import InputError, format_list

_IGNORE = -1


def merged(parts: Sequence[Dataset]) -> Dataset:
    """A class keeps its value in the first set that has it, unless that is taken. Cases get their set's name."""
    titles = [part.root.resolve().name for part in parts]
    titles = [title if titles.count(title) == 1 else f"{title}{n}" for n, title in enumerate(titles, 1)]
    named = [part for part in parts if part.description.channel_names]
    for part in named[1:]:
        ours, theirs = (each.description.channel_names for each in (part, named[0]))
        if list(map(name_key, ours)) != list(map(name_key, theirs)):
            raise InputError(
                f"{part.root}: has the channels {format_list(ours)}, but {named[0].root} has {format_list(theirs)}. "
                "Give both the same channels, in one order and by the same names."
            )
    classes: dict[str, tuple[str, int]] = {}
    renamed = []
    for part, title in zip(parts, titles, strict=True):
        own = part.description
        if not own.classes or own.paint is not None:
            raise InputError(
                f"{part.root}: to be merged, it must name each class, and have no regions. "
                'Give it a dataset.json such as {"labels": {"liver": 1}}.'
            )
        for name, (value,) in own.classes.items():
            taken = {value for _, value in classes.values()}
            classes.setdefault(
                name_key(name), (name, next(v for v in (value, *range(1, len(taken) + 2)) if v not in taken))
            )
        values = {0: 0} | {value: classes[name_key(name)][1] for name, (value,) in own.classes.items()}
        origin = Origin(replace(own, overlap=False), values | ({} if own.ignore is None else {own.ignore: _IGNORE}))
        names = {value: name for name, (value,) in own.classes.items()}
        cases = {}
        for case in part.cases.values():
            drawn = (
                own.classes
                if case.drawn is None
                else (names.get(int(n), n) if n.isdecimal() else n for n in case.drawn)
            )
            cases[f"{title}_{case.name}"] = replace(
                case, name=f"{title}_{case.name}", drawn=tuple(drawn), origin=origin
            )
        groups = {f"{title}_{name}": f"{title}_{group}" for name, group in part.groups.items()}
        renamed.append(Dataset(part.root, cases, own, groups, prefix=f"{title}_"))
    description = Description(
        channel_names=named[0].description.channel_names if named else (),
        classes={name: (value,) for name, value in classes.values()},
        ignore=_IGNORE if any(part.description.ignore is not None for part in parts) else None,
        named={spelling_key(name): value for name, value in classes.values()},
        overlap=False,
    )
    cases = {name: case for part in renamed for name, case in part.cases.items()}
    groups = {name: group for part in renamed for name, group in part.groups.items()}
    return Dataset(parts[0].root, cases, description, groups, tuple(renamed))
