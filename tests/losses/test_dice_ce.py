import pytest
import torch

from segwright.data.description import Description
from segwright.data.labels.scheme import build_scheme
from segwright.inference.decoding import decide
from segwright.losses.dice_ce import LossConfig, dice_and_cross_entropy, pseudo_dice
from segwright.sampling.batch import Target
from segwright.sampling.targets import ClassTargets

P, Y = torch.tensor([0.8, 0.6, 0.3, 0.1]), torch.tensor([1.0, 1, 0, 0])


def two_classes(foreground, samples=1):
    return torch.stack([1 - foreground, foreground]).view(2, samples, -1).transpose(0, 1)


def target_of(truth, samples=1, weight=None):
    return Target(
        two_classes(truth, samples), (torch.ones_like(truth) if weight is None else weight).view(samples, 1, -1)
    )


def values(logits, target, regions=False, **config):
    terms = dice_and_cross_entropy(logits, target, LossConfig(**config), regions=regions)
    return {name: term.weight * term.value(term.sums) for name, term in terms.items()}


def test_worked_values():
    terms = values(two_classes(P).log(), target_of(Y))
    assert terms == pytest.approx({"dice": -0.736843, "cross_entropy": 0.299001}, abs=1e-6)
    assert sum(terms.values()) == pytest.approx(-0.437842, abs=1e-6)


@pytest.mark.parametrize(("kind", "expected"), [("batch", 0.736843), ("sample", 0.411777)])
def test_batch_and_sample_dice(kind, expected):
    assert -values(two_classes(P, 2).log(), target_of(Y, 2), dice=kind)["dice"] == pytest.approx(expected, abs=1e-6)


def test_voxels_of_weight_0_count_for_nothing():
    padded = values(
        two_classes(torch.cat([P, P])).log(), target_of(torch.cat([Y, 1 - Y]), weight=torch.tensor([1.0] * 4 + [0] * 4))
    )
    assert padded == pytest.approx({"dice": -0.736843, "cross_entropy": 0.299001}, abs=1e-6)


def test_an_ignored_batch_has_no_cross_entropy_and_no_gradient():
    logits = two_classes(P).log().requires_grad_()
    terms = values(logits, target_of(Y, weight=torch.zeros(4)))
    sum(terms.values()).backward()
    assert terms["cross_entropy"] == 0
    assert not logits.grad.any()


def test_half_precision_sums_do_not_overflow():
    truth = torch.ones(100_000)
    assert values((two_classes(truth) * 20).half(), target_of(truth))["dice"] == pytest.approx(-1)


def test_regions_encode_and_decode():
    regions = Description(classes={"whole": (1, 2, 3), "core": (2, 3), "enhancing": (3,)}, paint=(1, 2, 3))
    scheme = build_scheme({0, 1, 2, 3}, regions)
    target = ClassTargets(scheme)(torch.arange(4, dtype=torch.uint8).view(1, 1, 4), lambda values: values)["classes"]
    assert target.values[0].tolist() == [[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]]
    assert decide(target.values[0], scheme).tolist() == [0, 1, 2, 3]


def test_the_first_region_has_a_dice_term():
    target = Target(Y.view(1, 1, 4), torch.ones(1, 1, 4))
    terms = values(P.logit().view(1, 1, 4), target, regions=True)
    assert terms == pytest.approx({"dice": -0.736843, "cross_entropy": 0.299001}, abs=1e-6)


def test_pseudo_dice_pools_counts_and_leaves_out_an_absent_class():
    hit = pseudo_dice(two_classes(torch.ones(1)), target_of(torch.ones(1)), [1], regions=False)
    false = pseudo_dice(two_classes(torch.ones(3)), target_of(torch.zeros(3)), [1], regions=False)
    absent = pseudo_dice(two_classes(torch.zeros(3)), target_of(torch.zeros(3)), [1], regions=False)
    assert hit.value(hit.sums + false.sums).item() == pytest.approx(0.4)
    assert absent.value(absent.sums).isnan()
