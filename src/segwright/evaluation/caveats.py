"""Find the caveats of any task's scores, such as missing predictions or cases that trained the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from segwright.data.layouts.case_table import is_table
from segwright.errors import format_list
from segwright.evaluation.evaluator import Request
from segwright.logs import log
from segwright.metrics.scores import Scores
from segwright.planning.task import SPARSE_ANNOTATION_THRESHOLD
from segwright.storage.origins import last_origin


class Caveat(NamedTuple):
    """A way in which a score differs from a score over all voxels of all unseen cases. It names no case."""

    label: str  # a few words, shown beside the score
    text: str
    is_warning: bool = False


def find_caveat_facts(
    request: Request, files: Mapping[str, Path], missing: Sequence[str], as_failures: Callable[[Sequence[str]], Scores]
) -> Scores:
    """Return the entries of the scores that list the cases without a prediction, and the model's training cases.

    `files` has each scored case's mask or table. Missing cases may be failures, so they are also scored as such.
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
        # A mask file contains one case, though its name may differ from its ground truth's.
        if origin and origin.trained_on and (name in origin.trained_on or not is_table(path)):
            facts["held_out"] = False
            facts.setdefault("training_cases", []).append(name)
    return facts


def find_caveats(scores: Scores) -> Iterator[Caveat]:
    """Yield each caveat that applies to the scores."""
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
    fraction = scores.get("drawn_share", 1)
    if fraction < 1:
        percent = f"{100 * fraction:.2g}%" if fraction < 0.1 else f"{min(fraction, 0.999):.1%}"
        text = f"Only the drawn voxels are scored, which are {percent} of the images. The others are ignored."
        if fraction < SPARSE_ANNOTATION_THRESHOLD:
            text += " Against full masks the score may be far lower: draw a few cases in full, and evaluate on those."
        yield Caveat(f"drawn voxels only, {percent}", text, is_warning=fraction < SPARSE_ANNOTATION_THRESHOLD)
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
        outcome = "count as holding nothing" if unmatched[0] in scores["cases"] else "are not scored"
        text = f"{len(unmatched)} predicted case(s) have no truth, and {outcome}."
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
    if scores.get("other_training_cases"):
        text = f"{len(scores['other_training_cases'])} of these {scored} cases trained the other model"
        yield Caveat("not held out from the other", f"{text}, which flatters it in the comparison.", is_warning=True)
    if scores.get("tuned"):
        text = f"These cases also chose {' and '.join(scores['tuned'])}, which flatters their scores a little."
        yield Caveat("also used for tuning", text)
