"""First-order differentiable search for a U-Net's cells. The network that it finds then trains from scratch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from segwright.choices import Choices
from segwright.engine.hardware import TYPES, channels_last
from segwright.engine.loop import Loop
from segwright.engine.optimizers import Optimizer, OptimizerConfig
from segwright.engine.probe import time_layer
from segwright.engine.protocols import Phase, Report, Restart
from segwright.engine.schedules import Schedule
from segwright.engine.terms import Term, ratio
from segwright.errors import InputError
from segwright.logs import log
from segwright.methods.base import CostFactors, Method, MethodPlugin, Setup
from segwright.networks.cells import CELLS, CellNet, discretise
from segwright.networks.modules import count_flops, record_calls
from segwright.networks.structure import CELLS_COST, MAX_NODES
from segwright.randomness import generator
from segwright.sampling.batch import Batch
from segwright.sampling.patches import PatchStream

_LOG_ENTRIES = 50
_MIXED_MEMORY = 2  # the memory of all candidates on half-side patches, relative to the found network's
_FLOPS_PER_VALUE = 400  # the assumed cost of a memory-bound layer, such as a norm or a pool


class Search(Method):
    """Spends the first part of the run on finding the cells."""

    apply_order = 50
    changes_network = True
    least_steps = 60
    excludes: ClassVar[Mapping[str, str]] = {
        "dendrites": "each restarts the run; search first, then give its architecture.json to --config",
        "early_stopping": "it could end the run before the found network trains",
        **dict.fromkeys(("deep_supervision", "auxiliary_outputs"), "a network of cells has one output"),
    }
    share: float = Field(default=0.3, ge=0, le=0.8)
    """The fraction of the run spent searching. With 0 nothing is searched, and the cells are random."""
    nodes: int = Field(default=3, ge=1, le=MAX_NODES)
    zero: bool = False
    """Whether an edge's candidates include the zero operation."""
    warmup: float = Field(default=0.2, ge=0, lt=1)
    """The fraction of the search in which only the network's weights learn."""
    lr: NonNegativeFloat = 3e-4
    cost_weight: NonNegativeFloat = 0.02
    """The weight of the mixed operations' expected cost, which is 1 at first."""

    def cost_factors(self) -> CostFactors:
        return CostFactors(time=CELLS_COST, memory=CELLS_COST * _MIXED_MEMORY, final=CELLS_COST)

    def choose_settings(self, choices: Choices, steps: int, memory_headroom: float) -> None:
        rate = float(f"{np.clip(4 / max(steps * self.share, 1), 3e-4, 0.03):.2g}")
        choices.choose("search.lr", rate, "Higher in a short search, so that the mixing weights can part.")

    def optimizer(self) -> Optimizer:
        """Return the optimizer of the mixing weights."""
        return Optimizer(OptimizerConfig(name="adam", lr=self.lr, momentum=0.5, weight_decay=1e-3, clip_norm=None))

    def applied(self, setup: Setup) -> Setup:
        plugin = _SearchPlugin(self, setup)
        return replace(setup, plugins=(*setup.plugins, plugin), phases=(*setup.phases, plugin.phases))


class _SearchPlugin(MethodPlugin):
    config: Search

    def __init__(self, config: Search, setup: Setup) -> None:
        super().__init__(config, setup)
        assert isinstance(setup.network, CellNet)
        self._network = setup.network
        self._prior = {"head.bias": self._network.state_dict()["head.bias"].clone()}

    def phases(self, setup: Setup, phases: Sequence[Phase], stream: PatchStream) -> list[Phase]:
        """Add the search's phases: each step trains the mixing weights on half the cases, the network on the rest."""
        (main,) = phases
        network = self._network
        if len(stream.examples) < 2 and self.config.share:
            raise InputError("search splits the training cases in two, and there is one. Give more, or leave it out.")
        self._patch = stream.patch
        # Half the side, since a step runs every candidate twice. The deepest stage keeps two voxels.
        axes = zip(stream.patch, network.architecture.divisor, strict=True)
        small_patch = tuple(min(max(length // 2 // step, 2) * step, length) for length, step in axes)
        shuffled = [stream.examples[n] for n in generator(setup.seed, "halves").permutation(len(stream.examples))]

        def half_phase(name: str, first: int) -> Phase:
            half = replace(stream, examples=shuffled[first::2], patch=small_patch, purpose=name)
            return replace(main, name=name, stream=setup.wrap_stream(half), is_active=lambda: network.is_mixed)

        def penalised_objective(model: nn.Module, batch: Batch) -> dict[str, Term]:
            expected = sum(shares @ network.costs.get_buffer(key) for key, shares in network.shares().items())
            sums = torch.stack([expected.float(), torch.ones((), device=expected.device)])  # type: ignore[union-attr]
            return {**main.objective(model, batch), "cost": Term(sums, ratio, self.config.cost_weight)}

        architecture = replace(
            half_phase("architecture", 1),
            objective=penalised_objective if self.config.cost_weight else main.objective,
            optimizer=self.config.optimizer(),
            schedule=Schedule(name="constant", warmup=0),
            trains=lambda name: name.startswith("alphas."),
            start=self.config.warmup * self.config.share,
        )
        weights = replace(half_phase("search", 0), trains=lambda name: not name.startswith("alphas."))
        return [replace(main, is_active=lambda: not network.is_mixed), architecture, weights]

    def restart(self, loop: Loop) -> Restart | None:
        if not loop.step and self.config.share:
            return Restart(weights=self._costs(loop) if self.config.cost_weight else {}, until=self.config.share)
        if not loop.step:
            rng = generator(loop.seed, "cells")
            alphas = self._network.alphas
            self._choose({key: rng.dirichlet([1] * len(alpha)).tolist() for key, alpha in alphas.items()})
        if "cells" in self.state and self._network.is_mixed and loop.progress < 1:
            return Restart(structure={"cells": self.state["cells"]}, weights=self._prior, afresh=True)
        return None

    def after_step(self, loop: Loop, report: Report) -> None:
        if not self.config.share and loop.step == 1:
            report.log_event(f"Nothing is searched, and the cells are random. {self._describe_cells()}")
        if not self._network.is_mixed:
            return
        stretch = math.floor(_LOG_ENTRIES * loop.progress / self.config.share)
        if stretch == self.state.get("stretch"):
            return
        self.state["stretch"] = stretch
        shares = {key: edge.tolist() for key, edge in self._network.shares().items()}
        entropies = {cell: fmean(entropy(shares[key]) for key in shares if key.startswith(cell)) for cell in CELLS}
        report.measured["search"] = {"entropy": entropies}
        if stretch >= _LOG_ENTRIES:
            self._choose(shares)
            found = self._describe_cells()
            report.log_event(f"Step {loop.step}: the search is over, and its network trains from scratch. {found}")

    def finish(self, loop: Loop) -> None:
        if self._network.is_mixed:
            log.warning("The run ended before the search did, so its model still mixes every operation.")

    def _choose(self, shares: Mapping[str, Sequence[float]]) -> None:
        self.state["cells"] = discretise(shares, self.config.nodes).model_dump(mode="json")

    def _describe_cells(self) -> str:
        sentences = []
        for cell in CELLS:
            nodes = (" + ".join(f"{name}({source})" for name, source in node) for node in self.state["cells"][cell])
            sentences.append(f"{cell.capitalize()}: {'; '.join(nodes)}.")
        return " ".join(sentences)

    def _costs(self, loop: Loop) -> dict[str, Tensor]:
        """Return the relative cost of each edge's candidates, summed over the cells, on a full patch."""
        costs = {key: torch.zeros(len(alpha)) for key, alpha in self._network.alphas.items()}
        known: dict[object, float] = {}
        cost = partial(time_layer, precision=loop.precision, tries=2) if self.setup.is_timed else count_cost
        dtype = TYPES[loop.precision] if self.setup.is_timed else torch.float32
        for key, shape, operations in self._network.mixed_edges(self._patch):
            for index, operation in enumerate(operations):
                signature = (shape, repr(operation), index)
                if signature not in known:
                    x = channels_last(torch.ones(1, *shape, device=loop.device, dtype=dtype))
                    known[signature] = cost(operation, x)
                costs[key][index] += known[signature]
        total = sum(edge.mean() for edge in costs.values())
        return {f"costs.{key}": edge / total for key, edge in costs.items()}


def count_cost(operation: nn.Module, x: Tensor) -> float:
    """Return the FLOPs of a module's convolutions, plus a fixed cost for each value that any layer outputs."""
    layers = [layer for layer in operation.modules() if not any(layer.children())]
    calls = record_calls(layers, lambda: operation(x))
    values = sum(output.numel() for _, inputs, output in calls if output is not inputs[0])
    flops = sum(count_flops(*call) for call in calls if isinstance(call[0], nn.modules.conv._ConvNd))
    return flops + _FLOPS_PER_VALUE * values


def entropy(shares: Sequence[float]) -> float:
    """Return the entropy of a distribution, normalised to the range 0 to 1."""
    return -sum(share * math.log(share, len(shares)) for share in shares if share)
