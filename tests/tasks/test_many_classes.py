"""More classes than a byte can number."""

import json

import numpy as np
import pytest
import torch
import toy
from PIL import Image

import segwright
from segwright.data.description import Description
from segwright.data.labels.scheme import build_scheme
from segwright.inference.decoding import decide
from segwright.sampling.targets import ClassTargets, Warp
from segwright.volumes.resampling import Resize

PARCELS = np.kron(np.arange(1, 301).reshape(15, 20), np.ones((4, 4), int))


@pytest.mark.parametrize("count", [254, 255, 256, 300])
def test_each_class_reaches_its_target_and_comes_back(count):
    values = np.arange(count + 1) * 3
    scheme = build_scheme(values.tolist(), Description(ignore=-1))
    classes = scheme.to_classes(np.append(values, -1)[None])
    assert np.array_equal(Resize(classes.shape, (2, classes.size)).classes(classes)[1], classes[0])
    grid = torch.nn.functional.affine_grid(torch.eye(2, 3)[None], [1, 1, *classes.shape], align_corners=False)
    target = ClassTargets(scheme)(torch.from_numpy(classes)[None, None], Warp(grid, []))["classes"]
    assert target.weight.flatten().round().tolist() == [1] * len(values) + [0]
    assert scheme.to_values(decide(target.values[0], scheme).numpy())[0, :-1].tolist() == values.tolist()


def test_an_atlas_of_300_parcels_trains_and_predicts_as_classes(tmp_path):
    data = tmp_path / "data"
    (data / "labels").mkdir(parents=True)
    label = np.pad(np.pad(PARCELS, 10, constant_values=300), 1).astype(np.uint16)
    for index in range(2):
        toy.save(data / "images" / f"case{index}.png", label * 7 % 250 + index)
        Image.fromarray(label).save(data / "labels" / f"case{index}.png")
    model = segwright.train(data, tmp_path / "run", steps=2, task="semantic", settings=toy.TINY, quiet=True)
    scored = json.loads((tmp_path / "run" / "validation.json").read_text())["classes"]
    assert scored.keys() >= set(map(str, range(1, 301)))
    assert np.median(model.predict(data / "images" / "case0.png").array) == 300
