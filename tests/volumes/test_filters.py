import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import zoom

from segwright.volumes import resampling
from segwright.volumes.resampling import Resize

AXES = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 80)), min_size=2, max_size=3)


@pytest.mark.parametrize(("name", "order"), [("linear", 1), ("cubic", 3)])
@given(AXES)
def test_filters_equal_scipys_zoom(name, order, axes):
    old, new = zip(*axes, strict=True)
    values = np.random.default_rng(0).normal(size=old).astype(np.float32)
    ours = Resize(old, new, (name,) * len(old)).values(torch.from_numpy(values)[None])[0]
    np.testing.assert_allclose(
        ours, zoom(values, np.divide(new, old), order=order, grid_mode=True, mode="nearest"), atol=2e-5
    )


@given(AXES, st.sampled_from(["smooth", "linear", "nearest"]), st.integers(1, 9))
def test_tiles_from_slabs_cover_the_whole_result_once(axes, name, rows):
    old, new = zip(*axes, strict=True)
    resize, values = (
        Resize(old, new, (name,) * len(old)),
        torch.randn(2, *old, generator=torch.Generator().manual_seed(0)),
    )
    result = torch.zeros(2, *new)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resampling, "_CPU_TILE_VALUES", 3000)
        for box, tile in resize.tiles(values.split(rows, 1)):
            result[:, *box.slices] += tile
    torch.testing.assert_close(result, resize.values(values))


@given(AXES, st.sampled_from(["smooth", "linear", "nearest"]))
def test_tiles_that_are_left_out_depend_on_no_selected_voxel(axes, name):
    old, new = zip(*axes, strict=True)
    resize = Resize(old, new, (name,) * len(old))
    values = (torch.rand(1, *old, generator=torch.Generator().manual_seed(0)) > 0.99).float()
    result = torch.zeros(1, *new)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resampling, "_CPU_TILE_VALUES", 3000)
        for box, tile in resize.tiles(values.split(3, 1), select=lambda part: part[0]):
            result[:, *box.slices] += tile
    torch.testing.assert_close(result, resize.values(values))
    assert not list(resize.tiles([0 * values], select=lambda part: part[0]))
