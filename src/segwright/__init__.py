"""Self-configuring biomedical image segmentation. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from segwright.version import __version__ as __version__

if TYPE_CHECKING:
    from segwright.api.check import check
    from segwright.api.evaluate import evaluate
    from segwright.api.export import export
    from segwright.api.learner import Learner
    from segwright.api.load import load
    from segwright.api.predict import predict
    from segwright.api.pretrain import pretrain
    from segwright.api.suggest import suggest
    from segwright.api.train import train
    from segwright.engine.loop import Plugin
    from segwright.engine.protocols import Stop
    from segwright.engine.terms import Term
    from segwright.errors import InputError
    from segwright.methods.base import Method
    from segwright.volumes.reading import read
    from segwright.volumes.volume import Volume

__all__ = [
    "InputError",
    "Learner",
    "Method",
    "Plugin",
    "Stop",
    "Term",
    "Volume",
    "check",
    "evaluate",
    "export",
    "load",
    "predict",
    "pretrain",
    "read",
    "suggest",
    "train",
]

# Importing torch takes seconds, so each name is imported when it is first used.
_HOMES = {
    "InputError": "errors",
    "Learner": "api.learner",
    "Method": "methods.base",
    "Plugin": "engine.loop",
    "Stop": "engine.protocols",
    "Term": "engine.terms",
    "Volume": "volumes.volume",
    "check": "api.check",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "load": "api.load",
    "predict": "api.predict",
    "pretrain": "api.pretrain",
    "read": "volumes.reading",
    "suggest": "api.suggest",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'segwright' has no attribute {name!r}")
    return getattr(import_module(f"segwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
