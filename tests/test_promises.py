"""The public surface: all that the manual shows must keep working.

`promised.json` only ever grows. A new name, flag, setting, choice, file or optional argument passes these tests, and a
removal or a changed default fails them. Nothing here imports an internal module.
"""

import csv
import importlib
import inspect
import json
import logging
import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy
import yaml

import segwright

ROOT = Path(__file__).parents[1]
PROMISED = json.loads((ROOT / "tests/promised.json").read_text("utf-8"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DATA_OF_TASK = {
    "semantic": toy.volumes,
    "instances": toy.cell_pictures,
    "count": toy.dot_pictures,
    "detect": toy.box_pictures,
    "classify": toy.class_folders,
}


# Python names and signatures


def arguments(function):
    """Return each argument as `name=default`, with a star before those that are keyword-only."""
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + (f"={p.default!r}" if p.default is not p.empty else "")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def broken_calls(function, promised):
    """Return the arguments through which a call that was valid under the promised signature would fail or change."""
    found = arguments(function)
    positional = [argument for argument in found if not argument.startswith("*")]
    broken = []
    for index, argument in enumerate(promised.split()):
        candidates = found if argument.startswith("*") else positional[index : index + 1]
        if "=" not in argument:  # a required argument may gain a default
            candidates = [candidate.partition("=")[0] for candidate in candidates]
        if argument not in candidates and argument.lstrip("*") not in candidates:
            broken.append(argument)
    known = [argument.strip("*").partition("=")[0] for argument in promised.split()]
    return broken + [argument for argument in found if "=" not in argument and argument.strip("*") not in known]


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, new=0, c=2, *, newer=0: 0, []),
        (lambda a, b=1: 0, ["*c=2"]),
        (lambda a, b=1, *, c=3: 0, ["*c=2"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["b=1"]),
        (lambda a, *, b=1, c=2: 0, ["b=1"]),
        (lambda a, b=1, *, c=2, new: 0, ["*new"]),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(function, broken):
    assert broken_calls(function, "a b=1 *c=2") == broken


def test_names_and_signatures():
    assert set(PROMISED["names"].split()) <= set(segwright.__all__)
    for name, promised in PROMISED["signatures"].items():
        assert broken_calls(pkgutil.resolve_name(f"segwright:{name}"), promised) == [], name


def test_names_for_tasks_and_encoders():
    """`test_extending.py` runs the manual's examples, which holds their arguments and fields."""
    for name, members in PROMISED["extending"].items():
        found = pkgutil.resolve_name(f"segwright.extending:{name}")
        assert [member for member in members.split() if not hasattr(found, member)] == [], name


def test_each_public_name_is_in_the_manual():
    page = (ROOT / "docs/reference/python.md").read_text("utf-8")
    assert [name for name in segwright.__all__ if f"`{name}" not in page] == []


def test_volume(tmp_path):
    volume = segwright.Volume.from_spacing(np.ones((1, 4, 5, 6), np.uint8), spacing=(3, 2, 1))
    assert volume.array.shape == (1, 4, 5, 6)
    assert volume.affine.shape == (4, 4)
    assert volume.shape == (4, 5, 6)
    assert tuple(volume.spacing) == (3, 2, 1)
    assert volume.unit == "mm"
    assert segwright.Volume.from_spacing(volume.array).unit == "voxel"
    segwright.Volume(volume.array, volume.affine).save(tmp_path / "volume.nii.gz")
    assert segwright.read(tmp_path / "volume.nii.gz").array.sum() == 120


def test_keras_adapter(monkeypatch, tmp_path):
    """Stand-ins for Keras and TensorFlow keep this fast. `test_keras.py` runs the real ones."""
    keras = SimpleNamespace(utils=SimpleNamespace(PyDataset=object), callbacks=SimpleNamespace(Callback=object))
    monkeypatch.setitem(sys.modules, "keras", keras)
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace())
    adapter = importlib.import_module("segwright.keras")
    del sys.modules["segwright.keras"], segwright.keras

    for name, promised in PROMISED["keras"].items():
        assert broken_calls(getattr(adapter, name), promised) == [], name
    x = y = np.zeros((2, 8, 8, 1))
    adapter.Mixup([(x, y)], alpha=0.4, mode="replace", weight=2)
    adapter.CutMix([(x, y)], alpha=0.4, mode="replace", weight=2)
    adapter.Plateau(patience=5, delta=0.1, factor=0.5, smoothing=1, cooldown=1, floor=0)
    adapter.Pictures(x, y, tmp_path, every=2, unit="step", kinds=["grid"], rows=2, palette=["red"])
    assert adapter.GradientMonitor(x, y, every=100, unit="step", layers=["head"]).history == {}


# The command line and the installed package


@pytest.fixture
def cli(capsys):
    """Run the console script's entry point, check its exit status, and return what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            pkgutil.resolve_name(PROJECT["scripts"]["segwright"])([str(word) for word in words])
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == status, printed.err
        return printed.out

    return run


def flags_in(help_text):
    """Return each flag of a help text, and `flag=default` where the default is one word."""
    found = set()
    for entry in re.split(r"\n  (?=-)", help_text.partition("Options:")[2])[1:]:
        flags = re.findall(r"(?:^| )(--?[a-z][\w-]*)", re.split(r"\s{2}", entry)[0])
        default = re.search(r"\[default:\s+(\S+)\]", entry)
        found.update(flags)
        if default:
            found.add(f"{flags[-1]}={default[1]}")
        if "[required]" in entry:
            found.add(f"{flags[-1]}!")
    return found


@pytest.mark.parametrize("verb", PROMISED["commands"])
def test_flags_and_their_defaults(cli, verb):
    """In `promised.json`, `!` marks a required flag."""
    found = flags_in(cli(*verb.split()[1:], "--help"))
    promised = set(PROMISED["commands"][verb].split())
    assert {flag for flag in promised - found if not flag.endswith("!")} == set()
    assert {flag for flag in found - promised if flag.endswith("!")} == set()


def test_wrong_input_exits_with_2(cli, tmp_path):
    cli("train", tmp_path / "absent", "-o", tmp_path / "run", status=2)


def test_extras():
    assert set(PROMISED["extras"].split()) <= set(PROJECT["optional-dependencies"])


def test_environment_variables_are_still_read():
    files = [file for folder in ("src", "benchmarks", "tests") for file in (ROOT / folder).rglob("*.py")]
    code = "".join(file.read_text("utf-8") for file in files)
    assert [name for name in PROMISED["environment"].split() if f'"{name}"' not in code] == []


# Settings


def settings_in_reference(verb):
    """Return each setting's choices and default from the generated page, which `test_manual.py` holds to the code."""
    page = (ROOT / "docs/reference/commands.md").read_text("utf-8")
    table = page.partition(f"## Settings of {verb}")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(.*?)` \| (.*) \| `?(.*?)`? \|$", table, re.MULTILINE)
    return {key: (re.findall("`(.*?)`", values), default) for key, values, default in rows}


@pytest.mark.parametrize("verb", PROMISED["settings"])
def test_settings_keep_their_defaults_and_choices(verb):
    """In `promised.json`, an empty default is one that is always planned."""
    found = settings_in_reference(verb)
    promised = PROMISED["settings"][verb]
    assert promised.keys() - found.keys() == set()
    assert {key: found[key][1] for key in promised if promised[key]} == {k: v for k, v in promised.items() if v}
    for key, choices in PROMISED["choices"][verb].items():
        assert set(choices.split()) <= set(found[key][0]), key


@pytest.mark.parametrize("verb", PROMISED["settings"])
def test_settings_are_accepted(verb, trained, tmp_path):
    """Settings are validated before data is read, so with a valid one the only complaint is of the absent data."""
    absent = tmp_path / "absent.png"
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"stages": [{"name": "first", "data": str(absent)}]}))
    model = segwright.load(trained("instances"))
    call = {
        "train": lambda settings: segwright.train(absent, tmp_path / "run", steps=1, settings=settings),
        "pretrain": lambda settings: segwright.pretrain(config, tmp_path / "run", steps=1, settings=settings),
        "predict": lambda settings: model.predict(absent, settings=settings),
    }[verb]

    def is_accepted(key, value):
        with pytest.raises(segwright.InputError) as raised:
            call({key: value})
        return absent.name in str(raised.value)

    assert not is_accepted("no_such_setting", 1)
    values = [(key, json.loads(default)) for key, default in PROMISED["settings"][verb].items() if default]
    values += PROMISED["examples"].get(verb, [])
    assert [(key, value) for key, value in values if not is_accepted(key, value)] == []


def test_methods_are_accepted(tmp_path):
    for method in PROMISED["methods"].split():
        with pytest.raises(segwright.InputError, match="absent"):
            segwright.train(tmp_path / "absent", tmp_path / "run", steps=1, methods=[method])


# What commands write, and what models return


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return a function that gives a task's run of two steps, which lies beside its `data`."""
    root = tmp_path_factory.mktemp("promises")

    def run_of(task):
        run = root / task / "run"
        if not run.exists():
            data = DATA_OF_TASK[task](root / task / "data")
            segwright.train(data, run, steps=2, task=task, settings=toy.TINY, quiet=True)
        return run

    return run_of


def has_key(tree, path):
    """Return whether a dotted path leads into plain data. A star stands for any key."""
    if not path:
        return True
    key, _, rest = path.partition(".")
    return isinstance(tree, dict) and any(has_key(tree[name], rest) for name in tree if key in ("*", name))


def missing_outputs(folder, name):
    """Return the promised files, table columns and JSON keys that the folder lacks."""
    missing = []
    for pattern, keys in PROMISED["outputs"][name].items():
        file = min(folder.glob(pattern), default=None)
        if file is None:
            missing.append(pattern)
        elif keys:
            text = file.read_text("utf-8-sig")
            if file.suffix == ".csv":
                trees = [dict.fromkeys(next(csv.reader(text.splitlines())))]
            elif file.suffix == ".yaml":
                trees = [yaml.safe_load(text)]
            else:
                trees = [json.loads(part) for part in (text.splitlines() if file.suffix == ".jsonl" else [text])]
            missing += [f"{pattern}: {key}" for key in keys.split() if not any(has_key(tree, key) for tree in trees)]
    return missing


@pytest.mark.parametrize("task", DATA_OF_TASK)
def test_what_each_task_writes_and_returns(task, trained, cli, tmp_path):
    run = trained(task)
    data = run.parent / "data"
    images = data if task == "classify" else data / "images"
    flags = {"semantic": ["--probabilities", "--uncertainty", "--confidence"], "instances": ["--probabilities"]}
    cli("predict", run, images, "-o", tmp_path / "out", "--overlays", "--tta", "none", *flags.get(task, []))
    files = ["--json", tmp_path / "scores.json", "--csv", tmp_path / "scores.csv", "--report", tmp_path / "scores.html"]
    cli("evaluate", tmp_path / "out", data, "--compare", tmp_path / "out", *files)
    assert missing_outputs(run, "any run") == []
    assert missing_outputs(tmp_path, task) == []

    model = segwright.load(run)
    image = min(path for path in images.rglob("*") if path.is_file())
    assert broken_calls(model.predict, PROMISED["model"]["predict"]) == []
    prediction = model.predict(image)
    if task == "count":
        assert prediction["count"] >= 0
        assert isinstance(prediction["density"], segwright.Volume)
        assert isinstance(prediction["mask"], segwright.Volume)
    elif task == "detect":
        assert {"class", "score", "x0", "y0", "x1", "y1"} <= prediction["boxes"][0].keys()
    elif task == "classify":
        assert prediction["probabilities"].keys() == {"bright", "dark"}
        assert prediction["class"] in prediction["probabilities"]
    else:
        assert isinstance(prediction, segwright.Volume)
        assert isinstance(model.details(image).probabilities, segwright.Volume)


def test_details(trained):
    run = trained("semantic")
    model = segwright.load(run)
    assert broken_calls(model.details, PROMISED["model"]["details"]) == []
    details = model.details(run.parent / "data/images/case0.nii.gz", uncertainty=True)
    for name in ("mask", "probabilities", "variance", "entropy", "mutual_information"):
        assert isinstance(getattr(details, name), segwright.Volume), name
    assert 0 <= details.confidence <= 1


def test_what_the_functions_return(trained, tmp_path):
    run = trained("semantic")
    data = run.parent / "data"
    assert missing_outputs(run, "semantic run") == []
    assert {"faults", "warnings", "notes", "summary"} <= segwright.check(data).keys()
    masks = segwright.predict(run, data / "images/case0.nii.gz", tmp_path, tta="none", quiet=True)
    assert masks == [tmp_path / "case0.nii.gz"]
    assert 0 <= segwright.evaluate(tmp_path, data)["mean"]["dice"] <= 1
    file = tmp_path / "exports/model.safetensors"
    assert segwright.export(run, file, quiet=True) == file


def test_files_of_optional_features(trained, cli, tmp_path):
    start = trained("semantic")
    data = toy.volumes(tmp_path / "data")
    methods = ["--with", "pictures", "--with", "gradient-monitor"]
    for steps in (2, 3):
        cli("train", data, "-o", tmp_path / "run", "--steps", steps, "--init", start, "--set", "patch=16", *methods)
    cli("check", data, "--json", tmp_path / "check.json")
    cli("plan", data, "-o", tmp_path / "plan.yaml", "--steps", 2)
    cli("predict", start, data / "images/case0.nii.gz", "-o", tmp_path / "out", "--tta", "none", "--set", "name=mask")
    assert missing_outputs(tmp_path, "optional features") == []


def test_pretraining_and_texts(tmp_path):
    notes = tmp_path / "notes.csv"
    notes.write_text("case,text,kind\n" + "".join(f"n{n},some words {n},{'ab'[n % 2]}\n" for n in range(12)))
    config = tmp_path / "config.yaml"
    config.write_text("{preset: tiny, stages: [{name: notes, data: notes.csv, field: text}]}")
    losses = segwright.pretrain(config, tmp_path / "encoder", steps=2, quiet=True)
    assert has_key(losses, "after.notes.notes")

    settings = {"field": "text", "target": "kind"}
    model = segwright.train(notes, tmp_path / "run", steps=2, init=tmp_path / "encoder", settings=settings, quiet=True)
    assert model.predict(text="some words") == model.predict("some words")
    assert {"class", "probabilities"} <= model.predict("some words").keys()
    segwright.predict(tmp_path / "run", notes, tmp_path / "out", quiet=True)
    assert missing_outputs(tmp_path, "texts") == []


# Your own parts


class Recorder(segwright.Plugin):
    """Records what each hook receives, and interrupts the run after its second step."""

    name = "recorder"

    def __init__(self):
        super().__init__()
        self.seen = {}

    def before_step(self, loop):
        assert isinstance(loop.model, torch.nn.Module)
        self.seen.setdefault("start", (loop.step, loop.progress, dict(self.state), dict(self.tensors)))

    def before_update(self, loop, scale):
        self.seen["scale"] = scale

    def rate(self, loop, planned, base):
        self.seen["base"] = base
        return 0.125

    def after_step(self, loop, report):
        self.state["step"] = loop.step
        self.tensors["step"] = torch.tensor([loop.step])
        report.measured["mine"] = loop.step
        if "validation" in report.measured:
            self.seen["validation"] = report.measured["validation"]
        return segwright.Stop("interrupted", finished=False) if loop.step == 2 else None

    def finish(self, loop):
        self.seen["finish"] = loop.progress


def test_own_parts_from_python(toy_data, tmp_path, caplog):
    def network(channels, outputs):
        return torch.nn.Conv3d(channels, outputs, 1)

    def loss(logits, truth, weight):
        errors = (logits.softmax(1) - truth).square() * weight
        return {"mine": segwright.Term(errors.sum()[None], lambda sums: sums[0] / 1000)}

    def accuracy(probabilities, truth):
        return (probabilities.argmax(1) == truth.argmax(1)).float().mean()

    parts = {"network": network, "loss": loss, "metrics": {"accuracy": accuracy}}
    settings = {"patch": 16, "optimizer.name": "sgd", "optimizer.lr": 0.25}
    first, resumed = Recorder(), Recorder()
    with caplog.at_level(logging.INFO, "segwright"):
        with pytest.raises(RuntimeError, match="interrupted"):
            segwright.train(toy_data, tmp_path, steps=4, settings=settings, plugins=[first], **parts)
        segwright.train(toy_data, tmp_path, steps=4, settings=settings, plugins=[resumed], **parts)
    assert any(record.name.partition(".")[0] == "segwright" for record in caplog.records)
    assert first.seen["start"] == (0, 0, {}, {})
    assert resumed.seen["start"] == (2, 0.5, {"step": 2}, {"step": torch.tensor([2])})
    assert resumed.seen["scale"] == 1
    assert resumed.seen["base"] == 0.25
    assert "pseudo_dice" in resumed.seen["validation"]
    assert resumed.seen["finish"] == 1
    assert missing_outputs(tmp_path, "own parts") == []
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])["train"]["main"]["lr"] == 0.125
    assert segwright.load(tmp_path, network=network).predict(toy_data / "images/case0.nii.gz").shape == (28, 24, 16)


class Wrap(segwright.Method):
    """Replaces each documented part of the setup. The entry point test finds it, and the three functions below."""

    share: float = 0.2

    def applied(self, setup):
        assert isinstance(setup.network, torch.nn.Conv3d)

        def criterion(outputs, batch):
            terms = setup.criterion(outputs, batch)
            assert all(isinstance(term, segwright.Term) for term in terms.values())
            return {**terms, "added": segwright.Term(outputs[0].mean()[None], torch.sum, self.share)}

        return replace(setup, network=setup.network, criterion=criterion, plugins=(*setup.plugins, Finisher()))


class Finisher(segwright.Plugin):
    def after_step(self, loop, report):
        return segwright.Stop("enough") if loop.step == 2 else None


def offered_network(channels, outputs):
    return torch.nn.Conv3d(channels, outputs, 1)


def offered_loss(logits, truth):
    return {"offered": (logits.softmax(1) - truth).square().mean()}


def offered_metric(probabilities, truth):
    return probabilities.mean()


@pytest.mark.integration
def test_entry_point_groups(toy_data, tmp_path):
    """In a process of its own, started as `python -m segwright`, since entry points are read once."""
    package = tmp_path / "site/own_parts-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: own-parts\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[segwright.methods]\nwrap = test_promises:Wrap\n"
        "[segwright.networks]\nmine = test_promises:offered_network\n"
        "[segwright.losses]\nmine = test_promises:offered_loss\n"
        "[segwright.metrics]\nmine = test_promises:offered_metric\n"
    )
    folders = [package.parent, ROOT / "tests", Path(segwright.__file__).parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    settings = ["patch=16", "wrap.share=0.5", "custom.network=mine", "custom.loss=mine", "custom.metrics=mine"]
    train = ["train", toy_data, "-o", "run", "--steps", "4", "--with", "wrap", *(f"--set={each}" for each in settings)]
    predict = ["predict", "run", toy_data / "images/case0.nii.gz", "-o", "out"]
    for words in (train, predict):
        command = [sys.executable, "-m", "segwright", *words]
        ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
    assert missing_outputs(tmp_path, "entry points") == []
    assert json.loads((tmp_path / "run/log.jsonl").read_text().splitlines()[-1])["step"] == 2
