"""Test-time transforms and Monte-Carlo dropout: several passes over a window, combined voxel by voxel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor, nn

from segwright.errors import InputError, format_shape
from segwright.inference.options import Options
from segwright.volumes.box import Shape

_BY_CHANNEL = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_COMBINED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda total, new: total + new.nan_to_num(),
    "min": torch.fmin,
    "max": torch.fmax,
}
_SQUARE = 0.01


@dataclass(frozen=True)
class Transform:
    """For a batch, channels first: flips, then a swap of y and x."""

    flips: tuple[int, ...]
    swaps: bool = False

    def apply(self, batch: Tensor) -> Tensor:
        batch = batch.flip([axis + 2 for axis in self.flips])
        return batch.transpose(-1, -2) if self.swaps else batch

    def undo(self, batch: Tensor, offsets: Mapping[int, Shape] | None = None) -> Tensor:
        """`offsets` are those of the channels that are affinities. Where a flip leaves one no value, it is NaN."""
        batch = (batch.transpose(-1, -2) if self.swaps else batch).flip([axis + 2 for axis in self.flips])
        if offsets and self.swaps:
            channels = {(*offset[:-2], offset[-1], offset[-2]): channel for channel, offset in offsets.items()}
            batch = batch[:, [channels[offsets[c]] if c in offsets else c for c in range(batch.shape[1])]]
        for channel, offset in (offsets or {}).items():
            for axis in (axis for axis in self.flips if offset[axis]):
                batch[:, channel] = batch[:, channel].roll(offset[axis], axis + 1)
                batch[:, channel].movedim(axis + 1, 0)[: offset[axis]] = torch.nan
        return batch

    def with_boxes_turned(self, batch: Tensor) -> Tensor:
        """After `undo`, and in place, for the last channels: a size and then an offset on each axis."""
        dims = batch.ndim - 2
        for y, x in ((-dims - 2, -dims - 1), (-2, -1)) if self.swaps else ():
            batch[:, [y, x]] = batch[:, [x, y]]
        batch[:, [axis - dims for axis in self.flips]] *= -1
        return batch


def mirrorings(axes: Sequence[int], dims: int) -> list[tuple[int, ...]]:
    """Every subset of the axes."""
    if len(set(axes)) != len(axes) or not set(axes) <= set(range(dims)):
        raise ValueError(f"mirror axes must be distinct and below {dims}, not {axes}")
    return [subset for count in range(len(axes) + 1) for subset in combinations(axes, count)]


def transform_set(tta: str, axes: Sequence[int], window: Shape, spacing: Sequence[float]) -> list[Transform]:
    """`axes` are those that `tta` mirrors; for the sets of 4, 8 and 16, those that were mirrored in training."""
    dims = len(window)
    if not tta.isdecimal():
        return [Transform(flips) for flips in mirrorings(axes, dims)]
    flipped = range(dims - (3 if tta == "16" else 2), dims)
    if flipped[0] < 0:
        raise InputError("tta 16 flips z, and this model is 2D. Give 8.")
    if unseen := ["zyx"[axis - dims] for axis in flipped if axis not in axes]:
        raise InputError(
            f"tta {tta} flips {' and '.join(unseen)}, which training did not mirror, since position tells the classes "
            "apart there. Give mirror, or train with augmentation.mirror_axes set."
        )
    if tta != "4" and (window[-1] != window[-2] or abs(spacing[-1] / spacing[-2] - 1) > _SQUARE):
        raise InputError(
            f"tta {tta} swaps y and x, which needs square patches and voxels. This model's are {format_shape(window[-2:])} and "
            f"{format_shape(spacing[-2:])}. Give 4 or mirror."
        )
    swaps = (False,) if tta == "4" else (False, True)
    return [Transform(flips, swap) for flips in mirrorings(flipped, dims) for swap in swaps]


def over_passes(
    probabilities: Callable[[Tensor], Tensor],
    windows: Tensor,
    transforms: Sequence[Transform],
    options: Options,
    *,
    sigmoid: bool,
    offsets: Mapping[int, Shape] | None = None,
    boxes: bool = False,
) -> Tensor:
    """For `uncertainty`, the channels are followed by their mean squares and the mean entropy, which blend alike.

    The first transform changes nothing, so every affinity has a value.
    """
    result: Tensor | None = None
    votes: Tensor | int = 0
    for transform in list(transforms) * options.repeats:
        scores = transform.undo(probabilities(transform.apply(windows)), offsets)
        scores = transform.with_boxes_turned(scores) if boxes else scores
        votes = votes + (~scores.isnan() if offsets else 1)
        if options.uncertainty:
            scores = torch.cat([scores, scores**2, entropy(scores.movedim(1, 0), sigmoid=sigmoid)[:, None]], 1)
        result = scores if result is None else _COMBINED[options.combine](result, scores)
    assert result is not None
    return result / votes if options.combine == "mean" else result


def entropy(scores: Tensor, *, sigmoid: bool) -> Tensor:
    """In nats, of channels-first probabilities. Sigmoid outputs add theirs."""
    scores = scores.clamp(0, 1)
    return (torch.special.entr(scores) + (torch.special.entr(1 - scores) if sigmoid else 0)).sum(0)


def uncertainty_maps(moments: Tensor, *, sigmoid: bool) -> Tensor:
    """From one sample of `over_passes`: the probabilities, the largest variance of any, entropy, and information."""
    mean, squares = moments[:-1].chunk(2)
    total = entropy(mean, sigmoid=sigmoid)
    return torch.cat([mean, torch.stack([(squares - mean**2).amax(0), total, total - moments[-1]]).clamp_min(0)])


def dropout_layers(network: nn.Module) -> list[nn.Module]:
    return [layer for layer in network.modules() if isinstance(layer, (nn.Dropout, *_BY_CHANNEL)) and layer.p > 0]


@contextmanager
def dropping(network: nn.Module, source: torch.Generator) -> Iterator[None]:
    """Dropout acts, with draws from `source`, though every layer stays in its mode."""

    def drop(layer: nn.Module, _: object, x: Tensor) -> Tensor:
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if isinstance(layer, _BY_CHANNEL) else x.shape
        share: float = layer.p  # type: ignore[assignment]
        return x * (torch.rand(shape, generator=source, device=x.device) >= share) / (1 - share)

    with ExitStack() as hooks:
        for layer in dropout_layers(network):
            hooks.enter_context(layer.register_forward_hook(drop))
        yield
