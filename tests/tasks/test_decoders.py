import math
from functools import partial

import numpy as np
import pytest
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st

from segwright.inference.options import Options, parse_settings
from segwright.inference.prediction import OutputSpec, Transform, encode_map, quantise
from segwright.inference.sliding_window import Blend, SlidingWindow
from segwright.inference.sources import pad_source, tensor_source
from segwright.inference.tta import combine_passes, list_transforms
from segwright.inference.window_planning import window_corners
from segwright.metrics.objects import Contingency
from segwright.tasks.instances.decoders import PredictedMaps
from segwright.tasks.instances.prediction import reorient_affinities
from segwright.tasks.instances.settings import Decoder, Map, Maps
from segwright.tasks.instances.targets import make_target
from segwright.tasks.instances.tuning import tune_decoder
from segwright.volumes.box import Box
from segwright.volumes.ids import label_components
from segwright.volumes.volume import Volume

NO_LIMITS = {"least_marker": 0, "least_size": 0}


def decoding(values, *kinds, **config):
    dims = values.ndim - 1
    maps = Maps(targets=[Map(kind=kind, **config).fill_defaults(dims) for kind in kinds])
    return PredictedMaps(quantise(torch.as_tensor(values).float()), maps, (1,) * dims, (1,) * dims)


def true_maps(ids, kind, **config):
    ids = torch.as_tensor(ids).float()[None, None]
    return make_target(Map(kind=kind, **config).fill_defaults(ids.ndim - 2), ids, (1,) * (ids.ndim - 2)).values[0]


def test_a_contour_parts_what_components_join():
    values = np.array([[[0.95] * 7], [[0, 0, 0, 0.9, 0, 0, 0]]])
    assert decoding(values[:1], "binary").decode(Decoder(name="components", **NO_LIMITS)).tolist() == [[1] * 7]
    ids = decoding(values, "binary", "contour").decode(Decoder(marker=0.9, contour=0.8, foreground=0.85, **NO_LIMITS))
    assert sorted(set(ids[0])) == [1, 2]


@given(st.integers(0, 999), st.sampled_from(["affinity-components", "mutex"]))
def test_true_affinities_give_the_connected_objects(seed, name):
    pieces = label_components(np.random.default_rng(seed).integers(0, 4, (4, 6, 7)), corners=False)
    pieces *= np.bincount(pieces.ravel())[pieces] > 1
    ids = decoding(true_maps(pieces, "affinity"), "affinity").decode(Decoder(name=name, **NO_LIMITS))
    assert Contingency(pieces, ids).accuracy(1) == 1


@pytest.mark.parametrize("name", ["agglomeration", "mutex"])
def test_neurons_are_decoded_from_near_and_far_affinities(name):
    truth, offsets = toy.neurons((24, 30, 30), 0, 12)[1].astype(np.int64), [*np.eye(3, dtype=int).tolist(), [0, 0, 4]]
    maps = decoding(true_maps(truth, "affinity", offsets=offsets), "affinity", offsets=offsets)
    ids = maps.decode(Decoder(name=name, foreground=0, marker=0.9, small="join"))
    assert ids.all()
    assert Contingency(truth, ids).adapted_rand_error() < 0.05


def test_200_synapses_give_400_ids():
    truth = np.zeros((1, 200, 10), np.int32)
    truth[0, :, :2] = np.arange(1, 401).reshape(200, 2)
    truth = truth.reshape(1, 1, -1)
    ids = decoding(true_maps(truth, "polarity"), "polarity").decode(Decoder(name="polarity", **NO_LIMITS))
    np.testing.assert_array_equal(ids, truth)


def test_tuning_finds_a_threshold_and_leaves_the_users_alone():
    truth = toy.cells((56, 64), 0)[1].astype(np.int32)
    maps = decoding(np.where(truth > 0, 0.95, 0.6)[None], "binary")
    found = tune_decoder(Decoder(name="components", least_size=3), [(maps, truth)], math.inf)
    assert (found.foreground, found.least_size) == (0.65, 3)
    assert tune_decoder(Decoder(name="components"), [(maps, truth)], 0).foreground == 0.5


def test_placement_by_stride():
    assert window_corners((11,), (4,), (2,)) == [[0, 2, 4, 6, 7]]


@pytest.mark.parametrize(
    ("kind", "weights"), [("narrow", [0.000104, 0.044037, 1.0001]), ("bump", [0.000112, 0.213211, 1.0001])]
)
def test_pytcs_weights(kind, weights):
    """Of two windows that start two apart, at the voxel where one has its centre and the other its first weight."""
    sizes = {"shape": (7,), "region": Box.of((7,)), "window": (5,), "stride": (1,), "channels": 1, "members": 1}
    blend = Blend(SlidingWindow(**sizes, blending=kind, device=torch.device("cpu")))
    shares = [blend.weights(Box.of((5,), (start,)), Box((2,), (3,))).item() for start in range(3)]
    assert [share * sum(weights) for share in shares] == pytest.approx(weights[::-1], abs=2e-6)


def test_an_affinity_is_shifted_after_a_flip():
    flip, labels = Transform((1,)), torch.tensor([1, 1, 2, 2.0]).view(1, 1, 1, 4)
    seen = true_maps(flip.apply(labels)[0, 0], "affinity")[None]
    assert flip.undo(seen)[0, 1, 0].tolist() == [1, 0, 1, 1]
    assert reorient_affinities(flip.undo(seen), flip, {0: (1, 0), 1: (0, 1)})[0, 1, 0].nan_to_num(9).tolist() == [
        9,
        1,
        0,
        1,
    ]


@pytest.mark.parametrize("combine", ["mean", "min", "max"])
@pytest.mark.parametrize("tta", ["4", "8", "16"])
def test_a_perfect_model_of_affinities_stays_perfect_under_each_set(tta, combine):
    offsets = [*np.eye(3, dtype=int).tolist(), *(3 * np.eye(3, dtype=int)).tolist()]
    ids = torch.randint(1, 3, (1, 1, 6, 7, 7), generator=torch.Generator().manual_seed(0)).float()

    def model(batch):
        return true_maps(batch[0, 0], "affinity", offsets=offsets)[None]

    transforms, options = list_transforms(tta, (0, 1, 2), (6, 7, 7), (1, 1, 1)), Options(tta=tta, combine=combine)
    reorient = partial(reorient_affinities, offsets=dict(enumerate(map(tuple, offsets))))
    found = combine_passes(model, ids, transforms, options, OutputSpec(names=[], activate=None, reorient=reorient))
    assert len(set(transforms)) == int(tta)
    torch.testing.assert_close(found[..., 3:, 3:, 3:], model(ids)[..., 3:, 3:, 3:])


def test_storage_in_bytes():
    assert quantise(torch.tensor([0.999, 1.01, -0.1, 0.5])).tolist() == [255, 255, 0, 128]
    assert quantise(Maps(targets=[Map(kind="signed-distance")]).activate(torch.tensor([[-30.0, 30]]))).tolist() == [
        [0, 255]
    ]


def test_output_scale_keeps_the_extent():
    image = Volume.from_spacing(np.zeros((1, 10, 100, 100), np.float32), (4, 1, 1))
    settings = parse_settings({"output_scale": [1, 0.5, 0.5], "pad": [2, 8, 8], "store": "uint8"})
    saved = encode_map("probabilities", image.holding(image.array + 1), settings)
    assert (saved.shape, saved.spacing, saved.array.min()) == ((10, 50, 50), (4, 2, 2), 255)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "constant"])
def test_padding_is_numpys(mode):
    image, pads = torch.rand(1, 4, 5), [(1, 2), (6, 0)]
    found = pad_source(tensor_source(image), (4, 5), pads, mode)(Box.of((7, 11)))
    np.testing.assert_array_equal(found, np.pad(image, [(0, 0), *pads], mode))
