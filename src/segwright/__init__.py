"""Self-configuring biomedical image segmentation. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from segwright.engine.protocols import Plugin, Stop
    from segwright.engine.terms import Term
    from segwright.errors import InputError
    from segwright.methods.protocols import Method
    from segwright.tasks.checking import check
    from segwright.tasks.evaluation import evaluate
    from segwright.tasks.exporting import export
    from segwright.tasks.loading import load
    from segwright.tasks.prediction import predict
    from segwright.tasks.pretraining import pretrain
    from segwright.tasks.training import train
    from segwright.volumes.formats import read
    from segwright.volumes.volume import Volume

__version__ = "0.2.0"
__all__ = [
    "InputError",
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
    "train",
]

# Importing torch takes seconds, so each name is imported when it is first used.
_HOMES = {
    "InputError": "errors",
    "Method": "methods.protocols",
    "Plugin": "engine.protocols",
    "Stop": "engine.protocols",
    "Term": "engine.terms",
    "Volume": "volumes.volume",
    "check": "tasks.checking",
    "evaluate": "tasks.evaluation",
    "export": "tasks.exporting",
    "load": "tasks.loading",
    "predict": "tasks.prediction",
    "pretrain": "tasks.pretraining",
    "read": "volumes.formats",
    "train": "tasks.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'segwright' has no attribute {name!r}")
    return getattr(import_module(f"segwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
