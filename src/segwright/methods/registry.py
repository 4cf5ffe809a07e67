"""Finds the built-in methods: each module in this package that defines a `Method` with an `apply_order`."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from segwright.methods.base import Method


@cache
def built_in_methods() -> dict[str, type[Method]]:
    """Return each built-in method by its module's name, in the order in which they apply."""
    methods = {}
    for found in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = import_module(f"segwright.methods.{found.name}")
        for value in vars(module).values():
            is_method = isinstance(value, type) and issubclass(value, Method)
            if is_method and value.apply_order and value.__module__ == module.__name__:
                methods[found.name] = value
    return dict(sorted(methods.items(), key=lambda item: item[1].apply_order))
