"""What RTSTRUCT and DICOM-SEG have in common: named structures that refer to a series."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.uid import generate_uid

from segwright.errors import InputError
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array
from segwright.volumes.formats.dicom_frames import Frame
from segwright.volumes.formats.dicom_tags import read_dataset
from segwright.volumes.structures import NamedStructure

PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
"""The attributes that a new object must have, if only empty, and that it copies from its series."""
_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True)
class StructureSet:
    """The structures of one file by their numbers, and the UIDs that it refers to."""

    structures: dict[int, NamedStructure]
    references: frozenset[str]  # of series and of images
    frames_of_reference: frozenset[str]
    manufacturer: str
    empty: tuple[str, ...] = ()  # the names of the ROIs without a contour

    def refers_to(self, frames: Sequence[Frame]) -> bool:
        """Return whether it was drawn on these frames. Only a file that names no series is judged by its frame."""
        if not self.references:
            return frames[0].frame_of_reference in self.frames_of_reference
        return any(frame.series in self.references or frame.instance in self.references for frame in frames)


Draw = Callable[[int, BaseVolume], Array]
"""Returns the boolean mask of the structure with that number, on a volume's grid."""


def read_whole_dataset(path: Path, *, pixels: bool) -> Dataset:
    """Return a file's attributes. pydicom accepts a file that ends within one, which would lose structures."""
    dataset = read_dataset(path, pixels=pixels)
    for element in dataset.elements():
        if isinstance(element, RawDataElement) and len(element.value or b"") < element.length < _UNDEFINED_LENGTH:
            raise InputError("is cut short. Copy or export it again.")
    return dataset


def read_source(frame: Frame) -> Dataset:
    """Return the attributes of a slice's file, with those that a new object needs and an anonymiser has removed."""
    dataset = read_dataset(frame.path, pixels=False)
    for keyword in PATIENT_AND_STUDY:
        dataset.setdefault(keyword, "")
    if frame.position is not None and not dataset.get("SliceThickness"):
        dataset.SliceThickness = round(frame.thickness, 6)
    if frame.position is not None and not frame.frame_of_reference:
        dataset.FrameOfReferenceUID = generate_uid(entropy_srcs=[frame.series])
    return dataset
