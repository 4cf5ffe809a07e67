"""Turn a network's logits into probabilities, and those into a mask."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme
from segwright.inference.confidence import Confidence, discount_confidence
from segwright.inference.options import UNCERTAINTY_MAPS
from segwright.inference.outputs import OutputSpec
from segwright.inference.prediction import BlendedScores, Prediction
from segwright.inference.tta import compute_uncertainty
from segwright.planning.distribution.typical_case import TypicalCase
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
        # PyTorch's argmax along the first axis is not vectorised on a CPU. These passes are, and take a fifth as long.
        ranks = torch.arange(len(scores), 0, -1, device=scores.device).to(scores).view(per_channel)
        first = torch.eq(scores, scores.amax(0), out=torch.empty_like(scores)).mul_(ranks).amax(0)
        return (len(scores) - first).to(index_type) % len(scores)  # NaN equals nothing, and gives the background
    classes = torch.zeros(scores.shape[1:], dtype=index_type, device=scores.device)
    for region, value in zip(scores, scheme.paint, strict=True):
        classes.masked_fill_(region > threshold, scheme.values.index(value))
    return classes


def decode_mask(
    scores: BlendedScores,
    outputs: OutputSpec,
    labels: LabelScheme,
    decide_tile: Callable[[Tensor], Tensor],
    typical: TypicalCase | None,
) -> Prediction:
    """Return the mask on the image's grid, with the maps and the confidence that the options ask for.

    The scores are resized and decided tile by tile, so they are held whole only if a map is asked for.
    """
    options = scores.options
    confidence = Confidence(labels)
    if scores.are_logits:
        decide_tile = partial(decide, scheme=labels, logits=True)

    def measure_slabs() -> Iterator[Tensor]:
        for slab in scores.slabs:
            if options.confidence:
                confidence.add(outputs.activate(slab) if scores.are_logits else slab[: outputs.channels])
            yield compute_uncertainty(slab, sigmoid=outputs.is_sigmoid) if options.uncertainty else slab

    stacked = _allocate_maps(scores, outputs) if options.probabilities or options.uncertainty else None
    classes = scores.inverse.restore(measure_slabs(), lambda tile: decide_tile(tile[: outputs.channels]), stacked)
    mask = labels.to_values(classes)
    return Prediction(
        mask=scores.image.holding(mask[None]),
        maps={} if stacked is None else _split_maps(stacked, scores, outputs),
        confidence=(
            discount_confidence(confidence.value, scores.image, mask, labels, typical) if options.confidence else None
        ),
    )


def _allocate_maps(scores: BlendedScores, outputs: OutputSpec) -> Array:
    """Return room for all the maps' channels, filled as for what the crop leaves out: certain background."""
    channels = outputs.channels + (len(UNCERTAINTY_MAPS) if scores.options.uncertainty else 0)
    fill = _IMPOSSIBLE_LOGIT if scores.are_logits else 0
    stacked = np.full((channels, *scores.inverse.orientation.shape), fill, np.float32)
    if not outputs.is_sigmoid:
        stacked[0] = 1
    return stacked


def _split_maps(stacked: Array, scores: BlendedScores, outputs: OutputSpec) -> dict[str, Volume]:
    if scores.are_logits:
        for plane in stacked.swapaxes(0, 1):
            plane[:] = outputs.activate(torch.from_numpy(plane)).numpy()
    probabilities, uncertainties = np.split(scores.inverse.orientation.undo(stacked), [outputs.channels])
    maps = {"probabilities": probabilities} if scores.options.probabilities else {}
    maps.update(zip(UNCERTAINTY_MAPS, uncertainties[:, None], strict=False))
    return {name: scores.image.holding(values) for name, values in maps.items()}
