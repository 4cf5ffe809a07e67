"""The settings of pre-training, and how they follow from the budget. `docs/how-to/pretraining.md` describes them."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from segwright.choices import build_config, nest_settings
from segwright.config import Config, UnitInterval
from segwright.engine.hardware import Precision
from segwright.networks.transformer import Kind, TransformerConfig
from segwright.networks.unet_rules import UNetSize
from segwright.planning.settings import Settings, setting_fields
from segwright.training.setup import Hyperparameters

Preset = Literal["tiny", "small", "medium", "large", "published"]
_OpenFraction = Annotated[float, Field(gt=0, lt=1)]
_SLOWDOWN_VS_CONVOLUTIONS = 2.5


class Decoder(Config):
    """The size of the transformer that restores hidden patches."""

    width: int = Field(default=96, ge=2, le=4096)
    depth: int = Field(default=1, ge=1, le=64)
    heads: int = Field(default=3, ge=1, le=64)


class Masking(Config):
    """The fractions of a sample that are hidden."""

    patches: _OpenFraction = 0.75
    words: _OpenFraction = 0.15
    normalise: bool = True
    """Whether each target patch is standardised."""


class Buffer(Config):
    """Which samples of a finished stage are kept, and how later stages rehearse them."""

    share: UnitInterval = 0.05
    choice: Literal["k-means", "kmeans", "random"] = "k-means"
    loss: Literal["distillation", "replay"] = "distillation"
    mixup: bool = True


class Pretraining(Hyperparameters):
    """The plan of a pre-training run."""

    preset: Preset = "small"
    network: Literal["transformer", "unet"] = "transformer"
    init: str | None = None
    tokenizer: str | None = None
    joint: bool = False
    transformer: TransformerConfig = Field(default_factory=TransformerConfig)
    decoder: Decoder = Field(default_factory=Decoder)
    unet: UNetSize = Field(default_factory=UNetSize)
    masking: Masking = Field(default_factory=Masking)
    buffer: Buffer = Field(default_factory=Buffer)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.decoder.width % self.decoder.heads:
            raise ValueError("the decoder's heads must divide its width")
        if self.network == "unet" and self.init:
            raise ValueError("init is for the transformer")
        sizes = (*self.transformer.size_2d, *self.transformer.size_3d)
        step = 2 ** (len(self.unet.widths) - 1)
        if self.network == "unet" and any(size % step for size in sizes):
            raise ValueError(f"with these unet.widths, transformer.size_2d and size_3d must be multiples of {step}")
        return self

    def step_flops(self, kind: Kind) -> float:
        """Return an estimate of the FLOPs in one training step of the transformer."""
        weights: float = self.transformer.block_weights
        if kind != "text":  # the encoder sees only the visible patches, and the decoder all
            weights = weights * (1 - self.masking.patches) + 12 * self.decoder.depth * self.decoder.width**2
        return 6 * self.batch * self.accumulate * self.transformer.tokens(kind) * weights


FIELDS = dict(setting_fields(Pretraining))
_PRESETS: tuple[Preset, ...] = get_args(Preset)
_MIN_STEPS = (0, 400, 5000, 20000, 60000)
_SIZES: dict[str, tuple[Any, ...]] = {  # a column for each preset
    "transformer.width": (64, 128, 256, 384, 768),
    "transformer.depth": (2, 4, 8, 12, 12),
    "transformer.heads": (2, 4, 4, 6, 12),
    "transformer.token_2d": (16, 16, 16, 16, 16),
    "transformer.size_2d": ((96, 96), (128, 128), (160, 160), (224, 224), (224, 224)),
    "transformer.token_3d": (8, 8, 8, 16, 16),
    "transformer.size_3d": ((32, 32, 32), (32, 32, 32), (48, 48, 48), (16, 192, 192), (16, 192, 192)),
    "transformer.words": (32, 64, 112, 112, 112),
    "transformer.vocabulary": (1024, 2048, 8192, 16384, 28996),
    "decoder.width": (64, 96, 192, 256, 512),
    "decoder.depth": (1, 1, 2, 4, 8),
    "decoder.heads": (2, 3, 3, 8, 16),
    "unet.widths": (
        (16, 32, 64),
        (16, 32, 64, 128),
        (16, 32, 64, 128, 192),
        (32, 64, 128, 256, 256),
        (32, 64, 128, 256, 320),
    ),
    "batch": (16, 24, 64, 128, 128),
}
_DEFAULTS = {"schedule.name": "late-cosine", "schedule.warmup": 0.05, "optimizer.lr": 0.005, "optimizer.clip_norm": 1.0}
_ADAMW = {"optimizer.name": "adamw", "optimizer.square_decay": 0.95, "optimizer.decays_vectors": False}
_PAPER = {"transformer.gain": 1e-3, "optimizer.clip_norm": None, "schedule.warmup": 40 / 300, "schedule.warmup_from": 0}


def choose_plan(
    settings: Settings, kinds: Collection[Kind], precision: Precision, ranks: int, *, steps: int | None, flops: float
) -> Pretraining:
    """Return the plan of the largest preset that trains well within each stage's `steps`, or else its `flops`."""
    best = _build_plan(settings.get("preset", "tiny"), settings, precision, ranks)
    if "preset" in settings:
        return best
    for preset, min_steps in zip(_PRESETS, _MIN_STEPS, strict=True):
        try:
            plan = _build_plan(preset, settings, precision, ranks)
        except ValueError:  # the user's sizes conflict with this preset's
            continue
        if (steps or flops / _SLOWDOWN_VS_CONVOLUTIONS / max(map(plan.step_flops, kinds))) < min_steps:
            break
        best = plan
    return best


def _build_plan(preset: Preset, settings: Settings, precision: Precision, ranks: int) -> Pretraining:
    values: Settings = {key: row[_PRESETS.index(preset)] for key, row in _SIZES.items()}
    values |= _DEFAULTS | {"preset": preset, "precision": precision}
    if preset in ("large", "published"):
        values |= {"batch": values["batch"] * ranks, "transformer.stochastic_depth": 0.1}
    if settings.get("network") == "unet":
        values["batch"] //= 4
    values["batch"] += -values["batch"] % ranks
    if settings.get("optimizer.name", "adamw" if preset == "published" or settings.get("init") else "muon") != "muon":
        rate = 5e-5 if settings.get("init") else 1e-3
        if preset == "published":
            rate = 1.5e-4 * (settings.get("batch", values["batch"]) * settings.get("accumulate", 1)) / 256
        values |= _ADAMW | {"optimizer.lr": rate}
    if preset == "published":
        values |= _PAPER
    return build_config(Pretraining, nest_settings(values | settings))
