"""Channel names, movies and orientation tags, from the files of a data set to a model's input."""

import json

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import segwright
from segwright import InputError
from segwright.data.images.channel_names import find_informative_names, match_channels
from segwright.data.images.grids import match_grid
from segwright.data.images.loading import read_image
from segwright.data.images.rules import CURRENT_RULES, VERSION_1_RULES, ReadingRules

MASK = np.zeros((6, 16, 16), np.uint8)
MASK[1:5, 2:8, 3:9] = 1
IMAGE = (20 + 60 * MASK + np.random.default_rng(0).integers(0, 20, MASK.shape)).astype(np.uint16)
STAINS = {"DAPI": IMAGE[2], "GFP": IMAGE[3] + 1000, "RFP": IMAGE[4] + 5000}


def stained(path, stains, names=None):
    """An image of those stains, in the format of the path's ending, whose channels have those names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    array = np.stack([STAINS[stain] for stain in stains])
    names = list(names or stains)
    if path.suffix == ".zarr":
        image = {"axes": ["c", "y", "x"], "datasets": [{"path": "0"}]}
        attributes = {"ome": {"multiscales": [image], "omero": {"channels": [{"label": name} for name in names]}}}
        zarr.create_group(path, attributes=attributes).create_array("0", data=array)
    elif ".ome." in path.name:
        tifffile.imwrite(path, array, metadata={"axes": "CYX", "Channel": {"Name": names}})
    else:
        tifffile.imwrite(path, array, imagej=True, metadata={"axes": "CYX", "Labels": names})
    return path


def checked(folder, mask=MASK[2], **options):
    """What `check` finds, once each image has a label."""
    (folder / "labels").mkdir()
    for image in (folder / "images").iterdir():
        metadata = {"axes": "TYX"[-mask.ndim :]}
        tifffile.imwrite(folder / "labels" / f"{image.name[0]}.tif", mask, imagej=True, metadata=metadata)
    return segwright.check(folder, **options)


@pytest.mark.parametrize(
    ("found", "wanted", "order"),
    [
        (["gfp", "Dapi"], ["DAPI", "GFP"], [1, 0]),
        (["w3_GFP.tif", "w3_DAPI.tif"], ["w1_DAPI.tif", "w1_GFP.tif"], [1, 0]),
        (["Alexa 594", "Alexa488"], ["Alexa 488", "Alexa 594"], [1, 0]),
        (["Channel 2", "DAPI"], ["DAPI", "GFP"], [1, 0]),
        (["Red", "Green"], ["DAPI", "GFP"], [0, 1]),
        (["Green", "Red"], ["Red", "Green"], [1, 0]),
        (["DAPI", "RFP"], ["DAPI", "GFP"], None),
        (["Cy 3", "Cy 7"], ["Cy 3", "Cy 5"], None),
    ],
)
def test_channels_are_matched_by_what_their_names_tell(found, wanted, order):
    assert match_channels(find_informative_names(found), find_informative_names(wanted)) == order


@pytest.mark.parametrize(
    "names",
    [["Channel:0:0", "Channel:0:1"], ["C1", "C2"], ["C1-a7.tif", "C2-a7.tif"], ["a", "a"], ["0", "1"], ["ch00"]],
)
def test_names_that_only_count_tell_nothing(names):
    assert find_informative_names(names) == ()


def test_a_data_set_gets_one_order_of_channels_from_any_format(tmp_path):
    stained(tmp_path / "images/a.ome.tif", ["DAPI", "GFP"])
    stained(tmp_path / "images/b.zarr", ["GFP", "DAPI"])
    stained(tmp_path / "images/c.tif", ["GFP", "DAPI"])
    stained(tmp_path / "images/d.ome.tif", ["GFP", "DAPI"], ["Channel:0:0", "Channel:0:1"])
    stained(tmp_path / "images/e.tif", ["GFP", "DAPI"], ["c:1/2 - e.czi", "c:2/2 - e.czi"])
    found = checked(tmp_path)
    ranges = {channel["name"]: channel["range"] for channel in found["summary"]["channels"]}
    assert (found["faults"], list(ranges)) == ([], ["GFP", "DAPI"])
    assert ranges["DAPI"][1] < 100 < 1000 < ranges["GFP"][0]


@pytest.mark.parametrize("is_declared", [False, True])
def test_other_channels_are_a_fault_unless_dataset_json_says_what_they_are(tmp_path, is_declared):
    stained(tmp_path / "images/a.ome.tif", ["DAPI", "GFP"])
    stained(tmp_path / "images/b.ome.tif", ["DAPI", "GFP"], ["DAPI", "FITC"])
    if is_declared:
        (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "nuclei", "1": "cytoplasm"}}))
    assert ["DAPI, FITC" in fault for fault in checked(tmp_path)["faults"]] == [True] * (not is_declared)


def test_the_files_of_one_case_are_matched_too_and_a_stored_model_matches_none(tmp_path):
    paths = [stained(tmp_path / f"a_000{index}.ome.tif", [stain]) for index, stain in enumerate(["GFP", "DAPI"])]
    np.testing.assert_array_equal(
        read_image(paths, reading=ReadingRules(channel_names=("DAPI", "GFP"))).array[0], IMAGE[2]
    )
    np.testing.assert_array_equal(read_image(paths, reading=VERSION_1_RULES).array[1], IMAGE[2])


def imagej_stack(path, **metadata):
    tifffile.imwrite(path, IMAGE, imagej=True, resolution=(2, 2), metadata={"axes": "TYX", "unit": "um"} | metadata)
    return path


def ilastik_movie(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=IMAGE).attrs["axistags"] = json.dumps({"axes": [{"key": k} for k in "tyx"]})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.tif", imagej_stack),
        ("a.tif", lambda path: imagej_stack(path, spacing=2, finterval=30)),
        ("a.tif", lambda path: imagej_stack(path, spacing=0.5)),
        ("a.ome.tif", lambda path: tifffile.imwrite(path, IMAGE, metadata={"axes": "TYX"})),
        ("a.zarr", lambda path: zarr.create_array(path, data=IMAGE, dimension_names=["time", "y", "x"])),
        ("a.h5", ilastik_movie),
    ],
)
def test_a_movie_is_refused_as_time(tmp_path, name, write):
    (tmp_path / "images").mkdir()
    write(tmp_path / "images" / name)
    assert ["time points" in fault for fault in checked(tmp_path, MASK)["faults"]] == [True]


@pytest.mark.parametrize(
    ("metadata", "settings"),
    [({"axes": "ZYX", "spacing": 2}, {}), ({"spacing": 2}, {}), ({}, {"spacing": [2e-3, 5e-4, 5e-4]})],
)
def test_frames_with_a_step_in_depth_are_slices_and_so_are_a_labels(tmp_path, metadata, settings):
    (tmp_path / "images").mkdir()
    for case in "ab":
        imagej_stack(tmp_path / f"images/{case}.tif", **metadata)
    found = checked(tmp_path, MASK, settings=settings)
    assert found["faults"] == []
    assert found["summary"]["spacing"]["median"] == pytest.approx([2e-3, 5e-4, 5e-4])


def test_a_stored_model_takes_time_as_depth(tmp_path):
    movie = segwright.read(imagej_stack(tmp_path / "a.tif", finterval=30))
    assert VERSION_1_RULES.resolve_spacing(movie, "a.tif").spacing == pytest.approx((1e-3, 5e-4, 5e-4))
    with pytest.raises(InputError, match="time points"):
        CURRENT_RULES.resolve_spacing(movie, "a.tif")


@pytest.mark.parametrize(("turn", "width"), [(3, 16), (4, 16), (6, 16), (8, 12)])
@pytest.mark.parametrize("drawn", ["upright", "on the stored rows", "with the tag"])
def test_a_label_lies_on_a_turned_image_however_it_was_drawn(tmp_path, turn, width, drawn):
    tag = [(274, "H", 1, turn, True)]
    tifffile.imwrite(tmp_path / "a.tif", IMAGE[2, :, :width], extratags=tag)
    image = segwright.read(tmp_path / "a.tif")
    upright = (image.array[0] >= 80).astype(np.uint8)
    stored = upright if drawn == "upright" else MASK[2, :, :width]
    tifffile.imwrite(tmp_path / "b.tif", stored, extratags=tag * (drawn == "with the tag"))
    label = match_grid(segwright.read(tmp_path / "b.tif"), image, ("b", "a"), trust_grid="")
    np.testing.assert_array_equal(label.array[0], upright)


def test_a_label_that_may_lie_either_way_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE[0], extratags=[(274, "H", 1, 3, True)])
    tifffile.imwrite(tmp_path / "b.tif", MASK[2])
    image, label = segwright.read(tmp_path / "a.tif"), segwright.read(tmp_path / "b.tif")
    with pytest.raises(InputError, match="Orientation tag"):
        match_grid(label, image, ("b", "a"), trust_grid="")
    np.testing.assert_array_equal(match_grid(label, image, ("b", "a"), trust_grid=None).array[0], MASK[2, ::-1, ::-1])


def test_a_run_takes_the_order_of_channels_from_the_model_that_it_starts_from(tmp_path):
    for name, order in (("first", ["DAPI", "GFP"]), ("second", ["GFP", "DAPI"])):
        stained(tmp_path / name / "images" / "a.ome.tif", order)
        checked(tmp_path / name)
    options = {"steps": 1, "fold": "all", "quiet": True}
    segwright.train(tmp_path / "first", tmp_path / "start", **options)
    model = segwright.train(tmp_path / "second", tmp_path / "run", init=tmp_path / "start", **options)
    assert model.preprocessor.data.channels == ("DAPI", "GFP")
