"""How often `check` blames sound labels, and how often it catches misplaced ones, on the public data sets.

    python benchmarks/checks.py [NAME ...]

Sound labels are tried as the whole set, in random subsets, and with each class alone. Then the labels of eight cases
of the same shape are harmed, one at a time and all together. It takes about three minutes. The exit status is 1 if a
whole set gets a false warning, or over 1% of its subsets do.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from data import SEGMENTATION_SETS, public_set
from measuring import parser, verdict

import segwright
from segwright.errors import Faults
from segwright.logs import record_log, silence_log
from segwright.planning.alignment import Alignment, measure_alignment
from segwright.planning.misplacement import warn_of_misplaced_labels
from segwright.runs.opening import open_data
from segwright.volumes.box import Array
from segwright.volumes.ids import find_touching_voxels
from segwright.volumes.orientation import canonical_orientation

SUBSET_SIZES = (1, 2, 3, 5, 8, 16)
SUBSETS_A_SIZE = 50
HARMED_CASES = 8
SHIFT = 0.08  # of the image's side, along y and x
MOST_FALSE = 0.01

Pair = tuple[Array, Array]


def pairs_in(data: Path) -> Iterator[Pair]:
    """Yields each case's image and classes, as the checks see them."""
    opened = open_data([data], {}, Faults(), keep=False)
    for case in opened.dataset.cases.values():
        image, label = opened.reader.read(case)
        orientation = canonical_orientation(image, opened.dims)
        mask = orientation.apply(label).array[0]
        if opened.reader.task == "instances":
            mask = (mask > 0) & ~find_touching_voxels(mask)
        classes = mask > 0 if mask.max() == 255 else mask
        yield orientation.apply(image).array, classes.astype(np.uint8)


def is_blamed(alignments: Sequence[Alignment | None]) -> bool:
    with record_log(instead=True) as notes:
        warn_of_misplaced_labels({Path(str(n)): case for n, case in enumerate(alignments) if case}, ["any"])
    return bool(notes.warnings)


def subsets_blamed(alignments: Sequence[Alignment | None]) -> list[bool]:
    rng = np.random.default_rng(0)
    return [
        is_blamed([alignments[n] for n in rng.choice(len(alignments), size, replace=False)])
        for size in SUBSET_SIZES
        for _ in range(SUBSETS_A_SIZE * (size < len(alignments)))
    ]


def catches(pairs: Sequence[Pair], labels: Sequence[Array]) -> str:
    """Returns the share of the harmed labels that are caught alone among sound ones, and whether all together are."""
    sound = [measure_alignment(*pair) for pair in pairs]
    harmed = [measure_alignment(image, label) for (image, _), label in zip(pairs, labels, strict=True)]
    alone = np.mean([is_blamed([*sound[:n], case, *sound[n + 1 :]]) for n, case in enumerate(harmed)])
    return f"{alone:.0%} / {'yes' if is_blamed(harmed) else 'no'}"


def report_catches(pairs: Sequence[Pair]) -> None:
    some = pairs[:HARMED_CASES]
    step = round(SHIFT * np.median([label.shape[-1] for _, label in some]))
    harms: dict[str, Callable[[Array], Array]] = {
        "flipped along y": lambda label: np.flip(label, -2),
        "along x": lambda label: np.flip(label, -1),
        "shifted": lambda label: np.roll(label, (step, step), (-2, -1)),
    }
    found = {name: catches(some, [harm(label) for _, label in some]) for name, harm in harms.items()}
    square = [pair for pair in pairs if pair[1].shape[-2] == pair[1].shape[-1]][:HARMED_CASES]
    if square:
        found["transposed"] = catches(square, [label.swapaxes(-2, -1) for _, label in square])
    shapes = [label.shape for _, label in pairs]
    commonest = max(shapes, key=shapes.count)
    alike = [pair for pair in pairs if pair[1].shape == commonest][:HARMED_CASES]
    if len(alike) > 2:
        found["shuffled"] = catches(alike, [label for _, label in alike[1:] + alike[:1]])
    print("  caught in one / in all: " + "; ".join(f"{name} {text}" for name, text in found.items()))


def measure(data: Path) -> bool:
    print(data.name)
    for warning in segwright.check(data)["warnings"]:
        print(f"  check warns: {warning}")
    with silence_log(True):
        pairs = list(pairs_in(data))
    classes = sorted({value for _, label in pairs for value in np.unique(label)} - {0})
    variants = [[measure_alignment(*pair) for pair in pairs]]
    if len(classes) > 1:
        variants += [[measure_alignment(image, label == value) for image, label in pairs] for value in classes]
    wholes = [is_blamed(variant) for variant in variants]
    subsets = [blamed for variant in variants for blamed in subsets_blamed(variant)]
    print(f"  falsely blamed: {sum(wholes)} of {len(wholes)} whole sets, {sum(subsets)} of {len(subsets)} subsets")
    report_catches(pairs)
    return verdict("no false warning", not any(wholes) and sum(subsets) <= MOST_FALSE * len(subsets))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="NAME")
    given = options.parse_args()
    folders = [public_set(name) for name in given.names or SEGMENTATION_SETS]
    met = [measure(folder) for folder in folders]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
