import csv

import numpy as np
import pytest
import tifffile
import toy

import segwright
from segwright.errors import InputError
from segwright.inference.prediction import Prediction
from segwright.inference.series import predict_series
from segwright.volumes.frames import list_frames
from segwright.volumes.volume import ObjectMask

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


def test_a_link_is_one_to_one_and_takes_the_class_of_most_voxels():
    frames = np.array([[[1, 1, 1, 1, 1, 0, 0, 2]] * 2, [[1, 1, 1, 2, 2, 0, 3, 0]] * 2], np.uint16)
    classes = [{1: "a", 2: "a"}, {1: "b", 2: "b", 3: "b"}]
    grid = segwright.Volume.from_spacing(frames[None])

    def predict(index):
        return Prediction(mask=ObjectMask.of(segwright.Volume.from_spacing(frames[None, index]), classes[index]))

    mask = predict_series(grid, list_frames(grid, 2), predict, 1, link=True).mask
    assert mask.array[0, :, 0].tolist() == [[1, 1, 1, 1, 1, 0, 0, 2], [1, 1, 1, 3, 3, 0, 4, 0]]
    assert mask.classes == {1: "a", 2: "a", 3: "b", 4: "b"}
