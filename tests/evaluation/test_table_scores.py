import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from segwright.data.annotations import BoundingBoxes
from segwright.evaluation.evaluator import find_evaluator
from segwright.evaluation.table_evaluator import number_classes
from segwright.metrics.boxes import find_overlaps, non_maximum_suppression
from segwright.metrics.scores import ScoringRules
from segwright.tasks.count.evaluation import Count


def scored(task, pairs, classes=()):
    evaluator = find_evaluator(task)
    rules = ScoringRules(number_classes(classes))
    return evaluator.summarise({f"c{n}": evaluator.score_case(*pair, rules) for n, pair in enumerate(pairs)})


def boxed(*rows):
    corners = np.array([row[1] for row in rows], float).reshape(-1, 2, 2)
    return BoundingBoxes(tuple(row[0] for row in rows), corners, scores=tuple(row[-1] for row in rows if len(row) > 2))


def counted(*pairs):
    return scored("count", [(Count(predicted), Count(true)) for predicted, true in pairs])


def test_the_errors_of_two_counts():
    assert counted((2.5, 3), (1, 3))["mean"] == pytest.approx({"mae": 1.25, "rmse": (4.25 / 2) ** 0.5, "bias": -1.25})


def test_a_comparison_draws_the_same_cases_for_both():
    first, second = (counted(*((n * n + more, 0) for n in range(8))) for more in (0, 1))
    assert np.ptp(first["intervals"]["mae"]) > 10
    assert find_evaluator("count").compare(first, second)["mean"]["mae"]["interval"] == pytest.approx([-1, -1])


def test_average_precision_by_hand():
    """A hit, a second box on the same object, a hit at IoU 0.8, and one object missed."""
    truth = boxed(("a", [0, 0, 10, 10]), ("a", [20, 20, 30, 30]), ("a", [40, 40, 50, 50]))
    ours = boxed(
        ("A", [20, 20, 30, 28], 0.2), ("a", [0, 0, 10, 10], 0.9), ("a", [0, 0, 10, 9], 0.8), ("b", [0, 0, 5, 5], 0.5)
    )
    scores = scored("detect", [(ours, truth)], ["a", "b"])
    assert scores["mean"] == pytest.approx({"map50": 5 / 9, "map": 0.7 * 5 / 9 + 0.3 / 3})
    assert scores["classes"]["b"]["ap50"] is None
    assert scores["cases"]["c0"]["f1"] == pytest.approx(2 / 6)


@given(st.integers(0, 1000), st.sampled_from([2, 3]))
def test_no_overlap_of_a_half_is_lost(seed, dims):
    rng = np.random.default_rng(seed)
    low = rng.uniform(0, 5, (60, dims))
    ends = np.stack([low, low + rng.uniform(2, 12, low.shape)], 1)
    shared = (np.minimum(ends[:, None, 1], ends[:, 1]) - np.maximum(ends[:, None, 0], ends[:, 0])).clip(0).prod(2)
    sizes = np.ptp(ends, axis=1).prod(1)
    iou = shared / (sizes[:, None] + sizes - shared)
    for row, (others, found) in zip(iou, find_overlaps(ends, ends), strict=True):
        assert set(np.flatnonzero(row >= 0.5)) <= set(others)
        assert found == pytest.approx(row[others])
    kept = non_maximum_suppression(ends, 0.5)
    assert np.triu(iou[kept][:, kept], 1).max() <= 0.5
    assert (iou[~kept][:, kept].max(1) > 0.5).all()


@given(st.integers(0, 1000))
def test_the_scores_of_classes_are_scikit_learns(seed):
    rng, names = np.random.default_rng(seed), np.array(["a", "b", "c"])
    true, shares = names[np.arange(12) % 7 % 3], rng.integers(1, 4, (12, 3))
    shares = shares / shares.sum(1, keepdims=True)
    ours = names[shares.argmax(1)]
    pairs = [
        ({"class": o, "probabilities": dict(zip(names, p, strict=True))}, t)
        for o, p, t in zip(ours, shares, true, strict=True)
    ]
    scores = scored("classify", pairs, names)
    assert scores["mean"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(true, ours),
            "balanced_accuracy": metrics.balanced_accuracy_score(true, ours),
            "auc": metrics.roc_auc_score(true, shares, multi_class="ovr"),
            "f1": metrics.f1_score(true, ours, average="macro"),
        }
    )
    assert [list(row.values()) for row in scores["confusion"].values()] == metrics.confusion_matrix(true, ours).tolist()
