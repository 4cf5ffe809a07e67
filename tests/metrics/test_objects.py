import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from skimage import metrics

from segwright.metrics.objects import Contingency
from segwright.tasks.instances.evaluation import score_objects


def table(truth, predicted):
    return Contingency(np.array(truth), np.array(predicted))


@pytest.mark.parametrize(
    ("predicted", "error", "voi"), [((1, 1, 1, 1), 1 / 3, (0, 1)), ((1, 2, 3, 3), 1 / 7, (0.5, 0))]
)
def test_rand_error_and_variation_of_information(predicted, error, voi):
    found = table((1, 1, 2, 2), predicted)
    assert (found.adapted_rand_error(), *found.variation_of_information()) == pytest.approx((error, *voi))


def test_hit_miss_hit():
    found = table((1, 1, 1, 0, 0, 2), (5, 5, 5, 6, 6, 7))
    assert (found.average_precision(), found.accuracy(0.5)) == pytest.approx((0.834983, 2 / 3), abs=1e-6)


def test_empty_cases():
    nothing, invented, missed = (score_objects(table(*pair)) for pair in (([0], [0]), ([0], [1]), ([1], [0])))
    assert nothing["accuracy_50"] is nothing["ap75"] is nothing["voi_split"] is invented["adapted_rand_error"] is None
    assert (invented["accuracy_50"], invented["ap75"], missed["ap75"], missed["adapted_rand_error"]) == (0, 0, 0, 1)


@given(st.integers(0, 999))
def test_against_scikit_image(seed):
    """It counts pairs of different voxels, which tends to our sums of squares as the objects grow."""
    rng = np.random.default_rng(seed)
    truth, predicted = (rng.integers(low, 6, (12, 12)).repeat(30, 0).repeat(30, 1) for low in (0, 1))
    found = Contingency(truth * 2**40, predicted)
    assert found.adapted_rand_error() == pytest.approx(metrics.adapted_rand_error(truth, predicted)[0], abs=2e-4)
    theirs = metrics.variation_of_information(truth[truth > 0], predicted[truth > 0])
    assert found.variation_of_information() == pytest.approx(tuple(theirs))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=12), st.sampled_from([0.5, 0.75]))
def test_matching_is_the_best_one_to_one(pairs, threshold):
    truth, predicted = np.transpose(pairs)
    masks = [ids == np.arange(1, 5)[:, None] for ids in (truth, predicted)]
    hits = (masks[0][:, None] & masks[1]).sum(2) / np.maximum((masks[0][:, None] | masks[1]).sum(2), 1) >= threshold
    assert table(truth, predicted).matches(threshold) == hits[linear_sum_assignment(hits, maximize=True)].sum()
