"""Test-time augmentation and Monte-Carlo dropout: several passes over a window, combined voxel by voxel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations

import torch
from torch import Tensor, nn

from segwright.errors import InputError, format_shape
from segwright.inference.options import Options
from segwright.inference.prediction import OutputSpec, Transform
from segwright.volumes.box import Shape

_CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_COMBINERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda total, new: total + new.nan_to_num(),
    "min": torch.fmin,
    "max": torch.fmax,
}
_SQUARE_TOLERANCE = 0.01


def list_flips(axes: Sequence[int], dims: int) -> list[tuple[int, ...]]:
    """Return every subset of the axes, the empty one first."""
    if len(set(axes)) != len(axes) or not set(axes) <= set(range(dims)):
        raise ValueError(f"mirror axes must be distinct and below {dims}, not {axes}")
    return [subset for count in range(len(axes) + 1) for subset in combinations(axes, count)]


def list_transforms(tta: str, axes: Sequence[int], window: Shape, spacing: Sequence[float]) -> list[Transform]:
    """Return the transforms that `tta` names, the identity first. Only the `axes` may be mirrored."""
    dims = len(window)
    if not tta.isdecimal():
        return [Transform(flips) for flips in list_flips(axes, dims)]
    flipped = range(dims - (3 if tta == "16" else 2), dims)
    if flipped[0] < 0:
        raise InputError("tta 16 flips z, and this model is 2D. Give 8.")
    forbidden = ["zyx"[axis - dims] for axis in flipped if axis not in axes]
    if forbidden:
        raise InputError(
            f"tta {tta} flips {' and '.join(forbidden)}, which training did not mirror, since position tells the "
            "classes apart there. Give mirror, or train with augmentation.mirror_axes set."
        )
    if tta != "4" and (window[-1] != window[-2] or abs(spacing[-1] / spacing[-2] - 1) > _SQUARE_TOLERANCE):
        raise InputError(
            f"tta {tta} swaps y and x, which needs square patches and voxels. This model's are "
            f"{format_shape(window[-2:])} and {format_shape(spacing[-2:])}. Give 4 or mirror."
        )
    swaps = (False,) if tta == "4" else (False, True)
    return [Transform(flips, swap) for flips in list_flips(flipped, dims) for swap in swaps]


def combine_passes(
    predict: Callable[[Tensor], Tensor],
    windows: Tensor,
    transforms: Sequence[Transform],
    options: Options,
    outputs: OutputSpec,
) -> Tensor:
    """Return the scores of a batch of windows, combined over the transforms and the repeats.

    For uncertainty, the scores are followed by their mean squares and their mean entropy, which can be blended too.
    """
    result: Tensor | None = None
    votes: Tensor | int = 0
    for transform in list(transforms) * options.repeats:
        scores = transform.undo(predict(transform.apply(windows)))
        if outputs.reorient:
            scores = outputs.reorient(scores, transform)
        votes = votes + (~scores.isnan() if outputs.reorient else 1)  # at least 1, from the identity
        if options.uncertainty:
            scores = append_moments(scores, outputs)
        result = scores if result is None else _COMBINERS[options.combine](result, scores)
    assert result is not None
    return result / votes if options.combine == "mean" else result


def append_moments(scores: Tensor, outputs: OutputSpec) -> Tensor:
    """Return a batch's scores, followed by their squares and their entropy."""
    entropy = _entropy(scores.movedim(1, 0), sigmoid=outputs.is_sigmoid)
    return torch.cat([scores, scores**2, entropy[:, None]], 1)


def compute_uncertainty(moments: Tensor, *, sigmoid: bool) -> Tensor:
    """Return the probabilities and the `UNCERTAINTY_MAPS`, channels first, from one sample of `combine_passes`."""
    mean, squares = moments[:-1].chunk(2)
    variance = (squares - mean**2).amax(0)
    entropy = _entropy(mean, sigmoid=sigmoid)
    return torch.cat([mean, torch.stack([variance, entropy, entropy - moments[-1]]).clamp_min(0)])


def _entropy(scores: Tensor, *, sigmoid: bool) -> Tensor:
    """Return the entropy in nats of channels-first probabilities. Sigmoid outputs sum their binary entropies."""
    scores = scores.clamp(0, 1)
    return (torch.special.entr(scores) + (torch.special.entr(1 - scores) if sigmoid else 0)).sum(0)


def find_dropouts(network: nn.Module) -> list[nn.Module]:
    """Return the network's dropout layers with a rate above 0."""
    return [layer for layer in network.modules() if isinstance(layer, (nn.Dropout, *_CHANNEL_DROPOUTS)) and layer.p > 0]


@contextmanager
def enable_dropout(network: nn.Module, generator: torch.Generator) -> Iterator[None]:
    """Enable dropout, using the generator's random numbers, while every layer stays in evaluation mode."""

    def drop(layer: nn.Module, _: object, x: Tensor) -> Tensor:
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if isinstance(layer, _CHANNEL_DROPOUTS) else x.shape
        rate: float = layer.p  # type: ignore[assignment]
        return x * (torch.rand(shape, generator=generator, device=x.device) >= rate) / (1 - rate)

    with ExitStack() as hooks:
        for layer in find_dropouts(network):
            hooks.enter_context(layer.register_forward_hook(drop))
        yield
