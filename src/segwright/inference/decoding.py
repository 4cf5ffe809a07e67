"""From a network's outputs to class indices."""

import torch
from torch import Tensor

from segwright.datasets.labels import LabelScheme


def activate(logits: Tensor, scheme: LabelScheme) -> Tensor:
    """Probabilities in single precision, for a batch."""
    logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
    return logits.sigmoid() if scheme.regions else logits.softmax(1)


def decide(scores: Tensor, scheme: LabelScheme) -> Tensor:
    """The class index at each voxel of channels-first probabilities."""
    if scheme.paint is None:
        return scores.max(0).indices.to(torch.uint8)  # several times faster than argmax along this axis
    classes = torch.zeros(scores.shape[1:], dtype=torch.uint8, device=scores.device)
    for region, value in zip(scores, scheme.paint, strict=True):
        classes.masked_fill_(region > 0.5, scheme.values.index(value))
    return classes
