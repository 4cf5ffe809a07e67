"""The worked checks of counting, and the way of a box to its maps and back."""

import numpy as np
import pytest
import rig
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from segwright.engine.budget import pace_by_steps
from segwright.engine.loop import Loop
from segwright.engine.optimizers import Optimizer, OptimizerConfig
from segwright.engine.protocols import Phase
from segwright.engine.schedules import Schedule
from segwright.engine.terms import Term
from segwright.inference.prediction import Transform
from segwright.reports.patch_pictures import predicted_alpha
from segwright.sampling.targets import Placement
from segwright.tasks.count.training import count_error, draw_density, gaussian_kernel
from segwright.tasks.detect.prediction import find_boxes, reorient_boxes
from segwright.tasks.detect.training import draw_box_maps

POINTS = np.array([[0.5, 0.5], [9.5, 12.5], [15.5, 4.5]])


def placed(rows, pose=((1, 0), (0, 1)), shape=(20, 20)):
    return Placement(np.array(rows, float), shape, np.array(pose, float), (np.array(shape) - 1) / 2)


@pytest.mark.parametrize("pose", [np.eye(2), np.diag([-1, 1]), 1.4 * np.eye(2), [[0, 1], [-1, 0]]])
def test_three_objects_sum_to_three_with_one_in_a_corner(pose):
    assert draw_density(placed(np.c_[np.zeros(3), POINTS, POINTS], pose), (20, 20), (1, 1)).sum() == pytest.approx(3)


def test_a_patch_may_hold_a_part_of_an_object():
    assert 0.2 < draw_density(placed([[0, 9.5, 4.5, 9.5, 4.5]]), (10, 10), (1, 1)).sum() < 0.4


def test_the_kernel_at_radius_one():
    corner, side, centre = 0.075114, 0.123841, 0.204180
    assert gaussian_kernel((1, 1), 1)[1] == pytest.approx(
        [corner, side, corner, side, centre, side, corner, side, corner], abs=1e-6
    )


def test_the_loss_of_the_counts():
    term = count_error(torch.tensor([[2.5, 1], [3, 3]]))
    assert term.value(term.sums) == 4.25


@pytest.mark.parametrize(("goals", "end"), [([[0]], 0.8), ([[0], [2]], 1.04), ([[0, 2]], 1.0)])
def test_each_objective_steps_from_where_the_last_ended(goals, end):
    model = nn.ParameterDict({"theta": torch.ones(1)})
    phases = [
        Phase(
            name=str(own),
            stream=rig.Noise(),
            objective=lambda model, _, own=own: {str(g): Term((model["theta"] - g) ** 2, torch.sum) for g in own},
            optimizer=Optimizer(OptimizerConfig(name="sgd", lr=0.1, momentum=0, weight_decay=0)),
            schedule=Schedule(name="constant", warmup=0),
        )
        for own in goals
    ]
    Loop(model, phases).run(pace_by_steps(1))
    assert model["theta"].item() == pytest.approx(end)


def test_a_predicted_alpha_is_zero_where_the_background_wins():
    assert predicted_alpha(np.array([0.8, 0.4])).tolist() == [0.8, 0]


def maps_of(placement, patch=(20, 20)):
    heat, shape, _ = draw_box_maps(placement, patch, 1)
    return torch.from_numpy(np.concatenate([heat, shape]))


def test_a_box_of_that_centre_and_size_has_those_corners():
    scores = torch.zeros(5, 30, 30)
    scores[:, 20, 10] = torch.tensor([1, np.log(6), np.log(4), -0.5 * 4 / 6, -0.5 * 4 / 4])
    assert find_boxes(scores, 1)[2][0, :, ::-1] == pytest.approx(np.array([[8, 17], [12, 23]]), abs=1e-5)


@given(st.lists(st.floats(1, 8), min_size=4, max_size=4), st.sampled_from([(), (0,), (1,), (0, 1)]), st.booleans())
def test_a_box_comes_back_from_its_maps_under_any_transform(numbers, flips, swaps):
    low = np.array(numbers[:2])
    box, transform = [*low, *(low + numbers[2:] + 2)], Transform(flips, swaps)
    pose = np.diag([-1 if axis in flips else 1 for axis in range(2)])[:, :: -1 if swaps else 1]
    scores = reorient_boxes(transform.undo(maps_of(placed([[0, *box]], pose))[None]), transform)[0]
    assert find_boxes(scores, 1)[2].ravel() == pytest.approx(box, abs=1e-4)
