import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segwright.data.labels.objects import renumber_objects
from segwright.sampling import sections
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.batch import Target
from segwright.sampling.patches import Example, PatchStream
from segwright.tasks.instances.settings import Map, Maps
from segwright.tasks.instances.targets import make_map_targets, make_target, weight_map
from segwright.tasks.instances.training import compute_map_losses
from segwright.volumes.volume import Volume


def row(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, 1, -1)


def made(ids, **config):
    return make_target(Map(**config).fill_defaults(2), row(*ids), (1, 1)).values[0, :, 0].tolist()


def total(terms):
    return sum(term.weight * term.value(term.sums) for term in terms.values()).item()


def test_affinities_and_erosion():
    assert made((1, 1, 0, 2, 2, 3), kind="affinity")[1] == [1, 1, 0, 0, 1, 0]
    assert made((1, 1, 0, 2, 2, 3), kind="binary", erosion=1) == [[1, 1, 0, 1, 0, 0]]
    assert made((1, 1, 2, 1, 1), kind="affinity", offsets=[[0, 3]]) == [[1, 1, 0, 1, 1]]
    assert made((1, 0, 0, 0, 2, 3), kind="binary", dilation=1) == [[1, 1, 0, 1, 1, 1]]


@pytest.mark.parametrize(("thickness", "marked"), [(0, [3, 4]), (1, [2, 3, 4, 5])])
def test_contours(thickness, marked):
    assert np.flatnonzero(made((1, 1, 1, 1, 2, 2, 2, 2), kind="contour", thickness=thickness)).tolist() == marked


def test_a_contour_between_objects_leaves_the_background_out():
    assert made((0, 0, 1, 1, 1, 2, 2, 2), kind="contour", thickness=1, between=True) == [[0, 0, 0, 0, 1, 1, 0, 0]]


def test_distances():
    (inner,) = made((0, 1, 1, 1, 1, 1, 0), kind="instance-distance")
    assert inner == pytest.approx([-1, 1 / 3, 2 / 3, 1, 2 / 3, 1 / 3, -1], abs=1e-6)
    (signed,) = made((0, 0, 1, 1, 1, 0, 0), kind="signed-distance")
    assert signed[:4] == pytest.approx([-0.039979, -0.019997, 0.124353, 0.244919], abs=1e-6)
    assert made((0, 0), kind="signed-distance")[0] == pytest.approx([-math.tanh(5)] * 2)


def test_polarity_survives_renumbering_and_ids_that_no_float_holds():
    assert made((0, 1, 2, 3), kind="polarity") == [[0, 1, 0, 1], [0, 0, 1, 0], [0, 1, 1, 1]]
    ids = renumber_objects(np.array([[0, 2**60 + 1, 2**60 + 2, 2**60 + 3]], np.uint64), None)
    assert made(ids[0].tolist(), kind="polarity")[:2] == [[0, 1, 0, 1], [0, 0, 1, 0]]
    assert made(ids[0].tolist(), kind="affinity")[1] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("values", "weights"), [((1, 0, 0, 0), [3, 1]), ((1, 1, 1, 0), [1, 3]), ((1, *[0] * 99), [19, 1]), ((1, 1), [1, 1])]
)
def test_the_rarer_class_weighs_more(values, weights):
    found = weight_map("balance", Target(row(*values), torch.ones_like(row(*values))), row(*values)).flatten()
    assert [found[0], found[-1]] == pytest.approx(weights)


def test_weighted_cross_entropy_at_logit_0():
    maps = Maps(targets=[{"kind": "binary", "losses": [{"name": "bce", "weighting": "balance"}]}])
    targets = make_map_targets(row(1, 0, 0, 0), lambda values, nearest=False: values, maps, (1, 1))
    assert total(compute_map_losses(torch.zeros(1, 1, 1, 4), targets, maps)) == pytest.approx(1.039721, abs=1e-6)


def test_a_gap_of_one_voxel():
    ids = row(1, 1, 0, 2, 2)
    assert weight_map("gaps", Target(ids, ids), ids).flatten().tolist() == pytest.approx(
        [5, 5, 9.231163, 5, 5], abs=1e-5
    )


def everything():
    losses = [{"name": name, "weighting": "balance-dilated"} for name in ("bce", "dice", "mse", "mae")]
    targets = [Map(kind=kind, losses=losses) for kind in ("binary", "contour", "affinity", "polarity")]
    targets += [Map(kind="instance-distance"), Map(kind="signed-distance")]
    names = ("binary", "foreground-distance", "contour-distance", "polarity-overlap")
    return Maps(
        targets=[target.fill_defaults(2) for target in targets], regularisers=[{"name": name} for name in names]
    )


def test_outputs_outside_the_valid_mask_change_no_loss():
    maps, ids = everything(), torch.randint(0, 4, (2, 1, 8, 8), generator=torch.Generator().manual_seed(0))
    ids[..., 5:] = -1
    targets = make_map_targets(ids, lambda values, nearest=False: values, maps, (1, 1))
    logits = torch.randn(2, maps.channels, 8, 8, requires_grad=True)
    terms = compute_map_losses(logits, targets, maps)
    sum(term.value(term.sums) for term in terms.values()).backward()
    assert len(terms) == 22
    assert not logits.grad[..., 5:].any()
    assert logits.grad[..., :3].all()


def test_regularisers():
    maps, p, d = everything(), 1 / (1 + math.exp(-1)), math.tanh(1)
    targets = make_map_targets(row(1, 0, 2), lambda values, nearest=False: values, maps, (1, 1))
    terms = compute_map_losses(torch.ones(1, maps.channels, 1, 3), targets, maps)
    found = [term.value(term.sums).item() for name, term in terms.items() if name.startswith("regulariser")]
    assert found == pytest.approx([1 / (p - 0.5), -d * math.log(p), (p * d) ** 2, p**3], abs=1e-5)


def test_the_section_faults_worked_checks():
    assert sections.kept_sections(6, np.array([2, 4])).tolist() == [0, 1, 3, 5]
    assert math.degrees(sections.max_rotation_angle(256, 16)) == pytest.approx(5.381864, abs=1e-6)
    impulse = torch.zeros(1, 2, 31, 31)
    impulse[:, :, 15, 15] = 1
    sections.motion_blur(impulse, np.random.default_rng(0))
    assert impulse[0, 0][impulse[0, 0] > 0].tolist() == pytest.approx([1 / 11] * 11)


@pytest.mark.parametrize("fault", [sections.cut_blur, sections.cut_noise])
def test_a_cut_changes_only_its_box(fault):
    image = torch.rand(1, 10, 20, 20, generator=torch.Generator().manual_seed(0))
    fault(changed := image.clone(), np.random.default_rng(1))
    assert (np.ptp(np.argwhere((changed != image)[0].numpy()), axis=0) + 1).tolist() == [4, 8, 8]


@given(st.integers(0, 999))
def test_missing_parts_never_hit_two_sections_in_a_row(seed):
    image = torch.rand(1, 20, 12, 12, generator=torch.Generator().manual_seed(0))
    sections.missing_parts(changed := image.clone(), np.random.default_rng(seed))
    assert (np.diff(np.flatnonzero((changed != image).any((0, 2, 3)))) > 1).all()


def stream(classes, **options):
    example = Example(
        "a", Volume.from_spacing((classes[None] > 0).astype(np.float16)), Volume.from_spacing(classes[None]), []
    )
    targets = partial(make_map_targets, maps=Maps(targets=[Map(kind="binary").fill_defaults(3)]), spacing=(1, 1, 1))
    usual = {
        "examples": [example],
        "patch": (6, 16, 16),
        "samples": 2,
        "foreground_share": 0,
        "augmentation": Augmentation(),
    }
    return PatchStream(
        targets=targets, seed=0, purpose="test", device=torch.device("cpu"), outside=-1, **usual | options
    )


@given(st.integers(0, 99))
def test_lost_and_shifted_sections_move_image_and_labels_alike(step):
    classes = np.random.default_rng(0).integers(0, 2, (14, 30, 30), np.int32)
    config = sections.Sections(enabled=True, missing=1, motion_blur=0, cut_blur=0, cut_noise=0, missing_parts=0)
    batch = stream(classes, sections=config).batch(step)
    torch.testing.assert_close(batch.targets["binary"].values, batch.inputs["image"], atol=1e-4, rtol=0)
    assert not torch.equal(batch.inputs["image"], stream(classes).batch(step).inputs["image"])


def test_chunks_take_turns_and_the_last_takes_the_remainder():
    (example,) = stream(np.ones((6, 16, 16), np.int32)).examples
    chunks = [Example(name, example.image, example.label, []) for name in "abcd"]
    turns = stream(example.label.array[0], examples=chunks, steps_per_example=10)
    names = [name for step in range(25) for name in set(turns.batch(step).cases)]
    assert [names.count(name) for name in dict.fromkeys(names)] == [10, 10, 5]
