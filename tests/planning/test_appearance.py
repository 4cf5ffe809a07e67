"""The evidence that an image must give before it is called inverted."""

import numpy as np

from segwright.planning.distribution.appearance import Appearance, AppearanceModel


def looking(skew):
    polarity = np.array([skew, 0, 0, 0, 0.05, 0.1, 0.1, 0.1])
    return Appearance(np.array([[0, 255]]), polarity, np.zeros(14), np.zeros(14), np.zeros(64), 256.0)


def is_called_inverted(image, training):
    model = AppearanceModel.fit(training)
    return model.weigh_evidence(image)[0] > model.needed[0]


def test_one_training_image_says_less_of_what_is_usual_than_many():
    assert is_called_inverted(looking(-0.4), [looking(0.4)] * 20)
    assert not is_called_inverted(looking(-0.4), [looking(0.4)])
