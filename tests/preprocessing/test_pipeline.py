from types import SimpleNamespace

import numpy as np
import pytest
import torch

from segwright.preprocessing import pipeline
from segwright.preprocessing.inverse import Grids
from segwright.preprocessing.normalisation import Normalisation
from segwright.volumes.orientation import Orientation
from segwright.volumes.volume import Volume


@pytest.mark.parametrize("shape", [(27, 30, 30), (43, 90)])
def test_slabs_give_the_same_input_as_the_whole_image(monkeypatch, shape):
    values = np.random.default_rng(0).normal(size=(1, *shape)).astype(np.float32)
    values[0, 8, ..., 5] = 40  # hot pixels, in a slab's first row
    values[0, 15:17, ..., 12:14] = 40  # an object that looks like them from within one slab
    dims = len(shape)
    grids = Grids(Orientation(shape, tuple(range(dims)), (dims - 1,)), (1.0,) * dims, (1.7,) * dims)
    plan = SimpleNamespace(preprocessing="robust", normalisation=(Normalisation(despeckle=True),), crop=False)
    whole, _ = pipeline.preprocess(Volume.from_spacing(values), grids, plan, "image")
    monkeypatch.setattr(pipeline, "_SLAB_VOXELS", 1)
    torch.testing.assert_close(pipeline.preprocess(Volume.from_spacing(values), grids, plan, "image")[0], whole)
