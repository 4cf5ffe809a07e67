"""Find the public data sets and nnU-Net models that the benchmarks and some tests use.

They lie in the folder that the environment variable SEGWRIGHT_DATA names, by default ../shared/data beside the
repository. docs/reference/public-data.md says where each comes from.
"""

import os
from pathlib import Path

PAGE = "docs/reference/public-data.md"
SEGMENTATION_SETS = (
    "abdomen-totalseg",
    "cells-dense",
    "ct-openkbp",
    "cxr-lungs",
    "em-isbi2012",
    "em-medulla-fibsem",
    "em-vnc-mito",
    "endo-kvasir",
    "fundus-chase",
    "hippocampus",
    "mr-acdc",
    "mr-atrium",
    "mr-brats",
    "nuclei-dsb2018",
    "path-monuseg",
    "path-nuinsseg",
    "us-busi",
)
IMAGE_SETS = (*SEGMENTATION_SETS, "blood-bccd", "cells-mbm")
ALL_SETS = (*IMAGE_SETS, "text-pubmedqa", "formats")


class MissingData(SystemExit):
    """A data set or a model is absent. It ends a benchmark with its message, and without a traceback."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} does not exist. Set SEGWRIGHT_DATA to the folder of the public data sets. "
            f"{PAGE} says how to build it."
        )


def data_folder() -> Path:
    """Return the folder of the public data sets, which may not exist."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    return Path(os.environ.get("SEGWRIGHT_DATA") or default).expanduser().resolve()


def public_set(name: str) -> Path:
    """Return the folder of one public data set, or raise `MissingData`."""
    folder = data_folder() / name
    if not folder.is_dir():
        raise MissingData(folder)
    return folder


def nnunet_model(name: str) -> Path:
    """Return an nnU-Net model folder from `models/`, inside the data folder or beside it, or raise `MissingData`."""
    inside = data_folder() / "models" / name
    beside = data_folder().parent / "models" / name
    for folder in (inside, beside):
        if folder.is_dir():
            return folder
    raise MissingData(inside)
