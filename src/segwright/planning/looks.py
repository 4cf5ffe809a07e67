"""How the training images look, and the evidence that another is inverted or at another magnification.

Evidence is the logarithm of a likelihood ratio: above 0, the image is more like the training images once the fault is
undone. An image that is merely unusual gives little either way.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveFloat

from segwright.config import Config
from segwright.planning.appearance import Appearance
from segwright.volumes.box import Array

_PRIOR_SPREAD, _PRIOR_CASES = 0.1, 2  # what a feature's spread is taken to be while the cases are few
_LEAST_SPREAD = 0.03
_DEGREES_OF_FREEDOM = 8  # of a Student's t, whose tails keep one odd image from being decisive
_FEWEST_FOR_A_LAYOUT = 8
_SAME_LAYOUT = 0.5  # correlation
_OTHER_SIZE = 1.4
_LAYOUT_EVIDENCE = 4.0
_ENOUGH = 4.0
_FEW_IMAGES = 20
_LEAST_SIDE = 32  # pixels. Smaller images have too few scales to compare
_SMOOTH = 0.52  # the logarithm of how the gradient grows as pixels double: 0.69 for a ramp, and below 0 for noise


class Features(Config):
    """The mean and the spread of each over the training images. A mean is None where no image has that feature."""

    means: tuple[float | None, ...]
    spreads: tuple[PositiveFloat, ...]

    @staticmethod
    def of(rows: Array) -> "Features":
        """`rows` has shape (cases, features), and NaN for what is missing."""
        known = np.ma.masked_invalid(rows)
        counts = known.count(axis=0)
        variances = (counts * known.var(axis=0).filled(0) + _PRIOR_CASES * _PRIOR_SPREAD**2) / (counts + _PRIOR_CASES)
        spreads = np.sqrt(variances + _LEAST_SPREAD**2)
        return Features(means=known.mean(axis=0).round(4).tolist(), spreads=spreads.round(4).tolist())

    def evidence(self, corrected: Array, other: "Features", found: Array) -> float:
        """That `corrected` comes from these features, and not `found` from the other ones."""
        own = self.standardised(corrected)
        theirs = other.standardised(found)
        known = np.isfinite(own + theirs)
        misfits = [np.log1p(np.square(each[known]).sum() / _DEGREES_OF_FREEDOM) for each in (own, theirs)]
        widths = np.log(np.divide(other.spreads, self.spreads))[known].sum()
        return float(widths + (_DEGREES_OF_FREEDOM + known.sum()) / 2 * (misfits[1] - misfits[0]))

    def standardised(self, values: Array) -> Array:
        return (values - np.array(self.means, float)) / self.spreads


class Looks(Config):
    polarity: Features
    fine: Features
    """The texture at all scales but the coarsest."""
    coarse: Features
    """The same features, each one scale coarser. They are the `fine` ones of an image at half the magnification."""
    layout: tuple[float, ...] | None
    """The mean layout, if the images share one, as chest X-rays do."""
    sides: tuple[float, float]
    """The range of nearly all images' sides, in pixels."""
    needed: tuple[float, float, float] = (_ENOUGH, _ENOUGH, _ENOUGH)
    """For each kind of `evidence`, what it takes to name an image: more than nearly all training images give."""
    needed_by_most: float = _ENOUGH / 2
    """What it takes if most images of a folder give it."""

    @staticmethod
    def of(images: Sequence[Appearance]) -> "Looks":
        mean = np.mean([image.layout for image in images], axis=0)
        length = np.linalg.norm(mean)  # the images' mean correlation with it
        has_layout = len(images) >= _FEWEST_FOR_A_LAYOUT and length > 0.6
        looks = Looks(
            polarity=Features.of(np.array([image.polarity for image in images])),
            fine=Features.of(np.array([_described(image.texture[:-1]) for image in images])),
            coarse=Features.of(np.array([_described(image.texture[1:]) for image in images])),
            layout=(mean / length).round(3).tolist() if has_layout else None,
            sides=np.percentile([image.side for image in images], [5, 95]).round(1).tolist(),
        )
        own = np.percentile([looks.evidence(image) for image in images], 99.5, axis=0, method="higher")
        enough = _ENOUGH * (1 + _FEW_IMAGES / len(images))  # a few images show little of how sizes vary
        needed = np.maximum(own + 1, [_ENOUGH, enough, enough]).round(1).tolist()
        by_most = round(_ENOUGH / 2 + (enough - _ENOUGH) / 3, 1)
        return looks.model_copy(update={"needed": tuple(needed), "needed_by_most": by_most})

    def evidence(self, image: Appearance) -> tuple[float, float, float]:
        """That the image is inverted, that it has twice the magnification, and that it has half."""
        if self.sides[0] < _LEAST_SIDE:
            return self._inverted(image), 0.0, 0.0
        return self._inverted(image), self._magnified(image), self._reduced(image)

    def _inverted(self, image: Appearance) -> float:
        likeness = self._layout_likeness(image)
        by_layout = -np.sign(likeness) * _LAYOUT_EVIDENCE * (abs(likeness) > _SAME_LAYOUT)
        return self.polarity.evidence(-image.polarity, self.polarity, image.polarity) + float(by_layout)

    def _magnified(self, image: Appearance) -> float:
        coarse = _described(image.texture[1:])
        by_texture = self.fine.evidence(coarse, self.coarse, coarse) + self._lacks_detail(image)
        return self._with_layout(by_texture, image, image.side / self.sides[1])

    def _lacks_detail(self, image: Appearance) -> float:
        """The evidence of the finest scale, which an enlarged image leaves empty. Blur does too, so it is capped."""
        fine = _described(image.texture[:-1])
        excess = self.fine.standardised(fine)[0]
        return float(min(excess**2 / 2, _ENOUGH)) if fine[0] > _SMOOTH and excess > 0 else 0.0

    def _reduced(self, image: Appearance) -> float:
        fine = _described(image.texture[:-1])
        return self._with_layout(self.coarse.evidence(fine, self.fine, fine), image, self.sides[0] / image.side)

    def _with_layout(self, by_texture: float, image: Appearance, excess: float) -> float:
        """An image with the usual layout shows the usual field of view, so its size tells its magnification."""
        if self._layout_likeness(image) < _SAME_LAYOUT:
            return by_texture
        if excess > _OTHER_SIZE:
            return max(by_texture, 0) + 2 * _LAYOUT_EVIDENCE
        return by_texture - _LAYOUT_EVIDENCE * (excess <= 1)

    def _layout_likeness(self, image: Appearance) -> float:
        return float(np.dot(self.layout, image.layout)) if self.layout else 0.0


def _described(texture: Array) -> Array:
    """Features of consecutive scales that do not depend on the contrast."""
    return np.concatenate([np.diff(texture[:, 0]), texture[:, 1:].ravel()])
