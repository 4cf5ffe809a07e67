"""A model as a bioimage.io package, format 0.5: TorchScript and ONNX weights, a description and a test."""

import hashlib
import io
import logging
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

from segwright.errors import InputError, format_shape
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.exports.graph import Interface, Scores
from segwright.interop.exports.normalising import Normalise
from segwright.interop.exports.onnx_files import OPSET, onnx_graph, require_exporter
from segwright.preprocessing.normalisation import Normalisation, is_measured
from segwright.randomness import generator

_REFERENCE = {"text": "Ronneberger, Fischer and Brox. U-Net. MICCAI 2015.", "doi": "10.1007/978-3-319-24574-4_28"}
log = logging.getLogger(__name__)


class _Probabilities(nn.Module):
    def __init__(self, model: Model, first: nn.Module) -> None:
        super().__init__()
        self.first, self.scores, self._has_logits = first, Scores(model), model.ensemble.logits
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        scores = self.scores(self.first(image))
        return self.scores.activated(scores) if self._has_logits else scores


def as_package(model: Model, name: str, authors: Sequence[str], licence: str | None) -> bytes:
    if model.ensemble.head:
        raise InputError("bioimage.io's programs show maps, and this model gives a table. Export it as .onnx.")
    require_exporter("A bioimage.io package")
    licence = licence and _spdx(licence)
    face, recipe = Interface.of(model, "a bioimage.io package"), model.recipe
    normalise = Normalise(recipe.normalisation, face.preprocessing)
    steps = _steps(recipe.normalisation, face)
    module, image = (
        _Probabilities(model, nn.Identity() if steps else normalise),
        _test_image(recipe.normalisation, face),
    )
    notes = _left_to_the_user(model, face, is_normalised_inside=not steps)
    files = {
        "weights.onnx": onnx_graph(module, face, "probabilities", {}),
        "weights.pt": _torchscript(module, image),
        "test_input.npy": _npy(image),
        "test_output.npy": _npy(module(normalise(image) if steps else image)),
        "README.md": "\n".join([f"# {name}\n", *(f"- {note}" for note in notes), "", _VALIDATION]).encode(),
    }

    def file(name: str) -> dict[str, str]:
        return {"source": name, "sha256": hashlib.sha256(files[name]).hexdigest()}

    inputs, outputs = _axes(face)
    description = {
        "format_version": "0.5.3",
        "type": "model",
        "name": f"{re.sub(r'[^A-Za-z0-9_+ ()-]', '_', name)[:50]} (Segwright)",
        "description": f"Gives a map for each of: {', '.join(face.outputs)}"[:500],
        "authors": [{"name": author} for author in authors or ["Not stated"]],
        **({"license": licence} if licence else {}),
        "cite": [_REFERENCE],
        "tags": ["segmentation", f"{len(face.patch)}d"],
        "documentation": "README.md",
        "inputs": [{"id": "image", "axes": inputs, "test_tensor": file("test_input.npy"), "preprocessing": steps}],
        "outputs": [{"id": "probabilities", "axes": outputs, "test_tensor": file("test_output.npy")}],
        "weights": {
            "torchscript": file("weights.pt") | {"pytorch_version": torch.__version__.partition("+")[0]},
            "onnx": file("weights.onnx") | {"opset_version": OPSET, "parent": "torchscript"},
        },
        "config": {"segwright": {"labels": {k: list(v) for k, v in face.values.items()}}},
    }
    with zipfile.ZipFile(package := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for each, content in {"rdf.yaml": yaml.safe_dump(description, sort_keys=False).encode(), **files}.items():
            archive.writestr(each, content)
    log.warning("%s", "\n- ".join(["What the package cannot do is left to its user, as its README says:", *notes]))
    if not licence:
        log.warning("It states no licence, which the Model Zoo and older readers need. Give one: --license CC-BY-4.0")
    return package.getvalue()


_VALIDATION = "## Validation\n\nCompare its masks with your own on a few images. It is not a medical device.\n"


def _spdx(licence: str) -> str:
    with suppress(InvalidLicenseExpression):
        if " " not in (name := canonicalize_license_expression(licence)) and not name.startswith("LicenseRef"):
            return name
    raise InputError(f"The licence '{licence}' is not one name from SPDX's list. Give one such as CC-BY-4.0 or MIT.")


def _steps(hows: Sequence[Normalisation], face: Interface) -> list[dict[str, Any]]:
    """The format's own preprocessing. Empty where that cannot say it."""
    first, axes = hows[0], list(face.axes)
    kinds = {(how.limits, how.masked, how.unit_range, how.mean is None, how.std is None) for how in hows}
    if len(kinds) > 1 or first.masked or (first.mean is None) != (first.std is None):
        return []
    if face.preprocessing == "robust" and (is_measured(first) or first.limits.count(None) == 1):
        return []
    clip = [{"id": "clip", "kwargs": {"min": first.limits[0], "max": first.limits[1]}}] if first.clip else []
    if first.unit_range or first.mean is None:
        return [
            *clip,
            {"id": "scale_range" if first.unit_range else "zero_mean_unit_variance", "kwargs": {"axes": axes}},
        ]
    fixed = {"mean": [how.mean for how in hows], "std": [how.std for how in hows], "axis": "channel"}
    return [*clip, {"id": "fixed_zero_mean_unit_variance", "kwargs": fixed}]


def _axes(face: Interface) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    def leading(names: Sequence[str]) -> list[dict[str, Any]]:
        plain = (f"c{index}_{re.sub(r'[^A-Za-z0-9]+', '_', name)}" for index, name in enumerate(names))  # identifiers
        return [{"type": "batch"}, {"type": "channel", "channel_names": list(plain)}]

    inputs, outputs = leading(face.inputs), leading(face.outputs)
    for index, (axis, least) in enumerate(zip(face.axes, face.least, strict=True)):
        space: dict[str, Any] = {"type": "space", "id": axis}
        space |= {"unit": "millimeter", "scale": face.spacing[index]} if face.unit == "mm" else {}
        inputs.append(space | {"size": {"min": least, "step": face.step[index]} if face.step else least})
        outputs.append(space | {"size": {"tensor_id": "image", "axis_id": axis}})
    return inputs, outputs


def _left_to_the_user(model: Model, face: Interface, *, is_normalised_inside: bool) -> list[str]:
    recipe, unit = model.recipe, "mm" if face.unit == "mm" else "times those of the training images"
    needs_all = any(how.masked or how.mean is None for how in recipe.normalisation) and is_normalised_inside
    tiles = (
        "Give the whole image as one tile, since the network itself measures its normalisation on what it gets."
        if needs_all
        else f"Use tiles of about {format_shape(face.patch)} that overlap."
    )
    notes = [
        f"Resample the image to voxels of {format_shape(face.spacing)} {unit}, along {', '.join(face.axes)}.",
        f"{tiles} `segwright predict` would also blend windows and mirror them.",
    ]
    if len(face.patch) == 3:
        own = "for NIfTI, z runs from foot to head, y from back to front and x from left to right"
        notes.append(
            f"Orient it as in training: {own if isinstance(recipe, PlanPreprocessor) else 'as nnU-Net read it'}."
        )
    if face.crops:
        notes.append("Crop any blank border first.")
    if needs_all and face.preprocessing == "robust":
        notes.append(
            "The network's normalisation leaves out empty regions and hot pixels. Unlike `segwright predict`, it does "
            "not tame larger outliers or the padding round a field of view, so its masks can differ slightly."
        )
    notes.append(f"{face.meaning} The channels are, in order: {', '.join(face.outputs)}.")
    if getattr(recipe, "largest_only", ()) or getattr(recipe, "postprocessing", ()):
        notes.append("The model's postprocessing, which keeps the largest part of some classes, is not applied.")
    return notes


def _test_image(hows: Sequence[Normalisation], face: Interface) -> Tensor:
    """Noise in each channel's range, so that no training image travels."""
    noise = generator(0, "test image").normal(size=(1, len(hows), *face.least))
    scaled = [noise[:, n] * (how.std or 20) + (100 if how.mean is None else how.mean) for n, how in enumerate(hows)]
    return torch.from_numpy(np.stack(scaled, 1)).float()


def _torchscript(module: nn.Module, image: Tensor) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # it is deprecated, but is what Fiji and QuPath run
        torch.jit.save(torch.jit.trace(module, image), traced := io.BytesIO())
    with zipfile.ZipFile(traced) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # stack traces, which hold local paths
                archive.writestr(name, source.read(name))
    return file.getvalue()


def _npy(tensor: Tensor) -> bytes:
    np.save(file := io.BytesIO(), tensor.contiguous().numpy())
    return file.getvalue()
