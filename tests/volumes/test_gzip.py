import gzip

import nibabel as nib
import numpy as np
import pytest

import segwright

VALUES = np.random.default_rng(0).integers(-999, 999, (9, 7, 5, 2)).astype(">i2")
CONTENT = nib.Nifti1Image(VALUES, np.eye(4), nib.Nifti1Header(endianness=">"), dtype=VALUES.dtype).to_bytes()
WHOLE = gzip.compress(CONTENT)
VALID = {
    "one member": WHOLE,
    "two members": gzip.compress(CONTENT[:700]) + gzip.compress(CONTENT[700:]),
    "bytes after the voxels": gzip.compress(CONTENT + bytes(8)),
    "bytes after the stream": WHOLE + b"other bytes",
}
DAMAGED = {"checksum": WHOLE[:-8] + bytes(4) + WHOLE[-4:], "cut": WHOLE[:-40], "short": gzip.compress(CONTENT[:-20])}


@pytest.mark.parametrize("name", VALID)
def test_any_valid_gzip_stream_is_read(tmp_path, name):
    (tmp_path / "a.nii.gz").write_bytes(VALID[name])
    np.testing.assert_array_equal(segwright.read(tmp_path / "a.nii.gz").array, np.moveaxis(VALUES, -1, 0))


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_gzip_stream_is_refused(tmp_path, name):
    (tmp_path / "a.nii.gz").write_bytes(DAMAGED[name])
    with pytest.raises(segwright.InputError, match=r"a\.nii\.gz"):
        segwright.read(tmp_path / "a.nii.gz").array.sum()
