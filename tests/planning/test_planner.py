import math
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st

from segwright import InputError, Volume
from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.reader import CaseReader
from segwright.networks.unet import unet_cost
from segwright.planning.facts import measure_case
from segwright.planning.fingerprint import compute_fingerprint
from segwright.planning.plan import Plan
from segwright.planning.plan_file import plan_rows, write_plan
from segwright.planning.planner import Resources, make_plan
from segwright.planning.settings import changed_settings, flatten_plan, read_settings, validate_settings
from segwright.planning.speed import Speed
from segwright.planning.survey import Survey
from segwright.preprocessing import pipeline

GB = 2**30


def preprocess(image, plan, data, name):
    return pipeline.preprocess(image, plan.grids(image, data, name), plan, name)


def measured(pairs, spacing=None, **description):
    dataset = Dataset(Path("data"), {}, Description(**description), {})
    reader = CaseReader("semantic", dataset, threshold=None, trust_grid=False)
    facts = []
    for index, pair in enumerate(pairs):
        image, label = (Volume.from_spacing(array[None], spacing) for array in pair)
        facts.append(
            measure_case(Case(str(index), (Path("image"),), Path("label")), image, label, reader, pair[0].ndim)
        )
    return compute_fingerprint(dataset, reader, Survey(facts, {}, 1, 0), None)


def plan_for(found, steps=500, memory=4 * GB, **settings):
    return make_plan(found, Resources(memory, "fp32", steps=steps), validate_settings(settings, "")).plan


def parameters(plan):
    return unet_cost(plan.network, 1, 3, plan.patch).parameters


@pytest.fixture(scope="module")
def large():
    return measured([toy.blobs((140, 140, 140), 0)], (1, 1, 1))


def test_the_network_grows_with_the_budget(large):
    def timed(seconds, flops, memory):
        return make_plan(large, Resources(memory, "bf16", seconds=seconds, speed=lambda *_: Speed(flops)), {})

    moment, minute, hours = timed(3, 5e11, 4 * GB), timed(55, 5e11, 4 * GB), timed(4 * 3600, 2e14, 60 * GB)
    assert moment.steps >= 100
    assert parameters(moment.plan) < 0.5e6 < parameters(minute.plan) < 2e6
    assert hours.plan.network.residual
    assert parameters(hours.plan) > 50e6
    assert hours.plan.target_spacing == (1, 1, 1)


def test_memory_limits_the_network(large):
    assert math.prod(plan_for(large, 10**6, GB).patch) < math.prod(plan_for(large, 10**6, 60 * GB).patch)


@given(
    st.lists(st.tuples(st.integers(2, 70), st.floats(0.2, 8)), min_size=2, max_size=3),
    st.sampled_from([1, 300, 5000, 10**6]),
)
def test_any_shape_and_spacing_gets_a_plan_that_leads_back_to_its_grid(axes, steps):
    shape, spacing = zip(*axes, strict=True)
    image = np.random.default_rng(0).random(shape)
    found = measured([(image, (image > np.median(image)).astype(np.uint8))], spacing)
    plan = plan_for(found, steps, 60 * GB)
    values, frame = preprocess(Volume.from_spacing(image[None], spacing), plan, found.data, "a")
    assert frame.restore([values], lambda scores: (scores[0] > 0).to(torch.uint8)).shape == shape


def test_thick_slices_are_pooled_and_convolved_late_and_never_rotated():
    plan = plan_for(measured([toy.blobs((16, 64, 64), 0)], (8, 1, 1)), target_spacing=[8, 1, 1])
    assert (plan.network.kernels[0], plan.network.strides[1]) == ((1, 3, 3), (1, 2, 2))
    assert plan.augmentation.warp_axes == (1, 2)


def test_large_objects_are_seen_coarsely_and_thin_ones_are_not():
    image, discs = toy.blobs((512, 512), 0)
    lines = (np.indices((512, 512)).sum(0) % 40 < 3).astype(np.uint8)
    assert plan_for(measured([(image, discs)])).target_spacing[0] > 2
    assert plan_for(measured([(image, lines)])).target_spacing == (1, 1)


def test_like_organs_are_not_mirrored_onto_each_other():
    pairs = []
    for seed in range(8):
        label, row = np.zeros((40, 40), np.uint8), 4 + 4 * seed
        label[row : row + 4, 5:10], label[row : row + 4, 30:35] = 1, 2
        pairs.append((label + np.random.default_rng(seed).random(label.shape), label))
    planned = make_plan(measured(pairs), Resources(GB, "fp32", steps=100), {})
    assert (planned.plan.augmentation.mirror_axes, planned.plan.augmentation.turn_axes) == ((0,), ())
    assert "along x, classes 1 and 2 usually lie in one order" in planned.reasons["augmentation.mirror_axes"]


def test_ct_is_known_by_its_name_or_by_its_air():
    image, label = toy.blobs((20, 20, 20), 0)
    with_air = np.where(np.indices(image.shape)[0] < 3, -1000, image)
    assert plan_for(measured([(image, label)])).normalisation[0].mean is None
    assert plan_for(measured([(image, label)], channel_names=("CT",))).normalisation[0].clip
    assert plan_for(measured([(with_air, label)])).normalisation[0].clip


def test_a_flat_border_is_cropped_and_comes_back():
    image, label = (np.pad(array, [(3, 40), (30, 9)]) for array in toy.blobs((30, 30), 0))
    found = measured([(image, label)])
    plan = plan_for(found)
    values, frame = preprocess(Volume.from_spacing(image[None]), plan, found.data, "a")
    assert values.numel() < image.size / 3
    classes = torch.from_numpy(frame.resize.classes(label.astype(np.uint8)[frame.crop.slices]))
    np.testing.assert_array_equal(frame.restore([classes[None].float()], lambda s: s[0].to(torch.uint8)), label)


def test_later_choices_follow_the_users(large):
    plan = plan_for(large, patch=[12, 32, 32], **{"optimizer.name": "sgd"})
    assert (plan.patch, plan.optimizer.momentum) == ((12, 32, 32), 0.99)
    assert plan_for(large, **{"network.widths": [8, 16]}).network.strides == ((1, 1, 1), (2, 2, 2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patch": [32, 32]}, "images are 3D"),
        ({"patch": 31, "network.strides": [[1, 1, 1], [2, 2, 2]]}, "multiple"),
        ({"network.widths": [8, 16], "network.encoder_blocks": [1]}, "2 widths need 2 encoder_blocks"),
        ({"augmentation.mirror_axes": [0, 0]}, "distinct"),
        ({"normalisation": [{}, {}]}, "1 channel"),
    ],
)
def test_settings_that_contradict_are_refused(large, settings, message):
    with pytest.raises(InputError, match=message):
        plan_for(large, **settings)


def test_the_plan_file_gives_reasons_and_reads_back_whole(large, tmp_path):
    planned, path = make_plan(large, Resources(4 * GB, "fp32", steps=500), {}), tmp_path / "plan.yaml"
    write_plan(path, planned.plan, planned.reasons)
    lines = path.read_text().splitlines()
    keys = [number for number, line in enumerate(lines) if line[:1].isalpha()]
    assert all("  # " in lines[number] or lines[number - 1].startswith("#") for number in keys)
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 120
    assert changed_settings(planned.plan, read_settings(path)) == {}
    assert make_plan(large, Resources(4 * GB, "bf16", steps=10**6), read_settings(path)).plan == planned.plan


@pytest.mark.parametrize(
    "settings",
    [
        {"ema.enabled": True, "augmentation.mirror_axes": [], "optimizer.clip_norm": None},
        {"preset": "nnunet", "deep_supervision.enabled": False},
        {"dendrites.enabled": True, "report.private": True},
        {"search.enabled": True},
        {"transformer.enabled": True},
    ],
)
def test_the_plan_file_reproduces_any_plan_under_another_budget(large, tmp_path, settings):
    planned = make_plan(large, Resources(4 * GB, "fp32", steps=500), validate_settings(settings, ""))
    write_plan(tmp_path / "plan.yaml", planned.plan, planned.reasons)
    again = make_plan(
        large, Resources(60 * GB, "bf16", steps=10**6, compiles=True), read_settings(tmp_path / "plan.yaml")
    )
    assert again.plan == planned.plan


def test_only_the_parts_in_use_are_shown(large, tmp_path):
    planned = make_plan(large, Resources(4 * GB, "fp32", steps=500), {"ema.enabled": True, "report.private": True})
    write_plan(tmp_path / "plan.yaml", planned.plan, planned.reasons)
    sections = {key.partition(".")[0] for key in read_settings(tmp_path / "plan.yaml")}
    assert read_settings(tmp_path / "plan.yaml")["ema.decay"] == 0.999
    assert sections.isdisjoint({"swa", "maps", "count", "transformer", "encoder", "chunks", "tensorboard"})
    assert {key.partition(".")[0] for key, _, _ in plan_rows(planned.plan, planned.reasons)} == sections - {"report"}


def test_other_tasks_sections_are_dropped_if_unused_and_else_refused(large):
    plan = plan_for(large)
    assert Plan.model_validate(plan.model_dump() | {"decoder": {"name": "watershed"}, "class_balance": 0}) == plan
    assert changed_settings(plan, {"decoder.name": "watershed", "class_balance": 1}) == {"class_balance": 1}
    assert "maps.targets" not in flatten_plan(plan)
    with pytest.raises(InputError, match="decoder is for the task instances, and this is semantic"):
        plan_for(large, **{"decoder.name": "mutex"})
    with pytest.raises(InputError, match="target is for the task classify"):
        plan_for(large, target="kind")
    with pytest.raises(ValueError, match="novelty is not a setting"):
        Plan.model_validate(plan.model_dump() | {"novelty": 1})


def test_a_class_name_stays_a_comment(tmp_path):
    names = {"left\nbatch: 99 #": (1,), "right\u2028\x07": (2,)}
    planned = make_plan(measured([toy.blobs((20, 20), 0)], classes=names), Resources(GB, "fp32", steps=9), {})
    write_plan(tmp_path / "plan.yaml", planned.plan, planned.reasons)
    assert changed_settings(planned.plan, read_settings(tmp_path / "plan.yaml")) == {}


@pytest.mark.parametrize(("preprocessing", "tolerance"), [("segwright", 1e-5), ("robust", 0.2)])
def test_the_amount_of_blank_round_a_brain_does_not_change_its_values(preprocessing, tolerance):
    image, label = toy.blobs((30, 30), 0)
    found = measured([(np.pad(image, 10), np.pad(label, 10))])
    plan = plan_for(found, crop=False, target_spacing=1, preprocessing=preprocessing)
    near, far = (preprocess(Volume.from_spacing(np.pad(image, n)[None]), plan, found.data, "a")[0] for n in (1, 41))
    torch.testing.assert_close(far[:, 40:-40, 40:-40], near, atol=tolerance, rtol=tolerance)
    assert preprocess(Volume.from_spacing(np.zeros((1, 9, 9))), plan, found.data, "a")[0].isfinite().all()


def test_only_a_network_that_suits_the_kernels_gives_up_bfloat16_for_them(large):
    resources = Resources(4 * GB, "bf16", steps=100, prefers_kernels=True)
    settings = [{}, {"network.mobile": True}, {"transformer.enabled": True}, {"precision": "bf16"}]
    assert [make_plan(large, resources, each).plan.precision for each in settings] == ["fp32", "bf16", "bf16", "bf16"]
