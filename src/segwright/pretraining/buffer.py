"""Choose which samples of a finished stage are rehearsed, and how often."""

import math
import warnings

import numpy as np

from segwright.volumes.box import Array

_SAMPLES_PER_CLUSTER = 100
_MIN_BATCHES = 12  # of the current data in an epoch: a small stage would otherwise spend most steps on the buffers


def buffer_size(samples: int, share: float) -> int:
    """Return how many of a stage's samples its buffer keeps."""
    return max(math.floor(share * samples + 1e-9), 1) if share else 0


def cluster_count(samples: int) -> int:
    """Return the number of clusters that a buffer is drawn from."""
    return max(samples // _SAMPLES_PER_CLUSTER, 1)


def nearest_to_centres(features: Array, size: int, clusters: int) -> list[int]:
    """Return the indices of `size` rows: as many from each k-means cluster, and then the nearest of the rest."""
    from scipy.cluster.vq import kmeans2  # SciPy is slow to import

    features = features.astype(float)
    clusters = min(clusters, len(np.unique(features, axis=0)))
    with warnings.catch_warnings(action="ignore"):  # of an empty cluster
        centres, owners = kmeans2(features, clusters, 30, minit="++", seed=0)
    order = np.argsort(np.linalg.norm(features - centres[owners], axis=1), kind="stable")
    nearest = [order[owners[order] == cluster][: size // clusters] for cluster in range(clusters)]
    return list(dict.fromkeys(np.concatenate([*nearest, order]).tolist()))[:size]


def batches_per_epoch(samples: int, buffers: list[int], batch: int) -> list[int]:
    """Return how many batches an epoch takes from the current data, and from each of the buffers with those sizes."""
    return [max(samples // batch, _MIN_BATCHES), *(max(size // batch, 1) for size in buffers)]
