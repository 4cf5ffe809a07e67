import gc
import locale
import os
import runpy
import shutil
import signal
import sys
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import toy
from filelock import FileLock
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

if not os.environ.get("SEGWRIGHT_HUB"):  # no test may depend on the network, or on what was downloaded earlier
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(__file__).parent / "no-such-cache")}

os.fsync = lambda _: None  # it guards against a power cut, which no test makes

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with it ignored

_LOCALE = locale.setlocale(locale.LC_CTYPE)
_THREE_LEVELS = {"network.widths": [8, 16, 32]}

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from searching the oracles' modules again and again: they live to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    locale.setlocale(locale.LC_CTYPE, _LOCALE)  # a native library resets it, and with it the default encoding
    if item.get_closest_marker("stand_in") and item.config.option.markexpr != "stand_in":
        pytest.skip("the stand-in device cannot be removed from a process again: run make test-stand-in")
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
def make_once(tmp_path_factory):
    """Return a function that has `make(path)` write the folder of that name once for all of xdist's workers."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def make_folder(name, make):
        path = root / name
        done = root / f"{name.replace('/', '-')}.done"
        with FileLock(done.with_suffix(".lock")):
            if not done.exists():
                shutil.rmtree(path, ignore_errors=True)  # another worker may have failed half-way
                make(path)
                done.touch()
        return path

    return make_folder


@pytest.fixture(scope="session")
def train_once(make_once):
    """Return a function that gives a run, beside its `data`, which all workers share. Tests must change neither."""

    def train(name, make_data, steps, settings=None):
        data = make_once(f"{name}/data", make_data)
        return make_once(
            f"{name}/run", lambda run: segwright.train(data, run, steps=steps, settings=settings, quiet=True)
        )

    return train


@pytest.fixture(scope="session")
def toy_data(make_once):
    """Six small volumes. Tests must not change them."""
    return make_once("toy/data", toy.volumes)


@pytest.fixture(scope="session")
def toy_run(train_once):
    """A run on `toy_data` with no settings."""
    return train_once("toy", toy.volumes, toy.RUN_STEPS)


@pytest.fixture(scope="session")
def cell_run(train_once):
    """A 2D model of separate objects."""
    return train_once("cells", toy.cell_pictures, 120, toy.TINY | {"patch": 32, "batch": 4})


@pytest.fixture(scope="session")
def neuron_run(train_once):
    """A 3D model of objects that fill the volume."""

    def write_volume(data):
        for folder, array in zip(("images", "labels"), toy.neurons((32, 40, 60), 0), strict=True):
            (data / folder).mkdir(parents=True)
            segwright.Volume.from_spacing(array[None]).save(data / folder / "a.h5")

    return train_once("neurons", write_volume, 100, toy.TINY)


@pytest.fixture(scope="session")
def count_run(train_once):
    return train_once("dots", toy.dot_pictures, 150, _THREE_LEVELS | {"patch": 32})


@pytest.fixture(scope="session")
def detect_run(train_once):
    return train_once("boxes", toy.box_pictures, 250, _THREE_LEVELS | {"patch": 32, "batch": 6})


@pytest.fixture(scope="session")
def classify_run(train_once):
    return train_once("classes", toy.class_folders, 50, _THREE_LEVELS | {"batch": 8})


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
