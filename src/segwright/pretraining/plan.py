"""The settings of pre-training, and how they follow from the budget. `docs/how-to/pretraining.md` describes them."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from segwright.choices import build_config
from segwright.config import Config, Share
from segwright.engine.hardware import Precision
from segwright.engine.optimizers import OptimizerConfig
from segwright.engine.schedules import Schedule
from segwright.networks.transformer import Kind, TransformerConfig
from segwright.networks.unet_rules import UNetSize
from segwright.planning.observers import TensorBoardConfig
from segwright.planning.settings import Settings, setting_fields

Preset = Literal["tiny", "small", "medium", "large", "published"]
_Part = Annotated[float, Field(gt=0, lt=1)]
_SLOWER_THAN_CONVOLUTIONS = 2.5


class Decoder(Config):
    width: int = Field(default=96, ge=2, le=4096)
    depth: int = Field(default=1, ge=1, le=64)
    heads: int = Field(default=3, ge=1, le=64)


class Masking(Config):
    patches: _Part = 0.75
    words: _Part = 0.15
    normalise: bool = True
    """Whether each patch is standardised to be a target."""


class Buffer(Config):
    share: Share = 0.05
    choice: Literal["k-means", "kmeans", "random"] = "k-means"
    loss: Literal["distillation", "replay"] = "distillation"
    mixup: bool = True
    """For distillation."""


class Pretraining(Config):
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
    batch: int = Field(default=32, ge=1, le=4096)
    accumulate: int = Field(default=1, ge=1, le=4096)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: Schedule = Field(default_factory=Schedule)
    precision: Precision = "fp32"
    tensorboard: TensorBoardConfig = Field(default_factory=TensorBoardConfig)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.decoder.width % self.decoder.heads:
            raise ValueError("the decoder's heads must divide its width")
        if self.network == "unet" and self.init:
            raise ValueError("init is for the transformer")
        sizes, step = (*self.transformer.size_2d, *self.transformer.size_3d), 2 ** (len(self.unet.widths) - 1)
        if self.network == "unet" and any(size % step for size in sizes):
            raise ValueError(
                f"with {len(self.unet.widths)} widths, transformer.size_2d and size_3d must be multiples of {step}"
            )
        return self

    def step_flops(self, kind: Kind) -> float:
        """Roughly, for the transformer."""
        tokens, is_text = self.transformer.tokens(kind), kind == "text"
        encoder = self.transformer.block_weights * tokens * (1 if is_text else 1 - self.masking.patches)
        return (
            6
            * self.batch
            * self.accumulate
            * (encoder + 12 * self.decoder.depth * self.decoder.width**2 * tokens * (not is_text))
        )


FIELDS = dict(setting_fields(Pretraining))
_COLUMNS = (
    *(
        f"transformer.{name}"
        for name in ("width", "depth", "heads", "token_2d", "size_2d", "token_3d", "size_3d", "words", "vocabulary")
    ),
    *("decoder.width", "decoder.depth", "decoder.heads", "unet.widths", "batch"),
)
_PRESETS: dict[Preset, tuple[int, tuple[Any, ...]]] = {
    "tiny": (0, (64, 2, 2, 16, (96, 96), 8, (32, 32, 32), 32, 1024, 64, 1, 2, (16, 32, 64), 16)),
    "small": (400, (128, 4, 4, 16, (128, 128), 8, (32, 32, 32), 64, 2048, 96, 1, 3, (16, 32, 64, 128), 24)),
    "medium": (5000, (256, 8, 4, 16, (160, 160), 8, (48, 48, 48), 112, 8192, 192, 2, 3, (16, 32, 64, 128, 192), 64)),
    "large": (
        20000,
        (384, 12, 6, 16, (224, 224), 16, (16, 192, 192), 112, 16384, 256, 4, 8, (32, 64, 128, 256, 256), 128),
    ),
    "published": (
        60000,
        (768, 12, 12, 16, (224, 224), 16, (16, 192, 192), 112, 28996, 512, 8, 16, (32, 64, 128, 256, 320), 128),
    ),
}
"""The fewest steps that a stage must get, and the sizes."""


def planned(
    settings: Settings, kinds: Collection[Kind], precision: Precision, ranks: int, *, steps: int | None, flops: float
) -> Pretraining:
    """The largest preset that each stage trains well, with those steps or else with that many operations."""
    best = _at(settings.get("preset", "tiny"), settings, precision, ranks)
    for preset, (least, _) in _PRESETS.items() if "preset" not in settings else ():
        try:
            plan = _at(preset, settings, precision, ranks)
        except ValueError:  # the user's sizes do not go with this one's
            continue
        if (steps or flops / _SLOWER_THAN_CONVOLUTIONS / max(map(plan.step_flops, kinds))) < least:
            break
        best = plan
    return best


def _at(preset: Preset, settings: Settings, precision: Precision, ranks: int) -> Pretraining:
    values: Settings = dict(zip(_COLUMNS, _PRESETS[preset][1], strict=True)) | {
        "preset": preset,
        "precision": precision,
    }
    values |= {
        "schedule.name": "late-cosine",
        "schedule.warmup": 0.05,
        "optimizer.lr": 0.005,
        "optimizer.clip_norm": 1.0,
    }
    if preset in ("large", "published"):
        values |= {"batch": values["batch"] * ranks, "transformer.stochastic_depth": 0.1}
    if settings.get("network") == "unet":
        values["batch"] //= 4
    values["batch"] += -values["batch"] % ranks
    if settings.get("optimizer.name", "adamw" if preset == "published" or settings.get("init") else "muon") != "muon":
        samples = settings.get("batch", values["batch"]) * settings.get("accumulate", 1)
        rate = 1.5e-4 * samples / 256 if preset == "published" else 5e-5 if settings.get("init") else 1e-3
        values |= {
            "optimizer.name": "adamw",
            "optimizer.lr": rate,
            "optimizer.square_decay": 0.95,
            "optimizer.decays_vectors": False,
        }
    if preset == "published":
        values |= {
            "transformer.gain": 1e-3,
            "optimizer.clip_norm": None,
            "schedule.warmup": 40 / 300,
            "schedule.warmup_from": 0,
        }
    tree: dict[str, Any] = {}
    for key, value in (values | settings).items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return build_config(Pretraining, tree)


def flat(plan: Pretraining) -> Settings:
    tree = plan.model_dump(mode="json")
    return {key: tree[key.partition(".")[0]][key.partition(".")[2]] if "." in key else tree[key] for key in FIELDS}
