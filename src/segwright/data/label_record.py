"""Keep `label_values.json` beside predictions, so that `evaluate` reads the ground truth as their model did."""

import json
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from segwright.errors import InputError
from segwright.storage.formats import require_format
from segwright.storage.origins import Origin, delete, write_recorded_text
from segwright.storage.text import read_json

FORMAT = 1
FILE_NAME = "label_values.json"


class LabelRecord(BaseModel):
    """How a model's labels were read. A default means that the ground truth is read as it describes itself."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    task: str | None = None
    labels: dict[str, int] = {}  # the value, or the channel from 1, of each class that the training labels named
    regions: dict[str, tuple[int, ...]] = {}
    regions_class_order: tuple[int, ...] = ()
    ignore: int | None = None
    threshold: float | None = None
    soft_labels: bool = False
    spacing: tuple[PositiveFloat, ...] = ()
    trust_grid: bool = False
    overlap: bool | None = None
    partial_labels: bool = True  # whether `annotated.json` is followed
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
        stated = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps({"format": FORMAT, **stated}, indent=1) + "\n"

    def write(self, folder: Path) -> None:
        """Write the file. A record that says nothing leaves none, so that the folder holds only masks."""
        if self == LabelRecord():
            delete(folder / FILE_NAME)
        else:
            write_recorded_text(folder / FILE_NAME, self.text(), Origin())
