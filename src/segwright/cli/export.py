"""`segwright export`: write a model as one file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from segwright.cli.options import Chosen, Folds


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
