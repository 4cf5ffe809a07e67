import shutil

import numpy as np
import pytest
import toy
from PIL import Image

import segwright
from segwright.errors import InputError
from segwright.predictions.suggestions import Candidate, _find_worst_part, choose


@pytest.fixture(scope="module")
def run(train_once):
    return train_once("pictures", toy.pictures, 30, toy.SMALL)


def test_suggest_names_the_doubtful_images_and_drafts_them(run, command, tmp_path):
    images = shutil.copytree(run.parent / "data/images", tmp_path / "images")
    for seed in range(4):
        image, label = toy.blobs((40, 48), 50 + seed, (1,))
        toy.save(images / f"new{seed}.png", image - 45 * label * (seed == 2))
    toy.save(images / "blank.png", np.zeros((40, 48)))
    (images / "broken.png").write_bytes(b"\x89PNG")
    result = command("suggest", run, images, "-n", 2, "-o", tmp_path / "drafts")
    assert result.out.splitlines()[1].startswith("new2")
    assert len(list((tmp_path / "drafts").glob("new*.png"))) == 2
    assert (tmp_path / "drafts/suggestions.csv").read_text("utf-8-sig").splitlines()[1].startswith("new2,")

    toy.save(tmp_path / "drafts/new2.png", np.eye(40, 48))
    rows = segwright.suggest(run, images, tmp_path / "drafts", n=99)
    assert [row["case"] for row in rows[::4]] == ["new2", "blank"]
    assert np.array_equal(Image.open(tmp_path / "drafts/new2.png"), np.eye(40, 48))


def test_suggest_points_to_a_slice_of_a_volume_and_to_a_region_of_a_large_picture(toy_run, tmp_path):
    image, label = toy.blobs((28, 24, 16), 77, (3, 7))
    (row,) = segwright.suggest(toy_run, toy.save(tmp_path / "a.nii.gz", image))
    assert label[..., row["where"]["z"][0]].any()
    doubt = np.zeros((100, 700))
    doubt[20:76, 500:660] = 0.3
    doubt[:, 10:20] = 0.5
    ((first, last),) = _find_worst_part(doubt, segwright.Volume.from_spacing(doubt[None])).values()
    assert first <= 500 < 659 <= last == first + 255


def test_a_copy_and_another_visit_come_after_other_images():
    textures = np.random.default_rng(0).normal(size=(3, 9))
    doubts = {"patient1_a": (0.5, 0), "patient1_b": (0.45, 1), "patient2_a": (0.49, 0), "patient3_a": (0.3, 2)}
    candidates = {name: Candidate(doubt, {}, textures[index]) for name, (doubt, index) in doubts.items()}
    assert choose(candidates, 3) == ["patient1_a", "patient3_a", "patient1_b"]


def test_a_learner_follows_its_strokes_as_they_are_drawn(tmp_path):
    image, label = toy.blobs((48, 48), 0)
    file = toy.save(tmp_path / "data/images/a.png", image)
    toy.describe(tmp_path / "data", labels={"background": 0, "bright": 1, "dark": 2, "ignore": 255})
    drawn = np.full((48, 48), 255)
    toy.save(tmp_path / "data/scribbles/a.png", drawn)
    learner = segwright.Learner(tmp_path / "data", settings=toy.SMALL)
    with pytest.raises(InputError, match="nothing is drawn"):
        learner.train(0.1)

    drawn[::3][label[::3] == 0] = 0
    for value, shown, begins_anew in ((1, 1, True), (2, 2, True), (2, 0, False)):
        drawn[::3][label[::3] == value] = shown
        drawn[0, 0] = 2 if value == 2 else 0
        toy.save(tmp_path / "data/scribbles/a.png", drawn)
        model = learner.train(0)
        assert (learner.steps == 1) == begins_anew
        goal = learner.steps + 50
        while learner.steps < goal:
            model = learner.train(0.3)
        assert np.mean(np.asarray(model.predict(file))[label == value] == shown) > 0.8
    assert np.array_equal(segwright.load(learner.save(tmp_path / "m.safetensors")).predict(file), model.predict(file))
