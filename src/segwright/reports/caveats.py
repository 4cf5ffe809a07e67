"""What a reader has to know of a score that is not from every voxel of every held-out case. No case is named."""

from collections.abc import Iterator
from dataclasses import dataclass

from segwright.metrics.scores import Scores

_MOSTLY_IGNORED = 0.5


@dataclass(frozen=True)
class Caveat:
    label: str
    """A few words, which stand beside the score."""
    text: str
    is_warning: bool = False


def caveats_of(scores: Scores) -> list[Caveat]:
    return [*_of_edits(scores), *_of_cases(scores), *_of_voxels(scores), *_of_split(scores)]


def with_caveats(scores: Scores) -> Scores:
    """Return the scores with their `caveats` in words, which come first so that a reader of the JSON meets them."""
    texts = [caveat.text for caveat in caveats_of(scores)]
    rest = {key: value for key, value in scores.items() if key != "caveats"}
    return {"format": scores["format"], "caveats": texts, **rest}


def scope_of(scores: Scores) -> str:
    """Return the caveats' labels as one line, which is empty if there are none."""
    return "; ".join(caveat.label for caveat in caveats_of(scores))


def _of_edits(scores: Scores) -> Iterator[Caveat]:
    scored = len(scores["cases"])
    edits = {
        "edited": f"{len(scores.get('edited', ()))} of {scored} masks were edited after prediction",
        "edited_table": "the table was edited after prediction",
        "other_edited": "the other predictions were edited",
    }
    for key, label in edits.items():
        if scores.get(key):
            yield Caveat(label, f"{label.capitalize()}, so the scores are not the model's alone.", is_warning=True)


def _of_cases(scores: Scores) -> Iterator[Caveat]:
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
        if failed := scores.get("missing_as_failures"):
            text += f" With the other {missing} counted as failures: {failed['measure']} {failed['value']:.3f}."
        yield Caveat(label, text, is_warning=True)
    if unmatched := len(scores.get("without_truth", ())):
        fate = "count as holding nothing" if scores.get("task") == "detect" else "are not scored"
        yield Caveat(f"{unmatched} without a truth", f"{unmatched} predicted case(s) have no truth, and {fate}.")


def _of_voxels(scores: Scores) -> Iterator[Caveat]:
    share = scores.get("drawn_share", 1)
    if share == 1:
        return
    percent = f"{100 * share:.2g}%" if share < 0.1 else f"{min(share, 0.999):.1%}"
    text = f"Only the drawn voxels are scored, which are {percent} of the images. The others are ignored."
    is_sparse = share < _MOSTLY_IGNORED
    if is_sparse:
        text += " Against full masks the score may be far lower: draw a few cases in full, and evaluate on those."
    yield Caveat(f"drawn voxels only, {percent}", text, is_sparse)


def _of_split(scores: Scores) -> Iterator[Caveat]:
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
    if tuned := scores.get("tuned"):
        text = f"These cases also chose {' and '.join(tuned)}, which flatters their scores a little."
        yield Caveat("also used for tuning", text)
