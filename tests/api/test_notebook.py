"""Images in memory and loaded models, in place of paths."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import toy

import segwright
from segwright import InputError


@pytest.fixture(scope="module")
def model(toy_run):
    return segwright.load(toy_run)


def test_arrays_train_resume_predict_and_are_scored(tmp_path):
    grey, labels = zip(*(toy.blobs((32, 40), seed, (1,)) for seed in range(5)), strict=True)
    images = [np.stack([image, 200 - image, image / 2], -1).astype(np.uint8) for image in grey]
    masks = [label > 0 for label in labels]
    segwright.train(images, tmp_path / "run", labels=masks, steps=np.int64(20), settings=toy.BARE, quiet=True)
    model = segwright.train(
        list(zip(images, masks, strict=True)), tmp_path / "run", steps=40, settings=toy.BARE, quiet=True
    )
    results = segwright.predict(model, images)
    assert np.asarray(results[0]).shape == (32, 40)
    np.testing.assert_array_equal(model.predict(torch.from_numpy(images[0]).permute(2, 0, 1)), results[0])
    scores = segwright.evaluate(results, masks)
    assert scores["mean"]["dice"] > 0.7
    ((name, case),) = segwright.evaluate(model, masks)["cases"].items()
    assert case["classes"] == scores["cases"][name]["classes"]
    (path,) = segwright.predict(model, {"mine": images[0]}, tmp_path / "out")
    np.testing.assert_array_equal(segwright.read(path), results[0])
    assert path.stem == "mine"


@pytest.mark.parametrize("library", ["nibabel", "SimpleITK"])
def test_a_result_converts_back_and_a_bare_label_lies_as_its_images_array(model, toy_data, library):
    paths = [toy_data / kind / "case0.nii.gz" for kind in ("images", "labels")]
    image, label = map(nib.load if library == "nibabel" else sitk.ReadImage, paths)
    (result,) = segwright.predict(model, [image])
    expected = segwright.evaluate(model.predict(paths[0]), paths[1])["mean"]
    if library == "nibabel":
        back, array = result.to_nibabel(), np.asarray(label.dataobj)
        np.testing.assert_allclose(back.affine, image.affine)
    else:
        back, array = result.to_simpleitk(), sitk.GetArrayFromImage(label)
        assert back.IsSameImageGeometryAs(image)
    assert segwright.evaluate([back], [label])["mean"] == segwright.evaluate([back], [array])["mean"] == expected
    assert segwright.evaluate([result], [array])["mean"] == expected
    assert np.asarray(result).shape == array.shape
    checked = segwright.check([image], labels=[array])
    assert (checked["faults"], checked["warnings"]) == ([], [])


def test_a_bare_array_is_refused_where_its_orientation_matters(model, toy_data):
    with pytest.raises(InputError, match="no axis order"):
        segwright.predict(model, [np.zeros((28, 24, 16))])
    with pytest.raises(InputError, match="unclear how it lies"):
        segwright.evaluate({"case0": np.zeros((28, 24, 16))}, toy_data)


def test_a_loaded_model_goes_wherever_its_path_does(toy_run, toy_data, tmp_path):
    run = shutil.copytree(toy_run, tmp_path / "run")
    best = segwright.load(run, checkpoint="best")
    exported = segwright.load(segwright.export(best, tmp_path / "a.safetensors"))
    assert exported.network_digests() == best.network_digests()
    assert len(segwright.load([best, run]).network_digests()) == 2
    segwright.train(toy_data, tmp_path / "next", steps=1, init=best, quiet=True)
    assert "best.safetensors" in (tmp_path / "next/run.json").read_text()
    shutil.copy(run / "checkpoints/final.safetensors", tmp_path / "b.safetensors")
    replaced = segwright.load(tmp_path / "b.safetensors")
    shutil.copy(tmp_path / "next/checkpoints/final.safetensors", tmp_path / "c")
    (tmp_path / "c").replace(tmp_path / "b.safetensors")
    with pytest.raises(InputError, match="no one path holds it"):
        segwright.train(toy_data, tmp_path / "other", steps=1, init=replaced)


def test_any_wrong_argument_is_an_input_error(model, toy_run, toy_data, tmp_path):
    image = toy_data / "images/case0.nii.gz"
    calls = {
        segwright.train: {"data": toy_data, "run": tmp_path / "run"},
        segwright.check: {"data": toy_data},
        segwright.predict: {"model": model, "inputs": image, "out": tmp_path / "out"},
        segwright.evaluate: {"predictions": toy_data / "labels", "truth": toy_data},
        segwright.export: {"model": model, "file": tmp_path / "a.safetensors"},
        segwright.load: {"model": toy_run},
        model.predict: {"image": image},
    }
    for function, arguments in calls.items():
        names = {*function.__annotations__, "unknown"} - {"return"}
        for name in sorted(names):
            for wrong in (object(), [object()]):
                try:
                    result = function(**arguments | {name: wrong})
                except InputError:
                    continue
                assert function is segwright.check, (function, name)
                assert result["faults"]


def test_without_an_output_a_folder_gives_its_masks_by_name(model, toy_data):
    results = segwright.predict(model, toy_data / "images", tta="none")
    assert list(results) == [f"case{index}" for index in range(6)]
    (result,) = segwright.predict(model, toy_data / "images/case3.nii.gz", tta="none")
    np.testing.assert_array_equal(result, results["case3"])
