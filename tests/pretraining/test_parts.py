"""The worked checks of the method."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segwright.engine.optimizers import Optimizer, OptimizerConfig
from segwright.networks.transformer import Transformer, TransformerConfig, Unetr, patchify, unpatchify
from segwright.networks.unet_rules import UNetSize
from segwright.pretraining import stage, streams
from segwright.pretraining.networks import feature_loss, masked_loss
from segwright.pretraining.plan import choose_plan
from segwright.sampling.batch import Target

PUBLISHED = choose_plan({"preset": "published", "batch": 512}, ["text"], "fp32", 4, steps=1, flops=0)


def value(term):
    return term.value(term.sums).item()


def test_the_published_size():
    assert [PUBLISHED.transformer.tokens(kind) for kind in ("text", "2d", "3d")] == [112, 196, 144]
    with torch.device("meta"):
        blocks = Transformer(PUBLISHED.transformer, []).blocks
    assert [sum(p.numel() for p in part.parameters()) for part in (blocks[0], blocks)] == [7_089_408, 85_072_896]


def test_the_published_rates():
    rates = [PUBLISHED.optimizer.lr * PUBLISHED.schedule.factor(epoch / 300) for epoch in (0, 20, 40, 170, 300)]
    assert rates == pytest.approx([0, 1.5e-4, 3e-4, 1.5e-4, 0], abs=1e-12)


def test_the_published_optimizer_is_pytorchs_without_decay_on_vectors():
    ours, theirs = (
        {"kernel": torch.ones(2, 2).requires_grad_(), "bias": torch.ones(2).requires_grad_()} for _ in range(2)
    )
    own = Optimizer(PUBLISHED.optimizer)
    other = torch.optim.AdamW(
        [{"params": theirs["kernel"]}, {"params": theirs["bias"], "weight_decay": 0}],
        0.1,
        (0.9, 0.95),
        weight_decay=0.05,
    )
    for size in (1.0, -3.0, 0.5):
        for parameter in (*ours.values(), *theirs.values()):
            parameter.grad = torch.full_like(parameter, size)
        own.step(ours, 0.1)
        other.step()
    torch.testing.assert_close(ours, theirs)


def test_slow_parameters_take_their_share_of_the_rate():
    parameters = {name: torch.zeros(1, requires_grad=True) for name in ("transformer.a", "b")}
    sum(parameters.values()).backward()
    Optimizer(OptimizerConfig(name="sgd", momentum=0, slow=("transformer.",), slow_share=0.25)).step(parameters, 1)
    assert [p.item() for p in parameters.values()] == [-0.25, -1]


@pytest.mark.parametrize(("size", "token"), [((8, 12), (4, 4)), ((4, 6, 10), (2, 2, 2))])
def test_patches_are_put_together_exactly(size, token):
    images = torch.rand(2, 3, *size)
    patches = patchify(images, token)
    assert torch.equal(unpatchify(patches, token, size), images)
    assert torch.equal(
        patches[0, 1], images[0, :, *(slice(n) for n in token[:-1]), token[-1] : 2 * token[-1]].flatten()
    )


def test_a_text_sees_its_later_words_but_no_padding_and_no_other_text():
    network = Transformer(TransformerConfig(width=16, depth=2, words=4, vocabulary=20), ["text"]).eval()

    def features(first, second):
        return network("text", torch.tensor([first, second]), attended=torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0]]) > 0)[
            -1
        ][0, :3]

    usual = features([1, 2, 3, 4], [5, 6, 7, 8])
    torch.testing.assert_close(features([1, 2, 3, 9], [9, 9, 9, 9]), usual)
    assert not torch.allclose(features([1, 2, 9, 4], [5, 6, 7, 8])[0], usual[0], atol=1e-3)


def test_the_tokens_that_are_kept():
    assert [
        len(streams.keep_tokens(np.zeros(n), share)) for n, share in ((196, 0.75), (144, 0.75), (10, 0.9), (2, 0.01))
    ] == [49, 36, 1, 1]
    assert streams.keep_tokens(np.array([0.9, 0.1, 0.5, 0.3]), 0.5).tolist() == [1, 3]


def test_only_hidden_patches_cost():
    target = streams.standardise(torch.tensor([[[1.0, 2, 3, 4], [5, 0, 0, 0]]]))
    assert target[0, 0].tolist() == pytest.approx([-1.161895, -0.387298, 0.387298, 1.161895], abs=1e-6)
    hidden = Target(target, torch.tensor([[[1.0], [0]]]))
    assert value(masked_loss(torch.zeros(1, 2, 4), hidden)) == pytest.approx(0.75, abs=1e-6)
    assert value(masked_loss(torch.tensor([[[0.0] * 4, [9.0] * 4]]), hidden)) == pytest.approx(0.75, abs=1e-6)


def test_no_chosen_word_costs_nothing():
    assert value(masked_loss(torch.zeros(0, 5), Target(torch.zeros(0, dtype=torch.long), torch.ones(0)))) == 0


@given(st.lists(st.integers(1, 4), min_size=1, max_size=40), st.integers(0, 99))
def test_whole_words_are_chosen_and_never_padding(lengths, seed):
    words = np.r_[np.repeat(np.arange(len(lengths)), lengths), -1, -1]
    chosen = streams.choose_words(words, 0.15, np.random.default_rng(seed))
    assert set(words[chosen]).isdisjoint(words[~chosen])
    assert not chosen[-1]
    assert 0 <= chosen.sum() - 0.15 * sum(lengths) < 4


def test_chosen_words_are_mostly_masked():
    shown = streams.corrupt_tokens(np.full(20000, 7), np.arange(20000) < 10000, 1000, np.random.default_rng(0))
    assert (shown[10000:] == 7).all()
    assert [np.mean(shown[:10000] == index) for index in (999, 998, 7)] == pytest.approx([0.8, 0, 0.1], abs=0.01)


def test_the_batches_of_an_epoch():
    assert stage.batches_per_epoch(1000, [50, 10], 16) == [62, 3, 1]
    mixed = streams.Interleaved([SimpleNamespace(batch=lambda *_, n=n: n) for n in range(2)], [62, 3], 0, 1)
    assert np.bincount([mixed.batch(step, 0, 1) for step in range(65, 130)]).tolist() == [62, 3]


@pytest.mark.parametrize(
    ("samples", "clusters", "size"), [(1000, 10, 50), (125_000, 1250, 6250), (40, 1, 2), (3, 1, 1)]
)
def test_the_size_of_a_buffer(samples, clusters, size):
    assert (stage.cluster_count(samples), stage.buffer_size(samples, 0.05), stage.buffer_size(samples, 0)) == (
        clusters,
        size,
        0,
    )


def test_a_buffer_takes_those_nearest_each_centre():
    features = np.array([0, 1, 2, 10, 11, 15])
    assert [set(features[stage.nearest_to_centres(features[:, None], size, 2)]) for size in (2, 4)] == [
        {1, 11},
        {1, 0, 11, 10},
    ]
    assert sorted(stage.nearest_to_centres(np.array([[0], [1], [2], [3], [99]]), 4, 2)) == [0, 1, 2, 4]
    assert stage.nearest_to_centres(np.zeros((9, 2)), 2, 3) == [0, 1]


def test_the_distance_of_features():
    assert value(feature_loss(torch.tensor([[[1.0, 2]]]), torch.tensor([[[0.0, 4]]]), None)) == 2.5


def test_the_decoder_gives_logits_of_the_inputs_size():
    with torch.device("meta"):
        network, image = (
            Unetr(PUBLISHED.transformer, UNetSize(widths=(16, 32, 64, 128, 128)).config(3), 1, 3),
            torch.zeros(1, 1, 64, 192, 192),
        )
        assert network.feature_maps(image)[-1].shape == (1, 768, 4, 12, 12)
        assert network(image).shape == (1, 3, 64, 192, 192)
    assert [tap + 1 for tap in network.taps] == [4, 7, 10]
