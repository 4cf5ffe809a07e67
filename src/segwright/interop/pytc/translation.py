"""Translates PyTC's keys into the settings of a plan, and into those of a prediction."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from segwright.config import UnitInterval
from segwright.errors import format_shape
from segwright.interop.pytc.files import DatasetFiles, find_files, take_names, translate_files
from segwright.interop.pytc.keys import SECTIONS, Keys
from segwright.interop.pytc.targets import translate_targets
from segwright.planning.settings import Settings
from segwright.volumes.formats.names import stem

_DEFAULT_STEPS = 40_000  # PyTC's default for SOLVER.ITERATION_TOTAL
_SCHEDULES = {
    "MultiStepLR": "multistep",
    "WarmupMultiStepLR": "multistep",
    "WarmupCosineLR": "cosine",
    "ReduceLROnPlateau": "constant",
}
_SECTION_DEFECTS = {
    "MISSINGSECTION": "missing",
    "MISALIGNMENT": "misalignment",
    "MOTIONBLUR": "motion_blur",
    "CUTBLUR": "cut_blur",
    "CUTNOISE": "cut_noise",
    "MISSINGPARTS": "missing_parts",
}
_IF_DISABLED: dict[str, Settings] = {
    "FLIP": {"mirror_axes": []},
    "ROTATE": {"turn_axes": [], "rotation_degrees": 0},
    "RESCALE": {"scale": 0},
    "GRAYSCALE": {"contrast": 0, "brightness": 0, "gamma": 0},
}
_KEYS_BY_DECLINE_REASON = {
    "--device chooses the hardware": ("SYSTEM.NUM_GPUS", "SYSTEM.NUM_CPUS", "SYSTEM.DISTRIBUTED", "SYSTEM.PARALLEL"),
    "-o names the run's folder": ("DATASET.OUTPUT_PATH",),
    "--init takes no model of PyTC's": ("MODEL.PRE_MODEL", "MODEL.PRE_MODEL_ITER", "SOLVER.ITERATION_RESTART"),
    "this follows from the voxel size, which --set spacing gives": ("MODEL.ISOTROPY", "DATASET.IS_ISOTROPIC"),
    "each image is standardised by its own mean and spread": ("DATASET.MEAN", "DATASET.STD", "DATASET.NORMALIZE_RANGE"),
    "checkpoints, curves and previews are saved by time": ("SOLVER.ITERATION_SAVE", "MONITOR.ITERATION_NUM"),
}


def translate_training(keys: Keys) -> tuple[Settings, int | None, DatasetFiles | None]:
    """Return the settings, the number of steps and the files, as far as the keys specify them."""
    steps = keys.take("SOLVER.ITERATION_TOTAL", PositiveInt)
    files = translate_files(keys)
    settings = _model(keys) | _dataset(keys) | _optimizer(keys) | _schedule(keys, steps or _DEFAULT_STEPS)
    settings |= _augmentor(keys) | translate_targets(keys)
    for reason, names in _KEYS_BY_DECLINE_REASON.items():
        for name in names:
            keys.decline(name, reason)
    keys.report(set(SECTIONS) - {"INFERENCE"})
    return {key: value for key, value in settings.items() if value is not None}, steps, files


def _model(keys: Keys) -> Settings:
    keys.accept("MODEL.IN_PLANES")
    keys.choose("MODEL.ARCHITECTURE", {"unet_3d": None, "unet_2d": None})
    size = keys.take("MODEL.INPUT_SIZE", list[PositiveInt])
    if keys.take("MODEL.OUTPUT_SIZE", list[PositiveInt], size) != size:
        keys.decline("MODEL.OUTPUT_SIZE", "the output is as large as the input")
    patch = size and [_round_for_pooling(length) for length in size]
    if patch != size:
        keys.decline("MODEL.INPUT_SIZE", f"it becomes {format_shape(patch)}, which the network can halve")
    return {
        "patch": patch,
        "network.widths": keys.take("MODEL.FILTERS", list[PositiveInt]),
        "network.residual": keys.choose("MODEL.BLOCK_TYPE", {"residual": True}),
        "network.norm": keys.choose("MODEL.NORM_MODE", {"bn": "batch", "sync_bn": "batch", "in": "instance"}),
        "precision": keys.choose("MODEL.MIXED_PRECESION", {False: "fp32", True: None}),
        "auxiliary_outputs.enabled": keys.take("MODEL.AUX_OUT", bool) or None,
    }


def _round_for_pooling(length: int) -> int:
    step = min(2 ** max(length.bit_length() - 3, 0), 16)
    return round(length / step) * step


def _dataset(keys: Keys) -> Settings:
    keys.accept("DATASET.IS_ABSOLUTE_PATH", "DATASET.PAD_SIZE", "DATASET.PAD_MODE")  # the last two are for prediction
    for key in ("DATASET.DO_2D", "DATASET.LOAD_2D"):
        if keys.take(key, bool):
            keys.decline(key, "the model is 2D for 2D images, and 3D for volumes")
    settings = {
        "input_scale": keys.take("DATASET.DATA_SCALE", list[PositiveFloat]),
        "threshold": 0 if keys.take("DATASET.LABEL_BINARY", bool) else None,
    }
    if keys.take("DATASET.REJECT_SAMPLING.SIZE_THRES", int, -1) > 0:
        settings["foreground_share"] = keys.take("DATASET.REJECT_SAMPLING.P", UnitInterval, 0.95)
        keys.decline("DATASET.REJECT_SAMPLING.SIZE_THRES", "patches are placed on foreground, of whatever size")
    if keys.take("DATASET.DO_CHUNK_TITLE", bool):
        settings |= {
            "chunks.enabled": True,
            "chunks.grid": keys.take("DATASET.DATA_CHUNK_NUM", list[PositiveInt]),
            "chunks.overlap": keys.take("DATASET.DATA_CHUNK_STRIDE", bool, True),
            "chunks.steps": keys.take("DATASET.DATA_CHUNK_ITER", PositiveInt),
        }
    return settings


def _optimizer(keys: Keys) -> Settings:
    name = keys.choose("SOLVER.NAME", {"SGD": "sgd", "Adam": "adam", "AdamW": "adamw"})
    settings = {"batch": keys.take("SOLVER.SAMPLES_PER_BATCH", PositiveInt)}
    rates = [f"SOLVER.{key}" for key in ("BASE_LR", "MOMENTUM", "WEIGHT_DECAY")]
    if "SOLVER.NAME" in keys and not name:
        for key in rates:
            keys.decline(key, "the planned optimizer uses its own defaults")
    elif name or any(key in keys for key in rates):
        settings |= {  # a rate means something only with the optimizer that it was chosen for
            "optimizer.name": name or "sgd",
            "optimizer.lr": keys.take("SOLVER.BASE_LR", NonNegativeFloat, 0.001),
            "optimizer.momentum": keys.take("SOLVER.MOMENTUM", UnitInterval, 0.9),
            "optimizer.weight_decay": keys.take("SOLVER.WEIGHT_DECAY", NonNegativeFloat, 1e-4),
        }
    if keys.take("SOLVER.CLIP_GRADIENTS.ENABLED", bool):
        kind = keys.choose("SOLVER.CLIP_GRADIENTS.CLIP_TYPE", {"value": "value", "norm": "norm"}) or "value"
        settings[f"optimizer.clip_{kind}"] = keys.take("SOLVER.CLIP_GRADIENTS.CLIP_VALUE", PositiveFloat, 1.0)
    return settings


def _schedule(keys: Keys, total: int) -> Settings:
    """Translate the schedule, with steps as fractions of the run so that they apply to any budget."""

    def fraction(key: str, default: int) -> float:
        return min(keys.take(key, NonNegativeInt, default) / total, 0.99)

    every = keys.take("SOLVER.ITERATION_VAL", PositiveInt)
    settings: Settings = {"validation.times": every and max(total // every, 1)}
    name = keys.choose("SOLVER.LR_SCHEDULER_NAME", _SCHEDULES)
    if name:
        has_warmup = keys.take("SOLVER.LR_SCHEDULER_NAME", str).lower().startswith("warmup")
        warmup = fraction("SOLVER.WARMUP_ITERS", 1000)
        settings |= {
            "schedule.name": name,
            "schedule.warmup": warmup if has_warmup else 0.0,
            "schedule.warmup_from": keys.take("SOLVER.WARMUP_FACTOR", UnitInterval, 0.001),
            "plateau.enabled": name == "constant" or None,
        }
    milestones = keys.take("SOLVER.STEPS", list[NonNegativeInt]) if name == "multistep" else None
    if milestones:
        settings["schedule.milestones"] = [step / total for step in milestones if step <= total]
    if keys.take("SOLVER.SWA.ENABLED", bool):
        settings |= {
            "swa.enabled": True,
            "swa.start": fraction("SOLVER.SWA.START_ITER", 0) or None,
            "swa.rate": keys.take("SOLVER.SWA.LR_FACTOR", NonNegativeFloat),
            "swa.period": keys.take("SOLVER.SWA.MERGE_ITER", PositiveInt),
            "swa.refresh_batches": keys.take("SOLVER.SWA.BN_UPDATE_ITER", PositiveInt),
        }
    return settings


def _augmentor(keys: Keys) -> Settings:
    settings: Settings = {"sections.displacement": keys.take("AUGMENTOR.MISALIGNMENT.DISPLACEMENT", PositiveInt)}
    for name, disabled in _IF_DISABLED.items():
        if not keys.take(f"AUGMENTOR.{name}.ENABLED", bool, True):
            settings |= {f"augmentation.{key}": value for key, value in disabled.items()}
    for name, setting in _SECTION_DEFECTS.items():
        is_on = keys.take(f"AUGMENTOR.{name}.ENABLED", bool)
        probability = keys.take(f"AUGMENTOR.{name}.P", UnitInterval)
        settings[f"sections.{setting}"] = 0 if is_on is False else probability
        if is_on or (probability and is_on is None):
            settings["sections.enabled"] = True
    for name in ("ELASTIC.ENABLED", "COPYPASTE.ENABLED", "SMOOTH"):
        if keys.take(f"AUGMENTOR.{name}", bool):
            keys.decline(f"AUGMENTOR.{name}", "has no counterpart here")
    if any(settings[f"sections.{setting}"] == 0 for setting in _SECTION_DEFECTS.values()):
        settings.setdefault("sections.enabled", False)
    return settings


@dataclass(frozen=True)
class PredictArguments:
    """The `predict` arguments that a configuration specifies. They apply where the command omits them."""

    tta: str | None
    combine: str | None
    start: int | None
    step: int | None
    names: str
    subfolder: str

    def inputs(self, given: list[Path]) -> list[Path]:
        """Return the named images if one folder is given, which stands for INPUT_PATH, or else the given paths."""
        if self.names and len(given) == 1 and given[0].is_dir() and stem(given[0]) == given[0].name:
            return find_files(given[0], self.subfolder, self.names, "INFERENCE.IMAGE_NAME")
        return given


def translate_prediction(keys: Keys) -> tuple[Settings, PredictArguments]:
    """Return the settings and the arguments that the section INFERENCE specifies."""

    def take_inherited(name: str, section: str, kind: object) -> object:
        return keys.take(f"INFERENCE.{name}", kind, keys.take(f"{section}.{name}", kind))

    window = take_inherited("INPUT_SIZE", "MODEL", list[PositiveInt])
    is_singly = keys.take("INFERENCE.DO_SINGLY", bool)
    if keys.take("INFERENCE.OUTPUT_SIZE", list[PositiveInt], window) != window:
        keys.decline("INFERENCE.OUTPUT_SIZE", "the output is as large as the input")
    name = keys.take("INFERENCE.OUTPUT_NAME", str, "result")
    if not is_singly:
        for key in ("INFERENCE.DO_SINGLY_START_INDEX", "INFERENCE.DO_SINGLY_STEP"):
            keys.decline(key, "without DO_SINGLY, every image is taken")
        keys.decline("INFERENCE.OUTPUT_NAME", "without DO_SINGLY, each mask takes its image's name")
    keys.decline("INFERENCE.OUTPUT_PATH", "-o names the folder")
    keys.decline("INFERENCE.SAMPLES_PER_BATCH", "the batch follows from the device")
    keys.choose("INFERENCE.UNPAD", {True: None})
    keys.decline("INFERENCE.OUTPUT_ACT", "each map takes the activation of its kind")
    keys.accept("INFERENCE.IS_ABSOLUTE_PATH", "INFERENCE.DO_CHUNK_TITLE")
    settings = {
        "window": window,
        "stride": keys.take("INFERENCE.STRIDE", list[PositiveInt]),
        "pad": take_inherited("PAD_SIZE", "DATASET", list[NonNegativeInt]),
        "pad_mode": keys.take("DATASET.PAD_MODE", str),
        "blending": keys.choose("INFERENCE.BLENDING", {"gaussian": "narrow", "bump": "bump"}),
        "output_scale": keys.take("INFERENCE.OUTPUT_SCALE", list[PositiveFloat]),
        "batch_statistics": keys.choose("INFERENCE.DO_EVAL", {False: True, True: False}),
        "name": stem(Path(name)) if is_singly else None,
    }
    arguments = PredictArguments(
        tta=keys.choose("INFERENCE.AUG_NUM", {count: count for count in ("4", "8", "16")}),
        combine=keys.choose("INFERENCE.AUG_MODE", {mode: mode for mode in ("mean", "min", "max")}),
        start=keys.take("INFERENCE.DO_SINGLY_START_INDEX", NonNegativeInt) if is_singly else None,
        step=keys.take("INFERENCE.DO_SINGLY_STEP", int) if is_singly else None,
        names=take_names(keys, "INFERENCE.IMAGE_NAME"),
        subfolder=str(take_inherited("INPUT_PATH", "DATASET", str) or ""),
    )
    keys.report({"INFERENCE"})
    return {key: value for key, value in settings.items() if value is not None}, arguments
