"""Starts a run from a pre-trained encoder."""

import logging
from pathlib import Path

from torch import Tensor, nn

from segwright.choices import flatten_section
from segwright.errors import InputError, format_list
from segwright.inference.checkpoints import checkpoint_path
from segwright.networks.adapting import ShapeChange, load_matching_weights
from segwright.networks.transformer import CHANNELS, Kind, TransformerConfig, image_kind
from segwright.networks.transformer_architecture import TransformerArchitecture, fine_tuning_settings
from segwright.networks.unet_rules import UNetSize
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.planner import PlanResult, Resources, make_plan
from segwright.planning.settings import Settings
from segwright.runs.warm_start import WarmStart, require_kept
from segwright.storage.checkpoint import Checkpoint, read_checkpoint

log = logging.getLogger(__name__)


class PretrainedStart(WarmStart):
    """The final checkpoint of a stage of pre-training."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path = path
        self.checkpoint = checkpoint
        self.transformer = TransformerConfig.model_validate(checkpoint.record["plan"]["transformer"])
        self._is_unet = checkpoint.record["plan"]["network"] == "unet"

    def require(self, kind: Kind) -> None:
        """Refuse a kind of data that the encoder was not pre-trained on."""
        kinds = self.checkpoint.record["kinds"]
        if kind not in kinds:
            raise InputError(
                f"{self.path}: was pre-trained on {format_list(kinds)}, but this data is {kind}. "
                "Add a stage of that kind."
            )

    def plan(self, fingerprint: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
        dims = fingerprint.data.dims
        self.require(image_kind(dims))
        if self._is_unet:
            kept = flatten_section(
                "network", UNetSize.model_validate(self.checkpoint.record["plan"]["unet"]).config(dims)
            )
            defaults: Settings = {"optimizer.slow": ["encoder."], "optimizer.slow_share": 0.3}
        else:
            kept = flatten_section("transformer", self.transformer) | {"transformer.enabled": True}
            defaults = fine_tuning_settings(self.transformer, dims, settings)
        require_kept(kept, settings, TransformerArchitecture.adjustable_settings)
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
        names = load_matching_weights(
            network, self._encoder_weights(kind), ShapeChange(CHANNELS.get(kind, 0), 0, channels, ())
        )
        counts = (len(names[key]) for key in ("loaded", "reshaped", "missing"))
        log.info("Starting from %s. Tensors loaded: %d; adapted to the channels: %d; new: %d.", self.path, *counts)
        return names

    def _encoder_weights(self, kind: Kind) -> dict[str, Tensor]:
        """Return the weights under their names in a fine-tuned network, without the other kinds' tokenizers."""
        prefix = "" if self._is_unet else "transformer."
        return {
            prefix + name.removeprefix("body."): value
            for name, value in self.checkpoint.group("model").items()
            if name.startswith("body.") and (".tokenizers." not in name or f".tokenizers.{kind}." in name)
        }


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
