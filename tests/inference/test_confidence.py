import numpy as np
import pytest
import toy
from scipy.ndimage import gaussian_filter

import segwright
from segwright.data.case import Case
from segwright.data.description import Description
from segwright.data.labels.scheme import build_scheme
from segwright.inference.confidence import discount_confidence
from segwright.planning.distribution.typical_case import TypicalCase, measure_texture

LABELS = build_scheme({0, 1, 2}, Description())


def image(smoothing, seed=0):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=(96, 96)), smoothing)
    return segwright.Volume.from_spacing(values[None].astype(np.float32))


def confidence(labels, volume, predicted):
    """`labels` are the values of each training case, or None for a model that does not know them."""
    cases = {Case(str(n), (), None): values for n, values in enumerate(labels or ())}
    typical = labels and TypicalCase.fit(LABELS, cases, [measure_texture(image(2, seed)) for seed in range(1, 9)])
    return discount_confidence(0.9, volume, np.array(predicted), LABELS, typical)


COMPLETE = [{0, 1, 2}] * 10
OPTIONAL = [{0, 1, 2}, {0, 1}] * 5
NEGATIVES = [{0, 1, 2}, {0}] * 5
BLANK = image(0).holding(np.full((1, 96, 96), 7, np.float32))


@pytest.mark.parametrize(
    ("labels", "volume", "predicted", "expected"),
    [
        (COMPLETE, image(2), [0, 1, 2], 0.9),
        (COMPLETE, image(2), [0, 1], 0.225),
        (COMPLETE, image(2), [0], 0),
        (COMPLETE, image(0), [0, 1, 2], 0),
        (OPTIONAL, image(2), [0, 1], 0.9),
        (NEGATIVES, image(2), [0], 0.9),
        (NEGATIVES, image(0), [0], 0),
        (NEGATIVES, image(8), [0], 0),
        (NEGATIVES, BLANK, [0], 0),
        (None, image(2), [0, 1], 0.9),
        (None, image(2), [0], 0),
        (None, BLANK, [0, 1], 0),
    ],
)
def test_failures_are_least_sure_and_true_negatives_are_not(labels, volume, predicted, expected):
    assert confidence(labels, volume, predicted) == pytest.approx(expected)


def test_a_blank_image_is_first_to_review(toy_run, toy_data, tmp_path):
    blank = toy.save(tmp_path / "in/void.nii.gz", np.zeros((28, 24, 16), np.float32))
    segwright.predict(toy_run, [toy_data / "images/case0.nii.gz", blank], tmp_path / "out", confidence=True, quiet=True)
    _, first, second = (
        line.split(",") for line in (tmp_path / "out/confidence.csv").read_text("utf-8-sig").splitlines()
    )
    assert first == ["void", "0.0000"]
    assert float(second[1]) > 0.7
