"""Record and word what a reader must know of a score that is not from every voxel of every held-out case."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from segwright.data.layouts.case_table import is_table
from segwright.errors import format_list
from segwright.metrics.scores import Scores
from segwright.planning.task import MOSTLY_IGNORED
from segwright.storage.origins import last_origin

log = logging.getLogger(__name__)


class Caveat(NamedTuple):
    """One limit of a set of scores. It names no case."""

    label: str
    """A few words, which stand beside the score."""
    text: str
    is_warning: bool = False


def missing_facts(
    missing: Sequence[str], fold: Collection[str] | None, count_as_failures: Callable[[Sequence[str]], Scores]
) -> Scores:
    """Return the scores' keys for the true cases that have no prediction, and warn of them.

    They may be failures, so that score is given too. Cases outside a run's `fold` are not missing.
    """
    facts: Scores = {}
    if fold is not None and not set(missing) <= set(fold):
        facts["outside_fold"] = sorted(set(missing) - set(fold))
        log.info(
            "These are a run's validation cases. %d other true case(s) are not in its fold.", len(facts["outside_fold"])
        )
        missing = [name for name in missing if name in fold]
    if missing:
        log.warning("%d true case(s) have no prediction, and are not scored: %s.", len(missing), format_list(missing))
        facts |= {"missing": list(missing), "missing_as_failures": count_as_failures(missing)}
    return facts


def training_facts(files: Mapping[str, Path]) -> Scores:
    """Return the scores' keys for the cases that trained the model. `files` gives each case's mask or table."""
    origins = {path: last_origin(path) for path in set(files.values())}
    cases = []
    for name, path in files.items():
        origin = origins[path]
        # A mask is of one case, though perhaps under another name than its truth.
        if origin and origin.trained_on and (name in origin.trained_on or not is_table(path)):
            cases.append(name)
    return {"held_out": False, "training_cases": cases} if cases else {}


def find_caveats(scores: Scores) -> list[Caveat]:
    """Return the caveats that the scores' keys call for."""
    return [*_edit_caveats(scores), *_case_caveats(scores), *_voxel_caveats(scores), *_split_caveats(scores)]


def add_caveats(scores: Scores) -> Scores:
    """Return the scores with their `caveats` in words, which come first so that a reader of the JSON meets them."""
    return {"format": None, "caveats": None} | scores | {"caveats": [caveat.text for caveat in find_caveats(scores)]}


def format_scope(scores: Scores) -> str:
    """Return the caveats' labels as one line, which is empty if there are none."""
    return "; ".join(caveat.label for caveat in find_caveats(scores))


def _edit_caveats(scores: Scores) -> Iterator[Caveat]:
    scored = len(scores["cases"])
    edits = {
        "edited": f"{len(scores.get('edited', ()))} of {scored} masks were edited after prediction",
        "edited_table": "the table was edited after prediction",
        "other_edited": "the other predictions were edited",
    }
    for key, label in edits.items():
        if scores.get(key):
            yield Caveat(label, f"{label.capitalize()}, so the scores are not the model's alone.", is_warning=True)


def _case_caveats(scores: Scores) -> Iterator[Caveat]:
    scored = len(scores["cases"])
    missing = len(scores.get("missing", ()))
    label = f"{scored} of {scored + missing} cases"
    if missing and scores.get("sampled"):
        text = (
            f"The budget allowed scoring only a random sample: {scored} of the {scored + missing} validation cases. "
            "A larger budget trains on, and scores them all."
        )
        yield Caveat(label, text)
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
        yield Caveat(
            f"{len(unmatched)} without a truth", f"{len(unmatched)} predicted case(s) have no truth, and {fate}."
        )


def _voxel_caveats(scores: Scores) -> Iterator[Caveat]:
    share = scores.get("drawn_share", 1)
    if share == 1:
        return
    percent = f"{100 * share:.2g}%" if share < 0.1 else f"{min(share, 0.999):.1%}"
    text = f"Only the drawn voxels are scored, which are {percent} of the images. The others are ignored."
    is_sparse = share < MOSTLY_IGNORED
    if is_sparse:
        text += " Against full masks the score may be far lower: draw a few cases in full, and evaluate on those."
    yield Caveat(f"drawn voxels only, {percent}", text, is_sparse)


def _split_caveats(scores: Scores) -> Iterator[Caveat]:
    trained = len(scores.get("training_cases", ()))
    if 0 < trained < len(scores["cases"]):
        text = f"{trained} of these {len(scores['cases'])} cases trained the model, which flatters the scores."
        yield Caveat(f"{trained} training case(s), not held out", text, is_warning=True)
    elif scores.get("held_out") is False:
        text = (
            "These scores come from training cases. "
            "The model has seen them, so the scores say little of how it will do on new images."
        )
        yield Caveat("training cases, not held out", text, is_warning=True)
    elif scores.get("same_image"):
        text = "The model trained on other parts of the same image, so the scores say little of other images."
        yield Caveat("part of the training image", text)
    if scores.get("tuned"):
        text = f"These cases also chose {' and '.join(scores['tuned'])}, which flatters their scores a little."
        yield Caveat("also used for tuning", text)
