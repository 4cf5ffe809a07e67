import csv

import numpy as np
import pytest
import scipy
import tifffile
import toy
from skimage import measure

import segwright
from segwright.data.images.raw_channels import RawChannels
from segwright.errors import InputError
from segwright.predictions.object_measurements import measure_objects
from segwright.volumes import objects


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(("shape", "spacing"), [((70, 80), (0.25, 0.25)), ((14, 30, 34), (2, 0.5, 0.5))])
def test_measurements_are_scikit_images_across_blocks(monkeypatch, shape, spacing):
    monkeypatch.setattr(objects, "_BLOCK_SIDES", {2: 32, 3: 12})
    rng = np.random.default_rng(0)
    smooth = scipy.ndimage.gaussian_filter(rng.normal(size=shape), 2)
    ids = measure.label(smooth > smooth.std()) * 1001
    image = rng.integers(-500, 60000, (2, *shape))
    mask = segwright.Volume.from_spacing(ids[None], np.divide(spacing, 1000))
    dims = len(shape)
    (ours,) = measure_objects(mask, RawChannels(lambda box: image[:, *box.slices], ["a", "b"]), dims)
    in_voxels = measure.regionprops(ids, image[1])
    assert ours["id"] == [each.label for each in in_voxels]
    assert len(in_voxels) > 10
    for index, (plain, scaled) in enumerate(zip(in_voxels, measure.regionprops(ids, spacing=spacing), strict=True)):
        row = {name: values[index] for name, values in ours.items()}
        axes = "zyx"[-dims:]
        assert [row[axis] for axis in axes] == pytest.approx(plain.centroid, abs=0.006)
        assert tuple(row[f"{axis}_{end}"] for end in ("start", "stop") for axis in axes) == plain.bbox
        assert row[f"size_um{dims}"] == pytest.approx(scaled.area)
        assert row["touches_edge"] == (0 in plain.bbox[:dims] or any(np.equal(plain.bbox[dims:], shape)))
        values = [row[f"{kind}_b"] for kind in ("mean", "min", "max", "sum")]
        inside = plain.image_intensity[plain.image]
        assert values == pytest.approx([plain.intensity_mean, plain.intensity_min, plain.intensity_max, inside.sum()])
        assert row["major_axis_um"] == pytest.approx(scaled.axis_major_length, abs=1e-5)
        if dims == 2:
            assert row["perimeter_um"] == pytest.approx(scaled.perimeter)
        if dims == 2 or (min(plain.image.shape) > 2 and plain.area > 20):  # it has no hull of a flat object
            assert row["minor_axis_um"] == pytest.approx(scaled.axis_minor_length, abs=1e-5)
            assert row["solidity"] == pytest.approx(plain.solidity)


def test_a_balls_surface_is_near_the_spheres():
    ball = np.linalg.norm((np.indices((25, 49, 49)).T - [12, 24, 24]) * [2, 1, 1], axis=-1).T < 20
    mask = segwright.Volume.from_spacing(ball[None].astype(np.uint8), (2, 1, 1))
    (ours,) = measure_objects(mask, RawChannels(mask.read, ["0"]), 3)
    assert 1 < ours["surface_mm2"][0] / (4 * np.pi * 20**2) < 1.2


def test_one_table_holds_cases_of_other_channels_and_units_and_later_commands_add_to_it(cell_run, tmp_path):
    image, ids, _ = toy.stained_cells(3)
    named = toy.save_ome(
        tmp_path / "in/b.ome.tif", image[::-1], names=["DAPI", "=GFP"], PhysicalSizeX=1, PhysicalSizeY=1
    )
    plain = toy.save(tmp_path / "in/=a.png", image[1])
    empty = toy.save(tmp_path / "in/c.png", np.full(ids.shape, 60))
    for file in (named, plain, empty, named):
        segwright.predict(cell_run, file, tmp_path / "out", channels=0)
    table = rows(tmp_path / "out/objects.csv")
    half = len(table) // 2
    assert [row["case"] for row in table] == ["'=a"] * half + ["b"] * half
    for first, second in zip(table[:half], table[half:], strict=True):
        assert first["mean_0"] == second["mean_DAPI"]
        assert first["perimeter_px"] == second["perimeter_um"]
        assert (first["mean_=GFP"], first["size_um2"]) == ("", "")
    assert sum(float(row["mean_=GFP"]) > 1000 for row in table[half:]) == ids.max() // 3


def test_an_edited_table_is_not_overwritten(cell_run, tmp_path):
    file = toy.save(tmp_path / "in/a.png", toy.cells((56, 64), 0)[0])
    segwright.predict(cell_run, file, tmp_path / "out")
    (tmp_path / "out/objects.csv").write_text("case,note\na,mine\n")
    with pytest.raises(InputError, match=r"objects\.csv"):
        segwright.predict(cell_run, file, tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("block", [None, 48])
def test_a_given_spacing_reaches_the_table_and_the_mask_in_blocks_too(cell_run, tmp_path, block):
    image, _, _ = toy.stained_cells(3, (90, 100))
    file = toy.save_ome(tmp_path / "a.ome.tif", image)
    settings = {"spacing": "0.25um", "block": block}
    (path,) = segwright.predict(cell_run, file, tmp_path / "out", channels="DAPI", settings=settings)
    assert segwright.read(path).spacing == pytest.approx((2.5e-4, 2.5e-4))
    regions = measure.regionprops(tifffile.imread(path), image[0])
    table = rows(tmp_path / "out/objects.csv")
    assert len(table) > 8
    assert [float(row["size_um2"]) for row in table] == [each.area / 16 for each in regions]
    assert [float(row["mean_GFP"]) for row in table] == pytest.approx([each.intensity_mean for each in regions])
