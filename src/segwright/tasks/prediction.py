"""Masks for files and folders."""

import logging
from collections.abc import Sequence
from pathlib import Path

from segwright.datasets.layout import is_part_of_dataset
from segwright.datasets.naming import group_inputs
from segwright.engine.hardware import describe, keep_freed_memory
from segwright.errors import InputError
from segwright.inference.effort import require_tta
from segwright.inference.model import Model
from segwright.reports.progress import counted
from segwright.volumes.formats import ending, is_own_mask, mask_ending

log = logging.getLogger(__name__)


def mask_path(out: Path, case: str, image: Path, model: Model) -> Path:
    labels = model.data.labels
    return out / (case + mask_ending(image, [0] if labels.in_colour else labels.values))


def predict_files(model: Model, inputs: Sequence[Path], out: Path, *, tta: str) -> list[Path]:
    """Writes a mask for each case. A bad file costs only its own: the error comes after the others are written."""
    require_tta(tta)
    keep_freed_memory()
    cases = group_inputs(inputs, len(model.data.channels))
    targets = {name: mask_path(out, name, paths[0], model) for name, paths in cases.items()}
    _require_nothing_lost(out, list(targets.values()), [path for paths in cases.values() for path in paths])
    log.info("Device: %s. Predicting %d case(s).", describe(model.device), len(cases))
    written, faults = [], []
    for name in counted(list(cases)):
        try:
            mask = model.predict(cases[name], tta=tta)
        except InputError as error:
            faults.append(str(error))
            continue
        mask.save(targets[name])
        written.append(targets[name])
    if faults:
        summary = f"{len(faults)} of {len(cases)} cases failed; {len(written)} mask(s) were written.\n"
        raise InputError(summary * (len(cases) > 1) + "\n".join(faults[:20]) + "\n..." * (len(faults) > 20))
    return written


def _require_nothing_lost(out: Path, targets: Sequence[Path], inputs: Sequence[Path]) -> None:
    if not out.is_dir():
        if ending(out):
            raise InputError(f"-o {out}: is named like a file. Give a folder: each mask takes its image's name.")
        return
    if clash := {path.resolve() for path in inputs} & {path.resolve() for path in targets}:
        raise InputError(f"{min(clash)}: is an input, and its mask would overwrite it. Give another folder to -o.")
    in_dataset = any(map(is_part_of_dataset, (out.absolute(), out.resolve())))
    for path in filter(Path.exists, targets):
        if in_dataset or not is_own_mask(path):
            what = "belongs to a data set" if in_dataset else "is not a mask that Segwright wrote"
            raise InputError(f"{path}: {what}, and a mask would overwrite it. Give another folder to -o.")
