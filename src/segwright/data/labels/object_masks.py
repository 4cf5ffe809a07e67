"""Tell a folder with a mask for each object, as in the 2018 Data Science Bowl, from one with a mask a class."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from segwright.data.description import Description, name_key
from segwright.data.images.slice_folders import is_stack
from segwright.data.labels.named_masks import name_class_files
from segwright.data.labels.values import read_mask
from segwright.errors import InputError, format_list
from segwright.volumes.formats.names import image_files, innermost_folder, is_collection
from segwright.volumes.ids import count_voxels, label_components
from segwright.volumes.orientation import count_dims
from segwright.volumes.reading import read

_RANDOM = re.compile(r"(?=.*\d)[0-9a-f-]{8,}|(?=(.*\d[a-z]){2})[0-9a-z]{8,}", re.IGNORECASE)
_NUMBERED = re.compile(r"(\D*)(\d+)")
_OBJECT_WORD = re.compile(r".*(object|obj|instance|inst|cell|nucleus|nuclei|neuron|lesion|nodule|particle)s?(mask)?")
_PLAIN_WORD = re.compile(r"|masks?|roi")
_CLASS_WORD = re.compile(r".*(class|label|channel)s?")
_FILES_OPENED = 8
_IN_ONE_PIECE = 0.9
log = logging.getLogger(__name__)


def detect_object_masks(description: Description, images: Mapping[Path, Path]) -> Description:
    """Return the description with `object_masks` set, if the files in the labels' folders are objects.

    `images` gives, for each label, its image or its prediction. That tells numbered masks from the slices of a volume.
    """
    folders = [label for label in images if is_collection(label) and image_files(innermost_folder(label))]
    if not folders or len(description.classes) > 1 or description.drawn:
        return description
    names = [list(name_class_files(image_files(innermost_folder(folder))).values()) for folder in folders]
    if not all(_RANDOM.fullmatch(name) or _NUMBERED.fullmatch(name) for name in chain(*names)):
        return description
    stack = next(filter(is_stack, folders), None)
    if stack and count_dims(read(images[stack])) == 3:
        return description
    if not _are_objects(folders, names, stack):
        return description
    log.info(
        "Each file in a folder of masks is taken for one object: %s. If they are classes, name each after its class.",
        format_list(names[0], 3),
    )
    return replace(description, object_masks=True, overlap=False)


def _are_objects(folders: Sequence[Path], names: Sequence[Sequence[str]], stack: Path | None) -> bool:
    """`stack` is one of the folders if they hold numbered 2D files, which cannot name classes."""
    all_names = list(chain(*names))
    if all(map(_RANDOM.fullmatch, all_names)):
        return len(set(all_names)) == len(all_names) and len(all_names) > len(names)
    matches = [_NUMBERED.fullmatch(name) for name in all_names]
    words = {name_key(match[1]).strip("-") if match else "?" for match in matches}
    if len(words) > 1:
        return False
    word = words.pop()
    if _OBJECT_WORD.fullmatch(word):
        return True
    if stack is None:
        counts = set(map(len, names))
        are_counted = len(set(all_names)) == max(counts) and (len(counts) > 1 or len(names) == 1)
        return bool(_PLAIN_WORD.fullmatch(word)) and are_counted and _are_single_pieces(folders[0])
    if _CLASS_WORD.fullmatch(word) or _skips_numbers(names[0]) or not _are_single_pieces(stack):
        raise InputError(
            f"{stack}: holds numbered masks for one 2D image, which may be classes or objects. Name each after its "
            "class (liver.png), or call the objects object_1.png, object_2.png, ..."
        )
    return True


def _skips_numbers(names: Sequence[str]) -> bool:
    """Return whether many numbers are left out, as among those of teeth."""
    return max(int(re.sub(r"\D", "", name)) for name in names) > 1.2 * len(names) + 1


def _are_single_pieces(folder: Path) -> bool:
    """Return whether most of the first masks in it are one piece each, but for specks."""
    whole = []
    for file in image_files(innermost_folder(folder))[:_FILES_OPENED]:
        pieces = count_voxels(label_components(read_mask(file, threshold=0).array[0]))[1:]
        whole.append(pieces.max(initial=0) >= _IN_ONE_PIECE * pieces.sum())
    return 4 * sum(whole) >= 3 * len(whole)
