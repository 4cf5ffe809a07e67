"""Every kind of prediction gives on a GPU what it gives on a CPU, also when the GPU's memory runs out."""

import numpy as np
import pytest
import stand_in
import torch
import toy

import segwright


@pytest.fixture(scope="module")
def train_on_cpu(make_once):
    def train(name, write_data, steps=20, **settings):
        data = make_once(f"devices-{name}/data", write_data)
        given = toy.BARE | {"precision": "fp32"} | settings
        run = make_once(
            f"devices-{name}/run", lambda run: segwright.train(data, run, steps=steps, settings=given, device="cpu")
        )
        return run, min(path for path in data.rglob("*.*") if path.parent.name in ("images", "bright"))

    return train


@pytest.fixture(autouse=True)
def _single_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on_both(gpu, run):
    return [segwright.load(run, device=name) for name in ("cpu", gpu.name)]


@pytest.mark.parametrize(
    "options",
    [
        {"tta": "mirror"},
        {"tta": "none", "settings": {"pad": [4], "blending": "bump"}},
        {"tta": "mirror", "uncertainty": True},
        {"tta": "none", "settings": {"batch_statistics": True}},
    ],
    ids=["mirror", "padded", "uncertainty", "batch-statistics"],
)
def test_probabilities_and_confidence(gpu, train_on_cpu, options):
    run, image = train_on_cpu("volumes", toy.volumes, target_spacing=[2.5, 1.5, 1.5])
    expected, found = (model.details(image, **options) for model in on_both(gpu, run))
    np.testing.assert_allclose(found.probabilities.array, expected.probabilities.array, atol=2e-3)
    assert found.confidence == pytest.approx(expected.confidence, abs=2e-3)


def test_a_large_image_an_ensemble_and_dropout(gpu, train_on_cpu, tmp_path):
    run, _ = train_on_cpu("pictures", toy.pictures, **{"network.dropout": 0.1, "wide_windows": True})
    other, _ = train_on_cpu("coarse", toy.pictures, target_spacing=[2, 2])
    image = toy.save(tmp_path / "large.tif", toy.blobs((90, 100), 0)[0])
    for model in (run, [run, other]):
        expected, found = (each.predict(image).array for each in on_both(gpu, model))
        assert (found == expected).mean() > 0.995
    details = segwright.load(run, device=gpu.name).details(image, tta="none", repeats=2, uncertainty=True)
    assert details.variance.array.max() > 0


def test_blocks(gpu, train_on_cpu, tmp_path):
    pytest.importorskip("zarr")
    run, _ = train_on_cpu("coarse", toy.pictures, target_spacing=[2, 2])
    image = toy.save(tmp_path / "large.tif", toy.blobs((90, 100), 0)[0])
    masks = []
    for device in ("cpu", gpu.name):
        (path,) = segwright.predict(run, image, tmp_path / device, settings={"block": [64]}, device=device)
        masks.append(segwright.read(path).array)
    assert (masks[0] == masks[1]).mean() > 0.995


def test_objects(gpu, train_on_cpu):
    run, image = train_on_cpu("cells", toy.cell_pictures, 60, patch=32)
    expected, found = (model.predict(image, tta="8").array for model in on_both(gpu, run))
    assert expected.any()
    assert ((found > 0) == (expected > 0)).mean() > 0.995


@pytest.mark.parametrize("write_data", [toy.dot_pictures, toy.box_pictures, toy.class_folders])
def test_tables(gpu, train_on_cpu, write_data):
    run, image = train_on_cpu(write_data.__name__, write_data)
    expected, found = (model.predict(image, tta="mirror") for model in on_both(gpu, run))
    assert found.keys() == expected.keys()
    assert found.get("class") == expected.get("class")
    assert found.get("count", 0) == pytest.approx(expected.get("count", 0), abs=0.05)
    assert len(found.get("boxes", ())) == len(expected.get("boxes", ()))


def test_an_nnunet_model(gpu, shared):
    image = min((shared / "hippocampus/imagesTr").glob("h*"))
    expected, found = (
        each.predict(image, tta="none").array for each in on_both(gpu, shared.nnunet_model("hippocampus"))
    )
    assert (found == expected).mean() > 0.999


@pytest.mark.stand_in
@pytest.mark.parametrize(("values", "said"), [(2**21, "fewer windows at a time"), (10, "so the CPU is used")])
def test_a_full_device_steps_down_and_says_so(fake_gpu, train_on_cpu, caplog, values, said):
    run, _ = train_on_cpu("volumes", toy.volumes, target_spacing=[2.5, 1.5, 1.5])
    settings = {"stride": [1, 2, 2], "window": [12, 16, 16]}
    volume = segwright.Volume.from_spacing(toy.blobs((24, 30, 36), 0)[0][None], (2.5, 1.5, 1.5))
    stand_in.limits["values"] = values
    expected, found = (model.predict(volume, tta="none", settings=settings).array for model in on_both(fake_gpu, run))
    assert (found == expected).mean() > 0.999
    assert said in caplog.text
    assert ("so the CPU is used" in caplog.text) == (values == 10)
