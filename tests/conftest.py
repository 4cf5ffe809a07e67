import locale
import os
import runpy
import signal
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

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with it ignored

_LOCALE = locale.setlocale(locale.LC_CTYPE)

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    locale.setlocale(locale.LC_CTYPE, _LOCALE)  # a native library resets it, and with it the default encoding
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


class PublicData:
    """The public data sets, found as the benchmarks find them. A test that asks for an absent one is skipped."""

    def __init__(self):
        self._module = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "data.py"))

    def __truediv__(self, path):
        name, *rest = Path(path).parts
        return self._find("public_set", name).joinpath(*rest)

    def nnunet_model(self, name):
        return self._find("nnunet_model", name)

    def _find(self, function, name):
        try:
            return self._module[function](name)
        except self._module["MissingData"] as missing:
            pytest.skip(str(missing))


@pytest.fixture(scope="session")
def shared():
    return PublicData()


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


@pytest.fixture(scope="session")
def cell_run(tmp_path_factory):
    """A 2D model of separate objects, beside its `data`. Tests must not change them."""
    data = toy.cell_pictures(tmp_path_factory.mktemp("cells") / "data")
    segwright.train(data, data.parent / "run", steps=120, settings=toy.TINY | {"patch": 32, "batch": 4}, quiet=True)
    return data.parent / "run"


@pytest.fixture(scope="session")
def neuron_run(tmp_path_factory):
    """A 3D model of objects that fill the volume, beside its `data`. Tests must not change them."""
    data = tmp_path_factory.mktemp("neurons") / "data"
    for folder, array in zip(("images", "labels"), toy.neurons((32, 40, 60), 0), strict=True):
        (data / folder).mkdir(parents=True)
        segwright.Volume.from_spacing(array[None]).save(data / folder / "a.h5")
    segwright.train(data, data.parent / "run", steps=100, settings=toy.TINY, quiet=True)
    return data.parent / "run"


def _trained(tmp_path_factory, make, steps, **settings):
    data = make(tmp_path_factory.mktemp(make.__name__) / "data")
    segwright.train(
        data, data.parent / "run", steps=steps, settings={"network.widths": [8, 16, 32], **settings}, quiet=True
    )
    return data.parent / "run"


@pytest.fixture(scope="session")
def count_run(tmp_path_factory):
    """This and the next two lie beside their `data`. Tests must not change them."""
    return _trained(tmp_path_factory, toy.dot_pictures, 150, patch=32)


@pytest.fixture(scope="session")
def detect_run(tmp_path_factory):
    return _trained(tmp_path_factory, toy.box_pictures, 250, patch=32, batch=6)


@pytest.fixture(scope="session")
def classify_run(tmp_path_factory):
    return _trained(tmp_path_factory, toy.class_folders, 50, batch=8)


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
