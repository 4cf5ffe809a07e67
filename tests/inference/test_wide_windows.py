import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import segwright
from segwright.inference.options import Options
from segwright.inference.window_planning import plan_wide_windows, window_corners


@given(st.integers(1, 900), st.sampled_from([(7, 1), (16, 4), (24, 8), (96, 16)]))
def test_wide_windows_leave_no_gap_and_pad_no_more_than_patches(length, sizes):
    patch, divisor = sizes
    (window,), (stride,) = plan_wide_windows((length,), (patch,), (divisor,))
    (starts,) = window_corners((length,), (window,), (stride,))
    assert window % divisor == 0
    assert patch <= window <= min(2 * patch, max(patch, length + divisor - 1))
    assert starts[0] <= 0 <= starts[-1] + window - length
    assert (np.diff(starts) <= math.ceil(0.75 * window)).all()


def test_only_large_images_get_wide_windows(toy_run):
    model = segwright.load(toy_run)
    patch = model.preprocessor.plan.patch
    assert model.sliding_window(tuple(2 * size for size in patch), Options()).window == patch
    windows = model.sliding_window(tuple(5 * size for size in patch), Options(tta="mirror"))
    assert list(map(len, windows.corners)) == [3, 3, 3]
