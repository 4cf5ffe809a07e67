"""The losses on the maps that tell objects apart, and the regularisers that tie those maps together."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from segwright.engine.terms import Term, ratio
from segwright.losses.basic import promote_to_float32, weighted_mean
from segwright.losses.dice_ce import soft_dice
from segwright.sampling.batch import Target
from segwright.tasks.instances.settings import Map, MapLoss, Maps


def compute_map_losses(logits: Tensor, targets: Mapping[str, Target], maps: Maps) -> dict[str, Term]:
    """Return a term for each loss of each map, and for each regulariser. Logits are (samples, channels, *patch)."""
    logits = promote_to_float32(logits)
    parts = {kind: logits[:, span] for kind, span in maps.spans.items()}
    terms: dict[str, Term] = {}
    for config in maps.targets:
        for loss in config.losses:
            weights = None if loss.weighting == "none" else targets[f"{config.kind} {loss.weighting}"].values
            name = f"{config.kind}_{loss.name}".replace("-", "_")
            if name in terms:
                name += f"_{len(terms)}"
            terms[name] = _compute_loss(loss, config, parts[config.kind], targets[config.kind], weights)
    valid = targets[maps.targets[0].kind].weight[:, :1]
    for regulariser in maps.regularisers:
        name = f"regulariser_{regulariser.name}".replace("-", "_")
        terms[name] = weighted_mean(_compute_penalty(regulariser.name, parts), valid, regulariser.weight)
    return terms


def _compute_loss(loss: MapLoss, config: Map, logits: Tensor, target: Target, weights: Tensor | None) -> Term:
    truth = target.values
    valid = target.weight.expand_as(truth)
    weights = valid if weights is None else valid * weights
    if loss.name == "dice":
        if config.kind == "affinity":  # the boundaries are the rare class
            logits = -logits
            truth = 1 - truth
        scores = logits.sigmoid() * weights
        axes = [0, *range(2, logits.ndim)]
        sums = torch.stack([(scores * truth).sum(axes), scores.sum(axes) + (truth * weights).sum(axes)])
        return Term(sums, lambda pooled: -soft_dice(pooled).mean(), loss.weight)
    if loss.name == "bce":
        errors = binary_cross_entropy_with_logits(logits, truth, reduction="none")
    else:
        difference = (logits.tanh() if config.is_distance else logits.sigmoid()) - truth
        errors = difference**2 if loss.name == "mse" else difference.abs()
    count = valid.sum() / config.channels if loss.name == "mse" else valid.sum()
    return Term(torch.stack([(errors * weights).sum(), count]), ratio, loss.weight)


def _compute_penalty(name: str, logits: Mapping[str, Tensor]) -> Tensor:
    if name == "binary":
        return 1 / (logits["binary"].sigmoid() - 0.5).abs().clamp_min(0.01)
    if name == "polarity-overlap":
        pre, post, either = logits["polarity"].sigmoid().split(1, 1)
        return pre * post * either.detach()
    distance = logits["distance"].tanh()
    if name == "contour-distance":
        return (logits["contour"].sigmoid() * distance) ** 2
    return -distance.relu() * logsigmoid(logits["binary"]) - (-distance).relu() * logsigmoid(-logits["binary"])
