"""Choose the output paths of each case's results, and write the results."""

import sys
from collections.abc import Collection
from pathlib import Path

from segwright.errors import InputError
from segwright.inference.options import UNCERTAINTY_MAPS, Options, list_task_types
from segwright.inference.prediction import Prediction, encode_map
from segwright.inference.task import TaskPrediction
from segwright.predictions.mask_formats import find_extension, save_in_format
from segwright.predictions.tables import CONFIDENCE_TABLE, OBJECT_TABLE, VOLUME_TABLE, write_rows
from segwright.storage.origins import Origin, delete
from segwright.volumes.formats import mask_extension
from segwright.volumes.frames import list_frames
from segwright.volumes.saving import require_replaceable, save_result
from segwright.volumes.volume import Volume, get_classes

OVERLAYS = "overlays"
_VOLUME_ONLY = [-1]  # label values that no 2D image format can store, to force a volume format
_IGNORES_CASE = sys.platform != "linux"


class Destination:
    """The paths of one case's results, in formats that suit its image's file and can store the label values."""

    def __init__(
        self, out: Path, case: str, image: Path, task: TaskPrediction, options: Options, overlay: bool = False
    ) -> None:
        self._task = task
        self._options = options
        self._image = image
        values = [0] if task.labels.in_colour else task.labels.values
        suffix = mask_extension(image, _VOLUME_ONLY if task.labels.overlap else values) if task.writes_masks else None
        if options.format:
            suffix = find_extension(options.format, image)
        self.mask = None if suffix is None else out / (case + suffix)
        maps = list(task.maps)
        if options.probabilities:
            maps.append("probabilities")
        if options.uncertainty:
            maps += UNCERTAINTY_MAPS
        self.maps = {name: out / name / (case + mask_extension(image, _VOLUME_ONLY)) for name in maps}
        self.overlay = out / OVERLAYS / f"{case}.png" if overlay else None
        self.case_table = out / task.case_table_folder / f"{case}.csv" if task.case_table_folder else None
        self.unfinished = out / f"{case}.unfinished"
        """The working folder of a prediction in blocks."""

    @property
    def files(self) -> list[Path]:
        """All the files that are written for the case, the mask first."""
        return [path for path in (self.mask, *self.maps.values(), self.overlay, self.case_table) if path]

    def is_series(self, mask: Volume) -> bool:
        """Return whether the mask is of several frames, whose table is that case's part of `objects.csv`."""
        return self._task.numbers_objects and bool(self._task.data and list_frames(mask, self._task.data.dims))

    def write(self, prediction: Prediction, origin: Origin) -> None:
        """Write the mask, the maps and the per-case table. A mask with too many ids for a PNG becomes a TIFF."""
        if self.mask and prediction.mask and self._options.format:
            save_in_format(
                self._options.format,
                prediction.mask,
                self._image,
                self._task,
                self.mask,
                origin,
                get_classes(prediction.mask),
            )
        elif self.mask and prediction.mask:
            mask = self._task.encode_mask(prediction.mask)
            planned = self.mask
            if planned.suffix.lower() == ".png" and mask.voxels.dtype.itemsize > 2:
                self.mask = planned.with_suffix(".tif")
            save_result(mask, self.mask, origin)
            if self.mask != planned:
                require_replaceable(planned)
                delete(planned)  # an earlier PNG would be mistaken for this case's mask
        for name, path in self.maps.items():
            save_result(encode_map(name, prediction.maps[name], self._options.settings), path, origin)
        if self.case_table and prediction.mask and not self.is_series(prediction.mask):
            write_rows(self.case_table, self._task.case_table(prediction.mask, self._options), origin)


def list_table_names() -> list[str]:
    """Return the name of every multi-case table that a prediction of any task can write."""
    tables = dict.fromkeys(task.table for task in list_task_types() if task.table)
    return [*tables, CONFIDENCE_TABLE, VOLUME_TABLE, OBJECT_TABLE]


def list_map_folders() -> list[str]:
    """Return the name of every folder of maps that a prediction of any task can write."""
    return ["probabilities", *UNCERTAINTY_MAPS, *(name for task in list_task_types() for name in task.maps)]


def list_result_folders() -> list[str]:
    """Return the name of every folder that a prediction of any task can write: maps, overlays and per-case tables."""
    return [*list_map_folders(), OVERLAYS, *filter(None, (task.case_table_folder for task in list_task_types()))]


def require_distinct(destinations: Collection[Destination]) -> None:
    """Refuse a case's folder that is named like another result, or names that this system would take for one."""
    for mask in filter(None, (destination.mask for destination in destinations)):
        if mask.name.casefold() in (*list_result_folders(), *list_table_names()):
            raise InputError(f"{mask}: is the name of other results. Rename that case.")
    if not _IGNORES_CASE:
        return
    spellings: dict[str, Path] = {}
    for path in (path for destination in destinations for path in destination.files):
        first = spellings.setdefault(str(path).casefold(), path)
        if str(first) != str(path):
            raise InputError(f"{path} and {first}: would be one file here. Rename one input.")
