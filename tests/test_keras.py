"""With real Keras and TensorFlow, in a process of their own: they take long to load, and hold much memory."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration


@pytest.mark.skipif(not (find_spec("keras") and find_spec("tensorflow")), reason="needs Keras and TensorFlow")
def test_the_adapter():
    checks = Path(__file__).with_name("keras_checks.py")
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout[-6000:] + ran.stderr[-2000:]
