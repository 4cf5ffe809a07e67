import errno
import json
import shutil
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest
import tensorstore
import tifffile
import toy
import zarr
from PIL import Image

import segwright
from segwright.inference.blocks.job import BlockJob
from segwright.inference.blocks.steps import Steps
from segwright.metrics.objects import Contingency
from segwright.tasks.instances.stitching import InstanceSteps
from segwright.volumes.box import Box
from segwright.volumes.formats import guards
from segwright.volumes.formats.ome_zarr import Level
from segwright.volumes.reading import read_label

IMAGE, LABEL = toy.neurons((30, 44, 70), 1)
BLOCKS = ("--set", "block=16,32,32", "--tta", "none")


def tiles(path, array, size=32, **keys):
    for z, y, x in np.ndindex(len(array), *(-(-n // size) for n in array.shape[1:])):
        tile = array[z, y * size : (y + 1) * size, x * size : (x + 1) * size]
        tile = np.stack([tile >> 16, tile >> 8, tile], -1) if array.itemsize > 1 else tile
        toy.save(path.parent / f".{path.stem}" / str(z) / f"{y + 1}_{x + 1}.png", tile)
    sections = [f".{path.stem}/{z}/{{row}}_{{column}}.png" for z in range(len(array))]
    shape = dict(zip(("depth", "height", "width"), array.shape, strict=True))
    path.write_text(
        json.dumps({"image": sections, "tile_size": size, "tile_st": [1, 1], "dtype": array.dtype.name} | shape | keys)
    )


def n5(path, array):
    spec = {
        "driver": "n5",
        "kvstore": {"driver": "file", "path": str(path / "raw")},
        "metadata": {"blockSize": [16] * 3},
    }
    tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape[::-1]).result().write(array.T).result()


def hdf5(path, array):
    with h5py.File(path, "w") as file:
        file.create_dataset("main", data=array, chunks=(8, 16, 16), compression="gzip")


WRITERS = {
    ".zarr": lambda path, array: zarr.create_array(path, data=array, chunks=(8, 16, 16)),
    ".h5": hdf5,
    ".n5": n5,
    ".tif": lambda path, array: tifffile.imwrite(path, array, tile=(16, 16), compression="zlib"),
    ".json": tiles,
}


def saved(folder, ending, array=IMAGE, name="a"):
    folder.mkdir(parents=True, exist_ok=True)
    WRITERS[ending](folder / f"{name}{ending}", array)
    return folder / f"{name}{ending}"


def predict_whole(run, array):
    return segwright.load(run).predict(segwright.Volume.from_spacing(array[None]), tta="none").array


@pytest.fixture(scope="module")
def whole(neuron_run):
    return predict_whole(neuron_run, IMAGE)


def agrees(whole, path):
    return Contingency(whole.astype(np.int32), segwright.read(path).array).adapted_rand_error() < 0.02


@pytest.fixture
def taken(monkeypatch):
    steps, take = [], Steps.run
    monkeypatch.setattr(Steps, "run", lambda self, *step: (take(self, *step), steps.append(step[0].name)))
    return steps


@pytest.mark.parametrize("ending", WRITERS)
def test_objects_in_blocks_are_those_of_the_whole(neuron_run, tmp_path, ending):
    box = Box((3, 15, 31), (9, 40, 66))
    np.testing.assert_array_equal(segwright.read(saved(tmp_path / "all", ending)).read(box)[0], IMAGE[box.slices])
    array = IMAGE if ending == ".zarr" else IMAGE[:, :32, :48]  # a format's reader and writer need only a few blocks
    image = saved(tmp_path, ending, array)
    whole = predict_whole(neuron_run, array)
    (path,) = segwright.predict(
        neuron_run, image, tmp_path / "out", tta="none", workers=2, settings={"block": [16, 32, 32]}
    )
    assert agrees(whole, path)
    assert sorted(part.name for part in path.parent.glob("[!.]*")) == [
        path.name,
        "label_values.json",
        "objects",
        "objects.csv",
    ]
    table = np.loadtxt(path.parent / "objects" / "a.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(table[:, 1], np.bincount(segwright.read(path).array.ravel())[1:])


def test_classes_in_blocks_take_the_whole_volumes_statistics_and_get_a_pyramid(toy_run, tmp_path, command):
    image = np.concatenate([toy.blobs((16, 24, 28), seed)[0] + 9 * seed for seed in range(4)], 2)
    segwright.Volume.from_spacing(image[None], (1.5, 0.8, 0.9)).save(tmp_path / "a.ome.zarr")
    flags = ("--set", "block=8,16,32", "--probabilities")
    for _ in range(2):  # its own result may be replaced
        assert command("predict", toy_run, tmp_path / "a.ome.zarr", "-o", tmp_path / "out", *flags).status == 0
    details, mask = (
        segwright.load(toy_run).details(tmp_path / "a.ome.zarr"),
        segwright.read(tmp_path / "out" / "a.ome.zarr"),
    )
    assert (mask.array == details.mask.array).mean() > 0.999
    assert np.unique(mask.array).tolist() == [0, 3, 7]
    assert mask.spacing == pytest.approx((1.5, 0.8, 0.9))
    probabilities = segwright.read(tmp_path / "out" / "probabilities" / "a.ome.zarr").array
    np.testing.assert_allclose(probabilities, details.probabilities.array, atol=0.03)
    coarse = segwright.read(tmp_path / "out" / "a.ome.zarr" / "1")
    np.testing.assert_array_equal(coarse.array, mask.array[:, ::2, ::2, ::2])
    assert coarse.spacing == pytest.approx((3, 1.6, 1.8))


def test_a_full_disk_keeps_the_finished_blocks_for_this_model_alone(
    neuron_run, whole, tmp_path, command, monkeypatch, taken
):
    put, arguments = Level.put, (saved(tmp_path, ".zarr"), "-o", tmp_path / "out", *BLOCKS)

    def failing(*given):
        if taken.count("predict") >= 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        put(*given)

    with monkeypatch.context() as patch:
        patch.setattr(Level, "put", failing)
        said = command("predict", neuron_run, *arguments)
    assert said.status == 1
    assert all(text in said.err for text in ("a.unfinished", "No space left", "5 of 12 blocks"))
    assert not (tmp_path / "out" / "a.zarr").exists()
    assert "another model" in command("predict", neuron_run, *arguments, "--checkpoint", "latest").err
    assert "other options" in command("predict", neuron_run, *arguments, "--set", "blending=bump").err
    assert (
        "another image"
        in command("predict", neuron_run, saved(tmp_path / "b", ".zarr", IMAGE[::-1]), *arguments[1:]).err
    )
    assert command("predict", neuron_run, *arguments).status == 0
    assert taken.count("predict") == 12
    assert agrees(whole, tmp_path / "out" / "a.zarr")


@pytest.mark.parametrize(
    ("ending", "part"), [(".zarr", "a.zarr/c/3/0/1"), (".json", ".a/29/1_1.png"), (".n5", "a.n5/raw/1/0/1")]
)
def test_a_bad_part_is_named_and_a_finished_volume_is_not_done_again(
    neuron_run, tmp_path, command, taken, ending, part
):
    images = [saved(tmp_path, ending, IMAGE[:, :32, :32]), saved(tmp_path, ending, IMAGE[:16, :32, :32], "b")]
    sound = (tmp_path / part).read_bytes()
    (tmp_path / part).unlink() if ending == ".json" else (tmp_path / part).write_bytes(sound[:30])
    said = command("predict", neuron_run, *images, "-o", tmp_path / "out", *BLOCKS)
    assert said.status == 2
    assert part.partition("/")[2] in said.err.replace("\\", "/")
    (tmp_path / part).write_bytes(sound)
    assert command("predict", neuron_run, *images, "-o", tmp_path / "out", *BLOCKS).status == 0
    assert taken.count("predict") == 3
    assert not list((tmp_path / "out").glob("*.unfinished"))


def test_too_little_memory_names_the_least(neuron_run, tmp_path, command):
    said = command("predict", neuron_run, saved(tmp_path, ".zarr"), "-o", tmp_path / "out", "--memory", "50MB")
    assert (said.status, "The least that would do" in said.err) == (2, True)


def test_tiles_worked_checks(tmp_path):
    tiles(path := tmp_path / "a.json", np.full((1, 20, 4), 66051, np.uint32), size=4)
    for row in (4, 5):
        (tmp_path / ".a" / "0" / f"{row}_1.png").unlink()
    assert np.array(Image.open(tmp_path / ".a" / "0" / "1_1.png"))[0, 0].tolist() == [1, 2, 3]
    assert (read_label(path).read(Box((0, 3, 0), (1, 9, 4))) == 66051).all()
    tiles(path, np.ones((1, 8, 4), np.uint8), size=4, allow_missing=True, height=16)
    assert (
        segwright.read(path).read(Box((0, 12, 0), (1, 16, 4))).min(),
        read_label(path).read(Box((0, 12, 0), (1, 16, 4))).max(),
    ) == (128, 0)


@pytest.mark.parametrize("ending", [".zarr", pytest.param(".json", marks=pytest.mark.integration)])
def test_a_large_case_trains_from_chunks_and_is_never_read_whole(tmp_path, monkeypatch, ending):
    saved(tmp_path / "data" / "images", ending)
    saved(tmp_path / "data" / "labels", ending, LABEL)
    sizes, read = [], guards._read_guarded
    monkeypatch.setattr(guards, "_read_guarded", lambda *given: (part := read(*given), sizes.append(part.size))[0])
    for name, value in (
        ("data.splits.chunks.MAX_UNCHUNKED_VOXELS", 50_000),
        ("data.splits.chunks._CHUNK_VOXELS", 20_000),
        ("preprocessing.statistics._BOX_VOXELS", 5000),
    ):
        monkeypatch.setattr(f"segwright.{name}", value)
    for steps in (3, 5):
        segwright.train(
            tmp_path / "data", tmp_path / "run", steps=steps, task="instances", settings=toy.TINY, quiet=True
        )
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert record["plan"]["chunks"]["enabled"]
    assert len(record["train"]) > 2
    assert max(sizes) < IMAGE.size / 2
    assert segwright.check(tmp_path / "data", task="instances")["faults"] == []


@pytest.mark.integration
def test_on_a_scheduler_a_killed_worker_costs_nothing(neuron_run, whole, tmp_path, command):
    from distributed import LocalCluster

    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(**options) as cluster:
        address, done = cluster.scheduler_address, tmp_path / "out" / "a.unfinished" / "done" / "predict"
        start = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--no-nanny",
            "--no-dashboard",
            "--nthreads",
            "1",
            "--host",
            "127.0.0.1",
        ]
        workers = [
            subprocess.Popen([*start, "--local-directory", tmp_path], stderr=subprocess.DEVNULL) for _ in range(2)
        ]

        def kill():
            while not any(done.rglob("*.npz")) and workers[1].poll() is None:
                time.sleep(0.01)
            workers[0].kill()

        try:
            cluster.wait_for_workers(2, timeout=120)
            threading.Thread(target=kill, daemon=True).start()
            said = command(
                "predict", neuron_run, saved(tmp_path, ".zarr"), "-o", tmp_path / "out", *BLOCKS, "--scheduler", address
            )
            assert (said.status, bool(workers[0].poll()), workers[1].poll()) == (0, True, None)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert agrees(whole, tmp_path / "out" / "a.zarr")


def test_lost_scratch_files_are_made_again(neuron_run, whole, tmp_path, command, monkeypatch, taken):
    arguments = ("predict", neuron_run, saved(tmp_path, ".zarr"), "-o", tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(InstanceSteps, "_decode", lambda *_: (tmp_path / "absent").read_bytes())
        assert command(*arguments, *BLOCKS).status == 1
    folder = tmp_path / "out" / "a.unfinished"
    assert "--overlays" in command(*arguments, "--tta", "none", "--overlays").err
    assert "It began with tta=none, block=[16, 32, 32]" in command(*arguments).err
    next(path for path in (folder / "maps.zarr" / "0").rglob("[0-9]") if path.is_file()).unlink()
    (folder / "done" / "sample" / "0.npz").write_bytes(b"")
    assert command(*arguments, *BLOCKS).status == 0
    assert (taken.count("predict"), taken.count("sample")) == (13, 2)
    assert agrees(whole, tmp_path / "out" / "a.zarr")


@pytest.mark.parametrize("flags", [BLOCKS, ()])
def test_proofread_objects_are_not_overwritten(neuron_run, tmp_path, command, flags):
    arguments = ("predict", neuron_run, saved(tmp_path, ".zarr", IMAGE[:16, :32]), "-o", tmp_path / "out", *flags)
    assert command(*arguments).status == 0
    text = (table := tmp_path / "out" / "objects" / "a.csv").read_bytes()
    table.write_bytes(b"".join(text.splitlines(keepends=True)[:-1]))
    assert "a.csv: was edited" in command(*arguments).err
    table.write_bytes(text)
    zarr.open_array(tmp_path / "out" / "a.zarr" / "0")[:2] += 256
    assert "a.zarr: was edited" in command(*arguments).err


@pytest.mark.parametrize("loss", ["a chunk of probabilities", "the mask's array", "nothing but the last move"])
def test_a_resumed_job_delivers_whole_probabilities(toy_run, tmp_path, command, monkeypatch, taken, loss):
    image = saved(tmp_path, ".zarr", toy.blobs((16, 24, 28), 0)[0])
    arguments = ("predict", toy_run, image, "-o", tmp_path / "out", *BLOCKS, "--probabilities")
    deliver, folder = BlockJob.deliver, tmp_path / "out" / "a.unfinished"

    def failing(job, name, *rest):
        return deliver(job, name, *rest) if "move" in loss and name != "mask" else (tmp_path / "absent").read_bytes()

    with monkeypatch.context() as patch:
        patch.setattr(BlockJob, "deliver", failing)
        assert command(*arguments).status == 1
    if "chunk" in loss:
        next(path for path in (folder / "probabilities.zarr" / "0").rglob("[0-9]") if path.is_file()).unlink()
    elif "array" in loss:
        shutil.rmtree(folder / "mask.zarr")
    assert command(*arguments).status == 0
    assert taken.count("predict") == (1 if "move" in loss else 2)
    assert segwright.read(tmp_path / "out/probabilities/a.zarr").array.sum(0) == pytest.approx(1, abs=1e-3)
    assert segwright.read(tmp_path / "out/a.zarr").array.any()


def test_a_finished_volume_beside_a_bad_one_does_not_bar_other_options(toy_run, tmp_path, command, caplog):
    segwright.Volume.from_spacing(toy.blobs((16, 24, 28), 0)[0][None], (0.8, 0.4, 0.4)).save(
        good := tmp_path / "a.zarr"
    )
    (tmp_path / "b.h5").write_bytes(b"cut")
    assert command("predict", toy_run, good, tmp_path / "b.h5", "-o", tmp_path / "out", *BLOCKS).status == 2
    assert "has a spacing of 0.8 x 0.4 x 0.4 mm" in caplog.text
    assert command("predict", toy_run, good, "-o", tmp_path / "out", *BLOCKS, "--set", "blending=constant").status == 0
    assert not (tmp_path / "out" / "a.unfinished").exists()


def test_an_array_added_deep_in_an_hdf5_mask_is_not_overwritten(toy_run, tmp_path, command):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["volumes/raw"] = toy.blobs((16, 24, 28), 0)[0]
    assert command("predict", toy_run, tmp_path / "a.h5", "-o", tmp_path / "out").status == 0
    with h5py.File(tmp_path / "out" / "a.h5", "a") as file:
        file["volumes/labels/proofread"] = LABEL
    assert "would overwrite it" in command("predict", toy_run, tmp_path / "a.h5", "-o", tmp_path / "out").err
