"""Recognise a mask among images, by its name or by its values."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from segwright.data.images.loading import drop_opaque_alpha
from segwright.data.naming import split_channel, split_words
from segwright.errors import InputError
from segwright.volumes.formats.names import stem
from segwright.volumes.reading import read

_MASK_WORD = re.compile(r"[a-z]*(masks?|seg|segm|segs|segmentations?)|label(s|map)?|lbl|gt|(ground)?truth|annotations?")
_IMAGE_WORD = re.compile(r"imag(e|es|ing)|img|raw|scan|vol(ume)?|ct|pet|suv|mri?|t[12][a-z]*|flair|adc|dwi")
# What ImageJ, QuPath and Cellpose add to an image's name, or leave of its extension.
_EXPORT_WORD = re.compile(r"roi(s|set)?|outlines|detections|cp|ome|tiff?|png|jpe?g|svs|ndpi|czi|nd2")
_LETTER_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # splits camel case
_MAX_CLASS_VALUES = 16
_FLAT_FRACTION = 0.7  # in a mask, more than this fraction of voxels equal their neighbour
_JPEG_RINGING = 0.1  # as a fraction of the value range
_BINARY_FRACTION = 0.97  # in a JPEG mask, more than this fraction of voxels lie near the minimum or maximum


def is_named_like_mask(name: str) -> bool:
    """Return whether a word of the name is `seg`, `mask`, `label`, `gt` or the like."""
    return any(map(is_mask_word, _LETTER_RUN.findall(name)))


def is_mask_word(name: str) -> bool:
    """Return whether the whole name is `seg`, `mask`, `label`, `gt` or the like."""
    return bool(_MASK_WORD.fullmatch(name.lower()))


def is_named_like_image(name: str) -> bool:
    """Return whether the name is `image`, or that of a modality."""
    return bool(_IMAGE_WORD.fullmatch(name.lower()))


def rename_after_images(labels: Mapping[str, Path], images: Collection[str]) -> dict[str, Path]:
    """Return the labels with `P1_seg` or `segmentation-1` under the name of its image, `P1` or `volume-1`."""
    bases = {name: split_channel(name)[0] for name in images}
    unpaired_images = {name: base for name, base in bases.items() if name not in labels and base not in labels}
    cases = {base if f"{base}_0000" in images else name for name, base in unpaired_images.items()}
    unpaired = [name for name in labels if name not in images and name not in bases.values()]
    renamed: dict[str, str] = {}
    for candidates, strip_images in ((unpaired_images, False), (cases, False), (cases, True)):
        keys = {name: strip_kind(name, images=strip_images) for name in (*candidates, *unpaired)}
        by_key = {keys[name]: name for name in candidates if name not in renamed.values()}
        image_counts, label_counts = (Counter(map(keys.get, names)) for names in (candidates, unpaired))
        for name in unpaired:
            if (
                name not in renamed
                and keys[name] in by_key
                and image_counts[keys[name]] == label_counts[keys[name]] == 1
            ):
                renamed[name] = by_key[keys[name]]
    return {renamed.get(name, name): path for name, path in labels.items()}


def strip_kind(name: str, *, images: bool = False) -> tuple[str, ...]:
    """Return the words of a name, without those that say that it is a mask or, with `images`, an image."""
    words = [word for word in split_words(name.casefold()) if not _EXPORT_WORD.fullmatch(word)]
    return tuple(word for word in words if not (is_mask_word(word) or (images and is_named_like_image(word))))


def looks_like_mask(path: Path, *, if_blank: bool = False) -> bool:
    """Return whether a file has uniform regions: a few values, numbered objects, or a mask that was saved as JPEG."""
    try:
        volume = read(path)
        if np.prod(volume.shape) > 2**28:  # too large to decode for a guess
            return False
        array = drop_opaque_alpha(volume.array)
    except InputError:  # it is reported when its case is read
        return False
    rows = array.reshape(-1, array.shape[-1])[:: 1 + array.size // 2**22]
    values = np.unique(rows)
    if len(values) <= 2:
        return len(values) == 2 or if_blank  # one value may be an image, or the mask of an absent organ
    is_flat = rows[:, 1:] == rows[:, :-1]
    if len(values) <= _MAX_CLASS_VALUES:  # a dark, noisy image has few values too
        return bool(is_flat.mean() > _FLAT_FRACTION)
    foreground = rows[:, 1:] != 0
    if values[0] == 0 and foreground.mean() < 0.95 and is_flat[foreground].sum() > _FLAT_FRACTION * foreground.sum():
        return True
    levels = (rows.astype(np.float32) - float(values[0])) / (float(values[-1]) - float(values[0]))
    low = np.mean(levels < _JPEG_RINGING)
    high = np.mean(levels > 1 - _JPEG_RINGING)
    return bool(low + high > _BINARY_FRACTION and min(low, high) > 3 * (1 - low - high))


def find_paired_masks(files: Sequence[Path]) -> list[Path]:
    """Return the files that are named as another file's mask, such as `x_mask.png` beside `x.png`."""
    stems = {stem(path) for path in files}
    return [path for path in files if any(map(is_named_like_mask, _find_name_additions(stem(path), stems)))]


def find_mask_among(folders: Sequence[Sequence[Path]]) -> Path | None:
    """Return a mask among the folders' files, or None. Only a few files in the first three folders are opened."""
    paired = next(filter(None, map(find_paired_masks, folders)), None)
    if paired:
        return paired[0]
    for paths in folders[:3]:
        stems = {stem(path) for path in paths}
        by_pattern = {re.sub(r"\d+", "0", path.name): path for path in reversed(paths)}
        suspects = [path for path in paths if is_named_like_mask(stem(path)) or _find_name_additions(stem(path), stems)]
        for path in dict.fromkeys([*suspects[:4], *list(by_pattern.values())[:4]]):
            if looks_like_mask(path):
                return path
    return None


def _find_name_additions(name: str, others: set[str]) -> list[str]:
    """Return what remains of `name` after removing each of `others` that is its prefix or suffix."""
    cuts = [match.start() for match in re.finditer(r"[-_ .]", name)]
    suffixes = [name[cut + 1 :] for cut in cuts if name[:cut] in others]
    prefixes = [name[:cut] for cut in cuts if name[cut + 1 :] in others]
    return suffixes + prefixes
