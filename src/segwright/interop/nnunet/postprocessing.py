"""`postprocessing.json`: sets of labels of which only the largest connected part is kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segwright.datasets.labels import LabelScheme
from segwright.interop.nnunet.architecture import supported
from segwright.interop.nnunet.plans import blaming
from segwright.storage.text import read_json
from segwright.volumes.box import Array, bounding_box


def read_postprocessing(path: Path, labels: LabelScheme) -> list[tuple[int, ...]]:
    """The class indices of each step."""
    keys, steps = read_json(path), []
    with blaming(path):
        for name, options in zip(keys["postprocessing_fns"], keys["postprocessing_kwargs"], strict=True):
            supported("postprocessing", name, ["remove_all_but_largest_component_from_segmentation"])
            supported("background_label", options.get("background_label", 0), ["0"])
            steps.append(tuple(labels.values.index(value) for value in _flat(options["labels_or_regions"])))
    return steps


def keep_largest(classes: Array, members: Sequence[int]) -> None:
    """In place. Voxels that share a corner are connected, and parts that tie for the largest all stay."""
    from scipy.ndimage import label

    table = np.isin(np.arange(256), members)
    if box := bounding_box(table[classes]):
        part = classes[box.slices]
        numbers, count = label(table[part], np.ones((3,) * part.ndim))
        sizes = sum(np.bincount(layer.ravel(), minlength=count + 1) for layer in numbers) * (np.arange(count + 1) > 0)
        part[((sizes > 0) & (sizes < sizes.max()))[numbers]] = 0


def _flat(values: Any) -> list[int]:
    return [value for each in values for value in _flat(each)] if isinstance(values, list) else [int(values)]
