import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segwright.inference.predictor import mirrorings, predict_scores
from segwright.inference.windows import gaussian, starts, windows

CPU = torch.device("cpu")


def test_even_placement():
    assert (starts(110, 64), starts(11, 4), starts(4, 4)) == ([0, 23, 46], [0, 2, 4, 5, 7], [0])


def test_gaussian_weights():
    expected = [0.000335, 0.011109, 0.135335, 0.606531, 1, 0.606531, 0.135335, 0.011109]
    assert gaussian((8,)).tolist() == pytest.approx(expected, abs=1e-6)
    assert gaussian((64, 64, 64)).min() > 0


@given(st.lists(st.tuples(st.integers(1, 14), st.integers(3, 8)), min_size=2, max_size=3), st.booleans())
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
        mirrorings(axes, 2)


def test_the_mean_of_two_mirrored_passes():
    def fixed(batch):
        return torch.tensor([0.2, 0.8]).expand_as(batch)

    scores = predict_scores(fixed, torch.zeros(1, 1, 2), (1, 2), mirror_axes=[1], device=CPU)
    assert scores.flatten().tolist() == pytest.approx([0.5, 0.5])
