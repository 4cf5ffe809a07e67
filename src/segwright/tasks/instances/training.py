"""Train instance segmentation on maps, such as contours or affinities, that are decoded to objects."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from segwright.data.labels.objects import IGNORED_ID
from segwright.data.labels.scheme import LabelScheme, Structure
from segwright.engine.terms import Term, ratio
from segwright.losses.basic import promote_to_float32, weighted_mean
from segwright.losses.dice_ce import soft_dice
from segwright.sampling.batch import Batch, Target
from segwright.sampling.targets import Warp
from segwright.tasks.instances.settings import Map, MapLoss, Maps
from segwright.tasks.instances.targets import make_map_targets
from segwright.training.base import Training

_PRIORS = {"contour": -2.0, "affinity": 1.0}


class InstancesTraining(Training):
    """Learns the plan's maps. The target `classes` is the foreground or, if that is not learnt, the boundaries."""

    outside = IGNORED_ID
    has_fixed_loss = True

    def make_targets(self, labels: Tensor, warp: Warp) -> dict[str, Target]:
        targets = make_map_targets(labels, warp, self.plan.maps, self.plan.target_spacing)
        kind, channel = self._monitored_map
        values = targets[kind].values
        foreground = 1 - values[:, channel] if kind == "affinity" else values[:, channel]
        weight = targets[kind].weight.expand_as(values)[:, channel, None]
        return {"classes": Target(torch.stack([1 - foreground, foreground], 1), weight)} | targets

    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, Term]:
        return compute_map_losses(outputs[0], batch.targets, self.plan.maps)

    def prior(self, shares: Sequence[float]) -> Tensor:
        priors = _PRIORS | dict.fromkeys(("binary", "polarity"), torch.tensor(shares[-1]).logit(0.01).item())
        return torch.tensor([priors.get(t.kind, 0.0) for t in self.plan.maps.targets for _ in range(t.channels)])

    @property
    def classes(self) -> LabelScheme:
        if self._monitored_map[0] != "affinity":
            return self.data.labels
        return LabelScheme(values=(0, 1), structures=(Structure(name="boundaries", values=(1,)),))

    def class_logits(self, output: Tensor) -> Tensor:
        kind, channel = self._monitored_map
        logits = output[:, self.plan.maps.spans[kind].start + channel]
        return torch.stack([torch.zeros_like(logits), -logits if kind == "affinity" else logits], 1)

    @property
    def _monitored_map(self) -> tuple[str, int]:
        """The kind and the channel of the map on which pseudo-Dice is computed."""
        maps = self.plan.maps
        if "binary" in maps.spans:
            return "binary", 0
        if "polarity" in maps.spans:
            return "polarity", 2
        offsets = list(maps.offsets.values())
        return "affinity", offsets.index(min(offsets))  # the shortest offset along x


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
