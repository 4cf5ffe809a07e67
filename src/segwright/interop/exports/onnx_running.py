"""Run one of Segwright's ONNX exports as a `Model`."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from segwright.engine.devices import avoid_apple_gpu
from segwright.errors import InputError, format_shape, require_extra
from segwright.inference.building import assemble_model
from segwright.inference.ensemble import Ensemble
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.interop.nnunet.model import restore_nnunet_model
from segwright.logs import log
from segwright.storage.checkpoint import FORMAT
from segwright.storage.formats import require_format


@dataclass(kw_only=True)
class _OnnxEnsemble(Ensemble):
    """An ONNX graph, which averages its networks internally and returns their scores."""

    is_onnx: ClassVar[bool] = True
    session: Any

    def check_options(self, options: Options) -> None:
        if options.repeats > 1:
            raise InputError("An ONNX model has no dropout to repeat. Give the run, or its .safetensors export.")
        super().check_options(options)

    def load(self, index: int, batch_statistics: bool = False, *, keep_others: bool = True) -> nn.Module:
        return nn.Identity()

    def apply_body(self, network: nn.Module, windows: Tensor) -> Tensor:
        shape = self.session.get_inputs()[0].shape[2:]
        if any(isinstance(size, int) and size != given for size, given in zip(shape, windows.shape[2:], strict=True)):
            raise InputError(f"This ONNX model takes only windows of {format_shape(shape)}. Leave the window out.")
        (scores,) = self.session.run(None, {"image": windows.contiguous().cpu().numpy()})
        return torch.from_numpy(scores).to(windows.device)

    def apply_head(self, network: nn.Module, features: Tensor) -> Tensor:
        return features


def load_onnx(path: Path, device: torch.device) -> Model:
    """Return the model in an ONNX file that `segwright export` wrote."""
    require_extra("onnx", "Running ONNX", "onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # fatal errors only
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch runs between the windows
    device = avoid_apple_gpu(device, "ONNX files")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index}))
    elif device.type == "cuda":
        log.warning("%s runs on the CPU, since this ONNX Runtime has no CUDA. Install onnxruntime-gpu for that.", path)
        device = torch.device("cpu")
    content = path.read_bytes()
    try:
        session = onnxruntime.InferenceSession(content, options, providers)
        record = json.loads(session.get_modelmeta().custom_metadata_map["segwright"])
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise InputError(f"{path}: is damaged, or `segwright export` did not write it. Export it again.") from error
    require_format(path, record.get("format"), FORMAT)

    model = restore_nnunet_model(record, [], device) if "nnunet" in record else assemble_model(record, device)
    weights = {"graph": torch.frombuffer(bytearray(content), dtype=torch.uint8)}  # hashed to identify the model
    ensemble = _OnnxEnsemble(
        session=session,
        architecture=model.ensemble.architecture,
        weights=[weights.copy],
        outputs=model.ensemble.outputs,
        device=device,
        precision="fp32",
        averages_logits=model.ensemble.averages_logits,
        source_digests=record.get("networks", ()),
    )
    return replace(model, ensemble=ensemble)
