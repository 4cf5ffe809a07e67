"""Decide what it means that a label, with a file or a contour for each structure, has none for some structure."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import multimode

from segwright.data.description import Description, name_key, spelling_key
from segwright.data.labels.anatomy import is_lesion, is_organ, side_key
from segwright.data.labels.named_masks import list_mask_files, read_class_names
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.volumes.structure_sets import is_structure_set, read_structure_set


def infer_drawn_classes(description: Description, labels: Mapping[str, Path]) -> Description:
    """Return the description with each case's `drawn` classes, unless there is an `annotated.json`.

    Every scan of a region shows its organs, so a missing organ was not drawn. A missing lesion is absent.
    """
    if description.lists_drawn or description.object_masks or description.paint or not description.named:
        return description
    parts = _count_parts(description, labels)
    undrawn = defaultdict(set)
    decisions = []
    unclear = {}
    for name, (value,) in description.classes.items():
        kind = _find_kind(name, description)
        usual = max(multimode(counts[value] for counts in parts.values() if counts[value]), default=1)
        lacking = [case for case, counts in parts.items() if counts[value] < (usual if kind == "organ" else 1)]
        if not lacking or (len(lacking) == len(labels) and not description.renumbered):
            continue
        if not kind:
            unclear[name] = lacking
        for case in lacking if kind == "organ" else ():
            undrawn[case].add(value)
        meaning = "an organ, so not drawn" if kind == "organ" else "a lesion, so absent"
        subject = f"{name} or a part of it" if any(parts[case][value] for case in lacking) else name
        decisions.append(
            f"{subject}, from {len(lacking)} of {len(labels)} cases ({format_list(lacking, 3)}): {meaning}"
        )
    if unclear:
        raise _unclear_error(unclear, labels)
    if decisions:
        log.info("%s", f"Missing structures. {'. '.join(decisions)}. An annotated.json overrules this.")
    _warn_of_empty_organs(description, labels)
    classes = description.classes
    drawn = {case: tuple(name for name in classes if classes[name][0] not in undrawn[case]) for case in undrawn}
    return replace(description, drawn=drawn, skipped={labels[case]: frozenset(undrawn[case]) for case in undrawn})


def _count_parts(description: Description, labels: Mapping[str, Path]) -> dict[str, Counter[int | None]]:
    """Return, for each label with a file or a contour for each structure, how many structures each value merges."""
    parts = {}
    for case, path in labels.items():
        with suppress(InputError):  # a damaged file is reported when it is read
            if is_structure_set(path) or list_mask_files(path):
                names = {side_key(name) or name_key(name): name for name, _ in read_class_names(path)}
                parts[case] = Counter(description.named.get(spelling_key(name)) for name in names.values())
    return parts


def _find_kind(name: str, description: Description) -> str | None:
    """Return `lesion`, `organ` or None. Some programs type every structure as an organ, but none as a target."""
    stated = description.kinds.get(name)
    return "lesion" if is_lesion(name) or stated == "lesion" else "organ" if is_organ(name) else stated


def _warn_of_empty_organs(description: Description, labels: Mapping[str, Path]) -> None:
    organs = {value for name, (value,) in description.classes.items() if _find_kind(name, description) == "organ"}
    empty = [
        f"{name} in {case}"
        for case, path in labels.items()
        if is_structure_set(path)
        for name in read_structure_set(path).empty
        if description.named.get(spelling_key(name)) in organs
    ]
    if empty:
        log.warning(
            "These organs have an ROI without contours, so they count as absent: %s. If a template left them undrawn, "
            "list the classes that were drawn in each case in annotated.json.",
            format_list(empty, 10),
        )


def _unclear_error(unclear: Mapping[str, list[str]], labels: Mapping[str, Path]) -> InputError:
    name, cases = next(iter(unclear.items()))
    others = f" The same goes for {format_list(list(unclear)[1:], 20)}." if len(unclear) > 1 else ""
    return InputError(
        f"{labels[cases[0]]}: has no '{name}', and its name does not tell whether it is absent there or was not drawn."
        f"{others} List the classes that were looked for in each case in annotated.json, in the data folder: "
        f'{{"{cases[0]}": ["CLASS", "CLASS"]}}. If all that is missing is absent, that file is just {{}}. To learn '
        "only some structures, give --set structures=NAME,NAME."
    )
