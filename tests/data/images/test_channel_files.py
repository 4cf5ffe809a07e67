"""Channel files are matched by the words of their names, and no folder of images is passed over in silence."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segwright
from segwright.data.case import Case
from segwright.data.images.channel_files import find_common_file_names, order_channel_files, order_files_of_cases
from segwright.data.layouts.inputs import group_inputs
from segwright.data.layouts.mask_detection import looks_like_mask
from segwright.errors import Faults, InputError

NOISE = np.random.default_rng(0).integers(0, 255, (16, 16), np.uint8)


def pictures(root, *names, values=NOISE):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(root / name)


@pytest.mark.parametrize(
    ("files", "names", "order"),
    [
        ("T1c.nii.gz FLAIR.nii.gz", "FLAIR T1c", [1, 0]),
        ("G0_flair.nii G0_t1c.nii", "FLAIR T1c", [0, 1]),
        ("A1_w1AF488.tif A1_w2DAPI.tif", "DAPI AF488", [1, 0]),
        ("T1c/a.nii FLAIR/a.nii", "FLAIR T1c", [1, 0]),
        ("a.h5/gfp a.h5/dapi", "DAPI GFP", [1, 0]),
        ("a_T2_FLAIR.nii a_T2.nii", "T2 FLAIR", [1, 0]),
        ("PET_CT_1_PET.nii PET_CT_1_CT.nii", "CT PET", [1, 0]),
        ("a_t1c.nii a_t2.nii a_t1.nii", "T1 T1c T2", [2, 0, 1]),
        ("a_AF488.tif a_Hoechst.tif", "DAPI AF488", [1, 0]),
        ("a_mprage.nii a_T1_post.nii", "T1 T1c", [0, 1]),
        ("T1c_0000.nii FLAIR_0001.nii", "FLAIR T1c", [0, 1]),
        ("a_ch2.tif a_ch1.tif", "ch1 ch2", [0, 1]),
        ("a_1.tif a_0.tif", "0 1", [0, 1]),
    ],
)
def test_files_are_put_in_the_order_of_the_names(files, names, order, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.h5").touch()
    paths = [Path(file) for file in files.split()]
    assert order_channel_files(paths, names.split()) == tuple(paths[index] for index in order)


@pytest.mark.parametrize(("declared", "first"), [((), "flair"), (("T1c", "FLAIR"), "t1c"), (("T1c", "T2f"), "t1c")])
def test_a_swapped_row_follows_the_others_or_the_declared_order(declared, first):
    rows = {"a": ("3_flair", "5_t1c"), "b": ("4_t1c", "6_flair"), "c": ("3_flair", "5_t1c")}
    cases = {
        name: Case(name, tuple(Path(name, f"{f}.nii") for f in row), Path("seg.nii")) for name, row in rows.items()
    }
    ordered = order_files_of_cases(cases, declared).values()
    assert all(case.images[0].stem.endswith(first) for case in ordered)
    assert find_common_file_names(case.images for case in ordered)[0] == first


def test_a_model_of_one_channel_takes_its_file_and_warns_of_another(tmp_path, caplog):
    pictures(tmp_path, "A/t1.png", "B/t1.png", "B/t2.png", "C/t2.png", "D/scan.png")
    cases = group_inputs([tmp_path], 1, Faults(), namings=[["t1"]])
    assert [paths[0].stem for paths in cases.values()] == ["t1", "t1", "t2", "scan"]
    assert f"than the model's t1, but are used anyway: {tmp_path / 'C/t2.png'}." in caplog.text


def test_each_folder_that_is_not_predicted_is_named(tmp_path, caplog):
    pictures(tmp_path, "A/t1.png", "A/later/t1.png", "A/masks/liver.png", "C/2021/a/t1.png", "D/anat/t1.png")
    (tmp_path / "C/loop").symlink_to(tmp_path)
    assert list(group_inputs([tmp_path], 1, Faults())) == ["A"]
    assert ": A/later, C/2021/a, D/anat. " in caplog.text.replace("\\", "/")


def test_folders_of_several_images_are_predicted_from_a_table(tmp_path):
    names = ["day0/a.png", "day0/b.png", "day1/a.png", "day1/b.png"]
    pictures(tmp_path, *names)
    faults = Faults()
    group_inputs([tmp_path], 1, faults)
    with pytest.raises(InputError, match=r"day0, day1.*table"):
        faults.refuse()
    (tmp_path / "cases.csv").write_text("\n".join(["image", *names]))
    assert list(group_inputs([tmp_path], 1, Faults())) == ["day0_a", "day0_b", "day1_a", "day1_b"]


def test_each_fault_is_listed_once(tmp_path):
    pictures(tmp_path, "P0/xray.png", "P1/xray.png")
    pictures(tmp_path, "P0/seg.png", "P0/seg_b.png", "P1/seg.png", "P1/seg_b.png", values=NOISE // 128)
    assert [fault.count("several masks") for fault in segwright.check(tmp_path)["faults"]] == [1, 1]


def test_dim_noise_is_no_mask(tmp_path):
    pictures(tmp_path, "noise.png", values=10 + NOISE % 9)
    pictures(tmp_path, "bands.png", values=np.repeat(np.arange(16, dtype=np.uint8) // 2, 16).reshape(16, 16))
    assert not looks_like_mask(tmp_path / "noise.png")
    assert looks_like_mask(tmp_path / "bands.png")
