import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nibabel.orientations import apply_orientation, inv_ornt_aff
from torch.nn.functional import interpolate

from segwright import InputError, Volume
from segwright.volumes.box import Box, bounding_box
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.resampling import Resize

lengths = st.integers(1, 230)


@given(st.permutations([0, 1, 2]), st.tuples(*[st.sampled_from([-1, 1])] * 3), st.floats(-0.6, 0.6))
def test_the_stored_order_never_reaches_the_network(order, signs, angle):
    array = np.arange(60).reshape(3, 4, 5)
    affine = np.diag([1.0, 2.0, 3.0, 1.0])
    affine[:2, :2] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]] @ affine[:2, :2]
    change = np.array([order, signs]).T
    stored = Volume(apply_orientation(array, change)[None], affine @ inv_ornt_aff(change, array.shape))
    orientation = canonical_orientation(stored, 3)
    seen = orientation.apply(stored)
    np.testing.assert_array_equal(seen.array[0], array.T)
    np.testing.assert_allclose(seen.affine, affine[:, [2, 1, 0, 3]], atol=1e-9)
    np.testing.assert_array_equal(orientation.undo(seen.array), stored.array)


@pytest.mark.parametrize("shape", [(1, 4, 5), (4, 1, 5), (4, 5, 1)])
def test_a_single_slice_is_a_picture(shape):
    volume = Volume(np.arange(20).reshape(1, *shape), np.eye(4))
    orientation = canonical_orientation(volume, 2)
    assert orientation.apply(volume).shape == (5, 4)
    np.testing.assert_array_equal(orientation.undo(orientation.apply(volume).array), volume.array)


@given(st.tuples(lengths, lengths), st.tuples(st.integers(2, 230), st.integers(2, 230)))
def test_resizing_is_antialiased_bilinear(old, new):
    values = torch.rand(2, *old, generator=torch.Generator().manual_seed(0))
    expected = interpolate(values[None], new, mode="bilinear", antialias=True)[0]
    torch.testing.assert_close(Resize(old, new).values(values), expected, atol=1e-4, rtol=0)


@given(st.tuples(*[st.integers(1, 20)] * 3), st.tuples(*[st.integers(2, 20)] * 3), st.data())
def test_any_box_of_a_resized_volume_can_be_made_alone(old, new, data):
    start = tuple(data.draw(st.integers(0, n - 1)) for n in new)
    box = Box(start, tuple(data.draw(st.integers(a + 1, n)) for a, n in zip(start, new, strict=True)))
    resize, values = Resize(old, new), torch.rand(1, *old, generator=torch.Generator().manual_seed(0))
    piece = resize.piece(values[:, *resize.source(box).slices], box)
    torch.testing.assert_close(piece, resize.values(values)[:, *box.slices])


@pytest.mark.parametrize("new", [(32, 32), (100, 47), (128, 128)])
def test_resized_classes_neither_move_nor_grow_nor_mix(new):
    y, x = np.indices((64, 64))
    classes = np.where((y - 30) ** 2 + (x - 25) ** 2 < 300, 4, 0).astype(np.uint8)
    resized = Resize((64, 64), new).classes(classes)
    assert set(np.unique(resized)) == {0, 4}
    assert resized.mean() == pytest.approx(classes.mean(), rel=0.02)
    assert (np.argwhere(resized).mean(0) + 0.5) * 64 / new == pytest.approx((30.5, 25.5), abs=0.15)


def test_bounding_box():
    mask = np.zeros((4, 5, 6), bool)
    assert bounding_box(mask) is None
    mask[1, 2, 3] = mask[2, 4, 0] = True
    assert bounding_box(mask) == Box((1, 2, 0), (3, 5, 4))


def test_a_volume_needs_a_channel_axis_and_an_invertible_affine():
    with pytest.raises(InputError, match="channel axis"):
        Volume(np.zeros((4, 4)), np.eye(4))
    with pytest.raises(InputError, match="invertible"):
        Volume(np.zeros((1, 4, 4)), np.zeros((4, 4)))
