"""A slide that is four fifths glass against its tissue alone, in time, CPU time and peak memory.

    python benchmarks/slides.py [--side 40000] [--model RUN] [--memory 2GB] [--format geojson]

Both are pyramids of JPEG tiles. The tissue is MoNuSeg's images, side by side. On the slide it is two oval sections,
and the glass has noise, uneven light and dust. Alone, it is a square of the same area. Without `--model`, a very small
network is trained first: the less the tissue costs, the more the glass shows. It takes about 15 minutes on one core.
The exit status is 1 if a target is missed. `--keep FOLDER` keeps the slides and the results.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tifffile
from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace
from PIL import Image

from segwright.inference.memory import parse_size

TILE = 256
TISSUE_FRACTION = 0.2
SECTIONS = ((0.33, 0.30, 0.6), (0.70, 0.68, 0.4))  # each one's centre, and its part of the tissue
ELONGATION = 1.4
SPECKS_PER_GIGAPIXEL = 40  # as dark as nuclei
GRAINS_PER_GIGAPIXEL = 1000  # faint
MICRONS = 0.25
SMALL_NETWORK = ("encoder.name=null", "network.widths=8,16,32", "patch=160", "batch=4", "wide_windows=true")
Painter = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""Returns the RGB tile whose pixels have their centres in those rows and columns of the full size, at that factor."""


def tissue_painter(data: Path) -> Painter:
    """Return a painter of endless tissue. The images are given one colour, as the parts of one section have."""
    images = np.stack([Image.open(path).crop((0, 0, 992, 992)) for path in sorted((data / "images").iterdir())[:16]])
    means = images.mean((1, 2), keepdims=True, dtype=np.float32)
    spreads = images.std((1, 2), keepdims=True, dtype=np.float32)
    images = ((images - means) / spreads * spreads.mean(0) + means.mean(0)).clip(0, 255).astype(np.uint8)
    mosaic = Image.fromarray(np.vstack([np.hstack(row) for row in np.split(images, 4)]))
    levels = {factor: np.asarray(mosaic.reduce(factor)) for factor in (1, 4, 16)}

    def paint(rows: np.ndarray, columns: np.ndarray, factor: int) -> np.ndarray:
        return levels[factor].take(rows // factor, 0, mode="wrap").take(columns // factor, 1, mode="wrap")

    return paint


def slide_painter(side: int, paint_tissue: Painter) -> Painter:
    random = np.random.default_rng(0)
    noise = random.normal(0, 2.5, (2 * TILE, 2 * TILE, 3)).astype(np.float32)
    dust = np.vstack(  # each one's y, x, radius and transparency
        [
            random.uniform((0, 0, 5, 0.4), (side, side, 30, 0.7), (round(SPECKS_PER_GIGAPIXEL * side**2 / 1e9), 4)),
            random.uniform((0, 0, 3, 0.88), (side, side, 10, 0.95), (round(GRAINS_PER_GIGAPIXEL * side**2 / 1e9), 4)),
        ]
    )

    def paint(rows: np.ndarray, columns: np.ndarray, factor: int) -> np.ndarray:
        inside = np.zeros((TILE, TILE), bool)
        for y, x, part in SECTIONS:
            squared_radius = part * TISSUE_FRACTION * side**2 / math.pi
            down = (rows - y * side) ** 2 * ELONGATION
            inside |= down[:, None] + (columns - x * side) ** 2 / ELONGATION < squared_radius
        if inside.all():
            return paint_tissue(rows, columns, factor)
        light = 2 * np.cos(2 * np.pi * columns / 2000) + 3 * columns / side  # the scanner's lanes, and a slope
        top, left = random.integers(TILE, size=2)
        tile = noise[top : top + TILE, left : left + TILE] / factor + np.float32(light[:, None] + (240, 239, 242))
        distances = np.abs(dust[:, :2] - (rows.mean(), columns.mean())).max(1)
        for y, x, radius, transparency in dust[distances < TILE * factor / 2 + dust[:, 2]]:
            near = np.ix_(np.abs(rows - y) < radius, np.abs(columns - x) < radius)
            tile[near] *= np.where(np.hypot(rows[near[0]] - y, columns[near[1]] - x) < radius, transparency, 1)[
                ..., None
            ]
        tile = np.rint(tile).clip(0, 255).astype(np.uint8)
        return np.where(inside[..., None], paint_tissue(rows, columns, factor), tile) if inside.any() else tile

    return paint


def write_slide(path: Path, side: int, paint: Painter) -> None:
    """Write a pyramidal OME-TIFF with a scanner's levels: 1, 4 and 16."""

    def paint_tiles(factor: int) -> Iterator[np.ndarray]:
        steps = np.arange(TILE) * factor + factor // 2
        starts = range(0, side // factor * factor, TILE * factor)
        return (paint(top + steps, left + steps, factor) for top in starts for left in starts)

    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as file:
        for factor in (1, 4, 16):
            metadata = {"axes": "YXS", "PhysicalSizeX": MICRONS, "PhysicalSizeY": MICRONS}
            file.write(
                paint_tiles(factor),
                shape=(side // factor, side // factor, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": 80},
                **({"subifds": 2, "metadata": metadata} if factor == 1 else {"subfiletype": 1}),
            )


def count_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--side", type=int, default=40_000)
    arguments.add_argument("--model", type=Path)
    arguments.add_argument("--memory", default="2GB")
    arguments.add_argument("--format")
    given = arguments.parse_args()
    data = public_set("path-monuseg")
    with workplace(given.keep) as work:
        model = given.model or work / "run"
        if not given.model:
            settings = [part for setting in SMALL_NETWORK for part in ("--set", setting)]
            run(*SEGWRIGHT, "train", data, "-o", model, "--task", "instances", "--steps", 200, *settings)
        paint_tissue = tissue_painter(data)
        write_slide(work / "tissue.ome.tif", round(given.side * math.sqrt(TISSUE_FRACTION)), paint_tissue)
        write_slide(work / "slide.ome.tif", given.side, slide_painter(given.side, paint_tissue))
        flags = ("--memory", given.memory, *(("--format", given.format) if given.format else ()))
        runs = {}
        cpu = {}
        for name in ("tissue", "slide"):
            before = count_cpu_seconds()
            runs[name] = run(*SEGWRIGHT, "predict", model, work / f"{name}.ome.tif", "-o", work / name, *flags)
            cpu[name] = count_cpu_seconds() - before
            objects = sum(len(table.read_bytes().splitlines()) - 1 for table in (work / name).glob("objects/*.csv"))
            print(f"{name}: {runs[name]}, {cpu[name]:.1f} s of CPU, {objects:,} objects", flush=True)
    ratio = runs["slide"].seconds / runs["tissue"].seconds
    results = [
        verdict(f"{ratio:.2f} times the time, of 1.3", ratio <= 1.3),
        verdict(f"{cpu['slide'] / cpu['tissue']:.2f} times the CPU time, of 1.3", cpu["slide"] <= 1.3 * cpu["tissue"]),
        verdict(f"under {given.memory}", runs["slide"].peak_bytes <= parse_size(given.memory)),
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
