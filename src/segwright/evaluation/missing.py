"""The true cases that have no prediction. They may be the other folds, or failures, so both scores are given."""

import logging
from collections.abc import Callable, Collection, Sequence

from segwright.errors import format_list
from segwright.metrics.object_scores import TITLES, goodness
from segwright.metrics.scores import Scores, mean_dice

log = logging.getLogger(__name__)


def missing_facts(
    missing: Sequence[str], fold: Collection[str] | None, as_failures: Callable[[Sequence[str]], Scores]
) -> Scores:
    """Return the scores' keys for those cases, and warn of them. Cases outside a run's `fold` are not missing."""
    facts: Scores = {}
    if fold is not None and (outside := sorted(set(missing) - set(fold))):
        log.info("These are a run's validation cases. %d other true case(s) are not in its fold.", len(outside))
        facts["outside_fold"] = outside
        missing = [name for name in missing if name in fold]
    if missing:
        log.warning("%d true case(s) have no prediction, and are not scored: %s.", len(missing), format_list(missing))
        facts |= {"missing": list(missing), "missing_as_failures": as_failures(missing)}
    return facts


def masks_as_failures(scores: Scores, missing: Sequence[str]) -> Scores:
    """Return the headline if each missing case had the worst score."""
    scored = sum(mean_dice(case) is not None for case in scores["cases"].values())
    share = scored / (scored + len(missing))
    if "objects" not in scores:
        return {"measure": "Mean Dice", "value": share * (scores["mean"].get("dice") or 0)}
    headline = scores["objects"]["headline"]
    value = share * (goodness(scores["objects"], headline) or 0)
    return {"measure": TITLES[headline], "value": value if headline == "accuracy_50" else 1 - value}
