"""Reading and writing RT Structure Sets, whose structures are closed contours in the planes of a series."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ImageColor import getrgb
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.tag import Tag

from segwright.errors import InputError
from segwright.logs import log
from segwright.version import __version__
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array
from segwright.volumes.contours import fill_outlines, trace_outlines
from segwright.volumes.formats.dicom import ignore_warnings, read_series
from segwright.volumes.formats.dicom_frames import Frame
from segwright.volumes.formats.dicom_structures import (
    PATIENT_AND_STUDY,
    Draw,
    StructureSet,
    read_source,
    read_whole_dataset,
)
from segwright.volumes.formats.dicom_tags import count_frames, get_numbers
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.orientation import LPS_TO_RAS
from segwright.volumes.structures import Kind, NamedStructure

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("ORGAN", "OAR"), "organ"),
    **dict.fromkeys(("GTV", "CTV", "PTV"), "lesion"),
    **dict.fromkeys(("EXTERNAL", "SUPPORT", "FIXATION", "BOLUS", "CONTROL", "DOSE_REGION"), "aid"),
    **dict.fromkeys(("MARKER", "ISOCENTER", "REGISTRATION"), "aid"),
}
_CONTOUR_DATA = Tag("ContourData")
_DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"  # the class by which planning systems expect a study to be referred to
_MAX_TILT_IN_SLICES = 0.5
_SAME_PLANE_IN_SLICES = 0.02
_MAX_COORDINATE_MM = 1e5


@ignore_warnings()
def describe(path: Path) -> StructureSet:
    """Return a file's structures and references. Points and open lines are left out."""
    dataset = read_whole_dataset(path, pixels=False)
    if "StructureSetROISequence" in dataset and "ROIContourSequence" not in dataset:
        raise InputError("is an RTSTRUCT without its contours, so it may be cut short. Export it again.")
    rois = {int(item.ReferencedROINumber): item for item in dataset.get("ROIContourSequence") or ()}
    observations = dataset.get("RTROIObservationsSequence") or ()
    types = {item.get("ReferencedROINumber"): str(item.get("RTROIInterpretedType")) for item in observations}
    structures = {}
    images: list[Dataset] = []
    for item in dataset.get("StructureSetROISequence") or ():
        number = int(item.ROINumber)
        roi = rois.get(number, Dataset())
        contours = _list_closed_contours(roi)
        if contours or not _has_contours(roi):
            rgb = [int(level) % 256 for level in get_numbers(roi, "ROIDisplayColor")]
            colour = f"#{bytes(rgb).hex()}" if len(rgb) == 3 else None
            name = str(item.get("ROIName") or "").strip() or f"ROI {number}"
            structures[number] = NamedStructure(name, _KINDS.get(types.get(number, ""), ""), colour)
            images += [image for contour in contours[:1] for image in contour.get("ContourImageSequence") or ()]
    spaces = dataset.get("ReferencedFrameOfReferenceSequence") or ()
    studies = [study for space in spaces for study in space.get("RTReferencedStudySequence") or ()]
    series = [item for study in studies for item in study.get("RTReferencedSeriesSequence") or ()]
    images += [image for item in series for image in (item.get("ContourImageSequence") or ())[:1]]
    references = [item.get("SeriesInstanceUID") for item in series]
    references += [image.get("ReferencedSOPInstanceUID") for image in images]
    frames = [item.get("ReferencedFrameOfReferenceUID") for item in dataset.get("StructureSetROISequence") or ()]
    frames += [space.get("FrameOfReferenceUID") for space in spaces]
    manufacturer = str(dataset.get("Manufacturer") or "")
    empty = tuple(each.name for number, each in structures.items() if not _has_contours(rois.get(number)))
    series_uids, frame_uids = (frozenset(filter(None, uids)) for uids in (references, frames))
    return StructureSet(structures, series_uids, frame_uids, manufacturer, empty)


@ignore_warnings()
def open_structures(path: Path) -> Draw:
    """Return a function that draws any of the file's structures."""
    dataset = read_whole_dataset(path, pixels=False)
    rois = {int(item.ReferencedROINumber): item for item in dataset.get("ROIContourSequence") or ()}

    def draw(number: int, grid: BaseVolume) -> Array:
        if not grid.placed or len(grid.shape) != 3:
            raise InputError("holds contours, but its image has no position in space. Give the DICOM series.")
        to_indices = np.linalg.inv(grid.affine) @ LPS_TO_RAS
        contours = map(_read_points, _list_closed_contours(rois.get(number, Dataset())))
        return _fill([points @ to_indices[:3, :3].T + to_indices[:3, 3] for points in contours], grid, path)

    return draw


def _has_contours(roi: Dataset | None) -> bool:
    return roi is not None and bool(roi.get("ContourSequence"))


def _list_closed_contours(roi: Dataset) -> list[Dataset]:
    return [item for item in roi.get("ContourSequence") or () if "CLOSED" in str(item.get("ContourGeometricType"))]


def _read_points(contour: Dataset) -> Array:
    """Return a contour's points. The text is parsed at once, since pydicom would make an object of each number."""
    text = contour.get_item(_CONTOUR_DATA).value if _CONTOUR_DATA in contour else None
    numbers = np.array(text.strip(b"\0 ").split(b"\\") if text else [], float)
    if not len(numbers) or len(numbers) % 3 or not (np.abs(numbers) < _MAX_COORDINATE_MM).all():
        raise InputError("has a contour whose points are not three numbers each. Export it again.")
    return numbers.reshape(-1, 3)


def _fill(contours: Sequence[Array], grid: BaseVolume, path: Path) -> Array:
    """Return the mask of contours that are given in the grid's indices."""
    mask = np.zeros(grid.shape, bool)
    if not contours:
        return mask
    tilts = np.max([np.ptp(contour, axis=0) for contour in contours], axis=0)
    axis = 2 - int(tilts[::-1].round(1).argmin())
    if tilts[axis] > _MAX_TILT_IN_SLICES:
        raise InputError("its contours do not lie in the slices of its image. Give the series that it was drawn on.")
    planes = np.moveaxis(mask, axis, 0)
    by_height = defaultdict(list)
    height = -np.inf
    for contour in sorted(contours, key=lambda contour: contour[:, axis].mean()):
        if contour[:, axis].mean() > height + _SAME_PLANE_IN_SLICES:
            height = contour[:, axis].mean()
        by_height[height].append(np.delete(contour, axis, 1))
    outside = 0
    for height, polygons in by_height.items():
        corners = np.concatenate(polygons)
        is_beside = (corners.max(0) < -0.5).any() or (corners.min(0) > np.subtract(planes.shape[1:], 0.5)).any()
        if is_beside or not 0 <= round(height) < len(planes):
            outside += 1
        else:
            planes[round(height)] |= fill_outlines(polygons, planes.shape[1:])
    if 2 * outside > len(by_height):
        raise InputError("its contours lie mostly outside its image. Check that it was drawn on that image.")
    if outside:
        log.warning("%s: a structure has contours in %d plane(s) outside its image. They are left out.", path, outside)
    return mask


@ignore_warnings()
def write(path: Path, series: Path, structures: Sequence[NamedStructure], masks: Iterable[Array]) -> None:
    """Write an unapproved structure set for a series. Each mask is boolean, and shaped (columns, rows, slices)."""
    frames = read_series(series)[0]
    source = read_source(frames[0])
    if frames[0].position is None:
        raise InputError(f"{series}: has no position in space, which contours need. Give --format dicom-seg.")
    images = [_refer_to_frame(frame, is_multi_frame=count_frames(source) > 1) for frame in frames]
    dataset = _start_structure_set(source, images)
    for number, (structure, mask) in enumerate(zip(structures, masks, strict=True), 1):
        definition = _item(ROINumber=number, ROIName=structure.dicom_name, ROIGenerationAlgorithm="AUTOMATIC")
        definition.ReferencedFrameOfReferenceUID = source.FrameOfReferenceUID
        definition.ROIGenerationDescription = f"{SOFTWARE} {__version__}"
        dataset.StructureSetROISequence.append(definition)
        roi = _item(ReferencedROINumber=number, ROIDisplayColor=list(getrgb(structure.colour or "red")[:3]))
        contours = [
            _make_contour(polygon @ frame.steps.T + frame.position, image)
            for index, (frame, image) in enumerate(zip(frames, images, strict=True))
            for polygon in trace_outlines(mask[..., index])
        ]
        if contours:
            roi.ContourSequence = contours
        dataset.ROIContourSequence.append(roi)
        observation = _item(ObservationNumber=number, ReferencedROINumber=number, ROIInterpreter="")
        observation.RTROIInterpretedType = _choose_type(structure)
        dataset.RTROIObservationsSequence.append(observation)
    texts = [*(structure.name for structure in structures), *(str(source.get(key, "")) for key in PATIENT_AND_STUDY)]
    dataset.SpecificCharacterSet = "ISO_IR 100" if "".join(texts).isascii() else "ISO_IR 192"
    dataset.save_as(path, enforce_file_format=True)


def _choose_type(structure: NamedStructure) -> str:
    target = structure.name[:3].upper()
    return target if _KINDS.get(target) == "lesion" else {"organ": "ORGAN", "lesion": "GTV"}.get(structure.kind, "")


def _start_structure_set(source: Dataset, images: Sequence[Dataset]) -> Dataset:
    now = datetime.now()
    series = _item(SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=list(images))
    study = _item(ReferencedSOPClassUID=_DETACHED_STUDY, ReferencedSOPInstanceUID=source.get("StudyInstanceUID"))
    study.RTReferencedSeriesSequence = [series]
    space = _item(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    dataset = _item(
        **{keyword: str(source.get(keyword) or "") for keyword in PATIENT_AND_STUDY},
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(None),
        SeriesInstanceUID=uid.generate_uid(None),
        SeriesNumber=1000,
        SeriesDescription=f"{SOFTWARE}, automatic",
        InstanceNumber=1,
        Modality="RTSTRUCT",
        OperatorsName="",
        Manufacturer=SOFTWARE,
        SoftwareVersions=__version__,
        FrameOfReferenceUID=source.FrameOfReferenceUID,
        PositionReferenceIndicator="",
        StructureSetLabel=f"{SOFTWARE} auto",
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[space],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    if source.get("IssuerOfPatientID"):
        dataset.IssuerOfPatientID = source.IssuerOfPatientID
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # explicit lengths limit a contour to 64 kB
    return dataset


def _refer_to_frame(frame: Frame, *, is_multi_frame: bool) -> Dataset:
    image = _item(ReferencedSOPClassUID=frame.sop_class, ReferencedSOPInstanceUID=frame.instance)
    if is_multi_frame:
        image.ReferencedFrameNumber = frame.index + 1
    return image


def _make_contour(points: Array, image: Dataset) -> Dataset:
    contour = _item(ContourImageSequence=[image], ContourGeometricType="CLOSED_PLANAR")
    contour.NumberOfContourPoints = len(points)
    text = "\\".join(map(str, points.round(4).ravel().tolist())).encode()
    text += b" " * (len(text) % 2)
    contour[_CONTOUR_DATA] = RawDataElement(_CONTOUR_DATA, "DS", len(text), text, 0, True, True)
    contour.set_original_encoding(True, True, "iso8859")  # so that the text is written as it is, which is far faster
    return contour


def _item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item
