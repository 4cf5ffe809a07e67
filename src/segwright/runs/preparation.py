"""From a data folder to a plan: find, check, split, measure, choose. `plan` and `train` share it."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from segwright.data.case import Case, NamedSplit
from segwright.data.chunks import Chunks
from segwright.data.overlap import OverlapFound
from segwright.data.patients import found_patients, with_patients, with_stored_patients
from segwright.data.reading import choose_reading
from segwright.data.splits import UNGROUPED, Split, split
from segwright.data.task_names import TABLE_TASKS
from segwright.engine.budget import LEAST_STEPS
from segwright.engine.hardware import can_compile, describe, fastest_precision
from segwright.engine.probe import convolution_rate
from segwright.errors import Faults, InputError, format_list, format_shape
from segwright.methods.protocols import Method, clash
from segwright.planning.checksums import Checksums
from segwright.planning.choices import per_axis
from segwright.planning.fingerprint import Fingerprint, compute_fingerprint
from segwright.planning.mistakes import warn_of_mistakes
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.plan_file import write_plan
from segwright.planning.planner import PlanResult, Resources, make_plan, memory_of
from segwright.planning.provenance import KnownImage, Provenance
from segwright.planning.settings import Settings, as_tree
from segwright.planning.speed import Speed
from segwright.planning.survey import Survey, survey
from segwright.predictions.placement import require_safe_file
from segwright.pretraining.fine_tuning import PretrainedStart
from segwright.randomness import generator
from segwright.runs.earlier_images import provenance_of_start
from segwright.runs.final_scores import SHARE_OF_TIME
from segwright.runs.job import Job
from segwright.runs.leaks import known_image, provenance_of, without_copies, without_seen
from segwright.runs.loader import LEAST_SHARE
from segwright.runs.opening import Opened, open_data
from segwright.runs.starting import Start, start_of
from segwright.storage.origins import Origin, write_with_origin

_SHARE_FOR_READING = 0.15
_SECONDS_ALWAYS_FOR_READING = 2.0
_LEAST_CHUNKS = 4
_SECONDS_A_CHUNK, _STEPS_A_CHUNK = 10, 50
_FEW_FOR_NNUNET = 2000
_MARGIN = 1.5  # for the final scores, and for a machine that is slower next time
_OVERRUN_WORTH_A_WORD = 15  # seconds
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source(Opened):
    split: Split
    checksums: Checksums


@dataclass(frozen=True)
class Prepared:
    source: Source
    fingerprint: Fingerprint
    planned: PlanResult


def open_source(job: Job, known: Settings | None = None, patients: Mapping[str, str] | None = None) -> Source:
    """Refuses, with all the faults that names and headers show.

    `known` is what the data has shown, if anything. `patients` are the groups of a run that has begun.
    """
    faults, given = Faults(), {key: value for key, value in job.settings.items() if value is not None}
    affordable = job.budget.amount / (_STEPS_A_CHUNK if job.budget.steps else _SECONDS_A_CHUNK)
    settings = {"chunks.most": min(max(round(affordable), _LEAST_CHUNKS), Chunks().most)} | given | (known or {})
    try:
        opened = open_data(job.data, settings, faults, job.given.files)
        faults.refuse()
        if patients is None:
            dataset = with_patients(opened.dataset, job.data[0])
        else:
            dataset = with_stored_patients(opened.dataset, patients)
        opened = replace(opened, dataset=dataset)
        return Source(**vars(opened), split=_split(job, opened), checksums=Checksums())
    except OverlapFound:
        return open_source(job, {"overlap": True}, patients)


def with_named_split(job: Job, source: Source, named: NamedSplit | None) -> Source:
    if named is None:
        return source
    source = replace(source, dataset=replace(source.dataset, named_split=named))
    return replace(source, split=_split(job, source))


def _split(job: Job, opened: Opened) -> Split:
    holds_back = bool(job.settings.get("dendrites.enabled")) and not opened.dataset.named_split
    return split(opened.dataset, job.fold, opened.reader.read_mask, opened.chunks, holds_back=holds_back)


def prepare(job: Job, source: Source) -> Prepared:
    try:
        return _prepare(job, source)
    except OverlapFound:
        return _prepare(job, open_source(job, {"overlap": True}, found_patients(source.dataset)))


def _prepare(job: Job, source: Source) -> Prepared:
    settings = per_axis(job.settings, source.dims)
    start = start_of(job) if job.init else None
    faults = Faults()
    has_spacing = bool(settings.get("spacing"))
    reading = choose_reading(source.split.cases, source.dataset.description, faults, has_spacing=has_spacing)
    faults.refuse()
    if isinstance(start, Start) and not source.dataset.description.channel_names:
        reading = reading.in_the_order_of(start.model.recipe.reading)
    source.reader.read_as(reading)
    source, surveyed, provenance = _survey_without_leaks(job, source, start)
    measured = compute_fingerprint(source.dataset, source.reader, surveyed, settings.get("spacing"))
    measured = replace(measured, data=measured.data.model_copy(update={"provenance": provenance}))
    source.reader.labels.check_split(source.split, measured.data.labels, measured.cases)
    warn_of_mistakes(source.dataset, measured)

    chunks = {"chunks.enabled": True, "chunks.most": source.chunks.most} if source.chunks.enabled else {}
    resources = _resources(job, settings, surveyed)
    planned = (start.plan if start else make_plan)(measured, resources, chunks | settings)
    planned.reasons.update(dict.fromkeys(chunks.keys() - settings.keys(), ""))
    _require_that_methods_fit(job, planned)
    _warn_of_a_poor_fit(job, planned)
    return Prepared(source, measured, planned)


def _survey_without_leaks(
    job: Job, source: Source, start: Start | PretrainedStart | None
) -> tuple[Source, Survey, Provenance]:
    """Reads the cases, and changes the split if the model would have trained on an image that it holds out."""
    earlier = provenance_of_start(start, job.data[0], source, source.split, source.checksums)
    surveyed = _survey(job, source)
    images = _known_images(source, surveyed)
    unseen = without_seen(job, source.dataset, source.split, images, earlier)
    source = with_named_split(job, source, unseen)
    # The survey's sample and its chunks must be those of the new split.
    if unseen and (surveyed.unread or any(case.box for case in images)):
        surveyed = _survey(job, source)
        images = _known_images(source, surveyed)
    source = with_named_split(job, source, without_copies(source.split, images))
    if not earlier.is_complete and job.fold != "all":
        how = f"{source.split.how}; the starting model may have trained on these patients"
        source = replace(source, split=replace(source.split, how=how))
    return source, surveyed, provenance_of(source.split, images, earlier)


def _survey(job: Job, source: Source) -> Survey:
    faults = Faults()
    seconds = max(_SHARE_FOR_READING * (job.deadline - time.monotonic()), _SECONDS_ALWAYS_FOR_READING)
    cases = in_reading_order(source.split)
    surveyed = survey(cases, source.reader, source.dims, faults, seconds=seconds, training=source.split.train)
    faults.refuse()
    return surveyed


def _known_images(source: Source, surveyed: Survey) -> dict[Case, KnownImage]:
    of_voxels = {facts.case: facts.checksum for facts in surveyed.facts}
    cases = source.split.cases
    source.checksums.of_files(case.images[0] for case in cases if not case.is_chunk)  # all at once, in threads
    return {case: known_image(case, source.checksums, of_voxels.get(case)) for case in cases}


def _resources(job: Job, settings: Settings, surveyed: Survey) -> Resources:
    precision = fastest_precision(job.device)
    compiles = job.device.type == "cuda" and can_compile(job.device)
    resources = Resources(
        memory_of(job.device), precision, steps=job.budget.steps, compiles=compiles, ranks=job.ranks.world
    )
    if not job.budget.seconds:
        return resources
    speed = Speed(convolution_rate(job.device, settings.get("precision", precision)) * job.ranks.world)
    # Preprocessing a case that has been read takes about half as long as measuring it did.
    left = job.deadline - time.monotonic() - surveyed.seconds_a_case * len(surveyed.facts) / 2
    left -= min(surveyed.seconds_a_case * len(surveyed.unread), LEAST_SHARE * left)
    return replace(resources, seconds=left * (1 - SHARE_OF_TIME), speed=speed)


def require_room(job: Job, planned: PlanResult) -> None:
    """The system would kill the process, without a word."""
    if job.device.type == "cpu" and planned.memory_bytes > 2 * (total := psutil.virtual_memory().total):
        raise InputError(
            f"A step with {planned.plan.batch} patches of {format_shape(planned.plan.patch)} would take about "
            f"{planned.memory_bytes / 1e9:,.0f} GB, and the limit is this machine's {total / 1e9:.0f} GB. "
            "Set a smaller patch, batch or network."
        )


def _require_that_methods_fit(job: Job, planned: PlanResult) -> None:
    if why := clash(planned.plan.methods):  # the plan itself checks only ours, so that a model needs no other package
        raise InputError(f"{why}.")
    for name, method in planned.plan.methods.items():
        if method.least_steps and planned.steps < method.least_steps:
            seconds = time.monotonic() - job.began + method.least_steps * planned.step_seconds
            least = f"--time {10 * math.ceil(seconds * _MARGIN / 10)}s"
            least = f"--steps {method.least_steps}" if job.budget.steps else least
            raise InputError(f"A budget of {job.budget} is too short for {name}. The least that would do is {least}.")


def _warn_of_a_poor_fit(job: Job, planned: PlanResult) -> None:
    """Between the budget and the parts of the plan that did not follow from it."""
    plan, steps, least = planned.plan, planned.steps, LEAST_STEPS * planned.step_seconds
    if plan.early_stopping.enabled and plan.early_stopping.restore and (plan.swa.enabled or plan.ema.enabled):
        log.info("The final model will be the average of the weights, and not the best ones that stopping found.")
    sections = {key.partition(".")[0] for key in job.settings if not key.endswith(".enabled")}
    if off := [
        n
        for n, m in plan
        if n in sections and isinstance(m, Method) and f"{n}.enabled" not in job.settings and not m.enabled
    ]:
        log.warning("%s has settings, but is not turned on. Add --with %s.", off[0], off[0].replace("_", "-"))
    if plan.preset and steps < _FEW_FOR_NNUNET:
        log.warning("nnU-Net's recipe is made for 250000 steps, and gets about %d here. Expect a weak model.", steps)
    if least > (job.budget.seconds or 0) + _OVERRUN_WORTH_A_WORD:
        log.warning(
            "A run makes at least %d steps. Here those take about %.0f s, not %s.", LEAST_STEPS, least, job.budget
        )
    if min(plan.validation.times, steps) * plan.validation.batches > max(3 * steps, 20):
        log.warning("Validation will take longer than training. Delete it from the settings, so that it is planned.")


def plan_to_file(job: Job, path: Path) -> None:
    require_safe_file(path)
    prepared = prepare(job, open_source(job))
    announce(job, prepared.source.split, prepared.planned.plan, prepared.fingerprint.data)
    with write_with_origin(path, Origin()) as aside:
        write_plan(aside, prepared.planned.plan, prepared.planned.reasons)


def announce(job: Job, used: Split, plan: Plan, data: DataProfile) -> None:
    labels = data.labels
    kind = "overlapping masks" if labels.overlap else "regions" if labels.regions else "classes"
    what = f"{kind}: {labels.describe()}"
    if plan.task == "instances":
        what = f"targets: {format_list(target.kind for target in plan.maps.targets)}; decoder: {plan.decoder.name}"
    elif plan.task in TABLE_TASKS:
        what = f"classes: {format_list((structure.name for structure in labels.structures), 8)}"
    log.info("Task: %s, %dD, %d channel(s); %s.", plan.task, data.dims, len(data.channels), what)
    log.info("%s", f"Cases: {len(used.train)} to train, {len(used.validation)} to validate ({used.how}).")
    if used.how.startswith(UNGROUPED):
        log.info("No two cases show the same patient. If some are of one, give a cases.csv with case and patient.")
    log.info(
        "Plan: %d patches of %s a step, at a spacing of %s %s, widths %s.",
        *(
            plan.batch,
            format_shape(plan.patch),
            format_shape(plan.target_spacing),
            "mm" if data.unit == "mm" else "input voxels",
        ),
        format_list(plan.network.widths, 12),
    )
    if names := [
        name.replace("_", "-")
        for name, part in as_tree(plan).items()
        if isinstance(part, dict) and part.get("enabled") and name != "tensorboard"
    ]:
        log.info("With: %s.", ", ".join(names))
    if plan.cells.down:
        log.info("The network is made of the given cells.")
    if plan.grown:
        log.info("The network starts with dendrites on %d modules.", len(plan.grown))
    if plan.partial_labels:
        log.info("Some labels leave classes out. Each case is trained and scored on those that were drawn.")
    log.info(
        "Device: %s, %s. Budget: %s.",
        describe(job.device) + f" on each of {job.ranks.world} ranks" * (job.ranks.world > 1),
        plan.precision,
        job.budget,
    )


def in_reading_order(cases: Split) -> list[Case]:
    """Shuffled, with both sides of the split spread evenly, so that any first part is a fair sample."""
    places: dict[Case, float] = {}
    for side in (cases.train, cases.validation):
        order = generator(0, "reading").permutation(len(side))
        places |= {side[index]: place / len(side) for place, index in enumerate(order)}
    return sorted(places, key=places.__getitem__)
