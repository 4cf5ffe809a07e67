"""Paths, as the verbs take them, and as they are shown in what is passed on."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from segwright.errors import InputError

PathLike = str | os.PathLike[str]

_FOLDER = r"(?:[^\s/\\]+|[^/\\.,:;\n]*[^\s/\\.,:;])[/\\]+"  # with spaces only if it cannot be a sentence's end
_FOLDERS = re.compile(rf"""(?<![^\s"'(\[=,])(?:[A-Za-z]:[/\\]+|[/\\]+)(?=\S)({_FOLDER})+""")


def paths_of(given: PathLike | Sequence[PathLike]) -> tuple[Path, ...]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not paths:
        raise InputError("The list of paths is empty. Give at least one.")
    return tuple(dict.fromkeys(map(Path, paths)))


def display_path(path: PathLike) -> str:
    """Return the path from the working folder if it lies there and does not name the user, or else its last part."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100 (links stay unresolved)
    here = Path.cwd()
    user = _home().name
    if whole.is_relative_to(here) and here != here.parent and user not in whole.relative_to(here).parts:
        return str(whole.relative_to(here))
    return "~" if whole.name == user else whole.name


def without_folders(text: str) -> str:
    """Return the text with each absolute path cut down to its file and, unless that names the user, its folder."""

    def last_folder(match: re.Match[str]) -> str:
        folder = match[1]
        return "" if folder.rstrip("/\\") == _home().name else folder

    if _home().name:
        text = re.sub(rf"{re.escape(str(_home()))}(?![\w/\\-])", "~", text)
    return _FOLDERS.sub(last_folder, text)


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises where the user has none, as in containers)
