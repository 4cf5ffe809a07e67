"""Paths, as the verbs take them."""

import os
from collections.abc import Sequence
from pathlib import Path

from segwright.errors import InputError

PathLike = str | os.PathLike[str]


def paths_of(given: PathLike | Sequence[PathLike]) -> tuple[Path, ...]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not paths:
        raise InputError("The list of paths is empty. Give at least one.")
    return tuple(dict.fromkeys(map(Path, paths)))
