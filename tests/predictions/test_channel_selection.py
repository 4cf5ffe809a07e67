from dataclasses import replace

import numpy as np
import pytest
import tifffile
import toy
from PIL import Image

import segwright
from segwright.data.images.rules import ReadingRules
from segwright.errors import InputError
from segwright.volumes.formats.header import ImageHeader

IMAGE, IDS, _ = toy.stained_cells(9)
GFP, DAPI = IMAGE


@pytest.fixture(scope="module")
def model(train_once):
    run = train_once("stained", toy.stained_pictures, 60, toy.SMALL | {"channels": "dapi"})
    return segwright.load(run)


@pytest.fixture(scope="module")
def expected(model):
    mask = np.asarray(model.predict(segwright.Volume.from_spacing(DAPI[None])))
    assert toy.dice(mask > 0, IDS > 0) > 0.8
    return mask


@pytest.mark.parametrize(
    ("channels", "names"),
    [
        ([GFP, DAPI], ["GFP", "DAPI"]),
        ([DAPI, GFP], ["dapi", "GFP"]),
        ([GFP, GFP, DAPI, GFP], ["A1_Cy5", "A1_GFP", "A1_DAPI", "A1_RFP"]),
        ([GFP, DAPI], None),
        ([DAPI], None),
    ],
)
def test_a_model_finds_its_channel_by_name_or_else_by_its_place_in_training(model, expected, tmp_path, channels, names):
    file = toy.save_ome(tmp_path / "a.ome.tif", np.stack(channels), names=names)
    assert np.array_equal(model.predict(file), expected)


@pytest.mark.parametrize(("names", "count"), [(["GFP", "Hoechst"], 2), (None, 3)])
def test_a_channel_is_never_guessed_but_can_be_picked(model, expected, command, tmp_path, names, count):
    file = toy.save_ome(tmp_path / "in/a.ome.tif", np.stack([GFP, DAPI, GFP][:count]), names=names)
    with pytest.raises(InputError, match="--channels"):
        model.predict(file)
    assert (
        command("predict", model.path, file, "-o", tmp_path / "out", "--channels", names[1] if names else 1).status == 0
    )
    assert np.array_equal(tifffile.imread(tmp_path / "out/a.ome.tif"), expected)


def test_channels_are_picked_from_colours_and_files_of_one_each(model, expected, tmp_path):
    opaque = np.full_like(DAPI, 255)
    Image.fromarray(np.dstack([GFP // 8, GFP // 8, DAPI, opaque]).astype(np.uint8)).save(tmp_path / "a.png")
    assert np.array_equal(segwright.predict(model, tmp_path / "a.png", channels="blue")[0], expected)
    (tmp_path / "in").mkdir()
    for index, channel in enumerate(IMAGE):
        tifffile.imwrite(tmp_path / f"in/b_{index:04}.tif", channel)
    assert np.array_equal(segwright.predict(model, tmp_path / "in")["b"], expected)


@pytest.mark.parametrize(
    ("channels", "message"), [("Cy5", "no channel Cy5.*GFP, DAPI"), ("2", "from 0 to 1"), ("0,1", "picks 2.*takes 1")]
)
def test_a_wrong_choice_names_what_there_is(model, tmp_path, channels, message):
    with pytest.raises(InputError, match=message):
        segwright.predict(model, toy.save_ome(tmp_path / "a.ome.tif", IMAGE), channels=channels)


def test_training_finds_the_channel_in_each_file_whatever_else_it_holds(tmp_path):
    toy.stained_pictures(tmp_path, 3)
    toy.save_ome(tmp_path / "images/case1.ome.tif", toy.stained_cells(1)[0][[1, 0, 0]], names=["DAPI", "A", "B"])
    checked = segwright.check(tmp_path, settings={"channels": "DAPI"})
    assert checked["faults"] == []
    (channel,) = checked["summary"]["channels"]
    assert channel["name"] == "DAPI"
    assert channel["range"][1] < 256


def test_training_picks_by_the_names_in_dataset_json(tmp_path):
    for index in range(3):
        image, ids, _ = toy.stained_cells(index)
        toy.save(tmp_path / f"labels/c{index}.png", ids)
        for number, channel in enumerate(image // [[[8]], [[1]]]):
            toy.save(tmp_path / f"images/c{index}_{number:04}.png", channel)
    toy.describe(tmp_path, channel_names={"0": "marker", "1": "nuclei"})
    checked = segwright.check(tmp_path, settings={"channels": ["nuclei", 0]})
    assert [channel["name"] for channel in checked["summary"]["channels"]] == ["nuclei", "marker"]


def test_a_channel_is_picked_from_an_array(cell_run):
    model = segwright.load(cell_run)
    (picked,) = segwright.predict(model, [np.moveaxis(IMAGE, 0, -1)], channels=1)
    assert np.array_equal(picked, model.predict(DAPI))


@pytest.mark.parametrize(
    ("rules", "names", "message"),
    [
        ({"channel_names": ("DAPI", "GFP")}, ("Green", "Blue"), "Green, Blue are taken as DAPI, GFP"),
        ({"channel_names": ("DAPI", "GFP")}, ("Blue", "Green"), None),
        ({"selected": (1,), "selected_from": 2}, ("DAPI", "GFP"), "sees GFP, by position alone"),
    ],
)
def test_a_doubtful_choice_by_position_is_said(caplog, rules, names, message):
    image = replace(segwright.Volume.from_spacing(IMAGE), header=ImageHeader(channel_names=names))
    ReadingRules(**rules).select_channels(image, "a")
    assert [message in each for each in caplog.messages] == [True] * bool(message)


def test_the_models_own_names_go_in_its_order():
    image = replace(segwright.Volume.from_spacing(IMAGE), header=ImageHeader(channel_names=("GFP", "DAPI")))
    rules = ReadingRules(channel_names=("DAPI", "GFP"), requested=("gfp", "dapi"))
    assert np.array_equal(rules.select_channels(image, "a").array, [DAPI, GFP])
