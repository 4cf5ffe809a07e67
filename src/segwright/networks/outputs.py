"""Brings the outputs of any network into one form."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def list_outputs(outputs: Any) -> list[Tensor]:
    """Return a tensor, a sequence or a mapping of tensors as a list, whose first is the main output."""
    if isinstance(outputs, Tensor):
        return [outputs]
    return list(outputs.values() if isinstance(outputs, Mapping) else outputs)
