"""The report, in a real browser and as text."""

import ast
import base64
import csv
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from PIL import Image
from playwright.sync_api import sync_playwright

import segwright
from segwright.data.labels.scheme import Structure
from segwright.evaluation.evaluator import Evaluation, Pair
from segwright.evaluation.output import add_scores
from segwright.reports import page
from segwright.reports.drawing import Legend
from segwright.reports.overlays import draw_views
from segwright.reports.training_sections import outlook
from segwright.runs import saving
from segwright.storage.checkpoint import read_checkpoint

SCRIPT, FORMULA = "</script><script>alert(1)</script>", "=1+1"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def opened(browser):
    """Opens a file, and fails the test on any error, dialog or request."""
    tab, trouble = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, trouble.append)
    tab.on("request", lambda r: r.is_navigation_request() or r.url.startswith("data:") or trouble.append(r.url))

    def open_(path):
        tab.goto(path.as_uri())
        return tab

    yield open_
    tab.close()
    assert trouble == []


@pytest.fixture
def masks(toy_data, tmp_path):
    """Predictions that are the truth, shifted further in each case."""
    for index in range(6):
        truth = segwright.read(toy_data / "labels" / f"case{index}.nii.gz").array[0]
        toy.save(tmp_path / "masks" / f"case{index}.nii.gz", np.roll(truth, index, 0))
    return tmp_path / "masks"


def text_of(path):
    return " ".join(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", path.read_text("utf-8")).split())


def test_a_runs_page_has_every_part_in_order_and_its_slider_works(opened, toy_run):
    tab = opened(toy_run / "report.html")
    sections = [section.get_attribute("id") for section in tab.locator("section[id]").all()]
    assert sections == ["verdict", "outlook", "pictures", "curves", "plan", "time", "repeat"]
    scores = json.loads((toy_run / "validation.json").read_text())
    assert f"Mean Dice {scores['mean']['dice']:.3f} on 2 cases" in tab.inner_text("#verdict")
    assert all(name in tab.inner_text("#curves") for name in ("cross_entropy", "dice", "Pseudo-Dice", "Learning rate"))
    assert tab.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    view = tab.locator(".view").first
    view.locator("input").press("End")
    before = view.locator(".panels").screenshot(), view.locator("output").inner_text()
    view.locator("input").press("Home")
    assert view.locator(".panels").screenshot() != before[0]
    assert int(view.locator("output").inner_text()) < int(before[1])
    tab.uncheck("#errors")
    assert not tab.locator('[data-layer="3"]').first.is_visible()


def test_planes_have_true_proportions_and_the_table_sorts(opened, masks, toy_data, tmp_path):
    segwright.evaluate(masks, toy_data, report=tmp_path / "r.html")
    tab = opened(tmp_path / "r.html")
    assert [title.split(" Dice")[0] for title in tab.locator("#pictures h3").all_inner_texts()] == [
        "Worst case: case5",
        "Median case: case3",
        "Best case: case0",
    ]
    sizes = [tab.locator(".view").nth(n).locator(".layers").first.bounding_box() for n in range(3)]
    assert [size["width"] / size["height"] for size in sizes] == pytest.approx([28 / 24, 28 / 32, 24 / 32], rel=0.02)

    def names():
        return "".join(name[-1] for name in tab.locator("#cases td:first-child").all_inner_texts())

    assert names() == "543210"
    for column, expected in (("Dice", "012345"), ("Dice", "543210"), ("Case", "012345"), ("Case", "543210")):
        tab.locator("#cases").get_by_role("button", name=re.compile(f"^{column}")).click()
        assert names() == expected


def test_names_stay_text_in_the_page_and_the_table(opened, tmp_path):
    data, run = toy.pictures(tmp_path / "data", 2, values=(1, 2)), tmp_path / "run"
    toy.describe(data, labels={SCRIPT: 1, FORMULA: 2})
    for folder in ("images", "labels"):
        for index, name in enumerate(("=cmd()", "+&amp;'")):
            (data / folder / f"case{index}.png").rename(data / folder / f"{name}.png")
    segwright.train(data, run, steps=3, fold="all", settings=toy.TINY, quiet=True)
    shown = opened(run / "report.html").inner_text("body")
    assert all(
        name in shown for name in (SCRIPT, FORMULA, "=cmd()", "+&amp;'", "These scores come from training cases")
    )
    with (run / "validation.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["class"] for row in rows} == {SCRIPT, "'=1+1"}
    assert {row["case"] for row in rows} == {"'=cmd()", "'+&amp;'"}


def test_a_finished_run_can_be_given_a_private_report(tmp_path):
    data, run = toy.pictures(tmp_path / "smith"), tmp_path / "jones"
    toy.save(data / "images/case1.png", np.zeros((40, 48)))
    segwright.train(data, run, steps=3, settings=toy.TINY, quiet=True)
    secrets = ["smith", "jones", "case0", "case1", "data:image"]
    assert all(word in (run / "report.html").read_text() for word in secrets)
    assert str(tmp_path) not in (run / "report.html").read_text()
    model = (run / "checkpoints/final.safetensors").read_bytes()
    segwright.train(data, run, steps=3, settings=toy.TINY | {"report.private": True}, quiet=True)
    assert not any(word in (run / "report.html").read_text() for word in secrets)
    assert all(words in text_of(run / "report.html") for words in ("one constant value", "Mean Dice", "case 1"))
    assert (run / "checkpoints/final.safetensors").read_bytes() == model
    segwright.train(data, run, steps=5, settings=toy.TINY, quiet=True)
    assert not any(word in (run / "report.html").read_text() for word in secrets)
    assert "It ended at step 3" in text_of(run / "report.html")


def test_the_pages_command_repeats_the_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my plan.yaml").write_text("batch: 3\npatch: 24")
    settings = {"patch": 16, "optimizer.name": "sgd", "pictures.palette": ["#010203"]}
    data = toy.pictures(tmp_path / "it's data")
    segwright.train(data, "run", steps=4, seed=5, fold=1, config="my plan.yaml", settings=settings, quiet=True)
    line = re.search(r"<code>(segwright train.*?)</code>", (tmp_path / "run/report.html").read_text())[1]
    assert command(*shlex.split(line.replace("&#39;", "'").replace("&#34;", '"'))[1:]).status == 0
    first, again = (read_checkpoint(tmp_path / run / "checkpoints/final.safetensors") for run in ("run", "NEW_RUN"))
    assert all(torch.equal(first.tensors[name], again.tensors[name]) for name in first.tensors)
    assert "background: #010203" in (tmp_path / "NEW_RUN/report.html").read_text()


def test_a_failed_run_leaves_its_curves(tmp_path, monkeypatch):
    def poison(self, loop, report):
        if loop.step == 3:
            next(loop.model.parameters()).data.fill_(torch.nan)

    monkeypatch.setattr(saving.Saver, "after_step", poison)
    with pytest.raises(RuntimeError, match="is nan"):
        segwright.train(toy.pictures(tmp_path / "data"), tmp_path / "run", steps=50, settings=toy.TINY, quiet=True)
    assert all(words in text_of(tmp_path / "run/report.html") for words in ("This run failed", "is nan", "Loss term"))


def test_the_page_for_1000_noisy_cases_of_100_classes_is_small(masks, toy_data, tmp_path):
    scores, rng = segwright.evaluate(masks, toy_data), np.random.default_rng(0)
    case, names = scores["cases"]["case1"], [f"structure {n}" for n in range(100)]
    case["classes"], scores["classes"] = (
        dict.fromkeys(names, case["classes"]["3"]),
        dict.fromkeys(names, scores["classes"]["3"]),
    )
    scores["statistics"] = dict.fromkeys(names, scores["statistics"]["3"])
    scores["cases"] = {f"patient {n}": case for n in range(1000)}
    volumes = [segwright.Volume.from_spacing(rng.integers(0, top, (1, 120, 120, 120), np.uint8)) for top in (255, 9, 9)]
    legend = Legend([Structure(name=name, values=(n + 1,)) for n, name in enumerate(names)])
    evaluation = Evaluation(scores, legend, lambda _: Pair(*volumes[::-1]))
    report = page.Page(title="", summary=[], facts={})
    add_scores(report, evaluation)
    page.write_page(tmp_path / "r.html", report)
    assert 3e6 < (tmp_path / "r.html").stat().st_size < 10e6


@pytest.mark.parametrize(
    ("scores", "answer"),
    [
        ([0.3, 0.5, 0.6, 0.7], "Yes"),
        ([0.8, 0.87, 0.875, 0.88], "The curve cannot"),
        ([0.88, 0.88, 0.88, 0.881], "The curve cannot"),
        ([0.7, 0.8, 0.77, 0.72], "No: more cases"),
        ([0.0, 0.02, 0.01, 0.02], "Check the data"),
        ([0.5, 0.993, 0.995, 0.999], "The curve cannot"),
        ([0.85, 0.85, 0.7, 0.6], "No: more cases"),
        ([0.3, 0.9], "It is too early"),
    ],
)
def test_whether_more_time_would_help(scores, answer):
    history = [
        {"step": n, "train": {"main": {"loss": 1 / n}}, "validation": {"pseudo_dice": score, "loss": -score}}
        for n, score in enumerate(scores, 1)
    ]
    assert outlook(history, "Pseudo-Dice")[0].startswith(answer)
    for line in history:  # a falling loss speaks for more time, but only where there is room and no fall in Dice
        line["validation"]["loss"] = 1 / line["step"]
    has_room = answer in ("Yes", "The curve cannot") and scores[-1] < 0.9
    assert outlook(history, "Pseudo-Dice")[0].startswith("Yes") == has_room


def test_evaluate_gives_volumes_in_ml_and_compares_case_by_case(command, masks, toy_data, tmp_path):
    files = ["--csv", tmp_path / "s.csv", "--json", tmp_path / "s.json", "--report", tmp_path / "s.html"]
    result = command("evaluate", toy_data / "labels", toy_data, "--compare", masks, *files)
    assert "The first predictions are better" in result.out
    assert "The first predictions are better" in text_of(tmp_path / "s.html")
    found, alone = (
        json.loads((tmp_path / "s.json").read_text())["comparison"]["mean"],
        segwright.evaluate(masks, toy_data),
    )
    assert (found["better"], found["worse"], found["cases"]) == (5, 0, 6)
    assert found["difference"] == pytest.approx(1 - alone["mean"]["dice"])
    assert found["interval"] == pytest.approx([1 - end for end in alone["dice_interval"][::-1]])
    with (tmp_path / "s.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(csv.DictReader(file))
    voxels = (segwright.read(toy_data / "labels/case0.nii.gz").array == 3).sum()
    assert float(row["true_ml"]) == pytest.approx(voxels * 2 / 1000)
    assert "do not tell the two apart" in command("evaluate", masks, toy_data, "--compare", masks, *files).out
    (masks / "case2.nii.gz").unlink()
    assert "a prediction for case2" in command("evaluate", toy_data / "labels", toy_data, "--compare", masks).err


def test_evaluate_finds_images_or_does_without(command, masks, toy_data, tmp_path, caplog):
    truth, report = shutil.copytree(toy_data / "labels", tmp_path / "truth"), tmp_path / "r.html"
    pages = []
    for arguments in ([toy_data / "labels"], [truth, "--images", toy_data / "images"], [truth]):
        assert "without their image" not in caplog.text
        assert command("evaluate", masks, *arguments, "--report", report).status == 0
        pages.append(re.findall('data:image[^"]*', report.read_text()))
    assert pages[0] == pages[1] != pages[2]
    assert "without their image" in caplog.text
    command("evaluate", masks, toy_data, "--report", report, "--private")
    assert not re.search(r"case\d|data:image|pytest", report.read_text())


@pytest.mark.parametrize(
    ("option", "name"), [("--csv", "cases.csv"), ("--report", "notes.html"), ("--report", "a.nii")]
)
def test_evaluate_overwrites_nothing_of_the_users(command, masks, toy_data, tmp_path, option, name):
    (tmp_path / name).write_text("case,group")
    assert command("evaluate", masks, toy_data, option, tmp_path / name).status == 2
    assert (tmp_path / name).read_text() == "case,group"


def test_predict_saves_an_overlay_for_each_case(command, toy_run, toy_data, tmp_path):
    arguments = ("predict", toy_run, toy_data / "images", "-o", tmp_path, "--overlays")
    assert [command(*arguments).status for _ in range(2)] == [0, 0]
    pixels = segwright.read(tmp_path / "overlays/case0.png").array.reshape(3, -1).T
    assert all((pixels == colour).all(1).sum() > 300 for colour in ((230, 159, 0), (86, 180, 233)))
    assert len(segwright.evaluate(tmp_path, toy_data)["cases"]) == len(list(tmp_path.glob("overlays/*.png"))) == 6
    toy.save(tmp_path / "overlays/case0.png", np.eye(3))
    assert "case0.png: was edited" in command(*arguments).err


def decoded(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def test_the_layers_show_each_speck_on_its_own_side():
    truth, predicted = np.zeros((2, 1, 2080, 2080), np.uint8)
    truth[0, 13:1000:100, 13] = predicted[0, 1013::100, 2001] = 1
    masks = map(segwright.Volume.from_spacing, (truth, predicted))
    ((_, *layers),) = draw_views(None, *masks, Legend([Structure(name="a", values=(1,))]))[0].frames
    true, ours, wrong = map(decoded, layers)
    assert (true[:, 3].sum(), true.sum(), ours[:, 500].sum(), ours.sum()) == (10, 10, 11, 11)
    np.testing.assert_array_equal(wrong, true + 2 * ours)


def test_a_volume_opens_at_its_errors_by_the_files_own_numbers():
    truth = np.zeros((1, 30, 30, 200), np.uint8)
    truth[0, 5:25, 5:25], truth[..., 150:] = 1, 9
    predicted = truth % 9
    predicted[..., 101] = 0
    masks = (segwright.Volume(mask, np.diag([-1, -1, -1, 1])) for mask in (truth, predicted))
    axial = draw_views(None, *masks, Legend([Structure(name="a", values=(1,))], ignore=9))[0]
    assert (axial.slices[axial.start], axial.slices[0], axial.slices[-1]) == (102, 1, 150)


def test_no_warning_has_data_in_its_format():
    """A private report shows the formats of warnings, without their arguments."""
    for path in Path(segwright.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        assigned = [(ast.unparse(n.targets[0]), n.value) for n in nodes if isinstance(n, ast.Assign)]
        variables = {name for name, value in assigned if not isinstance(value, ast.Constant)}
        constants = {"first.message", *dict(assigned)} - variables  # the first is that of a `Doubt`
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "log.warning":
                form = node.args[0]
                assert isinstance(form, ast.Constant) or ast.unparse(form) in constants, f"{path}:{node.lineno}"
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "Doubt":  # which `doubts.py` logs later
                assert isinstance(node.args[1], ast.Constant | ast.Name), f"{path}:{node.lineno}"
