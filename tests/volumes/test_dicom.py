"""What a DICOM file states of its frames' places and values."""

import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.encaps import encapsulate
from stores import dicom_file

from segwright import InputError, read
from segwright.volumes.formats.dicom import read_patient_id

AXIAL = [1, 0, 0, 0, 1, 0]
PIXELS = np.random.default_rng(0).integers(0, 2000, (6, 8)).astype(np.uint16)
ENHANCED_MR = "1.2.840.10008.5.1.4.1.1.4.1"


def item(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def frames(values):
    return (np.array(values)[:, None, None] * np.ones((6, 8))).astype(np.int16)


def enhanced(path, values, heights, extras=None, **fields):
    shared = item(
        PixelMeasuresSequence=[item(PixelSpacing=[2, 0.5], SliceThickness=1)],
        PlaneOrientationSequence=[item(ImageOrientationPatient=AXIAL)],
    )
    each = [
        item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, height])], **extra)
        for height, extra in zip(heights, extras or [{}] * len(heights), strict=True)
    ]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": each}
    return dicom_file(path, frames(values), ENHANCED_MR, **groups, **fields)


def axial_slice(path, value, height, **fields):
    place = {"ImagePositionPatient": [0, 0, height], "ImageOrientationPatient": AXIAL, "PixelSpacing": [1, 1]}
    return dicom_file(path, frames([value])[0], **{"SeriesInstanceUID": "1.2.3"} | place | fields)


def heights_of(volume):
    return [(volume.affine @ [0, 0, index, 1])[2] for index in range(volume.shape[2])]


@pytest.mark.parametrize(
    ("stored", "expected"), [([19, 16, 13, 10], [19, 16, 13, 10]), ([10, 16, 13, 19], [10, 13, 16, 19])]
)
def test_each_frame_lies_at_its_own_position(tmp_path, stored, expected):
    volume = read(enhanced(tmp_path / "a.dcm", stored, stored))
    assert volume.array[0, 0, 0].tolist() == heights_of(volume) == expected
    assert volume.spacing == (0.5, 2, 3)


def test_each_frame_has_its_own_rescale(tmp_path):
    extras = [{"PixelValueTransformationSequence": [item(RescaleSlope=s, RescaleIntercept=-3)]} for s in (1, 0.5, 4)]
    assert read(enhanced(tmp_path / "a.dcm", [10] * 3, [0, 1, 2], extras)).array[0, 0, 0].tolist() == [7, 2, 37]


def test_a_scan_that_is_split_over_enhanced_files_is_one_volume(tmp_path):
    enhanced(tmp_path / "a.dcm", [4, 6], [4, 6], SeriesInstanceUID="1.2")
    enhanced(tmp_path / "b.dcm", [0, 2], [0, 2], SeriesInstanceUID="1.2")
    assert read(tmp_path).array[0, 0, 0].tolist() == [0, 2, 4, 6]


def test_echoes_are_channels_by_rising_echo_time(tmp_path):
    extras = [{"MREchoSequence": [item(EffectiveEchoTime=time)]} for time in (10.0, 10.0, 5.0, 5.0)]
    paths = [enhanced(tmp_path / "a.dcm", [3, 4, 1, 2], [0, 3, 0, 3], extras), tmp_path / "series"]
    for value, height, time in ((3, 0, 10), (4, 3, 10), (1, 0, 5), (2, 3, 5)):
        axial_slice(paths[1] / f"{-value}.dcm", value, height, EchoTime=time)
    for path in paths:
        assert read(path).array[:, 0, 0].tolist() == [[1, 2], [3, 4]]
    (paths[1] / "-4.dcm").unlink()
    with pytest.raises(InputError, match="same slices"):
        read(paths[1])


@pytest.mark.parametrize(("heights", "message"), [([0, 3, 0, 3], "time points"), ([0, 3, 6, 12], "not evenly")])
def test_frames_that_are_no_even_stack_are_refused(tmp_path, heights, message):
    with pytest.raises(InputError, match=message):
        read(enhanced(tmp_path / "a.dcm", range(4), heights))


def test_localisers_a_dose_and_exact_copies_beside_a_series_are_passed_over(tmp_path, caplog):
    for index in range(3):
        axial_slice(tmp_path / f"ct{index}.dcm", index, index, PatientID="P7 ")
        scout = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "SeriesInstanceUID": "1.2.4"}
        axial_slice(tmp_path / f"scout{index}.dcm", 9, 10 * index, **scout)
    dicom_file(tmp_path / "dose.dcm", frames([1, 2]), Modality="RTDOSE")
    shutil.copy(tmp_path / "ct1.dcm", tmp_path / "ct1 (copy).dcm")
    assert read(tmp_path).array[0, 0, 0].tolist() == [0, 1, 2]
    assert "scout0.dcm" in caplog.text
    assert (read_patient_id(tmp_path), read_patient_id(tmp_path / "dose.dcm")) == ("P7", None)


@pytest.mark.parametrize("kept", [150, 400, -10])
def test_an_end_slice_that_is_cut_short_is_named(tmp_path, kept):
    paths = [axial_slice(tmp_path / f"{index}.dcm", index, index) for index in range(3)]
    paths[-1].write_bytes(paths[-1].read_bytes()[:kept])
    with pytest.raises(InputError, match=r"2\.dcm"):
        _ = read(tmp_path).array


@pytest.mark.parametrize("offsets", [[0, -2.5, -5], [7, 4.5, 2]])
def test_a_dose_lies_at_its_offsets_and_is_in_gray(tmp_path, offsets):
    place = {"ImagePositionPatient": [0, 0, 7], "ImageOrientationPatient": AXIAL, "PixelSpacing": [1, 1]}
    dose = {"GridFrameOffsetVector": offsets, "DoseGridScaling": 0.25}
    volume = read(dicom_file(tmp_path / "a.dcm", frames([4, 8, 12]), **place, **dose))
    assert (heights_of(volume), volume.array[0, 0, 0].tolist()) == ([7, 4.5, 2], [1, 2, 3])


def test_a_spect_volume_is_placed_by_its_detector(tmp_path):
    detector = item(ImagePositionPatient=[0, 0, 7], ImageOrientationPatient=AXIAL)
    fields = {"Modality": "NM", "FrameIncrementPointer": 0x00540080, "SpacingBetweenSlices": -4, "PixelSpacing": [4, 4]}
    volume = read(dicom_file(tmp_path / "a.dcm", frames([1, 2, 3]), DetectorInformationSequence=[detector], **fields))
    assert heights_of(volume) == [7, 3, -1]


def region(delta, unit=3):
    units = {"PhysicalUnitsXDirection": unit, "PhysicalUnitsYDirection": 3}
    return item(RegionSpatialFormat=1 if unit == 3 else 2, PhysicalDeltaX=delta, PhysicalDeltaY=2 * delta, **units)


@pytest.mark.parametrize(
    ("fields", "unit", "spacing"),
    [
        ({"PixelSpacing": [0.2, 0.1], "ImagerPixelSpacing": [0.4, 0.4]}, "mm", (0.1, 0.2)),
        ({"PixelSpacing": [0, 0], "ImagerPixelSpacing": [0.4, 0.3]}, "mm", (0.3, 0.4)),
        ({"NominalScannedPixelSpacing": [0.2, 0.1]}, "mm", (0.1, 0.2)),
        ({"SequenceOfUltrasoundRegions": [region(0.01), region(0.5, unit=4)]}, "mm", (0.1, 0.2)),
        ({"SequenceOfUltrasoundRegions": [region(0.01), region(0.02)]}, "voxel", (1, 1)),
        ({"PixelAspectRatio": [4, 2]}, "voxel", (1, 2)),
        ({"SliceThickness": 5}, "voxel", (1, 1)),
    ],
)
def test_a_pixel_has_the_size_that_the_file_states(tmp_path, fields, unit, spacing):
    volume = read(dicom_file(tmp_path / "a.dcm", PIXELS, **fields))
    assert volume.unit == unit
    assert volume.spacing[:2] == pytest.approx(spacing)


@pytest.mark.parametrize(
    ("fields", "word"), [({"FrameTime": 40, "FrameIncrementPointer": 0x00181063}, "movie"), ({}, "no distance")]
)
def test_no_depth_is_invented_for_frames(tmp_path, caplog, fields, word):
    assert read(dicom_file(tmp_path / "a.dcm", frames([1, 2]), PixelSpacing=[0.5, 0.5], **fields)).unit == "voxel"
    assert word in caplog.text


def test_slices_without_a_position_follow_their_locations(tmp_path):
    for number, location in enumerate([0, 6, 3]):
        fields = {"InstanceNumber": number, "SliceLocation": location, "SliceThickness": 1, "PixelSpacing": [1, 1]}
        dicom_file(tmp_path / f"{number}.dcm", frames([location])[0], **fields)
    assert (read(tmp_path).array[0, 0, 0].tolist(), read(tmp_path).spacing) == ([0, 3, 6], (1, 1, 3))


def test_two_radiographs_and_a_mosaic_are_no_volumes(tmp_path):
    for number in (1, 2):
        dicom_file(tmp_path / "views" / f"{number}.dcm", PIXELS, Modality="DX", InstanceNumber=number)
    with pytest.raises(InputError, match="separate pictures"):
        read(tmp_path / "views")
    with pytest.raises(InputError, match=r"mosaic.*dcm2niix"):
        read(dicom_file(tmp_path / "a.dcm", PIXELS, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"]))


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
@pytest.mark.parametrize(
    "fields",
    [
        {"PhotometricInterpretation": "MONOCHROME1"},
        {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 14, "HighBit": 13},
        {"PhotometricInterpretation": "MONOCHROME1", "RescaleSlope": 2, "RescaleIntercept": -7},
        {"BitsStored": 10, "HighBit": 9},
        {"BitsStored": 12, "HighBit": 15},
        {"RescaleSlope": 0, "RescaleIntercept": -1024},
    ],
)
def test_values_are_those_that_itk_reads(tmp_path, dtype, fields):
    path = dicom_file(tmp_path / "a.dcm", PIXELS.astype(dtype), **fields)
    np.testing.assert_array_equal(read(path).array[0].T, sitk.GetArrayFromImage(sitk.ReadImage(path)))


def test_values_that_are_stored_in_the_high_bits_are_shifted_down(tmp_path):
    path = dicom_file(tmp_path / "a.dcm", PIXELS << 4, BitsStored=12, HighBit=15)
    np.testing.assert_array_equal(read(path).array[0, ..., 0].T, PIXELS)


def test_a_modality_lut_is_applied(tmp_path):
    table = item()
    table.add_new("LUTDescriptor", "US", [3, 1, 16])
    table.add_new("LUTData", "US", [100, 400, 900])
    path = dicom_file(tmp_path / "a.dcm", np.array([[0, 1, 2, 3, 4]], np.uint16), ModalityLUTSequence=[table])
    assert read(path).array.ravel().tolist() == [100, 100, 400, 900, 900]


@pytest.mark.parametrize(("padding", "expected"), [(4095, 5), (2, 2)])
def test_padding_is_never_brighter_than_the_image(tmp_path, padding, expected):
    path = dicom_file(tmp_path / "a.dcm", np.array([[padding, 5, 9]], np.uint16))
    dataset = pydicom.dcmread(path)
    dataset.add_new("PixelPaddingValue", "US", padding)
    dataset.save_as(path)
    assert read(path).array.ravel().tolist() == [expected, 5, 9]


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_lossless_jpeg_from_another_encoder_gives_signed_values_back(tmp_path, compressor):
    values = np.random.default_rng(0).integers(-1000, 3000, (64, 64)).astype(np.int16)
    sitk.WriteImage(sitk.GetImageFromArray(values), tmp_path / "a.dcm", useCompression=True, compressor=compressor)
    assert pydicom.dcmread(tmp_path / "a.dcm").file_meta.TransferSyntaxUID.is_compressed
    np.testing.assert_array_equal(read(tmp_path / "a.dcm").array[0, ..., 0].T, values)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (pydicom.uid.JPEGLosslessSV1, lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16)),
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (pydicom.uid.JPEG2000Lossless, lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k")),
    ],
)
def test_a_compressed_frame_that_is_cut_short_is_refused(tmp_path, syntax, encode):
    pixels = np.random.default_rng(0).integers(0, 3000, (64, 64)).astype(np.uint16)
    dataset = pydicom.dcmread(dicom_file(tmp_path / "a.dcm", pixels))
    dataset.file_meta.TransferSyntaxUID = syntax
    encoded = bytes(encode(pixels))
    for name, frame in (("whole.dcm", encoded), ("cut.dcm", encoded[: len(encoded) // 2])):
        dataset.PixelData = encapsulate([frame])
        dataset.save_as(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / "whole.dcm").array[0, ..., 0].T, pixels)
    with pytest.raises(InputError, match=r"cut\.dcm"):
        _ = read(tmp_path / "cut.dcm").array


@pytest.mark.parametrize("name", ["examples_palette.dcm", "SC_ybr_full_422_uncompressed.dcm", "SC_rgb_jpeg_gdcm.dcm"])
def test_palettes_and_luminance_are_read_as_rgb(name):
    path = pydicom.data.get_testdata_file(name, download=False)
    np.testing.assert_array_equal(read(path).array.T, sitk.GetArrayFromImage(sitk.ReadImage(path)))


def test_pydicom_is_silent_only_while_a_file_is_read(tmp_path):
    with pytest.warns(UserWarning, match="exceeds the maximum length"):
        path = axial_slice(tmp_path / "a.dcm", 7, 0, SeriesDescription="x" * 70)
    script = (
        "import sys, pydicom, segwright\n"
        "assert segwright.read(sys.argv[1]).array.max() == 7\n"
        "print('read', file=sys.stderr)\n"
        "pydicom.dcmread(sys.argv[1]).SeriesDescription\n"
    )
    errors = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stderr
    assert errors.startswith("read\n")
    assert "exceeds the maximum length" in errors
