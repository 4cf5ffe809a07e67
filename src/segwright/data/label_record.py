"""Keep `label_values.json` beside predictions, so that `evaluate` reads the ground truth as their model did."""

import json
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from segwright.data.labels.selection import Selection
from segwright.errors import InputError
from segwright.storage.formats import require_format
from segwright.storage.origins import Origin, delete, write_recorded_text
from segwright.storage.text import read_json

FORMAT = 1
FILE_NAME = "label_values.json"


class LabelRecord(BaseModel):
    """How a model's labels were read. A field at its default leaves the choice to the ground truth's files."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    task: str | None = None
    labels: dict[str, int] = {}  # the value, or 1-based channel, of each class named in the training labels
    regions: dict[str, tuple[int, ...]] = {}
    regions_class_order: tuple[int, ...] = ()
    ignore: int | None = None
    structures: Selection = ()
    threshold: float | None = None
    soft_labels: bool = False
    spacing: tuple[PositiveFloat, ...] = ()
    trust_grid: bool = False
    overlap: bool | None = None
    partial_labels: bool = True  # whether `annotated.json` is used
    background: bool = False  # whether the value 0 is scored as a class

    @staticmethod
    def read(folder: Path) -> "LabelRecord":
        """Return the record in a folder of predictions, or an empty one if there is none."""
        path = folder / FILE_NAME
        if not path.exists():
            return LabelRecord()
        stored = read_json(path)
        if isinstance(stored, dict):
            require_format(path, stored.get("format", FORMAT), FORMAT)
        try:
            return LabelRecord.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{path}: is not as Segwright wrote it. Predict again, or delete it.") from error

    def text(self) -> str:
        """Return the file's content."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps({"format": FORMAT, **fields}, indent=1) + "\n"

    def write(self, folder: Path) -> None:
        """Write the file, or delete it if every field is at its default, so that the folder contains only masks."""
        if self == LabelRecord():
            delete(folder / FILE_NAME)
        else:
            write_recorded_text(folder / FILE_NAME, self.text(), Origin())
