"""Translates PyTC's keys into the settings of a prediction."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from segwright.interop.pytc.files import find_files, take_names
from segwright.interop.pytc.keys import Keys
from segwright.planning.settings import Settings
from segwright.volumes.formats.names import stem


@dataclass(frozen=True)
class PredictArguments:
    """The arguments of `predict` that a configuration gives, for where the command leaves them out."""

    tta: str | None
    combine: str | None
    start: int | None
    step: int | None
    names: str
    subfolder: str

    def inputs(self, given: list[Path]) -> list[Path]:
        """Return the named images if one folder is given, which stands for INPUT_PATH, or else what is given."""
        if self.names and len(given) == 1 and given[0].is_dir() and stem(given[0]) == given[0].name:
            return find_files(given[0], self.subfolder, self.names, "INFERENCE.IMAGE_NAME")
        return given


def translate_prediction(keys: Keys) -> tuple[Settings, PredictArguments]:
    """Return the settings and the arguments that the section INFERENCE gives."""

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
