"""Which samples of a finished stage are rehearsed, and how often."""

import math
import warnings

import numpy as np

from segwright.randomness import generator
from segwright.volumes.box import Array

_SAMPLES_A_CLUSTER = 100
_LEAST_BATCHES = 12
"""That the current data gets in an epoch. A small stage would otherwise spend most of its steps on the buffers."""


def buffer_size(samples: int, share: float) -> int:
    return max(math.floor(share * samples + 1e-9), 1) if share else 0


def cluster_count(samples: int) -> int:
    return max(samples // _SAMPLES_A_CLUSTER, 1)


def nearest_to_centres(features: Array, size: int, clusters: int) -> list[int]:
    """As many from each of k-means' clusters, and then the nearest of the rest. Ties go to the lower index."""
    from scipy.cluster.vq import kmeans2  # SciPy is slow to import

    features = features.astype(float)
    with warnings.catch_warnings(action="ignore"):  # of an empty cluster
        clusters = min(clusters, len(np.unique(features, axis=0)))
        centres, owners = kmeans2(features, clusters, 30, minit="++", seed=0)
    order = np.argsort(np.linalg.norm(features - centres[owners], axis=1), kind="stable")
    first = [
        index for cluster in range(clusters) for index in order[owners[order] == cluster][: size // clusters].tolist()
    ]
    return list(dict.fromkeys([*first, *order.tolist()]))[:size]


def batches_an_epoch(samples: int, buffers: list[int], batch: int) -> list[int]:
    """Of the current data, and of each buffer."""
    return [max(samples // batch, _LEAST_BATCHES), *(max(size // batch, 1) for size in buffers)]


def source_of(step: int, batches: list[int], seed: int) -> int:
    """Each epoch shuffles all its batches together."""
    epoch, place = divmod(step, sum(batches))
    return int(
        np.searchsorted(np.cumsum(batches), generator(seed, "sources", epoch).permutation(sum(batches))[place], "right")
    )
