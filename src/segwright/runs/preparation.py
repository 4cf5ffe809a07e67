"""Go from opened data to a plan: measure the cases, plan, and check the plan. `plan` and `train` share this."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import psutil

from segwright.choices import FROM_FILE, SET_BY_USER
from segwright.data.case import Case
from segwright.data.images.channel_files import find_common_file_names, order_files_of_cases
from segwright.data.images.rules import ReadingRules, choose_reading_rules
from segwright.data.labels.files import OverlapFound
from segwright.data.splits.folds import Split
from segwright.data.splits.patients import list_patient_groups
from segwright.engine.budget import MIN_STEPS
from segwright.engine.devices import APPLE_ERRORS, describe_device, leave_apple_gpu
from segwright.engine.hardware import can_compile, fastest_precision, has_kernels
from segwright.errors import Faults, InputError, format_shape
from segwright.logs import log
from segwright.methods.base import Method, require_compatible
from segwright.planning.fingerprint import Fingerprint, compute_fingerprint
from segwright.planning.mistakes import warn_of_mistakes
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.plan_file import write_plan
from segwright.planning.planner import PlanResult, Resources, available_memory, make_plan
from segwright.planning.settings import expand_axes, flatten_plan, list_enabled
from segwright.planning.speed import measure_speed
from segwright.planning.survey import Survey, survey_cases
from segwright.planning.training_images import KnownImage, TrainingImages
from segwright.predictions.placement import require_safe_file
from segwright.runs.default_weights import fetch_default_weights
from segwright.runs.job import Job
from segwright.runs.leaks import exclude_copies, find_provenance, hold_out_new_patients
from segwright.runs.loader import MIN_LOADING_FRACTION, shuffle_cases
from segwright.runs.opening import Source, open_source
from segwright.runs.scoring_time import SCORING_TIME_FRACTION
from segwright.runs.starting import ModelStart, WarmStart, open_warm_start
from segwright.runs.trials import Trials
from segwright.storage.origins import Origin, write_with_origin

_READING_TIME_FRACTION = 0.15
_MIN_READING_SECONDS = 2.0
_MIN_NNUNET_STEPS = 2000
_TIME_MARGIN = 1.5  # for the final scores, and for a machine that is slower next time
_TOLERATED_OVERRUN_SECONDS = 15


@dataclass(frozen=True)
class Prepared:
    """A new run's plan, with the data and the fingerprint that it was made from."""

    source: Source
    fingerprint: Fingerprint
    planned: PlanResult
    labels_misplaced: bool  # some labels seem misaligned with their images


def prepare(source: Source) -> Prepared:
    """Read and measure the cases, keep the validation cases free of leaks, and plan the run."""
    try:
        return _prepare(source)
    except OverlapFound:  # masks are first read here
        return _prepare(open_source(source.job, patients=list_patient_groups(source.dataset), overlap=True))


def plan_to_file(job: Job, path: Path) -> None:
    """Plan the job, and write the plan with its reasons."""
    require_safe_file(path)
    prepared = prepare(open_source(job))
    log_plan(prepared.source.job, prepared.source.split, prepared.planned.plan, prepared.fingerprint.data)
    with write_with_origin(path, Origin()) as aside:
        write_plan(aside, prepared.planned.plan, prepared.planned.reasons)


def _prepare(source: Source) -> Prepared:
    job = source.job
    settings = expand_axes(job.settings, source.dims)
    start = open_warm_start(job) if job.init else None
    source.reader.set_reading(_choose_reading(source, start))
    surveyed, provenance = _survey_without_leaks(source, find_provenance(start, source))
    fingerprint = compute_fingerprint(source.dataset, source.reader, surveyed, settings.get("spacing"))
    fingerprint = replace(fingerprint, data=fingerprint.data.model_copy(update={"provenance": provenance}))
    source.reader.labels.check_split(source.split, fingerprint.data.labels, fingerprint.cases)
    labels_misplaced = warn_of_mistakes(source.dataset, fingerprint)

    chunks = {"chunks.enabled": True, "chunks.most": source.chunks.most} if source.chunks.enabled else {}
    planner = partial(start.plan if start else make_plan, fingerprint, settings=chunks | settings)
    planned = _plan_for_device(source, surveyed, fingerprint, planner)
    job = source.job
    planned.reasons.update(dict.fromkeys(chunks.keys() - settings.keys(), ""))
    planned.reasons.update({key: FROM_FILE for key in job.config.file_keys if planned.reasons.get(key) == SET_BY_USER})
    _check_methods(job, planned)
    _check_budget(job, planned)
    return Prepared(source, fingerprint, planned, labels_misplaced)


def _plan_for_device(
    source: Source, surveyed: Survey, fingerprint: Fingerprint, planner: Callable[[Resources], PlanResult]
) -> PlanResult:
    """Return a plan that real steps have borne out. If Apple's GPU cannot run it, the job moves to the CPU."""
    by_size = sorted(fingerprint.cases, key=lambda facts: math.prod(facts.shape))
    trials = Trials(source.reader, by_size[len(by_size) // 2].case, fingerprint.data, fingerprint.shares.tolist())

    def fit(job: Job) -> PlanResult:
        return trials.fit(planner, _estimate_resources(job, surveyed), job.device, surveyed.seconds_per_case)

    try:
        planned = fit(source.job)
        device = trials.confirm(planned.plan, source.job.device)
    except APPLE_ERRORS as error:
        if source.job.device.type != "mps":
            raise
        device = leave_apple_gpu(error)
    if device == source.job.device:
        return planned
    source.job = source.job.on(device)
    return fit(source.job)


def _choose_reading(source: Source, start: WarmStart | None) -> ReadingRules:
    """Return the reading rules. Unnamed channels follow the starting model's order, within and across files."""
    faults = Faults()
    dataset = source.dataset
    reading = choose_reading_rules(source.split.cases, dataset.description, faults, source.job.settings)
    faults.refuse()
    if not isinstance(start, ModelStart) or dataset.description.channel_names:
        return reading
    cases = order_files_of_cases(dataset.cases, start.file_names) if start.file_names else dataset.cases
    if cases != dataset.cases:
        source.resplit(cases=cases)
        file_names = find_common_file_names(case.images for case in cases.values()) or start.file_names
        reading = reading.model_copy(update={"file_names": file_names})
    return reading.adopt_channel_order(start.model.preprocessor.reading)


def _survey_without_leaks(source: Source, inherited: TrainingImages) -> tuple[Survey, TrainingImages]:
    """Return the measurements and the model's provenance. The split is changed if a validation image would leak."""
    surveyed, images = _survey(source)
    unseen = hold_out_new_patients(source, images, inherited)
    if unseen:
        source.resplit(named_split=unseen)
        if surveyed.unread or any(case.box for case in images):  # the sample and chunks must follow the new split
            surveyed, images = _survey(source)
    distinct = exclude_copies(source.split, images)
    if distinct:
        source.resplit(named_split=distinct)
    split = source.split
    if not inherited.is_complete and source.job.fold != "all":
        source.split = replace(split, how=f"{split.how}; the starting model may have trained on these patients")
    return surveyed, TrainingImages(
        trained=tuple(dict.fromkeys((*inherited.trained, *(images[case] for case in split.train)))),
        held_out=tuple(dict.fromkeys((*inherited.held_out, *(images[case] for case in split.validation)))),
        is_complete=inherited.is_complete,
    )


def _survey(source: Source) -> tuple[Survey, dict[Case, KnownImage]]:
    """Return the measurements of as many cases as the time allows, and the checksums of all images."""
    faults = Faults()
    seconds = max(_READING_TIME_FRACTION * (source.job.deadline - time.monotonic()), _MIN_READING_SECONDS)
    order = shuffle_cases(source.split)
    surveyed = survey_cases(order, source.reader, source.dims, faults, seconds=seconds, training=source.split.train)
    faults.refuse()
    voxel_checksums = {facts.case: facts.checksum for facts in surveyed.facts}
    cases = source.split.cases
    source.checksums.hash_files(case.images[0] for case in cases if not case.is_chunk)  # all at once, in threads
    return surveyed, {case: source.identify(case, voxel_checksums.get(case)) for case in cases}


def _estimate_resources(job: Job, surveyed: Survey) -> Resources:
    compiles = job.device.type == "cuda" and can_compile(job.device)
    memory = available_memory(job.device)
    resources = Resources(
        memory,
        fastest_precision(job.device),
        steps=job.budget.steps,
        prefers_kernels=has_kernels(job.device) and fastest_precision(job.device, suits_kernels=True) == "fp32",
        compiles=compiles,
        is_gpu=job.device.type != "cpu",
        ranks=job.ranks.world,
        has_pretrained_weights=cache(partial(fetch_default_weights, job.deadline)),
    )
    if not job.budget.seconds:
        return resources
    speed = partial(measure_speed, job.device, job.ranks.world)
    # Preprocessing a case that has been read takes about half as long as measuring it did.
    seconds = job.deadline - time.monotonic() - surveyed.seconds_per_case * len(surveyed.facts) / 2
    seconds -= min(surveyed.seconds_per_case * len(surveyed.unread), MIN_LOADING_FRACTION * seconds)
    return replace(resources, seconds=seconds * (1 - SCORING_TIME_FRACTION), speed=speed)


def require_memory(job: Job, planned: PlanResult) -> None:
    """Refuse a plan whose step needs far more memory than exists, as the system would kill the process silently."""
    total = psutil.virtual_memory().total
    if job.device.type == "cpu" and planned.memory_bytes > 2 * total:
        raise InputError(
            f"A step with {planned.plan.batch} patches of {format_shape(planned.plan.patch)} would take about "
            f"{planned.memory_bytes / 1e9:,.0f} GB, and the limit is this machine's {total / 1e9:.0f} GB. "
            "Set a smaller patch, batch or network."
        )


def _check_methods(job: Job, planned: PlanResult) -> None:
    """Refuse methods that conflict or need a larger budget, and warn of settings that will have no effect."""
    plan = planned.plan
    require_compatible(plan.methods)  # the plan checks only built-in methods, so that a model loads without plug-ins
    for name, method in plan.methods.items():
        if method.least_steps and planned.steps < method.least_steps:
            seconds = (job.elapsed() + method.least_steps * planned.step_seconds) * _TIME_MARGIN
            minimum = f"--steps {method.least_steps}" if job.budget.steps else f"--time {10 * math.ceil(seconds / 10)}s"
            raise InputError(f"A budget of {job.budget} is too short for {name}. The least that would do is {minimum}.")
    if plan.early_stopping.enabled and plan.early_stopping.restore and (plan.swa.enabled or plan.ema.enabled):
        log.info("The final model will be the average of the weights, and not the best ones that stopping found.")
    for name in dict.fromkeys(key.partition(".")[0] for key in job.settings):
        section = getattr(plan, name, None)
        if isinstance(section, Method) and not section.enabled and f"{name}.enabled" not in job.settings:
            log.warning("%s has settings, but is not turned on. Add --with %s.", name, name.replace("_", "-"))


def _check_budget(job: Job, planned: PlanResult) -> None:
    """Warn if the budget is too small for the parts of the plan that were not derived from it."""
    plan = planned.plan
    steps = planned.steps
    if plan.preset and steps < _MIN_NNUNET_STEPS:
        log.warning("nnU-Net's recipe is made for 250000 steps, and gets about %d here. Expect a weak model.", steps)
    seconds = MIN_STEPS * planned.step_seconds
    if seconds > (job.budget.seconds or 0) + _TOLERATED_OVERRUN_SECONDS:
        log.warning("A run makes at least %d steps, which take about %.0f s, not %s.", MIN_STEPS, seconds, job.budget)
    if min(plan.validation.times, steps) * plan.validation.batches > max(3 * steps, 20):
        log.warning("Validation will take longer than training. Delete it from the settings, so that it is planned.")


def log_plan(job: Job, split: Split, plan: Plan, data: DataProfile) -> None:
    """Log a summary of the task, the split, the plan and the device."""
    learnt = plan.planning.describe(plan, data)
    log.info("Task: %s, %dD, %d channel(s); %s.", plan.task, data.dims, len(data.channels), learnt)
    log.info("%s", f"Cases: {len(split.train)} to train, {len(split.validation)} to validate ({split.how}).")
    if split.is_ungrouped:
        log.info("No two cases show the same patient. If some are of one, give a cases.csv with case and patient.")
    spacing = f"{format_shape(plan.target_spacing)} {'mm' if data.unit == 'mm' else 'input voxels'}"
    patches = f"{plan.batch} patches of {format_shape(plan.patch)}"
    log.info("Plan: %s a step, at a spacing of %s, %s.", patches, spacing, plan.architecture(data).describe())
    names = [name.replace("_", "-") for name in list_enabled(flatten_plan(plan)) if name != "tensorboard"]
    if names:
        log.info("With: %s.", ", ".join(names))
    if plan.cells.down:
        log.info("The network is made of the given cells.")
    if plan.grown:
        log.info("The network starts with dendrites on %d modules.", len(plan.grown))
    if plan.partial_labels:
        log.info("Some labels leave classes out. Each case is trained and scored on its annotated classes.")
    ranks = f" on each of {job.ranks.world} ranks" if job.ranks.world > 1 else ""
    log.info("Device: %s%s, %s. Budget: %s.", describe_device(job.device), ranks, plan.precision, job.budget)
