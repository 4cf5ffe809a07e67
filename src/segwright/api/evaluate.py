"""Scores for predictions against the truth, with their report and their table."""

import logging
import math
import os
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from segwright.data.grids import match_grid
from segwright.data.images import read_image
from segwright.data.label_record import LabelRecord
from segwright.data.task_names import task_named
from segwright.errors import InputError, format_list, format_shape
from segwright.evaluation.finding_evaluation import ScoredFindings, images_beside, score_table, table_in
from segwright.evaluation.mask_pairs import Scored, score_masks
from segwright.evaluation.origin import PredictionOrigin
from segwright.evaluation.pairing import find_images
from segwright.logs import record_log, show_log
from segwright.metrics.finding_scores import compare_findings
from segwright.metrics.scores import Scores
from segwright.metrics.scores import compare as compared
from segwright.predictions.placement import require_safe_file
from segwright.reports import page, sheets
from segwright.reports.caveats import with_caveats
from segwright.storage.origins import Origin, write_with_origin
from segwright.storage.paths import PathLike, display_path
from segwright.version import __version__
from segwright.volumes.formats.names import exists
from segwright.volumes.volume import Volume

log = logging.getLogger(__name__)


def evaluate(
    predictions: PathLike,
    truth: PathLike,
    *,
    task: str | None = None,
    tolerance: float | None = None,
    spacing: float | Sequence[float] | None = None,
    threshold: float | None = None,
    background: bool = False,
    trust_grid: bool = False,
    compare: PathLike | None = None,
    csv: PathLike | None = None,
    report: PathLike | None = None,
    images: PathLike | None = None,
    private: bool = False,
    target: str | None = None,
    ignore: int | Literal["none"] | None = None,
) -> Scores:
    """Dice, IoU, surface Dice and HD95 for each case and class, and their means, as plain data.

    Each argument is a mask or a folder of masks, paired by name; `truth` may also be a data folder. `tolerance` is
    surface Dice's, in mm (by default, a voxel's size in plane). `spacing` is the voxel size in mm, (z, y, x), for files
    that state none. With `threshold`, all values above it are one class. `background` scores the value 0 too.
    `trust_grid` pairs voxels by index, whatever the headers say. Where the masks number objects, or `task` is
    `instances`, the objects are matched and scored too. Voxels whose true value is `ignore` do not count. What is not
    given is taken from the model that wrote the predictions; `ignore="none"` sets its ignore value aside.

    Predictions that are a table of counts, boxes or classes, or a folder with one, get that task's scores. `target` is
    the column of the true classes, and by default that of the model.

    `compare` gives other predictions for the same cases. `csv` and `report` are files to write. The report's pictures
    take their `images` from there, or from beside the truth; if it is `private`, it has no pictures or case names.
    """
    if not all(isinstance(path, str | os.PathLike) for path in (predictions, truth, compare or "")):
        raise InputError("evaluate takes the paths of masks or folders. Save a volume first, with its `save`.")
    sizes = [spacing] if isinstance(spacing, int | float) else list(spacing or ())
    if not all(0 < size < math.inf for size in sizes):
        raise InputError(f"The spacing is {format_shape(sizes)}. Give sizes above 0, in mm.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance is {tolerance}. Give a distance of at least 0, in mm.")
    if images and not exists(Path(images)):
        raise InputError(f"{images}: does not exist. Give the folder of the images.")
    if not report and (images or private):
        raise InputError("--images and --private are for the report. Give --report FILE too.")
    for path, ending in ((csv, ".csv"), (report, ".html")):
        if path:
            _require_writable(Path(path), ending)
    if not isinstance(ignore, int | None) and ignore != "none":
        raise InputError(f"ignore is {ignore!r}. Give a label value, or none.")
    task, table = task_named(task), table_in(Path(predictions), task_named(task))
    if table and (tolerance is not None or sizes or background or trust_grid or ignore is not None):
        raise InputError(
            "The tolerance, the spacing, the background, ignore and the grid are for masks. Leave them out."
        )
    if target and not table:
        raise InputError(f"{predictions}: holds no classes.csv, which target is for. Leave it out.")

    origin = PredictionOrigin.of(Path(predictions))
    known = origin.labels
    if compare:  # both are scored against the same truth
        known = PredictionOrigin.of(Path(compare)).labels.model_copy(update=known.model_dump(exclude_defaults=True))
    given = _given(
        task=task,
        spacing=tuple(sizes) or None,
        threshold=threshold,
        background=background or None,
        trust_grid=trust_grid or None,
        ignore=ignore,
    )

    def score(path: PathLike) -> Scored | ScoredFindings:
        if table is None:
            return score_masks(Path(path), Path(truth), given=given, known=known, tolerance=tolerance, fold=origin.fold)
        kind = task if path is predictions else scores["task"]
        return score_table(
            table_in(Path(path), kind) or table,
            Path(truth),
            task=kind,
            target=target,
            threshold=known.threshold if threshold is None else threshold,
            fold=origin.fold,
        )

    with show_log(quiet=True), record_log() as notes:
        scored = score(predictions)
        scores = scored.scores | origin.facts
        if compare:
            other_scores = _of_the_same_cases(score(compare).scores, scores, compare)
            scores = scores | {"comparison": (compare_findings if table else compared)(scores, other_scores)}
            if other_scores.get("edited") or other_scores.get("edited_table"):
                scores["other_edited"] = other_scores.get("edited") or list(other_scores["cases"])
        scores = with_caveats(scores)
    if csv:
        with write_with_origin(Path(csv), Origin()) as aside:
            sheets.write_cases(aside, scores)
    if report:
        hidden = {"PREDICTIONS": predictions, "TRUTH": truth, "OTHER": compare}
        first, second, other = (name if private or not path else display_path(path) for name, path in hidden.items())
        options = {
            "task": task,
            "tolerance": tolerance,
            "spacing": ",".join(map(str, sizes)) or None,
            "threshold": threshold,
            "set": f"target={target}" if target else None if ignore is None else f"ignore={ignore}",
        }
        words = ["segwright", "evaluate", first, second, *["--compare", other] * bool(compare)]
        words += [f"--{name}={value}" for name, value in options.items() if value is not None]
        words += ["--background"] * background + ["--trust-grid"] * trust_grid
        contents = page.Contents(
            title="Segwright evaluation",
            scores=scores,
            basis=(
                f"The predictions in {first} against the truth in {second}."
                if table
                else f"The masks in {first} against those in {second}."
            )
            + f" The other predictions are {other}." * bool(compare),
            legend=scored.legend,
            warnings=list(dict.fromkeys(notes.blanked if private else notes.warnings)),
            facts={"Command": shlex.join(words), "Versions": f"Segwright {__version__}"},
            private=private,
        )
        folder = Path(images) if images else None
        with write_with_origin(Path(report), Origin()) as aside:
            if isinstance(scored, ScoredFindings):
                cases = images_beside(Path(truth), folder, scores["task"])
                page.write_report(aside, contents, draw=partial(scored.draw, cases))
            else:
                found = {} if private else find_images(Path(truth), scored.pairs, folder)
                page.write_report(aside, contents, partial(_read_case, scored, found))
    return scores


def _given(**options: Any) -> LabelRecord:
    """Return a record in which only the options that are not None count as set."""
    given = {key: None if value == "none" else value for key, value in options.items() if value is not None}
    return LabelRecord.model_validate(given)


def _require_writable(path: Path, ending: str) -> None:
    if path.suffix.lower() != ending or path.is_dir():
        raise InputError(f"{path}: give the name of a file that ends in {ending}.")
    require_safe_file(path)


def _of_the_same_cases(other: Scores, first: Scores, name: PathLike) -> Scores:
    if apart := sorted(first["cases"].keys() ^ other["cases"].keys()):
        what = "result" if "headline" in first else "mask"
        raise InputError(
            f"{name}: only one of the two has a {what} for {format_list(apart)}. Predict the same cases with both."
        )
    return other


def _read_case(scored: Scored, images: dict[str, tuple[Path, ...]], name: str) -> tuple[Volume | None, Volume, Volume]:
    predicted, truth = scored.reader.read(*scored.pairs[name])
    try:
        if name not in images:
            raise InputError("--images gives their folder.")
        image, remedy = read_image(images[name]), None if scored.reader.trust_grid else "--trust-grid"
        return match_grid(image, truth, (images[name][0], scored.pairs[name][1]), trust_grid=remedy), truth, predicted
    except InputError as error:
        log.warning("%s", f"The report shows masks without their image. {error}")
        return None, truth, predicted
