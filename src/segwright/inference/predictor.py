"""The one predictor: sliding windows, in batches, mirrored and blended."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations, product

import torch
from torch import Tensor

from segwright.inference.windows import gaussian, windows
from segwright.volumes.box import Box, Shape

_VOXELS_A_BATCH = {"cpu": 2**18, "cuda": 2**22}


def mirrorings(axes: Sequence[int], dims: int) -> list[tuple[int, ...]]:
    """Every subset of the axes."""
    if len(set(axes)) != len(axes) or not set(axes) <= set(range(dims)):
        raise ValueError(f"mirror axes must be distinct and below {dims}, not {axes}")
    return [subset for count in range(len(axes) + 1) for subset in combinations(axes, count)]


@torch.inference_mode()
def predict_scores(
    score: Callable[[Tensor], Tensor],
    image: Tensor,
    window: Shape,
    *,
    mirror_axes: Sequence[int] = (),
    device: torch.device,
) -> Tensor:
    """Scores for a preprocessed image, both channels first.

    `score` takes a batch of windows on the device to activated scores of the same size.
    """
    shape = tuple(image.shape[1:])
    flips = [[axis + 1 for axis in subset] for subset in mirrorings(mirror_axes, len(shape))]
    jobs = list(product(windows(shape, window), flips))
    batch = max(_VOXELS_A_BATCH[device.type] // math.prod(window), 1)
    weight = gaussian(window).to(device)
    total = weights = torch.empty(0)
    for first in range(0, len(jobs), batch):
        chosen = jobs[first : first + batch]
        outputs = score(torch.stack([_cut(image, box).to(device).flip(flip) for box, flip in chosen]))
        if first == 0:
            home = _home(outputs.shape[1] * math.prod(shape), device)
            total, weights = torch.zeros(outputs.shape[1], *shape, device=home), torch.zeros(shape, device=home)
        for output, (box, flip) in zip(outputs, chosen, strict=True):
            inside = box.clipped(shape)
            part = inside.within(box).slices
            total[:, *inside.slices] += (output.flip(flip)[:, *part] * weight[part]).to(total.device)
            weights[inside.slices] += weight[part].to(total.device)
    return total.div_(weights)


def _cut(image: Tensor, box: Box) -> Tensor:
    """Padded with 0, as in training."""
    inside = box.clipped(tuple(image.shape[1:]))
    window = image.new_zeros(len(image), *box.shape)
    window[:, *inside.within(box).slices] = image[:, *inside.slices]
    return window


def _home(values: int, device: torch.device) -> torch.device:
    """Where to add the windows up: on the GPU only while that leaves it room to work."""
    fits = device.type == "cuda" and 4 * values < torch.cuda.mem_get_info(device)[0] / 3
    return device if fits else torch.device("cpu")
