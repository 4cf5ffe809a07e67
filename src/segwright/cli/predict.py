"""`segwright predict`: write masks or a table of results for images."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from segwright.cli.options import Assignments, Chosen, ConfigFile, Device, Folds, read_assignments
from segwright.errors import InputError


def predict(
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
    written = prediction.predict(
        [model, *(ensemble or ())],
        inputs,
        out,
        tta=tta,
        combine=combine,
        repeats=repeats,
        probabilities=probabilities,
        uncertainty=uncertainty,
        confidence=confidence,
        overlays=overlays,
        overwrite=overwrite,
        memory=memory,
        workers=workers,
        scheduler=scheduler,
        start=start,
        step=step,
        config=config,
        settings=read_assignments(assignments),
        checkpoint=checkpoint,
        folds=chosen,
        postprocessing=postprocessing,
        device=device,
    )
    print(
        f"Table: {written[0]}" if [path.suffix for path in written] == [".csv"] else f"{len(written)} mask(s) in {out}"
    )
