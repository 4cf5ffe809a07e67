"""The plan, which contains every choice that shapes a run, and the profile of the data that it was made for."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter, model_validator

from segwright.config import Axis, Config, UnitInterval
from segwright.data.images.channel_selection import Channels
from segwright.data.images.rules import VERSION_1_RULES, ReadingRules
from segwright.data.labels.scheme import LabelScheme
from segwright.data.labels.selection import Selection
from segwright.data.splits.chunks import Chunks
from segwright.engine.hardware import Precision
from segwright.engine.optimizers import OptimizerConfig
from segwright.engine.schedules import Schedule
from segwright.engine.validation import ValidationConfig
from segwright.methods.base import Method, built_in_methods, require_compatible
from segwright.methods.user_parts import Custom
from segwright.networks.architecture import Architecture
from segwright.networks.custom_architecture import Network
from segwright.networks.selection import NetworkSettings, check_network, select_architecture
from segwright.networks.structure import NetworkStructure
from segwright.planning.distribution.checks import TrainingDistribution
from segwright.planning.distribution.sizes import TypicalSize
from segwright.planning.distribution.typical_case import TypicalCase
from segwright.planning.observers import PicturesConfig, ReportConfig, TensorBoardConfig
from segwright.planning.training_images import TrainingImages
from segwright.plugins import iterate_tasks, load_plugin
from segwright.preprocessing.inverse import Grids, require_dims
from segwright.preprocessing.normalisation import Normalisation
from segwright.sampling.augmentation import Augmentation
from segwright.sampling.sections import Sections
from segwright.volumes.base import Unit
from segwright.volumes.calibration import Spacing
from segwright.volumes.orientation import canonical_orientation, order_for_slices
from segwright.volumes.volume import Volume

GRID_SETTINGS = ("preprocessing", "crop", "target_spacing", "slice_axis", "image_side", "normalisation", "patch")
"""The settings that decide what a network sees of an image."""


class DataProfile(Config):
    """The properties of its training data that a model stores. These are facts, not settings."""

    channels: tuple[str, ...]
    labels: LabelScheme
    unit: Unit
    assumed_spacing: tuple[PositiveFloat, ...]
    """For images that specify no voxel size, and for all images if `unit` is voxels."""
    seen: TrainingDistribution | None = None
    reading: ReadingRules = VERSION_1_RULES
    provenance: TrainingImages | None = None
    typical: TypicalCase | None = None
    size: TypicalSize | None = None
    colours: dict[str, str] = Field(default_factory=dict)
    """Each class's colour in the training labels, if they were DICOM objects."""

    @property
    def dims(self) -> int:
        return len(self.assumed_spacing)


class Plan(Config):
    """Every choice that shapes a run, as plain data. `docs/reference/settings.md` describes the settings.

    The fields are the settings that all runs share. The sections of the task, of the architectures and of the built-in
    methods are attributes beside them, such as `plan.network` and `plan.ema`. Another task's sections are absent.
    Lists with a number for each axis run (z, y, x) or (y, x).
    """

    model_config = ConfigDict(extra="allow")

    task: str = "semantic"
    target: str | None = None
    field: str | None = None
    preset: Literal["nnunet", "nnunet-resenc-m", "nnunet-resenc-l", "nnunet-resenc-xl"] | None = None
    channels: Channels = ()
    spacing: Spacing = None
    threshold: float | None = None
    trust_grid: bool = False
    ignore: int | None = None
    structures: Selection = ()
    overlap: bool = False
    partial_labels: bool = False
    scribbles: bool | None = None
    chunks: Chunks = Field(default_factory=Chunks)
    preprocessing: Literal["robust", "segwright", "nnunet"] = "segwright"
    crop: bool
    input_scale: tuple[PositiveFloat, ...] | None = None
    target_spacing: tuple[PositiveFloat, ...]
    slice_axis: Axis | None = None
    image_side: PositiveInt | None = None
    normalisation: tuple[Normalisation, ...]
    patch: tuple[Annotated[int, Field(ge=1, le=4096)], ...]
    wide_windows: bool = False
    batch: int = Field(ge=1, le=4096)
    accumulate: int = Field(default=1, ge=1, le=4096)
    foreground_share: UnitInterval
    augmentation: Augmentation = Field(default_factory=Augmentation)
    sections: Sections = Field(default_factory=Sections)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: Schedule = Field(default_factory=Schedule)
    precision: Precision
    compile: bool = False
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    custom: Custom = Field(default_factory=Custom)
    report: ReportConfig = Field(default_factory=ReportConfig)
    pictures: PicturesConfig = Field(default_factory=PicturesConfig)
    tensorboard: TensorBoardConfig = Field(default_factory=TensorBoardConfig)
    others: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The sections of other packages' methods, left as they are so that a model predicts without those packages."""

    if TYPE_CHECKING:

        def __getattr__(self, section: str) -> Any: ...

    @property
    def planning(self) -> Any:
        """The task's `TaskPlanning`."""
        return find_planning(self.task)

    @property
    def methods(self) -> dict[str, Method]:
        """The methods that are turned on, by name, in the order in which they apply."""
        enabled = {name: section for name, section in self.others.items() if section.get("enabled")}
        installed = {name: load_plugin("methods", name)(**section) for name, section in enabled.items()}
        return self._built_in_methods | installed

    @property
    def structure(self) -> NetworkStructure:
        return NetworkStructure(cells=self.cells, grown=self.grown)

    @property
    def final_cost_factor(self) -> float:
        """The most that the run's final network may cost, as a multiple of the planned network's cost."""
        return math.prod(method.cost_factors().final for method in self._built_in_methods.values())

    def restructure(self, changes: Mapping[str, Any]) -> Self:
        """Return the plan with the cells or dendrites that the run's methods added to the network."""
        structure = NetworkStructure.model_validate(changes)
        return self.model_copy(update={name: getattr(structure, name) for name in changes})

    def grids(self, image: Volume, data: DataProfile, name: object) -> Grids:
        """Return the orientation and voxel sizes with which an image goes to the network. Only its header is read."""
        image = data.reading.resolve_spacing(image, name)
        require_dims(image, data.dims, name)
        orientation = canonical_orientation(image, data.dims)
        spacing = data.assumed_spacing
        if image.unit == data.unit == "mm":
            spacing = tuple(image.spacing[axis] for axis in orientation.order)
        if not self.planning.whole_images:
            order = order_for_slices(spacing, self.slice_axis)
            orientation = replace(orientation, order=tuple(orientation.order[n] for n in order))
            spacing = tuple(spacing[n] for n in order)
            target = tuple(spacing[n] if n == self.slice_axis else size for n, size in enumerate(self.target_spacing))
            return Grids(orientation, spacing, target, side=self.image_side)
        target = tuple(np.multiply(spacing, orientation.shape) / self.patch)
        return Grids(orientation, spacing, target, self.patch if self.preprocessing == "robust" else None)

    def architecture(self, data: DataProfile, network: Network | None = None) -> Architecture:
        """Return the plan's architecture for `data`. `network` is a custom network, if one was passed in Python."""
        return select_architecture(self, len(data.channels), self.planning.head(self, data), network)

    @property
    def _built_in_methods(self) -> dict[str, Method]:
        return {name: getattr(self, name) for name in built_in_methods() if getattr(self, name).enabled}

    @model_validator(mode="before")
    @classmethod
    def _validate_sections(cls, values: Any) -> Any:
        """Have each part validate its own sections. Other tasks' sections are dropped if they equal their defaults."""
        if not isinstance(values, dict) or not isinstance(values.get("task", ""), str):
            return values
        task = values.get("task", "semantic")
        sections: dict[str, Any] = {}
        for part in (NetworkSettings, find_planning(task).settings):
            sections.update(part.model_validate({name: values[name] for name in part.model_fields if name in values}))
        for name, method in built_in_methods().items():
            sections[name] = method.model_validate(values.get(name, {}))
        for section in sections.values():
            for config in section if isinstance(section, tuple) else [section]:
                if isinstance(config, Config):
                    config.model_rebuild()  # builds its deferred serialiser, which pydantic needs for an extra field
        for name in sorted(values.keys() - sections.keys() - cls.model_fields.keys()):
            fields = (other.planning.settings.model_fields.get(name) for _, other in iterate_tasks())
            field = next(filter(None, fields), None)
            if field is None:
                raise ValueError(f"{name} is not a setting")
            default = field.get_default(call_default_factory=True)
            if TypeAdapter(field.annotation).validate_python(values[name]) != default:
                raise ValueError(describe_wrong_task(name, task))
        return {name: value for name, value in values.items() if name in cls.model_fields} | sections

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        is_used = {
            "preset": self.preset or self.preprocessing == "nnunet",
            "target": self.target,
            "ignore": self.ignore is not None,
            "structures": self.structures,
            "chunks": self.chunks.enabled,
            "sections": self.sections.enabled,
            "custom.loss": self.custom.loss,
            "deep_supervision": self.deep_supervision.enabled,
            "transformer": self.transformer.enabled,
            "search": self.search.enabled,
            "cells": self.cells.down,
        }
        for name, used in is_used.items():
            if used and name not in self.planning.shared_settings:
                raise ValueError(describe_wrong_task(name, self.task))
        self.planning.check_plan(self)
        return self

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        for name in ("mirror_axes", "turn_axes", "warp_axes"):
            axes = getattr(self.augmentation, name)
            if len(set(axes)) != len(axes) or any(axis >= len(self.patch) for axis in axes):
                raise ValueError(f"augmentation.{name} must be distinct axes from 0 to {len(self.patch) - 1}")
        if self.slice_axis is not None and (len(self.patch) != 3 or not self.planning.allows_slices):
            raise ValueError("slice_axis is for the semantic segmentation of volumes")
        if self.image_side and (len(self.patch) != 2 or self.chunks.enabled or not self.planning.allows_image_side):
            raise ValueError("image_side is for the semantic segmentation of 2D images, without chunks")
        if any(channel.clip and channel.clip[0] >= channel.clip[1] for channel in self.normalisation):
            raise ValueError("normalisation: clip must be [low, high]")
        for name, method in self._built_in_methods.items():
            if self.batch < method.least_batch:
                raise ValueError(f"{name} needs a batch of at least {method.least_batch}")
            if self.compile and method.changes_network:
                raise ValueError(f"compile cannot go with {name}, which changes the network")
        require_compatible(self._built_in_methods)
        check_network(self)
        return self


def find_planning(task: str) -> Any:
    """Return the `TaskPlanning` of the task with that name."""
    return load_plugin("tasks", task).planning


def describe_wrong_task(setting: str, task: str) -> str:
    """Return the message for a setting that the task does not support."""
    parts = {name: other.planning for name, other in iterate_tasks()}
    tasks = [name for name, part in parts.items() if setting in {*part.shared_settings, *part.settings.model_fields}]
    return f"{setting} is for the task {' or '.join(tasks)}, and this is {task}"
