"""Find the cases in a data folder that holds a folder of images for each class."""

import logging
import re
from pathlib import Path

from segwright.data.annotation_layout import IMAGE_FOLDERS, LABEL_FOLDERS, CaseLabels, Images, find_subfolder
from segwright.data.annotations import ImageLabel
from segwright.data.case_folders import mask_folder
from segwright.data.inputs import in_class_folders
from segwright.data.layout import image_and_label_folders
from segwright.errors import Faults, InputError, format_list
from segwright.volumes.formats.names import image_files, is_collection, subfolders

_NOT_A_CLASS = re.compile(
    r"(images?|labels?|masks?|seg(mentations?)?|gt|raw|train(ing)?|val(id(ation)?)?|test(ing)?)(tr|ts)?", re.IGNORECASE
)
log = logging.getLogger(__name__)


def image_root(data: Path) -> Path:
    """Return the data folder's `images`, or the folder itself if it has none."""
    return find_subfolder(data, IMAGE_FOLDERS) or data


def find_class_folders(data: Path) -> list[Path]:
    """Return the folders of images, if there are several with several images each, and none is named like masks."""
    if not data.is_dir() or image_and_label_folders(data) or find_subfolder(data, LABEL_FOLDERS):
        return []
    folders = [path for path in subfolders(image_root(data)) if image_files(path)]
    if len(folders) < 2 or any(
        _NOT_A_CLASS.fullmatch(folder.name) or mask_folder(folder) or len(image_files(folder)) < 2 for folder in folders
    ):
        return []
    return folders


def read_class_folders(data: Path, faults: Faults) -> tuple[Images, CaseLabels]:
    """Return the images in the class folders, and the name of each one's folder as its label."""
    root = image_root(data)
    for path in subfolders(root):
        if _NOT_A_CLASS.fullmatch(path.name):
            raise InputError(
                f"{path}: is not named like a class. "
                "Give a folder that holds one for each class, or a cases.csv with --set target=COLUMN."
            )
    images, folders = in_class_folders(root, faults)
    if not images:
        raise InputError(f"{data}: needs a folder of images for each class, or a cases.csv with a column of classes.")
    stacks = [paths[0] for paths in images.values() if is_collection(paths[0])]
    if stacks:
        log.info("Each folder within a class's is taken as the slices of one volume: %s.", format_list(stacks, 2))
    labels = {name: ImageLabel(folder.name, str(folder)) for name, folder in folders.items()}
    return images, CaseLabels(ImageLabel, labels, folders)
