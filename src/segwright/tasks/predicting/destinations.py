"""Where a prediction's files go. None may overwrite anything but its own kind."""

import glob
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segwright.datasets.labels import LabelScheme
from segwright.datasets.layout import is_part_of_dataset
from segwright.errors import InputError
from segwright.inference.findings import BoxModel, ClassModel, CountModel
from segwright.inference.model import Model
from segwright.inference.options import MAPS, Options
from segwright.reports.drawing import is_own_picture
from segwright.tasks.predicting.object_files import is_object_table
from segwright.volumes.formats import is_of_another, is_own_mask, mask_ending
from segwright.volumes.formats.names import container, ending, innermost
from segwright.volumes.volume import Volume

_NO_PICTURE = [-1]  # values that only a format for volumes can hold
_IGNORES_CASE = sys.platform != "linux"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    mask: Path
    maps: Mapping[str, Path]
    overlay: Path | None
    objects: Path | None
    """Their table."""
    unfinished: str
    """The name of the folder, beside the mask, where blocks gather."""
    has_mask: bool = True

    @staticmethod
    def of(out: Path, case: str, image: Path, model: Model, options: Options, *, overlay: bool) -> "Destination":
        kinds = [*["probabilities"] * options.probabilities, *MAPS * options.uncertainty]
        kinds += ["density"] * isinstance(model, CountModel)
        return Destination(
            has_mask=not isinstance(model, BoxModel | ClassModel),
            mask=mask_path(out, case, image, model.labels),
            maps={kind: out / kind / (case + mask_ending(image, _NO_PICTURE)) for kind in kinds},
            overlay=out / "overlays" / f"{case}.png" if overlay else None,
            objects=out / "objects" / f"{case}.csv" if model.ensemble.maps else None,
            unfinished=f"{case}.unfinished",
        )


def widened(path: Path, mask: Volume) -> Path:
    """A TIFF takes the place of a PNG that cannot hold so many ids."""
    if path.suffix.lower() != ".png" or mask.voxels.dtype.itemsize <= 2:
        return path
    if (path := path.with_suffix(".tif")).exists() and not is_own_mask(path):
        raise InputError(
            f"{path}: is not a mask that Segwright wrote, and one would overwrite it. Give another folder to -o."
        )
    return path


def mask_path(out: Path, case: str, image: Path, labels: LabelScheme) -> Path:
    return out / (
        case + mask_ending(image, _NO_PICTURE if labels.overlap else [0] if labels.in_colour else labels.values)
    )


def require_nothing_lost(out: Path, places: Mapping[str, Destination], cases: Mapping[str, Sequence[Path]]) -> None:
    targets = [path for place in places.values() for path in (*[place.mask] * place.has_mask, *place.maps.values())]
    _require_only_ours(out, targets, [path for paths in cases.values() for path in paths])
    for name, place in places.items():
        if place.overlay and place.overlay.exists() and not is_own_picture(place.overlay):
            raise InputError(
                f"{place.overlay}: is not an overlay, and one would overwrite it. Give another folder to -o."
            )
        if place.objects and place.objects.exists() and not is_object_table(place.objects):
            raise InputError(f"{place.objects}: was edited, and would be overwritten. Give another folder to -o.")
        kinds = ({"probabilities", *MAPS} - place.maps.keys()) if place.mask.exists() else ()
        if stale := [kind for kind in sorted(kinds) if any((out / kind).glob(f"{glob.escape(name)}.*"))]:
            log.warning("%s holds maps from an earlier command, which may not fit the new masks.", out / stale[0])
        if place.has_mask and place.mask.exists() and is_of_another(place.mask, cases[name][0]):
            log.warning("%s was made for another image, and is replaced by the mask of %s.", place.mask, cases[name][0])


def _require_only_ours(out: Path, targets: Sequence[Path], inputs: Sequence[Path]) -> None:
    seen: dict[str, str] = {}
    for name in map(str, targets) if _IGNORES_CASE else ():
        if (first := seen.setdefault(name.casefold(), name)) != name:
            raise InputError(f"{name} and {first}: would be one file here. Rename one input.")
    if out.resolve() in {innermost(path).resolve() for path in inputs if path.is_dir()}:
        raise InputError(
            f"-o {out}: is an input's own folder, and its mask would become a part of it. Give another folder."
        )
    if not out.is_dir():
        if ending(out):
            raise InputError(f"-o {out}: is named like a file. Give a folder: each mask takes its image's name.")
        return
    if clash := {container(path).resolve() for path in inputs} & {path.resolve() for path in targets}:
        raise InputError(f"{min(clash)}: is an input, and its mask would overwrite it. Give another folder to -o.")
    in_dataset = any(map(is_part_of_dataset, (out.absolute(), out.resolve())))
    if in_dataset and out.resolve().name.lower().startswith("images"):
        raise InputError(f"-o {out}: belongs to a data set, where a mask would be taken for an image. Give another.")
    for path in filter(Path.exists, targets):
        if in_dataset or not is_own_mask(path):
            what = "belongs to a data set" if in_dataset else "is not a mask that Segwright wrote, or was edited"
            raise InputError(f"{path}: {what}, and a mask would overwrite it. Give another folder to -o.")
