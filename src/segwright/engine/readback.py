"""Numbers that the host asks a device for, without waiting until it needs them."""

import torch
from torch import Tensor


class Readback:
    """A copy of a tensor to the host that runs in the background."""

    def __init__(self, values: Tensor) -> None:
        self._values: Tensor | list[float] = values.detach().to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def wait(self) -> list[float]:
        """Return the values, once they have arrived."""
        if isinstance(self._values, Tensor):
            if self._arrival:
                self._arrival.synchronize()
            self._values = self._values.tolist()
            self._arrival = None
        return self._values
