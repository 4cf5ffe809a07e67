"""Find the image on whose grid an RTSTRUCT, a DICOM-SEG or an annotation file is drawn."""

from collections.abc import Sequence
from pathlib import Path

from segwright.errors import InputError
from segwright.volumes.formats.guards import wrap_errors
from segwright.volumes.formats.names import format_name, outline_format
from segwright.volumes.structure_sets import read_structure_set


def find_referenced_image(label: Path, images: Sequence[Path]) -> Path:
    """Return the channel that the label refers to. An image that is not DICOM has no UIDs, so its position decides."""
    if outline_format(label):
        return images[0]
    from segwright.volumes.formats.dicom import read_series  # pydicom is slow to import

    structures = read_structure_set(label)
    for image in images:
        with wrap_errors(image):
            if format_name(image) != "dicom" or structures.refers_to(read_series(image)[0]):
                return image
    raise InputError(f"{label}: was drawn on another series than {images[0]}. Give the series that it refers to.")
