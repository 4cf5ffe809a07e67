"""What is measured in an image that is read by box."""

import numpy as np
import pytest
import tifffile
import toy

from segwright.data.images.rules import CURRENT_RULES
from segwright.planning.cache import Cache
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.robust import measure_image
from segwright.preprocessing.tiles import array_reader, sample_tiles
from segwright.runs.job import Job
from segwright.runs.opening import open_source
from segwright.runs.preparation import prepare
from segwright.volumes.box import Box
from segwright.volumes.formats import picture


def test_a_folder_of_slices_is_not_read_again_for_each_tile(tmp_path, monkeypatch):
    image = toy.blobs((16, 96, 96), 0)[0].astype(np.uint8)
    for index, plane in enumerate(image):
        toy.save(tmp_path / f"slice{index}.png", plane)
    opened = []
    read = picture.read
    monkeypatch.setattr(picture, "read", lambda path, label: opened.append(path) or read(path, label=label))
    monkeypatch.setattr("segwright.preprocessing.image_files._MAX_HELD_VALUES", 0)
    hows = (Normalisation(),)
    measured = measure_image(ImageFiles((tmp_path,), 1, CURRENT_RULES).reader(), image.shape, hows, crop=False)
    assert measured == measure_image(array_reader(image[None]), image.shape, hows, crop=False)
    assert len(opened) < 5 * len(image)


def test_a_sample_of_tiles_takes_no_memory_for_the_others():
    tiles = sample_tiles(lambda box: np.zeros((1, *box.shape)), Box.of((10**6,) * 3), (16, 16, 16), 4)
    assert tiles.shape == (1, 4, 16, 16, 16)


@pytest.mark.parametrize("preprocessing", ["robust", "segwright"])
def test_a_volume_that_changes_between_two_runs_is_measured_again(tmp_path, preprocessing):
    image, label = toy.blobs((96, 96), 0, (1,))
    toy.save(tmp_path / "labels" / "a.tif", label)
    (tmp_path / "images").mkdir()
    job = Job.create(tmp_path, steps=1, settings=toy.TINY | {"chunks.grid": [2, 2], "preprocessing": preprocessing})
    normalised = []
    for gain in (1, 100):
        tifffile.imwrite(tmp_path / "images" / "a.tif", image.astype(np.uint16) * gain)
        prepared = prepare(open_source(job))
        source = prepared.source
        cache = Cache(tmp_path / f"cache{gain}", source.reader, prepared.planned.plan, prepared.fingerprint.data)
        normalised.append(cache.example(source.split.train[0]).image.array)
    np.testing.assert_allclose(*normalised, atol=0.01)
