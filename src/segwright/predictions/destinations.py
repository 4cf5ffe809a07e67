"""Where a prediction's files go."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from segwright.data.labels import LabelScheme
from segwright.errors import InputError
from segwright.inference.findings import BoxModel, ClassModel, CountModel
from segwright.inference.model import Model
from segwright.inference.options import MAPS, Options
from segwright.volumes.formats import mask_ending
from segwright.volumes.volume import Volume

MAP_FOLDERS = ("probabilities", *MAPS, "density")
OVERLAYS = "overlays"
OBJECTS = "objects"
_NO_PICTURE = [-1]  # values that only a format for volumes can hold
_IGNORES_CASE = sys.platform != "linux"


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
            overlay=out / OVERLAYS / f"{case}.png" if overlay else None,
            objects=out / OBJECTS / f"{case}.csv" if model.ensemble.maps else None,
            unfinished=f"{case}.unfinished",
        )

    @property
    def files(self) -> list[Path]:
        """All that are written for the case."""
        mask = self.mask if self.has_mask else None
        return [path for path in (mask, *self.maps.values(), self.overlay, self.objects) if path]


def widened(path: Path, mask: Volume) -> Path:
    """A TIFF takes the place of a PNG that cannot hold so many ids."""
    is_too_narrow = path.suffix.lower() == ".png" and mask.voxels.dtype.itemsize > 2
    return path.with_suffix(".tif") if is_too_narrow else path


def mask_path(out: Path, case: str, image: Path, labels: LabelScheme) -> Path:
    return out / (
        case + mask_ending(image, _NO_PICTURE if labels.overlap else [0] if labels.in_colour else labels.values)
    )


def require_distinct(places: Iterable[Destination]) -> None:
    """Refuses names that differ only in their letter case, where the system takes those for one."""
    seen: dict[str, Path] = {}
    for path in (path for place in places for path in place.files) if _IGNORES_CASE else ():
        first = seen.setdefault(str(path).casefold(), path)
        if str(first) != str(path):
            raise InputError(f"{path} and {first}: would be one file here. Rename one input.")
