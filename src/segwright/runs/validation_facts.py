"""Which validation cases a run scores first, and how far its scores are from held-out cases."""

from collections import defaultdict

from segwright.data.case import Case
from segwright.metrics.scores import Scores
from segwright.randomness import generator
from segwright.reports.caveats import with_caveats
from segwright.runs.run import Run


def scoring_order(run: Run) -> list[Case]:
    """Return the validation cases so that any first part is a fair sample: shuffled, with a classifier's classes spread
    evenly.
    """
    cases = run.split.validation
    by_class: dict[object, list[Case]] = defaultdict(list)
    for index in generator(0, "scoring").permutation(len(cases)):
        marks = cases[index].marks
        by_class[marks.names if marks and run.record.task == "classify" else None].append(cases[index])
    places = {case: (n + 0.5) / len(alike) for alike in by_class.values() for n, case in enumerate(alike)}
    return sorted(places, key=places.__getitem__)


def with_validation_facts(run: Run, scores: Scores) -> Scores:
    """Return the scores with the cases that they leave out, and with all that training learnt from the others."""
    train, validation = run.split.train, run.split.validation
    facts: Scores = {"held_out": run.record.is_held_out}
    if missing := [name for name in run.record.validation if name not in scores["cases"]]:
        facts |= {"missing": missing, "sampled": len(missing) > len(scores.get("unreadable", ()))}
    if not {case.images for case in train if case.box}.isdisjoint(case.images for case in validation):
        facts["same_image"] = True
    choices = {
        "the decoder's thresholds": scores.get("tuned_on"),
        "the classes of which only the largest part is kept": scores.get("largest_only"),
        "the network's growth": run.plan.dendrites.enabled,
        "when training stopped": run.plan.early_stopping.enabled,
    }
    if tuned := [choice for choice, is_made in choices.items() if is_made]:
        facts["tuned"] = tuned
    return with_caveats(scores | facts)


def pooled_facts(folds: list[Scores]) -> Scores:
    """Return those facts for the folds of a cross-validation together."""
    facts: Scores = {"held_out": all(fold["held_out"] for fold in folds)}
    if missing := [name for fold in folds for name in fold.get("missing", ())]:
        facts |= {"missing": missing, "sampled": any(fold.get("sampled") for fold in folds)}
    if unreadable := [name for fold in folds for name in fold.get("unreadable", ())]:
        facts["unreadable"] = unreadable
    if any(fold.get("same_image") for fold in folds):
        facts["same_image"] = True
    if tuned := [choice for fold in folds for choice in fold.get("tuned", ())]:
        facts["tuned"] = list(dict.fromkeys(tuned))
    return facts
