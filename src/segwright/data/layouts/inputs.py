"""Find the cases among the files, folders and tables that are given to `predict`."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from segwright.data.description import name_key
from segwright.data.images.channel_files import Files, order_channel_files, warn_of_other_modalities
from segwright.data.images.stacks import is_stack
from segwright.data.layouts.archive import find_archive_images
from segwright.data.layouts.bids import find_bids_images, find_bids_root
from segwright.data.layouts.case_folders import CaseFolder, find_mask_folder, name_case_folders
from segwright.data.layouts.case_table import is_table, read_table_images
from segwright.data.layouts.datasets import find_image_and_label_folders
from segwright.data.layouts.mask_detection import (
    find_paired_masks,
    is_mask_word,
    is_named_like_image,
    is_named_like_mask,
)
from segwright.data.naming import LAYOUT_FOLDER, group_channels, index_by_stem, no_images_error, strip_case_name
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.storage.origins import contains_predictions
from segwright.storage.text import read_text
from segwright.volumes.formats.names import (
    drop_voxel_files,
    exists,
    image_files,
    innermost_folder,
    is_collection,
    stem,
    subfolders,
)

Cases = dict[str, Files]
Namings = Sequence[Sequence[str]]  # alternative lists of names for a model's channels
_TABLE_REMEDY = "name each case's files in a CSV table with the column image, or for channels image_0, image_1, ..."


def expand_inputs(inputs: Iterable[Path]) -> list[Path]:
    """Return the inputs as paths, expanding text files, glob patterns and names joined by `@`."""
    paths = []
    for path in inputs:
        if path.suffix.lower() == ".txt" and path.is_file():
            lines = [line.strip().strip('"') for line in read_text(path, 2**26).splitlines() if line.strip()]
            if not lines:
                raise InputError(f"{path}: lists no image. Give one path on each line.")
            paths += [path.parent / line if exists(path.parent / line) else Path(line) for line in lines]
        elif exists(path):
            paths.append(path)
        elif "@" in str(path):
            first, *others = map(Path, filter(None, str(path).split("@")))
            paths += [first, *(other if exists(other) else first.parent / other for other in others)]
        else:
            paths += map(Path, sorted(glob.glob(str(path))) or [str(path)])  # noqa: PTH207
    return paths


def group_inputs(
    inputs: Iterable[Path],
    channels: int,
    faults: Faults,
    *,
    volumes: bool = False,
    out: Path | None = None,
    namings: Namings = (),
) -> Cases:
    """Return each case's image files, for a model with `channels` channels. Errors in single cases go to `faults`.

    If the model takes `volumes`, a folder of slices is one case, and otherwise many. The folder `out` is skipped.
    """
    namings = namings or [[str(index) for index in range(channels)]]
    searched = []
    files = []
    case_folders: dict[Path, Files] = {}
    found: list[tuple[str, Files]] = []
    for path in drop_voxel_files(list(inputs)):
        with faults.collect():
            if not exists(path):
                raise InputError(f"{path}: does not exist. Check the path.")
            if is_table(path):
                found += read_table_images(path, faults, namings).items()
            elif not is_collection(path):
                files.append(path)
            elif _is_listed_in_table(path):
                log.info("%s: its cases are those in cases.csv.", path)
                found += read_table_images(path / "cases.csv", faults, namings).items()
            elif find_bids_root(path) == path:
                found += find_bids_images(path, namings, faults).items()
            else:
                names = [naming[0] for naming in namings]
                series = find_archive_images(path, names, faults, volumes=volumes) if channels == 1 else {}
                found += [(name, (image,)) for name, image in series.items()]
                if series:
                    continue
                entries, folders = _search_folder(path, volumes, out, namings, faults)
                files += entries
                case_folders |= folders
                searched.append(path)
    found += zip(name_case_folders(list(case_folders)), case_folders.values(), strict=True)
    found += group_channels(index_by_stem(files), channels, faults).items()

    cases: Cases = {}
    for name, images in found:
        if cases.setdefault(name, images) != images:
            raise InputError(f"{cases[name][0]} and {images[0]}: both are the case '{name}'. Rename or remove one.")
    for folder in searched:
        warn_of_skipped_folders(folder, (path for images in cases.values() for path in images), out, faults)
    warn_of_other_modalities(cases.values(), namings[0])
    return {name: order_channel_files(images, *namings) for name, images in sorted(cases.items())}


def warn_of_skipped_folders(root: Path, images: Iterable[Path], out: Path | None, faults: Sequence[str]) -> None:
    """Warn of image folders below `root` that contain none of `images`, unless an error already names them."""
    used = {innermost_folder(path) if is_collection(path) else path.parent for path in images}
    unused = [folder for folder in _walk_image_folders(root, out) if folder not in used]
    skipped = [path.relative_to(root) for path in unused if not any(error.startswith(f"{path}:") for error in faults)]
    if skipped:
        message = "%s: %d folder(s) of images are not one case each, and are passed over: %s. To predict them, %s"
        log.warning(message, root, len(skipped), format_list(skipped, 100), _TABLE_REMEDY)


def _walk_image_folders(root: Path, out: Path | None, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the folders at any depth that contain images. Skip masks, predictions, `out` and circular links."""
    ancestors |= {root.resolve()}
    for folder in subfolders(root):
        is_mask_folder = is_mask_word(folder.name.removesuffix("Tr").removesuffix("Ts"))
        if is_mask_folder or folder.resolve() in (*ancestors, out and out.resolve()) or contains_predictions(folder):
            continue
        if not all(is_named_like_mask(stem(path)) for path in image_files(folder)):
            yield folder
        yield from _walk_image_folders(folder, out, ancestors)


def _is_listed_in_table(folder: Path) -> bool:
    """Return whether the folder's cases.csv lists its images, and these lie in subfolders of several cases."""
    cases: Cases = {}
    with suppress(InputError):  # a table that is missing or cannot be read is not needed
        if not image_files(folder):
            cases = read_table_images(folder / "cases.csv", Faults())
    return len({images[0].parent for images in cases.values()}) < len(cases)


def _search_folder(
    root: Path, volumes: bool, out: Path | None, namings: Namings, faults: Faults
) -> tuple[list[Path], dict[Path, Files]]:
    """Return a folder's files and stacks, and the images in each case folder, which may be the folder itself."""
    files = image_files(root)
    if volumes and files and is_stack(root):
        log.info("%s: its %d files are taken as the slices of one volume.", root, len(files))
        return [root], {}
    if len(files) == 1 and find_mask_folder(root) and not find_image_and_label_folders(root):
        return [], {root: tuple(files)}
    folder, names = _scan_folder(root, namings)
    images = _select_images(folder, names) if _is_one_case(folder, names) else ()
    if images:
        return [], {root: images}

    masks = find_paired_masks(files)
    if masks:
        log.info(
            "%s: %s is named as another image's mask, and is passed over.", root, format_list(m.name for m in masks)
        )
    files = [file for file in files if file not in masks]
    stacks = []
    case_folders = {}
    earlier_faults = len(faults)
    for path in subfolders(root):
        if (
            (out and path.resolve() == out.resolve())
            or LAYOUT_FOLDER.fullmatch(path.name)
            or contains_predictions(path)
        ):
            continue
        if volumes and is_stack(path):
            stacks.append(path)
        elif not files:
            with faults.collect():
                images = _select_images(*_scan_folder(path, namings))
                if images:
                    case_folders[path] = images
    if files or stacks or case_folders or len(faults) > earlier_faults:
        return files + stacks, case_folders
    others = [path.relative_to(root) for path in _walk_image_folders(root, out)]
    if not others or any(LAYOUT_FOLDER.fullmatch(path.parts[0]) for path in others):
        raise no_images_error(root)
    raise InputError(
        f"{root}: its images lie in folders that are not one case each directly in it: {format_list(others)}. If each "
        f"file is a case, predict each such folder into a folder of its own. Or {_TABLE_REMEDY}"
    )


def _scan_folder(path: Path, namings: Namings) -> tuple[CaseFolder, Sequence[str]]:
    """Return the folder's files, and the first list of channel names that they match (by default the first list)."""
    folder = CaseFolder.scan(path)
    return folder, next(filter(folder.find_channels, namings), namings[0])


def _is_one_case(folder: CaseFolder, names: Sequence[str]) -> bool:
    if len(names) > 1 and (folder.find_channels(names) or _has_some_channels(folder, names)):
        return not all(map(str.isdecimal, names))
    masks = [strip_case_name(stem(mask), folder.path.name) for mask in folder.masks if mask.is_file()]
    are_channels = len(folder.images) == 1 or all(map(is_named_like_image, folder.images.values()))
    return bool(folder.images) and are_channels and len(masks) == 1 and is_mask_word(masks[0])


def _has_some_channels(folder: CaseFolder, names: Sequence[str]) -> bool:
    keys = {name_key(name) for name in names if not name.isdecimal()}
    return len(names) > 1 and not keys.isdisjoint(map(name_key, folder.images.values()))


def _select_images(folder: CaseFolder, names: Sequence[str]) -> Files:
    """Return a case folder's files in the model's channel order, or () if the folder is not a case."""
    if not folder.images:
        files = image_files(folder.path)
        return tuple(files) if len(files) == 1 else ()  # a single file is an image, whatever its name
    are_numbers = all(map(str.isdecimal, names))
    named = folder.find_channels(names)
    if named and (len(names) > 1 or not are_numbers):
        unused = [path.name for path in folder.images if path not in named]
        if unused:
            log.info("%s: the model has no channel for %s.", folder.path, format_list(unused))
        return named
    if len(folder.images) == 2 and len(names) == 1:
        folder = folder.move_to_masks(folder.find_unnamed_masks())
    is_incomplete = _has_some_channels(folder, names)
    if len(folder.images) < 2 and not is_incomplete:
        return tuple(folder.images)
    numbered = folder.find_channels([f"{index:04d}" for index in range(len(folder.images))])
    if numbered or not (is_incomplete or folder.masks):
        return numbered
    if len(names) == 1 or are_numbers:
        wanted = f"the model takes {len(names)} channel(s), and nothing says which files those are. Give"
    else:
        wanted = f"the model's channels are {format_list(names, 12)}. Name a file after each, or give"
    raise InputError(
        f"{folder.path}: holds {format_list(path.name for path in folder.images)}, but {wanted} a table of cases with "
        "the column image, or image_0, image_1, ... in the order of training."
    )
