"""Input past a limit is refused quickly and in little memory. Nothing needs fork, a main guard or a UTF-8 locale."""

import gzip
import json
import os
import struct
import subprocess
import sys
import zlib

import h5py
import nibabel as nib
import numpy as np
import pytest
import tifffile
import toy
import zarr

import segwright

pytestmark = pytest.mark.integration

CAPPED = """
import json, resource, sys, psutil, segwright, segwright.api.train, h5py, zarr, SimpleITK
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for data, options in json.loads(sys.argv[1]):
    try:
        segwright.train(data, data + "/run", steps=1, quiet=True, **options)
    except segwright.InputError as error:
        print("refused:", repr(str(error)))
"""


def nifti(path, shape):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    header["vox_offset"] = 352
    data = header.binaryblock + bytes(1000)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def png(path, side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIB4x", side, side, 8)) + chunk(b"IDAT"))


def hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("a", (50000,) * 3, "u1", chunks=True)


def tiff(path):
    tifffile.imwrite(path, np.zeros((4, 4), np.uint8), metadata=None)
    with tifffile.TiffFile(path, mode="r+b") as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[name].overwrite(200000)


HEADERS = {
    "a.nii": (lambda path: nifti(path, (30000,) * 3), "30000 x 30000 x 30000 voxels in 1 channel(s), and the limit"),
    "b.nii.gz": (lambda path: nifti(path, (600,) * 3), "cannot hold them"),
    "c.nii": (lambda path: nifti(path, (2, 2, 2, 30000)), "30,000 channels, and the limit is 4096"),
    "d.png": (lambda path: png(path, 200000), "cannot hold them"),
    "e.h5": (hdf5, "cannot hold them"),
    "f.zarr": (lambda path: zarr.create_array(path, shape=(50000,) * 3, dtype="u1"), "cannot hold them"),
    "g.nrrd": (
        lambda p: p.write_text(
            "NRRD0004\ntype: float\ndimension: 3\nsizes: 9000 9000 9000\nendian: little\nencoding: raw\n\n0"
        ),
        "g.nrrd: declares 9000",
    ),
    "h.mha": (
        lambda p: p.write_text(
            "NDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
        ),
        "the limit",
    ),
    "i.tif": (tiff, "cannot hold them"),
}
CONFIGS = {
    "patch: " + "[" * 5000: "16 levels of nesting",
    "a: &a [1, 1]\n"
    + "".join(f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)): "50,000 values",
    "patch: &a [*a]": "50,000 values",
    "#" * 300_000: "the limit is 200,000",
    "patch: 4096\nbatch: 4096": "Set a smaller patch",
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and time are Linux's")
def test_input_past_a_limit_is_refused_under_a_cap(tmp_path):
    trials, expected = [], []
    for name, (write, words) in HEADERS.items():
        for folder in ("images", "labels"):
            (tmp_path / name[0] / folder).mkdir(parents=True)
            write(tmp_path / name[0] / folder / name)
        trials.append((str(tmp_path / name[0]), {"settings": {"chunks.enabled": False}}))
        expected.append(words)
    data = toy.pictures(tmp_path / "data")
    for index, (text, words) in enumerate(CONFIGS.items()):
        (tmp_path / f"{index}.yaml").write_text(text)
        trials.append((str(data), {"config": str(tmp_path / f"{index}.yaml")}))
        expected.append(words)
    (toy.pictures(tmp_path / "deep") / "dataset.json").write_text("[" * 10**6)
    trials.append((str(tmp_path / "deep"), {}))
    ended = subprocess.run(
        [sys.executable, "-c", CAPPED, json.dumps(trials)], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 0, ended.stderr
    lines = [line for line in ended.stdout.splitlines() if line.startswith("refused")]
    for line, words in zip(lines, [*expected, "nested too deeply"], strict=True):
        assert words in line


def test_a_plain_script_works_without_fork_or_a_default_encoding(tmp_path):
    data = toy.pictures(tmp_path / "données 細胞")
    toy.describe(data, labels={"Zellkern µ 核": 255})
    (tmp_path / "script.py").write_text(
        "import multiprocessing, os, signal, sys, warnings\n"
        "import segwright, torch\n"
        "warnings.filterwarnings('error', category=EncodingWarning, module='segwright')\n"
        "multiprocessing.set_start_method('spawn')\n"
        "for module, name in ((os, 'fork'), (os, 'sched_getaffinity'), (signal, 'SIGHUP'), (signal, 'SIGKILL')):\n"
        "    vars(module).pop(name, None)\n"
        "print('began')\n"
        "from segwright.cli.main import main\n"
        "model = segwright.train(sys.argv[1], sys.argv[1] + '/run', steps=2)\n"
        "model.predict(sys.argv[1] + '/images/case0.png').save(sys.argv[1] + '/out/case0.png')\n"
        "main(['evaluate', sys.argv[1] + '/out', sys.argv[1]])\n"
    )
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1"}
    ended = subprocess.run(
        [sys.executable, tmp_path / "script.py", data], capture_output=True, env=environment, check=False
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count(b"began") == 1
    assert b"Zellkern \xb5 \\u6838" in ended.stdout


@pytest.mark.parametrize("device", ["mps", "auto"])
def test_apples_device_gives_one_line_and_then_the_cpu(toy_run, caplog, monkeypatch, device):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    assert segwright.load(toy_run, device=device).device.type == "cpu"
    assert ["Apple" in message and "CPU" in message for message in caplog.messages] == [True]
