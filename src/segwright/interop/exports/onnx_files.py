"""Write a model as ONNX. The graph is the networks; the rest of the model is in its metadata."""

import json
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from segwright.errors import InputError, require_extra
from segwright.inference.model import Model
from segwright.interop.exports.graph import EnsembleModule, Interface, describe_interface
from segwright.interop.stored_models import describe_model
from segwright.storage.checkpoint import FORMAT

OPSET = 18
_MAX_BYTES = 2**31 - 2**24  # of one protobuf message
log = logging.getLogger(__name__)


def export_onnx(model: Model, about: Mapping[str, Any]) -> bytes:
    """Return the content of an ONNX file. `about` is added to Segwright's own record in its metadata."""
    interface = describe_interface(model, "ONNX")
    outputs = interface.outputs
    gives_logits = model.ensemble.averages_logits
    preprocessing = {
        "axes": interface.axes,
        "method": interface.preprocessing,
        "crop": interface.crops,
        "spacing": None if outputs.is_whole_image else interface.spacing,
        "resize_to": interface.patch if outputs.is_whole_image else None,
        "unit": interface.unit,
        "channels": interface.inputs,
        "normalisation": [rule.model_dump(mode="json") for rule in interface.normalisation],
        "patch": interface.patch,
        "multiple_of": None if outputs.is_whole_image else interface.step,
    }
    metadata = {
        "segwright": {"format": FORMAT, **about, **describe_model(model)},
        "preprocessing": preprocessing,
        "labels": interface.label_values,
        "outputs": outputs.names,
        "meaning": f"Logits, before the softmax or sigmoid. {outputs.meaning}" if gives_logits else outputs.meaning,
    }
    graph = translate_to_onnx(EnsembleModule(model), interface, "logits" if gives_logits else "scores", metadata)
    log.info(
        "The graph takes normalised windows. Resampling, normalisation and postprocessing are only described in its "
        "metadata, which `segwright predict` follows. Dropout is off, and folds are averaged inside it."
    )
    return graph


def translate_to_onnx(module: nn.Module, interface: Interface, output: str, metadata: Mapping[str, Any]) -> bytes:
    """Return the module as an ONNX file, whose output has that name. The metadata's values are stored as JSON."""
    require_extra("onnx", "Writing ONNX", "onnx", "onnxscript")
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MAX_BYTES:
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
        node.metadata_props.clear()  # stack traces, which hold local paths
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return program.model_proto.SerializeToString()
