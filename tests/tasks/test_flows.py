"""Flows: their targets, their decoder, test-time augmentation, and where the planner chooses them."""

import numpy as np
import pytest
import torch
import toy

import segwright
from segwright import InputError
from segwright.inference.prediction import Transform, quantise
from segwright.runs.run_folder import RunFolder
from segwright.tasks.instances.decoders import PredictedMaps
from segwright.tasks.instances.flows import measure_reach
from segwright.tasks.instances.prediction import reorient_maps
from segwright.tasks.instances.settings import Decoder, Map, Maps
from segwright.tasks.instances.targets import make_target, size_weights

MAPS = Maps(targets=(Map(kind="binary"), Map(kind="flow")))


def ideal_maps(ids):
    """The scores of a faultless network, for a batch of ids."""
    binary, flow = (make_target(config, ids.float(), (1, 1)).values for config in MAPS.targets)
    return torch.cat([binary, (flow + 1) / 2], 1)


def decode(scores, scale=1.0, **thresholds):
    return PredictedMaps(quantise(scores), MAPS, (scale, scale), (1, 1)).decode(Decoder(name="flow", **thresholds))


def as_batch(*masks):
    return torch.from_numpy(np.stack(masks).astype(np.int32))[:, None]


def rings(shape=(56, 64)):
    radius = np.linalg.norm(np.indices(shape).T - np.divide(shape, 2), axis=-1).T
    return ((radius // 5 % 2) * (radius // 10 + 1) * (radius < 30)).astype(np.uint16)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scale", [1, 3])
def test_ideal_flows_give_back_touching_objects(seed, scale):
    truth = toy.cells((60, 70), seed, count=30, radius=6)[1]
    scores = torch.nn.functional.interpolate(ideal_maps(as_batch(truth)), scale_factor=scale, mode="bilinear")
    found = decode(scores[0], scale)[scale // 2 :: scale, scale // 2 :: scale]
    assert found.max() == truth.max()
    agreeing = sum(np.bincount(found[truth == number]).max() for number in range(1, truth.max() + 1))
    assert agreeing > 0.99 * np.count_nonzero(truth)


def test_samples_with_the_same_ids_have_their_own_centroids():
    first, second = (toy.cells((40, 40), seed)[1] for seed in range(2))
    torch.testing.assert_close(ideal_maps(as_batch(first, second))[1:], ideal_maps(as_batch(second)))


@pytest.mark.parametrize("flips", [(), (0,), (1,), (0, 1)])
@pytest.mark.parametrize("swaps", [False, True])
def test_mirrored_and_swapped_passes_agree(flips, swaps):
    ids = as_batch(toy.cells((40, 48), 0)[1])
    transform = Transform(flips, swaps)
    undone = reorient_maps(transform.undo(ideal_maps(transform.apply(ids))), transform, MAPS)
    torch.testing.assert_close(undone, ideal_maps(ids))


def test_a_doubtful_object_is_dropped_and_an_empty_image_has_none():
    truth = toy.cells((40, 48), 0, count=4)[1]
    scores = ideal_maps(as_batch(truth))[0]
    scores[0][truth == 1] = 0.55
    assert decode(scores, certainty=0).max() == 4
    assert decode(scores).max() == 3
    assert not decode(torch.zeros(3, 8, 8)).any()


def test_only_small_objects_weigh_more():
    ids = np.zeros((30, 30))
    ids[:20, :20] = 1
    ids[25:27, 25:27] = 2
    weights = size_weights(as_batch(ids).float())[0, 0].numpy()
    np.testing.assert_array_equal(weights, np.where(ids == 2, 8, 1))


def test_rings_are_bent_and_balls_are_not():
    assert measure_reach(rings())[1] == 1
    reach, bent = measure_reach(toy.cells((56, 64), 0)[1])
    assert (round(reach), bent) == (5, 0)


def plan(data, run, **settings):
    segwright.train(data, run, steps=1, task="instances", settings=toy.BARE | settings, quiet=True)
    return RunFolder(run).read_record().plan


def test_flows_are_the_default_only_for_compact_objects_that_fit_the_patch(tmp_path):
    data = toy.cell_pictures(tmp_path / "data", 2)
    assert plan(data, tmp_path / "a").decoder.name == "flow"
    assert plan(data, tmp_path / "b", patch=8).decoder.name == "watershed"
    assert "distance" in plan(data, tmp_path / "c", **{"decoder.distance": 0.3}).maps.spans
    for path in (data / "labels").iterdir():
        toy.save(path, rings())
    assert plan(data, tmp_path / "d", patch=64).decoder.name == "watershed"


def test_flows_are_refused_in_3d(tmp_path):
    with pytest.raises(InputError, match="flow is for 2D"):
        plan(toy.volumes(tmp_path / "data", 2), tmp_path / "run", **{"decoder.name": "flow"})
