import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import toy
from hypothesis import settings

import segwright
from segwright.cli.main import main

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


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
