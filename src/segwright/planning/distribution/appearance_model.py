"""Model the training images' appearance, and weigh the evidence that an image is inverted or at another magnification.

Evidence is a log likelihood ratio: above 0, the image is more like the training images once the fault is undone.
An image that is merely unusual gives little either way.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveFloat

from segwright.config import Config
from segwright.planning.distribution.appearance import Appearance
from segwright.volumes.box import Array

_PRIOR_STD = 0.1  # of a feature, while the cases are few
_PRIOR_CASES = 2
_MIN_STD = 0.03
_DEGREES_OF_FREEDOM = 8  # of a Student's t, whose tails keep one odd image from being decisive
_MIN_IMAGES_FOR_LAYOUT = 8
_SAME_LAYOUT_CORRELATION = 0.5
_OTHER_SIZE_RATIO = 1.4
_LAYOUT_EVIDENCE = 4.0
_THRESHOLD = 4.0
_FEW_IMAGES = 20
_MIN_SIDE_PIXELS = 32  # smaller images have too few scales to compare
_SMOOTH_GROWTH = 0.52  # the logarithm of how the gradient grows as pixels double: 0.69 for a ramp, below 0 for noise


class FeatureDistribution(Config):
    """The mean and the standard deviation of some features. A mean is None where no image has that feature."""

    means: tuple[float | None, ...]
    spreads: tuple[PositiveFloat, ...]

    @staticmethod
    def fit(rows: Sequence[Array]) -> "FeatureDistribution":
        """Fit it to one row of features for each image, with NaN for what is missing."""
        known = np.ma.masked_invalid(np.array(rows))
        counts = known.count(axis=0)
        variances = (counts * known.var(axis=0).filled(0) + _PRIOR_CASES * _PRIOR_STD**2) / (counts + _PRIOR_CASES)
        spreads = np.sqrt(variances + _MIN_STD**2)
        return FeatureDistribution(means=known.mean(axis=0).round(4).tolist(), spreads=spreads.round(4).tolist())

    def compare(self, features: Array, other: "FeatureDistribution", other_features: Array) -> float:
        """Return the log likelihood of `features` under this distribution, less that of the others under `other`."""
        scores = self.standardise(features)
        other_scores = other.standardise(other_features)
        known = np.isfinite(scores + other_scores)
        misfits = [np.log1p(np.square(each[known]).sum() / _DEGREES_OF_FREEDOM) for each in (scores, other_scores)]
        widths = np.log(np.divide(other.spreads, self.spreads))[known].sum()
        return float(widths + (_DEGREES_OF_FREEDOM + known.sum()) / 2 * (misfits[1] - misfits[0]))

    def standardise(self, features: Array) -> Array:
        return (features - np.array(self.means, float)) / self.spreads


class AppearanceModel(Config):
    """The distribution of each part of the training images' `Appearance`."""

    polarity: FeatureDistribution
    fine: FeatureDistribution
    coarse: FeatureDistribution
    layout: tuple[float, ...] | None
    """The mean layout, if the images share one, as chest X-rays do."""
    sides: tuple[float, float]
    """The range of nearly all images' sides, in pixels."""
    needed: tuple[float, float, float] = (_THRESHOLD, _THRESHOLD, _THRESHOLD)
    """The threshold for each kind of evidence in one image: more than nearly all training images give."""
    needed_by_most: float = _THRESHOLD / 2
    """The threshold for the median of a folder's images."""

    @staticmethod
    def fit(images: Sequence[Appearance]) -> "AppearanceModel":
        """Fit it to the training images, and set its thresholds by the evidence that they give themselves."""
        layout = np.mean([image.layout for image in images], axis=0)
        length = np.linalg.norm(layout)  # the images' mean correlation with it
        has_layout = len(images) >= _MIN_IMAGES_FOR_LAYOUT and length > 0.6
        model = AppearanceModel(
            polarity=FeatureDistribution.fit([image.polarity for image in images]),
            fine=FeatureDistribution.fit([image.fine_texture for image in images]),
            coarse=FeatureDistribution.fit([image.coarse_texture for image in images]),
            layout=(layout / length).round(3).tolist() if has_layout else None,
            sides=np.percentile([image.side for image in images], [5, 95]).round(1).tolist(),
        )
        highest = np.percentile(list(map(model.weigh_evidence, images)), 99.5, axis=0, method="higher")
        for_size = _THRESHOLD * (1 + _FEW_IMAGES / len(images))  # a few images show little of how sizes vary
        needed = np.maximum(highest + 1, [_THRESHOLD, for_size, for_size]).round(1).tolist()
        needed_by_most = round(_THRESHOLD / 2 + (for_size - _THRESHOLD) / 3, 1)
        return model.model_copy(update={"needed": tuple(needed), "needed_by_most": needed_by_most})

    def weigh_evidence(self, image: Appearance) -> tuple[float, float, float]:
        """Return the evidence that the image is inverted, that it has twice the magnification, and that it has half."""
        correlation = float(np.dot(self.layout, image.layout)) if self.layout else 0.0
        inverted = self.polarity.compare(-image.polarity, self.polarity, image.polarity)
        if abs(correlation) > _SAME_LAYOUT_CORRELATION:
            inverted -= np.sign(correlation) * _LAYOUT_EVIDENCE
        if self.sides[0] < _MIN_SIDE_PIXELS:
            return inverted, 0.0, 0.0

        fine = image.fine_texture
        coarse = image.coarse_texture
        magnified = self.fine.compare(coarse, self.coarse, coarse)
        reduced = self.coarse.compare(fine, self.fine, fine)
        smoothness = self.fine.standardise(fine)[0]
        if fine[0] > _SMOOTH_GROWTH and smoothness > 0:
            # An enlarged image leaves the finest scale empty. Blur does too, so this evidence is capped.
            magnified += min(smoothness**2 / 2, _THRESHOLD)
        if correlation >= _SAME_LAYOUT_CORRELATION:
            # The usual layout shows the usual field of view, so the image's size gives its magnification.
            magnified = _add_size_evidence(magnified, image.side / self.sides[1])
            reduced = _add_size_evidence(reduced, self.sides[0] / image.side)
        return inverted, magnified, reduced


def _add_size_evidence(evidence: float, size_ratio: float) -> float:
    if size_ratio > _OTHER_SIZE_RATIO:
        return max(evidence, 0) + 2 * _LAYOUT_EVIDENCE
    return evidence - _LAYOUT_EVIDENCE if size_ratio <= 1 else evidence
