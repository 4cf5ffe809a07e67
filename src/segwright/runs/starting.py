"""Opens what `--init` names, and starts a run from a trained model: Segwright's, or nnU-Net's."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import nn

from segwright.data.description import name_key
from segwright.data.images.rules import ReadingRules
from segwright.data.labels.scheme import LabelScheme
from segwright.errors import InputError, format_list
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.loading import load_model
from segwright.networks.adapting import ShapeChange, load_matching_weights
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import is_ct
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.planner import PlanResult, Resources, make_plan
from segwright.planning.settings import Settings
from segwright.runs.job import Job
from segwright.runs.pretrained import find_pretrained
from segwright.runs.warm_start import WarmStart, require_kept

_FINE_TUNING_RATE = 0.3  # of the rate from scratch
_MAX_SPACING_RATIO = 2
log = logging.getLogger(__name__)


def open_warm_start(job: Job) -> WarmStart:
    """Return the weights that the job's `--init` names."""
    assert job.init
    if job.settings.get("search.enabled"):
        raise InputError("search and --init cannot go together: the network that it finds trains from scratch.")
    pretrained = find_pretrained(job.init)
    return pretrained or ModelStart(job.init, load_model([job.init], torch.device("cpu"), network=job.own.network))


class ModelStart(WarmStart):
    """A trained model. The run keeps its architecture, and its voxel size and CT window where they suit the data."""

    def __init__(self, path: Path, model: Model) -> None:
        if model.preprocessor.takes_texts:
            raise InputError(f"{path}: classifies texts, and this needs a model of images. Give another.")
        if model.ensemble.is_onnx:
            raise InputError(f"{path}: an ONNX model cannot be trained. Give the run, or its .safetensors export.")
        self.path = path
        self.model = model
        self.file_names = next((names for names in model.preprocessor.channel_namings if len(names) > 1), ())
        self._architecture = model.ensemble.architecture
        self._task = "semantic"
        self._task_settings: Settings = {}
        self._output_names: list[str] = []
        if isinstance(model.preprocessor, PlanPreprocessor):
            plan = model.preprocessor.plan
            self._task = plan.task
            self._task_settings = plan.planning.kept_settings(plan)
            self._output_names = plan.planning.output_names(plan, model.preprocessor.data)

    def order_channels(self, reading: ReadingRules) -> ReadingRules:
        return reading.adopt_channel_order(self.model.preprocessor.reading)

    def plan(self, fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
        architecture = self._architecture
        data = fingerprint.data
        if architecture.dims != data.dims:
            raise InputError(
                f"{self.path}: is a {architecture.dims}D model, but the data is {data.dims}D. Give another."
            )
        channels = list(map(name_key, data.channels))
        expected = list(map(name_key, self.file_names))
        if channels != expected and sorted(channels) == sorted(expected):
            log.warning(
                "%s was trained on the channels %s, but this data declares another order.",
                self.path,
                format_list(self.file_names),
            )
        layers = architecture.kept_settings()
        require_kept(layers, settings, architecture.adjustable_settings)
        kept = layers | (self._task_settings if fingerprint.task == self._task else {})
        draft = make_plan(fingerprint, resources, kept | settings).plan
        outputs = (draft.task, data.labels, draft.planning.output_names(draft, data))
        if "grown" in kept and outputs != (self._task, self.model.labels, self._output_names):
            sites = architecture.structure.grown
            kept["grown"] = [site.model_dump() for site in sites if not architecture.is_output_layer(site)]
        kept |= self._kept_preprocessing(draft, fingerprint)
        kept["optimizer.lr"] = float(f"{draft.optimizer.lr * _FINE_TUNING_RATE:.2g}")

        planned = make_plan(fingerprint, resources, kept | settings)
        for key in kept.keys() - settings.keys():
            planned.reasons[key] = ""
            # An architecture's section has one reason for all its settings.
            planned.reasons[key.partition(".")[0] if key in layers else key] = "As in the model that it starts from."
        if "optimizer.lr" not in settings:
            planned.reasons["optimizer.lr"] = "Lower than from scratch, so that what was learnt is kept."
        return planned

    def load(self, network: nn.Module, plan: Plan, data: DataProfile) -> dict[str, list[str]]:
        """Load the weights of the model's first network."""
        names = plan.planning.output_names(plan, data)
        if names:
            earlier = list(map(name_key, self._output_names)) if plan.task == self._task else []
            sources = [earlier.index(key) if key in earlier else None for key in map(name_key, names)]
            rows = {name: row for row, name in enumerate(names)}
        else:
            sources = (
                [None] * data.labels.outputs if self._output_names else _match_classes(self.model.labels, data.labels)
            )
            rows = dict(zip((s.name for s in data.labels.structures), data.labels.structure_outputs(), strict=True))
        old_outputs = len(self._output_names) or self.model.labels.outputs
        change = ShapeChange(self._architecture.channels, old_outputs, len(data.channels), sources)
        tensors = load_matching_weights(network, self.model.ensemble.weights[0](), change)
        lists = [f"{kind}: {format_list(listed, 6) or 'none'}" for kind, listed in tensors.items() if kind != "loaded"]
        new = format_list((name for name, row in rows.items() if sources[row] is None), 8) or "none"
        message = "Starting from %s. Tensors loaded: %d; %s. New classes: %s."
        log.info(message, self.path, len(tensors["loaded"]), "; ".join(lists), new)
        return tensors

    def _kept_preprocessing(self, draft: Plan, fingerprint: Fingerprint) -> Settings:
        preprocessor = self.model.preprocessor
        kept: Settings = {}
        ratios = np.abs(np.log(np.divide(preprocessor.spacing, draft.target_spacing)))
        if (ratios < np.log(_MAX_SPACING_RATIO)).all() and not draft.planning.whole_images:
            kept["target_spacing"] = list(preprocessor.spacing)
        windows = preprocessor.normalisation
        has_same_channels = len(windows) == len(draft.normalisation)
        if has_same_channels and all(window.clip and is_ct(fingerprint, c) for c, window in enumerate(windows)):
            pairs = zip(windows, draft.normalisation, strict=True)
            kept["normalisation"] = [window.model_dump(mode="json") | {"air": planned.air} for window, planned in pairs]
        return kept


def _match_classes(old: LabelScheme, new: LabelScheme) -> list[int | None]:
    """Return the old output that each new one continues. Classes match by name, and unnamed ones by value."""
    sources: list[int | None] = [None] * new.outputs
    if old.regions != new.regions:
        return sources
    if not new.regions:
        sources[0] = 0  # the background
    for structure, row in zip(new.structures, new.structure_outputs(), strict=True):
        for earlier, source in zip(old.structures, old.structure_outputs(), strict=True):
            if structure.name.isdecimal() or earlier.name.isdecimal():
                matches = earlier.values == structure.values
            else:
                matches = name_key(earlier.name) == name_key(structure.name)
            if matches:
                sources[row] = source
    return sources
