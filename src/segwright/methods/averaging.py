"""What EMA and SWA share: a running average of the weights, which becomes the final model."""

import torch
from torch import nn

from segwright.engine.loop import Loop
from segwright.engine.protocols import Restart
from segwright.methods.base import MethodPlugin

ROLE = "make the final model an average of weights"


class Averager(MethodPlugin):
    """Keeps an average of the weights in `tensors`, and loads it when the run ends."""

    @torch.no_grad()
    def merge(self, model: nn.Module, fraction: float) -> None:
        """Move the average `fraction` of the way towards the model. The first merge is a copy."""
        averaged = {}
        for name, value in model.state_dict().items():
            if name not in self.tensors or not value.is_floating_point():
                self.tensors[name] = value.clone()
            else:
                self.tensors[name] = self.tensors[name].to(value.device)
                averaged[name] = value
        if averaged:
            torch._foreach_lerp_([self.tensors[name] for name in averaged], list(averaged.values()), fraction)

    def restarted(self, loop: Loop, request: Restart) -> None:
        self.state.clear()
        self.tensors.clear()
        self.state["restart"] = loop.step
