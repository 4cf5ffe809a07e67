from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segwright import Volume
from segwright.data.description import Description
from segwright.data.labels.scheme import build_scheme
from segwright.sampling.augmentation import Augmentation, sample_pose
from segwright.sampling.patches import Example, PatchStream
from segwright.sampling.targets import ClassTargets

WARPED = Augmentation(
    mirror_axes=(0, 2), turn_axes=(1, 2), warp_axes=(0, 1, 2), warp_share=0.7, rotation_degrees=20, scale=0.2
)


def stream(classes, patch, image=None, **options):
    """By default the image is the foreground's own indicator."""
    image = (classes == 1).astype(np.float16) if image is None else image
    volumes = [Volume.from_spacing(array[None]) for array in (image, classes)]
    defaults = {"samples": 4, "foreground_share": 0, "augmentation": Augmentation(), "seed": 0, "purpose": "test"}
    return PatchStream(
        examples=[Example("a", *volumes, [np.argwhere(classes == 1)] * bool((classes == 1).any()))],
        patch=patch,
        targets=ClassTargets(build_scheme({0, 1, 2}, Description())),
        device=torch.device("cpu"),
        **defaults | options,
    )


def speckle(shape):
    return np.random.default_rng(0).integers(0, 2, shape, np.uint8)


@given(st.tuples(*[st.integers(2, 30)] * 3), st.integers(0, 99))
def test_image_and_labels_go_through_one_warp(shape, step):
    batch = stream(speckle(shape), (8, 12, 12), augmentation=WARPED).batch(step)
    target = batch.targets["classes"]
    torch.testing.assert_close(target.values[:, 1:2] * target.weight, batch.inputs["image"], atol=1e-4, rtol=0)


def test_warped_labels_are_soft_and_others_are_exact():
    soft, hard = (stream(speckle((20, 20, 20)), (8, 8, 8), augmentation=a).batch(0) for a in (WARPED, Augmentation()))
    assert ((soft.targets["classes"].values - 0.5).abs() < 0.3).any()
    assert ((hard.targets["classes"].values - 0.5).abs() > 0.499).all()


def test_a_crop_holds_all_that_its_patch_can_touch():
    classes = np.zeros((60, 60, 60), np.uint8)
    classes[30, 30, 30] = 1
    source = stream(classes, (8, 12, 12), augmentation=WARPED, foreground_share=1)
    assert min(source.batch(step).targets["classes"].weight.min() for step in range(20)) > 0.999


def test_padding_and_the_ignore_label_weigh_nothing():
    classes = np.zeros((6, 10), np.uint8)
    classes[:, :4] = 255
    assert stream(classes, (16, 16)).batch(0).targets["classes"].weight.sum((1, 2, 3)) == pytest.approx(
        [36] * 4, abs=1e-3
    )


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 4), (1 / 3, 19, 24), (1, 60, 60)])
def test_foreground_is_oversampled_by_its_share(share, least, most):
    classes = np.zeros((300, 300), np.uint8)
    classes[200:203, 100:103] = 1
    source = stream(classes, (16, 16), samples=2, foreground_share=share)
    hits = sum((source.batch(step).targets["classes"].values[:, 1].sum((1, 2)) > 0.5).sum() for step in range(30))
    assert least <= hits <= most


def test_a_batch_depends_on_seed_and_step_alone_and_ranks_share_it():
    varied = WARPED.model_copy(update={"contrast": 0.2, "gamma": 0.2, "noise": 0.1})
    source = stream(speckle((20, 20, 20)), (8, 8, 8), augmentation=varied)

    def image(source, *arguments):
        return source.batch(*arguments).inputs["image"]

    first, other = image(source, 7), image(source, 8)
    assert torch.equal(image(source, 7), first)
    assert not torch.equal(other, first)
    assert not torch.equal(image(replace(source, seed=1), 7), first)
    torch.testing.assert_close(image(source, 7, 1, 2), first[1::2], atol=1e-3, rtol=0)


def test_rotation_is_rigid_in_the_world_on_an_anisotropic_grid():
    spacing, config = np.array([2.5, 1, 1]), Augmentation(warp_axes=(0, 1, 2), warp_share=1, rotation_degrees=30)
    world = np.diag(spacing) @ sample_pose(config, spacing, np.random.default_rng(0)) @ np.diag(1 / spacing)
    assert not np.allclose(world, np.eye(3))
    np.testing.assert_allclose(world @ world.T, np.eye(3), atol=1e-9)


def test_empty_cases_do_not_dilute_the_foreground_share():
    positive = stream(np.ones((20, 20), np.uint8), (8, 8), foreground_share=0.5)
    source = replace(
        positive, examples=[*positive.examples, *stream(np.zeros((20, 20), np.uint8), (8, 8)).examples * 30]
    )
    assert all(source.batch(step).inputs["image"].amax((1, 2, 3)).round().sum() >= 2 for step in range(10))
