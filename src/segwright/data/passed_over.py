"""The folders of images that lie within an input of `predict`, and are not predicted."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from segwright.data.mask_signs import is_named_like_mask, says_only_mask
from segwright.errors import format_list
from segwright.storage.origins import holds_predictions
from segwright.volumes.formats.names import image_files, innermost, is_collection, stem, subfolders

GIVE_A_TABLE = "name each case's files in a CSV table with the column image, or for channels image_0, image_1, ..."
_MOST_NAMED = 100
log = logging.getLogger(__name__)


def warn_of_passed_over(folder: Path, taken: Iterable[Path], out: Path | None, faults: Sequence[str]) -> None:
    """Name each folder below with images of which none is `taken`, unless a fault names it."""
    used = {innermost(path) if is_collection(path) else path.parent for path in taken}
    left = [
        inner.relative_to(folder)
        for inner in folders_below(folder, out)
        if inner not in used and holds_images(inner) and not _is_named(inner, faults)
    ]
    if left:
        log.warning(
            "%s: these %d folder(s) hold images, but are passed over, since they are not one case each directly in "
            "it: %s. To predict them, %s",
            *(folder, len(left), format_list(left, _MOST_NAMED), GIVE_A_TABLE),
        )


def folders_below(folder: Path, out: Path | None, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the folders at any depth, but for those of masks or predictions. A link that leads back up is left."""
    above |= {folder.resolve()}
    for inner in subfolders(folder):
        is_of_masks = says_only_mask(inner.name.removesuffix("Tr").removesuffix("Ts"))
        if is_of_masks or inner.resolve() in (*above, out and out.resolve()) or holds_predictions(inner):
            continue
        yield inner
        yield from folders_below(inner, out, above)


def holds_images(folder: Path) -> bool:
    """Return whether a file directly in it is an image, and not named as a mask."""
    return not all(is_named_like_mask(stem(path)) for path in image_files(folder))


def _is_named(folder: Path, faults: Sequence[str]) -> bool:
    return any(fault.startswith(f"{folder}:") for fault in faults)
