"""A folder for each case, which holds its images and its label: the layouts of BraTS, KiTS and TotalSegmentator."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segwright.data.case import Case
from segwright.data.description import Description, name_key
from segwright.data.mask_signs import (
    is_blank,
    is_named_like_image,
    is_named_like_mask,
    looks_like_mask,
    says_only_mask,
)
from segwright.data.naming import PART_OF_DATASET, natural_order, without_case_name, words_of
from segwright.errors import Faults, InputError, format_list
from segwright.volumes.formats.names import ending, format_name, image_files, stem, subfolders

MASK_FOLDERS = ("segmentations", "labels", "masks")
_SPLIT = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)
_NUMBERED_CHANNEL = re.compile(r"t[12]w?|(c|ch|channel|echo|b|w|mod|modality|phase)\d+|(im(g|age))?000\d")
_VOLUME_ENDINGS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
_DICOM_ENDINGS = ("", ".dcm", ".dicom", ".ima")
_FEWEST_SLICES = 3
_FOLDERS_OPENED = 3
_MOST_CHANNELS = 100
_GIVE_A_TABLE = "name each case's files in a table of cases, with the columns image (or image_0, image_1) and label"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseFolder:
    """The files in one case's folder, each with its role: `flair` for `P003/P003_flair.nii.gz`."""

    path: Path
    images: dict[Path, str]
    masks: dict[Path, str]

    @staticmethod
    def of(folder: Path) -> "CaseFolder":
        """Sort a folder's files into images and masks, by their names alone."""
        roles = _roles(folder)
        masks = {path: role for path, role in roles.items() if _is_mask(path, role)}
        images = {path: role for path, role in roles.items() if path not in masks}
        if organs := mask_folder(folder):
            masks[organs] = organs.name
        return CaseFolder(folder, images, masks)

    def with_masks(self, roles: Sequence[str]) -> "CaseFolder":
        """Return it with the images of those roles moved to the masks."""
        keys = set(map(name_key, roles))
        masks = {path: role for path, role in self.images.items() if name_key(role) in keys}
        images = {path: role for path, role in self.images.items() if path not in masks}
        return CaseFolder(self.path, images, self.masks | masks)

    def masks_by_content(self) -> list[str]:
        """Return the roles of the files that hold a mask, though their names do not say so."""
        if len(self.images) < 2:
            return []
        return [role for path, role in self.images.items() if not is_named_like_image(role) and looks_like_mask(path)]

    def holds_an_image(self) -> bool:
        """Return false where all its files are masks, as in a folder with one for each organ."""
        return any(
            is_named_like_image(role) or not (looks_like_mask(path) or is_blank(path))
            for path, role in self.images.items()
        )

    def channels(self, names: Sequence[str]) -> tuple[Path, ...] | None:
        """Return the file of each named channel, or None unless each has exactly one."""
        found = [[path for path, role in self.images.items() if name_key(role) == name_key(name)] for name in names]
        if any(len(paths) != 1 for paths in found):
            return None
        return tuple(paths[0] for paths in found)


def mask_folder(case: Path) -> Path | None:
    """Return the folder of masks within a case's own folder."""
    return next((path for path in subfolders(case) if path.name.lower() in MASK_FOLDERS), None)


def case_folders_in(root: Path) -> list[CaseFolder]:
    """Return the folders in `root` as cases, or nothing unless they hold images with one label each.

    The cases may be sorted into cohorts, such as BraTS's HGG and LGG.
    """
    paths = subfolders(root)
    folders = _with_files(paths)
    if not folders:
        paths = [path for path in paths if not PART_OF_DATASET.fullmatch(path.name)]
        folders = _with_files([inner for path in paths for inner in subfolders(path)])
    if any(_SPLIT.fullmatch(name) for folder in folders for name in folder.path.relative_to(root).parts):
        return []
    if folders and not any(folder.masks for folder in folders) and _share_their_roles(folders):
        roles = folders[0].masks_by_content()
        folders = [folder.with_masks(roles) for folder in folders]
    labelled = [folder for folder in folders if folder.images and folder.masks]
    if not any(map(_is_one_case, labelled)) or not _share_their_roles(labelled):
        return []
    return folders if any(folder.holds_an_image() for folder in labelled[:_FOLDERS_OPENED]) else []


def read_case_folders(
    folders: Sequence[CaseFolder], description: Description, faults: Faults
) -> tuple[dict[str, Case], Description]:
    """Return the cases, and the description with the names of their channels."""
    labelled = [folder for folder in folders if folder.images and folder.masks]
    roles = _usual_roles(labelled)
    names = _channel_order(roles, description) if len(roles) > 1 else roles
    cases: dict[str, Case] = {}
    are_visits = len({stem(folder.path) for folder in folders}) < len(folders)  # as P1/baseline and P2/baseline
    for folder in folders:
        with faults.noting():
            images = _images_of(folder, names)
            if not cases:
                _require_no_mask_among_images(folder)
            name = f"{folder.path.parent.name}_{stem(folder.path)}" if are_visits else stem(folder.path)
            if name in cases:
                raise InputError(
                    f"{folder.path} and {cases[name].label.parent}: both are the case '{name}'. Rename one."
                )
            cases[name] = Case(name, images, _label_of(folder))
    if cases:
        first = next(iter(cases.values()))
        log.info(
            "Each folder is one case. In %s, the label is %s, and the channels are, in this order: %s.",
            first.name,
            first.label.name,
            format_list((path.name for path in first.images), 12),
        )
    if len(names) > 1 and not all(name.isdecimal() for name in names):
        description = replace(description, channel_names=tuple(names))
    return cases, description


def images_to_predict(path: Path, channel_names: Sequence[str]) -> tuple[Path, ...] | None:
    """Return the files of the case in that folder, in a model's order of channels. None if it is no case's folder."""
    folder = CaseFolder.of(path)
    if not folder.images and len(files := image_files(path)) == 1:  # a lone file is an image, whatever its name
        return (files[0],)
    if len(channel_names) > 1 and (named := folder.channels(channel_names)):
        if others := [file.name for file in folder.images if file not in named]:
            log.info("%s: the model has no channel for %s.", path, format_list(others))
        return named
    if len(folder.images) == 2 and len(channel_names) == 1:
        folder = folder.with_masks(folder.masks_by_content())
    if len(folder.images) == 1 and not _lacks_channels(folder, channel_names):
        return tuple(folder.images)
    if folder.images and (numbered := folder.channels([f"{n:04d}" for n in range(len(folder.images))])):
        return numbered
    if _lacks_channels(folder, channel_names) or (folder.images and folder.masks):
        held = format_list(file.name for file in folder.images)
        if len(channel_names) == 1 or all(name.isdecimal() for name in channel_names):
            wanted = f"the model takes {len(channel_names)} channel(s), and nothing says which files those are. Give"
        else:
            wanted = f"the model's channels are {format_list(channel_names, 12)}. Name a file after each, or give"
        raise InputError(
            f"{path}: holds {held}, but {wanted} a table of cases with the column image, or image_0, image_1, ... in "
            "the order of training."
        )
    return None


def is_case_folder(path: Path, channel_names: Sequence[str]) -> bool:
    """Return whether a folder that is given to `predict` is one case, and no collection of them."""
    folder = CaseFolder.of(path)
    if len(channel_names) > 1 and (folder.channels(channel_names) or _lacks_channels(folder, channel_names)):
        return not all(name.isdecimal() for name in channel_names)
    masks = [without_case_name(stem(mask), path.name) for mask in folder.masks if mask.is_file()]
    are_channels = len(folder.images) == 1 or all(map(is_named_like_image, folder.images.values()))
    return bool(folder.images) and are_channels and len(masks) == 1 and says_only_mask(masks[0])


def _with_files(paths: Sequence[Path]) -> list[CaseFolder]:
    return [folder for folder in map(CaseFolder.of, paths) if folder.images or folder.masks]


def _lacks_channels(folder: CaseFolder, names: Sequence[str]) -> bool:
    """Return whether it holds a file for some of a model's named channels."""
    keys = {name_key(name) for name in names if not name.isdecimal()}
    return len(names) > 1 and not keys.isdisjoint(map(name_key, folder.images.values()))


def _roles(folder: Path) -> dict[Path, str]:
    """Return each file's name without the folder's, and without a case number that all the names share."""
    paths = image_files(folder) or _images_below(folder)
    if volumes := _volumes_among_slices(paths):
        return {folder: "image"} | {path: without_case_name(stem(path), folder.name) for path in volumes}
    if paths and all(_is_mask(path, without_case_name(stem(path), folder.name)) for path in paths):
        paths += _images_below(folder)
    roles = {path: without_case_name(stem(path), folder.name) for path in paths}
    if len(roles) < 2:
        return roles
    shared = set.intersection(*(set(words_of(role)) for role in roles.values()))
    if not any(character.isdigit() for word in shared for character in word):
        return roles
    return {path: "_".join(word for word in words_of(role) if word not in shared) for path, role in roles.items()}


def _volumes_among_slices(paths: Sequence[Path]) -> list[Path]:
    """Return the files such as `seg.nii.gz` that lie among the slices of a DICOM series, which is then the image."""
    volumes = [path for path in paths if ending(path).lower().endswith(_VOLUME_ENDINGS)]
    slices = [path for path in paths if path.is_file() and ending(path).lower() in _DICOM_ENDINGS]
    if len(slices) < _FEWEST_SLICES or any(is_named_like_image(stem(path)) for path in slices):
        return []
    return volumes


def _images_below(folder: Path) -> list[Path]:
    """Return the DICOM series in a case's folder, or the one file in its `images`."""
    found = []
    for inner in subfolders(folder):
        files = image_files(inner)
        if inner.name.lower() in ("image", "images") and len(files) == 1:
            found.append(files[0])
        elif inner != mask_folder(folder) and format_name(inner) == "dicom":
            found.append(inner)
    return found


def _is_mask(path: Path, role: str) -> bool:
    return ending(path).lower().startswith(".seg.") or is_named_like_mask(role)


def _share_their_roles(folders: Sequence[CaseFolder]) -> bool:
    """Return whether most folders hold one image, or the same few channels."""
    usual = _role_keys(_commonest(folders))
    alike = sum(_role_keys(folder) == usual for folder in folders)
    if len(usual) <= 1:
        return True
    return len(usual) <= _MOST_CHANNELS and 2 * alike >= len(folders) and not _are_serial(usual)


def _are_serial(roles: Sequence[str]) -> bool:
    """Return whether the names count slices or pictures, as `img_1` and `img_2` do, and not channels."""
    if all(map(_NUMBERED_CHANNEL.fullmatch, roles)):
        return False
    patterns = {re.sub(r"\d+", "0", role) for role in roles}
    return len(patterns) == 1


def _is_one_case(folder: CaseFolder) -> bool:
    """Return false where several of its images have a mask of their own."""
    images = tuple(filter(None, map(name_key, folder.images.values())))
    paired = [role for role in folder.masks.values() if name_key(role).startswith(images)]
    return len(paired) < 2


def _role_keys(folder: CaseFolder) -> tuple[str, ...]:
    """Return what folders must share. A lone image may have any name."""
    return tuple(sorted(map(name_key, folder.images.values()))) if len(folder.images) > 1 else ("",)


def _commonest(folders: Sequence[CaseFolder]) -> CaseFolder:
    counts = Counter(map(_role_keys, folders))
    return max(folders, key=lambda folder: (counts[_role_keys(folder)], len(folder.images)))


def _usual_roles(folders: Sequence[CaseFolder]) -> list[str]:
    roles = [role or "image" for role in _commonest(folders).images.values()]
    return sorted(roles, key=lambda role: natural_order(role.casefold()))


def _channel_order(roles: list[str], description: Description) -> list[str]:
    """Return the order that `dataset.json` gives, if it names the channels, and otherwise the alphabet's."""
    declared = list(description.channel_names)
    if not declared or all(role.isdecimal() for role in roles):
        return roles
    if sorted(map(name_key, declared)) != sorted(map(name_key, roles)):
        raise InputError(
            f"{description.path}: names the channels {format_list(declared, 12)}, but the cases' files are called "
            f"{format_list(roles, 12)}. Give the channels their files' names."
        )
    return declared


def _images_of(folder: CaseFolder, names: Sequence[str]) -> tuple[Path, ...]:
    if len(folder.images) == len(names) == 1:
        return tuple(folder.images)
    named = replace(folder, images={path: role or "image" for path, role in folder.images.items()}).channels(names)
    if named is None or len(named) < len(folder.images):
        held = format_list(path.name for path in folder.images) or "no image"
        wanted = f"one for each of {format_list(names, 12)}" if len(names) > 1 else "one image"
        raise InputError(
            f"{folder.path}: holds {held}, but the other cases' folders hold {wanted}. Add, rename or move these "
            f"files, or {_GIVE_A_TABLE}."
        )
    return named


def _label_of(folder: CaseFolder) -> Path:
    if not folder.masks:
        raise InputError(
            f"{folder.path}: holds no label, as the other cases' folders do. Add it, with seg, mask or label in its "
            "name, or move this folder away."
        )
    if len(folder.masks) > 1:
        raise _several_masks(folder)
    return next(iter(folder.masks))


def _require_no_mask_among_images(folder: CaseFolder) -> None:
    """A second mask would be read as a channel, and give the answer away."""
    if roles := folder.masks_by_content():
        raise _several_masks(folder.with_masks(roles))


def _several_masks(folder: CaseFolder) -> InputError:
    return InputError(
        f"{folder.path}: holds several masks: {format_list(path.name for path in folder.masks)}. If each is one class, move "
        f"them into segmentations/ there. Otherwise keep one, or {_GIVE_A_TABLE}."
    )
