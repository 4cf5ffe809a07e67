"""Small data sets that a network learns in seconds."""

import json

import nibabel as nib
import numpy as np
from PIL import Image
from scipy.spatial import KDTree

AFFINE = np.array([[-1.0, 0, 0, 30], [0, 1.0, 0, -12], [0, 0, 2.0, 7], [0, 0, 0, 1]])
TINY = {"network.widths": [8, 16], "patch": 16, "batch": 2}
"""Settings for tests that need a run, not a good model."""
TINY_FLAGS = ("--set", "network.widths=8,16", "--set", "patch=16", "--set", "batch=2")
BARE = TINY | {"validation.times": 1, "validation.batches": 1, "tensorboard.enabled": False, "report.private": True}
"""The settings of `TINY`, with one validation and no pictures."""
SMALL = {"network.widths": [8, 16], "patch": 32, "batch": 4}
"""Settings for tests that need a good model of `pictures`, but not the planner's."""
RUN_STEPS = 50
"""The length of the fixture `toy_run`."""


def blobs(shape, seed, values=(1, 2)):
    """A noisy image with a bright ball and a dark one, and their label."""
    rng = np.random.default_rng(seed)
    grid = np.indices(shape).T
    image, label = rng.normal(100, 8, shape), np.zeros(shape, np.int32)
    for value, brightness in zip(values, (60, -60), strict=False):
        for _ in range(100):
            centre = rng.uniform(0.25, 0.75, len(shape)) * shape
            ball = ((((grid - centre) / (0.2 * np.array(shape))) ** 2).sum(-1) < 1).T
            if not label[ball].any():
                break
        ball &= label == 0
        image[ball] += brightness
        label[ball] = value
    return image.astype(np.float32), label


def save(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        nib.save(nib.Nifti1Image(array, affine, dtype=array.dtype), path)
    else:
        Image.fromarray(array.astype(np.uint8)).save(path)
    return path


def volumes(root, count=6, shape=(28, 24, 16), values=(3, 7)):
    for index in range(count):
        image, label = blobs(shape, index, values)
        save(root / "images" / f"case{index}.nii.gz", image)
        save(root / "labels" / f"case{index}.nii.gz", label.astype(np.int16))
    return root


def pictures(root, count=5, shape=(40, 48), values=(255,), ending=".png"):
    for index in range(count):
        image, label = blobs(shape, index, values)
        save(root / "images" / f"case{index}{ending}", image)
        save(root / "labels" / f"case{index}.png", label)
    return root


def describe(root, **keys):
    (root / "dataset.json").write_text(json.dumps(keys))


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def dice(ours, theirs):
    return 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())


def cells(shape, seed, count=12, radius=5):
    """Bright balls, some of which touch, each with a dark rim and an id of its own."""
    rng = np.random.default_rng(seed)
    away = np.stack(
        [np.linalg.norm(np.indices(shape).T - c, axis=-1).T for c in _apart(rng, shape, count, 1.8 * radius)]
    )
    label = (rng.permutation(len(away))[away.argmin(0)] + 1) * (away.min(0) < radius)
    image = 60 + 140 * np.clip(1.15 - away.min(0) / radius, 0, 0.7) * (label > 0) + rng.normal(0, 4, shape)
    return image.clip(0, 255).astype(np.uint8), label.astype(np.uint16)


def neurons(shape, seed, count=40):
    """Cells that fill the volume, with dark walls and sparse ids."""
    rng = np.random.default_rng(seed)
    away, owner = KDTree(_apart(rng, shape, count, 7)).query(np.moveaxis(np.indices(shape), 0, -1), 2)
    image = 60 + 60 * np.minimum(away[..., 1] - away[..., 0], 2) + rng.normal(0, 4, shape)
    return image.clip(0, 255).astype(np.uint8), (owner[..., 0] * 1009 + 70000).astype(np.uint32)


def _apart(rng, shape, count, distance):
    centres = []
    for centre in rng.uniform(0, shape, (50 * count, len(shape))):
        if len(centres) < count and all(np.linalg.norm(centre - other) > distance for other in centres):
            centres.append(centre)
    return centres


def cell_pictures(root, count=6):
    for index in range(count):
        image, label = cells((56, 64), index)
        save(root / "images" / f"case{index}.png", image)
        save(root / "labels" / f"case{index}.png", label)
    return root


def dots(shape, seed, count):
    """A noisy image with small bright spots, and their indices."""
    rng = np.random.default_rng(seed)
    points = np.array(_apart(rng, shape, count, 7)).astype(int)
    away = KDTree(points).query(np.moveaxis(np.indices(shape), 0, -1))[0]
    return (50 + 150 * np.exp(-(away**2) / 8) + rng.normal(0, 4, shape)).clip(0, 255).astype(np.uint8), points


def dot_pictures(root, count=6):
    for index in range(count):
        image, points = dots((48, 56), index, 6 + 3 * index)
        label = np.zeros(image.shape)
        label[tuple(points.T)] = 255
        save(root / "images" / f"case{index}.png", image)
        save(root / "labels" / f"case{index}.png", label)
    return root


def boxes(shape, seed, count=4):
    """A noisy image with bright boxes and dark ones, and for each its class, its low corner and its high one."""
    rng = np.random.default_rng(seed)
    image, rows = rng.normal(120, 4, shape), []
    for number, centre in enumerate(_apart(rng, np.subtract(shape, 16), count, 20)):
        half = rng.integers(4, 8, len(shape))
        low, high = centre.astype(int) + 8 - half, centre.astype(int) + 8 + half
        image[tuple(map(slice, low, high))] += 80 - 160 * (number % 2)
        rows.append((("bright", "dark")[number % 2], low.tolist(), high.tolist()))
    return image.astype(np.uint8), rows


def box_pictures(root, count=10):
    lines = ["case,class,x0,y0,x1,y1"]
    for index in range(count):
        image, rows = boxes((56, 64), index)
        save(root / "images" / f"case{index}.png", image)
        lines += [f"case{index},{name},{x0},{y0},{x1},{y1}" for name, (y0, x0), (y1, x1) in rows]
    (root / "boxes.csv").write_text("\n".join(lines) + "\n")
    return root


def class_folders(root, count=10, shape=(24, 28), ending=".png"):
    for number, (name, sign) in enumerate((("bright", 1), ("dark", -1))):
        for index in range(count):
            image, _ = blobs(shape, number * count + index, (1,))
            save(root / name / f"{name[0]}{index}{ending}", 100 + sign * (image - 100))
    return root


def stained_cells(seed, shape=(56, 64)):
    """The channels GFP and DAPI, the nuclei's ids, and a class map: 1 for dim nuclei, and 4 for those with GFP."""
    nuclei, ids = cells(shape, seed)
    types = np.where(ids % 3 == 0, 4, 1) * (ids > 0)
    marker = np.random.default_rng(seed).normal(300, 20, shape) + 900 * (types == 4)
    return np.stack([marker, nuclei]).astype(np.uint16), ids, types.astype(np.uint8)


def save_ome(path, array, axes="CYX", names=("GFP", "DAPI"), **metadata):
    import tifffile

    path.parent.mkdir(parents=True, exist_ok=True)
    metadata |= {"axes": axes} | ({"Channel": {"Name": list(names)}} if names else {})
    tifffile.imwrite(path, array, ome=True, photometric="minisblack", metadata=metadata)
    return path


def stained_pictures(root, count=6, *, typed=False):
    for index in range(count):
        image, ids, types = stained_cells(index)
        save_ome(root / "images" / f"case{index}.ome.tif", image, PhysicalSizeX=0.5, PhysicalSizeY=0.5)
        save(root / "labels" / f"case{index}.png", ids)
        if typed:
            save(root / "classes" / f"case{index}.png", types)
    if typed:
        describe(root, labels={"background": 0, "negative": 1, "=GFP+": 4})
    return root


def cell_movie(frames=3):
    """A movie (t, c, y, x) of nuclei that move by a pixel a frame, and their ids."""
    image, ids, _ = stained_cells(20, (56, 64 + frames))
    return np.stack([image[..., n : n + 64] for n in range(frames)]), np.stack(
        [ids[:, n : n + 64] for n in range(frames)]
    )
