"""A task's part in prediction: what its outputs are, how they are decoded, and which files they go to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from segwright.config import Config
from segwright.data.label_record import LabelRecord
from segwright.data.labels.scheme import LabelScheme
from segwright.errors import InputError
from segwright.inference.confidence import Confidence
from segwright.inference.decoding import activate, allocate_maps, decide, split_maps
from segwright.inference.options import Options
from segwright.inference.prediction import BlendedScores, OutputSpec, Prediction
from segwright.inference.tta import compute_uncertainty
from segwright.planning.plan import DataProfile, Plan
from segwright.plugins import load_plugin
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume


@dataclass(frozen=True)
class DecodingMemory:
    """The bytes that decoding one image takes, beyond those of its mask and its maps."""

    held: float = 0
    """The bytes in use while the network runs."""
    peak: float = 0
    """The additional peak bytes after the network has finished."""


@dataclass(frozen=True)
class TuningTime:
    """The seconds of a run's budget to keep for tuning."""

    search: float = 0
    decoding: float = 0
    """The time to decode the validation cases once the search has ended."""


@dataclass(eq=False)
class TaskPrediction:
    """Turns a network's scores into a mask. Subclass `TablePrediction` for a result that is a table.

    By default the outputs are the label's classes. A task with other outputs overrides `activate` and `decide`, or
    `decode` if a voxel's class depends on more than its own scores.
    """

    name: str
    labels: LabelScheme
    plan: Plan | None = None
    """Only nnU-Net's models and text classifiers lack `plan` and `data`."""
    data: DataProfile | None = None
    tuned: Mapping[str, Any] = field(default_factory=dict)
    """The values that the model's file stores under the `tuned_keys`."""

    writes_masks: ClassVar[bool] = True
    table: ClassVar[str | None] = None
    """The name of the CSV file that gets each case's `rows`."""
    columns: ClassVar[Sequence[str]] = ()
    """The table's columns, after `case`."""
    maps: ClassVar[tuple[str, ...]] = ()
    """The names of the one-channel maps that every prediction has."""
    case_table_folder: ClassVar[str | None] = None
    """The folder that gets a CSV file of `case_table` for each case."""
    reads_class_folders: ClassVar[bool] = False
    """Whether the input images may be sorted into a folder for each class."""
    meaning: ClassVar[str] = ""
    """How to read the outputs that the task's planning names, for the users of an export."""
    setting_sections: ClassVar[Mapping[str, type[Config]]] = {}
    """The task's sections of `predict --set`. The sections that were given are in `options.settings.model_extra`."""
    output_settings: ClassVar[tuple[str, ...]] = ()
    """The plan's sections that define what the outputs mean. An ensemble's models must agree in them."""
    tuned_keys: ClassVar[tuple[str, ...]] = ()
    """The keys under which a model file stores the settings that were tuned after training."""
    numbers_objects: ClassVar[bool] = False
    """Whether a mask's values are the ids of objects, which `objects.csv` then measures."""
    block_steps: ClassVar[type | None] = None
    """A subclass of `blocks.steps.Steps`. It lets a task that overrides `decode` predict in blocks."""

    def __post_init__(self) -> None:
        self.class_names = [structure.name for structure in self.labels.structures]
        self.outputs = self.describe_outputs()

    @property
    def ids_per_object(self) -> int:
        """How many consecutive ids an object takes, or 0 in a mask of classes."""
        return int(self.numbers_objects)

    @property
    def object_classes(self) -> dict[int, str]:
        """The name of each class that objects can have, by the number of its output channel, from 1."""
        return {}

    def describe_outputs(self) -> OutputSpec:
        """Describe the network's output channels: the outputs that the task's planning names, or else the classes."""
        labels = self.labels
        names = self.plan.planning.output_names(self.plan, self.data) if self.plan and self.data else []
        if names:
            return OutputSpec(names=names, activate=self.activate, meaning=self.meaning)
        by_channel = dict(zip(labels.structure_outputs(), self.class_names, strict=True))
        names = [by_channel.get(channel, "background") for channel in range(labels.outputs)]
        meaning = "Each channel is a mask above 0.5." if labels.regions else "The highest channel is the class."
        return OutputSpec(names=names, activate=partial(activate, scheme=labels), meaning=meaning, classes=labels)

    def activate(self, logits: Tensor) -> Tensor:
        """Return the scores to average, from channels-first logits of the outputs that the task's planning names."""
        return logits

    def decide(self, scores: Tensor) -> Tensor:
        """Return each voxel's class index, as integers, for a tile of channels-first scores on the image's grid."""
        return decide(scores, self.labels)

    def decode(self, scores: BlendedScores) -> Prediction:
        """Return the prediction for one image, on its grid. The full scores are kept only if maps are requested."""
        options = scores.options
        outputs = self.outputs
        confidence = Confidence(self.labels)
        decide_tile = partial(decide, scheme=self.labels, logits=True) if scores.are_logits else self.decide

        def measure(slab: Tensor) -> Tensor:
            if options.confidence:
                confidence.add(outputs.activate(slab) if scores.are_logits else slab[: outputs.channels])
            return compute_uncertainty(slab, sigmoid=outputs.is_sigmoid) if options.uncertainty else slab

        maps = allocate_maps(scores, outputs) if options.probabilities or options.uncertainty else None
        slabs = map(measure, scores.slabs)
        is_convex = type(self).decide is TaskPrediction.decide
        classes = scores.inverse.restore(slabs, lambda x: decide_tile(x[: outputs.channels]), maps, is_convex=is_convex)
        mask = self.labels.to_values(classes)
        del classes
        typical = self.data.typical if self.data else None
        return Prediction(
            mask=scores.image.holding(mask[None]),
            maps={} if maps is None else split_maps(maps, scores, outputs),
            confidence=confidence.estimate(scores.image, mask, typical) if options.confidence else None,
        )

    def postprocessing(self) -> list[Callable[[Array], None]]:
        """Return the steps that change a mask's array in place, unless `--no-postprocessing` is given."""
        return []

    def check_options(self, options: Options) -> None:
        """Raise an `InputError` for options that do not apply to this task."""
        for section in options.settings.model_extra or ():
            if section not in self.setting_sections:
                raise self._refusal(f"The settings of the {section} are")
        if options.link and self.ids_per_object != 1:
            raise self._refusal("--link, which joins objects that have one id each, is")
        if (options.uncertainty or options.confidence) and not self.outputs.classes:
            raise self._refusal("Uncertainty and confidence, which are measured for the classes of voxels, are")

    def result(self, prediction: Prediction) -> Any:
        """Return what `Model.predict` returns."""
        assert prediction.mask
        return self.encode_mask(prediction.mask)

    def encode_mask(self, mask: Volume) -> Volume:
        """Return the mask as it is saved: in colour if the labels were, or with a channel for each class."""
        return mask.holding(self.labels.to_stored(mask.array[0]))

    def rows(self, prediction: Prediction) -> list[list[Any]]:
        """Return one case's rows of the table, with a cell for each of the `columns`."""
        return [[prediction.values[column] for column in self.columns]]

    def case_table(self, mask: Volume, options: Options) -> Iterable[list[Any]]:
        """Return the header and the rows of the per-case table, for a task with a `case_table_folder`."""
        raise NotImplementedError

    def label_record(self) -> LabelRecord:
        """Return how the training labels were read. It is kept beside the masks, so that `evaluate` does the same."""
        labels = self.labels
        record = LabelRecord(
            task=self.name,
            labels={s.name: s.values[0] if s.bit is None else s.bit + 1 for s in labels.structures if labels.by_name},
            regions={s.name: s.values for s in labels.structures if labels.paint},
            regions_class_order=labels.paint or (),
            ignore=labels.ignore,
            overlap=labels.overlap or None,
        )
        if self.plan is None:
            return record
        # For objects and overlapping masks, `labels.ignore` is an internal value, not the user's.
        ignore = labels.ignore if self.plan.ignore is None else self.plan.ignore
        reading = {
            "threshold": self.plan.threshold,
            "trust_grid": self.plan.trust_grid,
            "structures": self.plan.structures,
        }
        return record.model_copy(update={"ignore": ignore, "spacing": self.plan.spacing or (), **reading})

    def decoding_memory(self, voxels: int, network_voxels: int, options: Options) -> DecodingMemory:
        """Return the memory that `decode` needs, from an image's voxel counts on its own grid and on the network's."""
        return DecodingMemory()

    def estimate_tuning(self, cases: int, voxels: float, budget: float) -> TuningTime:
        """Return the time that `tune` needs for `cases` cases of `voxels` voxels each, out of a `budget` in seconds."""
        return TuningTime()

    def tune(
        self, cases: Iterable[tuple[str, BlendedScores, Any]], total: int, deadline: float, time: TuningTime
    ) -> tuple[dict[str, Any], dict[str, Prediction]]:
        """Return values for the `tuned_keys`, and the final prediction of each case that they were chosen on.

        `cases` yields the name, the scores and the label of `total` validation cases, and predicts each case only when
        it is read. All cases should be scored by `deadline`, on the clock of `time.monotonic`.
        """
        return {}, {}

    def describe_decoding(self) -> object:
        """Return the settings that `block_steps` decode by, as plain data. A job resumes only if they are the same."""
        return None

    def describe_tuning(self, cases: int) -> dict[str, Any]:
        """Return the entries of a run's `validation.json` that describe the settings tuned on `cases` cases."""
        return {}

    def _refusal(self, subject: str) -> InputError:
        return InputError(f"{subject} not for a model of the task {self.name}. Leave that out.")


class TablePrediction(TaskPrediction, ABC):
    """Turns a network's scores into rows of a table. A subclass sets `table` and `columns`, and writes `decode`."""

    writes_masks: ClassVar[bool] = False

    def describe_outputs(self) -> OutputSpec:
        is_whole_image = self.plan is not None and self.plan.planning.whole_images
        return replace(super().describe_outputs(), classes=None, is_whole_image=is_whole_image)

    @abstractmethod
    def decode(self, scores: BlendedScores) -> Prediction:
        """Return a prediction with a value for each of the `columns`. `scores.join()` returns the full scores."""

    def check_options(self, options: Options) -> None:
        settings = options.settings
        if options.probabilities or options.uncertainty or options.confidence:
            raise self._refusal("Probability maps, uncertainty and confidence are")
        if options.combine != "mean":
            raise self._refusal(f"The {options.combine} of the passes is")
        if settings.output_scale or settings.store != "float32":
            raise self._refusal("output_scale and store are")
        if self.outputs.is_whole_image and (settings.window or settings.stride or settings.pad):
            raise self._refusal("window, stride and pad are")
        super().check_options(options)

    def result(self, prediction: Prediction) -> Any:
        return prediction.values

    def label_record(self) -> LabelRecord:
        return LabelRecord(threshold=self.plan.threshold if self.plan else None)

    def decoding_memory(self, voxels: int, network_voxels: int, options: Options) -> DecodingMemory:
        scores = 4 * network_voxels * self.outputs.channels
        resized_maps = 8 * voxels * len(self.maps)
        return DecodingMemory(scores, 3 * (scores + resized_maps))


def build_task(plan: Plan, data: DataProfile, record: Mapping[str, Any] | None = None) -> TaskPrediction:
    """Return the prediction part of the plan's task, with the tuned settings from a model file's `record`."""
    task = load_plugin("tasks", plan.task).prediction
    tuned = {key: value for key, value in (record or {}).items() if key in task.tuned_keys}
    return task(plan.task, data.labels, plan, data, tuned)
