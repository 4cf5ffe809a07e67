import pytest
import torch

from segwright.losses.dice_ce import LossConfig, dice_and_cross_entropy
from segwright.sampling.batch import Target
from segwright.tasks.semantic.training import marginal_and_exclusion

SCORES = torch.tensor([[0.1, 0.2, 0.3, 0.4], [0.5, 0.1, 0.2, 0.2]], dtype=torch.float64)


def values(logits, target, loss=marginal_and_exclusion, **config):
    return {name: term.value(term.sums).item() for name, term in loss(logits, target, LossConfig(**config)).items()}


def worked(scores=SCORES, shift=0, **config):
    truth = torch.eye(4, dtype=torch.float64)[[1, 0]].T[None]
    target = Target(truth, torch.ones(1, 1, 2, dtype=torch.float64), torch.tensor([0.0, 0, 1, 1]).view(1, 4, 1))
    return values(scores.log().T[None] + shift, target, exclusion_cross_entropy_weight=1, **config)


@pytest.mark.parametrize("kind", ["batch", "sample"])
@pytest.mark.parametrize("shift", [0, 3])
def test_the_worked_terms(kind, shift):
    found = worked(shift=shift, dice=kind)
    expected = {
        "cross_entropy": 0.857399,
        "dice": -0.307698,
        "exclusion": 0.351287,
        "exclusion_cross_entropy": 0.394728,
    }
    assert found == pytest.approx(expected, abs=1e-6)
    total = found["cross_entropy"] + found["dice"] + LossConfig().exclusion_weight * found["exclusion"]
    assert total == pytest.approx(1.252275, abs=2e-6)


def test_probability_moved_among_the_hidden_classes_changes_no_marginal_term():
    moved = worked(torch.tensor([[0.6, 0.2, 0.1, 0.1], [0.1, 0.1, 0.1, 0.7]], dtype=torch.float64))
    assert [moved["cross_entropy"], moved["dice"]] == pytest.approx([0.857399, -0.307698], abs=1e-6)


@pytest.mark.parametrize("config", [{}, {"dice": "sample"}, {"dice_background": True}])
def test_with_every_class_drawn_it_is_the_plain_loss(config):
    torch.manual_seed(0)
    logits, truth, weight = torch.randn(3, 4, 9), torch.randn(3, 4, 9).softmax(1), torch.rand(3, 1, 9)
    plain = values(logits, Target(truth, weight), lambda *a: dice_and_cross_entropy(*a, regions=False), **config)
    assert values(logits, Target(truth, weight, torch.zeros(3, 4, 1)), **config) == pytest.approx(
        plain | {"exclusion": 0}
    )
