"""What import-linter cannot check of the source's structure, and that the manual's pointers into it hold."""

import ast
import re
from pathlib import Path

import pytest

import segwright
from segwright.plugins import list_plugins

SOURCE = Path(segwright.__file__).parent
ROOT = Path(__file__).parents[1]


def compares_with_a_task(path):
    comparisons = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Compare)]
    return any(
        isinstance(part, ast.Constant) and part.value in list_plugins("tasks")
        for comparison in comparisons
        if "task" in ast.unparse(comparison)
        for part in ast.walk(comparison)
    )


def test_no_shared_code_asks_which_task_it_has():
    shared = [path for path in SOURCE.rglob("*.py") if not path.is_relative_to(SOURCE / "tasks")]
    asking = {path.relative_to(SOURCE).as_posix() for path in shared if compares_with_a_task(path)}
    assert asking <= {"data/task_guess.py", "runs/texts/training.py"}


def test_that_check_sees_a_branch_on_a_task(tmp_path):
    (tmp_path / "a.py").write_text('x = 1 if plan.task in ("count", "detect") else 2')
    assert compares_with_a_task(tmp_path / "a.py")


@pytest.mark.parametrize("page", ["docs/explanation/architecture.md", "CONTRIBUTING.md"])
def test_the_files_and_functions_that_a_page_names_exist(page):
    text = (ROOT / page).read_text("utf-8")
    paths = re.findall(r"`([a-z_]+/[a-z_/]+\.py)`", text)
    assert paths
    assert [path for path in paths if not (SOURCE / path).exists() and not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`([\w.]+)` in `([a-z_/]+\.py)`", text):
        for part in name.split("."):
            assert re.search(rf"(def|class) {part}\b", (SOURCE / path).read_text("utf-8")), (name, path)


def test_few_files_outside_networks_know_the_u_net():
    words = r"UNet(Config)?\b|(?<!segwright)\.(widths|strides|kernels)"
    words += r'|network\.(norm|mobile|init|dropout|residual|skips)|"network\.'
    others = [path for path in SOURCE.rglob("*.py") if not path.is_relative_to(SOURCE / "networks")]
    assert sum(bool(re.search(words, path.read_text("utf-8"))) for path in others) < 10
