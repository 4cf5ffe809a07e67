"""Ideas for training against the default, at equal work, on three data sets and two seeds.

    python benchmarks/ideas.py [IDEA ...]

The work is counted, not timed, so the figures repeat and other programs may run meanwhile. Each idea takes about five
minutes on two cores.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch
from data import public_set
from measuring import parser, workplace

from segwright.engine.hardware import keep_freed_memory, move_network
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report
from segwright.inference.building import build_model
from segwright.methods.base import Setup
from segwright.metrics.scores import ScoringRules, score_case, summarise
from segwright.networks.architecture import round_up_shape
from segwright.networks.unet import unet_cost
from segwright.planning.cache import Cache
from segwright.planning.plan import Plan
from segwright.planning.speed import Speed
from segwright.runs.job import Job
from segwright.runs.opening import open_source
from segwright.runs.preparation import prepare
from segwright.sampling.batch import Batch
from segwright.sampling.patches import PatchStream
from segwright.storage.checkpoint import Checkpoint
from segwright.tasks.semantic.training import SemanticTraining
from segwright.training.setup import apply_methods, seed_weights

STEPS = {"hippocampus": 300, "path-nuinsseg": 400, "em-isbi2012": 400}
SEEDS = (0, 1)


def changed(plan: Plan, section: str, **values: object) -> Plan:
    return plan.model_copy(update={section: getattr(plan, section).model_copy(update=values)})


IDEAS: dict[str, Callable[[Plan], Plan]] = {
    "default": lambda plan: plan,  # also scored with its weights averaged
    "deep-supervision": lambda plan: changed(plan, "deep_supervision", enabled=True),
    "narrower": lambda plan: changed(plan, "network", widths=(16, *(w * 3 // 4 for w in plan.network.widths[1:]))),
    "growing-patches": lambda plan: plan,  # for the first half of the work, two thirds of each side
}


class Average(Plugin):
    """An exponential mean of the weights, over about the last twentieth of the run."""

    name = "average"

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.share, self.weights = 20 / steps, {}

    def after_step(self, loop: Loop, report: Report) -> None:
        for name, value in loop.model.state_dict().items():
            mean = self.weights.get(name, value)
            self.weights[name] = mean.lerp(value, self.share) if value.is_floating_point() else value


@dataclass(frozen=True)
class Growing:
    small: PatchStream
    large: PatchStream
    small_steps: int

    def batch(self, step: int, rank: int, world: int) -> Batch:
        return (self.small if step < self.small_steps else self.large).batch(step, rank, world)


def trial(folder: Path, work: Path, idea: str, seed: int) -> dict[str, float]:
    torch.set_num_threads(1)
    keep_freed_memory()
    steps = STEPS[folder.name]
    job = Job.create(
        folder, duration=None, steps=steps, fold=0, task=None, seed=seed, config=None, settings={}, device="cpu"
    )
    source = open_source(job)
    prepared = prepare(source)
    default, data = prepared.planned.plan, prepared.fingerprint.data
    plan = IDEAS[idea](default)

    def work_of(plan: Plan, patch: tuple[int, ...]) -> float:
        cost = unet_cost(plan.network, len(data.channels), data.labels.outputs, patch)
        return Speed(1.8e11).step_seconds(cost, plan.batch, data.labels.outputs * torch.Size(patch).numel())

    task = SemanticTraining(plan, data, seed, job.device)
    with seed_weights(seed):
        setup = Setup(task.build_network(prepared.fingerprint.shares), task.compute_loss, seed=seed)
        setup = apply_methods(setup, plan.methods, has_classes=True)
    move_network(setup.network, job.device)
    total = steps * work_of(default, default.patch)
    examples = Cache(work, source.reader, plan, data).examples(prepared.source.split.train)
    (phase,) = task.make_phases(setup, task.sample_patches(examples, "training", augment=True))
    small = round_up_shape(tuple(2 * n // 3 for n in plan.patch), plan.network.divisor)
    each, early = work_of(plan, plan.patch), work_of(plan, small)
    first = int(total / 2 / early) if idea == "growing-patches" else 0
    phase = replace(phase, stream=Growing(replace(phase.stream, patch=small), phase.stream, first))
    average = Average(steps)
    loop = Loop(setup.network, [phase], [average], seed=seed, precision=plan.precision)
    loop.run(lambda step: (min(step, first) * early + max(step - first, 0) * each) / total)

    def dice(weights: dict[str, torch.Tensor]) -> float:
        record = {"plan": plan.model_dump(), "data": data.model_dump()}
        model, cases = build_model(Checkpoint(record, {f"model/{k}": v for k, v in weights.items()}), job.device), {}
        for case in prepared.source.split.validation:
            image, truth = source.reader.read(case)
            cases[case.name] = score_case(model.predict(image), truth, ScoringRules(data.labels.structures))
        return summarise(cases)["mean"]["dice"]

    return {idea: dice(loop.model.state_dict())} | ({"averaged": dice(average.weights)} if idea == "default" else {})


def main() -> None:
    options = parser(__doc__)
    options.add_argument("ideas", nargs="*", metavar="IDEA", help=", ".join(IDEAS))
    given = options.parse_args()
    with workplace(given.keep) as root, ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as pool:
        runs = {
            (idea, name): [
                pool.submit(trial, public_set(name), root / f"{idea}-{name}-{seed}", idea, seed) for seed in SEEDS
            ]
            for idea, name in product(given.ideas or IDEAS, STEPS)
        }
        for (_, name), futures in runs.items():
            for idea in futures[0].result():
                scores = [future.result()[idea] for future in futures]
                print(f"{idea}, {name}: Dice {fmean(scores):.4f} ({', '.join(f'{s:.4f}' for s in scores)})", flush=True)


if __name__ == "__main__":
    main()
