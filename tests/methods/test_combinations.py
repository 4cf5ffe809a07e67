"""Every method through a real run: alone with a break in it, and in every pair."""

import json
from itertools import combinations

import pytest
import torch
import toy

import segwright
from segwright import InputError
from segwright.methods.base import built_in_methods
from segwright.runs import saving
from segwright.storage.checkpoint import read_checkpoint

QUICK = {"network.widths": [4, 8, 8, 8], "patch": 16, "batch": 3, "validation.times": 12, "validation.batches": 1}
QUICK |= {"tensorboard.enabled": False, "report.private": True}
EAGER = {
    "deep_supervision": {},
    "auxiliary_outputs": {},
    "gated_crf": {},
    "mixup": {"previews": 1},
    "cutmix": {"mode": "replace"},
    "consistency": {"threshold": 0},
    "self_training": {"threshold": 0},
    "plateau": {"patience": 1, "delta": 9, "monitor": "train.loss"},
    "early_stopping": {"patience": 8, "delta": 9},
    "swa": {"start": 0.2, "period": 2, "refresh_batches": 2},
    "ema": {},
    "gradient_monitor": {},
}
REFUSED = [("deep_supervision", "auxiliary_outputs"), ("swa", "ema"), ("consistency", "self_training")]
REFUSED += [("cutmix", "consistency"), ("cutmix", "self_training")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy.pictures(tmp_path_factory.mktemp("data"), 3)


@pytest.fixture(scope="module")
def plain(data):
    return trained(data, data / "plain", [])


def trained(data, run, names, steps=12):
    settings = QUICK | {name: EAGER[name] for name in names}
    if "early_stopping" in names and steps < 12:
        settings["early_stopping"] = {"patience": 2, "delta": 9}
    segwright.train(data, run, steps=steps, methods=[n.replace("_", "-") for n in names], settings=settings, quiet=True)
    weights = read_checkpoint(run / "checkpoints/final.safetensors").tensors
    return torch.cat([weights[key].flatten() for key in sorted(weights) if "side_head" not in key])


def test_the_methods_apply_in_a_fixed_order():
    order = "deep_supervision auxiliary_outputs gated_crf mixup cutmix consistency self_training search dendrites"
    order += " plateau early_stopping swa ema"
    assert list(built_in_methods()) == [*order.split(), "gradient_monitor"]


def test_every_method_is_listed_here():
    """Those that change the network are in test_restructuring.py."""
    assert set(built_in_methods()) == {
        *EAGER,
        "search",
        "dendrites",
    }


@pytest.mark.parametrize("name", EAGER)
def test_a_method_acts_and_resumes_to_the_same_bits(data, plain, tmp_path, monkeypatch, name):
    def dying(self, loop, report):
        if loop.step == 6:
            self.save_state(loop)
            raise KeyboardInterrupt

    whole = trained(data, tmp_path / "whole", [name])
    assert torch.equal(whole, plain) == (name == "gradient_monitor")
    with monkeypatch.context() as patch:
        patch.setattr(saving.Saver, "after_step", dying)
        with pytest.raises(KeyboardInterrupt):
            trained(data, tmp_path / "broken", [name])
    steps, after_step = [], saving.Saver.after_step
    monkeypatch.setattr(saving.Saver, "after_step", lambda *given: steps.append(given[1].step) or after_step(*given))
    for _ in range(2):
        assert torch.equal(trained(data, tmp_path / "broken", [name]), whole)
    assert steps == list(range(7, 10 if name == "early_stopping" else 13))
    assert (tmp_path / "whole/pictures/mixup-000000.png").exists() == (name == "mixup")


# Self-training differs from consistency only in when its teacher stops learning.
PAIRS = [pair for pair in combinations(EAGER, 2) if "self_training" not in pair or pair in REFUSED]


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_every_pair_works_or_is_refused_by_name(data, tmp_path, pair):
    if pair in REFUSED:
        with pytest.raises(InputError, match=" and ".join(pair).replace("_", "-")):
            trained(data, tmp_path, pair)
        return
    assert trained(data, tmp_path, pair, steps=4).isfinite().all()
    last = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])
    terms = last["train"]["main"]["terms"]
    assert last["step"] == (3 if "early_stopping" in pair else 4)
    assert ("mixup_loss" in terms, "dice_1" in terms) == ("mixup" in pair, bool({*REFUSED[0]} & {*pair}))


def test_only_one_method_can_replace_the_batch(command, data, tmp_path):
    flags = [word for name in ("mixup", "cutmix") for word in ("--with", name, "--set", f"{name}.mode=replace")]
    assert "mixup and cutmix both replace the batch" in command("train", data, "-o", tmp_path, *flags).err


def test_a_run_that_stopped_early_is_finished_until_it_is_given_more(data, tmp_path):
    def last_step():
        return read_checkpoint(tmp_path / "checkpoints/final.safetensors").record["step"]

    trained(data, tmp_path, ["early_stopping"])
    assert last_step() == 9
    trained(data, tmp_path, ["early_stopping"], steps=14)
    assert last_step() == 14
