"""Options that several subcommands share, and helpers that pass them to the Python API."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from typer import Argument, Context, Option

from segwright.errors import InputError

DATA = Argument(help="A folder with images/ and labels/, an nnU-Net data set, or a CSV of cases. Several are merged.")
TIME = Option(None, "--time", metavar="TIME", help="The wall clock of the whole command: 60s, 10m, 2h.  [default: 10m]")
STEPS = Option(None, metavar="N", help="A number of steps instead: repeatable on one CPU.")
FOLD = Option("0", metavar="K|all|cv", help="The fold to hold out. `all` holds out none, and `cv` each in turn.")
TASK = Option(
    None, metavar="T", help="semantic, instances, count, detect, classify or a plug-in.  [default: as the labels show]"
)
CHANNELS = Option(None, metavar="DAPI|0,2", help="The channels that the network sees: names, or numbers from 0.")
SEED = Option(0, metavar="S", help="For the weights, the patches and the augmentation.")
CONFIG = Option(
    None, "--config", metavar="FILE", help="Settings as YAML, ours or PyTorch Connectomics'. May be repeated."
)
ASSIGNMENTS = Option(None, "--set", metavar="KEY=VALUE", help="One setting, over the file's. May be repeated.")
METHODS = Option(None, "--with", metavar="METHOD", help="Turn a method on, such as mixup or swa. May be repeated.")
DEVICE = Option("auto", metavar="D", help="auto, cpu, mps, cuda or cuda:N. Several share the work: cuda:0,1.")
CHECKPOINT = Option(None, metavar="final|best|latest", help="Which of a run's models.")
FOLDS = Option("", metavar="0,1|all", help="The folds to average.  [default: each numbered one]")
INIT = Option(None, metavar="MODEL", help="A model to start from: a run, a pre-training run, or nnU-Net's.")


def read_assignments(assignments: list[str] | None, channels: str | None = None) -> dict[str, Any]:
    """Return the settings passed with `--set` and `--channels`."""
    from segwright.planning.settings import parse_assignments

    return parse_assignments(assignments or ()) | ({"channels": channels} if channels else {})


def call_with_options(function: Callable[..., Any], context: Context, **arguments: Any) -> Any:
    """Call `function` with `arguments`, and with the subcommand's options that match its other parameters by name."""
    parameters = inspect.signature(function).parameters
    options = {name: value for name, value in context.params.items() if name in parameters and value is not None}
    return function(**options | arguments)


def make_job(context: Context, **arguments: Any) -> Any:
    """Return the `Job` that a subcommand's options describe. Its budget counts from the start of the process."""
    from segwright.runs.job import Job

    return call_with_options(Job.create, context, began=context.obj, **arguments)


def require_json_file(file: Path | None) -> None:
    """Refuse a `--json` path that must not be written, before the work starts."""
    from segwright.predictions.placement import require_safe_file

    if file and file.suffix.lower() == ".csv":
        raise InputError(f"--json {file}: is named like a part of the data. Give a name such as scores.json.")
    if file:
        require_safe_file(file)


def write_json_file(file: Path | None, data: object) -> None:
    """Write the data to the file of `--json`, if one is given."""
    from segwright.storage.origins import Origin, write_recorded_text

    if file:
        write_recorded_text(file, json.dumps(data, indent=1) + "\n", Origin())
