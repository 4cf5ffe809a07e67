"""The path that a GPU takes. The tests marked `gpu` need one; the others reach that path on a CPU."""

import json

import numpy as np
import pytest
import rig
import torch
import toy

import segwright
from segwright.engine import loop as loop_module
from segwright.engine.budget import pace_by_steps
from segwright.engine.hardware import channels_last, move_network
from segwright.engine.loop import Loop
from segwright.errors import TrainingError
from segwright.inference import sliding_window
from segwright.methods.base import Setup
from segwright.planning.plan import DataProfile, Plan
from segwright.sampling.patches import Example
from segwright.tasks.semantic.training import SemanticTraining
from segwright.training.setup import seed_weights


@pytest.fixture(scope="module", params=[{}, {"preset": "nnunet", "patch": 16}], ids=["own", "nnunet"])
def record(request, tmp_path_factory):
    data = toy.volumes(tmp_path_factory.mktemp("data"), 2)
    run = tmp_path_factory.mktemp("run")
    settings = request.param | {"precision": "fp32", "validation.batches": 1}
    segwright.train(data, run, steps=1, settings=settings, device="cpu", quiet=True)
    return json.loads((run / "run.json").read_text())


def loop_on(device, record, precision="fp32"):
    image, label = toy.blobs((30, 30, 30), 0)
    volumes = (
        segwright.Volume.from_spacing(x[None], (1, 1, 1))
        for x in (image.astype(np.float16) / 99, label.astype(np.uint8))
    )
    task = SemanticTraining(Plan.model_validate(record["plan"]), DataProfile.model_validate(record["data"]), 0, device)
    with seed_weights(0):
        setup = Setup(move_network(task.build_network(record["class_shares"]), device), task.compute_loss)
    stream = task.sample_patches([Example("a", *volumes, [np.argwhere(label)])], "training", augment=True)
    return Loop(setup.network, task.make_phases(setup, stream), precision=precision)


def test_a_step_reads_no_value_from_the_device(record, monkeypatch):
    """The meta device holds no values, so reading any raises."""

    class Later:
        def __init__(self, values):
            self.wait = lambda: [0.0] * len(values)

    monkeypatch.setattr(loop_module, "Readback", Later)
    loop = loop_on(torch.device("meta"), record)
    loop.run(pace_by_steps(8))
    assert (loop.step, loop.runs_ahead) == (8, True)


def test_running_ahead_gives_the_same_weights():
    waiting, ahead = rig.loop(optimizer="muon"), rig.loop(optimizer="muon")
    ahead.runs_ahead = True
    for loop in (waiting, ahead):
        loop.run(pace_by_steps(5))
    assert torch.equal(rig.weights(ahead.model), rig.weights(waiting.model))


@pytest.mark.parametrize(("steps", "saves"), [(10, False), (3, False), (10, True)])
def test_running_ahead_names_the_step_of_a_nan_and_never_saves_it(steps, saves):
    class Saver(rig.Watch):
        def after_step(self, loop, report):
            if saves:
                assert all(tensor.isfinite().all() for tensor in loop.snapshot().tensors.values())

    loop = rig.loop(plugins=[Saver()], stream=rig.Noise(poisoned=5))
    loop.runs_ahead = True
    with pytest.raises(TrainingError, match=r"step 3 .*sample4, sample5"):
        loop.run(pace_by_steps(steps))


@pytest.mark.gpu
def test_no_step_waits_for_the_gpu(record):
    loop = loop_on(torch.device("cuda", 0), record, "bf16")
    loop.run(pace_by_steps(3))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.run(pace_by_steps(30))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loop.step == 30


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"precision": "fp16"}, {"compile": True}])
def test_a_gpu_learns_and_predicts_as_a_cpu_does_wherever_it_sums(toy_data, tmp_path, monkeypatch, settings):
    model = segwright.train(toy_data, tmp_path, steps=150, settings=settings, device="cuda", quiet=True)
    assert json.loads((tmp_path / "validation.json").read_text())["mean"]["dice"] > 0.85
    image = toy_data / "images" / "case0.nii.gz"
    expected = segwright.load(tmp_path, device="cpu").predict(image, tta="mirror").array
    assert (model.predict(image, tta="mirror").array == expected).mean() > 0.995
    monkeypatch.setattr(sliding_window, "_fits_on_gpu", lambda size, device: False)
    assert (model.predict(image, tta="mirror").array == expected).mean() > 0.995


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("channels", [1, 3, 4, 12, 16])
def test_a_strided_pointwise_kernel_on_few_channels_gets_its_true_gradient(dims, channels):
    torch.manual_seed(0)
    layer = (torch.nn.Conv2d, torch.nn.Conv3d)[dims - 2](channels, 8, 1, 2)
    x, cpu = torch.randn(4, channels, *[20] * dims), torch.device("cpu")
    (expected,) = torch.autograd.grad(layer.double()(x.double()).square().mean(), layer.weight)
    y = move_network(move_network(layer.float(), cpu), cpu)(channels_last(x))
    assert y.is_contiguous() == (channels < 16)
    torch.testing.assert_close(torch.autograd.grad(y.square().mean(), layer.weight)[0], expected.float())
    with torch.no_grad():  # nothing is copied for a prediction
        assert not layer(channels_last(x)).is_contiguous()
