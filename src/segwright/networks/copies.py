"""Copies any module, including the user's."""

import copy
from collections import OrderedDict

from torch import Tensor, nn


def copy_module(module: nn.Module, *, forward_hooks: bool = True) -> nn.Module:
    """Return a deep copy, even of a module that holds a computed tensor, as one with `weight_norm` does."""
    memo: dict[int, object] = {}
    for part in module.modules():
        memo |= {id(x): x.detach().clone() for x in vars(part).values() if isinstance(x, Tensor) and not x.is_leaf}
        if not forward_hooks:
            memo[id(part._forward_hooks)] = OrderedDict()
    return copy.deepcopy(module, memo)
