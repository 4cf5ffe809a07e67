import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from segwright.data.description import Description
from segwright.data.labels.scheme import build_scheme
from segwright.sampling.augmentation import (
    Augmentation,
    adjust_contrast,
    adjust_gamma,
    gaussian_blur,
    lower_resolution,
    sample_pose,
    vary_intensity,
)
from segwright.sampling.targets import ClassTargets

X = torch.randn(6, 10, 12, generator=torch.Generator().manual_seed(0))
CONFIG = Augmentation(recipe="nnunet", warp_axes=(1, 2), rotation_degrees=30)


def test_a_fifth_is_turned_and_a_fifth_is_scaled_within_the_slices():
    poses = np.array([sample_pose(CONFIG, (5, 1, 2), np.random.default_rng(seed)) for seed in range(2000)])
    zooms, angles = np.linalg.det(poses) ** 0.5, np.degrees(np.arctan2(poses[:, 2, 1], poses[:, 1, 1]))
    assert (poses[:, 0] == (1, 0, 0)).all()
    assert ((abs(zooms - 1) > 1e-6).mean(), (angles != 0).mean()) == pytest.approx((0.2, 0.2), abs=0.03)
    assert (zooms.min(), zooms.max(), abs(angles).max()) == pytest.approx((0.7, 1.4, 30), rel=0.02)


def test_the_share_of_samples_whose_values_stay():
    same = [
        torch.equal(vary_intensity(CONFIG, X[None, None], [np.random.default_rng(seed)])[0, 0], X)
        for seed in range(1500)
    ]
    assert np.mean(same) == pytest.approx(0.9 * 0.9 * 0.85 * 0.85 * 0.875 * 0.9 * 0.7, abs=0.04)


def test_each_change_keeps_what_it_should():
    sigmas = np.array([0.5, 0.7, 1])
    np.testing.assert_allclose(
        gaussian_blur(X, sigmas), gaussian_filter(X, sigmas, mode="mirror", truncate=3), atol=1e-5
    )
    bent, stretched = adjust_gamma(X, 1.5), adjust_contrast(X, 1.25)
    assert (bent - X).abs().max() > 0.1
    torch.testing.assert_close(torch.std_mean(bent), torch.std_mean(X))
    assert (stretched.min(), stretched.max(), stretched.std() > 1.2 * X.std()) == (X.min(), X.max(), True)
    torch.testing.assert_close(lower_resolution(X, 0.5, (1, 2))[2], lower_resolution(X[2], 0.5, (0, 1)))


def test_hard_targets_take_the_largest_share_and_count_padding_as_background():
    mixing = torch.tensor([[0.6, 0.4, 0], [0.3, 0.7, 0], [0, 0.4, 0.6], [0.2, 0, 0]])
    classes = torch.tensor([[[1, 2, 255]]], dtype=torch.uint8)
    target = ClassTargets(build_scheme({0, 1, 2}, Description()), hard=True)(classes, lambda x: x @ mixing.T)["classes"]
    assert target.values[0].T.tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0], [1, 0, 0]]
    assert target.weight.flatten().tolist() == [1, 1, 0, 1]


def test_a_setting_that_the_recipe_would_pass_over_is_refused(command, toy_data, tmp_path):
    options = ("--set", "preset=nnunet", "--set", "augmentation.noise=0.2")
    assert "noise has no effect" in command("plan", toy_data, "-o", tmp_path / "plan.yaml", *options).err
