"""Stored predictions stay known: those with release 0.1's marks, and those with records. Never regenerate them."""

import shutil
from pathlib import Path

import pytest

import segwright
from segwright import InputError
from segwright.volumes.saving import is_unedited_output

SAMPLES = Path(__file__).parent / "samples"
KINDS = SAMPLES / "kinds-1"
IMAGE = KINDS / "pictures/images/case0.png"
JOBS = {
    "masks": ("methods", IMAGE),
    "objects": ("instances", KINDS / "cells/images/case0.png"),
    "classes": ("classify", KINDS / "classes"),
}


@pytest.fixture
def marked(tmp_path):
    return shutil.copytree(SAMPLES / "marks-1", tmp_path / "marked")


def test_marked_files_are_known_until_they_are_edited(marked):
    texts = [*marked.rglob("*.csv"), marked / "plan.yaml", marked / "scores.json"]
    masks = [path for path in (marked / "formats").iterdir() if path.suffix != ".zraw"]
    assert all(map(is_unedited_output, [*texts, *masks, *(KINDS / "exports").iterdir()]))
    assert not is_unedited_output(KINDS / "methods/checkpoints/final.safetensors")
    for path in texts:
        path.write_text(path.read_text("utf-8").replace("\n", ",mine\n", 1), "utf-8")
    next(path for path in (marked / "formats/f9.zarr/0").rglob("0") if path.is_file()).unlink()
    assert not any(map(is_unedited_output, [*texts, marked / "formats/f9.zarr"]))


@pytest.mark.parametrize("folder", JOBS)
def test_the_command_that_made_marked_results_can_be_repeated(marked, folder):
    model, images = JOBS[folder]
    (path,) = segwright.predict(KINDS / model, images, marked / folder, quiet=True)
    assert (path.parent / ".segwright" / f"{path.name}.json").exists()


def test_another_result_replaces_a_marked_one_only_with_overwrite(marked):
    mask = marked / "masks/case0.png"
    before = mask.read_bytes()
    with pytest.raises(InputError, match=r"unrecorded model.*--overwrite"):
        segwright.predict(KINDS / "grown", IMAGE, mask.parent)
    assert mask.read_bytes() == before
    segwright.predict(KINDS / "grown", IMAGE, mask.parent, overwrite=True)
    assert [path.name for path in mask.parent.glob("[!.]*")] == ["case0.png"]
    assert mask.read_bytes() != before


def test_a_new_case_joins_marked_results_with_a_warning(marked, caplog):
    segwright.predict(KINDS / "methods", IMAGE.with_name("case1.png"), marked / "masks", confidence=True)
    assert "may be another model's: case0" in caplog.text
    assert len((marked / "masks/confidence.csv").read_text("utf-8").splitlines()) == 3


def test_records_know_their_model_and_input(tmp_path):
    out = shutil.copytree(SAMPLES / "records-1", tmp_path / "out")
    with pytest.raises(InputError, match="another model"):
        segwright.predict(KINDS / "grown", IMAGE, out)
    assert segwright.predict(KINDS / "methods", IMAGE, out) == [out / "case0.png"]
    record = out / ".segwright/case0.png.json"
    record.write_text(record.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="has format 2"):
        segwright.predict(KINDS / "methods", IMAGE, out)
