import re

import numpy as np
import pytest
import toy
from PIL import Image

import segwright
from segwright.errors import InputError
from segwright.inference.options import parse_settings


@pytest.fixture
def enlarged(tmp_path):
    for seed in range(4):
        image, ids = toy.cells((56, 64), 30 + seed)
        toy.save(tmp_path / f"images/{seed}.png", np.asarray(Image.fromarray(image).resize((128, 112))))
        toy.save(tmp_path / f"labels/{seed}.png", ids.repeat(2, 0).repeat(2, 1))
    return tmp_path


@pytest.mark.parametrize("scale", [2, "auto"])
def test_a_scale_restores_the_accuracy(cell_run, enlarged, command, caplog, scale):
    caplog.set_level("INFO", "segwright")
    command("predict", cell_run, enlarged / "images", "-o", enlarged / "out", "--scale", scale)
    assert "WARNING" not in caplog.text
    assert segwright.evaluate(enlarged / "out", enlarged / "labels")["objects"]["accuracy_50"] > 0.85
    if scale == "auto":
        assert float(re.search(r"look ([\d.]+) times", caplog.text)[1]) == pytest.approx(2, abs=0.25)


def test_by_default_only_a_warning_gives_the_ratio(cell_run, enlarged, command, caplog):
    command("predict", cell_run, enlarged / "images", "-o", enlarged / "out")
    assert 1.4 < float(re.search(r"about ([\d.]+) times as large", caplog.text)[1]) < 2.5
    (unscaled,) = segwright.predict(cell_run, enlarged / "images/0.png", scale=1)
    assert np.array_equal(segwright.read(enlarged / "out/0.png"), unscaled)
    caplog.clear()
    segwright.predict(cell_run, cell_run.parent / "data/images", enlarged / "own")
    assert "times as large" not in caplog.text


@pytest.mark.parametrize(
    ("given", "mm"),
    [
        ("0.25um", (2.5e-4,)),
        ("250 nm", (2.5e-4,)),
        ("0.25\u00b5m", (2.5e-4,)),
        ([2, 0.25, "0.25um"], (2e-3, 2.5e-4, 2.5e-4)),
        (["2um", "40nm", "4e1nm"], (2e-3, 4e-5, 4e-5)),
        ("1e-3", (1e-3,)),
        (0.5, (0.5,)),
    ],
)
def test_a_spacing_may_have_a_unit(given, mm):
    assert parse_settings({"spacing": given}).spacing == mm


@pytest.mark.parametrize("given", ["0.25px", ["2um", 0.25, 0.25], "um", "-1um", "1.2.3um"])
def test_an_unclear_spacing_is_refused(given):
    with pytest.raises(InputError, match="spacing cannot be"):
        parse_settings({"spacing": given})


def test_a_spacing_rescales_only_files_that_state_none(train_once, tmp_path):
    model = segwright.load(train_once("stained", toy.stained_pictures, 60, toy.SMALL | {"channels": "dapi"}))
    image = np.asarray(Image.fromarray(toy.cells((56, 64), 30)[0]).resize((128, 112)))
    stated = toy.save_ome(tmp_path / "a.ome.tif", image, "YX", None, PhysicalSizeX=0.25, PhysicalSizeY=0.25)
    bare = toy.save(tmp_path / "b.png", image)
    assert np.array_equal(model.predict(bare, settings={"spacing": "0.25um"}), model.predict(stated))
    assert np.array_equal(model.predict(stated, settings={"spacing": "9um"}), model.predict(stated))
    assert not np.array_equal(model.predict(bare), model.predict(stated))
    assert np.array_equal(model.predict(stated, settings={"scale": 2}), model.predict(stated))
    toy.save_ome(tmp_path / "c.ome.tif", image, "YX", None, PhysicalSizeX=0.5, PhysicalSizeY=0.5)
    with pytest.raises(InputError, match="differ in pixel size"):
        segwright.predict(model, tmp_path, scale="auto")
