import os
import sys
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import toy
from hypothesis import settings

import segwright
from segwright.cli.main import main

if (
    "+cpu" in torch.__version__
    and sys.platform == "linux"
    and find_spec("torchvision")
    and "+" not in version("torchvision")
):
    # nnU-Net imports torchvision, whose usual build cannot load its operators beside PyTorch's CPU build. It imports
    # all the same once these two are declared, and the tests use none of them.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

if "PYTEST_XDIST_WORKER" in os.environ:  # with more threads than cores, PyTorch is ten times slower
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("SEGWRIGHT_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip(f"the public data sets are not in {folder}; SEGWRIGHT_SHARED names another place")
    return folder / "data"


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """Six small volumes. Tests must not change them."""
    return toy.volumes(tmp_path_factory.mktemp("toy") / "data")


@pytest.fixture(scope="session")
def toy_run(toy_data):
    """150 steps on `toy_data` with no settings. Tests must not change it."""
    run = toy_data.parent / "run"
    segwright.train(toy_data, run, steps=150, quiet=True)
    return run


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Result(ended.value.code or 0, *capsys.readouterr())

    return run
