"""Masks for files and folders."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from segwright.blocks.job import BlockJob
from segwright.data.inputs import expanded
from segwright.engine.hardware import describe, find_devices, keep_freed_memory
from segwright.errors import Faults, InputError, format_list
from segwright.inference.findings import ClassModel, TableModel
from segwright.inference.memory import parse_size, plan_memory
from segwright.inference.model import Model
from segwright.inference.options import Options, adjustments
from segwright.inference.texts import TextModel
from segwright.interop.loading import for_images, load
from segwright.logs import show_log
from segwright.methods.own_parts import Network
from segwright.planning.doubts import gathering_doubts
from segwright.predictions.case_outputs import outputs_of
from segwright.predictions.confidences import add_confidences
from segwright.predictions.corrections import corrected_cases
from segwright.predictions.destinations import Destination, require_distinct
from segwright.predictions.finding_files import FindingTable
from segwright.predictions.in_blocks import Means, jobs_for, run_job
from segwright.predictions.listing import Listing
from segwright.predictions.output_folder import holding_folder
from segwright.predictions.overwriting import refusal
from segwright.predictions.placement import require_safe_folder
from segwright.predictions.whole_cases import Gathered, predict_whole
from segwright.runs.configuration import for_prediction
from segwright.runs.texts.prediction import predict_texts
from segwright.storage.paths import PathLike, paths_of

_MOST_WORKERS = 1024
_MOST_NAMED = 20
log = logging.getLogger(__name__)


def predict(
    model: PathLike | Sequence[PathLike],
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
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
    folds: Sequence[int | str] | None = None,
    postprocessing: bool = True,
    network: Network | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> list[Path]:
    """Writes a mask for each image into the folder `out`, and returns their paths. It is `segwright predict`.

    For a model that counts, detects or classifies, it returns the path of the table.
    Results of another model or another input are replaced only with `overwrite`, and files of the user's never.
    Volumes may be larger than the memory. The arguments are that command's flags, and those of `segwright.load`.
    """
    with show_log(quiet=quiet):
        limit, (more, asked) = None if memory is None else parse_size(str(memory)), for_prediction(config, settings)
        if workers is not None and (scheduler or not (isinstance(workers, int) and 1 <= workers <= _MOST_WORKERS)):
            raise InputError(f"workers is for one machine, without a scheduler, and takes 1 to {_MOST_WORKERS}.")
        options = Options(
            tta=str(tta or asked.tta or "auto"),
            combine=combine or asked.combine or "mean",
            repeats=repeats,
            probabilities=probabilities,
            uncertainty=uncertainty,
            confidence=confidence,
            more=adjustments(more),
        )
        opened = partial(load, checkpoint=checkpoint, folds=folds, postprocessing=postprocessing, network=network)
        # A scheduler's workers find their own devices, which this machine need not have.
        first, *others = (opened(model, device=str(each)) for each in find_devices("cpu" if scheduler else device))
        if isinstance(first, TextModel):
            if options != Options() or overlays or memory or workers or scheduler:
                raise InputError("That model classifies texts, and takes none of the options for images.")
            share = slice(start, None, abs(step or 1))
            require_safe_folder(Path(out), (), (), writes_images=False, classes=first.recipe.classes)
            return predict_texts(first, paths_of(inputs), Path(out), share, overwrite=overwrite)
        models, places = [first, *map(for_images, others)], [path.resolve() for path in paths_of(model)]
        far_away = partial(_opened_for_images, partial(opened, places, device=device))
        return predict_files(
            models,
            asked.inputs(list(paths_of(inputs))),
            Path(out),
            options,
            Means(limit, workers, scheduler, far_away),
            overlays=overlays,
            overwrite=overwrite,
            share=(
                asked.start or 0 if start is None else start,
                next(n for n in (step, asked.step, 1) if n is not None),
            ),
        )


def predict_files(
    models: Sequence[Model],
    inputs: Sequence[Path],
    out: Path,
    options: Options,
    means: Means = Means(),  # noqa: B008 (it is frozen)
    *,
    overlays: bool = False,
    overwrite: bool = False,
    share: tuple[int, int] = (0, 1),
) -> list[Path]:
    """A bad file costs only its own mask: the error comes after the others are written.

    `models` are one model on each of the devices that share the work. `share` is a start and a step among the cases.
    """
    model = models[0]
    faults = Faults()
    _require_possible(models, options, means)
    listing = Listing.of(model, inputs, options, out, faults)
    places = {}
    for name, paths in listing.share(*share).items():
        with faults.noting():
            places[name] = Destination.of(out, name, paths[0], model, options, overlay=overlays)
    corrected = corrected_cases(model, listing, places, overwrite=overwrite)
    shared = [name for name in listing.share(*share) if name not in corrected]
    cases = {name: listing.cases[name] for name in places if name not in corrected}
    total = len(cases) + len(faults)
    in_blocks = jobs_for(model, cases, places, options, means, faults)
    jobs = {name: job for name, job in in_blocks.items() if job}
    whole = {name: paths for name, paths in cases.items() if name not in in_blocks}
    if not (jobs or whole or (overwrite and listing.cases and out.is_dir())):
        faults.refuse()
    _require_safe_places(out, model, inputs, listing, places)
    conflicts = list(filter(None, map(BlockJob.conflict, jobs.values())))
    if conflicts and not overwrite:
        raise refusal(conflicts[0])
    thrift = plan_memory(model, whole, options, means.memory, out, means.workers or len(models))
    keep_freed_memory(thrift.keep_freed)
    outputs = outputs_of(out, model, options, listing, shared, places, jobs, thrift.allowance)
    findings = FindingTable.of(out, model) if isinstance(model, TableModel) else None
    gathered = Gathered()
    with holding_folder(outputs, overwrite=overwrite) as written, gathering_doubts(enabled=total > 1):
        devices = "the scheduler's" if means.scheduler else format_list(describe(each.device) for each in models)
        log.info("Device: %s. Predicting %d case(s).", devices, len(whole) + len(jobs))
        if corrected:
            kept = format_list((places[name].mask for name in corrected), _MOST_NAMED)
            log.warning("%d mask(s) were edited, so they are kept and not predicted again: %s.", len(corrected), kept)
        try:
            predict_whole(models, whole, places, outputs.origin, options, thrift, faults, gathered)
            for name, job in jobs.items():
                with faults.noting():
                    if not job.has_written(places[name].mask):
                        run_job(job, models, places[name], means, outputs.origin(name))
                    written.add(name)
        except OSError:  # such as a full disk, which ends the command
            for fault in faults:
                log.warning("%s", fault)
            raise
        finally:
            if findings and gathered.findings:
                findings.add(gathered.findings, outputs.origin(*gathered.findings))
            if gathered.confidences:
                add_confidences(out, gathered.confidences, outputs.origin(*gathered.confidences))
            written.update(gathered.masks, gathered.findings)
    if written >= in_blocks.keys():
        for job in jobs.values():
            job.clear()
    what = "result" if findings else "mask"
    faults.refuse(f"{len(faults)} of {total} cases failed; {total - len(faults)} {what}(s) were written." * (total > 1))
    return [findings.path] if findings else [gathered.masks.get(name, place.mask) for name, place in places.items()]


def _require_possible(models: Sequence[Model], options: Options, means: Means) -> None:
    model = models[0]
    if means.memory is not None and any(part.recipe.own_network or part.ensemble.is_graph for part in model.parts):
        raise InputError("--memory can be kept only with Segwright's or nnU-Net's networks, and not through ONNX.")
    if means.memory is not None and len(models) > 1:
        raise InputError("--memory can be kept only on one device.")
    model.require(options)


def _require_safe_places(
    out: Path, model: Model, inputs: Sequence[Path], listing: Listing, places: Mapping[str, Destination]
) -> None:
    require_distinct(places.values())
    require_safe_folder(
        out,
        expanded(inputs),
        [path for paths in listing.cases.values() for path in paths],
        writes_images=any(place.files for place in places.values()),
        classes=model.names if isinstance(model, ClassModel) else (),
    )


def _opened_for_images(opened: Callable[[], Model | TextModel]) -> Model:
    return for_images(opened())
