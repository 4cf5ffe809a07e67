"""Describe an image by a few numbers, and weigh the evidence that it is inverted or at another magnification.

Of those numbers, only the range depends on the scale of the values. Borders and hot pixels change none.
Evidence is a log likelihood ratio: above 0, the image is more like the training images once the change is undone.
An image that is merely unusual gives evidence near 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from pydantic import PositiveFloat

from segwright.config import Config
from segwright.preprocessing.tiles import BoxReader, sample_tiles
from segwright.volumes.box import Array, Box

_BELOW_AIR_HU = -1100
_PRIOR_STD = 0.1  # a feature's assumed standard deviation while there are few cases
_PRIOR_CASES = 2
_MIN_STD = 0.03
_STUDENT_T_DOF = 8  # the heavy tails keep one unusual image from being decisive
_SAME_LAYOUT_CORRELATION = 0.5
_LAYOUT_EVIDENCE = 4.0
_MIN_EVIDENCE = 4.0
_SMOOTH_GRADIENT_GROWTH = 0.52  # log ratio of gradients as the pixel size doubles: 0.69 for a ramp, below 0 for noise


@dataclass(frozen=True)
class Appearance:
    """The features by which an image is compared with the training images."""

    ranges: Array
    """Shape (channels, 2): the 0.5th and 99.5th percentiles, without a CT's padding."""
    polarity: Array
    """Numbers that change sign when bright and dark swap. NaN where the image is too small or too uniform.
    The first is the skew of the values: -1 if the median is the top of the range, and 1 if it is the bottom."""
    fine_texture: Array
    """Features of all scales but the coarsest, which do not depend on the contrast."""
    coarse_texture: Array
    """The same features, each one scale coarser. They equal `fine_texture` at half the magnification."""
    layout: Array
    """The brightness of 64 cells, with mean 0 and length 1."""
    side: float
    """The geometric mean of the content's height and width, in pixels."""


def measure_appearance(read: BoxReader, content: Box) -> Appearance:
    """Return the appearance of the part of an image that lies in the box `content`."""
    dims = len(content.shape)
    tiles = sample_tiles(read, content, (1, 128, 128)[-dims:], limit=12).astype(np.float32)
    tiles = tiles.reshape(len(tiles), -1, *tiles.shape[-2:])
    bottom, low, median, high, top = np.transpose(list(map(_compute_percentiles, tiles)))
    spans = np.where(top > bottom, top - bottom, 1)

    def compute_brightness(values: Array) -> Array:
        channels = np.clip((np.moveaxis(values, 0, -1) - bottom) / spans, 0, 1, dtype=np.float32)
        return channels @ np.full(len(spans), 1 / len(spans), np.float32)

    texture = _measure_scales(compute_brightness(tiles))
    skew = np.mean((low + high - 2 * median) / spans)
    is_colour = len(tiles) == 3 and np.ptp(median) > 0
    tint = (median - median.mean()) / spans.mean() if is_colour else np.full(3, np.nan)
    cells = np.stack(list(map(read, _list_cells(content))), axis=1)
    layout = compute_brightness(cells).mean(axis=tuple(range(1, dims + 1)))
    layout -= layout.mean()
    return Appearance(
        ranges=np.column_stack([low, high]),
        polarity=np.concatenate([[skew], tint, texture[:4, 2]]),
        fine_texture=_flatten_scales(texture[:-1]),
        coarse_texture=_flatten_scales(texture[1:]),
        layout=layout / (np.linalg.norm(layout) or 1),
        side=float(np.sqrt(np.prod(content.shape[-2:]))),
    )


def _compute_percentiles(channel: Array) -> Array:
    values = np.sort(channel.ravel()[:: channel.size // 2**15 | 1])
    if np.percentile(values, 99) > 0:
        values = values[values > _BELOW_AIR_HU]
    return values[(np.array([0.001, 0.005, 0.5, 0.995, 0.999]) * len(values)).astype(int)]


def _measure_scales(tiles: Array) -> Array:
    """Return for each scale the log of the mean gradient, how sparse the gradients are, and the Laplacian's skew."""
    rows = np.full((6, 3), np.nan)  # each scale has half the pixels of the one before, along y and x
    for row in rows:
        if min(tiles.shape[1:]) < 3:
            break
        laplacian = -np.diff(tiles[:, :, 1:-1], 2, axis=1) - np.diff(tiles[:, 1:-1], 2, axis=2)
        if not laplacian.any():
            break
        squares = np.square(np.diff(tiles[:, :, 1:], axis=1)) + np.square(np.diff(tiles[:, 1:], axis=2))
        gradient = np.sqrt(squares).mean()
        row[0] = np.log(gradient)
        row[1] = np.log(np.sqrt(squares.mean()) / gradient)
        row[2] = (laplacian * np.abs(laplacian)).mean() / np.square(laplacian).mean()
        tiles = tiles[:, :-1:2] + tiles[:, 1::2]
        tiles = (tiles[:, :, :-1:2] + tiles[:, :, 1::2]) / 4
    return rows


def _flatten_scales(texture: Array) -> Array:
    return np.concatenate([np.diff(texture[:, 0]), texture[:, 1:].ravel()])


def _list_cells(content: Box) -> list[Box]:
    """Return a small box in the middle of each cell of a grid over the content."""
    dims = len(content.shape)
    count = 8 if dims == 2 else 4
    sides = np.clip(np.array(content.shape) // count, 1, (4, 32, 32)[-dims:])
    centres = content.start + (np.arange(count)[:, None] + 0.5) * content.shape / count
    starts = (centres - sides / 2 + 0.5).astype(int)
    return [Box.of(sides.tolist(), corner) for corner in product(*starts.T.tolist())]


class FeatureDistribution(Config):
    """The mean and the standard deviation of some features. A mean is None where no image has that feature."""

    means: tuple[float | None, ...]
    spreads: tuple[PositiveFloat, ...]

    @staticmethod
    def fit(rows: Sequence[Array]) -> "FeatureDistribution":
        """Fit a distribution to one row of features for each image, with NaN for what is missing."""
        known = np.ma.masked_invalid(np.array(rows))
        counts = known.count(axis=0)
        variances = (counts * known.var(axis=0).filled(0) + _PRIOR_CASES * _PRIOR_STD**2) / (counts + _PRIOR_CASES)
        spreads = np.sqrt(variances + _MIN_STD**2)
        return FeatureDistribution(means=known.mean(axis=0).round(4).tolist(), spreads=spreads.round(4).tolist())

    def compare(self, features: Array, other: "FeatureDistribution", other_features: Array) -> float:
        """Return the log likelihood of `features` under `self`, minus that of `other_features` under `other`."""
        scores = self.standardise(features)
        other_scores = other.standardise(other_features)
        known = np.isfinite(scores + other_scores)
        misfits = [np.log1p(np.square(each[known]).sum() / _STUDENT_T_DOF) for each in (scores, other_scores)]
        widths = np.log(np.divide(other.spreads, self.spreads))[known].sum()
        return float(widths + (_STUDENT_T_DOF + known.sum()) / 2 * (misfits[1] - misfits[0]))

    def standardise(self, features: Array) -> Array:
        return (features - np.array(self.means, float)) / self.spreads


class AppearanceModel(Config):
    """The distribution of each part of the training images' `Appearance`."""

    polarity: FeatureDistribution
    fine: FeatureDistribution
    coarse: FeatureDistribution
    layout: tuple[float, ...] | None
    """The mean layout, if the images have a common layout, as chest X-rays do."""
    sides: tuple[float, float]
    """The range of nearly all images' sides, in pixels."""
    needed: tuple[float, float, float] = (_MIN_EVIDENCE, _MIN_EVIDENCE, _MIN_EVIDENCE)
    """The threshold for each kind of evidence in one image. Nearly all training images stay below it."""
    needed_by_most: float = _MIN_EVIDENCE / 2
    """The threshold for the median of a folder's images."""

    @staticmethod
    def fit(images: Sequence[Appearance]) -> "AppearanceModel":
        """Fit a model to the training images, and set its thresholds from the evidence measured in those images."""
        layout = np.mean([image.layout for image in images], axis=0)
        length = np.linalg.norm(layout)  # the images' mean correlation with the mean layout
        has_layout = len(images) >= 8 and length > 0.6
        model = AppearanceModel(
            polarity=FeatureDistribution.fit([image.polarity for image in images]),
            fine=FeatureDistribution.fit([image.fine_texture for image in images]),
            coarse=FeatureDistribution.fit([image.coarse_texture for image in images]),
            layout=(layout / length).round(3).tolist() if has_layout else None,
            sides=np.percentile([image.side for image in images], [5, 95]).round(1).tolist(),
        )
        highest = np.percentile(list(map(model.weigh_evidence, images)), 99.5, axis=0, method="higher")
        zoom_threshold = _MIN_EVIDENCE * (1 + 20 / len(images))  # a few images show little of how sizes vary
        inversion_threshold = _MIN_EVIDENCE * (1 + 2 / len(images))
        needed = np.maximum(highest + 1, [inversion_threshold, zoom_threshold, zoom_threshold]).round(1).tolist()
        needed_by_most = round(_MIN_EVIDENCE / 2 + (zoom_threshold - _MIN_EVIDENCE) / 3, 1)
        return model.model_copy(update={"needed": tuple(needed), "needed_by_most": needed_by_most})

    def weigh_evidence(self, image: Appearance) -> tuple[float, float, float]:
        """Return the evidence that the image is inverted, that it has twice the magnification, and that it has half."""
        correlation = float(np.dot(self.layout, image.layout)) if self.layout else 0.0
        inverted = self.polarity.compare(-image.polarity, self.polarity, image.polarity)
        if abs(correlation) > _SAME_LAYOUT_CORRELATION:
            inverted -= np.sign(correlation) * _LAYOUT_EVIDENCE
        if self.sides[0] < 32:  # smaller images have too few scales to compare
            return inverted, 0.0, 0.0

        fine = image.fine_texture
        coarse = image.coarse_texture
        magnified = self.fine.compare(coarse, self.coarse, coarse)
        reduced = self.coarse.compare(fine, self.fine, fine)
        smoothness = self.fine.standardise(fine)[0]
        if fine[0] > _SMOOTH_GRADIENT_GROWTH and smoothness > 0:
            # An enlarged image leaves the finest scale empty. Blur does too, so this evidence is capped.
            magnified += min(smoothness**2 / 2, _MIN_EVIDENCE)
        if correlation >= _SAME_LAYOUT_CORRELATION:
            # The usual layout shows the usual field of view, so the image's size gives its magnification.
            magnified = _add_size_evidence(magnified, image.side / self.sides[1])
            reduced = _add_size_evidence(reduced, self.sides[0] / image.side)
        return inverted, magnified, reduced


def _add_size_evidence(evidence: float, size_ratio: float) -> float:
    if size_ratio > 1.4:
        return max(evidence, 0) + 2 * _LAYOUT_EVIDENCE
    return evidence - _LAYOUT_EVIDENCE if size_ratio <= 1 else evidence
