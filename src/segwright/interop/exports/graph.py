"""A model's networks as one module that other runtimes can take, and what their users need to know of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from segwright.errors import InputError
from segwright.inference.committee import Committee
from segwright.inference.findings import BoxModel, CountModel
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.networks.outputs import as_output_list
from segwright.sampling.mark_targets import OFFSET_GAIN
from segwright.volumes.box import Shape


class Scores(nn.Module):
    """From normalised windows to the mean of the members' scores."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._ensemble = ensemble = model.ensemble
        self.members = nn.ModuleList(map(ensemble.plain_network, range(len(ensemble.weights))))
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        each = [as_output_list(member(image))[0] for member in self.members]
        each = each if self._ensemble.logits else list(map(self.activated, each))
        return sum(each[1:], each[0]) / len(each)

    def activated(self, logits: Tensor) -> Tensor:
        return self._ensemble.activate(logits.transpose(0, 1)).transpose(0, 1)


@dataclass(frozen=True)
class Interface:
    """Of that module. Sizes are in voxels, and run (z, y, x) or (y, x)."""

    patch: Shape
    step: Shape | None
    """What any other size must be a multiple of. None if there is no other."""
    spacing: tuple[float, ...]
    unit: str
    inputs: list[str]
    outputs: list[str]
    values: dict[str, Any]
    """The label values of each class."""
    meaning: str
    """Of the outputs."""
    preprocessing: str = "nnunet"
    """As in a plan."""
    crops: bool = True
    """Whether a blank border is cut off first."""
    stretches: bool = False
    """Whether each whole image is resized to the patch, whatever its voxels' size."""

    @staticmethod
    def of(model: Model, form: str) -> "Interface":
        """Refuses what is more than one graph."""
        if isinstance(model, Committee) or model.first_stage:
            what = "A cascade" if model.first_stage else "An ensemble of models with different plans or networks"
            raise InputError(
                f"{what} cannot be expressed in {form}. Export it as .safetensors, or give one of its parts."
            )
        recipe, labels, divisor = model.recipe, model.labels, model.ensemble.config.divisor
        values = {s.name: s.values if s.bit is None else [s.bit + 1] for s in labels.structures}
        if not isinstance(recipe, PlanPreprocessor):
            names = [str(channel) for channel in range(recipe.channels)]
            unit = "mm" if recipe.takes_volumes else "voxel"
            window = recipe.widest_window(divisor)
            return Interface(window, divisor, recipe.spacing, unit, names, _outputs(model), values, _meaning(model))
        plan, data = recipe.plan, recipe.data
        step = None if plan.custom.network or plan.transformer.enabled else divisor
        return Interface(
            plan.patch,
            step,
            recipe.spacing,
            data.unit,
            list(data.channels),
            _outputs(model),
            values,
            _meaning(model),
            preprocessing=plan.preprocessing,
            crops=plan.crop,
            stretches=plan.task == "classify",
        )

    @property
    def axes(self) -> str:
        return "zyx"[-len(self.patch) :]

    @property
    def least(self) -> Shape:
        """A small size that leaves each stage more than one voxel."""
        return tuple(max(2, -(-16 // step)) * step for step in self.step) if self.step else self.patch

    def example(self) -> Tensor:
        return torch.zeros(2, len(self.inputs), *self.least)


def _outputs(model: Model) -> list[str]:
    labels, ensemble = model.labels, model.ensemble
    if ensemble.maps:
        return list(ensemble.maps.names)
    if ensemble.has_boxes:
        axes = "zyx"[-len(ensemble.config.divisor) :]
        return [s.name for s in labels.structures] + [f"{what} along {a}" for what in ("size", "offset") for a in axes]
    names = dict(zip(labels.structure_outputs(), (s.name for s in labels.structures), strict=True))
    classes = [names.get(row, "background") for row in range(labels.outputs)]
    return [*classes, "density"] if ensemble.outputs > len(classes) else classes


def _meaning(model: Model) -> str:
    if maps := model.ensemble.maps:
        distances = " A distance d, from -1 to 1, is given as (d + 1) / 2." * any(maps.is_signed)
        return f"Each channel is a map from 0 to 1, from which objects have to be decoded.{distances}"
    if isinstance(model, BoxModel):
        return (
            "A box lies at each peak of a class's channel. There, a size is the natural logarithm of its side in "
            f"voxels, and its centre is offset * side / {OFFSET_GAIN} from the voxel's."
        )
    if isinstance(model, CountModel):
        return "The count is the sum of the density."
    return "Each channel is a mask above 0.5." if model.labels.regions else "The highest channel is the class."
