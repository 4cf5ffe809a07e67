"""Write a model as ONNX. The graph contains the networks; the rest of the model is in the file's metadata."""

import json
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from segwright.errors import InputError, require_extra
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.stored_models import describe_model
from segwright.logs import log
from segwright.networks.modules import list_outputs
from segwright.storage.checkpoint import FORMAT

OPSET = 18
_MAX_PROTOBUF_BYTES = 2**31 - 2**24


class EnsembleModule(nn.Module):
    """Maps normalised windows to the networks' mean scores. nnU-Net models return logits, unless `probabilities`."""

    def __init__(self, model: Model, *, probabilities: bool = False) -> None:
        super().__init__()
        self._ensemble = model.ensemble
        self._probabilities = probabilities
        self.members = nn.ModuleList(map(model.ensemble.load_plain, range(len(model.ensemble.weights))))
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        outputs = [list_outputs(member(image))[0] for member in self.members]
        if not self._ensemble.averages_logits:
            outputs = list(map(self._activate, outputs))
        mean = sum(outputs[1:], outputs[0]) / len(outputs)
        return self._activate(mean) if self._ensemble.averages_logits and self._probabilities else mean

    def _activate(self, logits: Tensor) -> Tensor:
        return self._ensemble.outputs.activate(logits.transpose(0, 1)).transpose(0, 1)


class Interface:
    """The inputs and outputs of a model's exported graph. `form` names the format. Sizes are voxels along `axes`."""

    def __init__(self, model: Model, form: str) -> None:
        if model.submodels or model.first_stage:
            kind = "A cascade" if model.first_stage else "An ensemble of models with different plans or networks"
            raise InputError(f"{kind} cannot be expressed in {form}. Export it as .safetensors, or give one part.")
        preprocessor = model.preprocessor
        architecture = model.ensemble.architecture
        if isinstance(preprocessor, PlanPreprocessor):
            self.patch = preprocessor.plan.patch
            self.unit = preprocessor.data.unit
            self.inputs = preprocessor.data.channels
            self.preprocessing = preprocessor.plan.preprocessing
            self.crops = preprocessor.plan.crop
        else:
            self.patch = preprocessor.largest_window(architecture.divisor)
            self.unit = "mm" if preprocessor.takes_volumes else "voxel"
            self.inputs = tuple(map(str, range(preprocessor.channels)))
            self.preprocessing = "nnunet"
            self.crops = True
        self.axes = "zyx"[-len(self.patch) :]
        self.step = None if architecture.has_fixed_window else architecture.divisor
        """The divisor of every valid input size, or None if the graph accepts only `patch`."""
        self.min_shape = tuple(max(2, -(-16 // step)) * step for step in self.step) if self.step else self.patch
        """A small size that leaves each stage more than one voxel."""
        self.label_values = {s.name: list(s.values) if s.bit is None else [s.bit + 1] for s in model.labels.structures}


def export_onnx(model: Model, about: Mapping[str, Any]) -> bytes:
    """Return the content of an ONNX file. `about` is added to the `segwright` entry of its metadata."""
    interface = Interface(model, "ONNX")
    outputs = model.task.outputs
    outputs_logits = model.ensemble.averages_logits
    preprocessing = {
        "axes": interface.axes,
        "method": interface.preprocessing,
        "crop": interface.crops,
        "spacing": None if outputs.is_whole_image else model.preprocessor.spacing,
        "slice_axis": model.task.plan.slice_axis if model.task.plan else None,
        "image_side": model.task.plan.image_side if model.task.plan else None,
        "resize_to": interface.patch if outputs.is_whole_image else None,
        "unit": interface.unit,
        "channels": interface.inputs,
        "normalisation": [rule.model_dump(mode="json") for rule in model.preprocessor.normalisation],
        "patch": interface.patch,
        "multiple_of": None if outputs.is_whole_image else interface.step,
    }
    metadata = {
        "segwright": {"format": FORMAT, **about, **describe_model(model)},
        "preprocessing": preprocessing,
        "labels": interface.label_values,
        "outputs": outputs.names,
        "meaning": f"Logits, before the softmax or sigmoid. {outputs.meaning}" if outputs_logits else outputs.meaning,
    }
    graph = translate_to_onnx(EnsembleModule(model), interface, "logits" if outputs_logits else "scores", metadata)
    log.info(
        "The graph takes normalised windows. Resampling, normalisation and postprocessing are only described in its "
        "metadata, which `segwright predict` follows. Dropout is off, and folds are averaged inside it."
    )
    return graph


def translate_to_onnx(module: nn.Module, interface: Interface, output: str, metadata: Mapping[str, Any]) -> bytes:
    """Return the module as an ONNX file, whose output is named `output`. Metadata values are stored as JSON."""
    require_extra("onnx", "Writing ONNX", "onnx", "onnxscript")
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MAX_PROTOBUF_BYTES:
        raise InputError("One ONNX file holds at most 2 GB. Export fewer folds, or as .safetensors.")
    log.info("Translating to ONNX. That can take half a minute for each network.")
    example = torch.zeros(2, len(interface.inputs), *interface.min_shape)
    dynamic_axes: dict[int, Any] = {0: torch.export.Dim("batch")}
    for index, (axis, step) in enumerate(zip(interface.axes, interface.step or (), strict=False), 2):
        dynamic_axes[index] = step * torch.export.Dim(axis, min=2) if step > 1 else torch.export.Dim(axis, min=2)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists each of torchvision's operators as missing
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example,),
                input_names=["image"],
                output_names=[output],
                opset_version=OPSET,
                dynamic_shapes=(dynamic_axes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise InputError(f"ONNX cannot express this network ({cause}). Export it as .safetensors.") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return program.model_proto.SerializeToString()
