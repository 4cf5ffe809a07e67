"""Find the folds, checkpoints and postprocessing of an nnU-Net model in its folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from segwright.errors import InputError, format_list
from segwright.logs import log

Folds = Sequence[int | str] | None
_FOLD = re.compile(r"fold_(\d+|all)")
_CHECKPOINTS = ("final", "best", "latest")


@dataclass(frozen=True)
class ModelFolder:
    """An nnU-Net model folder, and the checkpoints in it that are used."""

    root: Path
    checkpoints: tuple[Path, ...]
    """One checkpoint for each fold that is used."""

    @property
    def folds(self) -> list[str]:
        return [path.parent.name.removeprefix("fold_") for path in self.checkpoints]

    def find_first_stage(self, configuration: str) -> "ModelFolder":
        """Return the sibling model folder of that configuration, with the same folds if it has them."""
        root = self.root.resolve()
        expected = root.with_name(f"{root.name.rpartition('__')[0]}__{configuration}")
        siblings = [path for path in root.parent.iterdir() if path.name.split("__")[-1] == configuration]
        found = [expected] if expected in siblings else siblings
        if len(found) != 1 or expected == root:
            raise InputError(
                f"{self.root}: is the second stage of a cascade, and needs one {configuration} model beside it, "
                f"not {len(found)}. Put it in a folder whose name ends in __{configuration}."
            )
        name = self.checkpoints[0].name
        has_same_folds = all((found[0] / f"fold_{fold}" / name).is_file() for fold in self.folds)
        return _choose_folds(found[0], self.folds if has_same_folds else (), name)

    def find_postprocessing(self) -> Path | None:
        """Return `postprocessing.json`, from the folder or from nnU-Net's cross-validation results in it."""
        folders = [self.root, self.root / f"crossval_results_folds_{'_'.join(self.folds)}"]
        folders += sorted(self.root.glob("crossval_results_folds_*"), key=lambda path: (-len(path.name), path.name))
        found = next(filter(Path.is_file, (folder / "postprocessing.json" for folder in folders)), None)
        pickled = next(filter(Path.is_file, (folder / "postprocessing.pkl" for folder in folders)), None)
        if pickled and not found:
            log.warning("%s is a pickle, and is not read. Put nnU-Net's postprocessing.json beside it.", pickled)
        return found


def find_folder(path: Path, folds: Folds, checkpoint: str | None) -> ModelFolder | None:
    """Return the nnU-Net model for a model folder, a fold, a checkpoint or a parent folder, or else None."""
    chosen = [str(fold).lower().removeprefix("fold_") for fold in folds or ()]
    name = f"checkpoint_{checkpoint}.pth" if checkpoint in _CHECKPOINTS else checkpoint or "checkpoint_final.pth"
    if path.is_file() and path.name == "plans.json":
        path = path.parent
    if path.is_file() and path.suffix == ".pth":
        if checkpoint or not _FOLD.fullmatch(path.absolute().parent.name):
            raise InputError(f"{path}: is only an nnU-Net model's weights. Give its folder, which holds plans.json.")
        name = path.name
        path = path.absolute().parent
    if not path.is_dir() or (path / "run.json").exists() or (path / "checkpoints").exists():
        return None
    fold = _FOLD.fullmatch(path.absolute().name)
    if fold:
        if chosen:
            raise InputError(f"{path}: is one fold, so no others can be chosen. Give the folder above it.")
        path = path.absolute().parent
        chosen = [fold[1]]
    if (path / "plans.pkl").exists():
        raise InputError(f"{path}: is a model of nnU-Net v1, whose plans are a pickle. Only v2's models can be run.")
    if not (path / "plans.json").exists() and not any(path.glob("fold_*/*.pth")):
        nested = [plans.parent for depth in ("*", "*/*") for plans in sorted(path.glob(f"{depth}/plans.json"))]
        nested = [folder for folder in nested if any(folder.glob("fold_*"))]
        if len(nested) > 1:
            raise InputError(f"{path}: holds several nnU-Net models. Give one of {format_list(nested)}.")
        if not nested:
            return None
        path = nested[0]
    return _choose_folds(path, chosen, name)


def _choose_folds(root: Path, chosen: Sequence[str], name: str) -> ModelFolder:
    """Select the folds. The default is nnU-Net's: the numbered folds, or else the fold `all`."""
    matches = filter(None, (_FOLD.fullmatch(path.name) for path in root.iterdir()))
    folds = sorted((match[1] for match in matches), key=lambda fold: (len(fold), fold))
    present = [fold for fold in folds if (root / f"fold_{fold}" / name).is_file()]
    if not present:
        others = format_list(sorted({path.name for path in root.glob("fold_*/*.pth")}))
        remedy = f"Choose one of {others} with --checkpoint." if others else "Copy the fold_* folders too."
        raise InputError(f"{root}: no fold holds {name}. {remedy}")
    for fold in chosen:
        if fold not in present:
            raise InputError(f"{root}: has no fold_{fold}/{name}. The folds with it are: {format_list(present, 10)}.")
    unfinished = [fold for fold in folds if fold not in present]
    if unfinished and not chosen:
        log.warning("%s: the fold(s) %s have no %s, and are left out.", root, format_list(unfinished), name)
    used = dict.fromkeys(chosen) or [fold for fold in present if fold != "all"] or present
    return ModelFolder(root, tuple(root / f"fold_{fold}" / name for fold in used))
