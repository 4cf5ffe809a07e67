import signal

import pytest
import rig
import torch
from torch import nn

from segwright.engine.budget import pace_by_steps
from segwright.engine.interrupts import Interrupts
from segwright.engine.loop import Loop, Plugin
from segwright.engine.optimizers import unscale_and_clip
from segwright.engine.protocols import Stop
from segwright.engine.terms import Term
from segwright.engine.validation import Validation, ValidationConfig
from segwright.errors import TrainingError
from segwright.storage.checkpoint import read_checkpoint


@pytest.mark.parametrize("scale", [1, 1024])
@pytest.mark.parametrize(("gradient", "expected"), [((9, 12), (7.2, 9.6)), ((3, 4), (3, 4))])
def test_clipping_follows_unscaling(scale, gradient, expected):
    parameters = [nn.Parameter(torch.zeros(())) for _ in gradient]
    for parameter, value in zip(parameters, gradient, strict=True):
        parameter.grad = torch.tensor(float(value * scale))
    unscale_and_clip(parameters, scale=scale, limit=12)
    assert [parameter.grad.item() for parameter in parameters] == pytest.approx(expected, abs=1e-6)


def test_accumulating_two_batches_equals_one_of_both():
    def mean_cross_entropy(model, batch):
        each = nn.functional.cross_entropy(model(batch.inputs["image"]), batch.targets["y"].values)
        return {"cross_entropy": Term(each, lambda mean: mean)}

    joined = rig.loop(stream=rig.Noise(4), loss=mean_cross_entropy)
    parts = rig.loop(stream=rig.Noise(2), loss=mean_cross_entropy, accumulate=2)
    for loop in (joined, parts):
        loop.run(pace_by_steps(3))
    assert not torch.equal(rig.weights(joined.model), rig.weights(rig.network()))
    torch.testing.assert_close(rig.weights(parts.model), rig.weights(joined.model), atol=1e-6, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_precision_learns_through_the_same_step(precision):
    watch = rig.Watch()
    rig.loop(plugins=[watch], precision=precision, optimizer="muon").run(pace_by_steps(80))
    last = watch.reports[-1].updates["main"]
    assert set(last.terms) == {"dice", "cross_entropy"}
    assert last.terms["dice"] < -0.75


def test_an_overflow_in_fp16_skips_the_update_and_lowers_the_scale():
    loop = rig.loop(precision="fp16")
    loop.loss_scales["main"].factor = 2.0**40
    loop.run(pace_by_steps(1))
    assert loop.loss_scales["main"].factor == 2.0**39
    assert torch.equal(rig.weights(loop.model), rig.weights(rig.network()))


def test_a_nan_stops_at_once_and_names_step_term_and_cases():
    loop = rig.loop(stream=rig.Noise(poisoned=5))
    with pytest.raises(TrainingError, match=r"step 3 .*'cross_entropy' is nan.*sample4, sample5"):
        loop.run(pace_by_steps(10))
    assert rig.weights(loop.model).isfinite().all()


def test_clipping_by_value():
    parameter = nn.Parameter(torch.zeros(3))
    parameter.grad = torch.tensor([-9.0, 1, 4])
    unscale_and_clip([parameter], scale=2, limit=None, each=1)
    assert parameter.grad.tolist() == [-1, 0.5, 1]


def test_skipping_drops_the_update_and_its_statistics_and_gives_up_after_ten():
    loop = rig.loop(rig.network(nn.BatchNorm2d(8)), stream=rig.Noise(poisoned=0), non_finite="skip")
    loop.run(pace_by_steps(1))
    assert torch.equal(rig.weights(loop.model), rig.weights(rig.network(nn.BatchNorm2d(8))))
    loop.run(pace_by_steps(3))
    loop.model[0].bias.data.fill_(torch.nan)
    with pytest.raises(TrainingError, match="step 13 "):
        loop.run(pace_by_steps(20))


def test_validation_terms_are_weighted_as_in_training():
    loop = rig.loop()
    once, twice = (loop.measure(rig.Noise(), rig.objective(dice_weight=weight), 2) for weight in (1, 2))
    assert twice["dice"] == 2 * once["dice"] < 0


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_ten_updates_equal_four_a_resume_and_six(tmp_path, optimizer):
    def fresh(watch):
        return rig.loop(rig.network(nn.BatchNorm2d(8), nn.Dropout(0.3)), [watch], optimizer=optimizer)

    watches = rig.Watch(), rig.Watch(stop_at=4), rig.Watch()
    whole, first, second = map(fresh, watches)
    assert whole.run(pace_by_steps(10)) is None
    assert first.run(pace_by_steps(10)) == Stop("asked")
    first.snapshot().write(tmp_path / "state")
    second.restore(read_checkpoint(tmp_path / "state"))
    second.run(pace_by_steps(10))
    rates = [[report.updates["main"].lr for report in watch.reports] for watch in watches]
    assert rates[0] == rates[1] + rates[2]
    assert torch.equal(rig.weights(second.model), rig.weights(whole.model))


def test_each_phase_changes_only_its_own_parameters():
    model, watch = rig.network(), rig.Watch()
    phases = [rig.phase(name=layer, trains=lambda name, layer=layer: name.startswith(layer)) for layer in "02"]
    Loop(model, phases, [watch]).run(pace_by_steps(2))
    changed = [not torch.equal(rig.weights(a), rig.weights(b)) for a, b in zip(model, rig.network(), strict=True)]
    assert changed == [True, False, True]
    assert list(watch.reports[0].updates) == ["0", "2"]


def validation(times=4):
    return Validation(ValidationConfig(times=times), rig.Noise(), rig.objective(), "dice", ["all"])


def test_validation_is_periodic_and_changes_nothing():
    watch = rig.Watch()
    plain, validated = (rig.loop(rig.network(nn.BatchNorm2d(8)), plugins) for plugins in ([], [validation(), watch]))
    for loop in (plain, validated):
        loop.run(pace_by_steps(12))
    assert [step for step, report in enumerate(watch.reports, 1) if report.measured] == [3, 6, 9, 12]
    assert torch.equal(rig.weights(plain.model), rig.weights(validated.model))


def test_the_running_score_picks_the_best():
    rising, falling = validation(), validation()
    assert [rising.record(score) for score in (0.5, 0.7)] == [True, True]
    assert rising.state["running"] == pytest.approx(0.52)
    assert [falling.record(-loss) for loss in (0.5, 0.6, 0.7)] == [True, False, False]


def test_a_worse_score_after_resuming_is_not_the_best(tmp_path):
    before, after = validation(), validation()
    before.record(0.8)
    rig.loop(plugins=[before]).snapshot().write(tmp_path / "state")
    rig.loop(plugins=[after]).restore(read_checkpoint(tmp_path / "state"))
    assert not after.record(0.7)


def test_ctrl_c_lets_the_step_finish_and_arrives_afterwards():
    class Press(Plugin):
        name = "press"

        def after_step(self, loop, report):
            if loop.step == 2:
                signal.raise_signal(signal.SIGINT)

    interrupts, ended = Interrupts(), []
    loop = rig.loop(plugins=[Press(), interrupts])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt), interrupts:
        ended.append(loop.run(pace_by_steps(10)))
    signal.signal(signal.SIGINT, handler)
    assert (ended, loop.step) == ([Stop("SIGINT", finished=False)], 2)
