import re
import subprocess
import sys
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import oracle
import pytest
import tifffile
import toy
from PIL import Image

import segwright
from segwright.inference.memory import parse_size
from segwright.inference.options import MemoryBudget
from segwright.inference.window_planning import largest_window, stretch_patch

pytestmark = pytest.mark.integration

_PEAK = """
import re, sys
from segwright.cli.main import main
try:
    main(sys.argv[1:])
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def predict(*arguments):
    """The exit status, the messages, and the peak that the kernel recorded."""
    done = subprocess.run([sys.executable, "-c", _PEAK, "predict", *arguments], capture_output=True, text=True)
    return done.returncode, done.stderr, 1024 * int(done.stdout.split()[-1])


def test_sizes():
    assert [parse_size(text) for text in ("2GB", " 1.5 g", "800mb", "1GiB")] == [2e9, 1.5e9, 8e8, 2**30]
    for text in ("2", "lots", "-1GB", "2,5GB"):
        with pytest.raises(segwright.InputError, match="800MB or 2GB"):
            parse_size(text)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.slow
def test_the_least_holds_where_thin_slices_become_thick_and_wide(tmp_path):
    own = oracle.configuration(patch_size=[8, 128, 128], spacing=[40.0, 0.4, 0.4])
    image = toy.save(tmp_path / "a.nii", np.tile(oracle.scan((100, 100, 20)), (2, 2, 15)), np.eye(4))
    common = (oracle.model(tmp_path, {"own": own}, mirror=None), image, "-o", tmp_path / "out", "--memory")
    least = re.search(r"would do is (\w+)", predict(*common, "1MB")[1])[1]
    status, _, peak = predict(*common, least)
    assert (status, peak < parse_size(least)) == (0, True)


def test_no_crop_gets_a_wider_window_than_is_budgeted():
    widths = [stretch_patch((size,), (128,), (8,))[0] for size in range(1, 301)]
    plan = SimpleNamespace(patch=(128,), crop=True, wide_windows=False)
    assert [largest_window((size,), plan, (8,))[0] for size in range(1, 301)] == list(np.maximum.accumulate(widths))


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize(
    "kind",
    ["stack.tif", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("nan.nii.gz", "scaled.nii", "colour.jpg"))],
)
def test_the_least_holds_where_decoding_needs_the_most(tmp_path, kind):
    path, flat = tmp_path / kind, kind.endswith("jpg")
    keys = {"normalization_schemes": ["NoNormalization"] * 3, "use_mask_for_norm": [False] * 3} if flat else {}
    own = oracle.configuration(3 - flat, spacing=[40.0] * (3 - flat), **keys)
    reader = {"image_reader_writer": "Tiff3DIO" if kind.endswith("tif") else "NibabelIO"}
    values = np.tile(np.arange(1.0, 301.0), (300, 300, 1))
    if flat:
        Image.new("RGB", (7000, 6000), (9, 99, 199)).save(path)
        own["spacing"], reader["image_reader_writer"] = [200.0, 200.0], "NaturalImage2DIO"
    elif kind.endswith("tif"):
        tifffile.imwrite(path, values, compression="zlib")
    else:
        values[0, 0, 0] = np.nan if kind.startswith("nan") else 0.5
        nib.save(nib.Nifti1Image(values, np.eye(4), dtype=np.int16 if kind.startswith("scaled") else np.float64), path)
    common = (oracle.model(tmp_path, {"own": own}, mirror=None, plans=reader), path, "-o", tmp_path / "out", "--memory")
    least = re.search(r"would do is (\w+)", predict(*common, "1MB")[1])[1]
    status, _, peak = predict(*common, least)
    assert status == 0
    assert 0.5 < peak / parse_size(least) < 1


@pytest.mark.parametrize("overlap", [False, True])
def test_preparing_ahead_changes_no_mask_and_a_failed_write_loses_no_other(
    command, monkeypatch, toy_run, toy_data, tmp_path, overlap
):
    assert command("predict", toy_run, toy_data / "images", "-o", tmp_path / "plain").status == 0
    monkeypatch.setattr(
        "segwright.predictions.command.plan_memory",
        lambda *_: MemoryBudget(overlaps_io=overlap, preprocesses_ahead=True),
    )
    monkeypatch.setattr("segwright.predictions.overwriting.require_replaceable", lambda *_: None)
    (tmp_path / "ahead" / "case2.nii.gz").mkdir(parents=True)
    assert "1 of 6 cases failed" in command("predict", toy_run, toy_data / "images", "-o", tmp_path / "ahead").err
    for name in ("case1.nii.gz", "case3.nii.gz", "case5.nii.gz"):
        np.testing.assert_array_equal(*(segwright.read(tmp_path / out / name).array for out in ("plain", "ahead")))


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.slow
def test_the_least_that_is_named_holds_with_many_classes_and_folds_and_changes_no_voxel(tmp_path):
    labels = {"labels": {"background": 0} | {f"c{value}": value for value in range(1, 200)}}
    own = oracle.configuration(patch_size=[32, 64, 64])
    folder = oracle.model(tmp_path, {"own": own}, folds="01", mirror=None, dataset=labels)
    for name in "ab":
        toy.save(tmp_path / "in" / f"{name}.nii.gz", oracle.scan((130, 120, 44)), np.diag([0.9, 0.9, 2, 1]))
    common = (folder, tmp_path / "in", "-o")

    status, said, _ = predict(*common, tmp_path / "refused", "--memory", "100MB")
    assert (status, (tmp_path / "refused").exists()) == (2, False)
    least = re.search(r"The least that would do is (\w+)", said)[1]
    limited = predict(*common, tmp_path / "limited", "--memory", least)
    free = predict(folder, tmp_path / "in/b.nii.gz", "-o", tmp_path / "free")
    assert limited[0] == free[0] == 0
    assert limited[2] < parse_size(least) < free[2]
    assert sorted(path.name for path in (tmp_path / "limited").glob("[!.]*.gz")) == ["a.nii.gz", "b.nii.gz"]
    masks = [segwright.read(tmp_path / out / "b.nii.gz").array for out in ("limited", "free")]
    assert len(np.unique(masks[0])) > 5
    np.testing.assert_array_equal(*masks)
