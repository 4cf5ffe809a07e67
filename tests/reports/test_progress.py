from itertools import count
from types import SimpleNamespace

import pytest

import segwright
from segwright.inference import sliding_window
from segwright.reports import progress


@pytest.fixture
def slow_clock(monkeypatch):
    """Make six seconds pass between any two looks at the clock."""
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(0, 6).__next__))


def test_a_log_gets_ever_fewer_lines_with_the_time_left(slow_clock, caplog):
    with caplog.at_level("INFO", "segwright"), progress.show_progress() as report:
        for tenths in range(11):
            report("scan", tenths / 10)
    assert caplog.messages == ["scan: 10%, 0:00:54 left", "scan: 30%, 0:00:42 left", "scan: 70%, 0:00:18 left"]


def test_a_terminal_gets_a_bar(slow_clock, monkeypatch, capsys, caplog):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with caplog.at_level("INFO", "segwright"), progress.show_progress() as report:
        report("[red]scan", 0)
        report("[red]scan", 0.25)
    assert "[red]scan: 25%, 0:00:18 left" in capsys.readouterr().err
    assert not caplog.messages


def test_one_scan_reports_its_progress(slow_clock, toy_run, toy_data, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(sliding_window, "_CPU_BATCH_VOXELS", 1)
    image = min((toy_data / "images").iterdir())
    with caplog.at_level("INFO", "segwright"):
        segwright.predict(toy_run, image, tmp_path, tta="mirror")
    assert any(message.startswith(image.name.split(".")[0]) and "left" in message for message in caplog.messages)
