import io

import numpy as np
import pytest
import torch
import toy
from PIL import Image
from planning.test_planner import measured, plan_for

from segwright import Volume
from segwright.inference.preprocessor import LoadedImage, PlanPreprocessor
from segwright.interop.exports.normalising import Normalise
from segwright.planning.settings import flatten_plan
from segwright.preprocessing import pipeline
from segwright.preprocessing.normalisation import Normalisation
from segwright.preprocessing.robust import measure_image
from segwright.preprocessing.tiles import array_reader

PLAIN = Normalisation(despeckle=True)
NUCLEI = toy.cells((96, 112), 0)[0][None].astype(np.float32)
VOLUME = toy.blobs((20, 40, 36), 0)[0][None]


def preprocess(image, plan, data, name):
    return pipeline.preprocess(image, plan.grids(image, data, name), plan, name)


def rng():
    return np.random.default_rng(0)


def tissue():
    """Pink, with dark nuclei."""
    return (np.array([300, 240, 280])[:, None, None] - NUCLEI * np.array([1.1, 1.2, 0.8])[:, None, None]).round()


def seen(image, how=PLAIN):
    """What the network gets."""
    hows = [how] * len(image)
    found = measure_image(array_reader(image), image.shape[1:], hows, crop=True)
    return found.normalise(image[:, *found.crop.slices], hows).numpy()


def padded(image, value, widths=(13, 40)):
    return np.pad(image, [(0, 0), *[widths] * (image.ndim - 1)], constant_values=value)


def outside_circle(image):
    y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in image.shape[-2:]), indexing="ij")
    return y**2 + x**2 > 1


@pytest.mark.parametrize("image", [NUCLEI, tissue(), VOLUME], ids=["grey", "colour", "volume"])
@pytest.mark.parametrize(
    "change",
    [
        lambda image: padded(image, 0),
        lambda image: padded(image, 0, (0, 1)),
        lambda image: padded(image, 65535, (100, 3)),
        lambda image: padded(padded(image, 255), -3024, (2, 0)),
        lambda image: image * 257,
        lambda image: image * 16 + 100,
        lambda image: image / 255,
    ],
)
def test_borders_and_bit_depth_change_nothing(image, change):
    np.testing.assert_allclose(seen(change(image)), seen(image), atol=2e-3)


@pytest.mark.parametrize("value", [65535, 0])
@pytest.mark.parametrize("places", [np.s_[0, 0], np.s_[5:90:9, 7:100:11], np.s_[:, 50]], ids=["corner", "many", "line"])
def test_hot_and_dead_pixels_are_repaired(places, value):
    image = NUCLEI + 1000
    image[0][places] = value
    change = np.abs(seen(image) - seen(NUCLEI))
    assert np.percentile(change, 98) < 0.03
    assert change.max() < 3


def test_a_hot_pixel_does_not_keep_a_border():
    image = padded(NUCLEI, 0)
    image[0, 3, 50] = 65535
    np.testing.assert_array_equal(seen(image), seen(NUCLEI))


def test_a_saturated_spot_leaves_the_rest_as_it_was():
    image = toy.cells((128, 128), 0, count=60)[0][None].astype(np.float32)
    spotted = image.copy()
    spotted[0, 40:52, 40:52] = 65535
    assert np.abs(seen(spotted) - seen(image))[spotted == image].max() < 0.1


@pytest.mark.parametrize("quality", [None, 85])
def test_noisy_glass_is_cut_off(quality):
    image = rng().normal(245, 3, (3, 400, 330)).clip(0, 255)
    image[:, 101:197, 50:162] = tissue() - 40
    if quality:
        file = io.BytesIO()
        Image.fromarray(np.moveaxis(image.clip(0, 255), 0, -1).astype(np.uint8)).save(file, "JPEG", quality=quality)
        image = np.moveaxis(np.array(Image.open(file)), -1, 0)
    assert measure_image(array_reader(image), (400, 330), [PLAIN] * 3, crop=True).content == ((101, 50), (197, 162))


def test_dark_tissue_beside_glass_is_no_border():
    image = rng().normal(245, 2, (3, 96, 336))
    image[..., :112] = tissue() * 0.2
    image[..., -112:] = tissue() * 0.7
    assert seen(image).shape == image.shape


def test_glass_of_any_shape_leaves_the_tissue_as_it_was():
    image = np.kron(rng().normal(120, 20, (3, 32, 32)), np.ones((1, 8, 8)))
    is_glass = outside_circle(image)
    on_glass = np.where(is_glass, rng().normal(245, 3, image.shape), image)
    hows = [Normalisation(glass=True)] * 3
    clean, other = (measure_image(array_reader(x), x.shape[1:], hows, crop=False).levels[1] for x in (image, on_glass))
    assert seen(on_glass, hows[0]).max() <= 3
    assert other.shift == pytest.approx(clean.shift, abs=0.1 * clean.scale)
    assert other.scale == pytest.approx(clean.scale, rel=0.1)


@pytest.mark.parametrize("side", [6, 60])
def test_an_object_on_a_noisy_ground_is_not_cropped_to(side):
    image = rng().normal(10, 2, (1, 100, 100))
    image[:, 20 : 20 + side, 30 : 30 + side] += 100
    assert seen(image).shape == image.shape


def test_more_dark_ground_leaves_the_objects_as_bright():
    image = rng().normal(60, 4, (1, 384, 448))
    image[:, 96:192, 128:240] = bright = NUCLEI + 5 * (NUCLEI - 60) * (NUCLEI > 80)
    assert seen(image).max() == pytest.approx(seen(bright).max(), rel=0.15)


@pytest.mark.parametrize(("image", "value"), [(NUCLEI, -2000), (NUCLEI, 65535), (tissue(), 0), (VOLUME, -3024)])
def test_padding_round_a_circle_becomes_ordinary(image, value):
    how = Normalisation(glass=len(image) == 3)
    result, clean = seen(np.where(outside_circle(image), value, image), how), seen(image, how)
    assert np.abs(result).max() < 1.2 * np.abs(clean).max()
    assert np.ptp(result) > 0.8 * np.ptp(clean)


@pytest.mark.parametrize(
    ("region", "value"),
    [(np.s_[:, 50:53], 700), (np.s_[86:92, 60:100], 700), (np.s_[:30, :30], 0), (outside_circle(NUCLEI), 0)],
    ids=["columns", "scale bar", "missing tile", "field stop"],
)
def test_a_region_of_one_extreme_value_becomes_ground(region, value):
    image, expected = NUCLEI[0] + 400, NUCLEI[0] + 400
    image[region], expected[region] = value, 460
    np.testing.assert_allclose(seen(image[None]), seen(expected[None]), atol=0.3)


def test_a_scale_bar_does_not_keep_its_strip():
    image = padded(NUCLEI, 0, (0, 30))
    image[0, 105:111, 60:100] = 255
    np.testing.assert_array_equal(seen(image), seen(NUCLEI))


def test_a_ground_of_zeros_and_saturated_objects_are_no_padding():
    for image in (np.where(NUCLEI > 90, NUCLEI, 0), np.minimum(NUCLEI, 130)):
        assert not measure_image(array_reader(image), image.shape[1:], [PLAIN], crop=True).paddings


def test_an_empty_image_looks_like_a_flat_ground_and_not_like_its_objects():
    how = Normalisation(masked=True)
    discs = 200.0 * (toy.cells((96, 112), 0)[1][None] > 0)
    assert set(np.unique(seen(discs, how))) == {-4, 0}
    assert set(np.unique(seen(0 * discs, how))) == {-4}


def test_labelled_objects_of_one_value_are_not_repaired_away():
    image, label = toy.blobs((64, 64), 0)
    image[label == 1] = 400
    image[label == 2] -= 100
    assert not plan_for(measured([(image, label)])).normalisation[0].despeckle


@pytest.mark.parametrize("brightness", [8, 100, 10000])
def test_a_tiny_bright_target_stands_out(brightness):
    image = rng().normal(size=(1, 96, 96, 96)).astype(np.float32)
    label = np.zeros(image.shape[1:], np.uint8)
    label[40:43, 50:53, 60:63] = 1
    image[0] += float(brightness) * label
    found = measured([(image[0], label)])
    values, _ = preprocess(Volume.from_spacing(image), plan_for(found, target_spacing=1), found.data, "")
    assert values[0][label == 1].min() > values[0][label == 0].max()
    assert values.max() < 50


def test_labelled_single_pixels_are_not_taken_for_hot_ones():
    label = (rng().random((64, 64)) < 0.003).astype(np.uint8)
    image = rng().normal(100, 3, label.shape) + 500.0 * label
    assert not plan_for(measured([(image, label)])).normalisation[0].despeckle
    blobs, balls = toy.blobs((64, 64), 0)
    assert plan_for(measured([(blobs + 65535.0 * label, balls)])).normalisation[0].despeckle


def test_a_cts_padding_is_air():
    body, label = (np.pad(array, [(0, 0), (14, 14), (14, 14)]) for array in toy.blobs((12, 24, 24), 0))
    image = np.where(body == 0, -1024, np.where(label == 1, -950, body))
    found = measured([(image, label)], channel_names=("CT",))
    plan = plan_for(found)
    scans = image, np.where(outside_circle(image), -3024, image)
    clean, with_padding = (preprocess(Volume.from_spacing(scan[None]), plan, found.data, "")[0] for scan in scans)
    assert clean.shape == (1, 12, 24, 24)
    assert torch.equal(clean, with_padding)


@pytest.mark.parametrize(
    ("change", "is_named"),
    [
        (lambda scan: np.where(outside_circle(scan), -3024, scan), False),
        (lambda scan: np.pad(scan, 30), False),
        (lambda scan: scan + 1024, True),
    ],
)
def test_a_ct_is_named_for_its_scale_and_not_for_its_padding(caplog, change, is_named):
    body, label = (np.pad(array, [(0, 0), (14, 14), (14, 14)]) for array in toy.blobs((12, 24, 24), 0))
    image = np.where(body == 0, rng().normal(-1000, 8, body.shape), body)
    found = measured([(image, label)], channel_names=("CT",))
    PlanPreprocessor(plan_for(found), found.data).preprocess(
        LoadedImage(Volume.from_spacing(change(image)[None]), "scan")
    )
    assert ["intensities" in message for message in caplog.messages] == [True] * is_named


@pytest.mark.parametrize(
    ("image_side", "label_side", "crops"), [(40, 20, True), (40, 40, False), (20, 40, False), (3, 1, False)]
)
def test_a_flat_ground_stays_if_the_labels_need_it(image_side, label_side, crops):
    image, label = np.zeros((2, 64, 64))
    image[10 : 10 + image_side, 10 : 10 + image_side] = rng().normal(100, 5, (image_side, image_side))
    label[10 : 10 + label_side, 10 : 10 + label_side] = 1
    assert plan_for(measured([(image, label.astype(np.uint8))])).crop == crops


def test_spoilt_training_images_get_the_same_plan():
    pairs = [toy.blobs((48, 56), seed) for seed in range(4)]
    spoilt = [(np.pad(image, (0, 70)) * 257, np.pad(label, (0, 70))) for image, label in pairs]
    spoilt[0][0][5, 5] = 1e7
    clean, other = (flatten_plan(plan_for(measured(each))) for each in (pairs, spoilt))
    for key in ("crop", "normalisation", "target_spacing", "patch", "augmentation.mirror_axes"):
        assert clean[key] == other[key]


def test_a_stored_plan_keeps_the_plain_z_score():
    image, label = toy.blobs((32, 32), 0)
    image[3, 3] = 65535
    found = measured([(image, label)])
    plan = plan_for(found, crop=False, normalisation=[{}], target_spacing=1)
    values, _ = preprocess(Volume.from_spacing(image[None]), plan, found.data, "")
    np.testing.assert_allclose(values[0], (image - image.mean()) / image.std(), atol=1e-4)


@pytest.mark.parametrize("masked", [False, True])
def test_a_packages_normalisation_is_near_the_predictors(masked):
    image = toy.cells((96, 96), 0, count=6)[0][None].astype(np.float32)
    image = np.where(outside_circle(image) & masked, 0, 8 * np.maximum(image - 70, 0) + image)
    image[0, 50, 50] = 65535
    how = Normalisation(despeckle=True, masked=masked)
    hows = [how]
    ours = measure_image(array_reader(image), image.shape[1:], hows, crop=False).normalise(image, hows)
    np.testing.assert_allclose(Normalise(hows, "robust")(torch.from_numpy(image)[None])[0], ours, rtol=0.1, atol=0.1)
