"""Choosing a device, and the parts of a GPU's path that a CPU can take. `tests/devices` has the rest."""

import pytest
import rig
import torch
import toy

import segwright
from segwright.engine.budget import pace_by_steps
from segwright.engine.devices import confirm_device, find_device
from segwright.engine.hardware import channels_last, move_network
from segwright.engine.loop import Loop
from segwright.errors import InputError, TrainingError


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


@pytest.fixture
def cards(monkeypatch):
    """Returns a function that pretends to a CUDA build for some architectures, and to cards of some capabilities."""

    def pretend(architectures, *capabilities):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return pretend


@pytest.mark.parametrize(
    ("architectures", "capabilities", "chosen"),
    [
        ("sm_75 sm_80 sm_90 sm_120", [(6, 1)], "cpu"),
        ("sm_75 sm_80 sm_90 sm_120", [(6, 1), (8, 9)], "cuda:1"),
        ("sm_50 sm_80 sm_90", [(12, 0)], "cpu"),
        ("sm_50 sm_80 compute_90", [(12, 0)], "cuda:0"),
        ("sm_86", [(8, 0)], "cpu"),
        ("gfx90a gfx1100", [(9, 0)], "cuda:0"),
    ],
)
def test_auto_takes_the_first_card_that_pytorch_has_kernels_for(cards, caplog, architectures, capabilities, chosen):
    cards(architectures, *capabilities)
    assert find_device() == torch.device(chosen)
    assert ("has no kernels" in caplog.text) == (chosen != "cuda:0")


def test_a_named_card_without_kernels_is_refused(cards):
    cards("sm_75", (6, 1))
    with pytest.raises(InputError, match=r"no kernels for cuda:0 \(Card\)"):
        find_device("cuda")


def lack_an_operator():
    raise NotImplementedError("The operator 'aten::x' is not implemented for MPS.\nMore.")


@pytest.mark.parametrize(
    ("on_apple", "said"),
    [
        (lambda: torch.full([9], 1.001), ""),
        (lambda: torch.full([9], 1.1), "its results differ"),
        (lambda: torch.full([9], torch.nan), "its results differ"),
        (lack_an_operator, "'aten::x' is not implemented for MPS.), so the CPU is used."),
    ],
)
def test_apples_gpu_is_used_only_where_it_agrees_with_the_cpu(caplog, on_apple, said):
    device = confirm_device(torch.device("mps"), lambda device: torch.ones(9) if device.type == "cpu" else on_apple())
    assert device.type == ("cpu" if said else "mps")
    assert len(caplog.records) == bool(said)
    assert said in caplog.text


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine on which Apple's GPU fails")
def test_a_run_and_its_model_leave_an_apple_gpu_that_fails(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**34)
    data = toy.pictures(tmp_path / "data")
    for run, budget in (("a", {"time": "1s"}), ("b", {"steps": 1}), ("b", {"steps": 2})):
        caplog.clear()
        caplog.set_level("INFO")
        model = segwright.train(data, tmp_path / run, settings=toy.BARE, device="mps", **budget)
        assert model.device.type == "cpu"
        assert "Apple's GPU cannot run this network" in caplog.text
        assert "Device: cpu" in caplog.text


def test_a_network_that_cannot_be_compiled_trains_uncompiled(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no Python.h")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)
    loops = rig.loop(), Loop(rig.network(), [rig.phase()], compiles=True)
    for loop in loops:
        loop.run(pace_by_steps(3))
    assert torch.equal(*(rig.weights(loop.model) for loop in loops))
    assert "runs uncompiled: no Python.h" in caplog.text
