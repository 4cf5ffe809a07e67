"""Warn that a run is not learning, and say why, early enough for the user to stop it."""

from collections.abc import Mapping, Sequence

import numpy as np

from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report, Restart
from segwright.engine.terms import Objective
from segwright.errors import format_list
from segwright.logs import log
from segwright.sampling.batch import Stream
from segwright.volumes.box import Array

_CHECK_AT_PROGRESS = 0.3
_MIN_STEPS = 30
_MAX_STEPS = 3000
_MIN_BATCHES = 4
_MIN_VOXELS = 20
_LEARNT_KAPPA = 0.15
_MEMORISED_KAPPA = 0.3
_MAX_WAITING_FRACTION = 0.5
_WAITING_WINDOW_SECONDS = 5.0


class Diagnosis(Plugin):
    """Warns of classes that are not learnt, and of time spent waiting for data. It changes no weight.

    Classes are checked at 30% of the run or after 3,000 steps, and again at the end if any was not learnt.
    `counts` returns one term, with the sums of `pseudo_dice`. Correct labels can also be slow to learn, so the labels
    are blamed only with `labels_misplaced`, which means that the data checks found them suspect.
    """

    name = "diagnosis"

    def __init__(
        self, streams: Mapping[str, Stream], counts: Objective, classes: list[str], batches: int, labels_misplaced: bool
    ) -> None:
        super().__init__()
        self._streams = streams  # `train` and `validation`
        self._counts = counts
        self._classes = np.array(classes)
        self._batches = max(batches, _MIN_BATCHES)
        self.state["labels_misplaced"] = labels_misplaced  # saved, since a resumed run does not check its data
        self._step_seconds = 0.0
        self._waiting_seconds = 0.0

    @property
    def warnings(self) -> list[str]:
        """The warnings so far, except those about classes that have since been learnt."""
        issued = self.state.get("warnings", [])
        return [text for text, classes in issued if not classes or set(classes) & set(self.state["unlearnt"])]

    def restarted(self, loop: Loop, request: Restart) -> None:
        if request.afresh and loop.progress < 1:
            self.state = {"since": [loop.step, loop.progress], "labels_misplaced": self.state["labels_misplaced"]}

    def after_step(self, loop: Loop, report: Report) -> None:
        self._check_waiting(report)
        first_step, first_progress = self.state.get("since", (0, 0))
        steps = loop.step - first_step
        progress = (loop.progress - first_progress) / (1 - first_progress)
        is_due = (progress >= _CHECK_AT_PROGRESS and steps >= _MIN_STEPS) or steps >= _MAX_STEPS
        if is_due and self._classes.size and "unlearnt" not in self.state:
            self.state["unlearnt"] = self._find_unlearnt_classes(loop)
        elif loop.progress >= 1 and self.state.get("unlearnt"):
            learnt = self._classes[_kappa(self._measure(loop, "validation")) > _LEARNT_KAPPA]
            recovered = [name for name in self.state["unlearnt"] if name in learnt]
            if recovered:
                log.info("Since that warning, the model has begun to learn %s.", _format_classes(recovered))
            self.state["unlearnt"] = [name for name in self.state["unlearnt"] if name not in recovered]

    def _check_waiting(self, report: Report) -> None:
        self._step_seconds += report.seconds
        self._waiting_seconds += sum(update.data_seconds for update in report.updates.values())
        if self._step_seconds <= _WAITING_WINDOW_SECONDS:
            return
        fraction = self._waiting_seconds / self._step_seconds
        self._step_seconds = self._waiting_seconds = 0.0
        if fraction > _MAX_WAITING_FRACTION and not self.state.get("waits"):
            self.state["waits"] = True
            self._warn(
                f"{fraction:.0%} of the time is spent waiting for data. Patches are read from the run's folder: "
                "put it on a fast local disk, and leave the memory and the cores free of other programs."
            )

    def _find_unlearnt_classes(self, loop: Loop) -> list[str]:
        validation = self._measure(loop, "validation")
        unlearnt = (validation[2] >= _MIN_VOXELS) & (_kappa(validation) < _LEARNT_KAPPA)
        if not unlearnt.any():
            return []
        training = self._measure(loop, "train")
        never_predicted = unlearnt & (validation[1] + training[1] == 0)
        memorised = unlearnt & (_kappa(training) > _MEMORISED_KAPPA)
        near_chance = unlearnt & ~never_predicted & ~memorised
        symptoms = {
            "is never predicted. "
            "It may be too small or rare for this budget, or drawn in only some cases": never_predicted,
            "is learnt on the training cases, but is near chance on the held-out ones. "
            "Those may be of another kind, or the cases may be too few": memorised,
            "is predicted hardly better than by chance. It may need more time": near_chance,
        }
        remedy = "Give a larger budget or more cases. If that does not help, look at a few labels on their images."
        if self.state["labels_misplaced"]:
            remedy = (
                "The labels may be unrelated to the images: shuffled between cases, flipped or shifted. "
                "Look at a label on its image; if they are right, give a larger budget or more cases."
            )
        for symptom, affected in symptoms.items():
            if affected.any():
                classes = self._classes[affected].tolist()
                self._warn(f"After {loop.step} steps, {_format_classes(classes)} {symptom}. {remedy}", classes)
        return self._classes[unlearnt].tolist()

    def _measure(self, loop: Loop, split: str) -> Array:
        return loop.measure(self._streams[split], self._counts, self._batches)["counts"].cpu().double().numpy()

    def _warn(self, text: str, classes: Sequence[str] = ()) -> None:
        log.warning("%s", text)
        self.state.setdefault("warnings", []).append([text, list(classes)])


def _format_classes(classes: Sequence[str]) -> str:
    return f"class {classes[0]}" if len(classes) == 1 else f"each of the classes {format_list(classes, 8)}"


def _kappa(counts: Array) -> Array:
    """Return Cohen's kappa for each class, which is Dice rescaled so that guessing gives 0."""
    intersection, predicted, true, voxels = counts
    by_chance = predicted * true / np.maximum(voxels, 1)
    return 2 * (intersection - by_chance) / np.maximum(predicted + true - 2 * by_chance, 1)
