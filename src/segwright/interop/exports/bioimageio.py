"""Write a model as a bioimage.io package, format 0.5: TorchScript and ONNX weights, a description and a test."""

import hashlib
import io
import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import yaml
from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from torch import Tensor, nn

from segwright.errors import InputError, format_shape, require_extra
from segwright.inference.model import Model
from segwright.interop.exports.normalising import Normalise
from segwright.interop.exports.onnx_files import OPSET, EnsembleModule, Interface, translate_to_onnx
from segwright.logs import log
from segwright.preprocessing.normalisation import Normalisation, is_per_image
from segwright.randomness import generator
from segwright.volumes.box import Shape

_REFERENCE = {"text": "Ronneberger, Fischer and Brox. U-Net. MICCAI 2015.", "doi": "10.1007/978-3-319-24574-4_28"}
_VALIDATION = "## Validation\n\nCompare its masks with your own on a few images. It is not a medical device.\n"


def export_package(model: Model, name: str, authors: Sequence[str], licence: str | None) -> bytes:
    """Return the content of a bioimage.io `.zip`. `licence` is an SPDX name."""
    if model.task.table:
        raise InputError("bioimage.io's programs show maps, and this model gives a table. Export it as .onnx.")
    require_extra("onnx", "A bioimage.io package", "onnx", "onnxscript")
    licence = licence and _spdx_name(licence)
    interface = Interface(model, "a bioimage.io package")
    rules = model.preprocessor.normalisation
    normalise = Normalise(rules, interface.preprocessing)
    steps = _describe_preprocessing(rules, interface)
    module = nn.Sequential(nn.Identity() if steps else normalise, EnsembleModule(model, probabilities=True)).eval()
    image = _make_test_image(rules, interface.min_shape)
    notes = _list_user_steps(model, interface, is_normalised_inside=not steps)
    files = {
        "weights.onnx": translate_to_onnx(module, interface, "probabilities", {}),
        "weights.pt": _translate_to_torchscript(module, image),
        "test_input.npy": _to_npy(image),
        "test_output.npy": _to_npy(module(normalise(image) if steps else image)),
        "README.md": "\n".join([f"# {name}\n", *(f"- {note}" for note in notes), "", _VALIDATION]).encode(),
    }

    def file(name: str) -> dict[str, str]:
        return {"source": name, "sha256": hashlib.sha256(files[name]).hexdigest()}

    input_axes, output_axes = _describe_axes(model, interface)
    description = {
        "format_version": "0.5.3",
        "type": "model",
        "name": f"{re.sub(r'[^A-Za-z0-9_+ ()-]', '_', name)[:50]} (Segwright)",
        "description": f"Gives a map for each of: {', '.join(model.task.outputs.names)}"[:500],
        "authors": [{"name": author} for author in authors or ["Not stated"]],
        **({"license": licence} if licence else {}),
        "cite": [_REFERENCE],
        "tags": ["segmentation", f"{len(interface.patch)}d"],
        "documentation": "README.md",
        "inputs": [{"id": "image", "axes": input_axes, "test_tensor": file("test_input.npy"), "preprocessing": steps}],
        "outputs": [{"id": "probabilities", "axes": output_axes, "test_tensor": file("test_output.npy")}],
        "weights": {
            "torchscript": file("weights.pt") | {"pytorch_version": torch.__version__.partition("+")[0]},
            "onnx": file("weights.onnx") | {"opset_version": OPSET, "parent": "torchscript"},
        },
        "config": {"segwright": {"labels": interface.label_values}},
    }
    package = io.BytesIO()
    with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED) as archive:
        for file_name, content in {"rdf.yaml": yaml.safe_dump(description, sort_keys=False).encode(), **files}.items():
            archive.writestr(file_name, content)
    log.warning("%s", "\n- ".join(["What the package cannot do is left to its user, as its README says:", *notes]))
    if not licence:
        log.warning("It states no licence, which the Model Zoo and older readers need. Give one: --license CC-BY-4.0")
    return package.getvalue()


def _spdx_name(licence: str) -> str:
    with suppress(InvalidLicenseExpression):
        name = canonicalize_license_expression(licence)
        if " " not in name and not name.startswith("LicenseRef"):
            return name
    raise InputError(f"The licence '{licence}' is not one name from SPDX's list. Give one such as CC-BY-4.0 or MIT.")


def _describe_preprocessing(rules: Sequence[Normalisation], interface: Interface) -> list[dict[str, Any]]:
    """Return the normalisation as bioimage.io preprocessing steps, or an empty list if they cannot express it."""
    first = rules[0]
    kinds = {(rule.limits, rule.masked, rule.unit_range, rule.mean is None, rule.std is None) for rule in rules}
    if len(kinds) > 1 or first.masked or (first.mean is None) != (first.std is None):
        return []
    if interface.preprocessing == "robust" and (is_per_image(first) or first.limits.count(None) == 1):
        return []
    clip = [{"id": "clip", "kwargs": {"min": first.limits[0], "max": first.limits[1]}}] if first.clip else []
    if first.unit_range or first.mean is None:
        kind = "scale_range" if first.unit_range else "zero_mean_unit_variance"
        return [*clip, {"id": kind, "kwargs": {"axes": list(interface.axes)}}]
    fixed = {"mean": [rule.mean for rule in rules], "std": [rule.std for rule in rules], "axis": "channel"}
    return [*clip, {"id": "fixed_zero_mean_unit_variance", "kwargs": fixed}]


def _describe_axes(model: Model, interface: Interface) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the axes of the input, and those of the output."""

    def leading_axes(channels: Sequence[str]) -> list[dict[str, Any]]:
        identifiers = [f"c{index}_{re.sub(r'[^A-Za-z0-9]+', '_', name)}" for index, name in enumerate(channels)]
        return [{"type": "batch"}, {"type": "channel", "channel_names": identifiers}]

    inputs = leading_axes(interface.inputs)
    outputs = leading_axes(model.task.outputs.names)
    for index, (name, size) in enumerate(zip(interface.axes, interface.min_shape, strict=True)):
        axis: dict[str, Any] = {"type": "space", "id": name}
        if interface.unit == "mm":
            axis |= {"unit": "millimeter", "scale": model.preprocessor.spacing[index]}
        inputs.append(axis | {"size": {"min": size, "step": interface.step[index]} if interface.step else size})
        outputs.append(axis | {"size": {"tensor_id": "image", "axis_id": name}})
    return inputs, outputs


def _list_user_steps(model: Model, interface: Interface, *, is_normalised_inside: bool) -> list[str]:
    unit = "mm" if interface.unit == "mm" else "times those of the training images"
    spacing = format_shape(model.preprocessor.spacing)
    measures_image = is_normalised_inside and any(r.masked or r.mean is None for r in model.preprocessor.normalisation)
    tiles = f"Use tiles of about {format_shape(interface.patch)} that overlap."
    if measures_image:
        tiles = "Give the whole image as one tile, since the network itself measures its normalisation on what it gets."
    notes = [
        f"Resample the image to voxels of {spacing} {unit}, along {', '.join(interface.axes)}.",
        f"{tiles} `segwright predict` would also blend windows and mirror them.",
    ]
    if len(interface.patch) == 3:
        canonical = "for NIfTI, z runs from foot to head, y from back to front and x from left to right"
        notes.append(f"Orient it as in training: {canonical if model.task.plan else 'as nnU-Net read it'}.")
    if model.task.plan and model.task.plan.slice_axis is not None:
        notes.append(f"Stack its slices along {interface.axes[model.task.plan.slice_axis]}, as thick as they are.")
    if model.task.plan and model.task.plan.image_side:
        notes.append(f"Before that, scale it, without blank borders, to {model.task.plan.image_side}² pixels.")
    if interface.crops:
        notes.append("Crop any blank border first.")
    if measures_image and interface.preprocessing == "robust":
        notes.append(
            "The network's normalisation leaves out empty regions and hot pixels. Unlike `segwright predict`, it does "
            "not tame larger outliers or the padding round a field of view, so its masks can differ slightly."
        )
    notes.append(f"{model.task.outputs.meaning} The channels are, in order: {', '.join(model.task.outputs.names)}.")
    if model.postprocessing:
        notes.append("The model's postprocessing, which removes small pieces of some classes, is not applied.")
    return notes


def _make_test_image(rules: Sequence[Normalisation], shape: Shape) -> Tensor:
    """Return noise in each channel's range, so that the package contains no training image."""
    noise = generator(0, "test image").normal(size=(1, len(rules), *shape))
    for channel, rule in zip(noise[0], rules, strict=True):
        channel *= rule.std or 20
        channel += 100 if rule.mean is None else rule.mean
    return torch.from_numpy(noise).float()


def _translate_to_torchscript(module: nn.Module, image: Tensor) -> bytes:
    traced = io.BytesIO()
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, but Fiji and QuPath run it
        torch.jit.save(torch.jit.trace(module, image), traced)
    with zipfile.ZipFile(traced) as source, zipfile.ZipFile(file, "w") as archive:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # stack traces, which contain local paths
                archive.writestr(name, source.read(name))
    return file.getvalue()


def _to_npy(tensor: Tensor) -> bytes:
    file = io.BytesIO()
    np.save(file, tensor.contiguous().numpy())
    return file.getvalue()
