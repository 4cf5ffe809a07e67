"""The masks in a prediction's folder that the user has corrected. They stay, and the other cases are predicted."""

from collections.abc import Mapping

from segwright.errors import InputError
from segwright.inference.findings import TableModel
from segwright.inference.identity import model_digest
from segwright.inference.model import Model
from segwright.predictions.case_outputs import case_digest
from segwright.predictions.destinations import Destination
from segwright.predictions.listing import Listing
from segwright.storage.origins import UNKNOWN, Origin, last_origin
from segwright.volumes.saving import was_edited


def corrected_cases(model: Model, listing: Listing, places: Mapping[str, Destination], *, overwrite: bool) -> list[str]:
    """Return the cases whose mask was edited since it was predicted from the same input.

    Without `overwrite`, this model must have predicted it. None is returned if that would leave nothing to do, or a
    table without their rows: the command is then refused.
    """
    if isinstance(model, TableModel):
        return []
    origins = {
        name: last_origin(place.mask) or Origin()
        for name, place in places.items()
        if place.mask.exists() and was_edited(place.mask) and place.mask.stat().st_size
    }
    if origins and not overwrite:
        digest = model_digest(model)
        origins = {name: origin for name, origin in origins.items() if origin.model == digest}
    names = [name for name, origin in origins.items() if _is_of_this_input(name, origin, listing)]
    return names if len(names) < len(listing.cases) else []


def _is_of_this_input(name: str, origin: Origin, listing: Listing) -> bool:
    try:
        return origin.inputs.get(name, UNKNOWN) in (UNKNOWN, case_digest(listing.cases[name]))
    except InputError:  # the input could be read when that mask was made
        return False
