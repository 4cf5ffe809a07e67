"""Warn of the folders of images that lie within an input of `predict`, and are not predicted."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from segwright.data.mask_signs import is_named_like_mask, says_only_mask
from segwright.errors import format_list
from segwright.storage.origins import holds_predictions
from segwright.volumes.formats.names import image_files, innermost, is_collection, stem, subfolders

TABLE_REMEDY = "name each case's files in a CSV table with the column image, or for channels image_0, image_1, ..."
_MAX_NAMED = 100
log = logging.getLogger(__name__)


def warn_of_passed_over(root: Path, images: Iterable[Path], out: Path | None, faults: Sequence[str]) -> None:
    """Warn of each folder below `root` that holds images but none of the given `images`, unless a fault names it."""
    used = {innermost(path) if is_collection(path) else path.parent for path in images}
    skipped = [
        folder.relative_to(root)
        for folder in walk_image_folders(root, out)
        if folder not in used and not any(fault.startswith(f"{folder}:") for fault in faults)
    ]
    if skipped:
        log.warning(
            "%s: these %d folder(s) hold images, but are passed over, since they are not one case each directly in "
            "it: %s. To predict them, %s",
            root,
            len(skipped),
            format_list(skipped, _MAX_NAMED),
            TABLE_REMEDY,
        )


def walk_image_folders(root: Path, out: Path | None, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the folders at any depth that hold images. Skip masks, predictions, `out`, and links that lead back up."""
    ancestors |= {root.resolve()}
    for folder in subfolders(root):
        holds_masks = says_only_mask(folder.name.removesuffix("Tr").removesuffix("Ts"))
        if holds_masks or folder.resolve() in (*ancestors, out and out.resolve()) or holds_predictions(folder):
            continue
        if not all(is_named_like_mask(stem(path)) for path in image_files(folder)):
            yield folder
        yield from walk_image_folders(folder, out, ancestors)
