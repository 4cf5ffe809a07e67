import json

import pytest
import torch
from safetensors.torch import save_file

from segwright import InputError
from segwright.storage.atomic import atomic_write, write_text
from segwright.storage.checkpoint import Checkpoint, DamagedError, read_checkpoint


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_text(tmp_path / "a.txt", "old")

    def write_half():
        with atomic_write(tmp_path / "a.txt") as aside:
            aside.write_text("ne")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


def test_a_checkpoint_keeps_the_one_before(tmp_path):
    for step in (1, 2):
        Checkpoint({"step": step}, {"model/w": torch.full((2,), step)}).write(tmp_path / "a", keep_as=tmp_path / "b")
    assert read_checkpoint(tmp_path / "a").group("model")["w"].tolist() == [2, 2]
    assert read_checkpoint(tmp_path / "b").record == {"step": 1}


def test_a_pickle_is_refused(tmp_path):
    torch.save({"w": torch.zeros(1)}, tmp_path / "a.safetensors")
    with pytest.raises(DamagedError, match="not a Segwright model"):
        read_checkpoint(tmp_path / "a.safetensors")


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    save_file({}, tmp_path / "a", {"segwright": json.dumps({"format": 99})})
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        read_checkpoint(tmp_path / "a")
