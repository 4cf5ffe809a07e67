"""Parsing an ImageJ TIFF's description and labels: voxel size, time, channel names and calibration."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from segwright.volumes.formats.scales import Scale

SIGNED_OFFSET = (-32768.0, 1.0)
"""The calibration by which ImageJ keeps signed 16-bit values as unsigned ones."""

POLYNOMIALS = range(4)  # ImageJ's numbers for a straight line, and for degrees 2 to 4
_COUNTER = re.compile(r"\b[czt]:\d+")  # Bio-Formats labels a plane "c:1/3 z:1/20 - TITLE"
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")


def scales(metadata: Mapping[str, Any], resolution: tuple[float, float]) -> tuple[Scale, Scale, Scale]:
    """Return the scales along z, y and x. ImageJ leaves out a `spacing` of 1."""
    unit = str(metadata.get("unit", ""))
    across, down = (1 / count if count else 0.0 for count in resolution)
    step = metadata.get("spacing") or 1
    return (
        Scale(abs(step) if isinstance(step, int | float) else 0, _unescape_unit(metadata.get("zunit", unit))),
        Scale(down, _unescape_unit(metadata.get("yunit", unit))),
        Scale(across, _unescape_unit(unit)),
    )


def frames_are_slices(metadata: Mapping[str, Any], stated: tuple[Scale, Scale, Scale]) -> bool:
    """Return whether the frames have a step in depth and none in time. Set Scale copies the pixel's width to it."""
    is_timed = metadata.get("finterval") or metadata.get("fps")
    has_step = metadata.get("spacing", 1) != 1 and not math.isclose(stated[0].size, stated[2].size, rel_tol=1e-3)
    return has_step and not is_timed


def channel_names(metadata: Mapping[str, Any], channels: int) -> tuple[str, ...]:
    """Return the planes' labels, if each of several channels has one label on all its planes."""
    labels = metadata.get("Labels")
    if channels < 2 or not isinstance(labels, list) or len(labels) % channels:
        return ()
    titles = [label.partition("\n")[0] for label in labels]
    names = [set(filter(None, titles[channel::channels])) for channel in range(channels)]
    if any(len(each) > 1 for each in names) or any(map(_COUNTER.search, titles)):
        return ()
    return tuple(min(each, default="") for each in names)


def calibration(metadata: Mapping[str, Any], dtype: np.dtype[Any]) -> tuple[float, ...]:
    """Return the polynomial from stored to calibrated values, from its constant term. Empty if there is none."""
    if dtype.kind != "u" or "cf" not in metadata or metadata["cf"] not in POLYNOMIALS:
        return ()
    coefficients = tuple(float(metadata.get(f"c{power}", 0)) for power in range(metadata["cf"] + 2))
    return coefficients if any(coefficients[1:]) and coefficients != (0, 1) else ()


def escape_unit(unit: str) -> str:
    """Return the unit as ImageJ's ASCII description holds it."""
    return "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in unit)


def _unescape_unit(unit: object) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), str(unit))
