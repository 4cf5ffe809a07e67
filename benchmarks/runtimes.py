"""One window of each nnU-Net model in fp32: our frozen network, plain PyTorch, ONNX Runtime and OpenVINO.

    pip install onnx onnxruntime && pip install --no-deps openvino    # without its telemetry package
    python benchmarks/runtimes.py

The four take turns, and each one's median is given, so a busy neighbour slows all alike. It takes about a minute.
"""

import time
import warnings
from pathlib import Path
from statistics import median

import onnxruntime
import openvino
import torch
from data import nnunet_model
from measuring import parser, workplace

import segwright
from segwright.engine.devices import find_device
from segwright.engine.hardware import channels_last, keep_freed_memory
from segwright.networks.freezing import freeze


def measure(folder: Path, file: Path) -> None:
    model = segwright.load(folder, device="cpu")
    x = torch.randn(1, 1, *model.preprocessor.configuration.patch)
    plain = model.ensemble.load_plain(0)
    ours = freeze(model.ensemble.load_plain(0), find_device("cpu"), "fp32")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(plain, (x,), file, input_names=["x"], dynamo=False)
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, settings)
    compiled = openvino.Core().compile_model(
        file, "CPU", {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    )
    runs = {
        "Segwright": lambda: ours(channels_last(x)),
        "PyTorch": lambda: plain(x),
        "ONNX Runtime": lambda: session.run(None, {"x": x.numpy()}),
        "OpenVINO": lambda: compiled(x.numpy()),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    with torch.inference_mode():
        for _ in range(9):
            for name, once in runs.items():
                time.sleep(0.05)  # for the last one's threads to stop spinning
                began = time.perf_counter()
                once()
                seconds[name].append(time.perf_counter() - began)
    print(f"{folder.name}: " + ", ".join(f"{name} {1000 * median(each):.0f} ms" for name, each in seconds.items()))


def main() -> None:
    given = parser(__doc__).parse_args()
    keep_freed_memory()
    with workplace(given.keep) as root:
        print(f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {openvino.__version__}")
        for name in ("hippocampus", "abdomen"):
            measure(nnunet_model(name), root / f"{name}.onnx")


if __name__ == "__main__":
    main()
