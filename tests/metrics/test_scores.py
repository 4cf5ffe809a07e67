import numpy as np
import pytest
import torch
from monai import metrics
from scipy.ndimage import gaussian_filter

from segwright import Volume
from segwright.data.labels.scheme import Structure
from segwright.metrics.scores import ScoringRules, score_case, summarise

ONE = [Structure(name="a", values=(1,))]


def score(predicted, truth, spacing=None, **options):
    masks = (Volume.from_spacing(np.asarray(mask, np.uint8)[None], spacing) for mask in (predicted, truth))
    return score_case(*masks, ScoringRules(ONE, surfaces=True, **options))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("shape", "spacing"), [((50, 60), (0.7, 1.3)), ((14, 30, 26), (3.0, 0.8, 0.9))])
def test_all_four_metrics_are_monais(seed, shape, spacing):
    first, second = (gaussian_filter(field, 3) for field in np.random.default_rng(seed).normal(size=(2, *shape)))
    masks = [field > np.quantile(field, 0.8) for field in (first + 0.7 * second, first)]
    pair = [torch.from_numpy(mask)[None, None] for mask in masks]
    expected = {
        "dice": metrics.compute_dice(*pair),
        "iou": metrics.compute_iou(*pair),
        "surface_dice": metrics.compute_surface_dice(*pair, [2.0], include_background=True, spacing=spacing),
        "hd95": metrics.compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=spacing),
    }
    ours = score(*masks, spacing, tolerance=2.0)["classes"]["a"]
    assert {name: ours[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, 1e-5)


def test_a_lone_slice_scores_as_a_picture():
    truth = np.zeros((20, 20))
    truth[4:14, 4:14] = 1
    moved = np.roll(truth, 3, 1)
    flat, slab = score(moved, truth, (1, 0.5)), score(moved[None], truth[None], (9, 1, 0.5))
    slab["classes"]["a"]["volume_difference_ml"] = None
    assert flat == slab | {"voxel_ml": None}
    assert flat["classes"]["a"]["hd95"] == 1.5


def test_ignored_voxels_count_for_nothing():
    assert score([[1, 1, 1, 0]] * 2, [[1, 9, 9, 0]] * 2, ignore=9)["classes"]["a"]["dice"] == 1


def test_absent_is_left_out_of_the_mean_and_missed_is_0():
    full, empty = np.ones((2, 2)), np.zeros((2, 2))
    scores = summarise({"hit": score(full, full), "missed": score(empty, full), "absent": score(empty, empty)})
    expected = {"dice": 0.5, "iou": 0.5, "surface_dice": 0.5, "hd95": 0, "cases": 2, "missed": 1, "invented": 0}
    assert scores["classes"]["a"] == expected | {"dice_interval": None}
    assert scores["cases"]["absent"]["classes"]["a"]["dice"] is None
