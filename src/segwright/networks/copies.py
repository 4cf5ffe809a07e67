"""Copying a module that need not be ours."""

import copy
from collections import OrderedDict

from torch import Tensor, nn


def copy_of(module: nn.Module, *, forward_hooks: bool = True) -> nn.Module:
    """`deepcopy` alone refuses a computed tensor, such as the weight that `weight_norm` keeps on its layer."""
    made: dict[int, object] = {}
    for part in module.modules():
        made |= {id(x): x.detach().clone() for x in vars(part).values() if isinstance(x, Tensor) and not x.is_leaf}
        if not forward_hooks:
            made[id(part._forward_hooks)] = OrderedDict()
    return copy.deepcopy(module, made)
