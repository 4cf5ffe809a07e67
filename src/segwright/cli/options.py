"""The options that several verbs take, and what is done with them."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from segwright.errors import InputError

if TYPE_CHECKING:
    from segwright.runs.job import Job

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
        metavar="T",
        help="semantic, instances, count, detect, classify or a plug-in.  [default: as the labels show]",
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


def make_job(context: Context, data: Path | list[Path], settings: dict[str, Any] | None = None) -> "Job":
    """Return the job that a verb's options describe. Its budget counts from the start of the process."""
    from segwright.runs.job import Job

    names = ("duration", "steps", "fold", "task", "seed", "methods", "config", "init", "device")
    options = {name: context.params[name] for name in names if context.params.get(name) is not None}
    if context.command.name == "pretrain":  # its config lists its data, and has settings of its own kind
        del options["config"]
    return Job.create(data, settings=settings, began=context.obj, **options)


def require_json_file(file: Path | None) -> None:
    """Refuse a file that must not be written, before the work begins."""
    from segwright.predictions.placement import require_safe_file

    if file is None:
        return
    if file.suffix.lower() == ".csv":
        raise InputError(f"--json {file}: is named like a part of the data. Give a name such as scores.json.")
    require_safe_file(file)


def write_json_file(file: Path | None, data: object) -> None:
    """Write the data to the file, if one was given."""
    from segwright.storage.origins import Origin, write_recorded_text

    if file:
        write_recorded_text(file, json.dumps(data, indent=1) + "\n", Origin())
