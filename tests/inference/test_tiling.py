import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import segwright
from segwright.inference import model as model_module
from segwright.inference.options import MemoryBudget, Options, parse_settings
from segwright.inference.sliding_window import SlidingWindow
from segwright.inference.tiling import measure_doubt, plan_tiling
from segwright.inference.window_planning import window_corners
from segwright.volumes.box import Box

SHAPE = (61, 70)
WINDOW = (8, 12)
SPOT = (30, 33)


def noise(seed=0):
    return torch.rand(1, *SHAPE, generator=torch.Generator().manual_seed(seed))


def network(batch):
    """A stand-in whose scores depend on the whole window, and on its direction."""
    return batch.cumsum(-1).sin() + batch.mean((-1, -2), keepdim=True)


def predict(image, is_doubtful=None, *, region=None, budget=None, members=1, tile_axes=(1,)):
    """Return the scores, and the number of voxels that went through the network. Without `is_doubtful`, no draft."""
    voxels = []

    def body(batch):
        voxels.append(batch.numel())
        return network(batch)

    tiling = replace(plan_tiling(SHAPE, WINDOW, (4, 4), 1200), mirror_axes=tile_axes) if is_doubtful else None
    fields = {"channels": 1, "members": members, "device": torch.device("cpu"), "mirror_axes": (1,), "tiling": tiling}
    windows = SlidingWindow(shape=SHAPE, region=region or Box.of(SHAPE), window=WINDOW, **fields)
    slabs = windows.predict(
        lambda _: (body, lambda part: part),
        image,
        budget or MemoryBudget(),
        draft=lambda _, tile: (body(tile), is_doubtful(tile[0]).float()),
    )
    return torch.cat(list(slabs), 1), sum(voxels)


@given(st.lists(st.tuples(st.integers(1, 150), st.sampled_from([(7, 1), (8, 8), (12, 4)])), min_size=2, max_size=3))
def test_each_window_lies_in_exactly_one_tile(axes):
    shape, sizes = zip(*axes, strict=True)
    window, divisor = zip(*sizes, strict=True)
    tiling = plan_tiling(shape, window, divisor, 20 * math.prod(window))
    if tiling is None:
        return
    assert not np.mod(tiling.tile, divisor).any()
    assert math.prod(tiling.tile) <= 20 * math.prod(window)
    for groups, side, size, starts in zip(
        tiling.groups, tiling.tile, window, window_corners(shape, window), strict=True
    ):
        assert [start for group in groups.values() for start in group] == starts
        assert all(first <= start <= first + side - size for first, group in groups.items() for start in group)


@pytest.mark.parametrize("threshold", [2, 0.998, -1], ids=["no doubt", "some doubt", "doubt everywhere"])
def test_the_weights_of_drafts_and_windows_add_up_to_one(monkeypatch, threshold):
    monkeypatch.setitem(globals(), "network", torch.clone)
    torch.testing.assert_close(predict(noise(), lambda tile: tile > threshold, members=2)[0], noise())


def test_a_doubtful_spot_gets_its_windows_and_the_rest_only_the_draft():
    image = noise()
    image[0, *Box.of((1, 1), SPOT).grown(6).slices] += 1
    every, all_voxels = predict(image)
    drafted, draft_voxels = predict(image, lambda tile: tile > 2)
    scores, voxels = predict(image, lambda tile: tile > 1)
    assert (scores - every)[0, *SPOT].abs() < 1e-5
    assert (drafted - every)[0, *SPOT].abs() > 0.01
    assert torch.equal(scores[:, :10], drafted[:, :10])
    assert draft_voxels < voxels < all_voxels / 2


def test_a_tile_that_is_full_of_doubt_is_mirrored_whole():
    assert predict(noise(), lambda tile: tile > -1)[1] == 2 * predict(noise(), lambda tile: tile > 2)[1]


def test_a_tile_that_is_full_of_doubt_and_cannot_be_mirrored_gets_all_its_windows():
    torch.testing.assert_close(predict(noise(), lambda tile: tile > -1, tile_axes=())[0], predict(noise())[0])


@pytest.mark.parametrize("threshold", [0.99, 0.93])
def test_blocks_and_sums_on_disk_change_no_score(tmp_path, threshold):
    whole, _ = predict(noise(), lambda tile: tile > threshold)
    budget = MemoryBudget(sum_bytes=0, scratch=tmp_path)
    for corner in product((0, 23, 46), (0, 35)):
        region = Box.of((23, 35), corner).clipped(SHAPE)
        part, _ = predict(noise(), lambda tile: tile > threshold, region=region, budget=budget)
        torch.testing.assert_close(part, whole[:, *region.slices])


def test_doubt_is_that_of_the_least_certain_decision():
    probabilities = torch.tensor([[0.7, 0.0], [0.2, 0.1], [0.1, 0.9]])
    assert measure_doubt(probabilities, sigmoid=False).tolist() == pytest.approx([0.3, 0.1])
    assert measure_doubt(torch.tensor([[1.0, 0.9], [0.4, 0.0]]), sigmoid=True).tolist() == pytest.approx([0.4, 0.1])


@pytest.mark.parametrize(
    "given_options",
    [
        {"tta": "mirror"},
        {"tta": "none"},
        {"combine": "min"},
        {"repeats": 2},
        *({"settings": parse_settings(each)} for each in ({"stride": 4}, {"window": 16}, {"blending": "bump"})),
        {"settings": parse_settings({"batch_statistics": True})},
    ],
)
def test_options_that_ask_for_windows_or_passes_get_no_draft(toy_run, given_options):
    model = segwright.load(toy_run)
    shape = tuple(4 * size for size in model.preprocessor.plan.patch)
    assert model.sliding_window(shape, Options()).tiling
    assert not model.sliding_window(shape, Options(**given_options)).tiling


def test_objects_and_plans_without_wide_windows_get_no_draft(toy_run, cell_run):
    assert not segwright.load(cell_run).sliding_window((200, 200), Options()).tiling
    model = segwright.load(toy_run)
    model.preprocessor.plan = model.preprocessor.plan.model_copy(update={"wide_windows": False})
    assert not model.sliding_window((99, 99, 99), Options()).tiling


def test_a_drafted_model_gives_the_same_probabilities_with_uncertainty_and_reports_progress(toy_run, monkeypatch):
    model = segwright.load(toy_run)
    patch = model.preprocessor.plan.patch
    shape = (patch[0], 3 * patch[1], 4 * patch[2])
    monkeypatch.setattr(model_module, "max_tile_voxels", lambda _: 9 * math.prod(patch))
    image = torch.randn(model.preprocessor.channels, *shape, generator=torch.Generator().manual_seed(0))
    reports = []
    plain = torch.cat(list(model.predict_slabs(image, shape, Options(on_progress=reports.append).for_part(1, 2))), 1)
    moments = torch.cat(list(model.predict_slabs(image, shape, Options(uncertainty=True))), 1)
    assert reports == [0.5, 0.75, 1]
    torch.testing.assert_close(moments[: len(plain)], plain)
    torch.testing.assert_close(plain.sum(0), torch.ones(shape))
