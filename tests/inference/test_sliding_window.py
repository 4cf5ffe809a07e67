from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segwright.inference import sliding_window
from segwright.inference.options import MemoryBudget
from segwright.inference.sliding_window import SlidingWindow, weight_profile
from segwright.inference.tta import list_flips
from segwright.inference.window_planning import window_corners, window_starts
from segwright.volumes.box import Box

CPU = torch.device("cpu")


def predict_scores(score, image, window, *, budget=None, members=1, **fields):
    shape = tuple(image.shape[1:])
    sliding = SlidingWindow(
        shape=shape, region=Box.of(shape), window=window, channels=len(image), members=members, **fields
    )
    slabs = sliding.predict(lambda index: (score, lambda part: part * (index + 1)), image, budget or MemoryBudget())
    return torch.cat(list(slabs), 1)


def windows(shape, window):
    return [Box.of(window, corner) for corner in product(*window_corners(shape, window))]


def test_even_placement():
    assert (window_starts(110, 64), window_starts(11, 4), window_starts(4, 4)) == ([0, 23, 46], [0, 2, 4, 5, 7], [0])


def test_gaussian_weights():
    expected = [0.000335, 0.011109, 0.135335, 0.606531, 1, 0.606531, 0.135335, 0.011109]
    assert weight_profile(8).tolist() == pytest.approx(expected, abs=1e-6)
    assert weight_profile(64).min() ** 3 > 0


@given(st.lists(st.tuples(st.integers(1, 14), st.integers(1, 8)), min_size=2, max_size=3), st.booleans())
def test_a_voxelwise_model_gives_the_whole_volume_result(axes, mirror):
    shape, window = zip(*axes, strict=True)
    image = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    scores = predict_scores(lambda x: x.softmax(1), image, window, mirror_axes=[0, 1] * mirror, device=CPU)
    torch.testing.assert_close(scores, image.softmax(0))


def test_the_odd_voxel_of_padding_goes_after():
    (box,) = windows((5, 8), (8, 8))
    assert (box.start, box.stop) == ((-1, 0), (7, 8))


@pytest.mark.parametrize(("axes", "passes"), [((0, 1, 2), 8), ((0, 2), 4), ((), 1)])
def test_mirroring_makes_distinct_passes_and_divides_by_their_number(axes, passes):
    seen = []

    def constant(batch):
        seen.extend(tuple(window.flatten().tolist()) for window in batch)
        return torch.full_like(batch, 0.3)

    scores = predict_scores(constant, torch.arange(8.0).view(1, 2, 2, 2), (2, 2, 2), mirror_axes=axes, device=CPU)
    assert len(seen) == len(set(seen)) == passes
    torch.testing.assert_close(scores, torch.full_like(scores, 0.3))


@pytest.mark.parametrize("axes", [(2,), (0, 0)])
def test_an_impossible_mirror_axis_is_an_error(axes):
    with pytest.raises(ValueError, match="distinct"):
        list_flips(axes, 2)


def test_the_mean_of_two_mirrored_passes():
    def fixed(batch):
        return torch.tensor([0.2, 0.8]).expand_as(batch)

    scores = predict_scores(fixed, torch.zeros(1, 1, 2), (1, 2), mirror_axes=[1], device=CPU)
    assert scores.flatten().tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("room", [0, 1e9])
def test_windows_and_members_are_weighed_alike_in_memory_and_on_disk(monkeypatch, tmp_path, room):
    monkeypatch.setattr(sliding_window, "_CPU_SLAB_VALUES", 70)
    monkeypatch.setattr(sliding_window, "_CPU_BATCH_VOXELS", 100)
    monkeypatch.setattr(sliding_window, "_ROUND_VOXELS", 200)
    image, window = torch.randn(2, 31, 11, generator=torch.Generator().manual_seed(0)), (8, 6)
    total, weights, weight = (
        torch.zeros_like(image),
        torch.zeros(31, 11),
        weight_profile(8)[:, None] * weight_profile(6),
    )
    for box in windows((31, 11), window):
        total[:, *box.slices] += image[:, *box.slices].cumsum(1) * weight
        weights[box.slices] += weight
    options = {"mirror_axes": (), "device": CPU, "members": 3, "budget": MemoryBudget(sum_bytes=room, scratch=tmp_path)}
    torch.testing.assert_close(predict_scores(lambda x: x.cumsum(2), image, window, **options), 2 * total / weights)
