"""Show that a change to the code changes no result.

    python benchmarks/same_bits.py record FILE [SCENARIO...]     # before the change
    python benchmarks/same_bits.py compare FILE [SCENARIO...]    # after it
    python benchmarks/same_bits.py list

Each scenario trains on tiny seeded data, predicts and evaluates, through public names and stored formats alone. Names
may be glob patterns. A recording holds for one kind of CPU and one set of libraries. A plan that differs is reported,
but only weights, predictions and scores decide the exit status.
"""

import argparse
import hashlib
import json
import logging
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from scipy.spatial import KDTree
from torch import nn

import segwright

FLAT = (32, 40)
DEEP = (20, 24, 16)
AFFINE = np.diag([-1.0, 1.0, 2.0, 1.0])
QUIET = {"precision": "fp32", "tensorboard.enabled": False}
QUICK = QUIET | {"validation.times": 4, "validation.batches": 1, "report.private": True}
TINY = QUICK | {"network.widths": [8, 16], "patch": 16, "batch": 2}
ENCODER = {"width": 32, "depth": 2, "heads": 2, "token_2d": 8, "token_3d": 4, "words": 12, "stochastic_depth": 0.1}
ENCODER |= {"size_2d": [32, 32], "size_3d": [16, 16, 16]}
RESULTS = ("weights", "predictions", "scores")
UNSTEADY = {"seconds", "version", "format"}


def save(path, array):
    """Write a picture as PNG, or a volume as NIfTI."""
    if array.ndim == 2:
        path = path.with_suffix(".png")
        picture = Image.fromarray(array.clip(0, 255).astype(np.uint8))
        write = picture.save
    else:
        path = path.with_suffix(".nii.gz")
        volume = nib.Nifti1Image(array.astype(np.int16), AFFINE)
        write = volume.to_filename
    path.parent.mkdir(parents=True, exist_ok=True)
    write(path)


def scattered(shape, seed, count, apart):
    """Return seeded centres, each voxel's distances to the nearest two, and the nearest one's number from 1."""
    rng = np.random.default_rng(seed)
    centres = []
    for centre in rng.integers(3, np.subtract(shape, 3), (50 * count, len(shape))):
        if len(centres) < count and all(np.linalg.norm(centre - other) > apart for other in centres):
            centres.append(centre)
    away, owner = KDTree(centres).query(np.moveaxis(np.indices(shape), 0, -1), 2)
    return centres, away, owner[..., 0] + 1


def noise(shape, seed):
    return np.random.default_rng(seed).normal(100, 6, shape)


def blob(shape, seed):
    """Return a bright ball and a dark one, and their label."""
    _, away, owner = scattered(shape, seed, 2, 10)
    label = owner * (away[..., 0] < 6)
    return noise(shape, seed) + np.choose(label, [0, 60, -60]), label


def cell(shape, seed):
    """Return balls that may touch, and their ids."""
    _, away, owner = scattered(shape, seed, 8, 8)
    label = owner * (away[..., 0] < 4.5)
    return noise(shape, seed) + (140 - 25 * away[..., 0]) * (label > 0), label


def neuron(shape, seed):
    """Return cells with dark walls that fill the image, and their ids."""
    _, away, owner = scattered(shape, seed, 12, 7)
    return noise(shape, seed) + 50 * np.minimum(away[..., 1] - away[..., 0], 2), owner


def synapse(shape, seed):
    """Return balls with a bright side and a dark one, and the ids of the sides."""
    centres, away, owner = scattered(shape, seed, 4, 10)
    pre = np.indices(shape)[0] < np.array(centres)[owner - 1, 0]
    inside = away[..., 0] < 5
    return noise(shape, seed) + np.where(pre, 70, -70) * inside, (2 * owner - pre) * inside


def dot(shape, seed):
    """Return small spots, and a set voxel at each."""
    _, away, _ = scattered(shape, seed, 4 + seed, 6)
    return noise(shape, seed) + 120 * np.exp(-(away[..., 0] ** 2) / 8), 255 * (away[..., 0] == 0)


def matte(shape, seed):
    """Return balls with soft edges, and their alpha."""
    _, away, _ = scattered(shape, seed, 2, 10)
    alpha = np.clip(2 - away[..., 0] / 4, 0, 1)
    return noise(shape, seed) + 90 * alpha, 255 * alpha


def pairs(root, draw=blob, shape=FLAT, count=5, first=0):
    for index in range(first, first + count):
        image, label = draw(shape, index)
        save(root / "images" / f"case{index}", image)
        save(root / "labels" / f"case{index}", label)


def stacks(root, draw=blob):
    """Write volumes as HDF5, which can be read by box."""
    for index in range(2):
        for part, array in zip(("images", "labels"), draw(DEEP, index), strict=True):
            (root / part).mkdir(parents=True, exist_ok=True)
            volume = segwright.Volume.from_spacing(array[None].clip(0, 255).astype(np.uint8))
            volume.save(root / part / f"case{index}.h5")


def named(root, **keys):
    pairs(root)
    (root / "dataset.json").write_text(json.dumps(keys))


def regions(root):
    named(root, labels={"background": 0, "both": [1, 2], "dark": 2}, regions_class_order=[1, 2])


def partly_drawn(root):
    named(root, labels={"background": 0, "bright": 1, "dark": 2})
    for index in (1, 3):
        _, label = blob(FLAT, index)
        save(root / "labels" / f"case{index}", label == 1)
    (root / "annotated.json").write_text(json.dumps({"case1": ["bright"], "case3": ["bright"]}))


def scribbles(root):
    named(root, labels={"background": 0, "bright": 1, "dark": 2, "ignore": 3})
    for index in range(5):
        _, label = blob(FLAT, index)
        label[::3] = 3
        save(root / "labels" / f"case{index}", label)


def valid_masks(root):
    pairs(root)
    for index in range(4):
        save(root / "valid_masks" / f"case{index}", np.indices(FLAT)[1] > 8)


def overlapping(root):
    for index in range(5):
        image, label = blob(FLAT, index)
        save(root / "images" / f"case{index}", image)
        save(root / "labels" / f"case{index}" / "both", label > 0)
        save(root / "labels" / f"case{index}" / "dark", label == 2)


def boxes(root, shape=FLAT):
    axes = "yx" if len(shape) == 2 else "xyz"
    lines = [",".join(["case", "class", *(axis + end for end in "01" for axis in axes)])]
    for index in range(5):
        image, label = blob(shape, index)
        save(root / "images" / f"case{index}", image)
        for value, name in enumerate(("bright", "dark"), 1):
            inside = np.argwhere(label == value)
            corners = [*inside.min(0), *(inside.max(0) + 1)]
            lines.append(",".join([f"case{index}", name, *map(str, corners)]))
    (root / "boxes.csv").write_text("\n".join(lines) + "\n")


def classes(root, shape=FLAT):
    lines = ["case,kind"]
    for index in range(10):
        image, label = blob(shape, index)
        image[label == 1 + index % 2] = 100
        save(root / "images" / f"case{index}", image)
        lines.append(f"case{index},{('dark', 'bright')[index % 2]}")
    (root / "cases.csv").write_text("\n".join(lines) + "\n")


def notes(root):
    texts = ["the lungs are clear", "there is a fracture", "no mass is seen", "fluid fills the cavity"]
    rows = [{"id": f"n{n}", "note": f"Day {n}: {texts[n % 4]}.", "kind": ("well", "ill")[n % 2]} for n in range(40)]
    root.mkdir(parents=True)
    (root / "notes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


volumes = partial(pairs, shape=DEEP, count=3)
cells = partial(pairs, draw=cell)
neurons = partial(stacks, draw=neuron)
dots = partial(pairs, draw=dot)
STAGES = {"text": notes, "flat": partial(pairs, count=8, first=20), "deep": partial(volumes, count=4, first=20)}


def own_network(channels, outputs):
    return nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, outputs, 1))


def own_loss(logits, truth):
    return (logits.softmax(1) - truth).square().mean()


def own_metric(probabilities, truth):
    return (probabilities * truth).mean()


class Halving(segwright.Plugin):
    """Halve the rate in the second half of the run."""

    name = "halving"

    def rate(self, loop, planned, base):
        return planned / 2 if loop.progress > 0.5 else planned


@dataclass
class Scenario:
    """The data, and what to pass to each command. `before` prepares a folder, and returns more arguments of `train`."""

    data: Callable = pairs
    settings: dict = field(default_factory=dict)
    train: dict = field(default_factory=dict)
    predict: dict = field(default_factory=dict)
    steps: int = 20
    base: dict = field(default_factory=TINY.copy)
    before: Callable | None = None
    after: Callable | None = None


def train(scenario, folder, run="run", **more):
    arguments = {"steps": scenario.steps, "settings": scenario.base | scenario.settings} | scenario.train | more
    segwright.train(source(folder), folder / run, device="cpu", quiet=True, **arguments)


def source(folder, part=""):
    texts = folder / "data" / "notes.jsonl"
    return texts if texts.exists() else folder / "data" / part


def predict(scenario, folder, out="masks", model=None, **more):
    """Predict the scenario's own images, and keep the scores beside the predictions."""
    task = scenario.train.get("task")
    arguments = {"probabilities": task in (None, "instances"), "network": scenario.train.get("network")}
    arguments |= scenario.predict | more
    out = folder / "predictions" / out
    segwright.predict(model or folder / "run", source(folder, "images"), out, device="cpu", quiet=True, **arguments)
    scores = segwright.evaluate(out, source(folder), task=task)
    (folder / f"evaluate-{out.name}.json").write_text(json.dumps(scores))


def pretrained(*stages, **settings):
    def before(scenario, folder):
        listed = []
        for name in stages:
            STAGES[name](folder / name)
            text = {"data": "text/notes.jsonl", "field": "note"} if name == "text" else {}
            listed.append({"name": name, "data": name} | text)
        config = {"stages": listed, "preset": "tiny", "transformer": ENCODER, "decoder": {"width": 16}, "batch": 4}
        path = folder / "config.yaml"
        path.write_text(json.dumps(config | settings))
        segwright.pretrain(path, folder / "encoder", steps=14, settings=QUIET, device="cpu", quiet=True)
        return {"init": folder / "encoder"}

    return before


def first_model(scenario, folder):
    pairs(folder / "first" / "data", first=20)
    train(Scenario(), folder / "first")
    return {"init": folder / "first" / "run"}


def shorter_run(scenario, folder):
    train(scenario, folder, steps=scenario.steps // 2)
    return {}


def own_plugin(scenario, folder):
    return {"plugins": [Halving()]}


def ensembles(scenario, folder):
    train(scenario, folder, "second", seed=1)
    train(scenario, folder, "third", settings=TINY | {"patch": 24})
    predict(scenario, folder, "alike", [folder / "run", folder / "second"], uncertainty=True)
    predict(scenario, folder, "unlike", [folder / "run", folder / "third"])


def exported(scenario, folder):
    file = segwright.export(folder / "run", folder / "export.safetensors", quiet=True)
    predict(scenario, folder, "export", file)


def in_python(scenario, folder):
    image = min(source(folder, "images").iterdir())
    details = segwright.load(folder / "run", device="cpu").details(image)
    details.mask.save(folder / "predictions" / "mask.nii.gz")
    details.probabilities.save(folder / "predictions" / "probabilities.nii.gz")


def again(**variants):
    def after(scenario, folder):
        for name, arguments in variants.items():
            predict(scenario, folder, name, **arguments)

    return after


def task(name, data, settings=None, **more):
    return Scenario(data, settings or {}, {"task": name}, **more)


def method(name, settings=None, data=pairs, **more):
    own = {f"{name.replace('-', '_')}.{key}": value for key, value in (settings or {}).items()}
    return Scenario(data, own, {"methods": [name]}, **more)


def decoders(*names):
    return again(**{name: {"settings": {"decoder.name": name}} for name in names})


DEEPER = TINY | {"network.widths": [4, 8, 8, 8], "patch": 32}
EVEN = TINY | {"network.widths": [8, 8, 8], "validation.times": 6}
TUNING = QUICK | {"batch": 2}
KIND = {"target": "kind"}
BLOCKS = again(blocks={"settings": {"block": [12, 16, 16]}})
TARGETS = [
    {"kind": "binary", "losses": [{"name": "bce", "weighting": "gaps"}, {"name": "dice", "weight": 0.5}]},
    {"kind": "contour", "thickness": 1, "losses": [{"name": "bce", "weighting": "balance"}]},
    {"kind": "signed-distance", "losses": [{"name": "mae"}]},
]
REGULARISERS = [{"name": name} for name in ("binary", "foreground-distance", "contour-distance")]
TRANSFORMS = again(
    none={"tta": "none"},
    mirror={"tta": "mirror", "combine": "max"},
    eight={"tta": 8, "combine": "min"},
    dropout={"repeats": 2, "uncertainty": True, "confidence": True},
)
WINDOWS = again(
    bump={"settings": {"blending": "bump", "stride": [6, 6], "pad": [4]}},
    bytes={"settings": {"store": "uint8", "batch_statistics": True}},
    best={"checkpoint": "best"},
)
SCENARIOS = {
    "semantic-2d": Scenario(),
    "semantic-3d": Scenario(volumes, after=in_python),
    "semantic-planned-2d": Scenario(base={"precision": "fp32"}, steps=12),
    "semantic-planned-3d": Scenario(volumes, base=QUICK, steps=8),
    "semantic-regions": Scenario(regions),
    "semantic-overlap": Scenario(overlapping),
    "semantic-partial": Scenario(partly_drawn),
    "semantic-ignore": Scenario(scribbles),
    "semantic-valid-masks": Scenario(valid_masks),
    "semantic-soft": Scenario(partial(pairs, draw=matte), {"soft_labels": True}),
    "semantic-resampled": Scenario(volumes, {"target_spacing": [2.5, 1.3, 1.3]}),
    "semantic-chunks": Scenario(stacks, {"chunks.enabled": True, "chunks.grid": [1, 2, 1]}),
    "instances-2d": task("instances", cells, steps=30, after=decoders("components")),
    "instances-3d-blocks": task("instances", partial(stacks, draw=cell), after=BLOCKS),
    "instances-targets": task("instances", cells, {"maps.targets": TARGETS, "maps.regularisers": REGULARISERS}),
    "instances-affinity": task("instances", neurons, after=decoders("affinity-components", "mutex")),
    "instances-affinity-blocks": task("instances", neurons, after=BLOCKS),
    "instances-polarity": task("instances", partial(neurons, draw=synapse), {"decoder.name": "polarity"}),
    "count-2d": task("count", dots),
    "count-3d": task("count", partial(volumes, draw=dot)),
    "count-separate": task("count", dots, {"count.optimizers": "separate", "count.attention": True}),
    "detect-2d": task("detect", boxes, steps=30),
    "detect-3d": task("detect", partial(boxes, shape=DEEP)),
    "classify-2d": task("classify", classes, KIND),
    "classify-3d": task("classify", partial(classes, shape=DEEP), KIND),
    "classify-mixed": task("classify", classes, KIND | {"mixup.enabled": True, "cutmix.enabled": True}),
    "with-deep-supervision": method("deep-supervision", base=DEEPER),
    "with-auxiliary-outputs": method("auxiliary-outputs", base=DEEPER),
    "with-mixup": method("mixup", {"previews": 1}),
    "with-cutmix": method("cutmix", {"mode": "replace"}),
    "with-plateau": method("plateau", {"patience": 1, "delta": 9, "monitor": "train.loss"}),
    "with-early-stopping": method("early-stopping", {"patience": 2, "delta": 9}),
    "with-swa": method("swa", {"start": 0.2, "period": 2, "refresh_batches": 2}),
    "with-ema": method("ema"),
    "with-search": method("search", {"nodes": 2}, base=EVEN, steps=60, after=exported),
    "with-dendrites": method("dendrites", {"monitor": "loss"}, base=EVEN, steps=60, after=exported),
    "with-postprocessing": method("postprocessing"),
    "with-sections": method("sections", {"displacement": 2}, volumes),
    "with-gradient-monitor": method("gradient-monitor", {"every": 4}, base=TINY | {"tensorboard.enabled": True}),
    "with-pictures": method("pictures", base=TINY | {"report.private": False}),
    "network-residual": Scenario(settings={"network.residual": True, "network.skips": "concatenate"}),
    "network-mobile": Scenario(settings={"network.mobile": True}),
    "network-instance-norm": Scenario(
        settings={"network.norm": "instance", "network.leak": 0.01, "network.init": "he"}
    ),
    "network-nnunet-2d": Scenario(settings={"preset": "nnunet"}, base=TUNING, steps=3),
    "network-nnunet-3d": Scenario(volumes, {"preset": "nnunet"}, predict={"tta": "none"}, base=TUNING, steps=3),
    "network-nnunet-resenc": Scenario(settings={"preset": "nnunet-resenc-m"}, base=TUNING, steps=3),
    "network-transformer": Scenario(settings={"transformer": ENCODER | {"enabled": True}}, base=TUNING),
    "network-own": Scenario(train={"network": own_network}, base=TUNING | {"patch": 16}),
    "own-parts": Scenario(train={"loss": own_loss, "metrics": {"agreement": own_metric}}, before=own_plugin),
    "optimizer-adamw": Scenario(settings={"optimizer.name": "adamw", "schedule.name": "cosine", "accumulate": 2}),
    "optimizer-sgd": Scenario(settings={"optimizer.name": "sgd", "schedule.name": "multistep", "loss.dice": "sample"}),
    "precision-bf16": Scenario(settings={"precision": "bf16"}, steps=12),
    "pretrain-text": task("classify", notes, KIND | {"field": "note"}, base=QUIET, before=pretrained("text")),
    "pretrain-stages": Scenario(volumes, base=TUNING, steps=4, before=pretrained("text", "flat", "deep")),
    "pretrain-joint": task("classify", classes, KIND, base=TUNING, before=pretrained("text", "flat", joint=True)),
    "pretrain-replay": task("detect", boxes, base=TUNING, before=pretrained("text", "flat", buffer={"loss": "replay"})),
    "pretrain-unet": Scenario(base=TUNING, before=pretrained("flat", network="unet", unet={"widths": [8, 16]})),
    "init": Scenario(base=TUNING, before=first_model),
    "resume": Scenario(before=shorter_run),
    "resume-ema": method("ema", before=shorter_run),
    "resume-count": task("count", dots, {"count.optimizers": "separate"}, before=shorter_run),
    "cross-validation": Scenario(train={"fold": "cv", "methods": ["postprocessing"]}, steps=12, after=exported),
    "fold-all": Scenario(train={"fold": "all", "seed": 3}),
    "ensemble": Scenario(after=ensembles),
    "predict-blocks": Scenario(stacks, after=BLOCKS),
    "predict-tta": Scenario(settings={"network.dropout": 0.1}, after=TRANSFORMS),
    "predict-windows": Scenario(after=WINDOWS),
    "export": Scenario(after=exported),
}


def digest(array):
    bits = hashlib.sha256(array.tobytes()).hexdigest()
    return f"{array.dtype}{list(array.shape)} {bits[:16]}"


def flattened(value, path):
    """Return the leaves of nested data by their dotted paths. A list of plain values is one leaf."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {path.removesuffix("."): json.dumps(value)}
    leaves = {}
    for key, item in value.items():
        if key not in UNSTEADY:
            leaves |= flattened(item, f"{path}{key}.")
    return leaves


def results(folder):
    """Return the digests and the numbers of what a scenario left in its folder."""
    found = {part: {} for part in (*RESULTS, "plan")}
    for path in sorted(folder.rglob("*.*")):
        name = path.relative_to(folder).as_posix()
        if "/." in name or "/tensorboard/" in name or path.is_dir():
            continue
        if path.name in ("final.safetensors", "best.safetensors", "export.safetensors"):
            with safe_open(path, "np") as file:
                found["weights"] |= {f"{name}:{key}": digest(file.get_tensor(key)) for key in file.offset_keys()}
                record = json.loads(file.metadata()["segwright"])
            if path.stem == "final":
                found["plan"] |= flattened(record.get("plan"), f"{name}:")
        elif path.name in ("validation.json", "stages.json") or name.startswith("evaluate-"):
            text = path.read_text().replace(str(folder), "")
            found["scores"] |= flattened(json.loads(text), f"{name}:")
        elif name.startswith("predictions/") or path.parent.name == "validation":
            if path.suffix == ".csv":
                found["predictions"][name] = digest(np.frombuffer(path.read_bytes(), np.uint8))
            elif path.suffix != ".json":
                volume = segwright.read(path)
                found["predictions"][name] = digest(np.asarray(volume.array))
                found["predictions"][f"{name}:affine"] = digest(volume.affine)
    return found


def run(scenario, folder):
    shutil.rmtree(folder, ignore_errors=True)
    scenario.data(folder / "data")
    more = scenario.before(scenario, folder) if scenario.before else {}
    train(scenario, folder, **more)
    predict(scenario, folder)
    if scenario.after:
        scenario.after(scenario, folder)
    return results(folder)


def differences(old, new):
    lines = [f"changed {key}: {old[key]} -> {new[key]}" for key in old if key in new and old[key] != new[key]]
    lines += [f"added {key}: {new[key]}" for key in new if key not in old]
    lines += [f"removed {key}: {old[key]}" for key in old if key not in new]
    return lines


def compared(old, new, most):
    """Return whether the results are the same, a verdict, and up to `most` differences of each part."""
    changes = {part: differences(old[part], new[part]) for part in new}
    counts = [f"{part} ({len(changes[part])} of {len(old[part])})" for part in RESULTS if changes[part]]
    verdict = f"DIFFERENT {', '.join(counts)}" if counts else "same"
    if changes["plan"]:
        verdict += f"; for information, {len(changes['plan'])} keys of the plan differ"
    details = [f"    {part}: {line}" for part, lines in changes.items() for line in lines[:most]]
    return not counts, verdict, details


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare", "list"])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="scenario")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs and data, replacing DIR/SCENARIO")
    parser.add_argument("--most", type=int, default=5, help="the differences to show of each part [default: 5]")
    options = parser.parse_intermixed_args()
    if options.action == "list":
        print("\n".join(SCENARIOS))
        return 0
    if options.file is None:
        parser.error("give the recording's file")
    if options.action == "compare" and not options.file.exists():
        parser.error(f"{options.file} does not exist")
    for pattern in options.patterns:
        if not any(fnmatch(name, pattern) for name in SCENARIOS):
            parser.error(f"no scenario matches {pattern}")
    names = [name for name in SCENARIOS if any(fnmatch(name, pattern) for pattern in options.patterns)]
    recording = json.loads(options.file.read_text()) if options.file.exists() else {}
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print(f"Segwright is {Path(segwright.__file__).parent}")
    failed = []
    for name in names:
        start = time.perf_counter()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                found = run(SCENARIOS[name], Path(options.keep or scratch).resolve() / name)
        except Exception as error:
            passed, verdict, details = False, f"RAISED {error!r}", [traceback.format_exc(-3)]
        else:
            if options.action == "record":
                recording[name] = found
                options.file.write_text(json.dumps(recording))
                passed, verdict, details = True, "recorded", []
            elif name in recording:
                passed, verdict, details = compared(recording[name], found, options.most)
            else:
                passed, verdict, details = False, "NOT RECORDED", []
        print(f"{name:26} {time.perf_counter() - start:5.1f} s  {verdict}", *details, sep="\n", flush=True)
        if not passed:
            failed.append(name)
    print(f"{len(names) - len(failed)} of {len(names)} passed.", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
