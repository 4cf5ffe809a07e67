"""Which earlier results a prediction may replace: its own model's for the same input, and others with --overwrite."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from segwright.data import label_record
from segwright.data.findings import TABLES
from segwright.data.label_record import LabelRecord
from segwright.errors import InputError, format_list
from segwright.predictions.case_tables import rows_in
from segwright.predictions.destinations import OVERLAYS
from segwright.predictions.earlier_results import CHANNELS, IMAGE_LIST, earlier_results, is_table
from segwright.predictions.finding_files import covered_by
from segwright.storage.origins import UNKNOWN, Origin
from segwright.storage.text import read_text
from segwright.volumes.formats.names import image_files, stem
from segwright.volumes.saving import is_own, require_replaceable

_OF_ANOTHER_MODEL = "is a result of another model, or of another checkpoint of this one."
_OF_ANOTHER_INPUT = "is the result of another input that is also called '{}'."
_OF_UNKNOWN_MODEL = "is a result of an unrecorded model, and not one that this command gives."
_MOST_TEXT_BYTES = 2**30
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """What a command is about to write into its folder."""

    folder: Path
    model: str
    options: str = UNKNOWN
    input_digest: Callable[[str], str]
    has_trained: Callable[[str], bool] = lambda _: False
    """Whether a case's image trained the model."""
    files: Mapping[str, Sequence[Path]]
    """Those of each case, which may be none."""
    tables: Mapping[Path, list[str]]
    """With their headers."""
    labels: LabelRecord | None = None
    """Set if it writes masks."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """`images.txt` and `channels.json`, if it writes them."""
    reproduces: Callable[[str, Path | None], bool]
    """Whether a case's result equals its mask, or else its rows, of an unrecorded model."""

    def origin(self, *cases: str) -> Origin:
        inputs = {case: self.input_digest(case) for case in cases}
        trained_on = tuple(filter(self.has_trained, cases))
        return Origin(model=self.model, options=self.options, inputs=inputs, trained_on=trained_on)

    @property
    def descriptions(self) -> dict[Path, str]:
        """The files that describe the results, with their text. An empty one is not written."""
        texts = dict(self.texts)
        if self.labels is not None:
            texts[label_record.FILE_NAME] = "" if self.labels == LabelRecord() else self.labels.text()
        return {self.folder / name: text for name, text in texts.items()}


@dataclass(frozen=True)
class Displaced:
    """What must go before the command writes."""

    files: dict[Path, Origin] = field(default_factory=dict)
    rows: dict[Path, set[str]] = field(default_factory=dict)
    """The cases to take out of each table."""


def refusal(cause: str) -> InputError:
    return InputError(f"{cause} Give another folder to -o, or add --overwrite to replace it.")


def has_text(path: Path, text: str) -> bool:
    return (read_text(path, _MOST_TEXT_BYTES) if path.exists() else "").splitlines() == text.splitlines()


class Review:
    """Compares a command's outputs with what its folder holds. It changes nothing."""

    def __init__(self, outputs: Outputs, *, overwrite: bool) -> None:
        self._outputs = outputs
        self._overwrite = overwrite
        self._out = outputs.folder
        self._earlier = earlier_results(outputs.folder)
        self._targets = {*outputs.tables, *(path for paths in outputs.files.values() for path in paths)}
        self._masks = {path: origin for path, origin in self._earlier.items() if self._is_mask(path)}
        self._displaced = Displaced()

    def displaced(self) -> Displaced:
        """Returns what must make way, or refuses."""
        self._require_no_file_of_the_users()
        self._review_other_models()
        self._review_image_list()
        self._review_inputs()
        self._review_label_values()
        self._review_channels()
        if not self._overwrite:
            self._require_reproduced()
        self._warn_of_other_models()
        self._warn_of_other_options()
        return self._displaced

    def _require_no_file_of_the_users(self) -> None:
        for path in sorted(self._targets):
            require_replaceable(path, "a mask" if self._is_mask(path) else "a file")
        for path, text in self._outputs.descriptions.items():
            if not has_text(path, text):
                require_replaceable(path)
        for table in self._outputs.tables:
            covered_by(table)  # refuses a `predicted.json` that is not ours
        if self._outputs.labels is None:
            return
        for path in image_files(self._out):
            own_files = self._outputs.files.get(stem(path))
            if own_files and not own_files[0].exists() and not is_own(path):
                raise InputError(
                    f"{path}: was edited, or Segwright did not write it, and {own_files[0].name} would be a second "
                    "file of its case. Move it, or give another folder to -o."
                )

    def _review_other_models(self) -> None:
        """A model's results go together. Those of an unrecorded one stay, unless they are seen to be another's."""
        rivals = {origin.model for path, origin in self._earlier.items() if self._would_mix_with(path)}
        for path, origin in self._earlier.items():
            if origin.model == self._outputs.model or not (origin.model in rivals or path in self._targets):
                continue
            if origin.model != UNKNOWN or self._overwrite or self._has_other_columns(path):
                self._displace(path, _OF_ANOTHER_MODEL)

    def _review_inputs(self) -> None:
        for path, origin in self._earlier.items():
            if origin.model != self._outputs.model:
                continue
            cases = {case for case in self._cases_of(origin) if self._is_of_another_input(case, origin)}
            if cases and not is_table(path, self._out):
                self._displace(path, _OF_ANOTHER_INPUT.format(min(cases)))
            elif cases and is_own(path):
                if not self._overwrite:
                    raise refusal(f"{path}: holds the result of another input that is also called '{min(cases)}'.")
                self._displaced.rows[path] = cases

    def _review_label_values(self) -> None:
        labels = self._outputs.labels
        if labels is not None and LabelRecord.read(self._out).labels != labels.labels:
            for path, origin in self._masks.items():
                if origin.model != self._outputs.model and not self._displace(path, _OF_ANOTHER_MODEL):
                    raise InputError(
                        f"{path}: was edited, and its values would mean other classes under this model's "
                        f"{label_record.FILE_NAME}. Move it, or give another folder to -o."
                    )

    def _review_channels(self) -> None:
        channels = self._out / CHANNELS
        text = self._outputs.texts.get(CHANNELS)
        if text is None or not channels.exists() or has_text(channels, text):
            return
        for path in sorted(self._earlier.keys() - self._targets):
            if path.parent == channels.parent:
                self._displace(path, f"is stored in another way than these maps, and {channels.name} describes all.")

    def _review_image_list(self) -> None:
        listing = self._out / IMAGE_LIST
        text = self._outputs.texts.get(IMAGE_LIST)
        if text is None or not listing.exists():
            return
        if _file_names(read_text(listing, _MOST_TEXT_BYTES)) == _file_names(text):
            return
        cause = "lists other images, so the numbers would clash."
        if not self._overwrite:
            raise refusal(f"{listing}: {cause}")
        for path in filter(self._would_mix_with, self._earlier):
            self._displace(path, cause)

    def _require_reproduced(self) -> None:
        """A result of an unrecorded model is replaced only by its equal."""
        masks = {case: path for path, origin in self._masks.items() for case in origin.inputs}
        doubtful = {
            case: path
            for path, origin in reversed(self._earlier.items())
            if path in self._targets or path in self._masks
            for case in self._cases_of(origin)
            if origin.inputs[case] == UNKNOWN
        }
        if doubtful:
            log.info("%s: checking that %d earlier result(s) are this model's.", self._out, len(doubtful))
        for case, path in sorted(doubtful.items()):
            if not self._outputs.reproduces(case, masks.get(case)):
                raise refusal(f"{path}: {_OF_UNKNOWN_MODEL}")

    def _warn_of_other_models(self) -> None:
        """Masks that were edited stay, and so do results of an unrecorded model."""
        cases = set()
        for origin in self._staying().values():
            if origin.model != self._outputs.model:
                cases |= origin.inputs.keys() - self._outputs.files.keys()
        if cases:
            log.warning("%s also holds results that may be another model's: %s.", self._out, format_list(sorted(cases)))

    def _warn_of_other_options(self) -> None:
        places = set()
        for path, origin in self._staying().items():
            is_rewritten = path in self._targets or path in self._masks
            if not is_rewritten and self._cases_of(origin) and origin.options != self._outputs.options:
                places.add(path if is_table(path, self._out) else path.parent)
        for place in sorted(places):
            log.warning("%s is from an earlier command, and may not fit the new masks.", place)

    def _staying(self) -> dict[Path, Origin]:
        """The earlier results that will lie among the new ones."""
        paths = filter(self._would_mix_with, self._earlier.keys() - self._displaced.files.keys())
        return {path: self._earlier[path] for path in paths}

    def _displace(self, path: Path, cause: str) -> bool:
        """Returns whether the result goes. One that was edited stays where it is."""
        if path not in self._displaced.files and not is_own(path):
            return False
        if not self._overwrite:
            raise refusal(f"{path}: {cause}")
        self._displaced.files[path] = self._earlier[path]
        return True

    def _is_of_another_input(self, case: str, origin: Origin) -> bool:
        if origin.inputs[case] == UNKNOWN:
            return self._overwrite
        try:
            return origin.inputs[case] != self._outputs.input_digest(case)
        except InputError:  # the input could be read when that result was made; its turn reports the damage
            return True

    def _cases_of(self, origin: Origin) -> list[str]:
        """Those that this command predicts too."""
        return [case for case in origin.inputs if case in self._outputs.files]

    def _is_mask(self, path: Path) -> bool:
        return self._outputs.labels is not None and path.parent == self._out and not is_table(path, self._out)

    def _would_mix_with(self, path: Path) -> bool:
        """Masks and all that goes with them are one model's. A table of boxes or classes may lie beside them."""
        if path in self._outputs.tables:
            return True
        stands_alone = path.parent == self._out / OVERLAYS or path.name in (TABLES["detect"], TABLES["classify"])
        return self._outputs.labels is not None and not stands_alone

    def _has_other_columns(self, path: Path) -> bool:
        return path in self._outputs.tables and rows_in(path)[:1] != [self._outputs.tables[path]]


def _file_names(listing: str) -> list[str]:
    """The paths without the folder that they share, which changes when the data is moved."""
    paths = listing.splitlines()
    shared = os.path.commonprefix([PurePath(path).parent.parts for path in paths])  # noqa: RUF071 (of parts)
    return [PurePath(*PurePath(path).parts[len(shared) :]).as_posix() for path in paths]
