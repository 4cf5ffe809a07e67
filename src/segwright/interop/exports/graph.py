"""A model's networks as one module that other runtimes can take, and what their users need to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from segwright.errors import InputError
from segwright.inference.model import Model
from segwright.inference.prediction import OutputSpec
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.networks.outputs import list_outputs
from segwright.preprocessing.normalisation import Normalisation
from segwright.volumes.box import Shape


class EnsembleModule(nn.Module):
    """Maps a batch of normalised windows to the mean of the networks' scores, or of their logits for nnU-Net's."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._ensemble = model.ensemble
        self.members = nn.ModuleList(map(model.ensemble.load_plain, range(len(model.ensemble.weights))))
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        outputs = [list_outputs(member(image))[0] for member in self.members]
        if not self._ensemble.averages_logits:
            outputs = list(map(self.activate, outputs))
        return sum(outputs[1:], outputs[0]) / len(outputs)

    def activate(self, logits: Tensor) -> Tensor:
        return self._ensemble.outputs.activate(logits.transpose(0, 1)).transpose(0, 1)


@dataclass(frozen=True, kw_only=True)
class Interface:
    """The inputs and the outputs of an exported graph. Sizes are in voxels, and run (z, y, x) or (y, x)."""

    patch: Shape
    step: Shape | None
    """What any other size must be a multiple of, or None if the graph takes no other."""
    spacing: tuple[float, ...]
    unit: str
    inputs: Sequence[str]
    normalisation: Sequence[Normalisation]
    outputs: OutputSpec
    label_values: dict[str, list[int]]
    preprocessing: str = "nnunet"
    """As in a plan."""
    crops: bool = True
    """Whether a blank border is cut off first."""

    @property
    def axes(self) -> str:
        return "zyx"[-len(self.patch) :]

    @property
    def min_shape(self) -> Shape:
        """A small size that leaves each stage more than one voxel."""
        return tuple(max(2, -(-16 // step)) * step for step in self.step) if self.step else self.patch


def describe_interface(model: Model, form: str) -> Interface:
    """Return the interface of the model's graph. Refuse a model that is more than one graph, naming the `form`."""
    if model.submodels or model.first_stage:
        what = "A cascade" if model.first_stage else "An ensemble of models with different plans or networks"
        raise InputError(f"{what} cannot be expressed in {form}. Export it as .safetensors, or give one of its parts.")
    preprocessor = model.preprocessor
    architecture = model.ensemble.architecture
    interface = Interface(
        patch=preprocessor.largest_window(architecture.divisor),
        step=None if architecture.has_fixed_window else architecture.divisor,
        spacing=preprocessor.spacing,
        unit="mm" if preprocessor.takes_volumes else "voxel",
        inputs=list(map(str, range(preprocessor.channels))),
        normalisation=preprocessor.normalisation,
        outputs=model.task.outputs,
        label_values={s.name: list(s.values) if s.bit is None else [s.bit + 1] for s in model.labels.structures},
    )
    if not isinstance(preprocessor, PlanPreprocessor):
        return interface
    plan = preprocessor.plan
    data = preprocessor.data
    return replace(
        interface,
        patch=plan.patch,
        unit=data.unit,
        inputs=data.channels,
        preprocessing=plan.preprocessing,
        crops=plan.crop,
    )
