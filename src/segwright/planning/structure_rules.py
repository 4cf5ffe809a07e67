"""The planner's rules for the methods that change the network."""

import numpy as np
from pydantic import ValidationError

from segwright.methods.dendrites import Dendrites
from segwright.methods.search import Search
from segwright.networks.dendrites import MOST
from segwright.networks.structure import CELLS_COST, Structure
from segwright.planning.choices import Choices, contradiction
from segwright.planning.plan import Plan
from segwright.planning.settings import Settings, nest_settings

_CYCLES = 3
_MIXED_MEMORY = 2  # of every candidate on patches of half the side, over that of the found network


def restructures(settings: Settings) -> bool:
    return bool(settings.get("search.enabled") or settings.get("dendrites.enabled"))


def structure_costs(settings: Settings) -> tuple[float, float]:
    """Of an average step, and of the largest step's memory, as multiples of the plain network's."""
    try:
        given = Structure.model_validate(
            {k: v for k, v in nest_settings(settings).items() if k in Structure.model_fields}
        )
    except ValidationError as error:
        raise contradiction(error) from error
    if settings.get("search.enabled"):
        return CELLS_COST, CELLS_COST * _MIXED_MEMORY
    if settings.get("dendrites.enabled") and settings.get("dendrites.grow", True):
        gained = min(settings.get("dendrites.most", _CYCLES), _CYCLES - 1)
        return given.cost * (1 + gained / 2), given.cost * (1 + gained)
    return given.cost, given.cost


def coming_cost(plan: Plan) -> float:
    """Of the network that the run may end with, as a multiple of the cost of the plan's."""
    if plan.search.enabled and not plan.cells.down:
        return CELLS_COST
    return 1 + min(plan.dendrites.most, _CYCLES - 1) * (plan.dendrites.enabled and plan.dendrites.grow)


def choose_restructuring(choices: Choices, steps: int) -> None:
    if choices.given.get("search.enabled"):
        searching = max(steps * choices.given.get("search.share", Search().share), 1)
        rate = float(f"{np.clip(4 / searching, 3e-4, 0.03):.2g}")
        choices.choose("search.lr", rate, "Higher in a short search, so that the mixing weights can part.")
    if choices.given.get("dendrites.enabled"):
        times = choices.choose(
            "validation.times",
            max(choices.values["validation.times"], Dendrites.validations),
            "Often, since growth follows the validation.",
        )
        batches = int(np.clip(steps / times / 8, 2, 50))
        choices.choose("validation.batches", batches, "More than usual, since they decide which network is kept.")
        choices.choose("dendrites.longest", max(times // _CYCLES, 1), f"So that the budget holds {_CYCLES} cycles.")


def choose_most_dendrites(choices: Choices, room: float) -> None:
    """`room` is the memory, as a multiple of what the planned cycles need."""
    if choices.given.get("dendrites.enabled") and choices.given.get("dendrites.grow", True):
        most = int(np.clip(_CYCLES * room - 1, _CYCLES - 1, MOST))
        choices.choose("dendrites.most", most, "As many as the memory holds.")
