"""`segwright.suggest`."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segwright.api.in_memory import write_table
from segwright.api.load import Models, load
from segwright.arguments import check_arguments
from segwright.data.case import Case
from segwright.data.splits.patient_names import parse_patient_id
from segwright.errors import InputError, format_list
from segwright.inference.model import Model
from segwright.inference.options import parse_settings
from segwright.logs import log, show_log
from segwright.planning.checksums import Checksums
from segwright.planning.distribution.image_warnings import pool_warnings
from segwright.planning.training_images import voxel_checksum
from segwright.predictions.command import predict_files
from segwright.predictions.request import Request
from segwright.predictions.suggestions import assess, choose
from segwright.predictions.tables import write_rows
from segwright.reports.progress import show_progress
from segwright.reports.tables import escape_formula
from segwright.runs.run_folder import RunFolder
from segwright.storage.origins import Origin
from segwright.storage.paths import PathLike, parse_paths
from segwright.volumes.orientation import count_dims
from segwright.volumes.saving import require_replaceable

TABLE = "suggestions.csv"


@check_arguments
def suggest(
    model: Models,
    images: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    n: int = 10,
    channels: str | int | Sequence[str | int] | None = None,
    overwrite: bool = False,
    device: str = "auto",
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Return the images whose labels would teach a model most, the best first. Those that it knows are passed over.

    Each has its `case`, its `images`, the `doubt` from 0 to 1, and `where` most of it lies: the first and the last
    index along the axes `z`, `y` and `x` that narrow it down. With `out`, each also has a `draft` mask to correct.

    Args:
        model: A model of segmentation, as for `load`.
        images: Images, folders of images, or a CSV of cases.
        out: The folder for the drafts, and for `suggestions.csv`.
        n: The number of images.
        channels: The channels that the network sees, as for `predict`.
        overwrite: Replace another model's drafts. A corrected draft is never replaced.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        quiet: Log only warnings.
    """
    if n < 1:
        raise InputError(f"n is {n}. Give a number from 1.")
    with show_log(quiet=quiet):
        loaded = load(model, device=device)
        if not loaded.task.writes_masks:
            raise InputError(f"suggest is for models that make masks, and this one's task is {loaded.task.name}.")
        loaded = loaded.adapt(parse_settings(None if channels is None else {"channels": channels}))
        request = Request(models=[loaded], inputs=parse_paths(images), out=Path(out or os.devnull), overwrite=overwrite)
        if out:
            require_replaceable(request.out / TABLE)
        provenance = loaded.task.data.provenance if loaded.task.data else None
        known = provenance.trained_checksums | provenance.held_out_checksums if provenance else set()
        hash_image = Checksums().hash_image
        barred = _find_held_out_patients(loaded, list(request.cases))
        cases = {name: files for name, files in request.cases.items() if name not in barred}
        candidates = {}
        with show_progress() as report, pool_warnings():
            for index, (name, files) in enumerate(cases.items()):
                report(name, index / len(cases))
                with request.faults.collect():
                    if hash_image(Case(name, files, files[0])) in known:
                        continue
                    image = loaded.preprocessor.read(files)
                    if image.read_box or voxel_checksum(image.volume, count_dims(image.volume)) not in known:
                        candidates[name] = assess(loaded, image)
        if not candidates:
            request.faults.refuse()
            raise InputError(f"{format_list(request.inputs)}: the model knows all these images. Give others.")
        for message in request.faults:
            log.warning("%s It is passed over.", message)
        rows = [
            {"case": name, "images": cases[name], "doubt": candidates[name].doubt, "where": candidates[name].where}
            for name in choose(candidates, n)
        ]
        return _write_drafts(request, rows) if out else rows


def _find_held_out_patients(model: Model, names: list[str]) -> set[str]:
    """Return the cases that are named after a run's validation patients, since their labels could never train."""
    folder = RunFolder(model.path or Path(os.devnull))
    record = folder.read_record() if folder.record.is_file() else None
    held_out = record.validation if record and record.is_held_out else ()
    patients = set(map(parse_patient_id, held_out)) - {None, ""}
    return {name for name in names if parse_patient_id(name) in patients}


def _write_drafts(request: Request, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    with TemporaryDirectory() as folder:
        table = write_table(Path(folder), ["case"], [[row["case"], *map(Path.absolute, row["images"])] for row in rows])
        chosen = Request(models=request.models, inputs=[table], out=request.out, overwrite=request.overwrite)
        drafts = dict(zip(chosen.cases, predict_files(chosen), strict=True))
    rows = [row | {"draft": drafts[row["case"]]} for row in rows]
    cells = [[escape_formula(row["case"]), f"{row['doubt']:.3f}", describe_place(row["where"])] for row in rows]
    write_rows(request.out / TABLE, [["case", "doubt", "where"], *cells], Origin(), "utf-8-sig")
    return rows


def describe_place(where: dict[str, tuple[int, int]]) -> str:
    """Return a slice or a region in words."""
    spans = (f"{axis} {first}" + f" to {last}" * (last > first) for axis, (first, last) in where.items())
    return ", ".join(spans) or "all"
