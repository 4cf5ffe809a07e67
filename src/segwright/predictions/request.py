"""One command's prediction: its model, its inputs and its options, and the results that they determine."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from segwright.data import label_record
from segwright.data.label_record import LabelRecord
from segwright.errors import Faults, InputError
from segwright.inference.identity import model_digest, options_digest
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.prediction import Prediction
from segwright.predictions.earlier_results import CHANNELS, IMAGE_LIST
from segwright.predictions.input_digests import InputDigests
from segwright.predictions.listing import Listing, list_cases
from segwright.predictions.tables import CONFIDENCE_HEADER, CONFIDENCE_TABLE
from segwright.storage.origins import Origin
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume


@dataclass(frozen=True, kw_only=True)
class Request:
    """What one command is asked to predict, and into which folder. See `segwright.predict` for the flags."""

    models: Sequence[Model]
    """The same model, on each of the devices that share the work."""
    inputs: Sequence[Path]
    out: Path
    options: Options = field(default_factory=Options)
    draw_overlay: Callable[[Volume, Prediction], Array] | None = None
    overwrite: bool = False
    memory: float | None = None
    """The most bytes that the process may have resident, or with a scheduler, that each worker's thread needs."""
    workers: int | None = None
    scheduler: str | None = None
    load_on_worker: Callable[[], Model] | None = None
    faults: Faults = field(default_factory=Faults)
    """Gathers the errors that each cost one case its result."""

    def __post_init__(self) -> None:
        ensembles = [part.ensemble for part in self.model.parts]
        if self.memory is not None and any(each.is_onnx or each.architecture.is_custom for each in ensembles):
            raise InputError("--memory can be kept only with Segwright's or nnU-Net's networks, and not through ONNX.")
        if self.memory is not None and len(self.models) > 1:
            raise InputError("--memory can be kept only on one device.")
        self.model.check_options(self.options)

    @cached_property
    def listing(self) -> Listing:
        return list_cases(self.model, self.inputs, self.options, self.out, self.faults)

    @property
    def model(self) -> Model:
        return self.models[0]

    @cached_property
    def model_digest(self) -> str:
        return model_digest(self.model)

    @cached_property
    def options_digest(self) -> str:
        return options_digest(self.options)

    @cached_property
    def input_digests(self) -> InputDigests:
        return InputDigests(self.model, self.listing)

    def origin(self, *cases: str) -> Origin:
        """Return the record of where a result for those cases came from."""
        return Origin(
            model=self.model_digest,
            options=self.options_digest,
            inputs={case: self.input_digests.digest(case) for case in cases},
            trained_on=tuple(filter(self.input_digests.is_training_image, cases)),
        )

    @cached_property
    def tables(self) -> dict[Path, list[str]]:
        """The tables that it adds to, with their headers."""
        task = self.model.task
        tables = {self.out / task.table: ["case", *task.columns]} if task.table else {}
        if self.options.confidence:
            tables[self.out / CONFIDENCE_TABLE] = CONFIDENCE_HEADER
        return tables

    @cached_property
    def descriptions(self) -> dict[Path, str]:
        """The files that describe the results, with their text. One whose text is empty must not exist."""
        texts = {}
        if self.listing.is_numbered:
            texts[IMAGE_LIST] = self.listing.format_images()
        if self.options.probabilities:
            texts[CHANNELS] = self._describe_channels()
        if self.model.task.writes_masks:
            record = self.model.task.label_record()
            texts[label_record.FILE_NAME] = "" if record == LabelRecord() else record.text()
        return {self.out / name: text for name, text in texts.items()}

    def _describe_channels(self) -> str:
        outputs = self.model.task.outputs
        if not outputs.value_ranges:
            return ""
        stored = [0, 255 if self.options.settings.store == "uint8" else 1]
        channels = [
            {"name": name, "stored": stored, "means": value_range}
            for name, value_range in zip(outputs.names, outputs.value_ranges, strict=True)
        ]
        return json.dumps({"format": 1, "channels": channels}, indent=1) + "\n"
