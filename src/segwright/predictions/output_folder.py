"""Holding a prediction's folder: earlier results make way, and no other model writes there meanwhile."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from segwright.errors import InputError
from segwright.predictions.case_tables import drop_rows
from segwright.predictions.earlier_results import CHANNELS, SetAside
from segwright.predictions.finding_files import uncover
from segwright.predictions.overwriting import Displaced, Outputs, Review, has_text
from segwright.storage.origins import RECORDS, delete, locked, write_recorded_text
from segwright.volumes.saving import is_own


@contextmanager
def holding_folder(outputs: Outputs, *, overwrite: bool) -> Iterator[set[str]]:
    """Refuses, or clears the way. Yields a set, to which the caller adds each case whose results it has written.

    Earlier results are moved aside at once, and deleted only when new ones have taken their place.
    """
    written: set[str] = set()
    with ExitStack() as stack:
        with _leaving_no_trace(outputs.folder), locked(outputs.folder):
            _require_no_rival(outputs)
            displaced = Review(outputs, overwrite=overwrite).displaced()
            stack.enter_context(_running(outputs))
            if displaced.files:
                stack.callback(SetAside.of(outputs.folder, displaced.files).discard, written)
            _update_what_stays(outputs, displaced)
        yield written


def _update_what_stays(outputs: Outputs, displaced: Displaced) -> None:
    for table, cases in displaced.rows.items():
        if table not in displaced.files:
            uncover(table, cases)
            drop_rows(table, cases)
    written_to = {path.parent for paths in outputs.files.values() for path in paths}
    for folder in {path.parent for path in displaced.files} - written_to - {outputs.folder}:
        if _is_spent(folder) and not folder.is_symlink():
            delete(folder)
    for path, text in outputs.descriptions.items():
        if not text:
            delete(path)
        elif not has_text(path, text):
            write_recorded_text(path, text, outputs.origin())


def _is_spent(folder: Path) -> bool:
    """Whether a folder of maps, overlays or objects is left with only our own notes on them."""
    rest = [path for path in folder.iterdir() if path.name not in (RECORDS, ".checksums")]
    return all(path.name == Path(CHANNELS).name and is_own(path) for path in rest)


@contextmanager
def _running(outputs: Outputs) -> Iterator[None]:
    """Holds a lock whose name tells other commands which model is at work."""
    path = outputs.folder / RECORDS / f"running-{_subject(outputs)}-{outputs.model}-{uuid.uuid4().hex}"
    try:
        with FileLock(path):
            yield
    finally:
        path.unlink(missing_ok=True)


def _require_no_rival(outputs: Outputs) -> None:
    for path in (outputs.folder / RECORDS).glob(f"running-{_subject(outputs)}-*"):
        if path.suffix == ".json":
            continue
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout as error:
            if outputs.model not in path.name:
                raise InputError(
                    f"{outputs.folder}: another model is predicting into it. Give another folder to -o."
                ) from error
        else:  # its command was killed
            path.unlink(missing_ok=True)


def _subject(outputs: Outputs) -> str:
    return "masks" if outputs.labels is not None else next(iter(outputs.tables)).stem


@contextmanager
def _leaving_no_trace(out: Path) -> Iterator[None]:
    """A refusal takes back the lock that it made in a folder without records."""
    try:
        yield
    except InputError:
        if (out / RECORDS).is_dir() and all(path.name == "lock" for path in (out / RECORDS).iterdir()):
            delete(out / RECORDS)
        raise
