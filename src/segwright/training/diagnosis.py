"""The plug-in that says why a run is not learning, early enough to stop it."""

import logging
from collections.abc import Sequence

import numpy as np

from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report, Restart
from segwright.engine.terms import Objective
from segwright.errors import format_list
from segwright.sampling.batch import Stream
from segwright.volumes.box import Array

_WHEN, _LEAST_STEPS, _MOST_STEPS = 0.3, 30, 3000
_LEAST_BATCHES = 4
_LEAST_VOXELS = 20
_LEAST_SKILL = 0.15
_MEMORISED = 0.3
_WAITING_SHARE, _WAITING_SECONDS = 0.5, 5.0
log = logging.getLogger(__name__)


class Diagnosis(Plugin):
    """Looks once, at 30% of the run or after 3,000 steps, and again at the end if it warned. It changes nothing.

    `counts` gives one term, with `hard_counts` for each of `classes`. Sound labels too can be slow to learn, so the
    labels are named as a cause only with `doubts_labels`, which says that the checks found some misplaced.
    """

    name = "diagnosis"

    def __init__(
        self,
        training: Stream,
        validation: Stream,
        counts: Objective,
        classes: Sequence[str],
        batches: int,
        *,
        doubts_labels: bool = False,
    ) -> None:
        super().__init__()
        self._training, self._validation, self._counts = training, validation, counts
        self._classes, self._batches = np.array(classes), max(batches, _LEAST_BATCHES)
        self._seconds = self._waited = 0.0
        self._doubts_labels = doubts_labels

    @property
    def warnings(self) -> list[str]:
        """Those that still hold."""
        said = self.state.get("warnings", [])
        return [text for text, classes in said if not classes or set(classes) & set(self.state["unlearnt"])]

    def _warn(self, text: str, classes: Sequence[str] = ()) -> None:
        log.warning("%s", text)
        self.state["warnings"] = [*self.state.get("warnings", []), [text, list(classes)]]

    def restarted(self, loop: Loop, request: Restart) -> None:
        if request.afresh and loop.progress < 1:
            self.state = {"since": [loop.step, loop.progress]}

    def after_step(self, loop: Loop, report: Report) -> None:
        self._watch_the_data(report)
        step, progress = self.state.get("since", (0, 0))
        steps, share = loop.step - step, (loop.progress - progress) / (1 - progress)
        is_due = (share >= _WHEN and steps >= _LEAST_STEPS) or steps >= _MOST_STEPS
        if is_due and "unlearnt" not in self.state:
            self.state["unlearnt"] = self._look(loop)
        elif loop.progress >= 1 and self.state.get("unlearnt"):
            learnt = self._classes[_skill(self._measure(loop, self._validation)) > _LEAST_SKILL].tolist()
            if since := [name for name in self.state["unlearnt"] if name in learnt]:
                log.info("Since that warning, the model has begun to learn %s.", _named(since))
            self.state["unlearnt"] = [name for name in self.state["unlearnt"] if name not in since]

    def _watch_the_data(self, report: Report) -> None:
        self._seconds += report.seconds
        self._waited += sum(update.data_seconds for update in report.updates.values())
        if self._seconds > _WAITING_SECONDS:
            if self._waited > _WAITING_SHARE * self._seconds and not self.state.get("waits"):
                self.state["waits"] = True
                self._warn(
                    f"{self._waited / self._seconds:.0%} of the time is spent waiting for data. Patches are read from "
                    "the run's folder: put it on a fast local disk, and leave the memory and the cores free of other "
                    "programs."
                )
            self._seconds = self._waited = 0.0

    def _measure(self, loop: Loop, stream: Stream) -> Array:
        return loop.measure(stream, self._counts, self._batches)["counts"].cpu().double().numpy()

    def _look(self, loop: Loop) -> list[str]:
        held_out = self._measure(loop, self._validation)
        skill, is_there = _skill(held_out), held_out[2] >= _LEAST_VOXELS
        if not (failing := is_there & (skill < _LEAST_SKILL)).any():
            return []
        trained = self._measure(loop, self._training)
        never = failing & (held_out[1] + trained[1] == 0)
        memorised = failing & (_skill(trained) > _MEMORISED)
        remedy = "Give a larger budget or more cases. If that does not help, look at a few labels on their images."
        if self._doubts_labels:
            remedy = (
                "The labels may be unrelated to the images: shuffled between cases, flipped or shifted. "
                "Look at a label on its image; if they are right, give a larger budget or more cases."
            )
        for which, finding, advice in (
            (never, "is never predicted", "It may be too small or rare for this budget, or drawn in only some cases"),
            (
                memorised,
                "is learnt on the training cases, but is near chance on the held-out ones",
                "Those may be of another kind, or the cases may be too few",
            ),
            (failing & ~never & ~memorised, "is predicted hardly better than by chance", "It may need more time"),
        ):
            if which.any():
                classes = self._classes[which].tolist()
                self._warn(f"After {loop.step} steps, {_named(classes)} {finding}. {advice}. {remedy}", classes)
        return self._classes[failing].tolist()


def _named(classes: Sequence[str]) -> str:
    return f"class {classes[0]}" if len(classes) == 1 else f"each of the classes {format_list(classes, 8)}"


def _skill(counts: Array) -> Array:
    """Cohen's kappa for each class: Dice, rescaled so that guessing gives 0."""
    shared, predicted, true, voxels = counts
    by_chance = predicted * true / np.maximum(voxels, 1)
    return 2 * (shared - by_chance) / np.maximum(predicted + true - 2 * by_chance, 1)
