"""Writing a model as ONNX. The graph is the networks; the rest of the model is in its metadata."""

import json
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from segwright.errors import InputError, require_extra
from segwright.inference.model import Model
from segwright.interop.exports.graph import Interface, Scores
from segwright.interop.stored_models import described
from segwright.storage.checkpoint import FORMAT

OPSET = 18
_MOST_BYTES = 2**31 - 2**24  # of one protobuf message
log = logging.getLogger(__name__)


def as_onnx(model: Model, about: Mapping[str, Any]) -> bytes:
    face, name = Interface.of(model, "ONNX"), "logits" if model.ensemble.logits else "scores"
    preprocessing = {
        "axes": face.axes,
        "method": face.preprocessing,
        "crop": face.crops,
        "spacing": None if face.stretches else face.spacing,
        "resize_to": face.patch if face.stretches else None,
        "unit": face.unit,
        "channels": face.inputs,
        "normalisation": [how.model_dump(mode="json") for how in model.recipe.normalisation],
        "patch": face.patch,
        "multiple_of": None if face.stretches else face.step,
    }
    metadata = {
        "segwright": {"format": FORMAT, **about, **described(model)},
        "preprocessing": preprocessing,
        "labels": face.values,
        "outputs": face.outputs,
        "meaning": "Logits, before the softmax or sigmoid. " * model.ensemble.logits + face.meaning,
    }
    graph = onnx_graph(Scores(model), face, name, {key: json.dumps(value) for key, value in metadata.items()})
    log.info(
        "The graph takes normalised windows. Resampling, normalisation and postprocessing are only described in its "
        "metadata, which `segwright predict` follows. Dropout is off, and folds are averaged inside it."
    )
    return graph


def require_exporter(purpose: str) -> None:
    require_extra("onnx", purpose, "onnx", "onnxscript")


def onnx_graph(module: nn.Module, face: Interface, output: str, metadata: Mapping[str, str]) -> bytes:
    require_exporter("Writing ONNX")
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MOST_BYTES:
        raise InputError("One ONNX file holds at most 2 GB. Export fewer folds, or as .safetensors.")
    log.info("Translating to ONNX. That can take half a minute for each network.")
    example = face.example()
    free: dict[int, Any] = {0: torch.export.Dim("batch")}
    for index, (axis, step) in enumerate(zip(face.axes, face.step or (), strict=False), 2):
        free[index] = step * torch.export.Dim(axis, min=2) if step > 1 else torch.export.Dim(axis, min=2)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists each of torchvision's operators as missing
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example,),
                input_names=["image"],
                output_names=[output],
                opset_version=OPSET,
                dynamic_shapes=(free,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise InputError(f"ONNX cannot express this network ({cause}). Export it as .safetensors.") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which hold local paths
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()
