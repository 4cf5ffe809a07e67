"""Bring arrays and noise to the training device without waiting for it."""

import numpy as np
import torch
from torch import Tensor

from segwright.volumes.box import Array


def to_device(array: Array, device: torch.device) -> Tensor:
    """Return the array as a tensor on the device. A copy to a GPU is only queued, which needs pinned memory."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def noise_like(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return standard normal noise with the image's shape and device. Only its seed is drawn on the host."""
    source = torch.Generator(image.device if image.is_cuda else "cpu").manual_seed(int(rng.integers(2**63)))
    return torch.randn(image.shape, generator=source, device=image.device)
