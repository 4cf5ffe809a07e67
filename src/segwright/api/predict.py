"""`segwright.predict`."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from segwright.api.in_memory import are_paths, is_path, name_cases, store_images
from segwright.api.load import Models, find_path, list_models, load
from segwright.arguments import check_arguments
from segwright.engine.devices import find_devices
from segwright.errors import InputError
from segwright.evaluation.evaluator import draw_prediction
from segwright.inference.magnification import MAX_SAMPLES, estimate_scale
from segwright.inference.memory import parse_size
from segwright.inference.model import Model
from segwright.inference.options import Options, PredictionSettings, parse_settings
from segwright.logs import show_log, silence_log
from segwright.networks.custom_architecture import Network
from segwright.predictions.command import predict_files
from segwright.predictions.mask_formats import check_format
from segwright.predictions.request import Request
from segwright.runs.configuration import read_prediction_config
from segwright.storage.paths import PathLike, parse_paths
from segwright.texts.model import NO_IMAGE_OPTIONS
from segwright.volumes.box import Box
from segwright.volumes.volume import Volume

_MAX_WORKERS = 1024


@check_arguments
def predict(
    model: Models,
    inputs: Any,
    out: PathLike | None = None,
    *,
    channels: str | int | Sequence[str | int] | None = None,
    scale: float | str | None = None,
    link: bool = False,
    format: str | None = None,
    region: PathLike | None = None,
    tta: str | int | None = None,
    combine: str | None = None,
    repeats: int = 1,
    probabilities: bool = False,
    uncertainty: bool = False,
    confidence: bool = False,
    overlays: bool = False,
    overwrite: bool = False,
    memory: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    start: int | None = None,
    step: int | None = None,
    config: PathLike | Sequence[PathLike] | None = None,
    settings: Mapping[str, Any] | None = None,
    checkpoint: str | None = None,
    folds: int | str | Sequence[int | str] | None = None,
    postprocessing: bool = True,
    network: Network | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> Any:
    """Write a mask for each image, and return the masks' paths, as `segwright predict` does.

    A model that counts, detects or classifies writes a table instead. Volumes may be larger than memory. Without
    `out`, nothing is written, and what `Model.predict` returns for each image comes back in a list or a dictionary.

    Args:
        model: The model or models, as for `load`, which also describes `checkpoint`, `folds`, `postprocessing` and
            `network`.
        inputs: Images, folders of images, a CSV of cases, or a list in a .txt file. Or a list, or a dictionary by case
            name, of arrays, volumes, or SimpleITK or nibabel images.
        out: The output folder.
        channels: The channels that the network sees, by name or by number from 0. By default, the model finds its own.
        scale: How many times as large things look as in training, or `auto` to estimate that for all the images.
        link: Give one id to objects that overlap in neighbouring slices or frames.
        format: `geojson`, `rois`, `coco`, `rtstruct`, `dicom-seg` or `nifti-per-class`. By default, a mask has its
            image's format.
        region: A GeoJSON file that outlines the part of a slide to predict.
        tta: Test-time augmentation: `none`, `mirror`, 4, 8, 16, or `auto` (default), which mirrors if that is quick.
        combine: How to combine the augmented predictions: `mean` (default), `min` or `max`.
        repeats: The number of passes. Above 1, Monte Carlo dropout is used.
        probabilities: Also save the probabilities, one channel per class.
        uncertainty: Also save the variance, entropy and mutual information.
        confidence: Also rank the masks for review, in `confidence.csv`.
        overlays: Also save a figure of each case, in `overlays/`.
        overwrite: Replace results of another model or input. The user's own files are never replaced.
        memory: The limit on resident memory, such as `"2GB"`.
        workers: The number of threads that process blocks or cases.
        scheduler: The address of a Dask scheduler, whose workers process the blocks.
        start: The index of the first case to predict, from 0.
        step: Predict every `step`-th case from `start`, to divide the cases among jobs.
        config: One or more YAML files of prediction settings.
        settings: Prediction settings, which override `config`.
        device: `auto`, `cpu`, `mps`, `cuda`, `cuda:N`, or several, as in `cuda:0,1`.
        quiet: Log only warnings.
    """
    with show_log(quiet=quiet), ExitStack() as stack:
        limit = None if memory is None else parse_size(str(memory))
        overrides, from_pytc = read_prediction_config(config, settings)
        overrides |= {key: value for key, value in {"channels": channels, "scale": scale}.items() if value is not None}
        if workers is not None and (scheduler or not (isinstance(workers, int) and 1 <= workers <= _MAX_WORKERS)):
            raise InputError(f"workers is for one machine, without a scheduler, and takes 1 to {_MAX_WORKERS}.")
        options = Options(
            tta=str(tta or from_pytc.tta or "auto"),
            combine=combine or from_pytc.combine or "mean",
            repeats=repeats,
            probabilities=probabilities,
            uncertainty=uncertainty,
            confidence=confidence,
            link=link,
            region=None if region is None else Path(region).absolute(),
            settings=parse_settings(overrides),
        )
        load_from = partial(load, checkpoint=checkpoint, folds=folds, postprocessing=postprocessing, network=network)
        # A scheduler's workers find their own devices, which this machine need not have.
        devices = ["auto"] if device == "auto" else list(map(str, find_devices(device)))
        loaded = [load_from(model, device=each) for each in (["cpu"] if scheduler else devices)]
        if options.settings.scale == "auto":
            estimate = _estimate_scale(loaded[0].adapt(options.settings), inputs, Path(out or os.devnull))
            options = replace(options, settings=options.settings.model_copy(update={"scale": estimate}))
        models = [each.adapt(options.settings) for each in loaded]
        first = models[0]
        if out is None:
            if any((format, region, probabilities, uncertainty, confidence, overlays, memory, workers, scheduler)):
                raise InputError("Those options are for results in files. Give out, or use the model's details.")
            return _predict_in_memory(first, inputs, options, slice(start, None, step))
        if format:
            options = replace(options, format=check_format(format, first.task))
        if not are_paths(inputs):
            cases = name_cases(inputs, "inputs")
            inputs = stack.enter_context(store_images({name: _open(first, cases[name]) for name in cases}))
            every_channel = tuple(map(str, range(first.preprocessor.channels)))  # only the network's were stored
            models = [each.adapt(PredictionSettings(channels=every_channel)) for each in models]
        if first.preprocessor.takes_texts and (options != Options() or overlays or memory or workers or scheduler):
            raise InputError(NO_IMAGE_OPTIONS)
        remote = [find_path(part, network).resolve() for part in list_models(model)] if scheduler else []
        palette = first.task.plan.pictures.palette if first.task.plan else ()
        request = Request(
            models=models,
            inputs=from_pytc.inputs(list(parse_paths(inputs))),
            out=Path(out),
            options=options,
            draw_overlay=partial(draw_prediction, first.task.name, first.labels, palette) if overlays else None,
            overwrite=overwrite,
            memory=limit,
            workers=workers,
            scheduler=scheduler,
            load_on_worker=partial(_load_adapted, partial(load_from, remote, device=device), options.settings),
        )
        start = from_pytc.start or 0 if start is None else start
        return predict_files(request, start, next(value for value in (step, from_pytc.step, 1) if value is not None))


def _load_adapted(load_model: Callable[[], Model], settings: PredictionSettings) -> Model:
    return load_model().adapt(settings)


def _estimate_scale(model: Model, inputs: Any, out: Path) -> float:
    """Return the scale of all the inputs, from a few that are spread evenly among them."""
    with silence_log(True):  # the prediction itself reports what is wrong with the inputs
        cases = Request(models=[model], inputs=parse_paths(inputs), out=out).cases if are_paths(inputs) else None
    sources = list((name_cases(inputs, "inputs") if cases is None else cases).values())
    read = model.preprocessor.open if cases is None else partial(model.preprocessor.read, lazily=True)
    return estimate_scale(model, [partial(read, each) for each in sources[:: -(-len(sources) // MAX_SAMPLES) or 1]])


def _predict_in_memory(model: Model, inputs: Any, options: Options, share: slice) -> Any:
    model.check_options(options)
    has_names = isinstance(inputs, Mapping)
    if are_paths(inputs) and not model.preprocessor.takes_texts:
        request = Request(models=[model], inputs=parse_paths(inputs), out=Path(os.devnull))
        has_names = any(files[0] not in request.inputs for files in request.cases.values())
        request.faults.refuse()
        inputs = request.cases
    cases = name_cases([inputs] if is_path(inputs) else inputs, "inputs")
    if share.step == 0:
        raise InputError("The step is 0. Give another.")
    results = {name: model.task.result(model.predict_case(cases[name], options)) for name in list(cases)[share]}
    return results if has_names else list(results.values())


def _open(model: Model, image: Any) -> Volume:
    if model.preprocessor.takes_texts:
        raise InputError("Texts are read from files when results are written. Give a file, or leave out out.")
    loaded = model.preprocessor.open(image)
    return loaded.crop(Box.of(loaded.volume.shape))
