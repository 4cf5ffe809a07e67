"""Decide what it means that a label, with a file or a contour for each structure, has none for some structure."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segwright.data.description import Description, spelling_key
from segwright.data.labels.anatomy import is_lesion, is_organ
from segwright.data.labels.named_masks import list_mask_files, read_class_names
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.volumes.structure_sets import is_structure_set


def infer_drawn_classes(description: Description, labels: Mapping[str, Path]) -> Description:
    """Return the description with each case's `drawn` classes, unless there is an `annotated.json`.

    Every scan of a region shows its organs, so a missing organ was not drawn. A missing lesion is absent.
    """
    if description.lists_drawn or description.object_masks or description.paint or not description.named:
        return description
    present = {}
    for case, path in labels.items():
        with suppress(InputError):  # a damaged file is reported when it is read
            if is_structure_set(path) or list_mask_files(path):
                present[case] = {description.named.get(spelling_key(name)) for name, _ in read_class_names(path)}
    organs = []
    decisions = []
    unclear = {}
    for name, (value,) in description.classes.items():
        lacking = [case for case, values in present.items() if value not in values]
        kind = "lesion" if is_lesion(name) else "organ" if is_organ(name) else description.kinds.get(name)
        if not lacking or (len(lacking) == len(labels) and not description.renumbered):
            continue
        if kind == "organ":
            organs.append(name)
        elif not kind:
            unclear[name] = lacking
        meaning = "an organ, so not drawn" if kind == "organ" else "a lesion, so absent"
        decisions.append(f"{name}, from {len(lacking)} of {len(labels)} cases: {meaning} there")
    if unclear:
        raise _unclear_error(unclear, labels)
    if decisions:
        log.info("%s", f"Missing structures. {'. '.join(decisions)}. An annotated.json overrules this.")
    drawn = {}
    for case, values in present.items():
        names = tuple(name for name, (value,) in description.classes.items() if value in values or name not in organs)
        if len(names) < len(description.classes):
            drawn[case] = names
    return replace(description, drawn=drawn)


def _unclear_error(unclear: Mapping[str, list[str]], labels: Mapping[str, Path]) -> InputError:
    name, cases = next(iter(unclear.items()))
    others = f" The same goes for {format_list(list(unclear)[1:], 20)}." if len(unclear) > 1 else ""
    return InputError(
        f"{labels[cases[0]]}: has no '{name}', and its name does not tell whether it is absent there or was not drawn."
        f"{others} List the classes that were looked for in each case in annotated.json, in the data folder: "
        f'{{"{cases[0]}": ["CLASS", "CLASS"]}}. If all that is missing is absent, that file is just {{}}. To learn '
        "only some structures, give --set structures=NAME,NAME."
    )
