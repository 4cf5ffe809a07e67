import csv
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import toy

import segwright
from segwright.data.images.raw_channels import RawChannels
from segwright.errors import InputError
from segwright.inference.prediction import Prediction
from segwright.inference.series import predict_series
from segwright.predictions.object_measurements import measure_objects
from segwright.volumes.formats.header import ImageHeader
from segwright.volumes.frames import list_frames
from segwright.volumes.volume import ObjectMask, get_classes

MOVIE, IDS = toy.cell_movie()


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def same_objects(first, second):
    return len(set(zip(first.ravel(), second.ravel(), strict=True))) == len(np.unique(first)) == len(np.unique(second))


def test_a_movie_is_predicted_frame_by_frame_and_its_mask_keeps_the_calibration(cell_run, tmp_path):
    metadata = {"axes": "TCYX", "unit": "um", "finterval": 2, "tunit": "min"}
    tifffile.imwrite(tmp_path / "m.tif", MOVIE, imagej=True, resolution=(4, 4), metadata=metadata)
    (path,) = segwright.predict(cell_run, tmp_path / "m.tif", tmp_path / "out", channels=1, overlays=True)
    with tifffile.TiffFile(path) as file:
        mask = file.asarray()
        assert (file.series[0].axes, file.pages[0].resolution) == ("TYX", (4, 4))
        assert file.imagej_metadata["finterval"] == 120
    model = segwright.load(cell_run)
    assert all(same_objects(ours, np.asarray(model.predict(frame[1]))) for ours, frame in zip(mask, MOVIE, strict=True))
    table = rows(tmp_path / "out/objects.csv")
    assert len(table) == len(np.unique(mask)) - 1 == len(rows(tmp_path / "out/objects/m.csv"))
    for row in table:
        frame = int(row["frame"])
        inside = mask[frame] == int(row["id"])
        assert float(row["time_s"]) == 120 * frame
        assert float(row["size_um2"]) == inside.sum() / 16
        assert float(row["mean_0"]) == pytest.approx(MOVIE[frame, 0][inside].mean())


def test_linked_objects_keep_their_id_through_time(cell_run, tmp_path):
    file = toy.save_ome(tmp_path / "m.ome.tif", MOVIE, "TCYX")
    (mask,) = map(np.asarray, segwright.predict(cell_run, file, channels="DAPI", link=True))
    inner = set(IDS[0].ravel()) - {0, *IDS[:, :, [0, -1]].ravel()}
    assert len(inner) > 5
    for number in inner:
        assert len({np.bincount(mask[t][IDS[t] == number]).argmax() for t in range(3)}) == 1


@pytest.mark.parametrize("link", [False, True])
def test_slices_are_objects_of_their_own_unless_they_are_linked(cell_run, tmp_path, link):
    sizes = {"PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5}
    file = toy.save_ome(tmp_path / "m.ome.tif", np.stack([MOVIE, MOVIE]), "TZCYX", **sizes)
    (path,) = segwright.predict(cell_run, file, tmp_path / "out", channels="DAPI", link=link, probabilities=True)
    mask = segwright.read(path)
    assert np.asarray(mask).shape == (2, 3, 56, 64)
    assert np.asarray(segwright.read(tmp_path / "out/probabilities/m.ome.tif")).shape[1:] == (2, 3, 56, 64)
    assert [scale.mm for scale in mask.header.scales] == pytest.approx([2e-3, 5e-4, 5e-4])
    table = rows(tmp_path / "out/objects.csv")
    assert ("size_um3" in table[0], "size_um2" in table[0]) == (link, not link)
    assert len(table) == (2 if link else 1) * (len(np.unique(mask)) - 1)
    assert {row["frame"] for row in table} == {"0", "1"}


@pytest.mark.parametrize("name", ["m.ome.tif", "m.ome.zarr"])
def test_a_3d_model_takes_each_time_point(neuron_run, tmp_path, name):
    volumes = np.stack([toy.neurons((12, 20, 24), seed, 6)[0] for seed in range(2)])
    file = toy.save_ome(tmp_path / "m.ome.tif", volumes, "TZYX", None)
    if name.endswith("zarr"):
        import zarr

        file = tmp_path / name
        image = {"version": "0.4", "axes": list("tzyx"), "datasets": [{"path": "0"}]}
        zarr.create_group(file, zarr_format=2, attributes={"multiscales": [image]}).create_array("0", data=volumes)
    (path,) = segwright.predict(neuron_run, file, tmp_path / "out")
    model = segwright.load(neuron_run)
    for ours, volume in zip(np.asarray(segwright.read(path)), volumes, strict=True):
        assert same_objects(ours, np.asarray(model.predict(volume)))


def test_each_stage_position_is_a_case(cell_run, tmp_path):
    with tifffile.TiffWriter(tmp_path / "well.ome.tif", ome=True) as file:
        for seed in range(2):
            file.write(toy.cells((56, 64), seed)[0], metadata={"axes": "YX"})
    paths = segwright.predict(cell_run, tmp_path / "well.ome.tif", tmp_path / "out")
    assert [path.name for path in paths] == ["well_s1.ome.tif", "well_s2.ome.tif"]
    for seed, path in enumerate(paths):
        assert toy.dice(tifffile.imread(path) > 0, toy.cells((56, 64), seed)[1] > 0) > 0.8
    with pytest.raises(InputError, match="from 1 to 2"):
        segwright.read(tmp_path / "well.ome.tif/3")


def test_a_model_of_classes_takes_a_movie_too_but_cannot_link(train_once, tmp_path):
    model = segwright.load(train_once("pictures", toy.pictures, 30, toy.SMALL))
    frames = np.stack([toy.blobs((40, 48), seed, (1,))[0] for seed in range(2)])
    file = toy.save_ome(tmp_path / "m.ome.tif", frames, "TYX", None)
    assert np.array_equal(model.predict(file), [model.predict(frame) for frame in frames])
    with pytest.raises(InputError, match="--link"):
        model.predict(file, link=True)


@pytest.mark.parametrize(("kind", "first"), [("", "a"), ("time points", "b")])
def test_a_link_is_one_to_one_and_a_class_may_change_in_time_but_not_in_depth(kind, first):
    frames = np.array([[[1, 1, 1, 1, 1, 0, 0, 2]] * 2, [[1, 1, 1, 2, 2, 0, 3, 0]] * 2], np.uint16)
    classes = [{1: "a", 2: "a"}, {1: "b", 2: "b", 3: "b"}]
    grid = replace(segwright.Volume.from_spacing(frames[None]), header=ImageHeader(plane_kind=kind))

    def predict(index):
        return Prediction(mask=ObjectMask.of(segwright.Volume.from_spacing(frames[None, index]), classes[index]))

    mask = predict_series(grid, list_frames(grid, 2), predict, 1, link=True).mask
    assert mask.array[0, :, 0].tolist() == [[1, 1, 1, 1, 1, 0, 0, 2], [1, 1, 1, 3, 3, 0, 4, 0]]
    assert mask.classes == {1: first, 2: "a", 3: "b", 4: "b"}
    assert [get_classes(mask, plane)[1] for plane in (0, 1)] == ["a", first]
    (*_, last) = measure_objects(mask, RawChannels(grid.read, ["0"]), 2)
    assert last["class"] == [first, "b", "b"]


def test_a_movie_is_scored_frame_by_frame_whether_or_not_either_side_is_linked(cell_run, tmp_path):
    file = toy.save_ome(tmp_path / "m.ome.tif", MOVIE, "TCYX")
    toy.save_ome(tmp_path / "truth/m.ome.tif", IDS, "TYX", None)
    for link in (False, True):
        segwright.predict(cell_run, file, tmp_path / str(link), channels="DAPI", link=link)
        assert segwright.evaluate(tmp_path / str(link), tmp_path / "truth")["objects"]["accuracy_50"] > 0.85
    assert segwright.evaluate(tmp_path / "True", tmp_path / "False" / "m.ome.tif")["objects"]["accuracy"] == 1


def test_a_given_z_step_measures_linked_slices(cell_run, tmp_path):
    file = toy.save_ome(tmp_path / "m.ome.tif", MOVIE[:, 1], "ZYX", None, PhysicalSizeX=0.5, PhysicalSizeY=0.5)
    (path,) = segwright.predict(cell_run, file, tmp_path / "out", link=True, settings={"spacing": [2, 9, "9um"]})
    assert segwright.read(path).spacing == pytest.approx((2e-3, 5e-4, 5e-4))
    assert all(float(row["size_um3"]) == int(row["voxels"]) / 2 for row in rows(tmp_path / "out/objects.csv"))


def test_a_mask_from_other_options_is_said_not_to_fit_the_new_table(cell_run, tmp_path, caplog):
    file = toy.save_ome(tmp_path / "m.ome.tif", MOVIE[:, 1], "TYX", None)
    segwright.predict(cell_run, file, tmp_path / "out", link=True)
    segwright.predict(cell_run, file, tmp_path / "out", link=True, format="rois")
    assert "earlier command" not in caplog.text
    segwright.predict(cell_run, file, tmp_path / "out", format="rois")
    assert "m.ome.tif is from an earlier command" in caplog.text
