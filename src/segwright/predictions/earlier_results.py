"""Find the existing results in an output folder, and move them to a backup folder."""

import shutil
from collections.abc import Collection, Mapping
from itertools import count, filterfalse
from pathlib import Path

from segwright.data import label_record
from segwright.errors import format_list
from segwright.logs import log
from segwright.predictions.destinations import OVERLAYS, list_map_folders, list_result_folders, list_table_names
from segwright.predictions.tables import INDEX_NAME, table_origin
from segwright.storage.atomic import make_folder
from segwright.storage.origins import UNKNOWN, Origin, delete, last_origin, move_record, recorded_parts
from segwright.volumes import release_0_1
from segwright.volumes.formats import list_source_files
from segwright.volumes.formats.names import file_extension, image_files, outline_files, outline_format, stem, subfolders
from segwright.volumes.saving import is_unedited_output

CHANNELS_FILE = "probabilities/channels.json"
IMAGE_LIST = "images.txt"
BACKUP_PREFIX = "earlier-"
_DESCRIPTIONS = (label_record.FILE_NAME, INDEX_NAME, CHANNELS_FILE, IMAGE_LIST)


def find_earlier_results(out: Path) -> dict[Path, Origin]:
    """Return Segwright's masks, maps, overlays and tables in the folder, with their origins. Some may be edited."""
    found = {}
    for path in _list_candidates(out):
        origin = last_origin(path) or _legacy_origin(path, out)
        if origin and not origin.saved_by_user:
            lacks_case = not origin.inputs and not is_table(path, out)
            found[path] = origin.model_copy(update={"inputs": {_case_name(path): UNKNOWN}}) if lacks_case else origin
    return found


def is_table(path: Path, out: Path) -> bool:
    """Return whether a result is a table of many cases. Every other result belongs to one case."""
    return path.parent == out and not file_extension(path) and path.name in list_table_names()


def is_auxiliary(path: Path) -> bool:
    """Return whether the path is named like a file or folder that a prediction writes beside its masks."""
    name = path.name
    is_temporary = name.startswith((".", BACKUP_PREFIX)) or name.endswith(".unfinished")
    return is_temporary or name in (*list_result_folders(), *_DESCRIPTIONS)


class Backup:
    """Moves results to `OUT/earlier-N`, so they are not mistaken for new results, and copies their metadata files."""

    def __init__(self, out: Path, results: Mapping[Path, Origin]) -> None:
        self._folder = next(filterfalse(Path.exists, (out / f"{BACKUP_PREFIX}{n}" for n in count(1))))
        self._origins = results
        self._moved: dict[Path, list[Path]] = {}
        for name in _DESCRIPTIONS:
            if (out / name).is_file():
                make_folder((self._folder / name).parent)
                shutil.copyfile(out / name, self._folder / name)
        for path in results:
            target = self._folder / path.parent.relative_to(out)
            make_folder(target)
            self._moved[path] = [part.replace(target / part.name) for part in _list_parts(path)]
            move_record(path, target)

    def discard(self, replaced: Collection[str]) -> None:
        """Delete the backups of the replaced cases, and log where the remaining backups are."""
        kept = [path for path, origin in self._origins.items() if any(case not in replaced for case in origin.inputs)]
        if not kept:
            shutil.rmtree(self._folder, ignore_errors=not self._folder.exists())
            return
        for path in self._moved.keys() - kept:
            for part in self._moved[path]:
                delete(part)
        names = format_list(path.relative_to(self._folder.parent).as_posix() for path in sorted(kept))
        log.warning("The earlier results %s were not replaced, and were moved to %s.", names, self._folder)


def clear_validation(folder: Path) -> None:
    """Empty a run's `validation/` for a new model's results. Files that the run did not write are only moved."""
    results = find_earlier_results(folder)
    others = {}
    for path in _list_candidates(folder):
        if path in results and results[path].model == UNKNOWN and is_unedited_output(path):
            for part in _list_parts(path):
                delete(part)
        else:
            others[path] = Origin(inputs={_case_name(path): UNKNOWN})
    if others:
        Backup(folder, others).discard(())


def _list_candidates(out: Path) -> list[Path]:
    image_folders = [*list_map_folders(), OVERLAYS]
    paths = [*image_files(out), *filter(last_origin, [*subfolders(out), *outline_files(out)])] if out.is_dir() else []
    for name in list_result_folders():
        if (out / name).is_dir():
            paths += image_files(out / name) if name in image_folders else sorted((out / name).glob("[!.]*.csv"))
    return paths + [out / name for name in list_table_names() if (out / name).is_file()]


def _legacy_origin(path: Path, out: Path) -> Origin | None:
    if is_table(path, out):
        return table_origin(path) if release_0_1.is_unedited(path) else None
    is_volume = path.parent == out or path.parent.name in list_map_folders()
    is_marked = release_0_1.is_mask(path) if is_volume else release_0_1.is_unedited(path)
    return Origin() if is_marked else None


def _case_name(path: Path) -> str:
    return stem(path) if file_extension(path) or outline_format(path) else path.stem


def _list_parts(path: Path) -> list[Path]:
    """Return the result's files: the file itself, and any data files that its header refers to."""
    if last_origin(path) is None and release_0_1.is_mask(path) and path.is_file():
        return list_source_files(path)
    return [part for part in recorded_parts(path) if part.exists()]
