"""Reading and writing DICOM Segmentations, whose frames each hold one slice of a segment, or of a label map."""

import math
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL.ImageColor import getrgb
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.pixels.utils import pixel_array

from segwright.errors import InputError
from segwright.version import __version__
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array
from segwright.volumes.formats.dicom import ignore_warnings, read_series
from segwright.volumes.formats.dicom_frames import Frame, parse_frame
from segwright.volumes.formats.dicom_structures import (
    Draw,
    StructureSet,
    read_source,
    read_whole_dataset,
)
from segwright.volumes.formats.dicom_tags import FrameTags, count_frames, get_numbers
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.orientation import LPS_TO_RAS
from segwright.volumes.structures import Kind, NamedStructure

_KINDS: dict[str, Kind] = {  # by the code of the segment's category, in SNOMED CT and in its predecessor
    **dict.fromkeys(("91723000", "123037004", "T-D000A", "T-D0005"), "organ"),
    **dict.fromkeys(("49755003", "M-01000"), "lesion"),
}
_CODES = {  # a category and a type
    "organ": (("91723000", "SCT", "Anatomical Structure"), ("113343008", "SCT", "Organ")),
    "lesion": (("49755003", "SCT", "Morphologically Abnormal Structure"), ("52988006", "SCT", "Lesion")),
}
_TISSUE = ("85756007", "SCT", "Tissue")
_MAX_TILT_IN_SLICES = 0.5
_MAX_DRIFT_IN_PIXELS = 0.25


@ignore_warnings()
def describe(path: Path) -> StructureSet:
    """Return a file's segments and references."""
    dataset = read_whole_dataset(path, pixels=True)
    if "PixelData" not in dataset or "SegmentSequence" not in dataset:
        raise InputError("is a DICOM-SEG without its segments, so it may be cut short. Export it again.")
    structures = {}
    for item in dataset.SegmentSequence:
        number = int(item.SegmentNumber)
        if _is_label_map(dataset) and number == dataset.get("PixelPaddingValue", 0):
            continue
        category = next(iter(item.get("SegmentedPropertyCategoryCodeSequence") or ()), Dataset()).get("CodeValue")
        name = str(item.get("SegmentLabel") or item.get("SegmentDescription") or "").strip() or f"Segment {number}"
        structures[number] = NamedStructure(name, _KINDS.get(str(category), ""), _read_colour(item))
    studies = [dataset, *(dataset.get("StudiesContainingOtherReferencedInstancesSequence") or ())]
    series = [item for study in studies for item in study.get("ReferencedSeriesSequence") or ()]
    images = [image for item in series for image in item.get("ReferencedInstanceSequence") or ()]
    references = [item.get("SeriesInstanceUID") for item in series]
    references += [image.get("ReferencedSOPInstanceUID") for image in images]
    spaces = frozenset(filter(None, [dataset.get("FrameOfReferenceUID")]))
    return StructureSet(structures, frozenset(filter(None, references)), spaces, str(dataset.get("Manufacturer") or ""))


def _is_label_map(dataset: Dataset) -> bool:
    return dataset.get("SegmentationType") == "LABELMAP"


def _read_colour(segment: Dataset) -> str | None:
    from skimage.color import lab2xyz, xyz2rgb

    stored = get_numbers(segment, "RecommendedDisplayCIELabValue")
    if len(stored) != 3:
        return None
    lab = np.array(stored) / 65535 * (100, 255, 255) - (0, 128, 128)
    with warnings.catch_warnings(action="ignore"):  # of colours that a screen cannot show
        return "#" + np.rint(255 * xyz2rgb(lab2xyz(lab))).astype(np.uint8).tobytes().hex()


@ignore_warnings()
def open_structures(path: Path) -> Draw:
    """Return a function that draws any of the file's segments. A fractional one is cut at one half."""
    dataset = read_whole_dataset(path, pixels=True)
    tags = [FrameTags(dataset, index) for index in range(count_frames(dataset))]
    segments = [frame.numbers("ReferencedSegmentNumber", "SegmentIdentificationSequence") for frame in tags]
    if not _is_label_map(dataset) and not all(segments):
        raise InputError("has frames that belong to no segment. Export it again.")
    half = int(dataset.get("MaximumFractionalValue") or 1) / 2

    def draw(number: int, grid: BaseVolume) -> Array:
        mask = np.zeros(grid.shape, bool, order="F")
        outside = 0
        for frame in tags:
            if _is_label_map(dataset) or segments[frame.index] == [number]:
                values = _decode(dataset, frame.index)
                plane = values == number if _is_label_map(dataset) else values >= half
                if plane.any() and not _paste(plane.T, parse_frame(path, frame), grid, mask):
                    outside += int(plane.sum())
        if outside > mask.sum():
            raise InputError("its segments lie mostly outside its image. Check that it was drawn on that image.")
        return mask

    return draw


def _decode(dataset: Dataset, index: int) -> Array:
    """Return one frame. Frames of one bit a pixel follow each other without regard to the ends of bytes."""
    if dataset.BitsAllocated != 1 or dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        return pixel_array(dataset, index=index, raw=True)
    pixels = dataset.Rows * dataset.Columns
    offset, skipped = divmod(index * pixels, 8)
    packed = np.frombuffer(dataset.PixelData, np.uint8, math.ceil((skipped + pixels) / 8), offset)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + pixels].reshape(dataset.Rows, dataset.Columns)


def _paste(plane: Array, frame: Frame, grid: BaseVolume, mask: Array) -> bool:
    """Add a frame's plane, shaped (columns, rows), to the nearest slice of the mask. Return whether it met the mask."""
    from scipy.ndimage import affine_transform  # SciPy is slow to import

    if frame.position is None or not grid.placed:
        plane = plane.T if grid.order == "zyx" else plane
        if plane.shape != mask.shape[:2] or plane.size != mask.size:
            raise InputError("it or its image has no position in space. Give the DICOM image that it was drawn on.")
        mask |= plane.reshape(mask.shape)
        return True
    to_indices = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    steps = to_indices[:3, :3] @ frame.steps
    origin = to_indices[:3] @ [*frame.position, 1]
    tilts = np.abs(steps) @ plane.shape
    axis = int(tilts.argmin())
    if tilts[axis] > _MAX_TILT_IN_SLICES:
        raise InputError("its frames do not lie in the slices of its image. Give the series that it was drawn on.")
    index = round(origin[axis] + steps[axis] @ plane.shape / 2)
    slices = np.moveaxis(np.atleast_3d(mask), axis, 0)
    if not 0 <= index < len(slices):
        return False
    to_frame = np.linalg.inv(np.delete(steps, axis, 0))
    offset = -to_frame @ np.delete(origin, axis)
    drift = np.abs(to_frame - np.eye(2)) @ plane.shape + np.abs(offset)
    if plane.shape != slices.shape[1:] or drift.max() > _MAX_DRIFT_IN_PIXELS:
        plane = affine_transform(plane, to_frame, offset, slices.shape[1:], order=0, mode="grid-constant")
    slices[index] |= plane
    return bool(plane.any())


@ignore_warnings()
def write(path: Path, series: Path, structures: Sequence[NamedStructure], masks: Iterable[Array]) -> None:
    """Write a binary segmentation of a series. Each mask is boolean, and shaped (columns, rows, slices)."""
    import highdicom

    frames = read_series(series)[0]
    sources = list(map(read_source, {frame.path: frame for frame in frames}.values()))
    algorithm = highdicom.AlgorithmIdentificationSequence(
        SOFTWARE, highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence"), __version__
    )
    descriptions = []
    for number, structure in enumerate(structures, 1):
        category, kind = (highdicom.sr.CodedConcept(*code) for code in _CODES.get(structure.kind, (_TISSUE, _TISSUE)))
        item = highdicom.seg.SegmentDescription(number, structure.dicom_name, category, kind, "AUTOMATIC", algorithm)
        colour = highdicom.color.CIELabColor.from_rgb(*getrgb(structure.colour or "red")[:3])
        item.RecommendedDisplayCIELabValue = list(colour.value)
        descriptions.append(item)
    order = [frame.index for frame in frames] if len(sources) == 1 else list(range(len(frames)))
    shape = (max(count_frames(sources[0]), len(frames)), *frames[0].shape[:2])
    with warnings.catch_warnings(action="ignore"):  # of the source's attributes, which are copied as they are
        segmentation = highdicom.seg.Segmentation(
            source_images=sources,
            pixel_array=_stack_masks(masks, len(structures), shape, order),
            segmentation_type="BINARY",
            segment_descriptions=descriptions,
            series_instance_uid=uid.generate_uid(None),
            series_number=1000,
            sop_instance_uid=uid.generate_uid(None),
            instance_number=1,
            manufacturer=SOFTWARE,
            manufacturer_model_name=SOFTWARE,
            software_versions=__version__,
            device_serial_number="0",
            series_description=f"{SOFTWARE}, automatic",
            content_label="AUTOMATIC",
        )
        segmentation.SpecificCharacterSet = "ISO_IR 192"
        segmentation.save_as(path, enforce_file_format=True)


def _stack_masks(masks: Iterable[Array], count: int, shape: tuple[int, ...], order: Sequence[int]) -> Array:
    """Return the masks in the order of the source's frames: as a label map, or with a last axis if they overlap."""
    stacked = np.zeros(shape, np.min_scalar_type(count))
    for number, mask in enumerate(masks, 1):
        inside = np.zeros(shape, bool)
        inside[order] = mask.T
        if stacked.ndim == 3 and stacked[inside].any():
            stacked = stacked[..., None] == np.arange(1, count + 1)
        if stacked.ndim == 3:
            stacked[inside] = number
        else:
            stacked[..., number - 1] = inside
    return stacked
