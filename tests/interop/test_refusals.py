"""What cannot be followed in an nnU-Net model is named, and nothing in one is executed."""

import json
import os
import subprocess
import sys

import numpy as np
import oracle
import pytest
import torch
import toy

import segwright


@pytest.fixture
def folder(tmp_path):
    return oracle.model(tmp_path, {"own": oracle.configuration()})


def edit(path, keys, value):
    tree = node = json.loads(path.read_text())
    *parents, last = keys.split("/")
    for key in parents:
        node = node[key]
    node[last] = value
    path.write_text(json.dumps(tree))


OWN = "configurations/own/"
NETWORK = f"{OWN}architecture/arch_kwargs/"


@pytest.mark.parametrize(
    ("keys", "value", "named"),
    [
        (f"{OWN}architecture/network_class_name", "os.system", "os.system"),
        (f"{NETWORK}nonlin", "torch.nn.GELU", "GELU"),
        (f"{NETWORK}norm_op", "torch.nn.GroupNorm", "GroupNorm"),
        (f"{NETWORK}norm_op_kwargs", {"affine": True, "eps": 0.1}, "norm_op_kwargs"),
        (f"{NETWORK}nonlin_first", True, "nonlin_first"),
        (f"{NETWORK}features_per_stage", [4, 8, 16], "not the network that plans.json"),
        (f"{NETWORK}strides", None, "is not as nnU-Net v2 writes it"),
        (f"{OWN}preprocessor_name", "MyPreprocessor", "MyPreprocessor"),
        (f"{OWN}normalization_schemes", ["HistogramNormalization"], "HistogramNormalization"),
        (f"{OWN}resampling_fn_data", "no_resampling_hack", "no_resampling_hack"),
        (f"{OWN}resampling_fn_data_kwargs/order", 5, "order 5"),
        (f"{OWN}patch_size", [8, 15, 16], "8 x 15 x 16"),
        (f"{OWN}patch_size", [16, 16], "need 3 numbers"),
        (f"{OWN}inherits_from", "own", "no usable configuration 'own'"),
        ("configurations", {}, "no usable configuration 'own'"),
        ("image_reader_writer", "MyIO", "MyIO"),
        ("label_manager", "MyLabels", "MyLabels"),
    ],
)
def test_plans(folder, keys, value, named):
    edit(folder / "plans.json", keys, value)
    with pytest.raises(segwright.InputError, match=named):
        segwright.load(folder)


@pytest.mark.parametrize(
    ("harm", "options", "named"),
    [
        (lambda f: (f / "plans.json").unlink(), {}, "plans.json: cannot be read"),
        (lambda f: (f / "dataset.json").write_text("{}"), {}, "lacks the entry 'labels'"),
        (lambda f: edit(f / "dataset.json", "labels/b", 5), {}, "gaps"),
        (lambda f: (f / "fold_0/checkpoint_final.pth").write_text("cut"), {}, "is damaged"),
        (lambda f: (f / "plans.pkl").touch(), {}, "nnU-Net v1"),
        (lambda f: None, {"folds": [3]}, "no fold_3"),
        (lambda f: None, {"checkpoint": "best"}, "Choose one of checkpoint_final.pth"),
        (
            lambda f: (f / "postprocessing.json").write_text(
                '{"postprocessing_fns": ["fill"], "postprocessing_kwargs": [{}]}'
            ),
            {},
            "postprocessing fill",
        ),
    ],
)
def test_folders(folder, harm, options, named):
    harm(folder)
    with pytest.raises(segwright.InputError, match=named):
        segwright.load(folder, **options)


def test_a_checkpoint_that_holds_a_call_is_refused_and_not_run(folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"logging": MakesAFolder()}, folder / "fold_0" / "checkpoint_final.pth")
    with pytest.raises(segwright.InputError, match=r"asks to run \w+\.mkdir"):
        segwright.load(folder)
    assert not (tmp_path / "ran").exists()


def test_prefixes_of_wrappers_and_arrays_in_the_log_do_no_harm(folder, tmp_path):
    image, path = toy.save(tmp_path / "a.nii.gz", oracle.scan((20, 20, 9))), folder / "fold_0/checkpoint_final.pth"
    expected, stored = segwright.load(folder).predict(image).array, torch.load(path, weights_only=False)
    stored["network_weights"] = {f"module._orig_mod.{key}": value for key, value in stored["network_weights"].items()}
    torch.save(stored | {"logging": [np.ones(3, np.float32)]}, path)
    np.testing.assert_array_equal(segwright.load(folder).predict(image).array, expected)


@pytest.mark.integration
def test_nnunet_is_not_imported(folder, tmp_path):
    image = toy.save(tmp_path / "a.nii.gz", oracle.scan((20, 20, 9)))
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "segwright",
        "predict",
        folder,
        image,
        "-o",
        tmp_path / "out",
    ]
    imported = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert "segwright.interop" in imported
    assert not any(name in imported for name in ("nnunetv2", "dynamic_network", "torch._dynamo"))
