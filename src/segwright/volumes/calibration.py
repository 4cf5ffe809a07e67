"""The setting `spacing`: a voxel size for the files that state none."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveFloat

from segwright.volumes.base import AnyVolume
from segwright.volumes.formats.header import MM_PER_UNIT, ImageHeader, Scale
from segwright.volumes.orientation import canonical_orientation

_LENGTH = re.compile(r"\s*(\S*[\d.])\s*([^\W\d]*)\s*")


def parse_lengths(lengths: Any) -> Any:
    """Return lengths such as `0.25um` in mm, which is the default unit. A unit on the last alone holds for all."""
    lengths = [lengths] if isinstance(lengths, str) else lengths
    if not isinstance(lengths, list | tuple) or not any(isinstance(length, str) for length in lengths):
        return lengths
    matches = [_LENGTH.fullmatch(str(length)) for length in lengths]
    units = [match[2].lower() if match else "?" for match in matches]
    if not any(units[:-1]):
        units = [units[-1] or "mm"] * len(units)
    if not set(units) <= MM_PER_UNIT.keys():
        raise ValueError("give each length, or the last alone, one of the units mm, um and nm, as in 2,0.25,0.25um")
    sizes = [float(match[1]) for match in matches if match]
    return [float(f"{size * MM_PER_UNIT[unit]:.12g}") for size, unit in zip(sizes, units, strict=True)]


Spacing = Annotated[tuple[PositiveFloat, ...] | None, BeforeValidator(parse_lengths)]


def calibrate(image: AnyVolume, spacing: Sequence[float]) -> AnyVolume:
    """Return the image with this size in mm along its last axes, ([z,] y, x), wherever it states none."""
    header = image.header
    is_movie = isinstance(header, ImageHeader) and header.plane_kind and header.frames == 1
    spacing = spacing[-2 if is_movie else -len(image.shape) :]
    if not spacing or image.unit == "mm":
        return image
    if isinstance(header, ImageHeader):
        stated = header.scales or (Scale(),) * len(image.shape)
        given = (*stated[: -len(spacing)], *(Scale(size * 1e3, "um") for size in spacing))
        scales = tuple(own if own.mm else other for own, other in zip(stated, given, strict=True))
        image = replace(image, header=replace(header, scales=scales))
        spacing = [] if header.plane_kind else [scale.mm for scale in scales if scale.mm]
    if len(spacing) < len(image.shape):
        return image
    affine = image.affine.copy()
    affine[:, list(canonical_orientation(image, len(spacing)).order)] *= spacing
    return replace(image, affine=affine, unit="mm")
