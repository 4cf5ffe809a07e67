"""A run is repeatable, can be resumed, and is never destroyed."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import toy

import segwright
from segwright import InputError
from segwright.runs import saving
from segwright.runs.run_folder import RunFolder
from segwright.storage.checkpoint import Checkpoint, read_checkpoint

SLIM = toy.TINY | {"validation.times": 1, "validation.batches": 1}


@pytest.fixture
def data(tmp_path):
    return toy.pictures(tmp_path / "data")


@pytest.fixture
def run(data, train_once):
    """A finished run on `data`, which the test may change."""
    return shutil.copytree(train_once("ten_steps", toy.pictures, 10, toy.TINY), data.parent / "run")


def train(data, run, **options):
    return segwright.train(data, run, **{"steps": 10, "settings": toy.TINY, "quiet": True} | options)


def weights(run, name="final"):
    tensors = read_checkpoint(run / "checkpoints" / f"{name}.safetensors").group("model")
    return torch.cat([tensors[key].flatten() for key in sorted(tensors)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def logged_steps(run):
    return [json.loads(line)["step"] for line in (run / "log.jsonl").read_text().splitlines()]


@pytest.fixture
def crash_at_step_7(monkeypatch):
    """With a checkpoint at each step before it."""
    after_step = saving.Saver.after_step

    def dying(self, loop, report):
        if loop.step == 7:
            monkeypatch.undo()
            raise OSError("No space left on device")
        after_step(self, loop, report)
        self.save_state(loop)

    monkeypatch.setattr(saving.Saver, "after_step", dying)


def test_steps_repeat_bit_for_bit_and_the_seed_matters(data, run, tmp_path):
    torch.manual_seed(123)
    state = torch.get_rng_state()
    train(data, tmp_path / "same")
    train(data, tmp_path / "other", seed=1)
    assert torch.equal(weights(run), weights(tmp_path / "same"))
    assert not torch.equal(weights(run), weights(tmp_path / "other"))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_written_plan_repeats_the_run(data, run, tmp_path):
    train(data, tmp_path / "again", config=run / "plan.yaml", settings=None)
    assert torch.equal(weights(run), weights(tmp_path / "again"))


@pytest.mark.parametrize("damage", ["none", "latest", "cache", "moved"])
def test_a_crashed_run_resumes_to_the_same_bits(data, run, crash_at_step_7, tmp_path, damage, caplog):
    broken = tmp_path / "broken"
    with pytest.raises(OSError, match="No space"):
        train(data, broken)
    assert segwright.load(broken).predict(data / "images" / "case0.png").shape == (40, 48)
    for path in {"latest": [broken / "checkpoints/latest.safetensors"], "cache": broken.glob("cache/*")}.get(
        damage, []
    ):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    if damage == "moved":
        data, broken = data.rename(tmp_path / "data 2"), broken.rename(tmp_path / "run 2")
    train(data, broken)
    assert torch.equal(weights(run), weights(broken))
    assert logged_steps(broken) == logged_steps(run)
    assert ("is damaged" in caplog.text) == (damage == "latest")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot deliver these signals to a child")
@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.integration), signal.SIGTERM])
def test_a_signal_leaves_a_usable_model(data, tmp_path, number):
    run, log = tmp_path / "run", tmp_path / "run" / "log.jsonl"
    arguments = [sys.executable, "-m", "segwright", "train", data, "-o", run, "--steps", "2000"]
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while process.poll() is None and not (log.exists() and log.read_text()):
            time.sleep(0.05)
        process.send_signal(number)
        said = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert "the same command resumes" in said
    assert "Traceback" not in said
    assert segwright.load(run).predict(data / "images" / "case0.png").shape == (40, 48)


def test_repeating_a_finished_run_changes_nothing(data, run):
    before = contents(run)
    train(data, run)
    assert contents(run) == before


@pytest.mark.parametrize("budget", ["steps", "time"])
def test_a_larger_budget_continues_and_keeps_the_earlier_model(data, run, budget):
    earlier = weights(run)
    if budget == "steps":
        train(data, run, steps=15)
    else:
        train(data, run, steps=None, time=read_checkpoint(run / "checkpoints/latest.safetensors").record["seconds"] + 3)
    assert torch.equal(weights(run, "final-10"), earlier)
    assert not torch.equal(weights(run), earlier)
    assert logged_steps(run)[:10] == list(range(1, 11))


def edit_label(data, run):
    toy.save(data / "labels" / "case1.png", toy.blobs((40, 48), 77, [255])[1])


def add_case(data, run):
    for folder in ("images", "labels"):
        shutil.copy(data / folder / "case0.png", data / folder / "new.png")


def edit_plan(data, run):
    (run / "plan.yaml").write_text((run / "plan.yaml").read_text().replace("batch: 2", "batch: 3"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed 0, not 1"),
        ({"fold": "all"}, "fold 0, not all"),
        ({"steps": 5}, "has had 10 steps"),
        ({"settings": toy.TINY | {"optimizer.lr": 0.5}}, "other settings: optimizer.lr=0.0"),
        ({"settings": None}, "other settings: network.widths"),
        (edit_label, "other data"),
        (add_case, "other data"),
        (edit_plan, r"was edited \(batch\)"),
    ],
)
def test_another_job_in_the_same_folder_is_refused(data, run, change, message):
    options = change if isinstance(change, dict) else change(data, run) or {}
    before = contents(run)
    with pytest.raises(InputError, match=message):
        train(data, run, **options)
    assert contents(run) == before


def test_two_commands_cannot_share_a_run(data, run):
    with RunFolder(run).lock(), pytest.raises(InputError, match="another command"):
        train(data, run, steps=20)


@pytest.mark.parametrize("name", ["cache/mine.txt", "plan.yaml", "checkpoints/final.safetensors", "run.json"])
def test_other_peoples_files_are_not_overwritten(data, tmp_path, name):
    folder = toy.touch(tmp_path / "theirs", name)
    (folder / name).write_text("{}")
    with pytest.raises(InputError, match="another folder"):
        train(data, folder)
    assert contents(folder) == {folder / name: b"{}"}


def test_a_run_whose_large_checkpoints_were_deleted_is_not_replaced(data, run):
    (run / "checkpoints" / "latest.safetensors").unlink()
    before = contents(run)
    with pytest.raises(InputError, match="finished model"):
        train(data, run, seed=1)
    assert contents(run) == before


def test_a_run_that_never_saved_says_why_and_can_begin_again_with_other_settings(data, run, tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(saving.Saver, "after_step", full)
        with pytest.raises(RuntimeError, match="smaller patch or batch"):
            train(data, tmp_path / "failed", settings={"target_spacing": 2})
    train(data, tmp_path / "failed")
    assert torch.equal(weights(tmp_path / "failed"), weights(run))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_run_of_half_a_minute_saves_several_times_and_a_long_one_seldom():
    def saves(seconds, cost):
        now, count = saving.interval(0, 0), 0
        while now < seconds:
            now, count = now + saving.interval(now, cost), count + 1
        return count

    assert saves(22, 0.05) >= 6
    assert saves(22, 0.25) >= 4
    assert 2 * saves(36000, 2) < 0.012 * 36000


def test_saves_follow_the_clock_not_the_steps(data, tmp_path, monkeypatch):
    saved, save_state = [], saving.Saver.save_state
    monkeypatch.setattr(
        saving.Saver, "save_state", lambda self, loop: saved.append(loop.step) or save_state(self, loop)
    )
    monkeypatch.setattr(saving, "interval", lambda *_: 3600)
    train(data, tmp_path / "slow")
    monkeypatch.setattr(saving, "interval", lambda *_: 0)
    train(data, tmp_path / "quick")
    assert saved == [10, *range(1, 11)]


def test_a_time_budget_resumes_with_what_is_left(data, tmp_path, crash_at_step_7):
    run = tmp_path / "broken"
    with pytest.raises(OSError, match="No space"):
        train(data, run, steps=None, time="1h", settings=SLIM)
    latest = read_checkpoint(run / "checkpoints/latest.safetensors")
    Checkpoint({**latest.record, "seconds": 3599.0}, latest.tensors).write(run / "checkpoints/latest.safetensors")
    train(data, run, steps=None, time="1h", settings=SLIM)
    assert logged_steps(run)[-1] < 200


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on the size of files")
def test_a_full_disk_is_named_and_the_same_command_resumes(command, data, run, tmp_path, monkeypatch):
    import resource

    whole = run.rename(tmp_path / "whole")
    arguments = ("train", data, "-o", run, "--steps", 10, "--config", whole / "plan.yaml")
    limits, after_step = resource.getrlimit(resource.RLIMIT_FSIZE), saving.Saver.after_step

    def filling(self, loop, report):
        if loop.step == 6:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            after_step(self, loop, report)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(saving, "interval", lambda *_: 0)
        patch.setattr(saving.Saver, "after_step", filling)
        result = command(*arguments)
    assert result.status == 1
    assert "Free some space" in result.err
    assert read_checkpoint(run / "checkpoints/latest.safetensors").record["step"] == 5
    assert command(*arguments).status == 0
    assert torch.equal(weights(run), weights(whole))


def test_a_damaged_checkpoint_never_displaces_the_whole_one(data, tmp_path, crash_at_step_7, monkeypatch):
    run = tmp_path / "broken"
    with pytest.raises(OSError, match="No space"):
        train(data, run)
    cut(run / "checkpoints/latest.safetensors")
    toy.touch(run, "checkpoints/.123.latest.safetensors")
    with (run / "log.jsonl").open("ab") as log:
        log.write(b"\0\0\n{")
    monkeypatch.setattr(saving, "interval", lambda *_: 3600)
    train(data, run)
    assert read_checkpoint(run / "checkpoints/previous.safetensors").record["step"] == 5
    assert not list(run.glob("checkpoints/.*"))


def test_with_no_whole_checkpoint_the_run_begins_again(data, run, tmp_path, crash_at_step_7, caplog):
    with pytest.raises(OSError, match="No space"):
        train(data, tmp_path / "broken")
    for path in (tmp_path / "broken/checkpoints").iterdir():
        cut(path)
    train(data, tmp_path / "broken")
    assert "begins again" in caplog.text
    assert torch.equal(weights(run), weights(tmp_path / "broken"))


def test_a_damaged_final_model_is_replaced_from_the_checkpoint(data, run, caplog):
    before = weights(run)
    cut(run / "checkpoints/final.safetensors")
    assert segwright.load(run).predict(data / "images" / "case0.png").shape == (40, 48)
    assert "final.safetensors is damaged" in caplog.text
    train(data, run)
    assert torch.equal(weights(run), before)
    assert not list(run.glob("checkpoints/final-*"))


def test_a_passing_read_error_is_not_taken_for_damage(data, run, monkeypatch):
    def failing(*_):
        raise OSError(5, "Input/output error")

    (run / "checkpoints/final.safetensors").unlink()
    before = contents(run)
    monkeypatch.setattr("segwright.storage.checkpoint.safe_open", failing)
    with pytest.raises(OSError, match="Input/output"):
        train(data, run)
    assert contents(run) == before


def test_an_empty_checkpoint_is_damage(data, run):
    (run / "checkpoints/final.safetensors").write_bytes(b"")
    assert segwright.load(run).predict(data / "images" / "case0.png").shape == (40, 48)


@pytest.mark.parametrize("name", ["validation.json", "log.jsonl"])
def test_scores_and_history_of_a_newer_format_are_refused(toy_data, toy_run, tmp_path, name):
    run = shutil.copytree(toy_run, tmp_path / "run")
    (run / name).write_text((run / name).read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="has format 2"):
        segwright.train(toy_data, run, steps=toy.RUN_STEPS, quiet=True)
