"""`segwright predict`."""

from pathlib import Path

from typer import Argument, Context, Option

from segwright.cli import options
from segwright.cli.imports import uncollected_imports
from segwright.errors import InputError


def predict(
    context: Context,
    model: Path = Argument(help="A run's folder, a .safetensors or .onnx file, or an nnU-Net model folder."),
    inputs: list[Path] = Argument(help="Images, folders of them, a CSV of cases, or a list in a .txt file."),
    out: Path = Option(..., "-o", "--output", metavar="OUT", help="The folder for the masks."),
    channels: str | None = options.CHANNELS,
    scale: str | None = Option(None, metavar="X|auto", help="How many times as large things look as in training."),
    link: bool = Option(False, "--link", help="Give one id to objects that overlap in neighbouring slices or frames."),
    format: str | None = Option(
        None, "--format", metavar="F", help="geojson, rois, coco, rtstruct, dicom-seg or nifti-per-class."
    ),
    region: Path | None = Option(None, metavar="FILE", help="A GeoJSON that outlines the part of a slide to predict."),
    tta: str | None = Option(
        None, metavar="SET", help="none, mirror, 4, 8, 16, or auto, which mirrors where that is quick.  [default: auto]"
    ),
    combine: str | None = Option(
        None, metavar="mean|min|max", help="How the transforms' probabilities meet.  [default: mean]"
    ),
    repeats: int = Option(1, metavar="R", help="Above 1, Monte-Carlo dropout."),
    probabilities: bool = Option(False, "--probabilities", help="Also save them, a channel a class."),
    uncertainty: bool = Option(False, "--uncertainty", help="Also save variance, entropy and mutual information."),
    confidence: bool = Option(False, "--confidence", help="Rank the masks to review, in OUT/confidence.csv."),
    ensemble: list[Path] | None = Option(None, metavar="MODEL", help="Another model to average. May be repeated."),
    memory: str | None = Option(None, metavar="SIZE", help="The most resident memory to use: 800MB, 2GB."),
    workers: int | None = Option(None, metavar="N", help="Threads that share the blocks, or the cases."),
    scheduler: str | None = Option(None, metavar="ADDRESS", help="A Dask scheduler, whose workers take the blocks."),
    start: int | None = Option(None, metavar="I", help="The first case to take, from 0."),
    step: int | None = Option(None, metavar="N", help="Take every Nth case from there, to share them among jobs."),
    config: list[Path] | None = options.CONFIG,
    assignments: list[str] | None = options.ASSIGNMENTS,
    checkpoint: str | None = options.CHECKPOINT,
    folds: str = options.FOLDS,
    overlays: bool = Option(False, "--overlays", help="Also save a picture of each case, in OUT/overlays."),
    overwrite: bool = Option(
        False, "--overwrite", help="Replace results of another model or input. Never a file of yours."
    ),
    postprocessing: bool = Option(True, help="Apply the filters chosen for the model."),
    device: str = options.DEVICE,
) -> None:
    """Write a mask for each image, on its own grid, or a table of counts, boxes or classes."""
    with uncollected_imports():
        from segwright.api import predict as prediction

    chosen = folds.replace(",", " ").split()
    stray = [path.name for path in inputs if path.name.isdecimal() and not path.exists()]
    if chosen and stray:
        raise InputError(f"Join the folds with commas: --folds {','.join(chosen + stray)}")
    models = [model, *(ensemble or ())]
    settings = options.read_assignments(assignments)
    written = options.call_with_options(prediction.predict, context, model=models, folds=chosen, settings=settings)
    is_table = [path.suffix for path in written] == [".csv"]
    print(f"Table: {written[0]}" if is_table else f"{len(written)} mask(s) in {out}")
