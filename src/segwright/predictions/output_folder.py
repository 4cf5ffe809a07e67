"""Hold a prediction's folder: earlier results make way, and no other model writes there meanwhile."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from segwright.errors import InputError
from segwright.predictions.earlier_results import CHANNELS, Backup
from segwright.predictions.overwriting import OverwriteCheck, has_text
from segwright.predictions.request import Request
from segwright.predictions.tables import remove_cases
from segwright.storage.origins import RECORDS, delete, lock_folder, write_recorded_text
from segwright.volumes.saving import is_unedited_output


@contextmanager
def hold_folder(check: OverwriteCheck) -> Iterator[set[str]]:
    """Clear the way for a command's results, or refuse. Yield a set, to which the caller adds each case it writes.

    Earlier results are moved aside at once, and deleted only when new ones have taken their place.
    """
    out = check.request.out
    written: set[str] = set()
    with ExitStack() as stack:
        with _remove_lock_on_refusal(out), lock_folder(out):
            _require_no_other_model(check.request)
            check.run()
            stack.enter_context(_announce_model(check.request))
            if check.stale_files:
                stack.callback(Backup(out, check.stale_files).discard, written)
            _update_remaining_files(check)
        yield written


def _update_remaining_files(check: OverwriteCheck) -> None:
    request = check.request
    for table, cases in check.stale_rows.items():
        if table not in check.stale_files:
            remove_cases(table, cases)
    in_use = {request.out, *(path.parent for path in check.targets)}
    for folder in {path.parent for path in check.stale_files} - in_use:
        if _holds_only_records(folder) and not folder.is_symlink():
            delete(folder)
    for path, text in request.descriptions.items():
        if not text:
            delete(path)
        elif not has_text(path, text):
            write_recorded_text(path, text, request.origin())


def _holds_only_records(folder: Path) -> bool:
    others = [path for path in folder.iterdir() if path.name not in (RECORDS, ".checksums")]
    return all(path.name == Path(CHANNELS).name and is_unedited_output(path) for path in others)


def _lock_prefix(request: Request) -> str:
    task = request.model.task
    return "running-" + (Path(task.table).stem if task.table and not task.writes_masks else "masks")


def _require_no_other_model(request: Request) -> None:
    for path in (request.out / RECORDS).glob(f"{_lock_prefix(request)}-*"):
        if path.suffix == ".json":
            continue
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout as error:
            if request.model_digest not in path.name:
                raise InputError(
                    f"{request.out}: another model is predicting into it. Give another folder to -o."
                ) from error
        else:  # its command was killed
            path.unlink(missing_ok=True)


@contextmanager
def _announce_model(request: Request) -> Iterator[None]:
    """Hold a lock whose name tells other commands which model is at work."""
    path = request.out / RECORDS / f"{_lock_prefix(request)}-{request.model_digest}-{uuid.uuid4().hex}"
    try:
        with FileLock(path):
            yield
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _remove_lock_on_refusal(out: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        if (out / RECORDS).is_dir() and all(path.name == "lock" for path in (out / RECORDS).iterdir()):
            delete(out / RECORDS)
        raise
