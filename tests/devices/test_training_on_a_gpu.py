"""Every task and method trains on a GPU as on a CPU, and no step waits for the device."""

import json
import threading
import time

import pytest
import rig
import stand_in
import torch
import toy
from torch import nn

import segwright
from segwright.engine import feed, graphs
from segwright.engine.budget import pace_by_steps
from segwright.engine.hardware import channels_last, move_network
from segwright.engine.loop import Loop
from segwright.engine.optimizers import LossScale
from segwright.engine.updates import Updater
from segwright.errors import TrainingError
from segwright.networks.blocks import ConvBlock, Style
from segwright.reports.history import read_history

QUICK = toy.BARE | {"precision": "fp32"}
THREE_LEVELS = {"network.widths": [8, 16, 32]}
STRONG = {"augmentation.gamma": 0.3, "augmentation.scale": 0.2}
RUNS = {
    "semantic": (toy.volumes, STRONG),
    "slices": (toy.volumes, {"slice_axis": 0, "patch": [1, 16, 16]}),
    "sections": (toy.volumes, {"sections.enabled": True}),
    "residual": (toy.volumes, {"network.residual": True, "network.norm": "instance", "batch": 6}),
    "nnunet": (toy.volumes, {"preset": "nnunet", "network.widths": None}),
    "resnet": (toy.pictures, {"encoder.name": "resnet18", "encoder.weights": "", "encoder.stages": 1}),
    "transformer": (toy.pictures, {"transformer.enabled": True, "transformer.depth": 2, "patch": 32}),
    "instances": (toy.cell_pictures, {}),
    "count": (toy.dot_pictures, {}),
    "count-apart": (toy.dot_pictures, {"count.optimizers": "separate"}),
    "detect": (toy.box_pictures, {}),
    "classify": (toy.class_folders, {}),
    "adamw": (toy.pictures, {"optimizer.name": "adamw", "accumulate": 2}),
    "mixing": (toy.pictures, {"mixup.enabled": True, "cutmix.enabled": True}),
    "ema": (toy.pictures, THREE_LEVELS | {"ema.enabled": True, "deep_supervision.enabled": True}),
    "swa": (toy.pictures, {"swa.enabled": True, "swa.refresh_batches": 1, "plateau.enabled": True}),
    "stopping": (toy.pictures, {"early_stopping.enabled": True, "tensorboard.enabled": True}),
}
EAGER = {"adamw", "mixing"}


def losses_of(run):
    return [phase["loss"] for line in read_history(run / "log.jsonl") for phase in line["train"].values()]


@pytest.fixture
def replays(gpu, monkeypatch):
    """Counts the replayed updates. It fails any update that waits, once the kernels are chosen."""
    counted = []
    update = Updater.update
    run = graphs.UpdateGraph.run

    def update_without_waiting(self):
        if self._loop.device != gpu.device or self._updates_since_reset <= graphs.WARM_UP_UPDATES:
            return update(self)
        with gpu.never_waiting():
            return update(self)

    monkeypatch.setattr(Updater, "update", update_without_waiting)
    monkeypatch.setattr(graphs.UpdateGraph, "run", lambda *given: counted.append(1) or run(*given))
    monkeypatch.setattr("segwright.runs.trials._is_worth_trying", lambda *_: False)
    monkeypatch.setattr("segwright.sampling.augmentation.noise_like", lambda image, rng: torch.ones_like(image))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return counted


@pytest.mark.parametrize("name", RUNS)
def test_a_run_has_the_losses_of_a_cpu_and_no_step_waits(gpu, replays, tmp_path, name):
    write_data, settings = RUNS[name]
    data = write_data(tmp_path / "data")
    settings = {key: value for key, value in (QUICK | settings).items() if value is not None}
    if "encoder.name" in settings:
        del settings["network.widths"]
    for device in ("cpu", gpu.name):
        segwright.train(data, tmp_path / device, steps=6, settings=settings, device=device, quiet=True)
    has_dropout = name.startswith(("count", "classify", "transformer")) and gpu.device.type == "cuda"
    tolerance = 0.5 if has_dropout else 0.02
    assert losses_of(tmp_path / gpu.name) == pytest.approx(losses_of(tmp_path / "cpu"), rel=tolerance, abs=tolerance)
    assert bool(replays) == (name not in EAGER)


@pytest.mark.parametrize(
    ("steps", "settings"),
    [
        (60, THREE_LEVELS | {"search.enabled": True, "search.nodes": 1, "search.share": 0.04}),
        (60, {"dendrites.enabled": True}),
        (3, {"gradient_monitor.enabled": True, "optimizer.non_finite": "skip", "pictures.enabled": True}),
    ],
    ids=["search", "dendrites", "observers"],
)
def test_methods_that_read_the_device_run_there(gpu, tmp_path, monkeypatch, steps, settings):
    monkeypatch.setattr("segwright.runs.trials._is_worth_trying", lambda *_: False)
    data = toy.pictures(tmp_path / "data", 10)
    segwright.train(data, tmp_path / "run", steps=steps, settings=toy.BARE | settings, device=gpu.name, quiet=True)
    assert (tmp_path / "run/validation.json").exists()


@pytest.mark.parametrize("kind", ["instance-distance", "signed-distance"])
def test_targets_that_the_host_makes_reach_the_device(gpu, tmp_path, kind):
    maps = [{"kind": "binary", "losses": [{"name": "bce", "weighting": "gaps"}]}, {"kind": "contour"}, {"kind": kind}]
    data = toy.cell_pictures(tmp_path / "data")
    for device in ("cpu", gpu.name):
        settings = QUICK | {"maps.targets": maps, "augmentation.noise": 0}
        segwright.train(data, tmp_path / device, steps=4, settings=settings, device=device, quiet=True)
    assert losses_of(tmp_path / gpu.name) == pytest.approx(losses_of(tmp_path / "cpu"), abs=0.05)


@pytest.mark.parametrize("network", ["transformer", "unet"])
def test_pretraining_runs_on_the_device(gpu, tmp_path, network):
    toy.pictures(tmp_path / "data", 12)
    stages = [{"name": name, "data": "data/images"} for name in ("first", "second")[: 1 + (network != "unet")]]
    small = {"width": 32, "depth": 1, "heads": 2, "size_2d": [32, 32]}
    config = {"stages": stages, "network": network, "transformer": small, "batch": 4, "precision": "fp32"}
    (tmp_path / "stages.yaml").write_text(json.dumps(config))
    for device in ("cpu", gpu.name):
        segwright.pretrain(tmp_path / "stages.yaml", tmp_path / device, steps=3, device=device, quiet=True)
    assert losses_of(tmp_path / gpu.name / "stages/1") == pytest.approx(losses_of(tmp_path / "cpu/stages/1"), rel=0.1)


def test_a_text_classifier_trains_and_predicts_on_the_device(gpu, tmp_path):
    rows = [{"text": f"the {word} case number {n}", "label": word} for n in range(10) for word in ("good", "bad")]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {"stages": [{"name": "texts", "data": "texts.jsonl"}], "preset": "tiny", "batch": 4}
    (tmp_path / "stages.yaml").write_text(json.dumps(config))
    segwright.pretrain(tmp_path / "stages.yaml", tmp_path / "encoder", steps=2, device=gpu.name)
    options = {"steps": 3, "init": tmp_path / "encoder", "settings": {"batch": 4}, "device": gpu.name}
    model = segwright.train(tmp_path / "texts.jsonl", tmp_path / "run", **options)
    on_cpu = segwright.load(tmp_path / "run", device="cpu")
    assert model.predict("a good case")["class"] == on_cpu.predict("a good case")["class"]


def test_a_run_goes_on_from_a_cpu_to_a_gpu_and_back(gpu, tmp_path):
    data = toy.pictures(tmp_path / "data")
    for steps, device in ((3, "cpu"), (8, gpu.name), (10, "cpu")):
        segwright.train(data, tmp_path / "run", steps=steps, settings=QUICK | {"ema.enabled": True}, device=device)
    assert [line["step"] for line in read_history(tmp_path / "run/log.jsonl")] == list(range(1, 11))


class OnGpu:
    def __init__(self, gpu, stream=None, seconds=0):
        self.device = gpu.device
        self.stream = stream or rig.Noise()
        self.seconds = seconds
        self.threads = set()

    def batch(self, step, rank, world):
        time.sleep(self.seconds)
        self.threads.add(threading.current_thread())
        return self.stream.batch(step, rank, world).map(lambda tensor: tensor.to(self.device))


def loop_on(gpu, stream=None, plugins=(), max_pieces=1, **options):
    network = move_network(rig.network(), gpu.device)
    return Loop(network, [rig.phase(stream or OnGpu(gpu), **options)], plugins, max_pieces=max_pieces)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adam", "sgd"])
def test_replayed_updates_follow_the_schedule_as_a_cpus_do(gpu, monkeypatch, optimizer):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    loops = rig.loop(optimizer=optimizer), loop_on(gpu, optimizer=optimizer, is_fixed=True)
    for loop in loops:
        loop.run(pace_by_steps(12))
    torch.testing.assert_close(*(rig.weights(loop.model.cpu()) for loop in loops), atol=1e-3, rtol=0)


def test_an_overflow_changes_no_weight_and_lowers_the_loss_scale_once(gpu):
    loop = loop_on(gpu, optimizer="muon", loss=rig.objective(dice_weight=1e15), is_fixed=True)
    loop.loss_scales = {"main": LossScale(2.0**30)}
    loop.run(pace_by_steps(4))
    assert loop.loss_scales["main"].factor == 2.0**28
    assert torch.equal(rig.weights(loop.model).cpu(), rig.weights(rig.network()))
    loop.run(pace_by_steps(50))
    assert rig.weights(loop.model).isfinite().all()
    assert not torch.equal(rig.weights(loop.model).cpu(), rig.weights(rig.network()))


def test_a_nan_in_a_replayed_update_names_its_step_and_cases(gpu):
    with pytest.raises(TrainingError, match=r"step 5 .*sample8, sample9"):
        loop_on(gpu, OnGpu(gpu, rig.Noise(poisoned=9)), is_fixed=True).run(pace_by_steps(10))


def test_threads_make_slow_batches_and_change_no_weight(gpu, monkeypatch):
    monkeypatch.setattr(feed, "count_cores", lambda: 4)
    slow = OnGpu(gpu, seconds=0.03)
    loops = loop_on(gpu), loop_on(gpu, slow)
    for loop in loops:
        loop.run(pace_by_steps(16))
    assert len(slow.threads) > 2
    assert not any(thread.is_alive() for thread in slow.threads - {threading.main_thread()})
    torch.testing.assert_close(*(rig.weights(loop.model).cpu() for loop in loops), atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(1, 8, 6, 10, 12), (2, 8, 6, 10, 12), (7, 8, 10, 12)])
def test_instance_norm_keeps_channels_last_and_has_the_cpus_gradients(gpu, monkeypatch, shape):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    dims = len(shape) - 2
    block = ConvBlock(8, 8, (3,) * dims, (1,) * dims, Style("instance", 0.01, bias=True))
    nn.init.normal_(block.norm.weight)
    x = channels_last(torch.randn(shape))
    results = []
    for device in (torch.device("cpu"), gpu.device):
        y = move_network(block, device)(x.to(device))
        gradients = torch.autograd.grad(y.pow(3).sum(), [block.conv.weight, block.norm.weight, block.norm.bias])
        results.append([tensor.detach().cpu() for tensor in (y, *gradients)])
    assert y.movedim(1, -1).is_contiguous()
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-3)


@pytest.mark.stand_in
def test_a_full_device_learns_each_batch_in_pieces_and_says_so(fake_gpu, caplog):
    watch = rig.Watch()
    stand_in.limits["values"] = 2 * 8 * 36
    loop_on(fake_gpu, OnGpu(fake_gpu, rig.Noise(6)), [watch], max_pieces=6).run(pace_by_steps(2))
    assert sorted(watch.reports[1].updates["main"].cases) == sorted(f"sample{n}" for n in range(6, 12))
    assert "each batch is now learnt in 4 pieces" in caplog.text


@pytest.mark.stand_in
def test_the_plan_steps_down_to_fit_the_memory_and_stays_so_on_resuming(fake_gpu, tmp_path, monkeypatch):
    data = toy.pictures(tmp_path / "data", shape=(200, 200))
    stand_in.limits["values"] = 4 * 16 * 96**2
    stop = rig.Watch(stop_at=1)
    stop.after_step = lambda loop, report: segwright.Stop("paused", finished=False)
    for _ in range(2):
        with pytest.raises(TrainingError, match="interrupted"):
            segwright.train(data, tmp_path / "run", steps=400, plugins=[stop], device=fake_gpu.name, quiet=True)
        assert json.loads((tmp_path / "run/run.json").read_text())["plan"]["patch"] == [96, 96]
        stand_in.limits["values"] = float("inf")


@pytest.mark.stand_in
def test_the_stand_in_refuses_a_mix_of_devices_and_counts_waits(fake_gpu):
    x = torch.ones(3, device=fake_gpu.device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    for wait in (x.cpu, x.tolist, x[0].item, x.nonzero, lambda: x[x > 0], lambda: x[[0, 1]]):
        with pytest.raises(AssertionError), fake_gpu.never_waiting():
            wait()


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"precision": "fp16"}, {"compile": True}], ids=["bf16", "fp16", "compiled"])
def test_a_gpu_learns_in_16_bits_and_predicts_as_a_cpu_does(toy_data, tmp_path, caplog, settings):
    model = segwright.train(toy_data, tmp_path, steps=150, settings=settings, device="cuda")
    assert json.loads((tmp_path / "validation.json").read_text())["mean"]["dice"] > 0.85
    assert "cannot be replayed" not in caplog.text
    assert "uncompiled" not in caplog.text
    image = toy_data / "images" / "case0.nii.gz"
    expected = segwright.load(tmp_path, device="cpu").predict(image, tta="mirror").array
    assert (model.predict(image, tta="mirror").array == expected).mean() > 0.995
