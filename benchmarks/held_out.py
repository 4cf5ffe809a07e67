"""The public segmentation sets: which patients of each are held out, and the score that is published for it."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from data import public_set
from skimage.measure import label

import segwright
from segwright.volumes.box import Box


@dataclass(frozen=True)
class PublicSet:
    """How one set is divided and scored."""

    score: str = "Dice"
    target: float | None = None
    """In ten minutes on two cores."""
    patient: str = ".*"
    """A pattern for the part of a file's name that names its patient."""
    folds: int = 5
    is_serial: bool = False
    """Whether neighbouring files are alike, so that a run of them is held out."""

    @property
    def task(self) -> str:
        return "instances" if self.score in ("AJI", "accuracy", "Rand") else "semantic"


SETS = {
    "mr-acdc": PublicSet(target=0.915, patient=r"patient\d+"),
    "endo-kvasir": PublicSet(target=0.88),
    "us-busi": PublicSet(target=0.78),
    "path-monuseg": PublicSet("AJI", 0.69),
    "cells-dense": PublicSet("accuracy", 0.69, patient=r".*Position\d+", folds=3),
    "ct-openkbp": PublicSet(target=0.76),
    "fundus-chase": PublicSet(target=0.82, patient=r"Image_\d+"),
    "mr-atrium": PublicSet(target=0.905, folds=4),
    "hippocampus": PublicSet(target=0.895),
    "nuclei-dsb2018": PublicSet("accuracy", 0.82, folds=3),
    "em-vnc-mito": PublicSet("IoU", 0.78),
    "cxr-lungs": PublicSet(),
    "path-nuinsseg": PublicSet(),
    "em-isbi2012": PublicSet("Dice of 0", is_serial=True),
    "mr-brats": PublicSet(patient=r"brats_\d+", folds=3),
    "em-medulla-fibsem": PublicSet("Rand"),
}


def divide(name: str, work: Path, fold: int = 0) -> None:
    """Copy a set to `work/known` and `work/unseen`, which gets one fold's patients, or a part of a lone volume."""
    data = public_set(name)
    for kind in ("images", "labels"):
        files = sorted(next(data.glob(f"{kind}*/")).iterdir())
        for side in ("known", "unseen"):
            (work / side / kind).mkdir(parents=True, exist_ok=True)
        if len(files) == 1:
            _cut_volume(files[0], work, kind, fold, SETS[name].folds)
            continue
        for file, is_unseen in zip(files, _find_unseen(files, SETS[name], fold), strict=True):
            shutil.copyfile(file, work / ("unseen" if is_unseen else "known") / kind / file.name)
    for side in ("known", "unseen"):
        _copy_descriptions(data, work / side)


def _find_unseen(files: list[Path], public: PublicSet, fold: int) -> list[bool]:
    patients = [re.match(public.patient, file.name.split(".")[0])[0] for file in files]
    distinct = sorted(set(patients))
    unseen = np.array_split(distinct, public.folds)[fold] if public.is_serial else distinct[fold :: public.folds]
    return [patient in unseen for patient in patients]


def _cut_volume(file: Path, work: Path, kind: str, fold: int, folds: int) -> None:
    """Fold 0 holds out the last part along x, and any other fold the first."""
    volume = segwright.read(file)
    width = volume.shape[2]
    cut = width // folds if fold else width - width // folds
    for side, span in zip(("unseen", "known") if fold else ("known", "unseen"), ((0, cut), (cut, width)), strict=True):
        part = volume.cropped(Box.of(volume.shape).along(2, *span))
        if kind == "labels" and len(np.unique(part.array)) > 2:  # a cut leaves some neurons in pieces
            part = part.holding(label(part.array[0])[None].astype(np.uint32))
        part.save(work / side / kind / file.name)


def _copy_descriptions(data: Path, side: Path) -> None:
    cases = {file.name.split(".")[0] for file in (side / "labels").iterdir()}
    if (data / "annotated.json").exists():
        drawn = json.loads((data / "annotated.json").read_text())
        (side / "annotated.json").write_text(json.dumps({case: drawn[case] for case in cases}))
    if (data / "dataset.json").exists():
        described = json.loads((data / "dataset.json").read_text())
        names = {key: described[key] for key in ("labels", "modality", "channel_names") if key in described}
        (side / "dataset.json").write_text(json.dumps(names))


def score(name: str, masks: Path, unseen: Path) -> float:
    """Return the set's score of some masks. Dice is the mean over cases and then classes; accuracy pools objects."""
    public = SETS[name]
    if public.score == "IoU":  # on the sections that were drawn: three of em-vnc-mito's twenty are blank
        truth, found = (
            segwright.read(next(folder.glob("*.tif"))).array[0] > 0 for folder in (unseen / "labels", masks)
        )
        return float((truth & found).sum() / (truth | found)[truth.any((1, 2))].sum())
    scores = segwright.evaluate(masks, unseen, task=public.task, background=public.score == "Dice of 0")
    if public.task == "instances":
        objects = scores["objects"]
        matched = next(iter(objects["matched"].values()))  # at IoU 0.5
        accuracy = matched / (objects["true"] + objects["predicted"] - matched)
        return {"accuracy": accuracy, "AJI": objects["aji"], "Rand": 1 - objects["adapted_rand_error"]}[public.score]
    return scores["classes"]["0"]["dice"] if public.score == "Dice of 0" else scores["mean"]["dice"]
