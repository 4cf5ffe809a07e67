"""The request of one `predict` command: its model, options and input cases, and the metadata of its results."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from segwright.data import label_record
from segwright.data.case import Case, require_plain_name
from segwright.data.label_record import LabelRecord
from segwright.data.layouts.class_folders import has_class_folders, list_class_folders
from segwright.data.layouts.inputs import Cases, expand_inputs, group_inputs, warn_of_skipped_folders
from segwright.errors import Faults, InputError
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.prediction import Prediction
from segwright.inference.preprocessor import LoadedImage, PlanPreprocessor
from segwright.planning.checksums import Checksums
from segwright.predictions.class_volumes import list_volume_columns
from segwright.predictions.earlier_results import CHANNELS_FILE, IMAGE_LIST
from segwright.predictions.tables import CONFIDENCE_HEADER, CONFIDENCE_TABLE, OBJECT_TABLE, VOLUME_TABLE
from segwright.storage.digests import data_digest, file_digest, input_digest
from segwright.storage.origins import Origin
from segwright.texts.model import TextPreprocessor
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array
from segwright.volumes.formats import list_images, list_source_files
from segwright.volumes.formats.guards import wrap_errors
from segwright.volumes.formats.names import container, format_name, image_files
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_FoundCases = list[tuple[str, tuple[Path, ...]]]
_TTA_SUFFIXES = {"4": "_xy", "8": "_txy", "16": "_txyz"}
_BOX_SIDES = {2: 1024, 3: 100}
_MAX_BOXES = 1024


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
    """The limit in bytes on the process's resident memory, or with a scheduler, on each worker thread's memory."""
    workers: int | None = None
    scheduler: str | None = None
    load_on_worker: Callable[[], Model] | None = None
    faults: Faults = field(default_factory=Faults)
    """Collects per-case errors, so that the other cases can still be predicted."""
    _checksums: Checksums = field(default_factory=Checksums, init=False)
    _digests: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        ensembles = [part.ensemble for part in self.model.parts]
        if self.memory is not None and any(each.is_onnx or each.architecture.is_custom for each in ensembles):
            raise InputError("--memory can be kept only with Segwright's or nnU-Net's networks, and not through ONNX.")
        if self.memory is not None and len(self.models) > 1:
            raise InputError("--memory can be kept only on one device.")
        self.model.check_options(self.options)

    @property
    def model(self) -> Model:
        return self.models[0]

    @cached_property
    def cases(self) -> Cases:
        """Each case's image files, in the order of the inputs, and within a folder by name. A text has none."""
        if self.model.preprocessor.takes_texts:
            return dict.fromkeys(self._texts, ())
        name = self.options.settings.name
        found = _find_cases(self.model, expand_inputs(self.inputs), self.out, self.faults, is_numbered=bool(name))
        if name:
            require_plain_name(name, "name")
            self.faults.refuse()  # a skipped case would shift the numbers
            digits = len(str(len(found)))
            suffix = _TTA_SUFFIXES.get(self.options.tta, "")
            return {f"{name}_{n:0{digits}}{suffix}": files for n, (_, files) in enumerate(found)}
        for case, count in Counter(case for case, _ in found).items():
            if count > 1:
                raise InputError(f"Two inputs are the case '{case}'. Predict them into two folders.")
        return dict(found)

    def assign_models(self, count: int) -> list[Model]:
        """Return a model for each of `count` threads: one for each device, and then copies, device by device."""
        models = self.models
        return [models[n] if n < len(models) else models[n % len(models)].clone() for n in range(count)]

    def select(self, start: int, step: int) -> list[str]:
        """Return the cases from `start` on, `step` apart. A negative step takes the same cases, backwards."""
        total = len(self.cases)
        if not (isinstance(start, int) and isinstance(step, int)) or start < 0 or not step:
            raise InputError(f"The start is {start} and the step {step}. Give a start from 0, and a step other than 0.")
        if total and start >= total:
            raise InputError(f"The start is {start}, but the {total} case(s) are numbered from 0. Lower it.")
        return list(self.cases)[start :: abs(step)][:: step // abs(step)]

    def read(self, case: str) -> LoadedImage:
        preprocessor = self.model.preprocessor
        return preprocessor.open(self._texts[case]) if self._texts else preprocessor.read(self.cases[case])

    def input_digest(self, case: str) -> str:
        """Return the digest of a case's content, whatever its files are called. It is computed once."""
        if case not in self._digests:
            content = self._texts[case] if self._texts else list(map(self._describe_file, self.cases[case]))
            self._digests[case] = data_digest(content)
        return self._digests[case]

    def is_training_image(self, case: str) -> bool:
        """Return whether the case's files, under any name, trained the model in whole or in part."""
        paths = self.cases[case]
        trained = self._training_checksums
        return bool(trained) and self._checksums.hash_image(Case("", paths, paths[0])) in trained

    @cached_property
    def model_digest(self) -> str:
        """The digest of the weights and the classes."""
        model = self.model
        if model.preprocessor.takes_texts:
            return data_digest([*model.network_digests(), model.task.class_names])
        return data_digest([model.network_digests(), [(each.name, each.values) for each in model.labels.structures]])

    @cached_property
    def options_digest(self) -> str:
        """The digest of the options that affect a mask."""
        excluded = {"name", "store", "output_scale", "block", "halo"}
        settings = self.options.settings.model_dump(mode="json", exclude_defaults=True, exclude=excluded)
        if self.options.link:
            settings["link"] = True
        if self.options.region:
            settings["region"] = file_digest(self.options.region)
        return data_digest([self.options.tta, self.options.combine, self.options.repeats, settings])

    def origin(self, *cases: str) -> Origin:
        """Return the record of where a result for those cases came from."""
        inputs = {case: self.input_digest(case) for case in cases}
        trained_on = tuple(filter(self.is_training_image, cases))
        return Origin(model=self.model_digest, options=self.options_digest, inputs=inputs, trained_on=trained_on)

    @cached_property
    def tables(self) -> dict[Path, list[str]]:
        """The tables that the command adds rows to, with their headers."""
        task = self.model.task
        tables = {self.out / task.table: ["case", *task.columns]} if task.table else {}
        if self.options.confidence:
            tables[self.out / CONFIDENCE_TABLE] = CONFIDENCE_HEADER
        if self.model.has_volumes:
            tables[self.out / VOLUME_TABLE] = list_volume_columns(self.model)
        if task.numbers_objects:
            tables[self.out / OBJECT_TABLE] = []  # its columns follow from the images
        return tables

    @cached_property
    def descriptions(self) -> dict[Path, str]:
        """The files that describe the results, with their text. An empty text means that the file must not exist."""
        texts = {}
        if self.options.settings.name:  # which image each number stands for
            texts[IMAGE_LIST] = "".join(f"{files[0].resolve()}\n" for files in self.cases.values())
        if self.options.probabilities:
            texts[CHANNELS_FILE] = self._describe_channels()
        if self.model.task.writes_masks:
            record = self.model.task.label_record()
            texts[label_record.FILE_NAME] = "" if record == LabelRecord() else record.text()
        return {self.out / name: text for name, text in texts.items()}

    @cached_property
    def _texts(self) -> dict[str, str]:
        preprocessor = self.model.preprocessor
        return preprocessor.read_texts(self.inputs) if isinstance(preprocessor, TextPreprocessor) else {}

    @cached_property
    def _training_checksums(self) -> set[str]:
        checksums: set[str] = set()
        for part in self.model.parts:
            if isinstance(part.preprocessor, PlanPreprocessor) and part.preprocessor.data.provenance:
                checksums.update(part.preprocessor.data.provenance.trained_checksums)
        return checksums

    def _describe_file(self, path: Path) -> list[str]:
        with wrap_errors(path):
            if format_name(path) == "hdf5":
                content = _array_digest(path)
            else:
                content = input_digest(list_source_files(path), partial(self._checksums.hash_files, [path]))
            return [content, path.relative_to(container(path)).as_posix()]

    def _describe_channels(self) -> str:
        outputs = self.model.task.outputs
        if not outputs.value_ranges:
            return ""
        stored = [0, 255 if self.options.settings.store == "uint8" else 1]
        ranges = zip(outputs.names, outputs.value_ranges, strict=True)
        channels = [{"name": name, "stored": stored, "means": value_range} for name, value_range in ranges]
        return json.dumps({"format": 1, "channels": channels}, indent=1) + "\n"


def _find_cases(model: Model, paths: Sequence[Path], out: Path, faults: Faults, *, is_numbered: bool) -> _FoundCases:
    channels = model.preprocessor.reading.count_file_channels(model.preprocessor.channels)
    volumes = model.preprocessor.takes_volumes
    if model.task.table:  # a data folder stands for its images
        paths = [path / "images" if (path / "images").is_dir() and not image_files(path) else path for path in paths]
    roots = [path for path in paths if model.task.reads_class_folders and has_class_folders(path, volumes=volumes)]
    paths = [path for path in paths if path not in roots]
    groups = [[path] for path in paths] if is_numbered and channels == 1 else [paths]  # names may repeat
    found: _FoundCases = []
    namings = model.preprocessor.channel_namings
    if channels == 1 and model.preprocessor.normalisation[0].air is not None:
        namings = [*(namings or [("0",)]), ("CT",)]  # by which an archive's series are chosen
    for group in groups:
        found += group_inputs(group, channels, faults, volumes=volumes, out=out, namings=namings).items()
    for root in roots:
        cases, _ = list_class_folders(root, faults)
        warn_of_skipped_folders(root, (files[0] for files in cases.values()), out, faults)
        found += cases.items()
    positions = {path: position for position, path in reversed(list(enumerate(paths)))}

    def input_position(image: Path) -> int:
        return next((positions[path] for path in (image, *image.parents) if path in positions), 0)

    found.sort(key=lambda case: input_position(case[1][0]))
    return [image for case, files in found for image in _split_images(case, files)]


def _split_images(case: str, files: tuple[Path, ...]) -> _FoundCases:
    """Return a case for each of the images in a case's files, such as their stage positions."""
    try:
        images = list(zip(*map(list_images, files), strict=False))
    except InputError:  # a damaged file is reported when its case is read
        return [(case, files)]
    return [(f"{case}_s{paths[0].name}", paths) for paths in images] if len(images) > 1 else [(case, files)]


def _array_digest(path: Path) -> str:
    """Return the digest of one array, ignoring any others in its file. A large array is sampled in boxes."""
    volume = read(path)
    dims = len(volume.shape)
    blocks = Blocks(volume.shape, (_BOX_SIDES[dims],) * dims)
    total = hashlib.sha256(repr((volume.shape, volume.affine.tolist())).encode())
    for box in islice(blocks.boxes(), 0, None, math.ceil(len(blocks) / _MAX_BOXES)):
        total.update(volume.read(box).tobytes())
    return total.hexdigest()
