"""What NIfTI, Analyze, NRRD and MetaImage headers state, and what a mask takes from them."""

import bz2
import gzip
import zlib

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import stores
from PIL import Image

from segwright import InputError, Volume, read
from segwright.data.images.rules import VERSION_1_RULES
from segwright.volumes.formats import list_source_files

ARRAY = np.random.default_rng(0).integers(0, 200, (4, 5, 6)).astype(np.uint8)
"""With axes (i, j, k)."""
BYTES = ARRAY.tobytes("F")
SIZES = np.diag([0.5, 0.5, 3, 1])
DIRECTIONS = "space directions: (2,0,0) (0,3,0) (0,0,4)"


def nifti(path, *, sform=None, qform=None, **fields):
    image = nib.Nifti1Image(ARRAY, None)
    image.header.set_qform(qform, code=int(qform is not None))
    image.header.set_sform(sform, code=int(sform is not None))
    for name, value in fields.items():
        image.header[name] = value
    nib.save(image, path)
    return path


def nrrd_text(path, *lines, sizes="4 5 6", data=BYTES, encoding="raw"):
    start = ["NRRD0005", "type: uchar", f"dimension: {len(sizes.split())}", f"sizes: {sizes}", f"encoding: {encoding}"]
    path.write_bytes("\n".join([*start, *lines, "", ""]).encode() + data)
    return path


def metaimage_text(path, *lines, data=BYTES, file="LOCAL"):
    start = ["NDims = 3", "DimSize = 4 5 6", "ElementType = MET_UCHAR"]
    path.write_bytes("\n".join([*start, *lines, f"ElementDataFile = {file}", ""]).encode() + data)
    return path


def saved_mask(image, path):
    image.holding(np.ones((1, *image.shape), np.uint8)).save(path)
    mask = read(path)
    np.testing.assert_allclose(mask.affine, image.affine, atol=1e-9)
    assert (mask.unit, mask.placed, mask.shape) == (image.unit, image.placed, image.shape)
    return path


def flipped(content):
    damaged = bytearray(content)
    damaged[-20] ^= 0xFF
    return bytes(damaged)


@pytest.mark.parametrize(
    ("fields", "unit", "spacing", "warns"),
    [
        ({"sform": np.eye(4), "qform": SIZES}, "mm", (0.5, 0.5, 3), True),
        ({"sform": np.eye(4), "pixdim": [1, 0.5, 0.5, 3, 1, 1, 1, 1]}, "mm", (0.5, 0.5, 3), True),
        ({"sform": SIZES, "qform": np.eye(4)}, "mm", (0.5, 0.5, 3), False),
        ({"sform": SIZES, "qform": np.diag([2, 2, 2, 1])}, "mm", (0.5, 0.5, 3), True),
        ({"sform": np.eye(4), "qform": SIZES, "sform_code": 4}, "mm", (1, 1, 1), False),
        ({"sform": np.zeros((4, 4)), "qform": SIZES}, "mm", (0.5, 0.5, 3), False),
        ({"sform": SIZES, "pixdim": [0] * 8}, "mm", (0.5, 0.5, 3), False),
        ({"pixdim": [1, 0.5, 0.5, 0, 1, 1, 1, 1]}, "voxel", (1, 1, 1), True),
        ({"pixdim": [0] * 8}, "voxel", (1, 1, 1), False),
    ],
)
def test_a_nifti_has_the_voxel_size_that_was_set(tmp_path, caplog, fields, unit, spacing, warns):
    image = read(nifti(tmp_path / "a.nii", **fields))
    assert (image.unit, image.spacing, bool(caplog.text)) == (unit, spacing, warns)
    saved_mask(image, tmp_path / "mask.nii")
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii").affine, nib.load(tmp_path / "a.nii").affine)


def test_a_model_of_the_first_release_keeps_to_the_sform(tmp_path):
    image = VERSION_1_RULES.resolve_spacing(read(nifti(tmp_path / "a.nii", sform=np.eye(4), qform=SIZES)), "a.nii")
    assert image.spacing == (1, 1, 1)
    image.save(tmp_path / "mask.nii")
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii").get_qform(), SIZES)


@pytest.mark.parametrize("harm", [flipped, lambda content: content[:-6]])
def test_damaged_compressed_voxels_are_refused(tmp_path, harm):
    plain = nifti(tmp_path / "a.nii", sform=SIZES).read_bytes() + bytes(2**16)
    (tmp_path / "a.nii.gz").write_bytes(harm(gzip.compress(plain, 0)))
    nrrd_text(tmp_path / "a.nrrd", data=harm(gzip.compress(BYTES, 0)), encoding="gzip")
    metaimage_text(tmp_path / "a.mha", "CompressedData = True", data=harm(zlib.compress(BYTES, 0)))
    for name in ("a.nii.gz", "a.nrrd", "a.mha"):
        with pytest.raises(InputError, match=name):
            _ = read(tmp_path / name).array


def test_odd_but_sound_ways_to_store_voxels_are_read(tmp_path):
    plain = nifti(tmp_path / "a.nii").read_bytes() + bytes(2**16)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(plain[:400]) + gzip.compress(plain[400:]) + b"trailer")
    for index in range(6):
        (tmp_path / f"s{index}.raw").write_bytes(b"head" + BYTES[20 * index : 20 * index + 20])
    paths = [
        tmp_path / "a.nii.gz",
        nrrd_text(tmp_path / "a.nrrd", data=BYTES + b"\n"),
        nrrd_text(tmp_path / "b.nrrd", data=bz2.compress(BYTES), encoding="bzip2"),
        nrrd_text(tmp_path / "c.nrrd", data=BYTES.hex().encode(), encoding="hex"),
        nrrd_text(tmp_path / "d.nrrd", data=" ".join(map(str, BYTES)).encode(), encoding="ASCII"),
        nrrd_text(tmp_path / "e.nrrd", "byte skip: 2", "type:=note", data=gzip.compress(b"ab" + BYTES), encoding="gz"),
        nrrd_text(tmp_path / "f.nhdr", "byte skip: -1", "data file: s%d.raw 0 5 1", data=b""),
        nrrd_text(tmp_path / "g.nhdr", "byteskip: 4", "datafile: LIST", *(f"s{i}.raw" for i in range(6)), data=b""),
        metaimage_text(tmp_path / "a.mha", "CompressedData = True", data=zlib.compress(BYTES)),
        metaimage_text(tmp_path / "b.mhd", "HeaderSize = 4", file="s%d.raw 0 5 1", data=b""),
    ]
    for path in paths:
        np.testing.assert_array_equal(read(path).array[0], ARRAY, path.name)
    assert len(list_source_files(paths[-1])) == 7


@pytest.mark.parametrize(
    ("sizes", "lines", "steps"),
    [
        ("4 5 6", ["space: LAS", DIRECTIONS], [-2, 3, 4]),
        ("4 5 6", ["space: RAS", "space directions: (2, 0, 0) (0, 3, 0) (0, 0, 4)"], [2, 3, 4]),
        ("4 5 6", ["space: RAS", DIRECTIONS, 'space units: "cm" "cm" "mm"'], [20, 30, 4]),
        ("4 5 3 2", ["space: RAS", DIRECTIONS + " none"], [2, 3, 4]),
        ("4 5 3 2", ["space: RAST", "space directions: (2,0,0,0) (0,3,0,0) (0,0,4,0) (0,0,0,9)"], [2, 3, 4]),
        ("20 6", ["space: RAS", "space directions: (2,0,0) (0,3,0)", "space origin: (1,2,3)"], [2, 3, 1]),
        ("4 5 6", ["spacings: 2 3 4", 'units: "um" "um" "mm"'], [0.002, 0.003, 4]),
        ("4 5 6", ["axis mins: 0 0 0", "axis maxs: 8 15 20", "centers: cell cell node"], [2, 3, 4]),
        ("4 5 6", ["spacings: nan 2 3"], [2, 3, 1]),
        ("4 5 6", ["spacings: 2 3 nan"], None),
        ("4 5 6", ["spacings: 2 3 0.04", "kinds: space space time"], None),
        ("4 5 6", [], None),
    ],
)
def test_a_nrrd_and_its_mask_have_the_grid_that_it_states(tmp_path, sizes, lines, steps):
    image = read(nrrd_text(tmp_path / "a.nrrd", *lines, sizes=sizes))
    assert image.unit == ("mm" if steps else "voxel")
    assert np.diag(image.affine)[:3] == pytest.approx(steps or [1, 1, 1])
    assert image.array.sum() == ARRAY.sum()
    saved_mask(image, tmp_path / "mask.nrrd")
    saved_mask(image, tmp_path / "Maske é.NHDR")


def test_a_segments_name_keeps_its_accents(tmp_path):
    assert read(nrrd_text(tmp_path / "a.seg.nrrd", "Segment0_Name:=Läsion: 1")).header.segments[0].name == "Läsion: 1"


@pytest.mark.parametrize(
    ("lines", "spacing", "placed"),
    [
        ([], None, False),
        (["ElementSpacing = 2 3 0"], None, False),
        (["ElementSize = 2 3 4"], (2, 3, 4), False),
        (["ElementSpacing = 2 3 4", "DistanceUnits = um", "Offset = 1 2 3"], (0.002, 0.003, 0.004), True),
    ],
)
def test_a_metaimage_and_its_mask_have_only_the_geometry_that_it_states(tmp_path, lines, spacing, placed):
    image = read(metaimage_text(tmp_path / "a.mha", *lines))
    assert (image.unit, image.placed) == ("mm" if spacing else "voxel", placed)
    assert image.spacing == pytest.approx(spacing or (1, 1, 1))
    saved_mask(image, tmp_path / "mask.mha")


def test_a_metaimages_intensity_function_is_applied(tmp_path):
    path = metaimage_text(
        tmp_path / "a.mha", "ElementToIntensityFunctionSlope = 2", "ElementToIntensityFunctionOffset = -5"
    )
    np.testing.assert_array_equal(read(path).array[0], ARRAY * 2.0 - 5)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair, nib.Spm2AnalyzeImage])
def test_a_mask_takes_no_text_or_intent_from_a_nifti_or_analyze_header(tmp_path, kind):
    image = kind(np.stack([ARRAY] * 2, -1), stores.RAS)
    geometry_and_layout = ("magic", "vox_units", "orient", "regular")
    for name in image.header:
        if image.header[name].dtype.kind == "S" and name not in geometry_and_layout:
            image.header[name] = b"Doe"
    if isinstance(image.header, nib.Nifti1Header):
        image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Doe"))
        image.header.set_intent("z score", name="Doe")
        image.header["toffset"] = image.header["slice_duration"] = image.header["pixdim"][4] = 7
    ending = kind.valid_exts[0]
    nib.save(image, tmp_path / f"a{ending}")
    mask = saved_mask(read(tmp_path / f"a{ending}"), tmp_path / f"mask{ending}")
    assert not any(b"Doe" in file.read_bytes() for file in list_source_files(mask))
    header = nib.load(mask).header
    assert [header.get(name, 0) for name in ("intent_code", "toffset", "slice_duration")] == [0, 0, 0]
    assert header["pixdim"][4] == 1


def test_a_mask_takes_no_text_from_nrrd_metaimage_or_dicom(tmp_path):
    place = {"ImagePositionPatient": [1, 2, 3], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
    images = {
        "mask.nrrd": nrrd_text(
            tmp_path / "a.nrrd", "# Doe", "content: Doe", "0010|0010:=Doe", "space: RAS", DIRECTIONS
        ),
        "mask.mha": metaimage_text(tmp_path / "a.mha", "Comment = Doe", "Name = Doe", "Patient = Doe"),
        "mask.nii": stores.dicom_file(tmp_path / "a.dcm", ARRAY[0], PatientName="Doe", PatientID="Doe", **place),
    }
    for name, path in images.items():
        assert b"Doe" not in saved_mask(read(path), tmp_path / name).read_bytes()
    assert nrrd.read_header(str(tmp_path / "mask.nrrd"))["space"] == "right-anterior-superior"


@pytest.mark.parametrize("ending", ["mha", "nrrd", "nii"])
def test_slices_in_a_medical_format_are_stacked_as_pictures_are(tmp_path, ending):
    for folder in ("medical", "pictures"):
        (tmp_path / folder).mkdir()
    for index, plane in enumerate(ARRAY):
        sitk.WriteImage(sitk.GetImageFromArray(plane), tmp_path / f"medical/{index}.{ending}")
        Image.fromarray(plane).save(tmp_path / f"pictures/{index}.png")
    np.testing.assert_array_equal(read(tmp_path / "medical").array, read(tmp_path / "pictures").array)


def test_slices_that_are_named_as_time_points_or_differ_in_scale_are_pointed_out(tmp_path, caplog):
    for index, plane in enumerate(ARRAY):
        Volume.from_spacing(plane[None], (1, 1)).save(tmp_path / f"cell2_t{index}.tif")
    assert read(tmp_path).unit == "voxel"
    assert "time points" in caplog.text
    Volume.from_spacing(ARRAY[:1], (2, 2)).save(tmp_path / "cell2_t4.tif")
    with pytest.raises(InputError, match=r"cell2_t4\.tif has pixels of 2 x 2"):
        read(tmp_path)


def test_nibabel_is_silent_about_pixdim_only_while_a_file_is_read(tmp_path, caplog):
    path = nifti(tmp_path / "a.nii", sform=SIZES, pixdim=[0] * 8)
    read(path).save(tmp_path / "b.nii")
    list_source_files(tmp_path / "b.nii")
    assert "pixdim" not in caplog.text
    nib.load(path)
    assert "pixdim" in caplog.text
