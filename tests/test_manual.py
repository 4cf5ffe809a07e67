"""The manual's commands run, on toy data and with a few steps in place of each budget. Its links lead somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import archives
import oracle
import pytest
import toy

import segwright

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHAPE = (16, 16, 8)
ORGANS = ("LIVERS", "KIDNEYS", "SPLEENS")
COPIES = dict.fromkeys(["DATA", *ORGANS], ".")
COPIES |= dict.fromkeys(["IMAGES", "NEW_IMAGES", "SCANS", "xrays", "scans"], "images")
COPIES |= dict.fromkeys(["TRUTH", "TRUE_MASKS", "NEW_MASKS", "OLD_MASKS"], "labels")
NNUNET = ("NNUNET_MODEL_FOLDER", "Dataset004_Hippocampus/nnUNetTrainer__nnUNetPlans__3d_fullres")
ELSEWHERE = ("--with freeze", "--task regress", "=pyramid", ".onnx", ".zip", "segwright demo")
"""They need a package or take long, and other tests run them."""


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    lines = (line for block in blocks for line in block.splitlines() if line.startswith("segwright "))
    return [line for line in lines if "[" not in line and not any(part in line for part in ELSEWHERE)]


def shortened(line):
    words = shlex.split(re.sub(r"--(time|steps) \w+", "", line).replace("cuda:0,1", "cpu"), comments=True)[1:]
    words = [{"2GB": "20GB", "patch=32,96,96": "patch=16,16,16"}.get(word, word) for word in words]
    steps = 60 if {"search", "dendrites"} & {*words} else 2
    small = ["--set", "patch=16", "--set", "network.widths=4,4,4", "--set", "validation.times=3"] * (steps == 60)
    if steps == 2 and not {"--init", "--config", "preset=nnunet"} & {*words}:
        small = ["--set", "network.widths=4,4,4", "--set", "batch=2"]
    budget = {"train": ["--steps", steps, *small], "plan": ["--steps", 2], "pretrain": ["--steps", 2]}
    return [*words, *map(str, budget.get(words[0], []))]


@pytest.fixture(scope="module")
def toy_data(make_once):
    """Smaller than the usual volumes, since no command here has to learn anything."""
    return make_once("manual", lambda data: toy.volumes(data, shape=SHAPE))


def lay_out(words, toy_data, toy_run):
    """What the command takes for granted."""
    for word in [*words, *(["xrays", "scans"] if "config.yaml" in words else [])]:
        if Path(word).exists():
            continue
        if word == "DATA" and "cv" in words:
            toy.volumes(Path(word), 2, SHAPE)  # so two folds, not five
        elif word in COPIES:
            shutil.copytree(toy_data / COPIES[word], word)
            if word in ORGANS:
                toy.describe(Path(word), labels={word.lower(): 3, "tumour": 7})
        elif word in ("MODEL", "RUN") and words[words.index(word) - 1] != "-o":
            shutil.copytree(toy_run, word)
        elif word in NNUNET:
            shutil.copytree(oracle.model(Path("nnunet"), {"own": oracle.configuration()}), word)
        elif word == "ARCHIVE":
            archives.archive(Path(word), 2)
        elif word == "UNLABELLED":
            toy.save(Path(word, "new.nii.gz"), toy.blobs(SHAPE, 99)[0])
        elif word == "CELLS":
            toy.stained_pictures(Path(word), 3)
        elif word == "movie.ome.tif":
            toy.save_ome(Path(word), toy.cell_movie()[0], "TCYX")
        elif word == "volume.zarr":
            segwright.read(toy_data / "images/case0.nii.gz").save(word)
    rows = "".join(f"case{n},{'ab'[n % 2]},some words {n},{'ab'[n % 2]}\n" for n in range(6))
    files = {"notes.csv": f"case,view,text,diagnosis\n{rows}", "reports.jsonl": '{"text": "a b"}\n{"text": "b c"}\n'}
    files |= {"Base.yaml": "INFERENCE: {IMAGE_NAME: images/case0.nii.gz}", "Overlay.yaml": "SOLVER: {MOMENTUM: 0.8}"}
    files["config.yaml"] = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs/how-to/pretraining.md").read_text("utf-8"), re.DOTALL
    )[1]
    files |= {"DATA/cases.csv": files["notes.csv"]} if "target=view" in words else {}
    for name, text in files.items():
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem == "designing"))
        for page in PAGES
        if commands(page)
    ],
)
@pytest.mark.integration
def test_its_commands_run(page, command, toy_data, toy_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in map(shortened, commands(page)):
        if words[0] == "train":
            shutil.rmtree(words[words.index("-o") + 1], ignore_errors=True)
        lay_out(words, toy_data, toy_run)
        result = command(*words)
        assert result.status == 0, (words, result.err)


def test_the_readmes_python_runs(toy_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(toy_data, "DATA")
    toy.save(tmp_path / "scan.nii.gz", toy.blobs((28, 24, 16), 9)[0])
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[1]
    exec(code.replace('time="60s"', "steps=2"), {})
    assert segwright.read("masks/scan.nii.gz").shape == (28, 24, 16)


def test_the_reference_is_current():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert made["reference"]() == made["PAGE"].read_text("utf-8"), "run docs/make_reference.py"


def test_each_link_has_its_page_and_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            known = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in known, (page.name, path, anchor)


def test_each_page_that_the_source_names_exists():
    for file in (ROOT / "src").rglob("*"):
        if file.suffix in (".py", ".html"):
            for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8")):
                assert (ROOT / page).exists(), f"{file.relative_to(ROOT)} names {page}"
