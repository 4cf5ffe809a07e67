"""Write one case's results."""

from pathlib import Path

from segwright.inference.options import Options
from segwright.inference.prediction import Prediction
from segwright.inference.storing import encode_map
from segwright.inference.task import TaskPrediction
from segwright.predictions.destinations import Destination
from segwright.predictions.tables import write_rows
from segwright.storage.origins import Origin, delete
from segwright.volumes.saving import require_replaceable, save_result
from segwright.volumes.volume import Volume


def write_prediction(
    task: TaskPrediction,
    prediction: Prediction,
    destination: Destination,
    options: Options | None = None,
    origin: Origin | None = None,
) -> Path | None:
    """Write a case's mask, its maps and its own table, and return the mask's path if it has a mask."""
    options = options or Options()
    origin = origin or Origin()
    path = None
    if destination.mask and prediction.mask:
        path = _write_mask(task.encode_mask(prediction.mask), destination.mask, origin)
    for name, map_path in destination.maps.items():
        save_result(encode_map(name, prediction.maps[name], options.settings), map_path, origin)
    if destination.case_table and prediction.mask:
        write_rows(destination.case_table, task.case_table(prediction.mask, options), origin)
    return path


def _write_mask(mask: Volume, path: Path, origin: Origin) -> Path:
    if path.suffix.lower() != ".png" or mask.voxels.dtype.itemsize <= 2:
        save_result(mask, path, origin)
        return path
    save_result(mask, path.with_suffix(".tif"), origin)  # a PNG cannot hold so many ids
    require_replaceable(path)
    delete(path)  # an earlier mask of ours would pass for this case's
    return path.with_suffix(".tif")
