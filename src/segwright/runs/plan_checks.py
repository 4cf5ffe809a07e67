"""Check a new plan against the machine and the budget, and describe a plan in the log."""

import logging
import math

import psutil

from segwright.data.splits.folds import Split
from segwright.engine.budget import MIN_STEPS
from segwright.engine.hardware import describe_device
from segwright.errors import InputError, format_shape
from segwright.methods.base import Method, find_conflict
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.planner import PlanResult
from segwright.planning.settings import dump_plan
from segwright.runs.job import Job

_MIN_NNUNET_STEPS = 2000
_TIME_MARGIN = 1.5  # for the final scores, and for a machine that is slower next time
_TOLERATED_OVERRUN_SECONDS = 15
log = logging.getLogger(__name__)


def require_memory(job: Job, planned: PlanResult) -> None:
    """Refuse a step that is far too large for the memory, since the system would kill the process without a word."""
    total = psutil.virtual_memory().total
    if job.device.type == "cpu" and planned.memory_bytes > 2 * total:
        raise InputError(
            f"A step with {planned.plan.batch} patches of {format_shape(planned.plan.patch)} would take about "
            f"{planned.memory_bytes / 1e9:,.0f} GB, and the limit is this machine's {total / 1e9:.0f} GB. "
            "Set a smaller patch, batch or network."
        )


def check_methods(job: Job, planned: PlanResult) -> None:
    """Refuse methods that conflict or need a larger budget, and warn of settings that will have no effect."""
    plan = planned.plan
    conflict = find_conflict(plan.methods)  # the plan itself checks only ours, so that a model needs no other package
    if conflict:
        raise InputError(f"{conflict}.")
    for name, method in plan.methods.items():
        if method.least_steps and planned.steps < method.least_steps:
            seconds = (job.elapsed() + method.least_steps * planned.step_seconds) * _TIME_MARGIN
            least = f"--steps {method.least_steps}" if job.budget.steps else f"--time {10 * math.ceil(seconds / 10)}s"
            raise InputError(f"A budget of {job.budget} is too short for {name}. The least that would do is {least}.")
    if plan.early_stopping.enabled and plan.early_stopping.restore and (plan.swa.enabled or plan.ema.enabled):
        log.info("The final model will be the average of the weights, and not the best ones that stopping found.")
    for name in dict.fromkeys(key.partition(".")[0] for key in job.settings):
        section = getattr(plan, name, None)
        if isinstance(section, Method) and not section.enabled and f"{name}.enabled" not in job.settings:
            log.warning("%s has settings, but is not turned on. Add --with %s.", name, name.replace("_", "-"))


def check_budget(job: Job, planned: PlanResult) -> None:
    """Warn where the budget does not suit the parts of the plan that did not follow from it."""
    plan = planned.plan
    steps = planned.steps
    if plan.preset and steps < _MIN_NNUNET_STEPS:
        log.warning("nnU-Net's recipe is made for 250000 steps, and gets about %d here. Expect a weak model.", steps)
    seconds = MIN_STEPS * planned.step_seconds
    if seconds > (job.budget.seconds or 0) + _TOLERATED_OVERRUN_SECONDS:
        log.warning(
            "A run makes at least %d steps. Here those take about %.0f s, not %s.", MIN_STEPS, seconds, job.budget
        )
    if min(plan.validation.times, steps) * plan.validation.batches > max(3 * steps, 20):
        log.warning("Validation will take longer than training. Delete it from the settings, so that it is planned.")


def log_plan(job: Job, split: Split, plan: Plan, data: DataProfile) -> None:
    """Log the task, the split, the plan and the device, each in a line."""
    learnt = plan.planning.describe(plan, data)
    log.info("Task: %s, %dD, %d channel(s); %s.", plan.task, data.dims, len(data.channels), learnt)
    log.info("%s", f"Cases: {len(split.train)} to train, {len(split.validation)} to validate ({split.how}).")
    if split.is_ungrouped:
        log.info("No two cases show the same patient. If some are of one, give a cases.csv with case and patient.")
    log.info(
        "Plan: %d patches of %s a step, at a spacing of %s %s, %s.",
        plan.batch,
        format_shape(plan.patch),
        format_shape(plan.target_spacing),
        "mm" if data.unit == "mm" else "input voxels",
        plan.architecture(data).describe(),
    )
    enabled = [
        name for name, section in dump_plan(plan).items() if isinstance(section, dict) and section.get("enabled")
    ]
    names = [name.replace("_", "-") for name in enabled if name != "tensorboard"]
    if names:
        log.info("With: %s.", ", ".join(names))
    if plan.cells.down:
        log.info("The network is made of the given cells.")
    if plan.grown:
        log.info("The network starts with dendrites on %d modules.", len(plan.grown))
    if plan.partial_labels:
        log.info("Some labels leave classes out. Each case is trained and scored on those that were drawn.")
    ranks = f" on each of {job.ranks.world} ranks" if job.ranks.world > 1 else ""
    log.info("Device: %s%s, %s. Budget: %s.", describe_device(job.device), ranks, plan.precision, job.budget)
