"""Check the arguments of a public function against its signature, so that a wrong one gets an `InputError`."""

import inspect
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from segwright.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
_WORDS = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a text",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a dictionary",
    Callable: "a function",
}


def check_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Return the function with a check of its arguments' names and types. NumPy's numbers become Python's."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            bound = signature.bind(*arguments, **options)
        except TypeError as error:
            names = ", ".join(name for name in signature.parameters if name != "self")
            raise InputError(f"{function.__name__}: {error}. It takes {names}.") from None
        hints = get_type_hints(function)
        for name, value in bound.arguments.items():
            if type(value).__module__ == "numpy" and not value.shape:
                bound.arguments[name] = value = value.item()
            if name == "config" and isinstance(value, Mapping):
                raise InputError("config is the path of a file. Give a dictionary to settings instead.")
            if not _fits(value, hints.get(name, Any)):
                raise InputError(f"{function.__name__}: {name} cannot be {value!r:.60}. Give {_describe(hints[name])}.")
        return function(*bound.args, **bound.kwargs)

    return checked


def _fits(value: Any, hint: Any) -> bool:
    kind = get_origin(hint) or hint
    parts = get_args(hint)
    if kind in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is Literal:
        return isinstance(value, str) and value in parts
    if kind is Sequence:
        return (
            isinstance(value, Sequence)
            and not isinstance(value, str | bytes)
            and all(_fits(v, parts[0]) for v in value)
        )
    if kind is Mapping:
        return isinstance(value, Mapping) and all(_fits(k, parts[0]) and _fits(v, parts[1]) for k, v in value.items())
    if kind is bool:
        return isinstance(value, int)
    if kind in (int, float):
        return isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)


def _describe(hint: Any) -> str:
    kind = get_origin(hint) or hint
    parts = get_args(hint)
    if kind in (Union, UnionType):
        return ", or ".join(dict.fromkeys(_describe(part) for part in parts if part is not NoneType))
    if kind is Literal:
        return " or ".join(map(repr, parts))
    return _WORDS.get(kind) or f"a {kind.__name__}"
