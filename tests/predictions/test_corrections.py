"""Correcting masks between predictions and scores, and giving a model its channels in other ways."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import segwright
from segwright import InputError
from segwright.storage.origins import last_origin

KINDS = Path(__file__).parents[1] / "samples/kinds-1"
PICTURES = KINDS / "pictures"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(model, inputs=PICTURES / "images", **options):
    return segwright.predict(KINDS / model, inputs, "out", tta="none", quiet=True, **options)


def correct(mask):
    values = np.array(Image.open(mask))
    values[0, 0] = not values[0, 0]
    Image.fromarray(values).save(mask)
    return mask.read_bytes()


def test_a_corrected_mask_is_kept_and_its_score_is_not_called_the_models(caplog):
    masks = predict("methods", overlays=True)
    assert "edited" not in segwright.evaluate("out", PICTURES)
    corrected = correct(masks[0])
    assert predict("methods") == masks
    with pytest.raises(InputError, match="edited"):
        predict("grown")
    earlier = last_origin(masks[1]).model
    assert predict("grown", overwrite=True) == masks
    assert masks[0].read_bytes() == corrected
    assert last_origin(masks[1]).model != earlier
    assert f"kept and not predicted again: {masks[0]}" in caplog.text
    assert "results overlays/case0.png were not replaced" in caplog.text
    scores = segwright.evaluate("out", PICTURES)
    assert scores["edited"] == ["case0"]
    assert scores["caveats"][0].startswith(f"1 of {len(masks)} masks were edited after prediction")


def test_a_corrected_mask_does_not_stand_for_another_input():
    shutil.copytree(PICTURES / "images", "new")
    correct(predict("methods", "new")[0])
    shutil.copy("new/case1.png", "new/case0.png")
    with pytest.raises(InputError, match="was edited"):
        predict("methods", "new", overwrite=True)


def test_a_prediction_that_lost_its_voxel_size_takes_that_of_the_others():
    mask = np.pad(np.ones((4, 4), np.uint8), 4)
    for folder in ("out", "truth"):
        Path(folder).mkdir()
        tifffile.imwrite(f"{folder}/a.tif", mask)
    tifffile.imwrite("truth/b.tif", mask)
    segwright.Volume.from_spacing(mask[None], (0.5, 0.5)).save("out/b.tif")
    scores = segwright.evaluate("out", "truth")
    assert scores["cases"]["a"] == scores["cases"]["b"]


def test_the_frames_of_a_movie_are_not_scored_as_classes():
    frames = np.pad(np.ones((4, 4, 2, 5), np.uint8), [(2, 2)] * 3 + [(0, 0)])
    for name in ("a.nii", "b.nii"):
        nibabel.save(nibabel.Nifti1Image(frames, np.eye(4)), name)
    with pytest.raises(InputError, match="fourth axis seems to be time"):
        segwright.evaluate("a.nii", "b.nii")


def test_a_model_from_a_table_takes_its_channels_by_their_files_names():
    rows = ["image_0,image_1,label"]
    for case in range(3):
        noise = np.random.default_rng(case).random((2, 12, 12, 12), np.float32)
        files = {"T1c": noise[0], "FLAIR": noise[1], "seg": (noise[0] > 0.5).astype(np.uint8)}
        for name, values in files.items():
            Path(f"d/G{case}").mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), f"d/G{case}/{name}.nii")
        rows.append(",".join(f"G{case}/{name}.nii" for name in files))
    Path("d/list.csv").write_text("\n".join(rows))
    model = segwright.train("d/list.csv", "run", steps=1, quiet=True)
    paths = ["d/G0/T1c.nii", "d/G0/FLAIR.nii"]
    images = [nibabel.load(path) for path in paths]
    unnamed = [segwright.read(path) for path in paths]
    right = model.details(paths, tta="none").probabilities.array
    for given in (paths[::-1], images, images[::-1], unnamed):
        assert np.array_equal(model.details(given, tta="none").probabilities.array, right)
    assert not np.array_equal(model.details(unnamed[::-1], tta="none").probabilities.array, right)
    segwright.predict("run", "d/G0", "out", tta="none", probabilities=True, quiet=True)
    assert np.allclose(segwright.read("out/probabilities/G0.nii").array, right, atol=1e-3)
