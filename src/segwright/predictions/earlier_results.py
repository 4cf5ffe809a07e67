"""The results that a folder holds already, and moving them out of the way."""

import logging
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from segwright.data import label_record
from segwright.data.findings import TABLES
from segwright.errors import format_list
from segwright.predictions import confidences, finding_files
from segwright.predictions.case_tables import table_origin
from segwright.predictions.destinations import MAP_FOLDERS, OBJECTS, OVERLAYS
from segwright.storage.atomic import make_folder
from segwright.storage.origins import UNKNOWN, Origin, delete, last_origin, move_record, recorded_parts
from segwright.volumes import legacy_marks
from segwright.volumes.formats import files_of
from segwright.volumes.formats.names import ending, image_files, stem
from segwright.volumes.saving import is_own

CHANNELS = "probabilities/channels.json"
IMAGE_LIST = "images.txt"
TABLE_NAMES = (*TABLES.values(), confidences.FILE_NAME)
RESULT_FOLDERS = (*MAP_FOLDERS, OVERLAYS, OBJECTS)
_DESCRIPTIONS = (label_record.FILE_NAME, finding_files.INDEX, CHANNELS, IMAGE_LIST)
log = logging.getLogger(__name__)


def earlier_results(out: Path) -> dict[Path, Origin]:
    """Segwright's masks, maps, overlays and tables in the folder, with their origins. Some may have been edited."""
    found = {}
    for path in _candidates(out):
        origin = last_origin(path) or _legacy_origin(path, out)
        if origin and not origin.saved_by_user:
            lacks_case = not origin.inputs and not is_table(path, out)
            found[path] = origin.model_copy(update={"inputs": {_case_of(path): UNKNOWN}}) if lacks_case else origin
    return found


def is_table(path: Path, out: Path) -> bool:
    """Whether a result has rows for many cases. All others are of one case."""
    return path.parent == out and path.name in TABLE_NAMES


def is_predictions_part(path: Path) -> bool:
    """Whether the name is one that a prediction gives to what lies beside its results."""
    name = path.name
    return (
        name in (*RESULT_FOLDERS, *_DESCRIPTIONS) or name.startswith((".", "earlier-")) or name.endswith(".unfinished")
    )


@dataclass(frozen=True)
class SetAside:
    """Results that were moved to `OUT/earlier-N`, where they cannot pass for the new ones."""

    folder: Path
    parts: Mapping[Path, list[Path]]
    """The files of each result there."""
    origins: Mapping[Path, Origin]

    @staticmethod
    def of(out: Path, results: Mapping[Path, Origin]) -> "SetAside":
        """Moves the results, and gives them a copy of the files that describe them."""
        folder = next(out / f"earlier-{number}" for number in count(1) if not (out / f"earlier-{number}").exists())
        for name in _DESCRIPTIONS:
            if (out / name).is_file():
                make_folder((folder / name).parent)
                shutil.copyfile(out / name, folder / name)
        parts = {}
        for path in results:
            target = folder / path.parent.relative_to(out)
            make_folder(target)
            parts[path] = [part.replace(target / part.name) for part in _parts(path)]
            move_record(path, target)
        return SetAside(folder, parts, results)

    def discard(self, replaced: Collection[str]) -> None:
        """Deletes the results of those cases, and says where the others are kept."""
        kept = [path for path, origin in self.origins.items() if any(case not in replaced for case in origin.inputs)]
        if not kept:
            shutil.rmtree(self.folder, ignore_errors=not self.folder.exists())
            return
        for path in self.parts.keys() - kept:
            for part in self.parts[path]:
                delete(part)
        names = [path.relative_to(self.folder.parent).as_posix() for path in sorted(kept)]
        log.warning("The earlier results %s were not replaced, and were moved to %s.", format_list(names), self.folder)


def clear_validation(folder: Path) -> None:
    """Empties a run's `validation/` for a new model's results. What the run did not leave there is only moved."""
    results = earlier_results(folder)
    others = {}
    for path in _candidates(folder):
        if path in results and results[path].model == UNKNOWN and is_own(path):
            for part in _parts(path):
                delete(part)
        else:
            others[path] = Origin(inputs={_case_of(path): UNKNOWN})
    if others:
        SetAside.of(folder, others).discard(())


def _candidates(out: Path) -> list[Path]:
    folders = [out, *(out / name for name in (*MAP_FOLDERS, OVERLAYS))]
    paths = [path for folder in folders if folder.is_dir() for path in image_files(folder)]
    paths += sorted((out / OBJECTS).glob("[!.]*.csv"))
    return paths + [out / name for name in TABLE_NAMES if (out / name).is_file()]


def _legacy_origin(path: Path, out: Path) -> Origin | None:
    if is_table(path, out):
        return table_origin(path) if legacy_marks.is_unedited(path) else None
    is_volume = path.parent == out or path.parent.name in MAP_FOLDERS
    is_marked = legacy_marks.is_mask(path) if is_volume else legacy_marks.is_unedited(path)
    return Origin() if is_marked else None


def _case_of(path: Path) -> str:
    return stem(path) if ending(path) else path.stem


def _parts(path: Path) -> list[Path]:
    """The file, with those that hold a header's voxels."""
    if last_origin(path) is None and legacy_marks.is_mask(path) and path.is_file():
        return files_of(path)
    return [part for part in recorded_parts(path) if part.exists()]
