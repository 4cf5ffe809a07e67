"""The planner's rules for objects: which maps to learn, and how to decode them."""

import numpy as np
from pydantic import ValidationError

from segwright.data.objects import FILLED
from segwright.planning.choices import Choices, contradiction
from segwright.planning.decoder import NEEDS
from segwright.planning.fingerprint import Fingerprint
from segwright.sampling.maps import Map, MapLoss, Maps
from segwright.volumes.box import Array

THICK = 3
"""Voxels that are more than so many times as deep as wide are sections."""

_LONG_REACH = 5


def choose_maps(choices: Choices, fingerprint: Fingerprint, spacing: Array) -> int:
    """Returns the number of the network's outputs."""
    dims, by_section = len(spacing), bool(len(spacing) == 3 and spacing[0] > THICK * spacing.min())
    filled = float(np.median([case.objects.filled for case in fingerprint.cases if case.objects]))
    wanted = NEEDS.get(choices.given.get("decoder.name", ""), "affinity" if filled > FILLED else "binary")
    if wanted == "affinity":
        reach = np.rint(_LONG_REACH * spacing.min() / spacing).astype(int)
        offsets = [*np.eye(dims, dtype=int).tolist(), *(row for row in np.diag(reach).tolist() if max(row) > 1)]
        targets = [Map(kind="affinity", offsets=tuple(map(tuple, offsets)), by_section=by_section)]
        targets += [Map(kind="binary")] * (filled <= FILLED)
        why = f"The objects fill {filled:.0%} of the images. Each voxel is compared with near and far neighbours."
    elif wanted == "polarity":
        targets, why = [Map(kind="polarity")], "The two sides of each synapse, and both together."
    else:
        targets = [
            Map(kind="binary"),
            Map(kind="contour", by_section=by_section),
            Map(kind="instance-distance", by_section=by_section, losses=(MapLoss(name="mse", weight=2),)),
        ]
        why = f"Separate objects, which fill {filled:.0%} of the images. Contour and depth part those that touch."
    try:
        given = Maps(targets=choices.choose("maps.targets", targets, why)).targets
    except ValidationError as error:
        raise contradiction(error) from error
    maps = Maps(targets=tuple(target.completed(dims) for target in given))
    choices.values["maps.targets"] = maps.model_dump(mode="json")["targets"]

    kinds = maps.spans
    name = "polarity" if "polarity" in kinds else "agglomeration" if "affinity" in kinds else "watershed"
    is_filled = NEEDS[choices.given.get("decoder.name", name)] == "affinity" and filled > FILLED
    choices.section("decoder", "What is null is tuned on the validation cases, after training.", name=name)
    if is_filled:
        choices.choose("decoder.foreground", 0.0, "Every voxel belongs to some object.")
        choices.choose("decoder.small", "join")
    return maps.channels
