"""RTSTRUCT and DICOM-SEG, read and written."""

from pathlib import Path

import archives
import highdicom
import numpy as np
import pydicom
import pytest

from segwright import InputError, read
from segwright.volumes.structure_sets import draw_structures, read_structure_set, write_structure_set
from segwright.volumes.structures import NamedStructure

SHAPE = (21, 17, 7)
UNEVEN = [0, 1.5, 3, 4.5, 9.5, 14.5, 19.5]
STRUCTURES = [
    NamedStructure("Rückenmark", "organ", "#0a78c8"),
    NamedStructure("GTV\\1", "lesion", "#ff0000"),
    NamedStructure("empty", "", "#ffffff"),
]
GRIDS = {
    "axial": {},
    "anonymised": {"FrameOfReferenceUID": ""},
    "oblique": {"cosines": archives.OBLIQUE},
    "uneven": {"heights": UNEVEN, "cosines": archives.OBLIQUE},
}


def ragged_masks(grid):
    """Two masks that overlap, full of holes and islands, and an empty one."""
    masks = np.random.default_rng(0).random((3, *SHAPE)) < np.reshape([0.75, 0.3, 0], (3, 1, 1, 1))
    return masks[..., np.unique(grid.header.sources, return_inverse=True)[1]] if grid.header else masks


def write(tmp_path, module, masks=None, **grid):
    slices = archives.series(tmp_path / "ct", np.zeros(SHAPE), **grid)
    volume = read(tmp_path / "ct")
    masks = ragged_masks(volume) if masks is None else masks
    write_structure_set(tmp_path / "a.dcm", module, tmp_path / "ct", volume, STRUCTURES, masks)
    return tmp_path / "a.dcm", slices, volume, masks


@pytest.mark.parametrize("module", ["rtstruct", "dicom_seg"])
@pytest.mark.parametrize("grid", GRIDS)
def test_masks_come_back_exactly(tmp_path, module, grid):
    path, _, volume, masks = write(tmp_path, module, **GRIDS[grid])
    np.testing.assert_array_equal(list(draw_structures(path, [1, 2, 3], volume)), masks)
    structures = list(read_structure_set(path).structures.values())
    assert [each.name for each in structures] == ["Rückenmark", "GTV 1", "empty"]
    assert [(each.kind, each.colour) for each in structures] == [(each.kind, each.colour) for each in STRUCTURES]


@pytest.mark.parametrize("module", ["rtstruct", "dicom_seg"])
def test_an_object_is_new_and_automatic_and_belongs_to_its_patients_study(tmp_path, module):
    path, slices, volume, _ = write(tmp_path, module, np.zeros((3, *SHAPE), bool))
    dataset = pydicom.dcmread(path)
    for keyword in ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert dataset[keyword] == slices[0][keyword]
    assert dataset.SeriesInstanceUID != slices[0].SeriesInstanceUID
    assert slices[0].SeriesInstanceUID in read_structure_set(path).references
    assert {
        each.value for each in dataset.iterall() if each.keyword in ("ROIGenerationAlgorithm", "SegmentAlgorithmType")
    } == {"AUTOMATIC"}
    assert not np.any(list(draw_structures(path, [1, 2, 3], volume)))
    write_structure_set(tmp_path / "b.dcm", module, tmp_path / "ct", volume, STRUCTURES, ragged_masks(volume))
    assert pydicom.dcmread(tmp_path / "b.dcm").SOPInstanceUID != dataset.SOPInstanceUID


def test_highdicom_finds_each_segment_on_its_source_image(tmp_path):
    masks = np.random.default_rng(1).integers(3, size=SHAPE) == np.reshape([1, 2, 3], (3, 1, 1, 1))
    path, slices, _, _ = write(tmp_path, "dicom_seg", masks, cosines=archives.OBLIQUE)
    found = highdicom.seg.segread(path).get_pixels_by_source_instance([each.SOPInstanceUID for each in slices])
    np.testing.assert_array_equal(found.T, masks)


@pytest.mark.parametrize("kind", ["LABELMAP", "FRACTIONAL"])
def test_label_maps_and_fractional_segments_are_read(tmp_path, kind):
    blank = dict.fromkeys(
        ["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"], ""
    )
    slices = archives.series(tmp_path / "ct", np.zeros(SHAPE), **blank)
    values = np.random.default_rng(0).integers(3, size=SHAPE).astype(np.uint8)
    code = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    segments = [highdicom.seg.SegmentDescription(n, f"s{n}", code, code, "MANUAL") for n in (1, 2)]
    pixels = values.T if kind == "LABELMAP" else np.where(values.T[..., None] == [1, 2], 0.6, 0.3)
    identity = (archives.uid(1), 1, archives.uid(2), 1, "a", "b", "1", "1")
    highdicom.seg.Segmentation(slices, pixels, kind, segments, *identity).save_as(tmp_path / "a.dcm")
    assert list(read_structure_set(tmp_path / "a.dcm").structures) == [1, 2]
    np.testing.assert_array_equal(
        list(draw_structures(tmp_path / "a.dcm", [1, 2], read(tmp_path / "ct"))), [values == 1, values == 2]
    )


@pytest.mark.parametrize("grid", ["axial", "oblique"])
def test_contours_fill_the_same_voxels_in_any_order_of_axes(tmp_path, grid):
    slices = archives.series(tmp_path / "ct", np.zeros(SHAPE), **GRIDS[grid])
    outer, hole = ((2, 12), (3, 9), (1, 5)), ((4, 7), (5, 7), (2, 3))
    path = archives.rtstruct(tmp_path / "rs", slices, {"a": [hole, outer]})
    expected = archives.fill(SHAPE, [outer]) & ~archives.fill(SHAPE, [hole])
    volume = read(tmp_path / "ct")
    np.testing.assert_array_equal(next(draw_structures(path, [3], volume)), expected)
    np.testing.assert_array_equal(next(draw_structures(path, [3], volume.in_order("zyx"))), expected.T)


def test_uneven_slices_keep_their_heights(tmp_path):
    archives.series(tmp_path, np.broadcast_to(np.arange(7), SHAPE), heights=UNEVEN)
    volume = read(tmp_path)
    assert volume.spacing[2] == 1.5
    assert volume.array[0, 0, 0].tolist() == [0, 1, 2, 3, 3, 4, 4, 4, 4, 5, 5, 5, 6, 6]


@pytest.mark.parametrize("module", ["rtstruct", "dicom_seg"])
def test_a_file_that_is_cut_short_anywhere_never_loses_voxels_silently(tmp_path, module):
    path, _, volume, _ = write(tmp_path, module)
    content = path.read_bytes()
    for tenths in (1, 4, 7, 9.5):
        cut = tmp_path / f"{tenths}.dcm"
        cut.write_bytes(content[: int(len(content) * tenths / 10)])
        with pytest.raises(InputError, match=cut.name):
            list(draw_structures(cut, read_structure_set(cut).structures, volume))


@pytest.mark.parametrize("module", ["rtstruct", "dicom_seg"])
@pytest.mark.parametrize(
    ("grid", "message"), [({"cosines": archives.OBLIQUE}, "do not lie in"), ({"heights": range(90, 97)}, "outside")]
)
def test_structures_of_another_grid_are_refused(tmp_path, module, grid, message):
    path, *_ = write(tmp_path, module)
    archives.series(tmp_path / "other", np.zeros(SHAPE), **grid)
    with pytest.raises(InputError, match=message):
        list(draw_structures(path, [1], read(tmp_path / "other")))


def test_pydicoms_sample_has_one_closed_structure_and_its_points_are_left_out():
    path = Path(pydicom.__file__).parent / "data/test_files/rtstruct.dcm"
    assert [(each.name, each.kind) for each in read_structure_set(path).structures.values()] == [("patient", "aid")]
