"""What any network may return."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def as_output_list(outputs: Any) -> list[Tensor]:
    """From a tensor, a sequence or a mapping. The first is the main one."""
    if isinstance(outputs, Tensor):
        return [outputs]
    return list(outputs.values() if isinstance(outputs, Mapping) else outputs)
