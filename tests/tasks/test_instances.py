import csv
import json
import shutil
import signal

import numpy as np
import pytest
import toy
from PIL import Image
from skimage.measure import regionprops

import segwright
from segwright.metrics.objects import Contingency

SMALL = toy.TINY | {"patch": 32}


def stored(run, name="validation.json"):
    return json.loads((run / name).read_text())


def test_separate_objects_are_inferred_learnt_and_reported(cell_run):
    scores, plan = stored(cell_run), stored(cell_run, "run.json")["plan"]
    assert (plan["task"], plan["decoder"]["name"], plan["decoder"]["certainty"]) == ("instances", "flow", None)
    assert scores["objects"]["accuracy_50"] > 0.8
    assert scores["tuned_on"] == 2
    assert segwright.load(cell_run).task.decoder.certainty == scores["decoder"]["certainty"]
    page = (cell_run / "report.html").read_text()
    assert all(text in page for text in ("Accuracy at IoU 0.5", "wrong object", "Worst case", "also used for tuning"))


def test_objects_that_fill_the_volume_get_affinities(neuron_run):
    scores, plan = stored(neuron_run), stored(neuron_run, "run.json")["plan"]
    assert [target["kind"] for target in plan["maps"]["targets"]] == ["affinity"]
    assert scores["objects"]["headline"] == "adapted_rand_error"
    assert scores["objects"]["adapted_rand_error"] < 0.2


def test_predict_and_evaluate(cell_run, tmp_path, command):
    data, out = cell_run.parent / "data", tmp_path / "out"
    flags = ("--probabilities", "--overlays", "--set", "store=uint8", "--workers", 2)
    for _ in range(2):
        assert command("predict", cell_run, data / "images", "-o", out, *flags).status == 0
    mask = np.array(Image.open(out / "case0.png"))
    rows = list(csv.DictReader((out / "objects" / "case0.csv").read_text().splitlines()))
    expected = [(each.label, each.area, *each.centroid) for each in regionprops(mask)]
    np.testing.assert_allclose([[float(cell) for cell in row.values()] for row in rows], expected, atol=0.006)
    np.testing.assert_array_equal(segwright.load(cell_run).predict(data / "images" / "case0.png").array[0], mask)
    assert segwright.read(out / "probabilities" / "case0.tif").array.dtype == np.uint8
    assert stored(out / "probabilities", "channels.json")["channels"][2]["means"] == [-1, 1]

    files = [tmp_path / name for name in ("scores.json", "scores.csv", "scores.html")]
    for _ in range(2):
        said = command(
            "evaluate",
            out,
            data,
            "--json",
            files[0],
            "--csv",
            files[1],
            "--report",
            files[2],
            "--compare",
            data / "labels",
        )
        assert said.status == 0
    scores = json.loads(files[0].read_text())
    assert "AP75" in said.out
    assert scores["comparison"]["mean"]["difference"] == pytest.approx(scores["objects"]["accuracy_50"] - 1)
    assert "objects" not in segwright.evaluate(out, data, task="semantic", threshold=0)

    (out / "objects" / "case0.csv").write_text("id,voxels,y,x,my notes\n")
    assert "was edited" in command("predict", cell_run, data / "images", "-o", out).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--uncertainty", "not for a model of the task instances"),
        ("--set decoder.name=mutex", "needs the target affinity"),
        ("--set stride=64", "would leave gaps"),
        ("--set blendng=bump", "Did you mean 'blending'"),
        ("--set block=32", "only HDF5, Zarr"),
        ("--start 6", "numbered from 0"),
        ("--step 0", "other than 0"),
    ],
)
def test_what_cannot_be_predicted_is_refused(cell_run, tmp_path, command, flags, cause):
    said = command("predict", cell_run, cell_run.parent / "data" / "images", "-o", tmp_path / "out", *flags.split())
    assert (said.status, cause in said.err, (tmp_path / "out").exists()) == (2, True, False)


def test_padding_blending_and_transforms_keep_the_objects(cell_run):
    model, image = segwright.load(cell_run), cell_run.parent / "data" / "images" / "case0.png"
    plain = model.predict(image).array.astype(np.int32)
    other = model.predict(image, tta=8, settings={"pad": [1, 2, 3, 0], "blending": "bump", "stride": 8}).array
    assert Contingency(plain, other).accuracy(0.75) > 0.75
    assert model.predict(image, settings={"decoder.least_size": 10**6}).array.max() == 0


def test_a_mask_of_one_value_gives_its_pieces_and_a_valid_mask_hides_some(tmp_path):
    label = np.zeros((20, 20))
    label[2:5, 2:5] = label[10:14, 10:14] = 255
    toy.save(tmp_path / "labels" / "a.png", label)
    toy.save(tmp_path / "out" / "a.png", label * (np.arange(20) < 8))
    assert segwright.evaluate(tmp_path / "out", tmp_path / "labels", task="instances")["objects"]["accuracy_50"] == 0.5
    toy.save(tmp_path / "valid_masks" / "a.png", np.ones((20, 1)) * (np.arange(20) < 8))
    assert segwright.evaluate(tmp_path / "out", tmp_path / "labels", task="instances")["objects"]["accuracy_50"] == 1


def test_check_counts_the_objects(cell_run, command):
    said = command("check", cell_run.parent / "data")
    assert "Objects: 72" in said.out
    assert segwright.check(cell_run.parent / "data", task="semantic")["summary"]["task"] == "semantic"


def test_a_resumed_run_equals_an_unbroken_one_and_keeps_its_task(cell_run, tmp_path):
    class Halt(segwright.Plugin):
        name, armed = "halt", True

        def after_step(self, loop, report):
            if loop.step == 4 and Halt.armed:
                signal.raise_signal(signal.SIGINT)

    data, options = cell_run.parent / "data", {"steps": 8, "settings": SMALL, "quiet": True}
    with pytest.raises(KeyboardInterrupt):
        segwright.train(data, tmp_path / "broken", task="instances", plugins=[Halt()], **options)
    Halt.armed = False
    models = [segwright.train(data, tmp_path / name, plugins=[Halt()], **options) for name in ("broken", "whole")]
    first, second = (model.details(data / "images" / "case0.png").probabilities.array for model in models)
    np.testing.assert_array_equal(first, second)
    with pytest.raises(segwright.InputError, match="other settings"):
        segwright.train(data, tmp_path / "whole", task="semantic", **options)


def test_methods_folds_and_fine_tuning_serve_objects(cell_run, tmp_path):
    data = shutil.copytree(cell_run.parent / "data", tmp_path / "data")
    toy.describe(data, labels={"background": 0, "cell": 1})
    (data / "splits_final.json").write_text(json.dumps([{"train": ["case0"], "val": [f"case{n}"]} for n in (1, 2)]))
    methods = ["deep-supervision", "cutmix", "mixup", "ema"]
    model = segwright.train(
        data, tmp_path / "run", task="instances", fold="cv", steps=3, init=cell_run, methods=methods, quiet=True
    )
    assert stored(tmp_path / "run")["objects"]["accuracy_50"] > 0.7
    assert list(stored(tmp_path / "run")["classes"]) == ["cell"]
    assert model.predict(data / "images" / "case3.png").array.max() > 8


def test_synapses_keep_their_sides(tmp_path):
    image, label = toy.cells((24, 40, 40), 0, count=8)
    label = 2 * label - (label > 0) * (np.indices(label.shape)[2] % 8 < 4)
    for folder, array in (("images", image + 60 * (label % 2).astype(np.uint8)), ("labels", label)):
        segwright.Volume.from_spacing(array[None].astype(np.uint16), (5, 1, 1)).save(
            tmp_path / "data" / folder / "a.tif"
        )
    settings = toy.BARE | {"decoder.name": "polarity", "patch": [8, 16, 16]}
    model = segwright.train(
        tmp_path / "data", tmp_path / "run", task="instances", steps=110, settings=settings, quiet=True
    )
    whole = model.predict(tmp_path / "data" / "images" / "a.tif").array[0]
    both = (whole > 0) & (label > 0)
    assert both.sum() > 0.7 * (label > 0).sum()
    assert (whole % 2 == label % 2)[both].mean() > 0.9
    (path,) = segwright.predict(
        tmp_path / "run", tmp_path / "data" / "images", tmp_path / "out", settings={"block": [16, 24, 24]}, quiet=True
    )
    in_blocks = segwright.read(path).array[0]
    assert (in_blocks % 2 == whole % 2).mean() > 0.999
    assert Contingency(whole.astype(np.int32), in_blocks).adapted_rand_error() < 0.02


def test_a_mask_that_outgrows_png_is_returned_and_replaces_the_old_one(cell_run, tmp_path, monkeypatch):
    image = cell_run.parent / "data/images/case0.png"
    segwright.predict(cell_run, image, tmp_path, quiet=True)
    monkeypatch.setattr("segwright.tasks.instances.prediction.id_type", lambda _: np.uint32)
    written = segwright.predict(cell_run, image, tmp_path, quiet=True)
    assert written == [*tmp_path.glob("case0.*")] == [tmp_path / "case0.tif"]
