"""`segwright export`."""

from pathlib import Path

from typer import Argument, Option

from segwright.cli import options


def export(
    model: Path = Argument(help="A run's folder, a .safetensors file, or an nnU-Net model folder."),
    file: Path = Option(
        ..., "-o", "--output", metavar="FILE", help="Ending in .safetensors, .onnx, or .zip for bioimage.io."
    ),
    checkpoint: str | None = options.CHECKPOINT,
    folds: str = options.FOLDS,
    authors: list[str] | None = Option(None, "--author", metavar="NAME", help="For a .zip. May be repeated."),
    license: str | None = Option(None, metavar="SPDX", help="For a .zip, such as CC-BY-4.0."),
) -> None:
    """Write a model as one file: portable, for ONNX Runtime, or for Fiji, ilastik and QuPath."""
    from segwright.api import export as exporting

    chosen = folds.replace(",", " ").split()
    exporting.export(model, file, checkpoint=checkpoint, folds=chosen, authors=authors or (), license=license)
    print(f"Model: {file}")
