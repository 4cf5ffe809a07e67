"""An annotation file, where an image or a mask is expected. `volumes/outlines` reads such files."""

from pathlib import Path
from typing import NoReturn

from segwright.errors import InputError


def read(path: Path, *, label: bool) -> NoReturn:
    """Refuse the file, which has no grid of its own."""
    raise InputError("holds outlines, which can only be the label of an image. Give an image or a mask here.")
