"""The collectives. With one process they do nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world: int = 1
    device: str = "cpu"
    """Where the backend takes its messages."""

    def highest(self, value: float) -> float:
        if self.world == 1:
            return value
        message = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.all_reduce(message, distributed.ReduceOp.MAX)
        return message.item()

    def pool(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Totals over all ranks, in one message. Gradients flow to this rank's own share of each."""
        if self.world == 1:
            return dict(sums)
        totals = self._added([value.detach().double() for value in sums.values()])
        return {
            name: total.to(own.dtype) + (own - own.detach())
            for (name, own), total in zip(sums.items(), totals, strict=True)
        }

    def add_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Every rank differentiated the same pooled loss through its own samples, so the gradient is their sum."""
        if self.world > 1:
            gradients = [p.grad for p in parameters if p.grad is not None]
            torch._foreach_copy_(gradients, self._added(gradients))

    @staticmethod
    def _added(tensors: list[Tensor]) -> list[Tensor]:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
