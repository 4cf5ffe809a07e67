"""The scores of a paper's table, held to other implementations or to their definitions."""

import numpy as np
import pytest
import torch
from monai import metrics as monai
from scipy import ndimage, stats

from segwright import Volume
from segwright.data.labels.scheme import Structure
from segwright.metrics.centrelines import centreline_dice, is_tubular
from segwright.metrics.intervals import bootstrap
from segwright.metrics.lesions import LESION_RULES, score_lesions
from segwright.metrics.objects import Contingency
from segwright.metrics.scores import ScoringRules, score_case
from segwright.metrics.statistics import compare_columns, describe_columns


def blobs(seed, shape=(30, 32, 34), level=1.8):
    """A mask of some blobs, and a poorer one."""
    fields = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, *shape)), (0, *[2] * len(shape)))
    fields /= fields.std()
    return fields[0] + 0.6 * fields[1] > level + 0.4, fields[0] > level


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(2))
def test_distances_and_rates_are_monais(seed):
    spacing = (2.5, 0.7, 1.1)
    masks = blobs(seed)
    volumes = [Volume.from_spacing(mask[None].astype(np.uint8), spacing) for mask in masks]
    rules = ScoringRules([Structure(name="a", values=(1,))], surfaces=True, class_tolerances={"a": 2.0})
    row = score_case(*volumes, rules)["classes"]["a"]
    pair = [torch.from_numpy(mask[None, None]).float() for mask in masks]
    assert row["assd"] == pytest.approx(
        monai.compute_average_surface_distance(*pair, True, True, spacing=spacing).item()
    )
    assert row["surface_dice"] == pytest.approx(monai.compute_surface_dice(*pair, [2.0], True, spacing=spacing).item())
    for name in ("sensitivity", "precision"):
        assert row[name] == pytest.approx(
            monai.compute_confusion_matrix_metric(name, monai.get_confusion_matrix(*pair)).item()
        )
    assert row["volume_difference_ml"] == pytest.approx((masks[0].sum() - masks[1].sum()) * np.prod(spacing) / 1000)
    assert row["volume_error"] == pytest.approx(100 * abs(masks[0].sum() / masks[1].sum() - 1))


@pytest.mark.parametrize("seed", range(3))
def test_panoptic_quality_is_monais_and_aji_follows_its_definition(seed):
    predicted, truth = (ndimage.label(mask)[0] for mask in blobs(seed, (80, 80), 0.8))
    table = Contingency(truth, predicted)
    expected = monai.compute_panoptic_quality(torch.from_numpy(predicted), torch.from_numpy(truth)).item()
    assert table.panoptic_quality() == pytest.approx(expected, rel=1e-4)
    shared, union, unused = 0, 0, set(range(1, predicted.max() + 1))
    for true in (truth == number for number in range(1, truth.max() + 1)):
        near = np.setdiff1d(predicted[true], [0])
        best = max(near, key=lambda n: (true & (predicted == n)).sum() / (true | (predicted == n)).sum(), default=-1)
        shared += (true & (predicted == best)).sum()
        union += (true | (predicted == best)).sum()
        unused.discard(best)
    assert table.aggregated_jaccard() == pytest.approx(shared / (union + np.isin(predicted, list(unused)).sum()))


def test_lesions_follow_the_rules_of_brats():
    truth, predicted = np.zeros((2, 70, 12, 12), bool)
    truth[2:6, 4:8, 4:8] = truth[9:13, 4:8, 4:8] = True  # near enough to be one lesion
    predicted[2:6, 4:8, 4:8] = True
    truth[22:26, 4:8, 4:8] = True  # found by a piece beside it, without overlap
    predicted[28, 5, 5] = True
    truth[36:40, 4:8, 4:8] = True  # missed
    truth[50:52, 4:6, 4:6] = predicted[50, 4, 4] = True  # too small to count either way
    predicted[64, 5, 5] = True
    scores = score_lesions(predicted, truth, LESION_RULES["glioma"], 0.001)
    assert list(scores.values()) == pytest.approx([3, 2, 1, 2 / 3, 2 / 3, (2 / 3) / 4])
    scores = score_lesions(predicted, truth, LESION_RULES["metastases"], 0.001)
    assert list(scores.values())[:3] == [5, 2, 2]
    assert score_lesions(truth & False, truth & False, LESION_RULES["glioma"], 0.001)["lesion_dice"] == 1


def test_cldice_minds_a_lost_branch_and_not_a_thinner_vessel():
    truth, thinner = np.zeros((2, 200, 200), bool)
    truth[10:190, 20:25] = thinner[10:190, 21:24] = True
    assert centreline_dice(thinner, truth) == 1
    truth[100, 25:197] = True
    assert centreline_dice(thinner, truth) == pytest.approx(2 / 3, abs=0.01)
    assert is_tubular(truth)
    assert not any(map(is_tubular, blobs(0, (200, 200), 1)))


def test_a_patients_repeated_cases_narrow_no_interval_and_lower_no_p():
    values = np.random.default_rng(0).normal(0.3, 1, 12)
    patients = list(map(str, np.repeat(range(12), 4)))
    assert bootstrap(np.repeat(values, 4)[:, None], patients)[1] == pytest.approx(bootstrap(values[:, None])[1])
    assert bootstrap(np.arange(16.0)[:, None], patients[:16])[1] is None
    compared = compare_columns({"a": {"dice": np.repeat(values, 4)}}, {"a": {"dice": [0] * 48}}, patients)
    assert compared["a"]["dice"]["p"] == pytest.approx(stats.wilcoxon(values).pvalue)


def test_p_is_corrected_for_the_classes_by_holms_method():
    wins = {"a": [1, 2, 3, 4, 5, 6, 7, 8], "b": [-1, 2, 3, 4, 5, 6, 7, 8], "c": [0] * 8}
    first, other = ({name: {"dice": np.multiply(wins[name], factor)} for name in wins} for factor in (1, 0))
    compared = compare_columns(first, other, list("abcdefgh"))
    assert [rows["dice"]["p_holm"] for rows in compared.values()] == pytest.approx([3 * 2 / 256, 2 * 4 / 256, 1])


def test_statistics_skip_the_cases_without_a_score():
    row = describe_columns({"a": {"hd95": [1, None, 2, 3, 10], "cldice": [None] * 5}}, list("abcde"))["a"]
    expected = {"cases": 4, "mean": 4, "sd": (50 / 3) ** 0.5, "median": 2.5, "q1": 1.75, "q3": 4.75, "interval": None}
    assert row == {"hd95": pytest.approx(expected)}
