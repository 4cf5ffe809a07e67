"""Turn a network's scores into a mask and maps."""

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme
from segwright.inference.options import UNCERTAINTY_MAPS
from segwright.inference.prediction import BlendedScores, OutputSpec
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_IMPOSSIBLE_LOGIT = -1e4


def activate(logits: Tensor, scheme: LabelScheme) -> Tensor:
    """Return the probabilities for channels-first logits."""
    return logits.sigmoid() if scheme.regions else logits.softmax(0)


def decide(scores: Tensor, scheme: LabelScheme, *, logits: bool = False) -> Tensor:
    """Return each voxel's class index from channels-first probabilities or logits. Overlapping masks get a bit each."""
    threshold = 0 if logits else 0.5
    per_channel = (-1, *[1] * (scores.ndim - 1))
    if scheme.overlap:
        bits = 2 ** torch.arange(len(scores), dtype=torch.int32, device=scores.device).view(per_channel)
        return ((scores > threshold) * bits).sum(0, dtype=torch.int32)
    index_type = getattr(torch, scheme.index_type.name)
    if scheme.paint is None:
        # PyTorch's argmax along the first axis is not vectorised on a CPU. These operations are, and run 5x faster.
        ranks = torch.arange(len(scores), 0, -1, device=scores.device).to(scores).view(per_channel)
        first = torch.eq(scores, scores.amax(0), out=torch.empty_like(scores)).mul_(ranks).amax(0)
        return (len(scores) - first).to(index_type) % len(scores)  # NaN equals nothing, and gives the background
    classes = torch.zeros(scores.shape[1:], dtype=index_type, device=scores.device)
    for region, value in zip(scores, scheme.paint, strict=True):
        classes.masked_fill_(region > threshold, scheme.values.index(value))
    return classes


def allocate_maps(scores: BlendedScores, outputs: OutputSpec) -> Array:
    """Return an array for all the maps' channels, prefilled with certain background for the cropped-away part."""
    channels = outputs.channels + (len(UNCERTAINTY_MAPS) if scores.options.uncertainty else 0)
    fill = _IMPOSSIBLE_LOGIT if scores.are_logits else 0
    stacked = np.full((channels, *scores.inverse.orientation.shape), fill, np.float32)
    if not outputs.is_sigmoid:
        stacked[0] = 1
    return stacked


def split_maps(stacked: Array, scores: BlendedScores, outputs: OutputSpec) -> dict[str, Volume]:
    """Return the requested maps by name, once the array from `allocate_maps` has been filled."""
    if scores.are_logits:
        for plane in stacked.swapaxes(0, 1):
            plane[:] = outputs.activate(torch.from_numpy(plane)).numpy()
    probabilities, uncertainties = np.split(scores.inverse.orientation.undo(stacked), [outputs.channels])
    maps = {"probabilities": probabilities} if scores.options.probabilities else {}
    maps.update(zip(UNCERTAINTY_MAPS, uncertainties[:, None], strict=False))
    return {name: scores.image.holding(values) for name, values in maps.items()}
