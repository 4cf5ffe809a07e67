"""Finds the built-in methods: each module in this package that has an attribute `method`."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from segwright.methods.protocols import Method


@cache
def built_in_methods() -> dict[str, type[Method]]:
    """Return each built-in method by its module's name, in the order in which they apply."""
    methods = {}
    for found in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = import_module(f"segwright.methods.{found.name}")
        if hasattr(module, "method"):
            methods[found.name] = module.method
    return dict(sorted(methods.items(), key=lambda item: item[1].apply_order))
