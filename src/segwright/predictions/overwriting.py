"""Lock an output folder, and decide which of its earlier results a prediction may replace.

Results of the same model for the same input are always replaced. Other results are replaced only with `--overwrite`.
A user's files are never replaced.
"""

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath

from filelock import FileLock, Timeout

from segwright.data import label_record
from segwright.data.label_record import LabelRecord
from segwright.data.naming import strip_common_folder
from segwright.errors import InputError, format_list
from segwright.inference.options import list_task_types
from segwright.logs import log
from segwright.predictions.destinations import OVERLAYS, Destination
from segwright.predictions.earlier_results import CHANNELS_FILE, IMAGE_LIST, Backup, find_earlier_results, is_table
from segwright.predictions.request import Request
from segwright.predictions.tables import read_rows, read_table_entry, remove_cases
from segwright.storage.origins import RECORDS, UNKNOWN, Origin, delete, last_origin, lock_folder, write_recorded_text
from segwright.storage.text import read_text
from segwright.volumes.formats.names import image_files, stem
from segwright.volumes.saving import is_unedited_output, require_replaceable, was_edited

_OTHER_MODEL = "is a result of another model, or of another checkpoint of this one."


def require_overwrite(request: Request, conflict: str) -> None:
    """Refuse a conflict that `--overwrite` would resolve, unless the flag was given."""
    if not request.overwrite:
        raise InputError(f"{conflict} Give another folder to -o, or add --overwrite to replace it.")


def find_corrected_cases(request: Request, destinations: Mapping[str, Destination]) -> list[str]:
    """Return the cases whose mask the user has edited since it was predicted from the same input. These masks are kept.

    Without `overwrite`, this model must have predicted the mask. No case is returned if that would leave nothing to
    do, or a table without the case's rows: the command is then refused.
    """
    if request.model.task.table:
        return []
    corrected = []
    for case, destination in destinations.items():
        mask = destination.mask
        if not (mask and mask.exists() and was_edited(mask) and mask.stat().st_size):
            continue
        origin = last_origin(mask) or Origin()
        if request.overwrite or origin.model == request.model_digest:
            with suppress(InputError):  # the mask's input was readable, so this is a different input
                if origin.inputs.get(case, UNKNOWN) in (UNKNOWN, request.input_digest(case)):
                    corrected.append(case)
    return corrected if len(corrected) < len(request.cases) else []


class OutputFolder:
    """Compares a command's outputs with the contents of its folder, and moves stale results aside."""

    def __init__(
        self, request: Request, files: Mapping[str, Sequence[Path]], reproduces: Callable[[str, Path | None], bool]
    ) -> None:
        """`files` lists each case's outputs. `reproduces` checks a new prediction against an earlier mask and rows."""
        self.request = request
        self._targets = {*request.tables, *(path for paths in files.values() for path in paths)}
        self._files = files
        self._reproduces = reproduces
        self._out = request.out
        self._writes_masks = request.model.task.writes_masks
        self._maskless_tables = {task.table for task in list_task_types() if not task.writes_masks}
        self._earlier: dict[Path, Origin] = {}
        self._stale_files: dict[Path, Origin] = {}
        self._stale_rows: dict[Path, set[str]] = {}

    def hold(self, written: Collection[str]) -> ExitStack:
        """Move earlier results aside, or refuse. Return a context in which no other model can write here.

        On exit, the earlier results are deleted for the cases that are in `written` by then.
        """
        records = self._out / RECORDS
        try:
            with lock_folder(self._out), ExitStack() as stack:
                stack.enter_context(_exclude_other_models(self.request))
                self._check()
                if self._stale_files:
                    stack.callback(Backup(self._out, self._stale_files).discard, written)
                self._update_remaining_files()
                return stack.pop_all()
        except InputError:
            if records.is_dir() and all(path.name == "lock" for path in records.iterdir()):
                delete(records)
            raise

    def _check(self) -> None:
        """Find the stale files and rows, or raise an `InputError`. No file is changed."""
        self._earlier = find_earlier_results(self._out)
        self._check_user_files()
        self._check_other_models()
        self._check_image_list()
        self._check_inputs()
        self._check_label_values()
        self._check_channels()
        if not self.request.overwrite:
            self._check_unrecorded_results()
        self._warn_of_remaining_results()

    def _update_remaining_files(self) -> None:
        for table, cases in self._stale_rows.items():
            if table not in self._stale_files:
                remove_cases(table, cases)
        in_use = {self._out, *(path.parent for path in self._targets)}
        for folder in {path.parent for path in self._stale_files} - in_use:
            others = [path for path in folder.iterdir() if path.name not in (RECORDS, ".checksums")]
            is_emptied = all(path.name == Path(CHANNELS_FILE).name and is_unedited_output(path) for path in others)
            if is_emptied and not folder.is_symlink():
                delete(folder)
        for path, text in self.request.descriptions.items():
            if not text:
                delete(path)
            elif not _has_text(path, text):
                write_recorded_text(path, text, self.request.origin())

    def _check_user_files(self) -> None:
        for path in sorted(self._targets):
            require_replaceable(path, "a mask" if self._is_mask(path) else "a file")
        for path, text in self.request.descriptions.items():
            if not _has_text(path, text):
                require_replaceable(path)
        for table in self.request.tables:
            read_table_entry(table)  # refuses a `predicted.json` that Segwright did not write
        if not self._writes_masks:
            return
        for path in image_files(self._out):
            files = self._files.get(stem(path))
            if files and not files[0].exists() and not is_unedited_output(path):
                raise InputError(
                    f"{path}: was edited, or Segwright did not write it, and {files[0].name} would be a second "
                    "file of its case. Move it, or give another folder to -o."
                )

    def _check_other_models(self) -> None:
        """Mark all results of a conflicting model as stale. An unrecorded model's stay, unless they clearly differ."""
        conflicts = {origin.model for path, origin in self._earlier.items() if self._would_mix_with(path)}
        for path, origin in self._earlier.items():
            if origin.model == self.request.model_digest or not (origin.model in conflicts or path in self._targets):
                continue
            header = self.request.tables.get(path)
            if origin.model != UNKNOWN or self.request.overwrite or (header and read_rows(path)[:1] != [header]):
                self._mark_stale(path, _OTHER_MODEL)

    def _check_image_list(self) -> None:
        path = self._out / IMAGE_LIST
        text = self.request.descriptions.get(path)
        if text is None or not path.exists() or _relative_names(_read_text(path)) == _relative_names(text):
            return
        cause = "lists other images, so the numbers would clash."
        require_overwrite(self.request, f"{path}: {cause}")
        for result in filter(self._would_mix_with, self._earlier):
            self._mark_stale(result, cause)

    def _check_inputs(self) -> None:
        for path, origin in self._earlier.items():
            if origin.model != self.request.model_digest:
                continue
            cases = {case for case in self._shared_cases(origin) if self._has_other_input(case, origin)}
            if not cases:
                continue
            result = f"the result of another input that is also called '{min(cases)}'."
            if not is_table(path, self._out):
                self._mark_stale(path, f"is {result}")
            elif is_unedited_output(path):
                require_overwrite(self.request, f"{path}: holds {result}")
                self._stale_rows[path] = cases

    def _check_label_values(self) -> None:
        task = self.request.model.task
        if not task.writes_masks or LabelRecord.read(self._out).labels == task.label_record().labels:
            return
        for path in filter(self._is_mask, self._earlier):
            if self._earlier[path].model != self.request.model_digest and not self._mark_stale(path, _OTHER_MODEL):
                raise InputError(
                    f"{path}: was edited, and its values would mean other classes under this model's "
                    f"{label_record.FILE_NAME}. Move it, or give another folder to -o."
                )

    def _check_channels(self) -> None:
        channels = self._out / CHANNELS_FILE
        text = self.request.descriptions.get(channels)
        if text is None or not channels.exists() or _has_text(channels, text):
            return
        for path in sorted(self._earlier.keys() - self._targets):
            if path.parent == channels.parent:
                self._mark_stale(path, f"is stored differently from the new maps, but shares {channels.name}.")

    def _check_unrecorded_results(self) -> None:
        """A result of an unrecorded model is replaced only by an identical result."""
        masks = {case: path for path in filter(self._is_mask, self._earlier) for case in self._earlier[path].inputs}
        unrecorded = {
            case: path
            for path, origin in reversed(self._earlier.items())
            if path in self._targets or self._is_mask(path)
            for case in self._shared_cases(origin)
            if origin.inputs[case] == UNKNOWN
        }
        if unrecorded:
            log.info("%s: checking that %d earlier result(s) are this model's.", self._out, len(unrecorded))
        for case, path in sorted(unrecorded.items()):
            if not self._reproduces(case, masks.get(case)):
                cause = "is a result of an unrecorded model, and differs from this command's."
                require_overwrite(self.request, f"{path}: {cause}")

    def _warn_of_remaining_results(self) -> None:
        """Warn of the earlier results that remain: edited masks, and results of unrecorded models or other options."""
        foreign_cases: set[str] = set()
        outdated = set()
        for path in filter(self._would_mix_with, self._earlier.keys() - self._stale_files.keys()):
            origin = self._earlier[path]
            if origin.model != self.request.model_digest:
                foreign_cases |= origin.inputs.keys() - self._files.keys()
            is_rewritten = path in self._targets or (self._is_mask(path) and not is_unedited_output(path))
            if not is_rewritten and self._shared_cases(origin) and origin.options != self.request.options_digest:
                outdated.add(path if path.parent == self._out else path.parent)
        if foreign_cases:
            cases = format_list(sorted(foreign_cases))
            log.warning("%s also holds results that may be another model's: %s.", self._out, cases)
        for path in sorted(outdated):
            log.warning("%s is from an earlier command, and may not fit the new results.", path)

    def _mark_stale(self, path: Path, cause: str) -> bool:
        """Mark the result to be moved aside, and return True. Return False for an edited result, which stays."""
        if path not in self._stale_files and not is_unedited_output(path):
            return False
        require_overwrite(self.request, f"{path}: {cause}")
        self._stale_files[path] = self._earlier[path]
        return True

    def _has_other_input(self, case: str, origin: Origin) -> bool:
        if origin.inputs[case] == UNKNOWN:
            return self.request.overwrite
        try:
            return origin.inputs[case] != self.request.input_digest(case)
        except InputError:  # the input could be read when that result was made; predicting it reports the damage
            return True

    def _shared_cases(self, origin: Origin) -> list[str]:
        """Return the earlier result's cases that this command predicts too."""
        return [case for case in origin.inputs if case in self._files]

    def _is_mask(self, path: Path) -> bool:
        return self._writes_masks and path.parent == self._out and not is_table(path, self._out)

    def _would_mix_with(self, path: Path) -> bool:
        """Return whether a result may not mix with another model's. Overlays and maskless tasks' tables may."""
        stands_alone = path.parent == self._out / OVERLAYS or path.name in self._maskless_tables
        return path in self.request.tables or (self._writes_masks and not stands_alone)


def _read_text(path: Path) -> str:
    return read_text(path, 2**30) if path.exists() else ""


def _has_text(path: Path, text: str) -> bool:
    return _read_text(path).splitlines() == text.splitlines()


def _relative_names(listing: str) -> list[PurePath]:
    return strip_common_folder(list(map(PurePath, listing.splitlines())))  # the data may have been moved


@contextmanager
def _exclude_other_models(request: Request) -> Iterator[None]:
    """Hold a lock that is named after the model, or refuse if a different model is predicting into the folder."""
    task = request.model.task
    prefix = "running-" + (Path(task.table).stem if task.table and not task.writes_masks else "masks")
    for path in (request.out / RECORDS).glob(f"{prefix}-*"):
        if path.suffix == ".json":
            continue
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            if request.model_digest not in path.name:
                message = f"{request.out}: another model is predicting into it. Give another folder to -o."
                raise InputError(message) from None
        else:  # its command was killed
            path.unlink(missing_ok=True)
    path = request.out / RECORDS / f"{prefix}-{request.model_digest}-{uuid.uuid4().hex}"
    try:
        with FileLock(path):
            yield
    finally:
        path.unlink(missing_ok=True)
