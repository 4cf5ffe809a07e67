"""What the shortcuts of prediction cost in Dice and save in work, and the time from file to file.

    python benchmarks/shortcuts.py [dice] [time] [--runs FOLDER] [--earlier SOURCE]

`dice` predicts each set's held-out cases in every way, beside windows that all overlap by half. `time` needs
--earlier, the `src` folder of an earlier release, and times both releases, each with a model that it trained itself.
Missing runs are trained first, for minutes each. With all runs kept, each part takes about four minutes on two cores.
Run nothing else meanwhile. The exit status is 1 if a target is missed.
"""

import argparse
import math
import sys
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numpy as np
import scipy
import torch
from data import public_set
from measuring import SEGWRIGHT, earlier_release, run, verdict, workplace

import segwright
from segwright.engine.devices import find_device
from segwright.engine.hardware import fastest_precision, keep_freed_memory
from segwright.inference import model as model_module
from segwright.inference import sliding_window
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.names import image_files, stem

STEPS = 400
SETS = {
    "mr-acdc": (),
    "ct-openkbp": (),
    "hippocampus": ("--set", "patch=[24,24,24]", "--set", "wide_windows=true"),  # most windows hold a border
    "fundus-chase": (),
    "path-nuinsseg": ("--set", "input_scale=[1,1]"),  # on a coarser grid, one window would hold the whole image
}
REFERENCE = "every window"
DEFAULT = "default"
MAX_DICE_LOSS = 0.002
MIN_FOUND_FRACTION = 0.1  # of an object's voxels; a mask that covers less has only grazed it
CT_SHAPE = (512, 512, 200)
CT_NOISE = 10  # in Hounsfield units
FASTER = {"fp32": 4, "bf16": 3}
TIMINGS = 2


def train(command: tuple[object, ...], name: str, folder: Path) -> Path:
    """Return the set's run in the folder, and train it unless it is finished."""
    if not (folder / name / "validation.json").exists():
        run(*command, "train", public_set(name), "-o", folder / name, "--steps", STEPS, *SETS[name])
    return folder / name


def held_out(name: str, run_folder: Path) -> list[tuple[Path, Path]]:
    """Return the image and the label of each case that the run was validated on."""
    cases = set(map(stem, image_files(run_folder / "validation")))
    folders = [next(public_set(name).glob(pattern)) for pattern in ("images*", "labels*")]
    pairs = zip(*(sorted(image_files(folder)) for folder in folders), strict=True)
    return [(image, label) for image, label in pairs if stem(image) in cases]


def list_ways(model: Model) -> dict[str, AbstractContextManager[object]]:
    """Return, for each way to cover an image, a context in which the model predicts that way."""
    plain = model.preprocessor.plan.model_copy(update={"wide_windows": False})
    return {
        REFERENCE: patch.object(model.preprocessor, "plan", plain),
        DEFAULT: nullcontext(),
        "draft alone": patch.object(sliding_window, "_MAX_DOUBT", 1),
        "wide windows": patch.object(model_module, "plan_tiling", return_value=None),
    }


def predict(model: Model, images: list[Path]) -> tuple[list[Array], float]:
    """Return the masks, and the network's mean FLOPs for a case."""
    flops = []
    compute = model.ensemble._compute_features

    def count(network: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
        flops.append(len(windows) * model.ensemble.architecture.cost(tuple(windows.shape[2:])).flops)
        return compute(network, windows)

    with patch.object(model.ensemble, "_compute_features", count):
        masks = [model.predict(image).array[0] for image in images]
    return masks, sum(flops) / len(images)


def uniform_fraction(model: Model, images: list[Path]) -> float:
    """Return the share of the windows that hold a single value, as air and padding do once they are clipped."""
    are_uniform = []
    for image in images:
        values, inverse = model.preprocessor.preprocess(model.preprocessor.open(image))
        windows = model.sliding_window(inverse.resize.new, Options())
        for corner in product(*windows.corners):
            window = values[:, *Box.of(windows.window, corner).clipped(windows.shape).slices].flatten(1)
            are_uniform.append(bool((window.amax(1) - window.amin(1)).max() < 1e-4))
    return float(np.mean(are_uniform))


def mean_dice(masks: list[Array], labels: list[Array], values: tuple[int, ...]) -> float:
    """Return the mean over the classes of their mean Dice in the cases that have them."""
    means = []
    for value in values:
        pairs = [(mask == value, label == value) for mask, label in zip(masks, labels, strict=True) if value in label]
        means += [np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])] if pairs else []
    return float(np.mean(means))


def covered_fractions(masks: list[Array], labels: list[Array], values: tuple[int, ...]) -> Array:
    """Return how much of each connected component of the labels has its class in the masks."""
    fractions = []
    for (mask, label), value in product(zip(masks, labels, strict=True), values):
        ids, count = scipy.ndimage.label(label == value, np.ones((3,) * label.ndim))
        hits = np.bincount(ids[mask == value], minlength=count + 1)
        fractions += (hits[1:] / np.bincount(ids.ravel())[1:]).tolist()
    return np.array(fractions)


def compare_ways(name: str, runs: Path) -> bool:
    """Print each way's Dice, lost objects and work on one set. Return whether the default meets its targets."""
    run_folder = train(SEGWRIGHT, name, runs)
    model = segwright.load(run_folder, postprocessing=False, device="cpu")
    cases = held_out(name, run_folder)
    images = [image for image, _ in cases]
    labels = [segwright.read(label).array[0] for _, label in cases]
    values = model.labels.values[1:]
    print(f"{name}, {len(cases)} cases; {uniform_fraction(model, images):.1%} of the windows are uniform", flush=True)
    dice = {}
    covered = {}
    lost = {}
    for way, context in list_ways(model).items():
        with context:
            masks, flops = predict(model, images)
        dice[way] = mean_dice(masks, labels, values)
        covered[way] = covered_fractions(masks, labels, values)
        found = covered[REFERENCE] >= MIN_FOUND_FRACTION
        missed = (covered[REFERENCE] > 0) & (covered[way] == 0)
        lost[way] = int((missed & found).sum())
        objects = f"lost {lost[way]} of {found.sum()} objects, and {(missed & ~found).sum()} that were only grazed"
        print(f"  {way:13} Dice {dice[way]:.4f}, {flops / 1e9:4.0f} GFLOP a case, {objects}", flush=True)
    is_met = dice[DEFAULT] >= dice[REFERENCE] - MAX_DICE_LOSS and not lost[DEFAULT]
    return verdict(f"the default loses at most {MAX_DICE_LOSS} of Dice, and no object", is_met)


def write_large_ct(source: Path, target: Path) -> None:
    """Write the same scan at a scanner's size and with its noise, which is what makes a file slow to decompress."""
    image = nib.load(source)
    small = torch.from_numpy(image.get_fdata(dtype=np.float32))
    array = torch.nn.functional.interpolate(small[None, None], CT_SHAPE, mode="trilinear")[0, 0].numpy()
    array += CT_NOISE * np.random.default_rng(0).standard_normal(CT_SHAPE, np.float32)
    steps = np.divide(image.shape, CT_SHAPE)
    change = np.diag([*steps, 1])
    change[:3, 3] = (steps - 1) / 2
    nib.save(nib.Nifti1Image(np.rint(array).astype(np.int16), image.affine @ change), target)


def compare_times(name: str, runs: Path, earlier: Path, work: Path) -> bool:
    """Print both releases' best time on one set, and return whether this one is fast enough."""
    earlier_command = earlier_release(earlier)
    ours = train(SEGWRIGHT, name, runs)
    theirs = train(earlier_command, name, runs / "earlier")
    images = [image for image, _ in held_out(name, ours)]
    if name == "ct-openkbp":
        write_large_ct(images[0], work / "ct.nii.gz")
        images = [work / "ct.nii.gz"]
    best = [math.inf, math.inf]
    for repeat, (index, (command, model)) in product(
        range(TIMINGS), enumerate([(SEGWRIGHT, ours), (earlier_command, theirs)])
    ):
        ran = run(*command, "predict", model, *images, "-o", work / f"{name}-{index}-{repeat}", "--device", "cpu")
        print(f"{name}, {len(images)} case(s), {'the earlier release' if index else 'this release'}: {ran}", flush=True)
        best[index] = min(best[index], ran.seconds)
    wanted = FASTER[fastest_precision(find_device("cpu"))]
    return verdict(f"{best[1] / best[0]:.2f} times as fast; target {wanted}", best[1] / best[0] >= wanted)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("parts", nargs="*", metavar="PART", help="dice, time")
    options.add_argument("--runs", type=Path, help="a folder that keeps the runs, for the next time")
    options.add_argument("--earlier", type=Path, help="the src folder of an earlier release")
    given = options.parse_args()
    parts = given.parts or (["dice", "time"] if given.earlier else ["dice"])
    if set(parts) - {"dice", "time"} or ("time" in parts and not given.earlier):
        options.error("The parts are dice and time, and time needs --earlier.")
    keep_freed_memory()
    met = []
    with workplace(None) as work:
        runs = given.runs or work / "runs"
        if "dice" in parts:
            met += [compare_ways(name, runs) for name in SETS]
        if "time" in parts:
            met += [compare_times(name, runs, given.earlier, work) for name in ("mr-acdc", "ct-openkbp")]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
