"""Growth when validation stalls: back to the best weights, a dendrite more on each module, and a new start.

This is the open form, in which every weight learns by ordinary back-propagation.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, PositiveInt
from torch import nn

from segwright.engine.hardware import autocast
from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin, Report, Restart, Stop
from segwright.methods.protocols import Method, Setup
from segwright.methods.watching import Watch, Watcher
from segwright.networks.dendrite_sites import chosen_modules, sites_of
from segwright.networks.dendrites import MOST, Activation, Site

_MARGINS, _LEAST_GAIN = (1e-3, 1e-4), 1e-5
_MOST_FAILURES = 2


class Dendrites(Method, Watch):
    """Patience, the longest cycle and smoothing count validations."""

    validations: ClassVar[int] = 45
    least_steps: ClassVar[int] = 60
    excludes: ClassVar[Mapping[str, str]] = {
        "early_stopping": "both go back to the best weights, and end the run",
        "ema": "both choose the final weights",
        "swa": "its steady rate would undo the restarts",
    }
    patience: PositiveInt = 10
    longest: PositiveInt = 250
    smoothing: float = Field(default=1, ge=1)
    most: int = Field(default=MOST, ge=0, le=MOST)
    """The dendrites that a module may gain."""
    most_parameters: PositiveInt | None = None
    modules: tuple[str, ...] = ()
    """By name or by type. By default each convolution and linear layer, with its norm."""
    exclude: tuple[str, ...] = ()
    activation: Activation = "sigmoid"
    grow: bool = True
    """If not, the run has the same restarts and no growth: a control."""

    def applied(self, setup: Setup) -> Setup:
        return replace(setup, plugins=(*setup.plugins, _Grower(self, setup)))


def is_gain(score: float, best: float | None, dendrites: int) -> bool:
    margin = _MARGINS[dendrites] if dendrites < len(_MARGINS) else 0
    return best is None or score - best > max(_LEAST_GAIN, margin * abs(score))


class _Grower(Plugin):
    """`tensors` are the best weights so far. In `state`, `count` is the dendrites gained, and `kept` the best's."""

    name = "dendrites"

    def __init__(self, config: Dendrites, setup: Setup) -> None:
        super().__init__()
        self.state.update(count=0, kept=0, best=None, failures=0, next="begin")
        self._config, self._setup, self._watcher = config, setup, Watcher(config, self.name, setup.metrics, self.state)
        self._names = chosen_modules(setup.network, config.modules, config.exclude)
        self._size, self._sizes = _size(setup.network), {n: _size(setup.network.get_submodule(n)) for n in self._names}

    def restart(self, loop: Loop) -> Restart | None:
        state, what = self.state, self.state["next"]
        if loop.progress >= 1:
            return self._back_to_best(state["kept"]) if state["count"] != state["kept"] else None
        if what is None:
            return None
        if what == "begin":
            state["sites"] = [site.model_dump() for site in self._sites(loop)]
        elif what == "end":  # a larger budget has been given
            state["failures"] = 0
        count = 0 if what == "begin" else state["kept"] + (not self._limit(self.state["kept"]))
        state.update(next=None, count=count, running=None, cycle_best=None, wait=0, has_won=False)
        state["until"] = self._end_of_cycle(loop)
        return replace(self._back_to_best(count) if what != "begin" else Restart(), until=state["until"])

    def after_step(self, loop: Loop, report: Report) -> Stop | None:
        config, state, value = self._config, self.state, self._watcher.value(report)
        if "validation" not in report.measured:
            return None
        report.measured["parameters"] = _size(loop.model)
        self._judge(loop, None if value is None else -value)
        if state["best"] == 0 and self._watcher.is_score:  # there is nothing yet to stall or to fail
            state.update(wait=0, has_won=True)
            self._keep(loop)
        has_stalled = state["wait"] >= config.patience and loop.progress < 1 - self._cycle / 2  # else it is too late
        if not has_stalled and loop.progress < state["until"] - 1e-9:
            return None
        state["failures"] = 0 if state["has_won"] else state["failures"] + 1
        why = self._why_stop(loop)
        state["next"] = "end" if why else "grow"
        report.tell(f"Step {loop.step}: {self._outcome()} {self._ending(why) if why else self._outlook()}")
        return Stop(why) if why and loop.progress < 1 else None

    def finish(self, loop: Loop) -> None:
        if self.tensors:
            loop.model.load_state_dict(self.tensors)

    def _judge(self, loop: Loop, score: float | None) -> None:
        """Higher is better. The first validation is the best so far, even if it has no score."""
        state = self.state
        state["wait"] += 1
        if score is not None:
            before = score if state["running"] is None else state["running"]
            score = state["running"] = before + (score - before) / self._config.smoothing
            if is_gain(score, state["cycle_best"], state["count"]):
                state.update(cycle_best=score, wait=0)
        if not self.tensors or (score is not None and is_gain(score, state["best"], state["count"])):
            state.update(best=score, has_won=True)
            self._keep(loop)

    def _keep(self, loop: Loop) -> None:
        self.state.update(kept=self.state["count"], step=loop.step)
        self.tensors = {name: x.to("cpu", copy=True) for name, x in loop.model.state_dict().items()}

    def _why_stop(self, loop: Loop) -> str | None:
        if self.state["failures"] >= _MOST_FAILURES:
            return "two cycles in a row brought no gain"
        return self._limit(self.state["kept"]) or ("the budget is spent" if loop.progress >= 1 else None)

    def _limit(self, count: int) -> str | None:
        """What forbids one more than that many."""
        config, sites = self._config, self.state["sites"]
        if count >= config.most or any(site["count"] + count >= MOST for site in sites):
            return "dendrites.most is reached"
        size = self._size + sum(
            self._sizes[site["name"]] + (site["count"] + k) * site["channels"]
            for site in sites
            for k in range(1, count + 2)
        )
        return "dendrites.most_parameters is reached" if size > (config.most_parameters or size) else None

    @property
    def _cycle(self) -> float:
        """The longest, as a share of the run."""
        return min(self._config.longest / self._setup.validations, 1)

    def _end_of_cycle(self, loop: Loop) -> float:
        """On a validation. The last cycle takes what would be too little for another."""
        end = int(loop.progress * self._setup.validations + 1e-9) / self._setup.validations + self._cycle
        return 1.0 if end > 1 - self._cycle / 2 or self._limit(self.state["count"]) else end

    def _sites(self, loop: Loop) -> list[Site]:
        """Each with the dendrites that it had when the run began."""
        batch = loop.phases[0].stream.batch(0, loop.ranks.rank, loop.ranks.world)
        with loop.observing(), autocast(loop.device, loop.precision):
            found = sites_of(loop.model, self._names, lambda: self._setup.outputs(batch))
        earlier = {site.name: site for site in self._setup.grown}
        return [earlier.get(s.name, s.model_copy(update={"activation": self._config.activation})) for s in found]

    def _back_to_best(self, count: int) -> Restart:
        """With that many dendrites. Those that the best network lacks are new."""
        self.state["count"] = count
        grown: dict[str, Any] = {site.name: site.model_dump() for site in self._setup.grown}
        grown |= {site["name"]: site | {"count": site["count"] + count} for site in self.state["sites"]}
        return Restart(structure={"grown": list(grown.values())} if self._config.grow else {}, weights=self.tensors)

    def _outcome(self) -> str:
        state, monitor = self.state, self._config.monitor
        cycle = f"the cycle with {state['count']} {self._unit}(s)"
        ended = "has stalled" if state["wait"] >= self._config.patience else "is over"
        best, own = (self._watcher.shown(state[key] and -state[key]) for key in ("best", "cycle_best"))
        if state["has_won"]:
            return f"{cycle} {ended}, and has the best {monitor} so far, {best}."
        return f"{cycle} {ended}. Its {monitor} of {own} is no gain on {best}, so it is undone."

    def _outlook(self) -> str:
        growth = f"and {len(self.state['sites'])} modules grow a dendrite" if self._config.grow else "with no growth"
        return f"The run restarts from the weights of step {self.state['step']}, {growth}."

    def _ending(self, why: str) -> str:
        state = self.state
        result = f"{state['kept']} new dendrite(s) on each of {len(state['sites'])} modules"
        if not (state["kept"] and self._config.grow):
            cause = "no growth did better" if state["count"] else "none was tried"
            result = f"no new dendrite, since {cause if self._config.grow else 'dendrites.grow is false'}"
        return f"The run ends, as {why}. The model is that of step {state['step']}, with {result}."

    @property
    def _unit(self) -> str:
        return "dendrite" if self._config.grow else "restart"


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
