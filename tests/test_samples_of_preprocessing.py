from pathlib import Path

import numpy as np

import segwright

SAMPLE = Path(__file__).parent / "samples" / "robust-1"


def test_a_robust_model_gives_what_it_gave():
    """The image has a hot pixel and a black border."""
    found = segwright.load(SAMPLE / "model.safetensors").details(SAMPLE / "image.png", tta="none").probabilities
    np.testing.assert_allclose(found.array[1], np.load(SAMPLE / "probabilities.npy"), atol=5e-3)
