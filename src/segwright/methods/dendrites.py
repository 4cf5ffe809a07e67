"""Grow the network when validation stalls: the run restarts from its best weights, with one more dendrite per module.

This is the open form, in which every weight learns by ordinary back-propagation.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, PositiveInt

from segwright.choices import Choices
from segwright.engine.hardware import autocast
from segwright.engine.loop import Loop
from segwright.engine.protocols import Report, Restart, Stop
from segwright.methods.base import CostFactors, Method, Setup
from segwright.methods.monitoring import DEFAULT_MONITOR, MonitorConfig, MonitoringPlugin
from segwright.networks.dendrites import MAX_DENDRITES, Activation, Site, find_sites, select_modules
from segwright.networks.modules import count_parameters

_MARGINS = (1e-3, 1e-4)
_MIN_GAIN = 1e-5
_PLANNED_CYCLES = 3


class Dendrites(Method, MonitorConfig):
    """Trains in cycles, each with one dendrite more. Patience, the longest cycle and smoothing count validations."""

    apply_order = 60
    changes_network = True
    validations = 45
    least_steps = 60
    excludes: ClassVar[Mapping[str, str]] = {
        "early_stopping": "both go back to the best weights, and end the run",
        "ema": "both choose the final weights",
        "swa": "its steady rate would undo the restarts",
    }
    patience: PositiveInt = 10
    longest: PositiveInt = 250
    smoothing: float = Field(default=1, ge=1)
    most: int = Field(default=MAX_DENDRITES, ge=0, le=MAX_DENDRITES)
    """The maximum number of dendrites that a module may gain."""
    most_parameters: PositiveInt | None = None
    modules: tuple[str, ...] = ()
    """The modules to grow, by name or type. By default, each convolution and linear layer, with its norm."""
    exclude: tuple[str, ...] = ()
    activation: Activation = "sigmoid"
    grow: bool = True
    """If False, the run has the same restarts but no growth, as a control."""

    def cost_factors(self) -> CostFactors:
        gained = min(self.most, _PLANNED_CYCLES - 1) if self.grow else 0
        return CostFactors(time=1 + gained / 2, memory=1 + gained, final=1 + gained)

    def choose_settings(self, choices: Choices, steps: int, memory_headroom: float) -> None:
        times = choices.values["validation.times"]
        batches = int(np.clip(steps / times / 8, 2, 50))
        choices.choose("validation.batches", batches, "More than usual, since they decide which network is kept.")
        longest = max(times // _PLANNED_CYCLES, 1)
        choices.choose("dendrites.longest", longest, f"So that the budget holds {_PLANNED_CYCLES} cycles.")
        if self.grow:
            most = int(np.clip(_PLANNED_CYCLES * memory_headroom - 1, _PLANNED_CYCLES - 1, MAX_DENDRITES))
            choices.choose("dendrites.most", most, "As many as the memory holds.")

    def applied(self, setup: Setup) -> Setup:
        return replace(setup, plugins=(*setup.plugins, _GrowthPlugin(self, setup)))


def is_gain(score: float, best: float | None, dendrites: int) -> bool:
    """Return whether `score` beats `best` by the required margin, which depends on the number of dendrites."""
    margin = _MARGINS[dendrites] if dendrites < len(_MARGINS) else 0
    return best is None or score - best > max(_MIN_GAIN, margin * abs(score))


class _GrowthPlugin(MonitoringPlugin):
    """`tensors` are the best weights. In `state`, `count` is the dendrites gained; `kept`, those in `tensors`."""

    def __init__(self, config: Dendrites, setup: Setup) -> None:
        super().__init__(config, setup)
        self.state.update(count=0, kept=0, best=None, failures=0, next="begin")
        self._cycle = min(config.longest / setup.validations, 1)  # the longest cycle, as a fraction of the run
        names = select_modules(setup.network, config.modules, config.exclude)
        self._parameters = count_parameters(setup.network)
        self._module_parameters = {name: count_parameters(setup.network.get_submodule(name)) for name in names}

    def restart(self, loop: Loop) -> Restart | None:
        state = self.state
        action = state["next"]
        if loop.progress >= 1:
            return self._restart_from_best(state["kept"]) if state["count"] != state["kept"] else None
        if action is None:
            return None
        if action == "begin":
            state["sites"] = [site.model_dump() for site in self._find_sites(loop)]
        elif action == "end":  # a larger budget has been given
            state["failures"] = 0
        count = 0 if action == "begin" else state["kept"] + (not self._limit(state["kept"]))
        state.update(next=None, count=count, running=None, cycle_best=None, wait=0, has_won=False)
        state["until"] = self._end_of_cycle(loop)
        return replace(self._restart_from_best(count) if action != "begin" else Restart(), until=state["until"])

    def after_step(self, loop: Loop, report: Report) -> Stop | None:
        state = self.state
        value = self.read_value(report)
        if "validation" not in report.measured:
            return None
        report.measured["parameters"] = count_parameters(loop.model)
        self._record_score(loop, None if value is None else -value)
        if (
            state["best"] == 0 and self.monitored == DEFAULT_MONITOR
        ):  # nothing is learnt yet, so nothing can stall or fail
            state.update(wait=0, has_won=True)
            self._keep_weights(loop)
        has_time = loop.progress < 1 - self._cycle / 2
        has_stalled = has_time and state["wait"] >= self.config.patience
        if not has_stalled and loop.progress < state["until"] - 1e-9:
            return None
        state["failures"] = 0 if state["has_won"] else state["failures"] + 1
        reason = self._limit(state["kept"]) or ("the budget is spent" if loop.progress >= 1 else None)
        if state["failures"] >= 2:
            reason = "two cycles in a row brought no gain"
        state["next"] = "end" if reason else "grow"
        report.log_event(f"Step {loop.step}: {self._describe_cycle()} {self._describe_outlook(reason)}")
        return Stop(reason) if reason and loop.progress < 1 else None

    def _record_score(self, loop: Loop, score: float | None) -> None:
        """Record a score, where higher is better. The first validation counts as the best, even without a score."""
        state = self.state
        state["wait"] += 1
        if score is not None:
            before = score if state["running"] is None else state["running"]
            score = state["running"] = before + (score - before) / self.config.smoothing
            if is_gain(score, state["cycle_best"], state["count"]):
                state.update(cycle_best=score, wait=0)
        if not self.tensors or (score is not None and is_gain(score, state["best"], state["count"])):
            state.update(best=score, has_won=True)
            self._keep_weights(loop)

    def _keep_weights(self, loop: Loop) -> None:
        self.state.update(kept=self.state["count"], step=loop.step)
        self.tensors = {name: x.to("cpu", copy=True) for name, x in loop.model.state_dict().items()}

    def _limit(self, count: int) -> str | None:
        """Return the limit that forbids one dendrite more than `count`, if there is one."""
        sites = self.state["sites"]
        if count >= self.config.most or any(site["count"] + count >= MAX_DENDRITES for site in sites):
            return "dendrites.most is reached"
        size = self._parameters + sum(
            self._module_parameters[site["name"]] + (site["count"] + k) * site["channels"]
            for site in sites
            for k in range(1, count + 2)
        )
        return "dendrites.most_parameters is reached" if size > (self.config.most_parameters or size) else None

    def _end_of_cycle(self, loop: Loop) -> float:
        """Return the progress at the cycle's last validation. A remainder too short for a cycle joins the last."""
        end = int(loop.progress * self.setup.validations + 1e-9) / self.setup.validations + self._cycle
        return 1.0 if end > 1 - self._cycle / 2 or self._limit(self.state["count"]) else end

    def _find_sites(self, loop: Loop) -> list[Site]:
        """Return the modules that can grow, each with the dendrites that it had when the run began."""
        batch = loop.phases[0].stream.batch(0, loop.ranks.rank, loop.ranks.world)
        with loop.observing(), autocast(loop.device, loop.precision):
            found = find_sites(loop.model, list(self._module_parameters), lambda: self.setup.outputs(batch))
        earlier = {site.name: site for site in self.setup.grown}
        return [earlier.get(s.name, s.model_copy(update={"activation": self.config.activation})) for s in found]

    def _restart_from_best(self, count: int) -> Restart:
        """Return a restart from the best weights, with `count` added dendrites. Any that the weights lack are new."""
        self.state["count"] = count
        grown: dict[str, Any] = {site.name: site.model_dump() for site in self.setup.grown}
        grown |= {site["name"]: site | {"count": site["count"] + count} for site in self.state["sites"]}
        return Restart(structure={"grown": list(grown.values())} if self.config.grow else {}, weights=self.tensors)

    def _describe_cycle(self) -> str:
        state = self.state
        cycle = f"the cycle with {state['count']} {'dendrite' if self.config.grow else 'restart'}(s)"
        ended = "has stalled" if state["wait"] >= self.config.patience else "is over"
        best = self._format(state["best"])
        if state["has_won"]:
            return f"{cycle} {ended}, and has the best {self.config.monitor} so far, {best}."
        latest = self._format(state["cycle_best"])
        return f"{cycle} {ended}. Its {self.config.monitor} of {latest} is no gain on {best}, so it is undone."

    def _format(self, score: float | None) -> str:
        return "none" if score is None else f"{-self.sign * score:z.4f}"

    def _describe_outlook(self, reason: str | None) -> str:
        state = self.state
        if not reason:
            growth = f"and {len(state['sites'])} modules grow a dendrite" if self.config.grow else "with no growth"
            return f"The run restarts from the weights of step {state['step']}, {growth}."
        result = f"{state['kept']} new dendrite(s) on each of {len(state['sites'])} modules"
        if not (state["kept"] and self.config.grow):
            cause = "no growth did better" if state["count"] else "none was tried"
            result = f"no new dendrite, since {cause if self.config.grow else 'dendrites.grow is false'}"
        return f"The run ends, as {reason}. The model is that of step {state['step']}, with {result}."
