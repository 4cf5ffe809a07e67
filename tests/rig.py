"""A tiny model and stream, to put the loop through its paces."""

from dataclasses import dataclass

import torch
from torch import nn

from segwright.engine.loop import Loop, Plugin
from segwright.engine.optimizers import Optimizer, OptimizerConfig
from segwright.engine.protocols import Phase, Stop
from segwright.engine.schedules import Schedule
from segwright.losses.dice_ce import LossConfig, dice_and_cross_entropy
from segwright.randomness import generator
from segwright.sampling.batch import Batch, Target


@dataclass
class Noise:
    samples: int = 2
    dtype: torch.dtype = torch.float32
    poisoned: int | None = None
    """The sample that holds a NaN."""

    def batch(self, step, rank, world):
        indices = range(step * self.samples + rank, (step + 1) * self.samples, world)
        draws = torch.stack([torch.from_numpy(generator(0, "noise", i).normal(size=(2, 6, 6))) for i in indices])
        images, weight = draws[:, :1].to(self.dtype), (draws[:, 1:] > -0.5).to(self.dtype)
        truth = torch.cat([images <= 0, images > 0], 1).to(self.dtype)
        if self.poisoned in indices:
            images[indices.index(self.poisoned)] = torch.nan
        return Batch({"image": images}, {"y": Target(truth, weight)}, cases=tuple(f"sample{i}" for i in indices))


class Watch(Plugin):
    name = "watch"

    def __init__(self, stop_at=None):
        super().__init__()
        self.reports, self.stop_at = [], stop_at

    def after_step(self, loop, report):
        self.reports.append(report)
        return Stop("asked") if loop.step == self.stop_at else None


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 8, 3, padding=1), *middle, nn.Conv2d(8, 2, 1))


def objective(**config):
    def terms(model, batch):
        return dice_and_cross_entropy(
            model(batch.inputs["image"]), batch.targets["y"], LossConfig(**config), regions=False
        )

    return terms


def phase(stream=None, loss=None, optimizer="sgd", non_finite="raise", **options):
    optimizer = Optimizer(OptimizerConfig(name=optimizer, non_finite=non_finite))
    return Phase(
        stream=stream or Noise(), objective=loss or objective(), optimizer=optimizer, schedule=Schedule(), **options
    )


def loop(model=None, plugins=(), precision="fp32", ranks=None, **options):
    return Loop(model or network(), [phase(**options)], plugins, precision=precision, ranks=ranks)


def weights(model):
    return torch.cat([tensor.flatten().double() for tensor in model.state_dict().values()])
