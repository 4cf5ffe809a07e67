"""A folder of pictures is stacked only if they may be slices."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from scipy.ndimage import gaussian_filter

import segwright
from segwright.data.case import Case
from segwright.data.images.stacks import check_stacks
from segwright.data.labels.scheme import LabelScheme
from segwright.errors import Faults, InputError
from segwright.planning.plan import DataProfile
from segwright.runs.opening import open_data


def write_stack(folder, slices):
    folder.mkdir(parents=True)
    for index, values in enumerate(slices):
        Image.fromarray(values.astype(np.uint8)).save(folder / f"img{index}.png")
    return folder


def write_blobs(root, depth):
    for seed in range(2):
        field = gaussian_filter(np.random.default_rng(seed).normal(size=(4, 128, 128)), (depth, 4, 4))
        write_stack(root / f"images/day{seed}", 128 + 30 * field / field.std())
        write_stack(root / f"labels/day{seed}", field > field.std())


def test_unrelated_pictures_are_refused_unless_the_user_insists_or_a_run_goes_on(tmp_path):
    write_blobs(tmp_path, depth=0)
    with pytest.raises(InputError, match=r"day0: .*unrelated.*spacing"):
        open_data([tmp_path], {}, Faults())
    assert open_data([tmp_path], {"spacing": [5, 1, 1]}, Faults()).dims == 3
    labels = LabelScheme(values=(0, 1), structures=())
    begun = DataProfile(channels=("0",), labels=labels, unit="voxel", assumed_spacing=(1, 1, 1))
    assert open_data([tmp_path], {}, Faults(), resumed=begun).dims == 3


def test_slices_are_stacked_with_a_note(tmp_path):
    write_blobs(tmp_path, depth=1)
    checked = segwright.check(tmp_path)
    assert not checked["faults"]
    assert "each of 2 folder(s) are stacked" in checked["notes"][0]


@pytest.mark.parametrize("name", ["em-isbi2012", "em-vnc-mito", "mr-acdc"])
def test_real_sections_and_thick_slices_pass(shared, name, tmp_path, caplog):
    folder = shared / name / "images"
    if name != "em-isbi2012":
        volume = segwright.read(min(folder.glob("[!.]*"))).in_order("zyx").array[0]
        folder = write_stack(tmp_path / "a", volume / volume.max() * 255)
    assert len(list(folder.glob("*.png"))) > 5
    check_stacks([Case("a", (folder,), tmp_path / "a.tif")], trusted=False)
    assert "Warning" not in caplog.text.title()


def test_a_mask_among_the_slices_of_a_series_is_its_label(tmp_path):
    values = np.random.default_rng(0).integers(0, 999, (4, 8, 8)).astype(np.int16)
    (tmp_path / "P0").mkdir()
    writer = SimpleITK.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index, plane in enumerate(values):
        image = SimpleITK.GetImageFromArray(plane)
        tags = {"0008|0060": "CT", "0020|000e": "1.2.3", "0020|000d": "1.2", "0020|0032": f"0\\0\\{index}"}
        for tag, text in tags.items():
            image.SetMetaData(tag, text)
        writer.SetFileName(str(tmp_path / f"P0/IM{index}.dcm"))
        writer.Execute(image)
    series = segwright.read(tmp_path / "P0")
    nibabel.save(nibabel.Nifti1Image((series.array[0] > 500).astype(np.uint8), series.affine), tmp_path / "P0/seg.nii")
    shutil.copytree(tmp_path / "P0", tmp_path / "P1")
    case = open_data([tmp_path], {}, Faults()).dataset.cases["P1"]
    assert (case.images, case.label) == ((tmp_path / "P1",), tmp_path / "P1/seg.nii")
