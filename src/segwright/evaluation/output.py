"""Find the caveats of any task's scores, and show both: as text, as a CSV file, and as a report."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from segwright.data.layouts.case_table import is_table
from segwright.errors import InputError, format_list
from segwright.evaluation.evaluator import Evaluation, Evaluator, Request, find_evaluator
from segwright.metrics.scores import Scores
from segwright.planning.task import MOSTLY_IGNORED
from segwright.reports.page import Block, Figure, MaskViewer, Page, Row, Section, Table, Text, bold
from segwright.reports.tables import format_interval, format_number, write_csv
from segwright.storage.origins import last_origin

_FEW_CASES = 10
log = logging.getLogger(__name__)


class Caveat(NamedTuple):
    """A reason why a score is not that of every voxel of every held-out case. It names no case."""

    label: str  # a few words, which stand beside the score
    text: str
    is_warning: bool = False


def find_caveat_facts(
    request: Request, files: Mapping[str, Path], missing: Sequence[str], as_failures: Callable[[Sequence[str]], Scores]
) -> Scores:
    """Return the scores' keys for the true cases that have no prediction, and for those that trained the model.

    `files` gives each scored case's mask or table. Missing cases may be failures, so that score is given too.
    """
    facts: Scores = {}
    outside = set() if request.fold is None else set(missing) - set(request.fold)
    if outside:
        log.info("These are a run's validation cases. %d other true case(s) are not in its fold.", len(outside))
        facts["outside_fold"] = sorted(outside)
    missing = [name for name in missing if name not in outside]
    if missing:
        log.warning("%d true case(s) have no prediction, and are not scored: %s.", len(missing), format_list(missing))
        facts |= {"missing": missing, "missing_as_failures": as_failures(missing)}
    origins = {path: last_origin(path) for path in set(files.values())}
    for name, path in files.items():
        origin = origins[path]
        # A mask is of one case, though perhaps under another name than its truth.
        if origin and origin.trained_on and (name in origin.trained_on or not is_table(path)):
            facts["held_out"] = False
            facts.setdefault("training_cases", []).append(name)
    return facts


def add_caveats(scores: Scores) -> Scores:
    """Return the scores with their `caveats` in words, which come first so that a reader of the JSON meets them."""
    return {"format": None, "caveats": None} | scores | {"caveats": [caveat.text for caveat in _find_caveats(scores)]}


def format_scores(scores: Scores) -> str:
    """Return the tables of means, and last the caveats."""
    caveats = [f"Warning: {caveat.text}" if caveat.is_warning else caveat.text for caveat in _find_caveats(scores)]
    return "\n".join([find_evaluator(scores.get("task")).format_summary(scores), *caveats])


def format_heading(scores: Scores) -> str:
    """Return the line that introduces a run's scores."""
    scope = _format_scope(scores)
    return f"Scores on {len(scores['cases'])} whole case(s) ({scores['split']})" + (f" [{scope}]:" if scope else ":")


def write_cases(path: Path, scores: Scores) -> None:
    """Write each case's scores as CSV. Any caveats stand in each row, as its `scope`."""
    scope = _format_scope(scores)
    rows = find_evaluator(scores.get("task")).csv_rows(scores)
    write_csv(path, [row | {"scope": scope} for row in rows] if scope else rows)


def add_scores(page: Page, evaluation: Evaluation, outlook: Sequence[Section] = ()) -> None:
    """Add the headline, the caveats, the tables, the pictures and the cases before what the page holds.

    `outlook` goes between the tables and the pictures. A private page gets no pictures, and numbers for case names.
    """
    scores = evaluation.scores
    evaluator = find_evaluator(scores.get("task"))
    ranked = evaluator.rank_cases(scores)
    title, value, interval = evaluator.headline(scores)
    headline = bold(f"{title}{':' if title[-1].isdigit() else ''} {format_number(value)}")
    if interval:
        headline += f" (95% interval {format_interval(interval)})"
    headline += " on 1 case" if len(ranked) == 1 else f" on {len(ranked)} cases"
    if _format_scope(scores):
        headline += " " + bold(f"({_format_scope(scores)})")
    page.summary.insert(0, Text(headline + ".", "headline"))
    unscored = len(scores["cases"]) - len(ranked)
    if unscored:
        page.summary.insert(1, Text(f"In {unscored} more, there was nothing to find, and nothing was found."))
    page.summary += [Text(caveat.text) for caveat in _find_caveats(scores) if not caveat.is_warning]
    if len(ranked) < _FEW_CASES:
        narrow = ", and its interval too narrow" if interval else ""
        page.summary.append(Text(f"With so few cases the score is rough{narrow}."))
    page.warnings[:0] = [caveat.text for caveat in _find_caveats(scores) if caveat.is_warning]
    header, *rows = evaluator.case_rows(scores, dict.fromkeys([*ranked, *scores["cases"]]))
    if page.private:
        rows = [[f"case {number}", *row[1:]] for number, row in enumerate(rows, 1)]
        pictures = Section([Text("This page is private: it holds no case names, paths or images.", "faint")])
    else:
        pictures = Section(_show_cases(evaluator, evaluation), "What it gets right and wrong", "pictures")
    cases = Section([Table("cases", header, rows, sortable=True)], "Cases, the worst first")
    page.sections[:0] = [*evaluator.summary_sections(scores, evaluation.legend), *outlook, pictures, cases]


def _show_cases(evaluator: Evaluator, evaluation: Evaluation) -> list[Block]:
    scores, legend, load_pair = evaluation
    pictures: list[Any] = []
    for name, caption in evaluator.choose_pictures(scores).items():
        try:
            pair = load_pair(name)
            if pair:
                pictures.append(evaluator.show_case(evaluation, name, caption, pair))
        except InputError as error:  # the user may have changed the files
            log.warning("The report lacks a picture. %s", error)
    if not pictures:
        return []
    noun = "object" if legend.objects else "class"
    return [Row(pictures) if isinstance(pictures[0], Figure) else MaskViewer(pictures, noun)]


def _format_scope(scores: Scores) -> str:
    return "; ".join(caveat.label for caveat in _find_caveats(scores))


def _find_caveats(scores: Scores) -> Iterator[Caveat]:
    scored = len(scores["cases"])
    edits = {
        "edited": f"{len(scores.get('edited', ()))} of {scored} masks were edited after prediction",
        "edited_table": "the table was edited after prediction",
        "other_edited": "the other predictions were edited",
    }
    for key, label in edits.items():
        if scores.get(key):
            yield Caveat(label, f"{label.capitalize()}, so the scores are not the model's alone.", is_warning=True)
    yield from _case_caveats(scores, scored)
    share = scores.get("drawn_share", 1)
    if share < 1:
        percent = f"{100 * share:.2g}%" if share < 0.1 else f"{min(share, 0.999):.1%}"
        text = f"Only the drawn voxels are scored, which are {percent} of the images. The others are ignored."
        if share < MOSTLY_IGNORED:
            text += " Against full masks the score may be far lower: draw a few cases in full, and evaluate on those."
        yield Caveat(f"drawn voxels only, {percent}", text, is_warning=share < MOSTLY_IGNORED)
    yield from _split_caveats(scores, scored)


def _case_caveats(scores: Scores, scored: int) -> Iterator[Caveat]:
    missing = len(scores.get("missing", ()))
    label = f"{scored} of {scored + missing} cases"
    if missing and scores.get("sampled"):
        text = f"The budget allowed scoring only a random sample: {scored} of the {scored + missing} validation cases."
        yield Caveat(label, f"{text} A larger budget trains on, and scores them all.")
    elif missing and "unreadable" in scores:
        yield Caveat(label, f"{missing} validation case(s) could not be read, and are not scored.", is_warning=True)
    elif missing:
        text = f"Only {scored} of the {scored + missing} true cases have a prediction, and the scores are theirs alone."
        failed = scores.get("missing_as_failures")
        if failed:
            text += f" With the other {missing} counted as failures: {failed['measure']} {failed['value']:.3f}."
        yield Caveat(label, text, is_warning=True)
    unmatched = scores.get("without_truth")
    if unmatched:
        fate = "count as holding nothing" if unmatched[0] in scores["cases"] else "are not scored"
        text = f"{len(unmatched)} predicted case(s) have no truth, and {fate}."
        yield Caveat(f"{len(unmatched)} without a truth", text)


def _split_caveats(scores: Scores, scored: int) -> Iterator[Caveat]:
    trained = len(scores.get("training_cases", ()))
    if 0 < trained < scored:
        text = f"{trained} of these {scored} cases trained the model, which flatters the scores."
        yield Caveat(f"{trained} training case(s), not held out", text, is_warning=True)
    elif scores.get("held_out") is False:
        text = "The model has seen them, so the scores say little of how it will do on new cases."
        yield Caveat("training cases, not held out", f"These scores come from training cases. {text}", is_warning=True)
    elif scores.get("same_image"):
        text = "The model trained on other parts of the same image, so the scores say little of other images."
        yield Caveat("part of the training image", text)
    if scores.get("tuned"):
        text = f"These cases also chose {' and '.join(scores['tuned'])}, which flatters their scores a little."
        yield Caveat("also used for tuning", text)
