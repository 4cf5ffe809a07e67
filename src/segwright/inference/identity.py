"""Digests that tell models, and the options of predictions, apart."""

import hashlib
from collections.abc import Iterator, Mapping

from torch import Tensor

from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.storage.digests import data_digest

_NOT_SHAPING_MASKS = {"name", "store", "output_scale", "block", "halo"}


def model_digest(model: Model) -> str:
    """Return the digest of the weights and the classes. An export has its run's, and a later checkpoint has not."""
    if model.preprocessor.takes_texts:
        return data_digest([*network_digests(model), model.task.class_names])
    classes = [(structure.name, structure.values) for structure in model.labels.structures]
    return data_digest([network_digests(model), classes])


def network_digests(model: Model) -> list[str]:
    """Return a digest for each of the model's networks, sorted."""
    digests: list[str] = []
    for part in model.parts:
        digests += part.ensemble.source_digests or [_weights_digest(load()) for load in part.ensemble.weights]
    return sorted(digests)


def options_digest(options: Options) -> str:
    """Return the digest of the options that shape a mask."""
    settings = options.settings.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_SHAPING_MASKS)
    return data_digest([options.tta, options.combine, options.repeats, settings])


def serialise_weights(weights: Mapping[str, Tensor]) -> Iterator[bytes]:
    """Yield each tensor's bytes in single precision, in the order of their names."""
    return (weights[name].detach().float().cpu().contiguous().numpy().tobytes() for name in sorted(weights))


def _weights_digest(weights: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256()
    for content in serialise_weights(weights):
        total.update(content)
    return total.hexdigest()[:24]
