"""The verbs that use a model: `predict` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from segwright.cli.options import Assignments, Chosen, ConfigFile, Device, Folds, call_with_options, read_assignments
from segwright.errors import InputError


def predict(
    context: Context,
    model: Annotated[Path, Argument(help="A run's folder, a .safetensors or .onnx file, or an nnU-Net model folder.")],
    inputs: Annotated[list[Path], Argument(help="Images, folders of them, a CSV of cases, or a list in a .txt file.")],
    out: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks.")],
    tta: Annotated[
        str | None,
        Option(
            metavar="SET", help="none, mirror, 4, 8, 16, or auto, which mirrors where that is quick.  [default: auto]"
        ),
    ] = None,
    combine: Annotated[
        str | None, Option(metavar="mean|min|max", help="How the transforms' probabilities meet.  [default: mean]")
    ] = None,
    repeats: Annotated[int, Option(metavar="R", help="Above 1, Monte-Carlo dropout.")] = 1,
    probabilities: Annotated[bool, Option("--probabilities", help="Also save them, a channel a class.")] = False,
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Also save variance, entropy and mutual information.")
    ] = False,
    confidence: Annotated[
        bool, Option("--confidence", help="Rank the masks to review, in OUT/confidence.csv.")
    ] = False,
    ensemble: Annotated[
        list[Path] | None, Option(metavar="MODEL", help="Another model to average. May be repeated.")
    ] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The most resident memory to use: 800MB, 2GB.")] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Threads that share the blocks, or the cases.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers take the blocks.")
    ] = None,
    start: Annotated[int | None, Option(metavar="I", help="The first case to take, from 0.")] = None,
    step: Annotated[
        int | None, Option(metavar="N", help="Take every Nth case from there, to share them among jobs.")
    ] = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    checkpoint: Chosen = None,
    folds: Folds = "",
    overlays: Annotated[bool, Option("--overlays", help="Also save a picture of each case, in OUT/overlays.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace results of another model or input. Never a file of yours.")
    ] = False,
    postprocessing: Annotated[bool, Option(help="Apply the filters chosen for the model.")] = True,
    device: Device = "auto",
) -> None:
    """Write a mask for each image, on its own grid, or a table of counts, boxes or classes."""
    from segwright.api import predict as prediction

    chosen = folds.replace(",", " ").split()
    stray = [path.name for path in inputs if path.name.isdecimal() and not path.exists()]
    if chosen and stray:
        raise InputError(f"Join the folds with commas: --folds {','.join(chosen + stray)}")
    models = [model, *(ensemble or ())]
    settings = read_assignments(assignments)
    written = call_with_options(prediction.predict, context, model=models, folds=chosen, settings=settings)
    is_table = [path.suffix for path in written] == [".csv"]
    print(f"Table: {written[0]}" if is_table else f"{len(written)} mask(s) in {out}")


def export(
    model: Annotated[Path, Argument(help="A run's folder, a .safetensors file, or an nnU-Net model folder.")],
    file: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="Ending in .safetensors, .onnx, or .zip for bioimage.io.")
    ],
    checkpoint: Chosen = None,
    folds: Folds = "",
    authors: Annotated[
        list[str] | None, Option("--author", metavar="NAME", help="For a .zip. May be repeated.")
    ] = None,
    license: Annotated[str | None, Option(metavar="SPDX", help="For a .zip, such as CC-BY-4.0.")] = None,
) -> None:
    """Write a model as one file: portable, for ONNX Runtime, or for Fiji, ilastik and QuPath."""
    from segwright.api import export as exporting

    chosen = folds.replace(",", " ").split()
    exporting.export(model, file, checkpoint=checkpoint, folds=chosen, authors=authors or (), license=license)
    print(f"Model: {file}")
