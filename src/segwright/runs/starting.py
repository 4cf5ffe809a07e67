"""Starts a run from what `--init` names: a trained model, Segwright's or nnU-Net's, or a pre-trained encoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from segwright.choices import flatten_section
from segwright.data.description import name_key
from segwright.data.labels.scheme import LabelScheme
from segwright.errors import InputError, format_list
from segwright.inference.checkpoints import checkpoint_path
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.loading import load_model
from segwright.logs import log
from segwright.networks.selection import ADJUSTABLE_SETTINGS
from segwright.networks.transformer import CHANNELS, Kind, TransformerConfig, fine_tuning_settings, image_kind
from segwright.networks.unet_rules import UNetSize
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.grid_rules import is_ct
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.planner import PlanResult, Resources, make_plan
from segwright.planning.settings import Settings
from segwright.planning.view_rules import find_image_side
from segwright.runs.job import Job
from segwright.storage.checkpoint import Checkpoint, read_checkpoint

_Weights = Mapping[str, Tensor]
_FINE_TUNING_LR_FACTOR = 0.3  # relative to the learning rate for training from scratch


class ModelStart:
    """A trained model. The run keeps its architecture, and its voxel size and CT window where they suit the data."""

    def __init__(self, path: Path, model: Model) -> None:
        if model.preprocessor.takes_texts:
            raise InputError(f"{path}: classifies texts, and this needs a model of images. Give another.")
        if model.ensemble.is_onnx:
            raise InputError(f"{path}: an ONNX model cannot be trained. Give the run, or its .safetensors export.")
        self.path = path
        self.model = model
        self.file_names = next((names for names in model.preprocessor.channel_namings if len(names) > 1), ())
        """The channel names that order a case's files as the weights expect."""
        self._architecture = model.ensemble.architecture
        self._task = "semantic"
        self._task_settings: Settings = {}
        self._output_names: list[str] = []
        self._scales_images = False
        if isinstance(model.preprocessor, PlanPreprocessor):
            plan = model.preprocessor.plan
            self._task = plan.task
            self._scales_images = bool(plan.image_side)
            self._task_settings = plan.planning.kept_settings(plan)
            self._output_names = plan.planning.output_names(plan, model.preprocessor.data)

    def plan(self, fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
        """Return a plan whose network is compatible with these weights."""
        architecture = self._architecture
        data = fingerprint.data
        dims = architecture.dims
        if dims != data.dims:
            raise InputError(f"{self.path}: is a {dims}D model, but the data is {data.dims}D. Give another.")
        channels = list(map(name_key, data.channels))
        expected = list(map(name_key, self.file_names))
        if channels != expected and sorted(channels) == sorted(expected):
            message = "%s was trained on the channels %s, but this data declares another order."
            log.warning(message, self.path, format_list(self.file_names))
        layers = architecture.kept_settings()
        _require_unchanged(layers, settings)
        kept = layers | (self._task_settings if fingerprint.task == self._task else {})
        if self._scales_images and fingerprint.task == self._task and find_image_side(fingerprint):
            kept["image_side"] = find_image_side(fingerprint)
        draft = make_plan(fingerprint, resources, kept | settings).plan
        outputs = (draft.task, data.labels, draft.planning.output_names(draft, data))
        if "grown" in kept and outputs != (self._task, self.model.labels, self._output_names):
            sites = architecture.structure.grown
            kept["grown"] = [site.model_dump() for site in sites if not architecture.is_output_layer(site)]
        kept |= self._inherit_preprocessing(draft, fingerprint)
        kept["optimizer.lr"] = float(f"{draft.optimizer.lr * _FINE_TUNING_LR_FACTOR:.2g}")

        planned = make_plan(fingerprint, resources, kept | settings)
        for key in kept.keys() - settings.keys():
            planned.reasons[key] = ""
            # An architecture's section has one reason for all its settings.
            planned.reasons[key.partition(".")[0] if key in layers else key] = "As in the model that it starts from."
        if "optimizer.lr" not in settings:
            planned.reasons["optimizer.lr"] = "Lower than from scratch, so that what was learnt is kept."
        return planned

    def load(self, network: nn.Module, plan: Plan, data: DataProfile) -> dict[str, list[str]]:
        """Load the first network's weights. Return the names that were loaded, reshaped, missing and unexpected."""
        labels = data.labels
        names = plan.planning.output_names(plan, data)
        if names:
            earlier = list(map(name_key, self._output_names)) if plan.task == self._task else []
            sources = [earlier.index(key) if key in earlier else None for key in map(name_key, names)]
            rows = {name: row for row, name in enumerate(names)}
        else:
            sources = [None] * labels.outputs if self._output_names else _match_classes(self.model.labels, labels)
            rows = dict(zip((s.name for s in labels.structures), labels.structure_outputs(), strict=True))
        old_outputs = len(self._output_names) or self.model.labels.outputs
        channels = (self._architecture.channels, len(data.channels))
        tensors = _load_matching_weights(network, self.model.ensemble.weights[0](), channels, old_outputs, sources)
        lists = [f"{kind}: {format_list(listed, 6) or 'none'}" for kind, listed in tensors.items() if kind != "loaded"]
        new = format_list((name for name, row in rows.items() if sources[row] is None), 8) or "none"
        message = "Starting from %s. Tensors loaded: %d; %s. New classes: %s."
        log.info(message, self.path, len(tensors["loaded"]), "; ".join(lists), new)
        return tensors

    def _inherit_preprocessing(self, draft: Plan, fingerprint: Fingerprint) -> Settings:
        preprocessor = self.model.preprocessor
        kept: Settings = {}
        ratios = np.abs(np.log(np.divide(preprocessor.spacing, draft.target_spacing)))
        is_relative = draft.planning.whole_images or draft.image_side or self._scales_images
        if (ratios < np.log(2)).all() and not is_relative:
            kept["target_spacing"] = list(preprocessor.spacing)
        windows = preprocessor.normalisation
        has_same_channels = len(windows) == len(draft.normalisation)
        if has_same_channels and all(window.clip and is_ct(fingerprint, c) for c, window in enumerate(windows)):
            pairs = zip(windows, draft.normalisation, strict=True)
            kept["normalisation"] = [window.model_dump(mode="json") | {"air": planned.air} for window, planned in pairs]
        return kept


class PretrainedStart:
    """The final checkpoint of a stage of pre-training."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path = path
        self.checkpoint = checkpoint
        self._plan = checkpoint.record["plan"]
        self.transformer = TransformerConfig.model_validate(self._plan["transformer"])
        self._is_unet = self._plan["network"] == "unet"

    def require(self, kind: Kind) -> None:
        """Refuse a kind of data that the encoder was not pre-trained on."""
        kinds = self.checkpoint.record["kinds"]
        if kind not in kinds:
            known = format_list(kinds)
            raise InputError(f"{self.path}: was pre-trained on {known}, but this data is {kind}. Add such a stage.")

    def plan(self, fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
        dims = fingerprint.data.dims
        self.require(image_kind(dims))
        if self._is_unet:
            kept = flatten_section("network", UNetSize.model_validate(self._plan["unet"]).config(dims))
            defaults: Settings = {"optimizer.slow": ["encoder."], "optimizer.slow_share": 0.3}
        else:
            kept = flatten_section("transformer", self.transformer) | {"transformer.enabled": True}
            defaults = fine_tuning_settings(self.transformer, dims, settings)
        _require_unchanged(kept, settings)
        planned = make_plan(fingerprint, resources, defaults | kept | settings)
        reasons = planned.reasons
        reasons.update(dict.fromkeys((defaults | kept).keys() - settings.keys(), ""))
        reasons["network"] = "That of the pre-trained U-Net." if self._is_unet else "The decoder on the transformer."
        reasons["transformer"] = "The pre-trained encoder."
        reasons["optimizer.slow"] = reasons["optimizer.slow"] or "Slower, so that what was learnt is kept."
        return planned

    def load(self, network: nn.Module, plan: Plan, data: DataProfile) -> dict[str, list[str]]:
        return self.load_encoder(network, image_kind(data.dims), len(data.channels))

    def load_encoder(self, network: nn.Module, kind: Kind, channels: int = 0) -> dict[str, list[str]]:
        """Load the encoder into a network for that kind of data, and for images with that many channels."""
        prefix = "" if self._is_unet else "transformer."
        weights = {  # without the other kinds' tokenizers
            prefix + name.removeprefix("body."): value
            for name, value in self.checkpoint.group("model").items()
            if name.startswith("body.") and (".tokenizers." not in name or f".tokenizers.{kind}." in name)
        }
        names = _load_matching_weights(network, weights, (CHANNELS.get(kind, 0), channels), 0, ())
        counts = (len(names[key]) for key in ("loaded", "reshaped", "missing"))
        log.info("Starting from %s. Tensors loaded: %d; adapted to the channels: %d; new: %d.", self.path, *counts)
        return names


WarmStart = ModelStart | PretrainedStart


def open_warm_start(job: Job) -> WarmStart:
    """Return the weights that the job's `--init` names."""
    assert job.init
    if job.settings.get("search.enabled"):
        raise InputError("search and --init cannot go together: the network that it finds trains from scratch.")
    pretrained = find_pretrained(job.init)
    return pretrained or ModelStart(
        job.init, load_model([job.init], torch.device("cpu"), network=job.user_parts.network)
    )


def find_pretrained(path: Path) -> PretrainedStart | None:
    """Return a pre-training run's last finished stage, or the stage with that folder or file, or else None."""
    file = path
    if (path / "pretraining.json").exists():
        stages = [stage for stage in path.glob("stages/*") if stage.name.isdecimal()]
        finished = [stage for stage in stages if checkpoint_path(stage, "final").exists()]
        if not finished:
            raise InputError(f"{path}: has no finished stage yet. Repeat its command.")
        file = checkpoint_path(max(finished, key=lambda stage: int(stage.name)), "final")
    elif path.is_dir() and (path.resolve().parent.parent / "pretraining.json").exists():
        file = checkpoint_path(path, "final")
    if file.suffix != ".safetensors" or not file.is_file():
        return None
    checkpoint = read_checkpoint(file)
    return PretrainedStart(path, checkpoint) if checkpoint.record.get("task") == "pretrain" else None


def _match_classes(old: LabelScheme, new: LabelScheme) -> list[int | None]:
    """Return, for each new output, the index of the matching old output. Classes match by name, or else by value."""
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


def _require_unchanged(kept: Settings, settings: Settings) -> None:
    for key, value in kept.items():
        if settings.get(key, value) != value and key not in ADJUSTABLE_SETTINGS:
            raise InputError(f"--init keeps the model's architecture, so {key} cannot be set. Leave it out.")


def _load_matching_weights(
    network: nn.Module, weights: _Weights, channels: tuple[int, int], old_outputs: int, sources: Sequence[int | None]
) -> dict[str, list[str]]:
    """Load the weights that fit. Return the names that were `loaded`, `reshaped`, `missing` and `unexpected`.

    `channels` is the old and new number of input channels. `sources` maps each new output to an old output, or None.
    """
    state = network.state_dict()
    names: dict[str, list[str]] = {"loaded": [], "reshaped": [], "missing": []}
    head = _find_head(weights, state, (old_outputs, len(sources)))
    for name, tensor in state.items():
        old = weights.get(name)
        kind = "reshaped"
        if old is None:
            kind = "missing"
        elif name.rpartition(".")[0] == head and old.shape[1:] == tensor.shape[1:] and old.ndim:
            for row, source in enumerate(sources):
                tensor[row] = tensor[row] if source is None else old[source]
            kind = "loaded" if list(sources) == list(range(len(old))) else kind
        elif old.shape == tensor.shape:
            tensor.copy_(old)
            kind = "loaded"
        elif old.shape[:1] == tensor.shape[:1] and (*old.shape[1:2], *tensor.shape[1:2]) == channels:
            tensor.copy_(old.sum(1, keepdim=True) / channels[1])  # identical channels give the same output as before
        else:
            kind = "missing"
        names[kind].append(name)
    if not names["loaded"]:
        raise InputError("--init: none of that model's weights fits this network. Leave the network's settings out.")
    return names | {"unexpected": [name for name in weights if name not in state]}


def _find_head(weights: _Weights, state: _Weights, rows: tuple[int, int]) -> str | None:
    """Return the output layer's name: `head`, or in a custom network the last kernel with a row for each output."""
    names = ["head.weight"] if "head.weight" in weights else reversed(list(weights))
    for name in names:
        if name in state and weights[name].ndim > 1 and (len(weights[name]), len(state[name])) == rows:
            return name.rpartition(".")[0]
    return None
