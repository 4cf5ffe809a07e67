"""The options that several verbs take, and their way to the Python API."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

Data = Annotated[
    list[Path],
    Argument(help="A folder with images/ and labels/, an nnU-Net data set, or a CSV of cases. Several are merged."),
]
Time = Annotated[
    str | None,
    Option("--time", metavar="TIME", help="The wall clock of the whole command: 60s, 10m, 2h.  [default: 10m]"),
]
Steps = Annotated[int | None, Option(metavar="N", help="A number of steps instead: repeatable on one CPU.")]
Fold = Annotated[
    str, Option(metavar="K|all|cv", help="The fold to hold out. `all` holds out none, and `cv` each in turn.")
]
Task = Annotated[
    str | None,
    Option(
        metavar="T", help="semantic, instances, count, detect, classify or a plug-in.  [default: as the labels show]"
    ),
]
Seed = Annotated[int, Option(metavar="S", help="For the weights, the patches and the augmentation.")]
ConfigFile = Annotated[
    list[Path] | None,
    Option("--config", metavar="FILE", help="Settings as YAML, ours or PyTorch Connectomics'. May be repeated."),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting, over the file's. May be repeated.")
]
Methods = Annotated[
    list[str] | None,
    Option("--with", metavar="METHOD", help="Turn a method on, such as mixup or swa. May be repeated."),
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or cuda:N. Several share the work: cuda:0,1.")]
Chosen = Annotated[str | None, Option(metavar="final|best|latest", help="Which of a run's models.")]
Folds = Annotated[str, Option(metavar="0,1|all", help="The folds to average.  [default: each numbered one]")]
Init = Annotated[
    Path | None, Option(metavar="MODEL", help="A model to start from: a run, a pre-training run, or nnU-Net's.")
]


def read_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Return the settings that `--set` gives."""
    from segwright.planning.settings import parse_assignments

    return parse_assignments(assignments or ())


def call_with_options(function: Callable[..., Any], context: Context, **arguments: Any) -> Any:
    """Call a function with those arguments, and with the verb's options that are named like its other parameters."""
    parameters = inspect.signature(function).parameters
    options = {name: value for name, value in context.params.items() if name in parameters and value is not None}
    return function(**options | arguments)
