"""`postprocessing.json`: sets of labels of which only the largest connected part is kept."""

from pathlib import Path
from typing import Any

from segwright.data.labels import LabelScheme
from segwright.interop.nnunet.architecture import supported
from segwright.interop.nnunet.plans import blaming
from segwright.storage.text import read_json


def read_postprocessing(path: Path, labels: LabelScheme) -> list[tuple[int, ...]]:
    """The class indices of each step."""
    keys, steps = read_json(path), []
    with blaming(path):
        for name, options in zip(keys["postprocessing_fns"], keys["postprocessing_kwargs"], strict=True):
            supported("postprocessing", name, ["remove_all_but_largest_component_from_segmentation"])
            supported("background_label", options.get("background_label", 0), ["0"])
            steps.append(tuple(labels.values.index(value) for value in _flat(options["labels_or_regions"])))
    return steps


def _flat(values: Any) -> list[int]:
    return [value for each in values for value in _flat(each)] if isinstance(values, list) else [int(values)]
