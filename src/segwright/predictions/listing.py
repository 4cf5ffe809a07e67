"""Which of a prediction's inputs are taken, in which order, and by which names."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from segwright.data.case import require_plain
from segwright.data.inputs import Cases, expanded, group_inputs, holds_classes, in_class_folders
from segwright.data.passed_over import warn_of_passed_over
from segwright.errors import Faults, InputError
from segwright.inference.findings import ClassModel
from segwright.inference.given_images import namings_of
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.volumes.formats.names import image_files

_SUFFIXES = {"4": "_xy", "8": "_txy", "16": "_txyz"}


@dataclass(frozen=True)
class Listing:
    cases: Cases
    """All of them, in the order of the inputs, and within a folder by name."""
    is_numbered: bool

    @staticmethod
    def of(model: Model, inputs: Sequence[Path], options: Options, out: Path, faults: Faults) -> "Listing":
        paths, name, recipe = expanded(inputs), options.more.name, model.recipe
        paths = [_images_of(path) if model.ensemble.head else path for path in paths]
        sorted_by_class = [
            p for p in paths if isinstance(model, ClassModel) and holds_classes(p, volumes=recipe.takes_volumes)
        ]
        paths = [path for path in paths if path not in sorted_by_class]
        groups = [[path] for path in paths] if name and recipe.channels == 1 else [paths]  # their names may be alike
        found = [
            case
            for group in groups
            for case in group_inputs(
                group, recipe.channels, faults, volumes=recipe.takes_volumes, out=out, namings=namings_of(recipe)
            ).items()
        ]
        for path in sorted_by_class:
            cases = in_class_folders(path, faults)[0]
            warn_of_passed_over(path, (files[0] for files in cases.values()), out, faults)
            found += cases.items()
        if not name and (twice := [case for case, count in Counter(case for case, _ in found).items() if count > 1]):
            raise InputError(f"Two inputs are the case '{twice[0]}'. Predict them into two folders.")
        places = {path: place for place, path in reversed(list(enumerate(paths)))}
        found.sort(key=lambda case: next((places[p] for p in (case[1][0], *case[1][0].parents) if p in places), 0))
        if not name:
            return Listing(dict(found), False)
        require_plain(name, "name")
        faults.refuse()  # one case less would shift the numbers
        digits, suffix = len(str(len(found))), _SUFFIXES.get(options.tta, "")
        return Listing({f"{name}_{n:0{digits}}{suffix}": files for n, (_, files) in enumerate(found)}, True)

    def share(self, start: int, step: int) -> Cases:
        """A negative step takes the same cases, backwards."""
        if not (isinstance(start, int) and isinstance(step, int)) or start < 0 or not step:
            raise InputError(f"The start is {start} and the step {step}. Give a start from 0, and a step other than 0.")
        if self.cases and start >= len(self.cases):
            raise InputError(f"The start is {start}, but the {len(self.cases)} case(s) are numbered from 0. Lower it.")
        return dict(list(self.cases.items())[start :: abs(step)][:: step // abs(step)])

    def text(self) -> str:
        """The content of `images.txt`, which says which image each number stands for."""
        return "".join(f"{files[0].resolve()}\n" for files in self.cases.values())


def _images_of(path: Path) -> Path:
    """A data folder stands for its images."""
    return path / "images" if (path / "images").is_dir() and not image_files(path) else path
