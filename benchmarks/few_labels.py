"""Dice on unseen patients from scribbles, from a few labels among unlabelled images, and from suggested cases.

python benchmarks/few_labels.py WORK SET VARIANT... [-- FLAGS OF TRAIN]. Each score is kept in WORK/scores.jsonl.

    dense, scribbles     All patients' labels, or their strokes: the set's own, or else those of strokes.py
    few                  The labels of four patients alone
    consistency, self-training, pretrained
                         The same labels, and the other patients' images: by either method, or by pre-training
    random, suggested    Two patients, and three rounds that each add two cases and go on from the last model
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from data import public_set
from held_out import SETS, divide, score
from strokes import write_strokes

import segwright

FEW = 4
ROUNDS = 3
PER_ROUND = 2
PRETRAINING = "network: unet\nstages:\n  - data: {images}\n"


def run(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "segwright", *map(str, words)], check=True, capture_output=True)


def lay_out(known: Path, data: Path, labelled: list[str] | None, folder: str = "labels") -> Path:
    """Link a data set that has all the images, and the labels of those files alone."""
    shutil.rmtree(data, ignore_errors=True)
    (data / folder).mkdir(parents=True)
    (data / "images").symlink_to(known / "images")
    for file in [*(known / folder).iterdir(), *known.glob("*.json")]:
        if labelled is None or file.name in labelled or file.suffix == ".json":
            (data / file.relative_to(known)).symlink_to(file)
    return data


def choose_patients(name: str, known: Path, count: int, seed: int) -> list[str]:
    files = {file.name: re.match(SETS[name].patient, file.name)[0] for file in (known / "labels").iterdir()}
    chosen = np.random.default_rng(seed).permutation(sorted(set(files.values())))[:count]
    return [file for file, patient in files.items() if patient in chosen]


def add_scribbles(name: str, known: Path) -> None:
    if (known / "scribbles").exists():
        return
    if not (public_set(name) / "scribbles").exists():
        print(f"{name}: {write_strokes(known / 'labels', known / 'scribbles'):.2%} of the voxels are drawn.")
        return
    (known / "scribbles").mkdir()
    for file in (known / "labels").iterdir():
        shutil.copyfile(public_set(name) / "scribbles" / file.name, known / "scribbles" / file.name)


def train_and_score(name: str, root: Path, data: Path, folder: Path, flags: list[object]) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    run("train", data, "-o", folder / "run", "--fold", "all", *flags)
    run("predict", folder / "run", root / "unseen/images", "-o", folder / "masks")
    scores = segwright.evaluate(folder / "masks", root / "unseen", threshold=0) if is_binary(root) else None
    return scores["mean"]["dice"] if scores else score(name, folder / "masks", root / "unseen")


def is_binary(root: Path) -> bool:
    return segwright.read(min((root / "unseen/labels").iterdir())).array.max() == 255


def label_in_rounds(name: str, root: Path, variant: str, folder: Path, flags: list[object], seed: int) -> list[float]:
    known = root / "known"
    files = {file.name.split(".")[0]: file.name for file in sorted((known / "labels").iterdir())}
    labelled = choose_patients(name, known, 2, seed)
    rng = np.random.default_rng(seed)
    scores = []
    for number in range(ROUNDS + 1):
        earlier = folder / str(number - 1) / "run"
        if number and variant == "random":
            labelled += rng.permutation([file for file in files.values() if file not in labelled])[:PER_ROUND].tolist()
        elif number:
            labelled += [files[row["case"]] for row in segwright.suggest(earlier, known / "images", n=PER_ROUND)]
        data = lay_out(known, folder / f"data{number}", labelled)
        start = ["--init", earlier] * bool(number)
        scores.append(train_and_score(name, root, data, folder / str(number), [*flags, *start]))
    return scores


def measure(name: str, root: Path, variant: str, flags: list[object]) -> object:
    known = root / "known"
    seed = int(str(flags[flags.index("--seed") + 1])) if "--seed" in flags else 0
    folder = root / re.sub(r"\W+", "-", " ".join(map(str, [variant, *flags])))
    if variant in ("random", "suggested"):
        return label_in_rounds(name, root, variant, folder, flags, seed)
    if variant == "scribbles":
        add_scribbles(name, known)
    labelled = None if variant in ("dense", "scribbles") else choose_patients(name, known, FEW, seed)
    data = lay_out(known, folder.with_suffix(".data"), labelled, variant if variant == "scribbles" else "labels")
    if variant == "pretrained":
        stage = folder.with_suffix(".pretraining")
        stage.with_suffix(".yaml").write_text(PRETRAINING.format(images=known / "images"))
        seconds = float(str(flags[flags.index("--time") + 1]).removesuffix("s"))
        run("pretrain", stage.with_suffix(".yaml"), "-o", stage, "--time", f"{seconds / 2}s")
        flags = [*flags, "--init", stage, "--time", f"{seconds / 2}s"]
    method = ["--with", variant] * (variant in ("consistency", "self-training"))
    return train_and_score(name, root, data, folder, [*flags, *method])


def main() -> None:
    words, _, flags = " ".join(sys.argv[1:]).partition(" -- ")
    work, name, *variants = words.split()
    root = Path(work).resolve() / name
    if not root.exists():
        divide(name, root)
    for variant in variants:
        result = measure(name, root, variant, [*(flags or "--time 180s").split()])
        line = json.dumps({"set": name, "variant": variant, "flags": flags, "dice": np.round(result, 4).tolist()})
        print(line, flush=True)
        with (Path(work) / "scores.jsonl").open("a") as file:
            file.write(line + "\n")


if __name__ == "__main__":
    main()
