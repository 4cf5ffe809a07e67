"""The arguments that several verbs take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
    Option(metavar="T", help="semantic, instances, count, detect or classify.  [default: as the labels show]"),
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
