"""The presets plan as nnU-Net does, and their step is nnU-Net's."""

import json
from itertools import product
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch
import toy
import yaml
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.experiment_planning.experiment_planners.residual_unets import residual_encoder_unet_planners as resenc
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_file_ending
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

import segwright
from segwright.data.layouts.datasets import find_dataset
from segwright.engine.budget import pace_by_steps
from segwright.engine.loop import Loop, Plugin
from segwright.interop.nnunet.checkpoints import rename_weights
from segwright.interop.nnunet.plans import read_labels, read_network
from segwright.methods.base import Setup
from segwright.planning import nnunet_rules
from segwright.planning.plan import DataProfile, Plan
from segwright.sampling.batch import Batch
from segwright.sampling.targets import ClassTargets
from segwright.tasks.semantic.training import SemanticTraining
from segwright.training.setup import apply_methods
from segwright.volumes.orientation import canonical_orientation

pytestmark = pytest.mark.integration

PLANNERS = {
    "nnunet": ExperimentPlanner,
    "nnunet-resenc-m": resenc.nnUNetPlannerResEncM,
    "nnunet-resenc-l": resenc.nnUNetPlannerResEncL,
    "nnunet-resenc-xl": resenc.nnUNetPlannerResEncXL,
}
SETS = ["hippocampus", "ct-openkbp", "mr-brats", "abdomen-totalseg", "cxr-lungs", "em-isbi2012", "path-nuinsseg"]


@pytest.fixture
def their_plans(tmp_path, monkeypatch):
    """From a fingerprint, through nnU-Net's own planner."""
    name = "Dataset999_Any"
    for root in ("nnUNet_raw", "nnUNet_preprocessed"):
        (tmp_path / root / name / "imagesTr").mkdir(parents=True)
        monkeypatch.setenv(root, str(tmp_path / root))

    def plan(preset, spacings, shapes, labels, channels=("x",), kept=1.0):
        dataset = {"channel_names": dict(enumerate(channels)), "labels": {str(n): n for n in range(labels)}}
        dataset |= {"numTraining": len(shapes), "file_ending": ".nii.gz"}
        facts = {"spacings": spacings, "shapes_after_crop": shapes, "median_relative_size_after_cropping": kept}
        facts["foreground_intensity_properties_per_channel"] = {}
        (tmp_path / "nnUNet_raw" / name / "dataset.json").write_text(json.dumps(dataset))
        (tmp_path / "nnUNet_preprocessed" / name / "dataset_fingerprint.json").write_text(json.dumps(facts))
        planner = PLANNERS[preset](name)
        planner.determine_reader_writer, planner.save_plans = lambda: object, lambda plans: None
        threads = torch.get_num_threads()
        with torch.device("meta"):  # it builds each network that it weighs
            plans = planner.plan_experiment()
        torch.set_num_threads(threads)
        return plans

    return plan


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        pytest.param(name, preset, marks=[pytest.mark.slow] * ("resenc" in preset and name != "mr-brats"))
        for name, preset in product(SETS, PLANNERS)
    ],
)
def test_plans_equal_nnunets_on_real_data(command, their_plans, shared, tmp_path, name, preset):
    options = ("--steps", 5000, "--fold", "all", "--set", f"preset={preset}")
    assert command("plan", shared / name, "-o", tmp_path / "plan.yaml", *options).status == 0
    ours = yaml.safe_load((tmp_path / "plan.yaml").read_text())
    ours = Plan.model_validate({key: value for key, value in ours.items() if key != "format"})

    dataset, is_flat = find_dataset(shared / name), len(ours.patch) == 2
    cases = list(dataset.cases.values())
    reader = determine_reader_writer_from_file_ending(".png" if is_flat else ".nii.gz", verbose=False)
    facts = [
        DatasetFingerprintExtractor.analyze_case(list(map(str, c.images)), str(c.label), reader, 10) for c in cases
    ]
    values = {value for case in cases for value in np.unique(segwright.read(case.label).array)}
    shapes, spacings = ([list(map(float, case[index])) for case in facts] for index in (0, 1))
    labels = 1 + (len(dataset.description.classes) or len(values) - 1)
    channels = dataset.description.channel_names or ("x",)
    plans = their_plans(preset, spacings, shapes, labels, channels, float(np.median([case[4] for case in facts])))
    theirs = plans["configurations"]["2d" if is_flat else "3d_fullres"]

    stored = canonical_orientation(segwright.read(cases[0].images[0]), len(ours.patch)).order
    order = [0, 1] if is_flat else [stored.index(2 - axis) for axis in plans["transpose_forward"]]

    def turned(entry):
        return tuple(entry[axis] for axis in order)

    assert (turned(ours.patch), ours.batch) == (tuple(theirs["patch_size"]), theirs["batch_size"])
    assert turned(ours.target_spacing) == pytest.approx(list(theirs["spacing"]))
    assert (ours.loss.dice == "batch") == theirs["batch_dice"]
    assert ours.normalisation[0].masked == theirs["use_mask_for_norm"][0] or ours.normalisation[0].clip
    per_axis = {key: tuple(map(turned, getattr(ours.network, key))) for key in ("kernels", "strides")}
    assert ours.network.model_copy(update=per_axis | {"init": "uniform"}) == read_network(theirs)


@pytest.mark.parametrize("preset", ["nnunet", "nnunet-resenc-l"])
@pytest.mark.parametrize(
    ("spacing", "shape"),
    [((1, 0.77, 0.77), (482, 512, 512)), ((5, 0.62, 0.62), (20, 320, 319)), ((999, 1, 1), (1, 1500, 2100))],
)
def test_sizes_equal_nnunets_for_large_cases(their_plans, preset, spacing, shape):
    spacings = np.array([spacing] * 9) * np.linspace((0.6, 1, 1), (1.4, 1, 1), 9)
    plans = their_plans(preset, spacings.tolist(), [shape] * 9, 3)["configurations"]
    theirs, dims = (plans["2d"], 2) if shape[0] == 1 else (plans["3d_fullres"], 3)
    target = nnunet_rules.target_spacing(spacings[:, -dims:], np.array([shape[-dims:]] * 9))
    assert target == pytest.approx(theirs["spacing"])
    planner, median = nnunet_rules.PLANNERS[preset], theirs["median_image_size_in_voxels"]
    patch, network = nnunet_rules.fit_patch(planner, target, median, 3)
    assert patch == tuple(theirs["patch_size"])
    assert network.model_copy(update={"init": "uniform"}) == read_network(theirs)
    assert nnunet_rules.plan_batch(planner, network, patch, 3, 9 * median.prod()) == theirs["batch_size"]
    assert dims == 2 or nnunet_rules.has_low_resolution(planner, target, median, 3) == ("3d_lowres" in plans)


@pytest.fixture(scope="module")
def preset_run(train_once):
    run = train_once("preset", lambda data: toy.volumes(data, 2, (16, 16, 8)), 1, {"preset": "nnunet"})
    return json.loads((run / "run.json").read_text())


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    ("labels", "batch_dice"),
    [
        ({"labels": oracle.LABELS}, False),
        ({"labels": oracle.LABELS | {"ignore": 3}}, True),
        ({"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}, False),
    ],
)
def test_one_step_has_nnunets_loss_gradient_and_update(preset_run, tmp_path, residual, labels, batch_dice):
    deeper = {"n_stages": 4, "features_per_stage": [4, 8, 8, 8], "n_conv_per_stage_decoder": [1, 2, 2]}
    deeper |= {"kernel_sizes": [[3] * 3] * 4, "strides": [[1] * 3, [1, 2, 2], [2] * 3, [2] * 3]}
    deeper["n_blocks_per_stage" if residual else "n_conv_per_stage"] = [1, 2, 2, 2]
    own = oracle.configuration(residual=residual, network=deeper, batch_dice=batch_dice, patch_size=[12, 24, 24])
    folder = oracle.model(tmp_path, {"own": own}, dataset=labels)
    plans, dataset = (json.loads((folder / name).read_text()) for name in ("plans.json", "dataset.json"))
    weights = torch.load(folder / "fold_0/checkpoint_final.pth", weights_only=False)["network_weights"]
    image, truth = (
        torch.from_numpy(np.stack(x))[:, None] for x in zip(*(toy.blobs((12, 24, 24), s) for s in (0, 1)), strict=True)
    )
    image = (image - 100) / 30
    if "ignore" in labels["labels"]:
        truth[..., :5] = 3

    manager, trainer = PlansManager(plans), object.__new__(nnUNetTrainer)
    vars(trainer).update(device=torch.device("cpu"), is_ddp=False, enable_deep_supervision=True, grad_scaler=None)
    vars(trainer).update(configuration_manager=manager.get_configuration("own"), _do_i_compile=lambda: False)
    vars(trainer).update(
        label_manager=manager.get_label_manager(dataset), initial_lr=0.01, weight_decay=3e-5, num_epochs=9
    )
    trainer.network, trainer.loss = oracle.network_of(plans, "own", dataset), trainer._build_loss()
    trainer.network.load_state_dict(weights)
    trainer.optimizer = trainer.configure_optimizers()[0]
    target = torch.cat([truth > 0, truth == 2], 1) if "regions_class_order" in labels else truth
    shrink = DownsampleSegForDSTransform(trainer._get_deep_supervision_scales())
    targets = [
        torch.stack(level) for level in zip(*(shrink(segmentation=t)["segmentation"] for t in target), strict=True)
    ]
    expected = trainer.train_step({"data": image, "target": targets})["loss"].item()

    scheme, config = read_labels(folder / "dataset.json"), read_network(own)
    keys = {"network": config, "patch": (12, 24, 24), "loss": {"dice": "batch" if batch_dice else "sample"}}
    task = SemanticTraining(
        Plan.model_validate(preset_run["plan"] | keys),
        DataProfile.model_validate(preset_run["data"] | {"labels": scheme}),
        0,
        torch.device("cpu"),
    )
    setup = Setup(task.build_network([0.8, 0.1, 0.1]), task.compute_loss)
    setup = apply_methods(setup, task.plan.methods, has_classes=True)
    classes = truth.masked_fill(truth == 3, 255).to(torch.uint8)
    before = {
        name: value for name, value in rename_weights(weights, config).items() if not name.startswith("side_head.1")
    }
    setup.network.load_state_dict(before)
    batch = Batch({"image": image}, ClassTargets(scheme, hard=True)(classes, lambda x: x))
    phase, gradients, losses = task.make_phases(setup, SimpleNamespace(batch=lambda *_: batch))[0], {}, []
    for name, parameter in setup.network.named_parameters():
        parameter.register_hook(lambda gradient, name=name: gradients.update({name: gradient.clone()}))
    watch = Plugin()
    watch.after_step = lambda loop, report: losses.append(report.updates["main"].loss)
    Loop(setup.network, [phase], [watch]).run(pace_by_steps(1))

    assert losses == pytest.approx([expected], abs=1e-5)
    norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm().item()
    theirs = rename_weights({name: p.grad for name, p in trainer.network.named_parameters()}, config)
    after = rename_weights(trainer.network.state_dict(), config)
    for name, value in setup.network.state_dict().items():
        torch.testing.assert_close(gradients[name] * min(12 / norm, 1), theirs[name], atol=2e-4, rtol=2e-3)
        torch.testing.assert_close(value - before[name], after[name] - before[name], atol=5e-6, rtol=2e-3)
