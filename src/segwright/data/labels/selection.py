"""The setting `structures`, which selects, renames and merges the classes that labels name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator

from segwright.data.description import Description, name_key, spelling_key
from segwright.data.labels.anatomy import side_key
from segwright.errors import InputError, format_list
from segwright.logs import log


def _write_as_entries(value: Any) -> Any:
    """Return the setting as entries of the form `CLASS` or `CLASS=NAME|NAME`, also if it has mappings."""
    entries = []
    for item in value if isinstance(value, list | tuple) else [value]:
        for entry, names in item.items() if isinstance(item, Mapping) else [(item, None)]:
            listed = names if isinstance(names, list | tuple) else [names]
            entries.append(str(entry) if names is None else f"{entry}={'|'.join(map(str, listed))}")
    classes = [name_key(entry.partition("=")[0]) for entry in entries]
    if not all(classes) or len(set(classes)) < len(classes) or any("*" in name for name in classes):
        raise ValueError("give each class one name of its own, as in Brainstem,Parotid=Parotid_L|Parotid_R,GTV=GTV*")
    return () if value is None else entries


Selection = Annotated[tuple[str, ...], BeforeValidator(_write_as_entries)]


def find_class(selection: Sequence[str], name: str) -> str | None:
    """Return the class that a structure of this name belongs to. A whole name goes before a pattern."""
    entries = _parse(selection)
    keys = {name_key(name), side_key(name)} - {None}
    found = [key for key in entries if name_key(key) == name_key(name)]
    found = found or [key for key, names in entries.items() if keys & {*map(name_key, names), *map(side_key, names)}]
    found = found or [key for key, names in entries.items() if any(_fits_pattern(name, each) for each in names)]
    if len(found) > 1:
        raise InputError(f"structures puts '{name}' in both {found[0]} and {found[1]}. Give it to one of them.")
    return found[0] if found else None


def _parse(selection: Sequence[str]) -> dict[str, list[str]]:
    """Return the names of each class, which include its own."""
    entries = {}
    for entry in selection:
        name, _, others = entry.partition("=")
        entries[name.strip()] = [each.strip() for each in (name, *others.split("|")) if each.strip()]
    return entries


def _fits_pattern(name: str, pattern: str) -> bool:
    return fnmatchcase(spelling_key(name), spelling_key(pattern).replace("[", "[[]"))


def select_classes(description: Description, selection: Sequence[str], names: Iterable[str]) -> Description:
    """Return the description with the selected classes, numbered from 1. `names` are those in the label files."""
    if description.paint:
        raise InputError(f"{description.path}: has regions, which structures cannot go with. Leave one of them out.")
    entries = _parse(selection)
    values = {name: value for value, name in enumerate(entries, 1)}
    ignore = description.ignore if description.ignore not in values.values() else -1

    def find_value(name: str) -> int:
        return values.get(find_class(selection, name) or "", 0)

    renumbered = {int(name): values[key] for key in entries for name in entries[key] if name.isdecimal()}
    renumbered |= {old[0]: find_value(name) for name, old in description.classes.items() if find_value(name)}
    named = {spelling_key(name): find_value(name) for name in (*entries, *names)}
    if description.ignore is not None and ignore is not None:
        renumbered[description.ignore] = named["ignore"] = ignore

    def rename(drawn: Iterable[str]) -> tuple[str, ...]:
        new_values = {renumbered.get(int(name)) if name.isdecimal() else find_value(name) for name in drawn}
        return tuple(name for name in values if values[name] in new_values)

    return replace(
        description,
        classes={name: (value,) for name, value in values.items()},
        named=named,
        renumbered=renumbered,
        ignore=ignore,
        drawn={case: rename(drawn) for case, drawn in description.drawn.items()},
    )


def check_selection(selection: Sequence[str], names: Sequence[str]) -> None:
    """Log which of the labels' `names` each class takes, and refuse a class that takes none."""
    members: dict[str | None, list[str]] = {name: [] for name in _parse(selection)} | {None: []}
    for name in names:
        members[find_class(selection, name)].append(name)
    left_out = members.pop(None)
    unmatched = [key for key, own in _parse(selection).items() if not (members[key] or any(map(str.isdecimal, own)))]
    if unmatched:
        raise InputError(
            f"structures asks for {format_list(unmatched)}, but no label has that. They name "
            f"{format_list(names, 40) or 'nothing, so give their values, as in liver=1|2'}."
        )
    taken = "; ".join(f"{name} from {format_list(members[name], 8)}" for name in members if members[name])
    if names:
        log.info("%s", f"Structures: {taken}." + (f" Left out: {format_list(left_out, 20)}." if left_out else ""))
