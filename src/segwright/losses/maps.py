"""Each loss on each of the maps that tell objects apart, and the regularisers that tie those maps together."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from segwright.engine.terms import Term, ratio
from segwright.losses.dice_ce import soft_dice
from segwright.losses.marks import at_least_float32
from segwright.sampling.batch import Target
from segwright.sampling.maps import Map, MapLoss, Maps


def map_terms(logits: Tensor, targets: Mapping[str, Target], maps: Maps) -> dict[str, Term]:
    logits = at_least_float32(logits)
    parts, terms = {kind: logits[:, span] for kind, span in maps.spans.items()}, dict[str, Term]()
    for config in maps.targets:
        target = targets[config.kind]
        for loss in config.losses:
            weights = None if loss.weighting == "none" else targets[f"{config.kind} {loss.weighting}"].values
            name = f"{config.kind}_{loss.name}".replace("-", "_")
            terms[name + f"_{len(terms)}" * (name in terms)] = _term(loss, config, parts[config.kind], target, weights)
    for regulariser in maps.regularisers:
        valid = targets[maps.targets[0].kind].weight[:, :1]
        sums = torch.stack([(_penalty(regulariser.name, parts) * valid).sum(), valid.sum()])
        terms[f"regulariser_{regulariser.name}".replace("-", "_")] = Term(sums, ratio, regulariser.weight)
    return terms


def _term(loss: MapLoss, config: Map, logits: Tensor, target: Target, weights: Tensor | None) -> Term:
    truth, valid = target.values, target.weight.expand_as(target.values)
    weights = valid if weights is None else valid * weights
    if loss.name == "bce":
        errors = binary_cross_entropy_with_logits(logits, truth, reduction="none")
        return Term(torch.stack([(errors * weights).sum(), valid.sum()]), ratio, loss.weight)
    if loss.name == "dice":
        # Among affinities the boundaries are the rare class.
        scores, truth = ((-logits).sigmoid(), 1 - truth) if config.kind == "affinity" else (logits.sigmoid(), truth)
        weighted, axes = scores * weights, [0, *range(2, logits.ndim)]
        sums = torch.stack([(weighted * truth).sum(axes), weighted.sum(axes) + (truth * weights).sum(axes)])
        return Term(sums, lambda pooled: -soft_dice(pooled).mean(), loss.weight)
    gaps = (logits.tanh() if config.is_distance else logits.sigmoid()) - truth
    errors, count = (gaps**2, valid.sum() / config.channels) if loss.name == "mse" else (gaps.abs(), valid.sum())
    return Term(torch.stack([(errors * weights).sum(), count]), ratio, loss.weight)


def _penalty(name: str, logits: Mapping[str, Tensor]) -> Tensor:
    if name == "binary":
        return 1 / (logits["binary"].sigmoid() - 0.5).abs().clamp_min(0.01)
    if name == "polarity-overlap":
        pre, post, either = logits["polarity"].sigmoid().split(1, 1)
        return pre * post * either.detach()
    distance = logits["distance"].tanh()
    if name == "contour-distance":
        return (logits["contour"].sigmoid() * distance) ** 2
    return -distance.relu() * logsigmoid(logits["binary"]) - (-distance).relu() * logsigmoid(-logits["binary"])
