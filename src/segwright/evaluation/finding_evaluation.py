"""A table of counts, boxes or classes against the truth."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from segwright.data.case_table import is_table, lists_cases
from segwright.data.description import Description
from segwright.data.findings import TABLES, Prediction, read_findings
from segwright.data.grids import match_grid
from segwright.data.images import read_image
from segwright.data.inputs import Cases
from segwright.data.label_files import read_label_file
from segwright.data.labels import Structure
from segwright.data.layout import find_dataset, image_and_label_folders
from segwright.data.mark_files import case_name
from segwright.data.marked_layout import by_class_folders, class_names, class_table, classes_in, images_of, marks_in
from segwright.data.marks import Marks, as_read, points_of
from segwright.data.naming import by_stem, entries_in
from segwright.data.smoothing import require_sharp
from segwright.data.table import read_table
from segwright.data.texts import names_of, read_records
from segwright.errors import Faults, InputError, format_list
from segwright.evaluation.missing import missing_facts
from segwright.evaluation.origin import trained_on, training_facts
from segwright.metrics.finding_scores import score_finding, summarise_findings
from segwright.metrics.scores import Scores
from segwright.predictions.finding_files import covered_by, findings_in
from segwright.reports.finding_pictures import finding_picture
from segwright.reports.finding_tables import TITLES
from segwright.reports.palette import Legend
from segwright.volumes.box import Array
from segwright.volumes.formats import read
from segwright.volumes.formats.names import image_files, is_collection, stem
from segwright.volumes.ids import components
from segwright.volumes.saving import is_own, was_edited
from segwright.volumes.volume import Volume

_Truths = Mapping[str, Callable[[], Prediction]]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredFindings:
    scores: Scores
    table: Path
    pairs: dict[str, tuple[Prediction, Prediction]]
    """The truth, and the prediction."""

    @property
    def legend(self) -> Legend:
        return Legend.of([Structure(name=name, values=(n,)) for n, name in enumerate(self.scores["classes"], 1)])

    def draw(self, images: Cases, name: str) -> Array | None:
        try:
            if not (files := images.get(name) or images.get(f"{name}_0000")):
                raise InputError("--images gives their folder.")
            image = read_image(files)
            density = density_beside(self.table, name, image)
            return finding_picture(self.scores["task"], image, *self.pairs[name], density, self.legend)
        except InputError as error:
            log.warning("%s", f"The report lacks pictures. {error}")
            return None


def table_in(predictions: Path, task: str | None) -> Path | None:
    """None where masks are to be scored."""
    if task in ("semantic", "instances"):
        return None
    if predictions.is_file() and is_table(predictions):
        return predictions
    found = [
        predictions / name for own, name in TABLES.items() if task in (None, own) and (predictions / name).is_file()
    ]
    if len(found) > 1:
        raise InputError(
            f"{predictions}: holds {format_list(path.name for path in found)}. Give --task, or one of them."
        )
    if task and not found:
        raise InputError(f"{predictions}: holds no {TABLES[task]}. Give the folder that predict wrote, or that table.")
    return found[0] if found else None


def score_table(
    table: Path,
    truth: Path,
    *,
    task: str | None,
    target: str | None,
    threshold: float | None,
    fold: Collection[str] | None = None,
) -> ScoredFindings:
    if not truth.exists():
        raise InputError(f"{truth}: does not exist. Give the true labels: a file, a folder or a data folder.")
    (kind, predicted), covered, faults = findings_in(table), covered_by(table), Faults()
    if task not in (None, kind):
        raise InputError(f"{table}: has the columns of the task {kind}, not those of {task}. Leave --task out.")
    truths = _truths(
        kind,
        truth,
        target or (covered.target if covered else None),
        covered.field if covered else None,
        threshold,
        faults,
    )
    faults.refuse()
    truths = {case_name(name): read for name, read in truths.items()} | {n: truths[n] for n in predicted if n in truths}
    matches = {name: _match(name, truths) for name in predicted}
    if alone := [name for name, match in matches.items() if match is None]:
        if kind != "detect" or not covered or not _lists_only_boxes(truth) or len(alone) == len(matches):
            raise InputError(
                f"{truth}: holds no truth for {format_list(alone)}. A prediction and its truth share a name."
            )
        log.warning("%s has no row for %s. They count as holding nothing.", truth, format_list(alone))
    pairs = {name: (truths[match]() if match else Prediction(), predicted[name]) for name, match in matches.items()}
    left = sorted(truths.keys() - set(matches.values()) - set(map(case_name, filter(None, matches.values()))))
    if left and kind == "detect" and not covered:
        log.warning("%s has no row for %s. Their boxes count as missed.", table, format_list(left))
        pairs |= {name: (truths[name](), Prediction()) for name in left}
        left = []
    if not pairs:
        raise InputError(f"{table}: has no rows, so there is nothing to score.")
    names = _class_names(kind, table, pairs.values())
    masks = by_stem(image_files(table.parent), []) if kind == "count" and covered else {}
    for name in (name for name in pairs if name in masks and is_own(masks[name])):
        pairs[name] = (
            pairs[name][0],
            replace(pairs[name][1], components=int(components(read(masks[name]).array[0] != 0).max())),
        )
    cases = {name: score_finding(kind, ours, theirs, names) for name, (theirs, ours) in sorted(pairs.items())}

    def as_failures(missing: Sequence[str]) -> Scores:
        failed = {name: score_finding(kind, Prediction(), truths[name](), names) for name in missing}
        whole = summarise_findings(kind, cases | failed)
        return {"measure": TITLES[whole["headline"]], "value": whole["mean"][whole["headline"]] or 0}

    facts = missing_facts(left, fold, as_failures) | ({"without_truth": alone} if alone else {})
    facts |= training_facts(sorted(cases.keys() & trained_on(table)))
    if was_edited(table):
        facts["edited_table"] = True
    return ScoredFindings(summarise_findings(kind, cases) | facts, table, pairs)


def images_beside(truth: Path, images: Path | None, task: str) -> Cases:
    """Return the cases in `images`, or else those beside the truth, where there need be none."""
    if images:
        return images_of(images, task)
    with Faults().noting():
        return images_of(truth, task)
    return {}


def truth_of(task: str, marks: Marks) -> Prediction:
    if task == "classify":
        return Prediction(name=marks.names[0])
    return Prediction(count=len(marks), boxes=Marks.of_points(marks.centres) if task == "count" else marks)


def density_beside(table: Path, case: str, image: Volume) -> Array | None:
    folder = table.parent / "density"
    if table.name != TABLES["count"] or not folder.is_dir() or not (path := by_stem(image_files(folder), []).get(case)):
        return None
    return match_grid(read(path), image, (path, "its image"), trust_grid=None).array


def _truths(
    task: str, truth: Path, target: str | None, field: str | None, threshold: float | None, faults: Faults
) -> _Truths:
    if task == "classify":
        listed = (
            ((records := read_records(truth, field)[0]), names_of(records))
            if field and truth.is_file()
            else class_table(truth)
        )
        marked = (
            classes_in(listed[0], target, listed[1], faults)
            if listed and (target or truth.is_file() or {"class", "label"} & {*listed[0].columns})
            else by_class_folders(truth, faults)[1]
        )
    elif task == "count" and is_table(truth) and read_table(truth, "count".__eq__):
        return {name: partial(replace, finding) for name, finding in read_findings(truth)[1].items()}
    elif (found := marks_in(truth, faults)) and task in ("count", found.task):
        marked = found
    elif task == "detect":
        raise InputError(f"{truth}: holds no boxes. Give Pascal VOC files, a COCO file, or a table of boxes.")
    else:
        return {name: partial(_counted_in, path, threshold) for name, path in _masks_in(truth).items()}
    bare = images_beside(truth, None, task) if marked.table else ()  # as in training, they hold nothing
    return dict.fromkeys(bare, Prediction) | {
        name: partial(truth_of, task, marks) for name, marks in marked.marks.items()
    }


def _lists_only_boxes(truth: Path) -> bool:
    return bool((marked := marks_in(truth, Faults())) and marked.table)


def _masks_in(truth: Path) -> dict[str, Path]:
    if is_table(truth) or (truth.is_dir() and lists_cases(truth / "cases.csv")):
        return {name: case.label for name, case in find_dataset(truth).cases.items()}
    if not is_collection(truth):
        return {stem(truth): truth}
    return by_stem(entries_in(folders[1] if (folders := image_and_label_folders(truth)) else truth))


def _counted_in(path: Path, threshold: float | None) -> Prediction:
    mask = read_label_file(path, Description(overlap=False), threshold=threshold, remedy="--threshold VALUE")
    require_sharp(mask.array[0], (), path)
    points = points_of(mask.array[0])
    return truth_of("count", replace(points, ends=as_read(points.ends, mask)))


def _match(name: str, truths: Collection[str]) -> str | None:
    return next(
        (other for other in (name, case_name(name), f"{name}_0000", name.removesuffix("_0000")) if other in truths),
        None,
    )


def _class_names(task: str, table: Path, pairs: Collection[tuple[Prediction, Prediction]]) -> list[str]:
    """In the truth's spelling. Refuses boxes whose axes cannot be compared."""
    if task == "count":
        return []
    if len({side.boxes.ends.shape[2] for pair in pairs for side in pair if len(side.boxes)}) > 1:
        raise InputError(
            f"{table}: its boxes and the true ones are not all 2D, or all 3D. Give z0 and z1 in both, or in neither."
        )
    theirs, ours = (
        class_names([n for s in side for n in (s.boxes.names if task == "detect" else [s.name])], table)
        for side in zip(*pairs, strict=True)
    )
    if theirs and ours and theirs.keys().isdisjoint(ours):
        log.warning(
            "The predictions name %s and the truth %s, so nothing matches.",
            format_list(ours.values()),
            format_list(theirs.values()),
        )
    return sorted((ours | theirs).values())
