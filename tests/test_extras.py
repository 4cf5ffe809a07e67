"""What needs an extra gives the line that installs it. Only an install without the extra can show that."""

import importlib
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("extra", "package", "words"),
    [
        ("onnx", "onnx", "export methods -o new.onnx"),
        ("onnx", "onnx", "export methods -o new.zip"),
        ("onnx", "onnxruntime", "predict exports/methods.onnx pictures/images -o new"),
        ("dask", "distributed", "predict methods large.tif -o new --scheduler local"),
        ("dicom", "highdicom", "predict methods pictures/images -o new --format dicom-seg"),
        ("demo", "nilearn", "demo"),
        ("napari", "napari", "label pictures/images"),
        ("nd2", "nd2", "predict methods a.nd2 -o new"),
        ("lif", "liffile", "predict methods a.lif -o new"),
        ("czi", "pylibCZIrw", "predict methods a.czi -o new"),
        ("mrc", "mrcfile", "predict methods a.mrc -o new"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(command, tmp_path, monkeypatch, extra, package, words):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "samples" / "kinds-1", tmp_path / "kinds"))
    Path(f"a.{extra}").write_text("an image in a vendor's format")
    result = command(*words.split())
    assert result.status == 2
    assert f'pip install "segwright[{extra}]"' in result.err


@pytest.mark.skipif(find_spec("keras") is not None, reason="keras is installed")
def test_the_keras_adapter_names_its_extra():
    with pytest.raises(ImportError, match=r"pip install 'segwright\[keras\]'"):
        importlib.import_module("segwright.keras")


def test_plain_nifti_and_tiff_need_none_of_the_libraries_that_the_gpu_kit_lacks(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["imagecodecs", "pydicom", "zarr"]))
import numpy, segwright
for path in sys.argv[1:]:
    segwright.Volume.from_spacing(numpy.ones((1, 3, 4, 5), "uint8")).save(path)
    assert segwright.read(path).array.sum() == 60
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.nii", tmp_path / "a.tif"], check=True)
