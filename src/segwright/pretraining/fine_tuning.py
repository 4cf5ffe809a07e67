"""Starting a run from a pre-trained encoder."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor, nn

from segwright.errors import InputError, format_list
from segwright.networks.adapting import Change, load_adapted
from segwright.networks.transformer import CHANNELS, Kind
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.planner import PlanResult, Resources, make_plan
from segwright.planning.settings import Settings
from segwright.pretraining.plan import Pretraining
from segwright.storage.checkpoint import Checkpoint

_LEAN_UP_TO = 256  # the transformer's width
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedStart:
    path: Path
    stored: Checkpoint

    @cached_property
    def pretraining(self) -> Pretraining:
        return Pretraining.model_validate(self.stored.record["plan"])

    def require(self, kind: Kind) -> None:
        if kind not in (kinds := self.stored.record["kinds"]):
            raise InputError(
                f"{self.path}: was pre-trained on {format_list(kinds)}, but this data is {kind}. Add a stage of that kind."
            )

    def body(self, kind: Kind) -> dict[str, Tensor]:
        """By the names in the networks that fine-tune it, without the other kinds' tokenizers."""
        prefix = "" if self.pretraining.network == "unet" else "transformer."
        return {
            prefix + name.removeprefix("body."): value
            for name, value in self.stored.group("model").items()
            if name.startswith("body.") and (".tokenizers." not in name or f".tokenizers.{kind}." in name)
        }

    def plan(self, measured: Fingerprint, resources: Resources, settings: Settings) -> PlanResult:
        dims, before = measured.data.dims, self.pretraining
        self.require(kind := _kind(dims))
        if before.network == "unet":
            kept = {f"network.{key}": value for key, value in before.unet.config(dims).model_dump(mode="json").items()}
            usual: Settings = {"optimizer.slow": ["encoder."], "optimizer.slow_share": 0.3}
        else:
            kept = {f"transformer.{key}": value for key, value in before.transformer.model_dump(mode="json").items()}
            kept["transformer.enabled"], levels = True, max(round(math.log2(before.transformer.token(kind)[0])), 1)
            usual = {
                "network.widths": [16 * 2**level for level in range(levels)] + [16 * 2 ** (levels - 1)],
                "network.strides": [[1] * dims] + [[2] * dims] * levels,
                "network.kernels": [[3] * dims] * (levels + 1),
                "optimizer.slow": ["transformer."],
                "optimizer.slow_share": 0.03,
            }
            if before.transformer.width > _LEAN_UP_TO:
                usual |= {
                    "network.residual": True,
                    "network.skips": "concatenate",
                    "network.norm": "instance",
                    "optimizer.slow_share": 0.02,
                }
            if any(key in settings for key in ("network.widths", "network.strides", "network.kernels")):
                usual = {
                    key: value
                    for key, value in usual.items()
                    if key not in ("network.widths", "network.strides", "network.kernels")
                }
        free = ("network.dropout", "transformer.stochastic_depth")
        if clash := [key for key in kept if settings.get(key, kept[key]) != kept[key] and key not in free]:
            raise InputError(f"--init keeps the encoder's architecture, so {clash[0]} cannot be set. Leave it out.")
        planned = make_plan(measured, resources, usual | kept | settings)
        planned.reasons.update(dict.fromkeys((usual | kept).keys() - settings.keys(), ""))
        planned.reasons["network"] = (
            "That of the pre-trained U-Net." if before.network == "unet" else "The decoder on the transformer."
        )
        planned.reasons["optimizer.slow"] = (
            planned.reasons["optimizer.slow"] or "Slower, so that what was learnt is kept."
        )
        return planned

    def load(self, network: nn.Module, data: DataProfile, plan: Plan) -> dict[str, list[str]]:
        kind = _kind(data.dims)
        return self.loaded(network, kind, Change(CHANNELS[kind], 0, len(data.channels), ()))

    def loaded(self, network: nn.Module, kind: Kind, change: Change) -> dict[str, list[str]]:
        found = load_adapted(network, self.body(kind), change)
        counts = (len(found[key]) for key in ("loaded", "reshaped", "missing"))
        log.info("Starting from %s. Tensors loaded: %d; adapted to the channels: %d; new: %d.", self.path, *counts)
        return found


def _kind(dims: int) -> Kind:
    return "2d" if dims == 2 else "3d"
