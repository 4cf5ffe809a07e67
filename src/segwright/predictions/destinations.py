"""Where a prediction's files go."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from segwright.data.labels.scheme import LabelScheme
from segwright.errors import InputError
from segwright.inference.options import UNCERTAINTY_MAPS, Options
from segwright.inference.task import TaskPrediction, list_task_types
from segwright.predictions.tables import CONFIDENCE_TABLE
from segwright.volumes.formats import mask_ending

OVERLAYS = "overlays"
_BEYOND_PICTURES = [-1]  # values that only a format for volumes can hold
_IGNORES_CASE = sys.platform != "linux"


@dataclass(frozen=True, kw_only=True)
class Destination:
    """The paths of one case's results."""

    unfinished: Path
    """The folder in which blocks gather."""
    mask: Path | None = None
    maps: Mapping[str, Path] = field(default_factory=dict)
    overlay: Path | None = None
    case_table: Path | None = None

    @property
    def files(self) -> list[Path]:
        """All that are written for the case, the mask first."""
        return [path for path in (self.mask, *self.maps.values(), self.overlay, self.case_table) if path]


def find_destination(
    out: Path,
    case: str,
    image: Path,
    task: TaskPrediction,
    options: Options | None = None,
    *,
    overlay: bool = False,
    validation: bool = False,
) -> Destination:
    """Return where a case's results go, in formats that suit its image's file. Validation cases get no table each."""
    maps = list(task.maps)
    if options and options.probabilities:
        maps.append("probabilities")
    if options and options.uncertainty:
        maps += UNCERTAINTY_MAPS
    return Destination(
        unfinished=out / f"{case}.unfinished",
        mask=mask_path(out, case, image, task.labels) if task.writes_masks else None,
        maps={name: out / name / (case + mask_ending(image, _BEYOND_PICTURES)) for name in maps},
        overlay=out / OVERLAYS / f"{case}.png" if overlay else None,
        case_table=out / task.case_table_folder / f"{case}.csv" if task.case_table_folder and not validation else None,
    )


def mask_path(out: Path, case: str, image: Path, labels: LabelScheme) -> Path:
    """Return the path of a case's mask, in its image's format if that can hold the labels."""
    values = [0] if labels.in_colour else labels.values
    return out / (case + mask_ending(image, _BEYOND_PICTURES if labels.overlap else values))


def list_table_names() -> list[str]:
    """Return the name of every table of all cases that a prediction of any task can write."""
    return [*dict.fromkeys(task.table for task in list_task_types() if task.table), CONFIDENCE_TABLE]


def list_map_folders() -> list[str]:
    """Return the name of every folder of maps that a prediction of any task can write."""
    return ["probabilities", *UNCERTAINTY_MAPS, *(name for task in list_task_types() for name in task.maps)]


def list_result_folders() -> list[str]:
    """Return the name of every folder that a prediction of any task can write: maps, overlays and cases' tables."""
    return [*list_map_folders(), OVERLAYS, *filter(None, (task.case_table_folder for task in list_task_types()))]


def require_distinct(destinations: Iterable[Destination]) -> None:
    """Refuse names that differ only in their letter case, on a system that takes them for one."""
    if not _IGNORES_CASE:
        return
    spellings: dict[str, Path] = {}
    for path in (path for destination in destinations for path in destination.files):
        first = spellings.setdefault(str(path).casefold(), path)
        if str(first) != str(path):
            raise InputError(f"{path} and {first}: would be one file here. Rename one input.")
