"""Digests that tell models, and the options of a prediction, apart."""

import hashlib
from collections.abc import Mapping

from torch import Tensor

from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.texts import TextModel
from segwright.storage.digests import digest_of

_NOT_OF_THE_MASK = {"name", "store", "output_scale", "block", "halo"}


def model_digest(model: Model | TextModel) -> str:
    """The digest of the weights and the classes. A copy or an export has its run's, and a later checkpoint has not."""
    if isinstance(model, TextModel):
        return digest_of([_weights_digest(model.network.state_dict()), model.recipe.classes])
    classes = [(structure.name, structure.values) for structure in model.labels.structures]
    return digest_of([network_digests(model), classes])


def network_digests(model: Model) -> list[str]:
    """One for each of the model's networks, sorted."""
    digests: list[str] = []
    for part in model.parts:
        digests += part.ensemble.exported_from or [_weights_digest(load()) for load in part.ensemble.weights]
    return sorted(digests)


def options_digest(options: Options) -> str:
    """The digest of the options that shape a mask."""
    settings = options.more.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_OF_THE_MASK)
    return digest_of([options.tta, options.combine, options.repeats, settings])


def _weights_digest(weights: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(weights[name].detach().float().cpu().contiguous().numpy().tobytes())
    return total.hexdigest()[:24]
