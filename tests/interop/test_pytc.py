import json
import shutil

import numpy as np
import pytest
import toy

import segwright
from segwright.runs.configuration import read_prediction_config, read_training_config

BASE = """
SYSTEM:
  NUM_GPUS: 4
MODEL:
  ARCHITECTURE: unet_plus_3d
  FILTERS: [4, 8]
  INPUT_SIZE: [9, 17, 17]
  OUTPUT_SIZE: [9, 17, 17]
  NORM_MODE: sync_bn
  REGU_OPT: None
DATASET:
  INPUT_PATH: datasets/Mito/
  IMAGE_NAME: images/a.h5
  LABEL_NAME: labels/a.h5
  VALID_MASK_NAME: valid.h5
  VAL_IMAGE_NAME: other/a.h5
  VAL_LABEL_NAME: labels/a.h5
  PAD_SIZE: [2, 4, 4]
SOLVER:
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  BASE_LR: 0.04
  STEPS: (2, 3)
  WARMUP_ITERS: 1
  ITERATION_TOTAL: 4
  ITERATION_TOTL: 9
AUGMENTOR:
  CUTNOISE: {ENABLED: True, P: 0.25}
  ELASTIC: {ENABLED: True}
INFERENCE:
  IMAGE_NAME: other/a.h5@images/a.h5
  OUTPUT_NAME: my.result.h5
  STRIDE: [8, 16, 16]
  BLENDING: bump
  AUG_NUM: 4
  AUG_MODE: min
  DO_SINGLY: True
  DO_SINGLY_START_INDEX: 1
  DO_EVAL: False
  TEST_NUM: 2
"""
OVERLAY = """
MODEL:
  OUT_PLANES: 3
  TARGET_OPT: ["0", "4-1-1", "6"]
  LOSS_OPTION: [[WeightedBCEWithLogitsLoss, DiceLoss], [WeightedBCEWithLogitsLoss], [WeightedMSE]]
  LOSS_WEIGHT: [[1.0, 0.5], [1.0], [5.0]]
  WEIGHT_OPT: [["1", "0"], ["1"], ["0"]]
  OUTPUT_ACT: [[none, sigmoid], [none], [tanh]]
"""


def test_a_base_an_overlay_and_an_override_train_and_predict(neuron_run, tmp_path, command, caplog):
    data = shutil.copytree(neuron_run.parent / "data", tmp_path / "datasets" / "Mito")
    (data / "other").mkdir()
    other = segwright.read(data / "images" / "a.h5")
    other.holding(other.array // 2).save(data / "other" / "a.h5")
    segwright.Volume.from_spacing(np.ones((1, 32, 40, 60), np.uint8)).save(data / "valid.h5")
    configs = []
    for name, text in (("base.yaml", BASE), ("overlay.yaml", OVERLAY)):
        (tmp_path / name).write_text(text)
        configs += ["--config", tmp_path / name]
    said = command("train", tmp_path, "-o", tmp_path / "run", *configs, "--set", "SOLVER.SAMPLES_PER_BATCH=3")
    assert said.status == 0
    assert all(key in caplog.text for key in ("NUM_GPUS", "ARCHITECTURE", "ITERATION_TOTL", "ELASTIC", "8 x 16 x 16"))
    assert not any(key in caplog.text for key in ("FILTERS", "BASE_LR", "TARGET_OPT", "REGU_OPT", "INFERENCE"))
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    plan = record["plan"]
    assert (record["train"], record["validation"], plan["batch"]) == (["a_0"], ["a_1"], 3)
    assert (plan["optimizer"]["name"], plan["schedule"]["milestones"], plan["sections"]["cut_noise"]) == (
        "sgd",
        [0.5, 0.75],
        0.25,
    )
    binary, contour, distance = plan["maps"]["targets"]
    assert binary["losses"][0] == {"name": "bce", "weight": 1, "weighting": "balance"}
    assert (contour["thickness"], distance["kind"], distance["losses"][0]["weight"]) == (1, "signed-distance", 5)

    caplog.clear()
    said = command("predict", tmp_path / "run", data, "-o", tmp_path / "out", *configs)
    assert (said.status, "TEST_NUM" in caplog.text, "DO_EVAL" in caplog.text) == (0, True, False)
    assert [path.name for path in (tmp_path / "out").glob("*.h5")] == ["my.result_1_xy.h5"]


def test_batch_statistics_change_the_result_and_not_the_model(cell_run):
    model, image = segwright.load(cell_run), cell_run.parent / "data" / "images" / "case0.png"
    before, measured, after = (
        model.details(image, settings={"batch_statistics": on}).probabilities.array for on in (False, True, False)
    )
    np.testing.assert_array_equal(before, after)
    assert 1e-3 < np.abs(before - measured).mean() < 0.2


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"TARGET_OPT": ["0"]}, {"task": "semantic", "threshold": 0}),
        ({"TARGET_OPT": ["9-4"]}, {"task": "semantic"}),
        ({"TARGET_OPT": [2], "LABEL_EROSION": 1}, {"task": "instances"}),
        (
            {"TARGET_OPT": ["1"], "REGU_OPT": ["Nonoverlap"]},
            {"maps.regularisers": [{"name": "polarity-overlap", "weight": 1}]},
        ),
    ],
)
def test_targets(keys, expected):
    assert expected.items() <= read_training_config(None, {"MODEL": keys}).settings.items()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"TARGET_OPT": ["0", "4-1-1"], "OUT_PLANES": 3}, "have 2 channels"),
        ({"TARGET_OPT": ["7"]}, "no objects can be decoded"),
        ({"TARGET_OPT": ["0", "4-a-1"]}, "not a target's code"),
        ({"TARGET_OPT": ["2"], "LOSS_OPTION": [["DiceLoss"]], "LOSS_WEIGHT": [[1, 2]]}, "one entry for each"),
        ({"FILTERS": "many"}, "MODEL.FILTERS cannot be"),
    ],
)
def test_what_makes_no_sense_is_refused(keys, cause):
    with pytest.raises(segwright.InputError, match=cause):
        read_training_config(None, {"MODEL": keys})


def test_one_file_at_a_time(cell_run, tmp_path):
    images = [toy.save(tmp_path / f"{99 - n}" / "a.png", toy.cells((32, 32), n, 4)[0]) for n in range(12)]
    (listed := tmp_path / "list.txt").write_text("".join(f"{path.relative_to(tmp_path)}\r\n" for path in images) + "\n")

    def names(inputs=listed, **options):
        return [
            path.stem
            for path in segwright.predict(cell_run, inputs, tmp_path / "out", settings={"name": "result"}, **options)
        ]

    assert names(start=1, step=4) == ["result_01", "result_05", "result_09"]
    assert names(start=3, step=-8) == ["result_11", "result_03"]
    assert (tmp_path / "out" / "images.txt").read_text().splitlines() == list(map(str, images))
    alone = segwright.load(cell_run).predict(images[3]).array
    np.testing.assert_array_equal(segwright.read(tmp_path / "out" / "result_03.png").array, alone)
    with pytest.raises(segwright.InputError, match="lists other images"):
        names(tmp_path / "*" / "a.png")
    listed.write_text("\n")
    with pytest.raises(segwright.InputError, match="lists no image"):
        names()


def test_a_name_is_first_looked_for_under_the_input_path(tmp_path):
    toy.touch(tmp_path, "im.h5", "train/im.h5")
    settings = {"INFERENCE.INPUT_PATH": "train", "INFERENCE.IMAGE_NAME": "im.h5", "INFERENCE.DO_SINGLY_STEP": 2}
    asked = read_prediction_config(None, settings)[1]
    assert (asked.inputs([tmp_path]), asked.step) == ([tmp_path / "train" / "im.h5"], None)


def test_a_rate_does_not_pass_to_another_optimizer(caplog):
    assert not read_training_config(None, {"SOLVER.NAME": "RMSprop", "SOLVER.BASE_LR": 1e-4}).settings
    assert "BASE_LR" in caplog.text


@pytest.mark.parametrize("codes", [["9-x"], ["0", "5-banana"]])
def test_a_malformed_target_is_refused(codes):
    with pytest.raises(segwright.InputError, match="TARGET_OPT"):
        read_training_config(None, {"MODEL.TARGET_OPT": codes})
