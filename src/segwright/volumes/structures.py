"""A named structure, as an RTSTRUCT or a DICOM-SEG describes it."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["organ", "lesion", "aid", ""]
"""An aid is no anatomy, but serves the planning of a treatment: a couch, a bolus, the body's outline."""
_MAX_NAME_BYTES = 64


@dataclass(frozen=True)
class NamedStructure:
    """One ROI or segment."""

    name: str
    kind: Kind
    colour: str | None  # as `#rrggbb`

    @property
    def dicom_name(self) -> str:
        """The name as a DICOM attribute can hold it."""
        name = "".join(letter if letter.isprintable() and letter != "\\" else " " for letter in self.name)
        return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
