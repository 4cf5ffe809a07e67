import json

import numpy as np
import pytest
import scipy
import toy

import segwright
from segwright.data.labels.scheme import build_scheme
from segwright.errors import Faults, InputError
from segwright.runs.opening import open_data
from segwright.volumes.resampling import Resize

SHAPE = (64, 72)


def strokes(seed, undrawn, background, values=(1, 2), shape=SHAPE):
    """An image, its dense label, and a line through each ball within a frame of background."""
    image, label = toy.blobs(shape, seed, values)
    drawn = np.full(shape, undrawn)
    drawn[3:-3, [3, -4]] = drawn[[3, -4], 3:-3] = background
    drawn[(label != 0) & (drawn == background)] = undrawn
    for value in values:
        row = int(np.argwhere(label == value)[:, 0].mean())
        drawn[row][label[row] == value] = value
    return image, label, drawn


def write(root, undrawn, background, values=(1, 2), *, dense=False, count=4):
    for seed in range(count):
        image, label, drawn = strokes(seed, undrawn, background, values)
        toy.save(root / f"images/c{seed}.png", image)
        toy.save(root / f"scribbles/c{seed}.png", drawn)
        if dense:
            toy.save(root / f"labels/c{seed}.png", label)
    return root


def read(root, name="c0", **settings):
    faults = Faults()
    opened = open_data([root], settings, faults)
    faults.refuse()
    return opened.reader.task, opened.reader.read(opened.dataset.cases[name])[1].array[0]


@pytest.mark.parametrize(
    ("undrawn", "background", "values"), [(4, 0, (1, 2)), (255, 0, (7,)), (0, 1, (2, 3)), (0, 2, (1,))]
)
def test_the_commonest_value_is_undrawn_and_the_outermost_is_background(tmp_path, undrawn, background, values):
    write(tmp_path, undrawn, background, values)
    drawn = strokes(0, undrawn, background, values)[2]
    task, label = read(tmp_path)
    assert task == "semantic"
    assert np.array_equal(label, np.select([drawn == undrawn, drawn == background], [-1, 0], drawn))
    checked = segwright.check(tmp_path)
    assert (checked["faults"], len(checked["warnings"])) == ([], undrawn == 0)
    assert f"{undrawn} is undrawn, and the background is drawn as {background}" in " ".join(checked["notes"])


def test_an_unclear_background_is_refused_until_it_is_named(tmp_path):
    for seed in range(3):
        drawn = np.zeros(SHAPE)
        drawn[20, 5:60] = 1
        drawn[40, 5:60] = 2
        toy.save(tmp_path / f"images/c{seed}.png", toy.blobs(SHAPE, seed)[0])
        toy.save(tmp_path / f"scribbles/c{seed}.png", drawn)
    with pytest.raises(InputError, match="holds 1, 2, and it is unclear"):
        read(tmp_path)
    toy.describe(tmp_path, labels={"Background": 2, "cell": 1})
    assert read(tmp_path)[1][[0, 20, 40], 10].tolist() == [-1, 1, 0]
    toy.describe(tmp_path, labels={"liver": 2, "spleen": 1})
    with pytest.raises(InputError, match="draw some background"):
        read(tmp_path)


def test_files_that_disagree_on_undrawn_are_refused(tmp_path):
    write(tmp_path, 4, 0)
    toy.save(tmp_path / "scribbles/c1.png", strokes(1, 255, 0)[2])
    with pytest.raises(InputError, match=r"c1\.png: 4 fills 0%"):
        read(tmp_path)


def test_a_declared_undrawn_value_need_not_fill_most(tmp_path):
    write(tmp_path, 255, 0)
    toy.save(tmp_path / "scribbles/c0.png", strokes(0, 255, 0)[1])
    toy.describe(tmp_path, labels={"background": 0, "a": 1, "b": 2, "ignore": 255})
    assert np.array_equal(read(tmp_path)[1], strokes(0, 255, 0)[1])


def test_drawn_slices_are_whole_and_the_others_undrawn(tmp_path):
    for seed in range(3):
        image, label = toy.blobs((48, 48, 20), seed, (5,))
        toy.save(tmp_path / f"images/c{seed}.nii.gz", image)
        middle = int(np.argwhere(label)[:, 2].mean())
        toy.save(
            tmp_path / f"scribbles/c{seed}.nii.gz",
            (label * np.isin(range(20), [middle - 2, middle, middle + 1])).astype("u1"),
        )
    ours = read(tmp_path, "c2")[1]
    assert np.array_equal(ours[..., [middle - 2, middle, middle + 1]], label[..., [middle - 2, middle, middle + 1]])
    assert (np.delete(ours, [middle - 2, middle, middle + 1], 2) == -1).all()


def test_some_outlined_objects_get_a_rim_of_background_and_no_more(tmp_path):
    for seed in range(4):
        image, ids = toy.cells((80, 80), seed, 20)
        toy.save(tmp_path / f"images/c{seed}.png", image)
        toy.save(tmp_path / f"scribbles/c{seed}.png", ids * (ids <= 8))
    task, ours = read(tmp_path, "c3")
    assert task == "instances"
    assert np.array_equal(ours > 0, (ids > 0) & (ids <= 8))
    assert np.mean(ours[ids > 8] == -1) > 0.8
    assert np.mean(ours == 0) > 0.05


def test_with_both_folders_a_setting_picks_the_scribbles_and_scores_them_on_the_labels(tmp_path):
    data = write(tmp_path / "data", 4, 0, dense=True, count=5)
    assert read(data)[1].min() == 0
    segwright.train(data, tmp_path / "run", steps=60, settings=toy.SMALL | {"scribbles": True}, quiet=True)
    scores = json.loads((tmp_path / "run/validation.json").read_text())
    assert "drawn_share" not in scores
    assert scores["mean"]["dice"] == pytest.approx(segwright.evaluate(tmp_path / "run", data)["mean"]["dice"])
    assert scores["mean"]["dice"] > 0.7
    assert "gated_crf" in (tmp_path / "run/log.jsonl").read_text()


def test_dense_labels_with_other_values_are_refused(tmp_path):
    write(tmp_path, 0, 1, (2, 3))
    for seed in range(4):
        toy.save(tmp_path / f"labels/c{seed}.png", toy.blobs(SHAPE, seed)[1])
    with pytest.raises(InputError, match="one value in both"):
        read(tmp_path, scribbles=True)


def test_a_blank_file_and_a_missing_one_are_unlabelled_images(tmp_path):
    write(tmp_path, 4, 0)
    (tmp_path / "scribbles/c1.png").unlink()
    toy.save(tmp_path / "scribbles/c2.png", np.full(SHAPE, 4))
    summary = segwright.check(tmp_path)["summary"]
    assert (summary["cases"], summary["unlabelled"]) == (2, 2)


def test_thin_strokes_survive_a_coarser_grid(tmp_path):
    write(tmp_path, 4, 0)
    opened = open_data([tmp_path], {}, Faults())
    mask = opened.reader.read_mask(opened.dataset.cases["c0"])
    scheme = build_scheme({0, 1, 2}, opened.dataset.description)
    resize = Resize(SHAPE, (16, 18))
    coarse, _ = opened.reader.labels.encode_mask(mask, scheme, lambda each, how: resize.resample(each.array[0], how))
    for value in (0, 1, 2):
        assert 0.7 < 4 * np.sum(coarse == value) / np.sum(mask.array == value) < 2.5


@pytest.mark.parametrize("undrawn", [255, 65535])
def test_a_file_with_background_alone_stays_undrawn_elsewhere(tmp_path, undrawn):
    for seed in range(3):
        image, _, drawn = strokes(seed, undrawn, 0, (1,))
        toy.save(tmp_path / f"images/c{seed}.png", image)
        drawn[(drawn == 1) & (seed == 0)] = undrawn
        segwright.Volume.from_spacing(drawn[None].astype(np.uint16)).save(tmp_path / f"scribbles/c{seed}.png")
    assert set(np.unique(read(tmp_path)[1])) == {-1, 0}


def test_dense_labels_train_beside_the_scribbles_of_other_cases(tmp_path):
    write(tmp_path, 0, 1, (2, 3))
    (tmp_path / "labels").mkdir()
    assert read(tmp_path)[1].min() == -1
    dense = strokes(0, 0, 1, (2, 3))[1]
    toy.save(tmp_path / "labels/c0.png", dense)
    assert np.array_equal(read(tmp_path)[1], dense)
    assert read(tmp_path, "c1")[1].min() == read(tmp_path, scribbles=True)[1].min() == -1


def test_dabs_are_not_taken_for_whole_regions_unless_that_is_declared(tmp_path):
    for seed in range(3):
        image, label = toy.blobs(SHAPE, seed, (1,))
        toy.save(tmp_path / f"images/c{seed}.png", image)
        toy.save(tmp_path / f"scribbles/c{seed}.png", scipy.ndimage.binary_erosion(label, iterations=4))
    with pytest.raises(InputError, match="unclear what the background is"):
        read(tmp_path)
    toy.describe(tmp_path, whole="regions")
    assert set(np.unique(read(tmp_path)[1])) == {-1, 0, 1}


def test_a_ring_round_another_class_is_no_background(tmp_path):
    radius = np.hypot(*(np.indices(SHAPE) - 32))
    for seed in range(3):
        toy.save(tmp_path / f"images/c{seed}.png", toy.blobs(SHAPE, seed)[0])
        toy.save(tmp_path / f"scribbles/c{seed}.png", (np.abs(radius - 10) < 0.6) + 2 * (np.abs(radius - 5) < 0.6))
    with pytest.raises(InputError, match="unclear"):
        read(tmp_path)


def test_a_name_that_a_tool_made_up_may_stand_for_background(tmp_path):
    write(tmp_path, 0, 1, (2, 3))
    toy.describe(tmp_path, labels={"Label 1": 1, "Label 2": 2, "Label 3": 3})
    assert set(np.unique(read(tmp_path)[1])) == {-1, 0, 2, 3}
