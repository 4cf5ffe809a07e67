"""Tell a slide's tissue from its glass, in cells of a coarse level. What is in doubt counts as tissue.

In bright field, glass is bright, grey and flat, apart from faint specks of dust. In dark field, it is as dark and as
flat as the darkest parts.
"""

import numpy as np
import scipy

from segwright.volumes.box import Array

CELL = 64
"""The side of a cell, in pixels of the full size."""
SAMPLES = 4
"""The number of averaged pixels across a cell."""
_WHITE = 255
_MIN_GLASS = 0.7 * _WHITE
_MAX_TINT = 0.08 * _WHITE  # between the channels of glass
_MAX_SHADE = 0.04 * _WHITE  # below the usual glass, as uneven light makes it
_FLAT_RANGE = (3.0, 10.0)  # the least and the most that glass may vary within a cell, depending on its noise
_MAX_DUST_SHADE = 0.15 * _WHITE  # a lone nucleus is darker
_MAX_SPECK_CELLS = 8
_NOISE_FACTOR = 2.5
_DARKEST = 0.05
_MAX_DARK_FRACTION = 0.04  # of the range of a dark field
_MAX_DARK_SHADE = 0.2  # of the darkest level, as uneven light makes it
_MIN_SIGNAL_TO_NOISE = 5
_MARGIN_CELLS = 2
_BRIDGED_CELLS = 4  # gaps of twice this, beyond the margins, are closed: a fat cell looks like glass inside


def find_tissue(lows: Array, highs: Array, dtype: np.dtype[np.generic]) -> Array:
    """Return which cells show tissue, from their lowest and highest averaged pixels, shaped (channels, y, x)."""
    is_scanned = np.asarray(highs.any(0))
    if not is_scanned.any():
        return is_scanned
    is_bright = len(highs) == 3 and dtype == np.uint8 and np.median(highs[:, is_scanned]) > _WHITE / 2
    is_glass = _find_bright_glass(lows, highs) if is_bright else _find_dark_glass(lows, highs, dtype)
    return is_scanned & ~is_glass


def surround_tissue(tissue: Array) -> Array:
    """Return the cells to predict: the tissue, a margin around it, and its narrow gaps."""
    reach = _MARGIN_CELLS + _BRIDGED_CELLS
    grown = scipy.ndimage.maximum_filter(np.pad(tissue & ~_find_specks(tissue), reach), 2 * reach + 1)
    closed = scipy.ndimage.minimum_filter(grown, 2 * _BRIDGED_CELLS + 1)[reach:-reach, reach:-reach]
    return closed | scipy.ndimage.maximum_filter(tissue, 3)


def _find_specks(cells: Array) -> Array:
    """Return the cells that lie in small groups, apart from all others."""
    groups, _ = scipy.ndimage.label(scipy.ndimage.maximum_filter(cells, 3))
    return cells & (np.bincount(groups[cells], minlength=groups.max() + 1) <= _MAX_SPECK_CELLS)[groups]


def _find_bright_glass(lows: Array, highs: Array) -> Array:
    contrast = (highs - lows).max(0)
    is_clear = (lows.min(0) > _MIN_GLASS) & (np.ptp(highs, axis=0) < _MAX_TINT) & (contrast <= _FLAT_RANGE[1])
    if not is_clear.any():
        return is_clear
    flat = np.clip(_NOISE_FACTOR * np.median(contrast[is_clear]), *_FLAT_RANGE)
    usual = np.median(highs[:, is_clear], axis=1)[:, None, None]
    is_glass = is_clear & (contrast <= flat) & (highs > usual - _MAX_SHADE).all(0)
    return is_glass | (_find_specks(~is_glass) & (lows > usual - _MAX_DUST_SHADE).all(0))


def _find_dark_glass(lows: Array, highs: Array, dtype: np.dtype[np.generic]) -> Array:
    is_glass = np.ones(highs.shape[1:], bool)
    has_signal = False
    for low, high in zip(lows, highs, strict=True):
        level = np.quantile(high, _DARKEST)
        step = float(dtype.kind != "f")  # rounding may add one
        flat = max(_NOISE_FACTOR * np.median((high - low)[high <= level]), step)
        shade = max(_MAX_DARK_SHADE * level, flat)
        signal = high.max() - level
        if signal > _MIN_SIGNAL_TO_NOISE * flat:
            has_signal = True
            limit = max(_MAX_DARK_FRACTION * signal, step)
            flat = min(flat, limit)
            shade = min(shade, limit)
        is_glass &= (high - low <= flat) & (np.abs(high - level) <= shade)
    return is_glass & has_signal
