"""Trained models on images with borders, hot pixels and other bit depths, whole and in blocks."""

import numpy as np
import pytest
import toy
from PIL import Image

import segwright
from segwright import Volume
from segwright.volumes.reading import read_label

PADS = [(0, 0), (31, 9), (0, 50)]


def spoilt(image):
    """As 16 bits, with a hot pixel and a black border."""
    wide = image.astype(np.uint16) * 16
    wide[..., 2, 3] = 65535
    return np.pad(wide, PADS[-image.ndim :])


def predicted(run, image):
    return segwright.load(run).predict(Volume.from_spacing(image[None]))


def test_objects_keep_their_places(cell_run, caplog):
    image, _ = toy.cells((56, 64), 20)
    clean = np.pad(predicted(cell_run, image).array, PADS)
    assert toy.dice(predicted(cell_run, spoilt(image)).array > 0, clean > 0) > 0.995
    assert not caplog.text


def test_a_count_and_its_density_stay(count_run):
    image, _ = toy.dots((48, 56), 20, 9)
    clean, other = predicted(count_run, image), predicted(count_run, spoilt(image))
    assert other["count"] == pytest.approx(clean["count"], abs=0.1)
    np.testing.assert_allclose(other["density"].array, np.pad(clean["density"].array, PADS), atol=0.01)


def test_boxes_move_with_the_image(detect_run):
    image, _ = toy.boxes((56, 64), 20)
    clean, other = (predicted(detect_run, each)["boxes"][0] for each in (image, spoilt(image)))
    assert (other["y0"], other["x1"]) == pytest.approx((clean["y0"] + 31, clean["x1"]), abs=0.2)


def test_a_class_stays(classify_run):
    image = toy.blobs((24, 28), 50, (1,))[0].astype(np.uint8)
    clean, other = predicted(classify_run, image), predicted(classify_run, spoilt(image))
    assert other["probabilities"] == pytest.approx(clean["probabilities"], abs=0.02)


def test_blocks_leave_the_border_empty_and_agree_with_the_whole(neuron_run, tmp_path):
    image = spoilt(toy.neurons((16, 30, 40), 1, count=12)[0])
    Volume.from_spacing(image[None]).save(tmp_path / "a.h5")
    whole = segwright.load(neuron_run).predict(tmp_path / "a.h5", tta="none").array[0]
    settings = {"block": [16, 64, 64]}
    (path,) = segwright.predict(neuron_run, tmp_path / "a.h5", tmp_path / "out", tta="none", settings=settings)
    np.testing.assert_array_equal(read_label(path).array[0] > 0, whole > 0)
    assert whole[image > 0].all()
    assert not whole[image == 0].any()


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda image: image, None),
        (spoilt, None),
        (lambda image: 255 - image, "inverted"),
        (lambda image: image.repeat(2, 0).repeat(2, 1), "times as large"),
        (lambda image: image[::2, ::2], "about 0.4"),
    ],
)
def test_a_folder_gets_one_true_warning(cell_run, tmp_path, caplog, change, word):
    for index in range(4):
        Image.fromarray(change(toy.cells((56, 64), 20 + index)[0])).save(tmp_path / f"{index}.png")
    segwright.predict(cell_run, tmp_path, tmp_path / "out", tta="none", quiet=True)
    assert [word in message and "3.png" in message for message in caplog.messages] == [True] * bool(word)


def test_blocks_warn_as_the_whole_does(cell_run, tmp_path, caplog):
    Volume.from_spacing(255 - toy.cells((56, 64), 20)[0][None]).save(tmp_path / "a.tif")
    for name, settings in (("whole", {}), ("blocks", {"block": 64})):
        segwright.predict(cell_run, tmp_path / "a.tif", tmp_path / name, tta="none", settings=settings, quiet=True)
    whole, blocks = caplog.messages
    assert whole == blocks
    assert "inverted" in whole
