"""DICOM series and structure sets for tests, written with pydicom alone."""

import numpy as np
import pydicom
import toy
from pydicom.dataset import Dataset
from stores import dicom_file

RTSTRUCT = "1.2.840.10008.5.1.4.1.1.481.3"
AXIAL = (1, 0, 0, 0, 1, 0)
OBLIQUE = (0.8, 0.6, 0, -0.48, 0.64, 0.6)


def uid(*words):
    return pydicom.uid.generate_uid(entropy_srcs=list(map(str, words)))


def item(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def series(folder, image, patient="P1", heights=None, cosines=AXIAL, prefix="IM", **fields):
    """Write an image of (columns, rows, slices), and return each slice's attributes."""
    normal = np.cross(cosines[:3], cosines[3:])
    fields = {
        "PatientID": patient,
        "PatientName": "Müller^Zoë",
        "SpecificCharacterSet": "ISO_IR 100",
        "Modality": "CT",
        "StudyInstanceUID": uid(patient, "study"),
        "SeriesInstanceUID": uid(folder, prefix),
        "FrameOfReferenceUID": uid(patient, "space"),
        "ImageOrientationPatient": list(cosines),
        "PixelSpacing": [1.25, 0.75],
        "SliceThickness": 2,
    } | fields
    paths = []
    for index, height in enumerate(2.0 * np.arange(image.shape[2]) if heights is None else heights):
        position = (np.array([-20, 13, 5]) + height * normal).round(5).tolist()
        pixels = image[..., index].T.astype(np.int16)
        paths.append(
            dicom_file(folder / f"{prefix}{7 * index % 101}.dcm", pixels, ImagePositionPatient=position, **fields)
        )
    return list(map(pydicom.dcmread, paths))


def rectangle(source, columns, rows):
    """The contour round some pixels of a slice."""
    steps = np.reshape(source.ImageOrientationPatient, (2, 3)) * np.array(source.PixelSpacing, float)[::-1, None]
    (left, right), (top, bottom) = columns, rows
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)]) - 0.5
    return item(
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=4,
        ContourData=(corners @ steps + np.array(source.ImagePositionPatient, float)).round(4).ravel().tolist(),
    )


def rtstruct(path, slices, rois, types=None):
    """`rois` has, by name, boxes of ((left, right), (top, bottom), (first, end))."""
    first = slices[0]
    referenced = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=first.SeriesInstanceUID)])
    space = item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[referenced])
    numbered = list(enumerate(rois, 3))
    return dicom_file(
        path,
        None,
        RTSTRUCT,
        Modality="RTSTRUCT",
        PatientID=first.PatientID,
        ReferencedFrameOfReferenceSequence=[space],
        StructureSetROISequence=[item(ROINumber=number, ROIName=name) for number, name in numbered],
        ROIContourSequence=[
            item(
                ReferencedROINumber=number,
                ROIDisplayColor=[10, 20, len(name)],
                ContourSequence=[rectangle(each, *box[:2]) for box in rois[name] for each in slices[slice(*box[2])]],
            )
            for number, name in numbered
        ],
        RTROIObservationsSequence=[
            item(ReferencedROINumber=number, RTROIInterpretedType=(types or {}).get(name, ""))
            for number, name in numbered
        ],
    )


def fill(shape, boxes):
    mask = np.zeros(shape, bool)
    for box in boxes:
        mask[tuple(slice(*span) for span in box)] = True
    return mask


def archive(root, count=6, shape=(24, 20, 12)):
    """Patients with a CT, an MR, and a structure set in which names vary, and organs and lesions may be missing."""
    for index in range(count):
        shift = index % 3
        rois = {
            "Parotid_L" if index % 2 else "Lt Parotid": [((2 + shift, 8 + shift), (3, 9), (2, 8))],
            "Brainstem": [((13, 19), (4 + shift, 10 + shift), (3, 10))],
            "GTV": [((6, 11), (13, 17), (4, 8))],
            "Couch": [((0, 24), (18, 20), (0, 12))],
        }
        image = np.random.default_rng(index).normal(0, 10, shape)
        rois.pop("GTV") if index == 1 else None
        for brightness, boxes in zip((200, -200, 400), rois.values(), strict=False):
            image += brightness * fill(shape, boxes)
        rois.pop("Brainstem") if index == 2 else None
        study = root / f"P{index}" / "2021-03-04 planning"
        slices = series(study / "2 CT", image, f"P{index}")
        series(study / "5 T2", toy.blobs(shape, index)[0], f"P{index}", Modality="MR")
        rtstruct(study / "9 RS" / "1-1.dcm", slices, rois, {"Couch": "SUPPORT"})
    return root
