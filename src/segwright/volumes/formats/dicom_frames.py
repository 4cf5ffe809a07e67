"""Parsing the header of a DICOM file into its frames. A classic slice is a file of one frame."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.datadict import keyword_for_tag
from pydicom.dataset import Dataset
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from segwright.errors import InputError
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.dicom_pixels import choose_dtype, has_palette
from segwright.volumes.formats.dicom_tags import (
    FrameTags,
    count_frames,
    find_structure_format,
    get_numbers,
    get_values,
    read_dataset,
)
from segwright.volumes.formats.guards import require_file_size, wrap_errors

STRUCTURES_MESSAGE = (
    "is an RTSTRUCT or a DICOM-SEG, which has no grid without its series. Give it as the label of that series, or give "
    "a folder that holds both."
)
_NO_IMAGE_MESSAGE = "is a DICOM object that holds no image. Give the folder of the series."
_MR_SPECTRA = "1.2.840.10008.5.1.4.1.1.4.2"
_MEASURES = "PixelMeasuresSequence"
_SPACING_MACROS = {"PixelSpacing": _MEASURES, "ImagerPixelSpacing": "FramePixelDataPropertiesSequence"}
_SPATIAL_POINTERS = {"SliceVector", "SliceLocationVector", "GridFrameOffsetVector"}
_TIME_POINTERS = {"FrameTime", "FrameTimeVector", "TimeSlotVector", "TimeSliceVector"}
_ULTRASOUND_TISSUE_REGION = 1
_ULTRASOUND_UNIT_CM = 3
_MAX_FRAMES = 2**17


@dataclass(frozen=True, eq=False)
class Frame:
    """One 2D image of a file. Positions are in LPS, and lengths in mm."""

    path: Path
    index: int
    name: str  # for messages
    shape: Shape  # (rows, columns, colours)
    dtype: np.dtype[Any]
    steps: Array  # the vectors from a pixel to the next column and to the next row, of shape (3, 2)
    has_size: bool  # whether the steps are in mm, rather than only a pixel aspect ratio
    position: Array | None  # the first pixel's position; None unless the frame also has an orientation
    location: float | None  # the coordinate along the stack, for a frame without a position
    thickness: float  # the slice thickness, or else the pixel's width
    distance: float | None  # the spacing between slices, if the header has it
    is_movie: bool
    patient: str
    series: str
    series_number: str
    frame_of_reference: str
    sop_class: str
    instance: str
    number: float | None
    description: str
    modality: str
    image_type: tuple[str, ...]
    timings: tuple[list[float], ...]  # with `image_type`, these distinguish an MR series' images of the same slice

    @property
    def is_auxiliary(self) -> bool:
        """Whether it belongs to a dose or a localiser, and not to a scan."""
        return self.modality == "RTDOSE" or "LOCALIZER" in self.image_type


def read_frames(path: Path) -> tuple[Frame, ...] | str:
    """Return the frames of a file in their stored order, or an error message if the object is not an image."""
    status = path.stat()
    with wrap_errors(path):
        return _parse_file(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(2**15)
def _parse_file(path: Path, version: object) -> tuple[Frame, ...] | str:
    """Parse a file's header. Cached, since a series is opened often; `version` changes when the file does."""
    if find_structure_format(path):
        return STRUCTURES_MESSAGE
    dataset = read_dataset(path, pixels=False)
    kind = UID(str(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or ""))
    if kind == _MR_SPECTRA:
        return _NO_IMAGE_MESSAGE
    if not (dataset.get("Rows") and dataset.get("Columns") and dataset.get("BitsAllocated")):
        if "SOPClassUID" in dataset and "Image Storage" not in kind.name:
            return _NO_IMAGE_MESSAGE
        raise InputError("is cut short, or is no DICOM image. Copy or export it again.")
    count = count_frames(dataset)
    described = len(dataset.get("PerFrameFunctionalGroupsSequence") or ()) or count
    if described < count or not 0 < count <= _MAX_FRAMES:
        raise InputError(f"declares {count:,} frames, which its header does not bear out. Export it again.")
    if "MOSAIC" in get_values(dataset, "ImageType"):
        raise InputError("is a mosaic, with a volume's slices side by side in one picture. Convert it with dcm2niix.")
    if "TotalPixelMatrixColumns" in dataset and count > 1:
        raise InputError("is a whole slide in tiles. Export regions of it as OME-TIFF, as QuPath can.")
    if dataset.file_meta.TransferSyntaxUID in (ImplicitVRLittleEndian, ExplicitVRLittleEndian):
        declared = count * dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8
        require_file_size((dataset.Columns, dataset.Rows, count), declared, path.stat().st_size, 1)
    return tuple(parse_frame(path, FrameTags(dataset, index)) for index in range(count))


def parse_frame(path: Path, tags: FrameTags) -> Frame:
    """Return the geometry and the identifiers of one frame."""
    dataset = tags.dataset
    count = count_frames(dataset)
    cosines = _plane_attribute(tags, "ImageOrientationPatient", "PlaneOrientationSequence")
    directions = np.reshape(cosines, (2, 3)).T if len(cosines) == 6 else np.zeros((3, 2))
    normal = np.cross(*directions.T)
    position = _position(tags, normal) if normal.any() else None
    spacing = _pixel_spacing(tags)
    ratio = tags.numbers("PixelAspectRatio")
    aspect = [side / min(ratio) for side in ratio] if len(ratio) == 2 and min(ratio) > 0 else [1.0, 1.0]
    height, width = spacing or aspect
    steps = (np.eye(3, 2) if position is None else directions) * [width, height]
    thickness = abs(sum(tags.numbers("SliceThickness", _MEASURES)))
    image_type = tags.texts("FrameType", "MRImageFrameTypeSequence") or tags.texts("ImageType")
    locations = tags.numbers("SliceLocationVector" if count > 1 else "SliceLocation")
    return Frame(
        path=path,
        index=tags.index,
        name=f"frame {tags.index + 1} of {path.name}" if count > 1 else path.name,
        shape=(dataset.Rows, dataset.Columns, 3 if has_palette(dataset) else int(dataset.get("SamplesPerPixel") or 1)),
        dtype=choose_dtype(tags),
        steps=steps,
        has_size=spacing is not None,
        position=position,
        location=locations[tags.index] if len(locations) == count else None,
        thickness=thickness if thickness and spacing else float(np.linalg.norm(steps[:, 0])),
        distance=abs(_slice_distance(tags)) or None,
        is_movie=count > 1 and position is None and _is_movie(dataset),
        patient=str(dataset.get("PatientID") or "").strip(),
        series=str(dataset.get("SeriesInstanceUID") or ""),
        series_number=str(dataset.get("SeriesNumber") or ""),
        frame_of_reference=str(dataset.get("FrameOfReferenceUID") or ""),
        sop_class=str(dataset.get("SOPClassUID") or ""),
        instance=str(dataset.get("SOPInstanceUID") or ""),
        number=next(iter(tags.numbers("InstanceNumber")), None),
        description=str(dataset.get("SeriesDescription") or ""),
        modality=str(dataset.get("Modality") or ""),
        image_type=(*image_type, *tags.texts("ComplexImageComponent", "MRImageFrameTypeSequence")),
        timings=(
            tags.numbers("EffectiveEchoTime", "MREchoSequence") or tags.numbers("EchoTime"),
            tags.numbers("EchoNumbers"),
            tags.numbers("InversionTimes", "MRModifierSequence") or tags.numbers("InversionTime"),
            tags.numbers("DiffusionBValue", "MRDiffusionSequence"),
        ),
    )


def _plane_attribute(tags: FrameTags, keyword: str, macro: str) -> list[float]:
    """Return a position or an orientation. Nuclear medicine stores both in its detector sequence."""
    detectors = tags.dataset.get("DetectorInformationSequence") or []
    return tags.numbers(keyword, macro) or (get_numbers(detectors[0], keyword) if detectors else [])


def _position(tags: FrameTags, normal: Array) -> Array | None:
    """Return the frame's own position, or else the first frame's position shifted along the normal."""
    dataset = tags.dataset
    position = np.array(_plane_attribute(tags, "ImagePositionPatient", "PlanePositionSequence"))
    if len(position) != 3:
        return None
    if count_frames(dataset) == 1 or tags.find_item("ImagePositionPatient", "PlanePositionSequence") is not dataset:
        return position
    offsets = tags.numbers("GridFrameOffsetVector") or tags.numbers("SliceLocationVector")
    if len(offsets) >= count_frames(dataset):
        return position + normal * (offsets[tags.index] - offsets[0])
    if _is_movie(dataset) or not _slice_distance(tags):
        return None
    return position + normal * _slice_distance(tags) * tags.index


def _slice_distance(tags: FrameTags) -> float:
    """Return the distance between frames, or 0 if it is unknown or the frames are not slices."""
    pointers = _frame_pointers(tags.dataset)
    if tags.dataset.get("Modality") == "NM" and pointers and pointers.isdisjoint(_SPATIAL_POINTERS):
        return 0  # projections, or energy windows
    return sum(tags.numbers("SpacingBetweenSlices", _MEASURES)) or sum(tags.numbers("SliceThickness", _MEASURES))


def _frame_pointers(dataset: Dataset) -> set[str]:
    """Return the attributes that order the frames of a file."""
    return {keyword_for_tag(tag) for tag in get_values(dataset, "FrameIncrementPointer")}


def _is_movie(dataset: Dataset) -> bool:
    pointers = _frame_pointers(dataset)
    if pointers:
        return not pointers.isdisjoint(_TIME_POINTERS)
    return any(get_values(dataset, keyword) for keyword in (*_TIME_POINTERS, "CineRate"))


def _pixel_spacing(tags: FrameTags) -> list[float] | None:
    """Return the distances between rows and between columns, from the most exact attribute that is present."""
    for keyword in ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing"):
        spacing = tags.numbers(keyword, _SPACING_MACROS.get(keyword, ""))
        if spacing and min(spacing) > 0:
            return [spacing[0], spacing[-1]]
    spacings = [
        [10.0 * abs(region.get(f"PhysicalDelta{axis}") or 0) for axis in "YX"]
        for region in tags.dataset.get("SequenceOfUltrasoundRegions") or []
        if region.get("RegionSpatialFormat", _ULTRASOUND_TISSUE_REGION) == _ULTRASOUND_TISSUE_REGION
        and region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _ULTRASOUND_UNIT_CM
    ]
    if spacings and min(spacings[0]) > 0 and np.allclose(spacings, spacings[0], rtol=0.01, atol=0):
        return spacings[0]
    return None
