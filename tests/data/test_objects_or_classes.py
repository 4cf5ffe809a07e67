"""Values that number objects, told from values that name classes."""

from pathlib import Path

import numpy as np
import pytest
import toy
from scipy.spatial import KDTree

import segwright
from segwright import InputError, Volume
from segwright.data.description import Description
from segwright.data.labels.conventions import SampledLabel, sample_labels
from segwright.data.labels.objects_or_classes import numbers_objects


def are_objects(masks, spacing=None):
    volumes = [Volume.from_spacing(mask[None], spacing) for mask in masks]
    sample = [SampledLabel(Path("a"), volume, frozenset(np.unique(volume.array).tolist())) for volume in volumes]
    return numbers_objects(sample, Description())


def discs(centres, radius, shape):
    away, nearest = KDTree(centres).query(np.moveaxis(np.indices(shape), 0, -1))
    return (nearest + 1) * (away < radius)


def atlas(subject, shape=(30, 34, 30)):
    """300 parcels of a ball, a little elsewhere in each subject."""
    is_brain = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) / shape - 0.5, axis=-1) < 0.47
    centres = np.random.default_rng(0).permutation(np.argwhere(is_brain))[:300]
    return discs(centres + np.random.default_rng(subject).normal(0, 0.5, centres.shape), 99, shape) * is_brain


def nuclei(seed, count):
    return toy.cells((128, 128), seed, count=count)[1]


@pytest.mark.parametrize("counts", [[73], [6], [30, 30], [5, 7, 6], [9, 40, 22, 61]])
def test_nuclei_are_objects(counts):
    assert are_objects([nuclei(seed, count) for seed, count in enumerate(counts)])


def test_parcels_are_classes():
    subjects = [atlas(subject) for subject in range(3)]
    assert not are_objects(subjects[:1], (1, 1, 1))
    radii = np.linalg.norm(np.moveaxis(np.indices((60, 68, 60)), 0, -1) / (60, 68, 60) - 0.5, axis=-1)
    cortex = np.kron(subjects[0], np.ones((2, 2, 2), int)) * (np.abs(radii - 0.42) < 0.015)
    assert not are_objects([cortex], (1, 1, 1))
    assert not are_objects(subjects)
    assert not are_objects([subjects[0], subjects[1].transpose(2, 0, 1)[::-1]])
    with pytest.raises(InputError, match=r"--task semantic .* --task instances"):
        are_objects(subjects[:1])  # with no voxel size, it may be a clump of cells


def test_teeth_and_vertebrae_are_classes():
    along = np.r_[np.linspace(-1, 1, 16), np.linspace(1, -1, 16)]
    teeth = np.c_[40 + np.repeat([0, 22], 16) - 15 * along**2, 128 + 110 * along]
    assert not are_objects([discs(teeth, 7, (80, 256))])
    spines = [discs(np.c_[10 + 12 * np.arange(n), 20 + np.sin(np.arange(n))], 5, (90, 40)) for n in (5, 6, 5)]
    assert not are_objects(spines)


def test_misnumbered_parcels_score_nothing(tmp_path):
    truth = atlas(0).astype(np.uint16)
    toy.save(tmp_path / "truth/a.nii", truth)
    toy.save(tmp_path / "out/a.nii", (truth % 300 + 1) * (truth > 0))
    assert segwright.evaluate(tmp_path / "out", tmp_path / "truth")["mean"]["dice"] == 0


def test_one_named_class_may_have_numbered_objects(tmp_path):
    toy.describe(toy.cell_pictures(tmp_path, 3), labels={"background": 0, "cell": 1})
    summary = segwright.check(tmp_path)["summary"]
    assert (summary["task"], list(summary["classes"])) == ("instances", ["cell"])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{case}.png", "labels/{case}/mask_{n}.png"),
        ("images/{case}.png", "labels/{case}/{case}_cell{n}.png"),
        ("{case}/images/{case}.png", "{case}/masks/{n}f3a9c07{case}1e.png"),
    ],
)
def test_a_mask_for_each_object_is_read_as_objects(tmp_path, image, mask):
    for seed, case in enumerate("ab"):
        picture, label = toy.cells((40, 40), seed, count=3 + seed)
        toy.save(tmp_path / "data" / image.format(case=case), picture)
        toy.save(tmp_path / f"out/{case}.png", label)
        for n in range(label.max()):
            toy.save(tmp_path / "data" / mask.format(case=case, n=n), 255 * (label == n + 1))
    found = segwright.check(tmp_path / "data")
    assert (found["summary"]["objects"]["count"], found["faults"]) == (7, [])
    assert segwright.evaluate(tmp_path / "out", tmp_path / "data")["objects"]["accuracy_50"] == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nuclei-dsb2018", True),
        ("em-medulla-fibsem", True),
        ("em-vnc-mito", False),
        ("abdomen-totalseg", False),
        ("ct-openkbp", False),
        ("mr-brats", False),
    ],
)
def test_small_subsets_of_real_labels(shared, name, expected):
    paths = sorted((shared / name).glob("labels*/*"))
    rng = np.random.default_rng(0)
    for size in range(1, min(len(paths), 7 if expected else 2) + 1):
        sample = sample_labels([(path, None) for path in rng.permutation(paths)[:size]], Description())
        assert numbers_objects(sample, Description()) is expected
