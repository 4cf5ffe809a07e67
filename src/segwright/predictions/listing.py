"""List the cases in a prediction's inputs, in order and by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segwright.data.case import require_plain_name
from segwright.data.layouts.inputs import (
    Cases,
    expand_inputs,
    group_inputs,
    has_class_folders,
    list_class_folders,
    warn_of_skipped_folders,
)
from segwright.errors import Faults, InputError
from segwright.inference.inputs import LoadedImage
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.texts.model import TextPreprocessor
from segwright.volumes.formats.names import image_files

_TTA_SUFFIXES = {"4": "_xy", "8": "_txy", "16": "_txyz"}


@dataclass(frozen=True)
class Listing:
    """All the cases in a prediction's inputs."""

    cases: Cases
    """Each case's image files, in the order of the inputs, and within a folder by name. A text has none."""
    texts: Mapping[str, str] = field(default_factory=dict)
    is_numbered: bool = False
    """Whether the cases are named by the setting `name` and a number."""

    def read(self, model: Model, case: str) -> LoadedImage:
        """Read one case for that model."""
        if case in self.texts:
            return model.preprocessor.open(self.texts[case])
        return model.preprocessor.read(self.cases[case])

    def select(self, start: int, step: int) -> list[str]:
        """Return the cases from `start` on, `step` apart. A negative step takes the same cases, backwards."""
        if not (isinstance(start, int) and isinstance(step, int)) or start < 0 or not step:
            raise InputError(f"The start is {start} and the step {step}. Give a start from 0, and a step other than 0.")
        if self.cases and start >= len(self.cases):
            raise InputError(f"The start is {start}, but the {len(self.cases)} case(s) are numbered from 0. Lower it.")
        return list(self.cases)[start :: abs(step)][:: step // abs(step)]

    def format_images(self) -> str:
        """Return the content of `images.txt`, which says which image each number stands for."""
        return "".join(f"{files[0].resolve()}\n" for files in self.cases.values())


def list_cases(model: Model, inputs: Sequence[Path], options: Options, out: Path, faults: Faults) -> Listing:
    """Return the cases in those files, folders and patterns. Faults that spoil only one case go to `faults`."""
    if isinstance(model.preprocessor, TextPreprocessor):
        texts = model.preprocessor.read_texts(inputs)
        return Listing(dict.fromkeys(texts, ()), texts)
    name = options.settings.name
    found = _find_cases(model, expand_inputs(inputs), out, faults, is_numbered=bool(name))
    if name:
        require_plain_name(name, "name")
        faults.refuse()  # one case less would shift the numbers
        digits = len(str(len(found)))
        suffix = _TTA_SUFFIXES.get(options.tta, "")
        return Listing({f"{name}_{n:0{digits}}{suffix}": files for n, (_, files) in enumerate(found)}, is_numbered=True)
    for case, count in Counter(case for case, _ in found).items():
        if count > 1:
            raise InputError(f"Two inputs are the case '{case}'. Predict them into two folders.")
    return Listing(dict(found))


def _find_cases(
    model: Model, paths: Sequence[Path], out: Path, faults: Faults, *, is_numbered: bool
) -> list[tuple[str, tuple[Path, ...]]]:
    channels = model.preprocessor.channels
    volumes = model.preprocessor.takes_volumes
    if model.task.table:  # a data folder stands for its images
        paths = [path / "images" if (path / "images").is_dir() and not image_files(path) else path for path in paths]
    class_roots = [
        path for path in paths if model.task.reads_class_folders and has_class_folders(path, volumes=volumes)
    ]
    paths = [path for path in paths if path not in class_roots]
    groups = [[path] for path in paths] if is_numbered and channels == 1 else [paths]  # their names may be alike
    found: list[tuple[str, tuple[Path, ...]]] = []
    for group in groups:
        namings = model.preprocessor.channel_namings
        found += group_inputs(group, channels, faults, volumes=volumes, out=out, namings=namings).items()
    for root in class_roots:
        cases, _ = list_class_folders(root, faults)
        warn_of_skipped_folders(root, (files[0] for files in cases.values()), out, faults)
        found += cases.items()
    positions = {path: position for position, path in reversed(list(enumerate(paths)))}

    def input_position(image: Path) -> int:
        return next((positions[path] for path in (image, *image.parents) if path in positions), 0)

    return sorted(found, key=lambda case: input_position(case[1][0]))
