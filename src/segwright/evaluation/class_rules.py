"""Choose how each class is scored: its tolerance, and whether it is made of lesions or of vessels."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product

import numpy as np

from segwright.data.labels.anatomy import is_lesion, is_organ, is_vessel
from segwright.data.labels.scheme import Structure
from segwright.errors import InputError, format_list
from segwright.evaluation.evaluator import Request
from segwright.metrics.centrelines import is_tubular
from segwright.metrics.lesions import LESION_KEYS
from segwright.metrics.scores import Scores, ScoringRules, score_case
from segwright.volumes.volume import Volume


class ClassRules:
    """A class's name decides. One with a name that says nothing is judged by its truth."""

    def __init__(self, request: Request, kinds: Mapping[str, str], ignore: int | None) -> None:
        self._request = request
        self._kinds = kinds
        self._ignore = ignore
        self._is_tubular: dict[str, bool] = {}  # by the first truth that holds the class

    def for_case(self, structures: Sequence[Structure], truth: Volume) -> ScoringRules:
        """Return the rules for a case with these classes."""
        request = self._request
        for structure in structures:
            if self._is_unknown(structure) and structure.name not in self._is_tubular:
                inside = structure.within(truth.array[0])
                if inside.any():
                    self._is_tubular[structure.name] = is_tubular(inside)
        classes = [each for each in structures if any(each.values)]
        vessels = [
            each.name for each in classes if request.vessels or is_vessel(each.name) or self._is_tubular.get(each.name)
        ]
        lesions = [
            each.name for each in classes if request.lesions or (self._may_be_lesion(each) and each.name not in vessels)
        ]
        return ScoringRules(
            structures=structures,
            ignore=self._ignore,
            surfaces=True,
            tolerance=request.tolerance,
            class_tolerances=match_tolerances(request.class_tolerances, structures),
            lesions=lesions,
            lesion_rules=request.lesions or ScoringRules().lesion_rules,
            vessels=vessels,
        )

    def score_absent(self, structures: Sequence[Structure], drawn: Collection[str] | None) -> dict[str, Scores]:
        """Return each class's scores for a case in which neither mask holds it."""
        empty = Volume.from_spacing(np.zeros((1, 2, 2), np.uint8))
        return score_case(empty, empty, self.for_case(structures, empty)._replace(drawn=drawn))["classes"]

    def drop_needless_lesions(self, structures: Sequence[Structure], cases: Collection[Scores]) -> None:
        """Remove the scores of lesions from an unnamed class that is one piece in every truth, as an organ is."""
        for structure in filter(self._is_unknown, structures):
            rows = [case["classes"][structure.name] for case in cases]
            is_single = all(row.get("true_lesions") in (1, None) for row in rows)
            if is_single and not self._request.lesions and self._kinds.get(structure.name) != "lesion":
                for row, key in product(rows, LESION_KEYS):
                    row.pop(key, None)

    def require_known_classes(self, structures: Sequence[Structure]) -> None:
        """Refuse a tolerance for a class that there is not."""
        for name in self._request.class_tolerances:
            if not any(structure.is_among([name]) for structure in structures):
                classes = format_list((structure.name for structure in structures), 20)
                raise InputError(f"The tolerance is given for '{name}', which is not a class. They are {classes}.")

    def _is_unknown(self, structure: Structure) -> bool:
        return any(structure.values) and not (is_lesion(structure.name) or is_organ(structure.name))

    def _may_be_lesion(self, structure: Structure) -> bool:
        return is_lesion(structure.name) or (self._is_unknown(structure) and self._kinds.get(structure.name) != "organ")


def match_tolerances(tolerances: Mapping[str, float], structures: Sequence[Structure]) -> dict[str, float]:
    """Return the tolerances by the classes' own names. The user's may be in any spelling, or be label values."""
    return {each.name: value for name, value in tolerances.items() for each in structures if each.is_among([name])}
