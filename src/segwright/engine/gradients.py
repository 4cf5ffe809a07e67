"""Loss scaling for fp16, and clipping."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_GROW_AFTER = 2000


@dataclass
class LossScale:
    """The factor that enlarges the loss so that fp16 gradients do not underflow."""

    factor: float = 65536.0
    good_steps: int = 0

    def update(self, *, finite: bool) -> None:
        """Halve the factor after an overflow, and double it after many steps without one."""
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.factor /= 2
        elif self.good_steps == _GROW_AFTER:
            self.factor *= 2
            self.good_steps = 0


def unscale_and_clip(
    parameters: Iterable[Tensor], *, scale: float, limit: float | None, each: float | None = None
) -> Tensor:
    """Divide the gradients by `scale`, and clip their joint L2 norm and `each` entry. Return the unclipped norm."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not gradients:
        return torch.zeros(())
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) / scale
    if limit is not None:
        torch._foreach_mul_(gradients, (limit / norm).clamp_max(1) / scale)
    elif scale != 1:
        torch._foreach_div_(gradients, scale)
    if each is not None:
        torch._foreach_clamp_min_(gradients, -each)
        torch._foreach_clamp_max_(gradients, each)
    return norm
