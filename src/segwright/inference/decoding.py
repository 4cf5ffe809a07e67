"""Turn a network's logits into probabilities, and those into class indices."""

import torch
from torch import Tensor

from segwright.data.labels import LabelScheme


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
        # PyTorch's argmax along the first axis is not vectorised on a CPU. These passes are, and take a fifth as long.
        ranks = torch.arange(len(scores), 0, -1, device=scores.device).to(scores).view(per_channel)
        first = torch.eq(scores, scores.amax(0), out=torch.empty_like(scores)).mul_(ranks).amax(0)
        return (len(scores) - first).to(index_type) % len(scores)  # NaN equals nothing, and gives the background
    classes = torch.zeros(scores.shape[1:], dtype=index_type, device=scores.device)
    for region, value in zip(scores, scheme.paint, strict=True):
        classes.masked_fill_(region > threshold, scheme.values.index(value))
    return classes
