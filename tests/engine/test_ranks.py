"""Two real processes over gloo. Each runs this file as a script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import rig
import torch
from torch import distributed

from segwright.engine.budget import pace_by_steps
from segwright.engine.ranks import Ranks
from segwright.errors import TrainingError
from segwright.losses.dice_ce import LossConfig, dice_and_cross_entropy
from segwright.sampling.batch import Target


def trained(ranks, kind):
    stream = rig.Noise(3, torch.float64)  # two samples on one rank, one on the other
    loop = rig.loop(rig.network().double(), ranks=ranks, stream=stream, loss=rig.objective(dice=kind))
    loop.run(pace_by_steps(3))
    return rig.weights(loop.model).tolist()


def worked_dice(ranks):
    x, y = (torch.tensor(values[ranks.rank]).view(1, 1, 2) for values in ([[2.0, 1], [1.0, -1]], [[1.0, 1], [0.0, 0]]))
    theta = torch.tensor(0.5, requires_grad=True)
    term = dice_and_cross_entropy(theta * x, Target(y, torch.ones_like(y)), LossConfig(), regions=True)["dice"]
    value = term.value(ranks.pool({"dice": term.sums})["dice"])
    value.backward()
    ranks.add_gradients([theta])
    return [value.item(), theta.grad.item()]


def poisoned(ranks):
    loop = rig.loop(ranks=ranks, stream=rig.Noise(poisoned=1))
    try:
        loop.run(pace_by_steps(1))
    except TrainingError:
        return {"unchanged": torch.equal(rig.weights(loop.model), rig.weights(rig.network()))}
    return None


def skipping(ranks):
    loop = rig.loop(ranks=ranks, stream=rig.Noise(poisoned=1), non_finite="skip")
    loop.run(pace_by_steps(1))
    return torch.equal(rig.weights(loop.model), rig.weights(rig.network()))


def steps_in_disagreement(ranks):
    clocks, stopping = rig.loop(ranks=ranks), rig.loop(ranks=ranks, plugins=[rig.Watch(stop_at=2 * ranks.rank)])
    clocks.run(pace_by_steps(3 + ranks.rank))
    stopping.run(pace_by_steps(9))
    return [clocks.step, stopping.step]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    store = (tmp_path_factory.mktemp("ranks") / "store").as_uri()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(rig.__file__).parent), *sys.path])}
    processes = [
        subprocess.Popen([sys.executable, __file__, store, rank], stdout=subprocess.PIPE, env=environment)
        for rank in "01"
    ]
    try:
        return [json.loads(process.communicate(timeout=120)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("kind", ["batch", "sample"])
def test_unequal_shares_on_two_ranks_train_as_one_process(results, kind):
    assert results[0][kind] == results[1][kind] == pytest.approx(trained(Ranks(), kind), abs=1e-12)


def test_the_worked_dice_gradient(results):
    assert [result["worked"] for result in results] == [pytest.approx([-0.621805, -0.198878], abs=1e-6)] * 2


def test_a_nan_on_one_rank_stops_both_with_the_weights_unchanged(results):
    assert [result["poisoned"] for result in results] == [{"unchanged": True}] * 2


def test_both_skip_it_if_asked(results):
    assert [result["skipping"] for result in results] == [True] * 2


def test_ranks_end_together_whichever_clock_or_plug_in_says_so(results):
    assert [result["steps"] for result in results] == [[3, 2]] * 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    own = Ranks(int(sys.argv[2]), 2)
    distributed.init_process_group("gloo", init_method=sys.argv[1], rank=own.rank, world_size=2)
    found = {kind: trained(own, kind) for kind in ("batch", "sample")}
    found |= {"skipping": skipping(own), "steps": steps_in_disagreement(own)}
    print(json.dumps(found | {"worked": worked_dice(own), "poisoned": poisoned(own)}))
    distributed.destroy_process_group()
