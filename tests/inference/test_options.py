"""Transform sets, probabilities, dropout, confidence, ensembles, cross-validation and component filtering."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
import toy
from scipy.stats import spearmanr

import segwright
from segwright import InputError, Volume
from segwright.data.description import Description
from segwright.data.labels.scheme import build_scheme
from segwright.inference.options import Options
from segwright.inference.prediction import OutputSpec, Transform
from segwright.inference.tta import combine_passes, compute_uncertainty, list_transforms
from segwright.metrics.intervals import rank_correlation
from segwright.predictions.command import Workload

SIGMOIDS = OutputSpec(names=["a"], activate=None)
SOFTMAX = replace(SIGMOIDS, classes=build_scheme({0, 1}, Description()))
FREE = {"augmentation.mirror_axes": [0, 1], "patch": 32, "tensorboard.enabled": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy.pictures(tmp_path_factory.mktemp("more"), values=(1, 2))


@pytest.fixture(scope="module")
def run(data):
    segwright.train(data, data / "run", steps=60, settings=FREE | toy.SMALL | {"network.dropout": 0.2}, quiet=True)
    return data / "run"


def image(noise=0):
    clean = toy.blobs((40, 48), 77)[0]
    return Volume.from_spacing((clean + np.random.default_rng(0).normal(0, noise, clean.shape))[None])


@pytest.mark.parametrize(
    ("tta", "axes", "count"),
    [
        ("mirror", (0, 1, 2), 8),
        ("mirror", (0, 2), 4),
        ("none", (), 1),
        ("4", (1, 2), 4),
        ("8", (1, 2), 8),
        ("16", (0, 1, 2), 16),
    ],
)
def test_each_set_makes_distinct_passes_that_are_undone(tta, axes, count):
    window, seen = torch.rand(1, 1, 2, 3, 3), []
    transforms = list_transforms(tta, axes, (2, 3, 3), (5, 1, 1))
    result = combine_passes(
        lambda x: seen.append(tuple(x.flatten().tolist())) or x, window, transforms, Options(repeats=3), SIGMOIDS
    )
    assert (len(seen), len(set(seen))) == (3 * count, count)
    torch.testing.assert_close(result, window)


@pytest.mark.parametrize(
    ("tta", "axes", "window", "message"),
    [("16", (0, 1), (4, 4), "is 2D"), ("4", (0,), (4, 4), "flips x"), ("8", (0, 1), (4, 8), "square")],
)
def test_a_set_that_does_not_suit_the_model_is_refused(tta, axes, window, message):
    with pytest.raises(InputError, match=message):
        list_transforms(tta, axes, window, (1, 1))


@pytest.mark.parametrize(
    ("values", "combine", "expected"),
    [((0.2, 0.8), "mean", 0.5), ((0.2, 0.8), "min", 0.2), ((0.2, 0.8), "max", 0.8), ((-0.5, -0.2), "max", -0.2)],
)
def test_the_worked_combinations(values, combine, expected):
    output = torch.tensor(values).view(1, 1, 1, 2)
    result = combine_passes(
        lambda _: output, output, [Transform(()), Transform((1,))], Options(combine=combine), SIGMOIDS
    )
    assert result.flatten().tolist() == pytest.approx([expected] * 2)


@pytest.mark.parametrize("sigmoid", [True, False])
def test_the_worked_uncertainty(sigmoid):
    passes = iter(torch.tensor([p] if sigmoid else [p, 1 - p]).view(1, -1, 1, 1) for p in (0.2, 0.6))
    options = Options(repeats=2, uncertainty=True)
    moments = combine_passes(
        lambda _: next(passes), torch.zeros(1, 1, 1, 1), [Transform(())], options, SIGMOIDS if sigmoid else SOFTMAX
    )
    mean, *_, variance, entropy, information = compute_uncertainty(moments[0], sigmoid=sigmoid).flatten().tolist()
    assert [mean, variance, entropy, information] == pytest.approx([0.4, 0.04, 0.673012, 0.086305], abs=1e-6)


def test_dropout_varies_the_passes_repeatably_and_leaves_the_model_alone(run, toy_run):
    model = segwright.load(run)
    before = model.details(image(), tta="none", uncertainty=True)
    first, second = (model.details(image(), tta="none", repeats=4, uncertainty=True) for _ in range(2))
    np.testing.assert_array_equal(first.variance.array, second.variance.array)
    assert first.mutual_information.array.mean() > 1.5 * before.mutual_information.array.mean()
    assert not any(module.training for module in model.ensemble.load(0).modules())
    np.testing.assert_array_equal(
        model.details(image(), tta="none", uncertainty=True).entropy.array, before.entropy.array
    )
    with pytest.raises(InputError, match="no dropout"):
        segwright.load(toy_run).check_options(Options(repeats=2))


def test_probabilities_are_those_behind_the_mask(run):
    model = segwright.load(run)
    plain, four, low, high = (
        model.details(image(), **o)
        for o in ({"tta": "mirror"}, {"tta": 4}, {"tta": 8, "combine": "min"}, {"tta": 8, "combine": "max"})
    )
    np.testing.assert_allclose(plain.probabilities.array.sum(0), 1, atol=1e-5)
    np.testing.assert_array_equal(plain.probabilities.array.argmax(0), model.predict(image(), tta="mirror").array[0])
    assert (four.mask.array == plain.mask.array).mean() > 0.99
    assert (low.probabilities.array <= four.probabilities.array + 1e-5).all()
    assert (high.probabilities.array >= four.probabilities.array - 1e-5).all()
    assert low.probabilities.array.sum(0).min() < 0.95


def test_nnunets_probabilities_leave_its_mask_as_it_is(shared):
    model, path = (
        segwright.load(shared.nnunet_model("hippocampus")),
        min((shared / "hippocampus/imagesTr").glob("h*")),
    )
    details = model.details(path, tta="none")
    np.testing.assert_array_equal(details.probabilities.array.argmax(0), model.predict(path, tta="none").array[0])
    np.testing.assert_allclose(details.probabilities.array.sum(0), 1, atol=1e-5)


def test_the_command_writes_maps_and_ranks_the_cases(command, run, tmp_path):
    for noise in (0, 30, 90):
        toy.save(tmp_path / f"in/n{noise}.png", image(noise).array[0].clip(0, 255))
    flags = [
        "-o",
        tmp_path / "out",
        "--probabilities",
        "--uncertainty",
        "--confidence",
        "--repeats",
        2,
        "--device",
        "cpu:0,1",
    ]
    for inputs in (tmp_path / "in", tmp_path / "in/n30.png"):
        assert command("predict", run, inputs, *flags).status == 0
    with (tmp_path / "out/confidence.csv").open(encoding="utf-8-sig") as file:
        assert [row["case"] for row in csv.DictReader(file)] == ["n90", "n30", "n0"]
    assert tifffile.imread(tmp_path / "out/probabilities/n0.tif").shape == (3, 40, 48)
    for kind in ("variance", "entropy", "mutual_information"):
        clean, noisy = (tifffile.imread(tmp_path / f"out/{kind}/n{n}.tif").mean() for n in (0, 90))
        assert 0 < clean < noisy


@pytest.mark.parametrize("kind", [".nii.gz", ".hdr", ".nrrd", ".mha", ".tif", ".ome.tif", ".h5", ".zarr"])
def test_maps_fit_each_format(tmp_path, kind):
    values = np.random.default_rng(0).random((3, 5, 6, 7), np.float32)
    Volume.from_spacing(values, (1, 2, 3)).save(tmp_path / f"a{kind}")
    np.testing.assert_array_equal(segwright.read(tmp_path / f"a{kind}").in_order("zyx").array, values)


def test_the_rank_correlation_is_spearmans():
    pairs = np.random.default_rng(0).integers(0, 6, (30, 2))
    assert rank_correlation(pairs) == pytest.approx(spearmanr(pairs).statistic)


@pytest.mark.parametrize("settings", [{"network.dropout": 0.2}, {"target_spacing": 2, "patch": 16}])
def test_an_ensemble_is_the_mean_of_its_runs(command, data, run, toy_run, tmp_path, settings):
    network = json.loads((run / "run.json").read_text())["plan"]["network"]
    same = {"network": network} if "network.dropout" in settings else settings
    segwright.train(data, tmp_path / "other", steps=5, seed=1, settings=FREE | same, quiet=True)
    runs = [run, tmp_path / "other"]
    each, both = (
        [segwright.load(r).details(image(), tta="none") for r in runs],
        segwright.load(runs).details(image(), tta="none"),
    )
    np.testing.assert_allclose(both.probabilities.array, sum(d.probabilities.array for d in each) / 2, atol=1e-5)
    np.testing.assert_array_equal(both.mask.array[0], both.probabilities.array.argmax(0))
    arguments = ["predict", run, data / "images", "-o", tmp_path / "out", "--memory", "9GB", "--ensemble"]
    assert command(*arguments, runs[1]).status == 0
    assert "must agree" in command(*arguments, toy_run).err


def test_cross_validation_scores_every_case_and_filters_what_it_should(command, tmp_path):
    """Class 1 is one ball, with an undrawn speck like it. Class 2 is two squares."""
    for index in range(3):
        picture, label = toy.blobs((40, 48), index, (1,))
        picture[1:6, 1:6] += 60
        for square in (np.s_[33:39, 1:9], np.s_[33:39, 40:46]):
            picture[square], label[square] = 30, 2
        toy.save(tmp_path / f"images/{index}.png", picture)
        toy.save(tmp_path / f"labels/{index}.png", label)
    run, arguments = tmp_path / "cv", ["train", tmp_path, "-o", tmp_path / "cv", "--fold", "cv", "--steps", 40]
    arguments += [
        "--with",
        "postprocessing",
        "--set",
        "network.widths=8",
        "--set",
        "batch=2",
        "--set",
        "tensorboard.enabled=false",
    ]
    assert [command(*arguments).status for _ in range(2)] == [0, 0]
    scores = json.loads((run / "validation.json").read_text())
    assert (sorted(scores["cases"]), scores["largest_only"], len(scores["folds"])) == (["0", "1", "2"], ["1"], 3)
    assert scores["folds"][0] == segwright.evaluate(run / "fold_0/validation", tmp_path)["mean"]["dice"]
    assert "Only the largest part of 1" in (run / "report.html").read_text()
    assert [len(segwright.load(run, folds=folds).ensemble.weights) for folds in (None, [0, 2], 0)] == [3, 2, 1]
    specks = [
        (segwright.load(run, postprocessing=on).predict(tmp_path / "images/0.png").array[0, :6, :6] == 1).any()
        for on in (True, False)
    ]
    assert specks == [False, True]
    assert "give --fold cv" in command("train", tmp_path, "-o", run, "--steps", 1).err


def test_python_refuses_what_the_command_refuses(toy_run, toy_data):
    with pytest.raises(InputError, match="decoder are not for a model of the task semantic"):
        segwright.load(toy_run).predict(toy_data / "images/case0.nii.gz", settings={"decoder.least_size": 3})


def test_where_case_is_ignored_only_true_twins_clash(toy_run, toy_data, tmp_path, monkeypatch):
    monkeypatch.setattr("segwright.predictions.destinations._IGNORES_CASE", True)
    for name in ("a/x.nii.gz", "b/X.nii.gz"):
        segwright.read(toy_data / "images/case0.nii.gz").save(tmp_path / name)
    segwright.predict(toy_run, tmp_path / "a", tmp_path / "out", probabilities=True, uncertainty=True, quiet=True)
    with pytest.raises(InputError, match="would be one file"):
        segwright.predict(toy_run, [tmp_path / "a", tmp_path / "b"], tmp_path / "both", quiet=True)


def test_jobs_that_share_a_folder_keep_each_others_confidences(toy_run, toy_data, tmp_path, monkeypatch):
    def meanwhile(*arguments):
        monkeypatch.undo()
        segwright.predict(toy_run, toy_data / "images/case1.nii.gz", tmp_path, confidence=True, quiet=True)
        Workload.run(*arguments)

    monkeypatch.setattr(Workload, "run", meanwhile)
    segwright.predict(toy_run, toy_data / "images/case0.nii.gz", tmp_path, confidence=True, quiet=True)
    assert sorted(line[:5] for line in (tmp_path / "confidence.csv").read_text("utf-8-sig").splitlines()[1:]) == [
        "case0",
        "case1",
    ]
