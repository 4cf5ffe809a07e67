"""The prediction parts of other packages' tasks, on the networks of built-in ones."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import segwright
from segwright.inference.options import Options, parse_settings
from segwright.inference.prediction import Prediction
from segwright.inference.task import TablePrediction, TaskPrediction
from segwright.plugins import list_plugins
from segwright.predictions.command import predict_files
from segwright.predictions.request import Request
from segwright.tasks import find_task


class Volumetry(TablePrediction):
    table = "volumes.csv"
    columns = ("foreground",)

    def decode(self, scores):
        return Prediction(values={"foreground": round(1 - scores.join()[0].mean().item(), 3)})


class Merged(TaskPrediction):
    def decide(self, scores):
        return (scores[0] < 0.5).byte()


@pytest.fixture
def with_part(toy_run, monkeypatch):
    def build(part):
        task = replace(find_task("semantic"), prediction=part)
        monkeypatch.setitem(list_plugins("tasks"), "own", SimpleNamespace(load=lambda: task, module="own"))
        model = segwright.load(toy_run)
        return replace(model, task=part("own", model.labels, model.task.plan, model.task.data), postprocessing=())

    return build


def test_a_table_of_its_own_is_written_and_known_as_a_result(with_part, toy_data, tmp_path):
    model = with_part(Volumetry)
    images = sorted(toy_data.glob("images/*"))[:2]
    for image in images:
        (table,) = predict_files(Request(models=[model], inputs=[image], out=tmp_path))
    rows = [f"case{number},{model.predict(image)['foreground']}" for number, image in enumerate(images)]
    assert table.read_text().splitlines() == ["case,foreground", *rows]
    other = replace(model, ensemble=replace(model.ensemble, weights=[*model.ensemble.weights] * 2))
    with pytest.raises(segwright.InputError, match=r"volumes\.csv: is a result of another model"):
        predict_files(Request(models=[other], inputs=images, out=tmp_path))


def test_a_rule_of_its_own_decides_whole_images_and_blocks(with_part, toy_data, tmp_path):
    model = with_part(Merged)
    image = tmp_path / "in" / "a.h5"
    image.parent.mkdir()
    segwright.read(toy_data / "images" / "case0.nii.gz").save(image)
    whole = model.predict(image, tta="none").array
    options = Options(tta="none", settings=parse_settings({"block": 16}))
    (mask,) = predict_files(Request(models=[model], inputs=[image], out=tmp_path / "out", options=options))
    assert tuple(np.unique(whole)) == model.labels.values[:2]
    assert np.mean(segwright.read(mask).array == whole) > 0.999
    assert '"own"' in (tmp_path / "out" / "label_values.json").read_text()
