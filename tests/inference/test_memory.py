import re
import subprocess
import sys

import numpy as np
import oracle
import pytest
import toy

import segwright
from segwright.inference.memory import parse_size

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
    limited, free = predict(*common, tmp_path / "limited", "--memory", least), predict(*common, tmp_path / "free")
    assert limited[0] == free[0] == 0
    assert limited[2] < parse_size(least) < free[2]
    assert sorted(path.name for path in (tmp_path / "limited").iterdir()) == ["a.nii.gz", "b.nii.gz"]
    masks = [segwright.read(tmp_path / out / "b.nii.gz").array for out in ("limited", "free")]
    assert len(np.unique(masks[0])) > 5
    np.testing.assert_array_equal(*masks)
