"""Masks become polygons and polygons masks, as other programs fill them."""

import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from skimage.draw import polygon2mask

from segwright.volumes.contours import fill_outlines, trace_outlines


def square(low, high):
    return np.array([(low, low), (low, high), (high, high), (high, low)], float)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)))
def test_any_mask_survives_its_outlines(mask):
    np.testing.assert_array_equal(fill_outlines(trace_outlines(mask), mask.shape), mask)


def test_holes_and_islands_need_no_rule_for_nested_outlines():
    for seed, density in enumerate((0.3, 0.6, 0.8, 0.95)):
        mask = np.random.default_rng(seed).random((30, 40)) < density
        outlines = trace_outlines(mask)
        np.testing.assert_array_equal(np.sum([polygon2mask(mask.shape, each) for each in outlines], axis=0), mask)
        np.testing.assert_array_equal(fill_outlines(outlines, mask.shape), mask)


def test_an_outline_within_another_is_a_hole_in_any_order_and_a_repeated_one_is_not():
    outlines = [square(3.5, 5.5), square(0.5, 8.5), square(2.5, 6.5), square(0.5, 8.5)]
    assert fill_outlines(outlines, (10, 10))[4].tolist() == [0, 1, 1, 0, 1, 1, 0, 1, 1, 0]


def test_outlines_that_cross_are_united_and_those_past_the_edge_are_cut():
    assert fill_outlines([square(-9.5, 3.5), square(1.5, 20.5)], (6, 6)).sum() == 16 + 16 - 4


def test_an_outline_through_pixels_includes_them():
    mask = fill_outlines([square(1, 7) + 1e-4, square(3, 5)], (9, 9))
    assert mask[4].tolist() == [0, 1, 1, 1, 0, 1, 1, 1, 0]
