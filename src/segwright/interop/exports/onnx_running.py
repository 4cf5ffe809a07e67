"""An exported ONNX file as a model that our predictor runs."""

import json
import logging
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from segwright.errors import InputError, format_shape, require_extra
from segwright.inference.building import own_ensemble, own_kind, own_recipe
from segwright.inference.ensemble import Ensemble
from segwright.inference.model import Model
from segwright.interop.nnunet.model import nnunet_ensemble
from segwright.interop.stored_models import nnunet_parts, tidied
from segwright.storage.checkpoint import FORMAT
from segwright.storage.formats import require_format

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class _Graph(Ensemble):
    is_graph: ClassVar[bool] = True
    session: Any

    def network(self, index: int, *, keep: bool = True) -> nn.Module:
        return nn.Identity()

    def _body(self, network: nn.Module, x: Tensor) -> Tensor:
        wanted = self.session.get_inputs()[0].shape[2:]
        if any(isinstance(size, int) and size != given for size, given in zip(wanted, x.shape[2:], strict=True)):
            raise InputError(
                f"This ONNX model takes only windows of {format_shape(wanted)}. Leave the window as it is."
            )
        return torch.from_numpy(self.session.run(None, {"image": x.contiguous().cpu().numpy()})[0]).to(x.device)

    def _scores(self, network: nn.Module, features: Tensor) -> Tensor:
        return features


def onnx_model(path: Path, device: torch.device, *, postprocessing: bool) -> Model:
    require_extra("onnx", "Running ONNX", "onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options, content = onnxruntime.SessionOptions(), path.read_bytes()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch has its turn between windows
    has_gpu = device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if device.type == "cuda" and not has_gpu:
        log.warning("%s runs on the CPU, since this ONNX Runtime has no CUDA. Install onnxruntime-gpu for that.", path)
        device = torch.device("cpu")
    providers = [("CUDAExecutionProvider", {"device_id": device.index})] * has_gpu + ["CPUExecutionProvider"]  # type: ignore[list-item]
    try:
        session = onnxruntime.InferenceSession(content, options, providers)
        record = json.loads(session.get_modelmeta().custom_metadata_map["segwright"])
    except Exception as error:  # its errors have no other base
        raise InputError(f"{path}: is damaged, or `segwright export` did not write it. Export it again.") from error
    require_format(path, record.get("format"), FORMAT)
    record = tidied(record, postprocessing)

    def running(ensemble: Ensemble) -> _Graph:
        own = {field.name: getattr(ensemble, field.name) for field in fields(ensemble)}
        weights = {"graph": torch.frombuffer(bytearray(content), dtype=torch.uint8)}  # by which blocks know a model
        own.update(weights=[weights.copy], precision="fp32", exported_from=record.get("networks", ()))
        return _Graph(**own, session=session)

    if "nnunet" in record:
        theirs, labels = nnunet_parts(record)
        return Model(theirs, running(nnunet_ensemble(theirs, labels, [], device)))
    return own_kind(recipe := own_recipe(record, device), running(own_ensemble(recipe)))
