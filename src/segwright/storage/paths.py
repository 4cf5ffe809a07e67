"""Paths: parsing user input, and shortening paths for reports that are shared."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from segwright.errors import InputError

PathLike = str | os.PathLike[str]

_FOLDER = r"(?:[^\s/\\]+|[^/\\.,:;\n]*[^\s/\\.,:;])[/\\]+"  # with spaces only if it cannot be a sentence's end
_FOLDERS = re.compile(rf"""(?<![^\s"'(\[=,])(?:[A-Za-z]:[/\\]+|[/\\]+)(?=\S)({_FOLDER})+""")


def parse_paths(paths: PathLike | Sequence[PathLike]) -> tuple[Path, ...]:
    """Return one path or several as a tuple without repeats."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    if not paths:
        raise InputError("The list of paths is empty. Give at least one.")
    return tuple(dict.fromkeys(map(Path, paths)))


def walk_files(folder: Path) -> list[Path]:
    """Return the files at any depth in a folder, unsorted, without macOS's metadata files."""
    return [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(("._", ".DS_Store"))]


def display_path(path: PathLike) -> str:
    """Return the path relative to the working folder if it is inside and has no user name; else its last part."""
    absolute = Path(os.path.abspath(path))  # noqa: PTH100 (links stay unresolved)
    here = Path.cwd()
    user = _home().name
    if absolute.is_relative_to(here) and here != here.parent and user not in absolute.relative_to(here).parts:
        return str(absolute.relative_to(here))
    return "~" if absolute.name == user else absolute.name


def strip_folders(text: str) -> str:
    """Return the text with each absolute path cut down to its file and, unless that names the user, its folder."""
    home = _home()
    if home.name:
        text = re.sub(rf"{re.escape(str(home))}(?![\w/\\-])", "~", text)
    return _FOLDERS.sub(lambda match: "" if match[1].rstrip("/\\") == home.name else match[1], text)


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises where there is no home, as in containers)
