"""The layout with a folder for each case, which contains its images and its label: BraTS, KiTS, TotalSegmentator."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segwright.data.case import Case
from segwright.data.description import Description, name_key
from segwright.data.layouts.mask_detection import is_named_like_image, is_named_like_mask, looks_like_mask
from segwright.data.naming import LAYOUT_FOLDER, natural_sort_key, split_words, strip_case_name
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.storage.origins import last_origin
from segwright.volumes.formats.names import file_extension, format_name, image_files, outline_files, stem, subfolders

MASK_FOLDERS = ("segmentations", "labels", "masks")
_SPLIT_FOLDER = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)
_NUMBERED_CHANNEL = re.compile(r"t[12]w?|(c|ch|channel|echo|b|w|mod|modality|phase)\d+|(im(g|age))?000\d")
_VOLUME_EXTENSIONS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
_DICOM_EXTENSIONS = ("", ".dcm", ".dicom", ".ima")
_TABLE_REMEDY = "name each case's files in a table of cases, with the columns image (or image_0, image_1) and label"


@dataclass(frozen=True)
class CaseFolder:
    """The files in one case's folder, each with its role: `flair` for `P003/P003_flair.nii.gz`."""

    path: Path
    images: dict[Path, str]
    masks: dict[Path, str]

    @staticmethod
    def scan(folder: Path) -> "CaseFolder":
        """Sort a folder's files into images and masks, by their names alone."""
        roles = _find_roles(folder)
        masks = {path: role for path, role in roles.items() if _is_mask(path, role)}
        images = {path: role for path, role in roles.items() if path not in masks}
        nested = find_mask_folder(folder)
        if nested:
            masks[nested] = nested.name
        outlines = outline_files(folder) if images and not masks else []
        if len(outlines) == 1 and not last_origin(outlines[0]):
            masks[outlines[0]] = "label"
        return CaseFolder(folder, images, masks)

    @property
    def channel_keys(self) -> tuple[str, ...]:
        """The sorted keys of the images' roles, which must match across cases. A single image may have any name."""
        return tuple(sorted(map(name_key, self.images.values()))) if len(self.images) > 1 else ()

    def move_to_masks(self, roles: Sequence[str]) -> "CaseFolder":
        """Return a copy in which the images of those roles are masks."""
        keys = set(map(name_key, roles))
        masks = {path: role for path, role in self.images.items() if name_key(role) in keys}
        images = {path: role for path, role in self.images.items() if path not in masks}
        return CaseFolder(self.path, images, self.masks | masks)

    def find_unnamed_masks(self) -> list[str]:
        """Return the roles of the files that are named like images but contain masks."""
        if len(self.images) < 2:
            return []
        return [role for path, role in self.images.items() if not is_named_like_image(role) and looks_like_mask(path)]

    def find_channels(self, names: Sequence[str]) -> tuple[Path, ...]:
        """Return the file of each named channel, or () unless every channel has exactly one file."""
        found = [[path for path, role in self.images.items() if name_key(role) == name_key(name)] for name in names]
        return tuple(paths[0] for paths in found) if all(len(paths) == 1 for paths in found) else ()


def find_mask_folder(folder: Path) -> Path | None:
    """Return the folder of masks within a case's folder, if it has one."""
    return next((path for path in subfolders(folder) if path.name.lower() in MASK_FOLDERS), None)


def find_case_folders(root: Path) -> list[CaseFolder]:
    """Return the case folders in `root`, or [] unless each seems to contain images and one label."""
    cohorts = [path for path in subfolders(root) if not LAYOUT_FOLDER.fullmatch(path.name)]  # as BraTS's HGG and LGG
    folders = _scan_subfolders(root) or [folder for cohort in cohorts for folder in _scan_subfolders(cohort)]
    if any(_SPLIT_FOLDER.fullmatch(name) for folder in folders for name in folder.path.relative_to(root).parts):
        return []
    if folders and not any(folder.masks for folder in folders) and _have_same_channels(folders):
        roles = folders[0].find_unnamed_masks()
        folders = [folder.move_to_masks(roles) for folder in folders]
    labelled = [folder for folder in folders if folder.images and folder.masks]
    are_cases = any(map(_is_one_case, labelled)) and _have_same_channels(labelled)
    return folders if are_cases and any(map(_contains_image, labelled[:3])) else []


def read_case_folders(
    folders: Sequence[CaseFolder], description: Description, faults: Faults
) -> tuple[dict[str, Case], Description]:
    """Return the cases in the folders, and the description with the names of their channels."""
    channels = _name_channels([folder for folder in folders if folder.images and folder.masks], description)
    cases: dict[str, Case] = {}
    for folder, name in zip(folders, name_case_folders([folder.path for folder in folders]), strict=True):
        with faults.collect():
            images = _select_images(folder, channels)
            # A second mask would be read as a channel and leak the ground truth. Checking one case is enough.
            unnamed_masks = [] if cases else folder.find_unnamed_masks()
            if unnamed_masks:
                raise _several_masks_error(folder.move_to_masks(unnamed_masks))
            if name in cases:
                other = cases[name].label.parent
                raise InputError(f"{folder.path} and {other}: both are the case '{name}'. Rename one.")
            if not folder.masks:
                remedy = "Add it, with seg, mask or label in its name, or move this folder away."
                raise InputError(f"{folder.path}: holds no label, unlike the other cases' folders. {remedy}")
            if len(folder.masks) > 1:
                raise _several_masks_error(folder)
            cases[name] = Case(name, images, next(iter(folder.masks)))
    if cases:
        first = next(iter(cases.values()))
        message = "Each folder is one case. In %s, the label is %s, and the channels are, in this order: %s."
        log.info(message, first.name, first.label.name, format_list((path.name for path in first.images), 12))
    if len(channels) > 1 and not all(map(str.isdecimal, channels)):
        description = replace(description, channel_names=tuple(channels))
    return cases, description


def name_case_folders(folders: Sequence[Path]) -> list[str]:
    """Return each folder's case name. Repeated names are visits: `P1/baseline` becomes `P1_baseline`."""
    names = list(map(stem, folders))
    if len(set(names)) == len(names):
        return names
    return [f"{folder.absolute().parent.name}_{stem(folder)}" for folder in folders]


def _scan_subfolders(parent: Path) -> list[CaseFolder]:
    return [folder for folder in map(CaseFolder.scan, subfolders(parent)) if folder.images or folder.masks]


def _find_roles(folder: Path) -> dict[Path, str]:
    """Return each file's name without the folder's, and without a case number that all the names share."""
    files = image_files(folder)
    slices = [path for path in files if path.is_file() and file_extension(path).lower() in _DICOM_EXTENSIONS]
    volumes = [path for path in files if file_extension(path).lower().endswith(_VOLUME_EXTENSIONS)]
    if volumes and len(slices) >= 3 and not any(is_named_like_image(stem(path)) for path in slices):
        # Files such as `seg.nii.gz` lie among the slices of a DICOM series, which is then the image.
        return {folder: "image"} | {path: strip_case_name(stem(path), folder.name) for path in volumes}
    if all(_is_mask(path, strip_case_name(stem(path), folder.name)) for path in files):
        files += _find_nested_images(folder)
    roles = {path: strip_case_name(stem(path), folder.name) for path in files}
    if len(roles) < 2:
        return roles
    shared = set.intersection(*(set(split_words(role)) for role in roles.values()))
    if not any(map(str.isdigit, "".join(shared))):
        return roles
    return {path: "_".join(word for word in split_words(role) if word not in shared) for path, role in roles.items()}


def _find_nested_images(folder: Path) -> list[Path]:
    """Return the DICOM series in a case's folder, or the one file in its `images`."""
    found = []
    for inner in subfolders(folder):
        files = image_files(inner)
        if inner.name.lower() in ("image", "images") and len(files) == 1:
            found += files
        elif inner != find_mask_folder(folder) and format_name(inner) == "dicom":
            found.append(inner)
    return found


def _is_mask(path: Path, role: str) -> bool:
    return file_extension(path).lower().startswith(".seg.") or is_named_like_mask(role)


def _contains_image(folder: CaseFolder) -> bool:
    images = folder.images.items()
    return any(is_named_like_image(role) or not looks_like_mask(path, if_blank=True) for path, role in images)


def _is_one_case(folder: CaseFolder) -> bool:
    """Return False if several of the folder's images each have a separate mask."""
    image_keys = tuple(filter(None, map(name_key, folder.images.values())))
    return sum(name_key(role).startswith(image_keys) for role in folder.masks.values()) < 2


def _find_typical(folders: Sequence[CaseFolder]) -> CaseFolder:
    counts = Counter(folder.channel_keys for folder in folders)
    return max(folders, key=lambda folder: (counts[folder.channel_keys], len(folder.images)))


def _have_same_channels(folders: Sequence[CaseFolder]) -> bool:
    """Return whether most folders contain one image, or the same few channels."""
    keys = _find_typical(folders).channel_keys
    if not keys:
        return True
    # Names such as `img_1` and `img_2` number slices or separate images, not channels.
    patterns = {re.sub(r"\d+", "0", key) for key in keys}
    are_serial = len(patterns) == 1 and not all(map(_NUMBERED_CHANNEL.fullmatch, keys))
    matching = sum(folder.channel_keys == keys for folder in folders)
    return len(keys) <= 100 and 2 * matching >= len(folders) and not are_serial


def _name_channels(folders: Sequence[CaseFolder], description: Description) -> list[str]:
    """Return the channel names, in the order of `dataset.json` if it lists them, or else alphabetically."""
    roles = [role or "image" for role in _find_typical(folders).images.values()]
    roles.sort(key=lambda role: natural_sort_key(role.casefold()))
    declared = list(description.channel_names)
    if len(roles) == 1 or not declared or all(map(str.isdecimal, roles)):
        return roles
    if sorted(map(name_key, declared)) != sorted(map(name_key, roles)):
        raise InputError(
            f"{description.path}: names the channels {format_list(declared, 12)}, but the cases' files are called "
            f"{format_list(roles, 12)}. Give the channels their files' names."
        )
    return declared


def _select_images(folder: CaseFolder, channels: Sequence[str]) -> tuple[Path, ...]:
    if len(folder.images) == len(channels) == 1:
        return tuple(folder.images)
    roles = {path: role or "image" for path, role in folder.images.items()}
    images = replace(folder, images=roles).find_channels(channels)
    if not images or len(images) < len(roles):
        found = format_list(path.name for path in roles) or "no image"
        wanted = f"one for each of {format_list(channels, 12)}" if len(channels) > 1 else "one image"
        raise InputError(
            f"{folder.path}: holds {found}, but the other cases' folders hold {wanted}. Add, rename or move these "
            f"files, or {_TABLE_REMEDY}."
        )
    return images


def _several_masks_error(folder: CaseFolder) -> InputError:
    return InputError(
        f"{folder.path}: holds several masks: {format_list(path.name for path in folder.masks)}. If each is one "
        f"class, move them into segmentations/ there. Otherwise keep one, or {_TABLE_REMEDY}."
    )
