"""A model reads its inputs by the rules that it was trained with."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import toy

import segwright
from segwright import InputError, Volume
from segwright.inference.preprocessor import PlanPreprocessor

STORED_RUN = Path(__file__).parents[1] / "samples" / "format-1" / "run"
MASK = np.zeros((12, 32, 32), np.uint8)
MASK[3:9, 8:20, 10:24] = 1
NOISE = np.random.default_rng(0).integers(0, 20, (2, *MASK.shape))
STAINS = {"DAPI": 20 + 60 * MASK + NOISE[0], "GFP": 1100 - 60 * MASK.astype(int) + NOISE[1]}


def stained(path, stains, names=None, axes="CZYX"):
    path.parent.mkdir(parents=True, exist_ok=True)
    array = np.stack([STAINS[stain] for stain in stains]).astype(np.uint16)
    tifffile.imwrite(path, array, metadata={"axes": axes, "Channel": {"Name": names or stains}})
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = tmp_path_factory.mktemp("stains") / "data"
    for case, stains in {"a": ["DAPI", "GFP"], "b": ["GFP", "DAPI"]}.items():
        stained(data / f"images/{case}.ome.tif", stains)
        Volume.from_spacing(MASK[None]).save(data / f"labels/{case}.tif")
    segwright.train(data, data.parent / "run", steps=2, settings=toy.TINY, quiet=True)
    return data.parent / "run"


@pytest.mark.parametrize("settings", [{}, {"block": [8, 16, 32]}], ids=["whole", "in blocks"])
def test_channels_in_another_order_give_the_same_probabilities(run, tmp_path, settings):
    stained(tmp_path / "new/same.ome.tif", ["DAPI", "GFP"])
    stained(tmp_path / "new/swapped.ome.tif", ["GFP", "DAPI"])
    stained(tmp_path / "new/unnamed.ome.tif", ["GFP", "DAPI"], ["C1", "C2"])
    segwright.predict(run, tmp_path / "new", tmp_path / "out", tta="none", probabilities=True, settings=settings)
    same, swapped, unnamed = (segwright.read(p).array for p in sorted((tmp_path / "out/probabilities").glob("*.tif")))
    np.testing.assert_array_equal(swapped, same)
    assert not np.array_equal(unnamed, same)


@pytest.mark.parametrize("settings", [{}, {"block": [8, 16, 32]}], ids=["whole", "in blocks"])
def test_other_channels_and_movies_are_refused(run, tmp_path, settings):
    other = stained(tmp_path / "other.ome.tif", ["DAPI", "GFP"], ["DAPI", "RFP"])
    with pytest.raises(InputError, match=r"DAPI, RFP, but the training images have DAPI, GFP"):
        segwright.predict(run, other, tmp_path / "out", settings=settings)
    movie = stained(tmp_path / "movie.ome.tif", ["DAPI", "GFP"], axes="CTYX")
    with pytest.raises(InputError, match="time points"):
        segwright.predict(run, movie, tmp_path / "out", settings=settings)


def test_a_volume_keeps_its_channels_names(run, tmp_path):
    model = segwright.load(run)
    same = model.details(stained(tmp_path / "a.ome.tif", ["DAPI", "GFP"]), tta="none")
    swapped = model.details(segwright.read(stained(tmp_path / "b.ome.tif", ["GFP", "DAPI"])), tta="none")
    np.testing.assert_array_equal(swapped.probabilities.array, same.probabilities.array)


def test_a_model_with_a_stored_ones_rules_takes_a_movie_for_a_stack(run, tmp_path):
    model = segwright.load(run)
    rules = segwright.load(STORED_RUN).preprocessor.reading
    data = model.preprocessor.data.model_copy(update={"reading": rules})
    model = replace(model, preprocessor=PlanPreprocessor(model.preprocessor.plan, data))
    stack = model.details(stained(tmp_path / "a.ome.tif", ["DAPI", "GFP"]), tta="none")
    movie = model.details(stained(tmp_path / "b.ome.tif", ["DAPI", "GFP"], ["GFP", "DAPI"], "CTYX"), tta="none")
    np.testing.assert_array_equal(movie.probabilities.array, stack.probabilities.array)


def test_one_channel_of_another_name_takes_the_place_that_is_left(run, tmp_path, caplog):
    model = segwright.load(run)
    same = stained(tmp_path / "same.ome.tif", ["DAPI", "GFP"])
    renamed = stained(tmp_path / "renamed.ome.tif", ["GFP", "DAPI"], ["GFP", "Hoechst"])
    ours, theirs = (model.details(path, tta="none").probabilities.array for path in (same, renamed))
    np.testing.assert_array_equal(ours, theirs)
    assert "names its channel Hoechst, and the training images name theirs DAPI" in caplog.text
