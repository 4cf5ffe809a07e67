"""The tests here run on a stand-in for a GPU, and on a real one where there is one."""

from contextlib import contextmanager

import pytest
import stand_in
import torch

from segwright.engine import devices, graphs
from segwright.inference import memory, sliding_window, window_planning
from segwright.planning import planner
from segwright.predictions import block_planning
from segwright.training import base


class Gpu:
    """A real card, which `--device` takes as `name`."""

    name = "cuda"
    device = torch.device("cuda", 0)

    @contextmanager
    def never_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class StandIn(Gpu):
    device = stand_in.DEVICE

    @contextmanager
    def never_waiting(self):
        stand_in.waits.clear()
        yield
        assert not +stand_in.waits


class _HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        pass


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("stand_in", "gpu")])
def gpu(request):
    return request.getfixturevalue("fake_gpu") if request.param == "stand_in" else Gpu()


@pytest.fixture
def fake_gpu(monkeypatch):
    stand_in.register()
    find_device = devices.find_device

    def find(name="auto"):
        return stand_in.DEVICE if name in ("cuda", str(stand_in.DEVICE)) else find_device(name)

    monkeypatch.setattr(devices, "find_device", find)
    monkeypatch.setattr("segwright.api.load.find_device", find)
    monkeypatch.setattr(devices, "find_devices", lambda name: (find(name),))
    monkeypatch.setattr("segwright.api.predict.find_devices", devices.find_devices)
    monkeypatch.setattr("segwright.runs.job.find_devices", devices.find_devices)
    monkeypatch.setattr(torch, "Generator", _HostGenerator)
    monkeypatch.setattr(graphs, "has_graphs", lambda device: device == stand_in.DEVICE)
    monkeypatch.setattr(graphs, "capture", stand_in.capture)
    monkeypatch.setitem(stand_in.limits, "values", float("inf"))
    for module in (sliding_window, planner, base):
        monkeypatch.setattr(module, "count_free_bytes", lambda device: 2**33)
    for table in (memory._LIBRARY_BYTES, window_planning._MAX_AUTO_TTA_FLOPS, block_planning._BLOCK_VOXELS):
        monkeypatch.setitem(table, stand_in.DEVICE.type, table["cuda"])
    return StandIn()
