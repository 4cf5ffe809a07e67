"""Tiny model folders that nnU-Net itself builds and runs. Where it is absent, importing this skips the tests."""

import json
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

pytest.importorskip("nnunetv2", reason="nnU-Net, the oracle, is not installed; `make test` installs it")

from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

LABELS = {"background": 0, "a": 1, "b": 2}
INTENSITIES = {"mean": 90.0, "std": 30.0, "percentile_00_5": 50.0, "percentile_99_5": 150.0}


def configuration(dims=3, residual=False, old=False, network=None, **keys):
    kernels, strides = [[1, 3, 3], [3, 3, 3], [3, 3, 3]], [[1, 1, 1], [1, 2, 2], [2, 2, 2]]
    kernels, strides = ([entry[-dims:] for entry in entries] for entries in (kernels, strides))
    name, blocks = ("ResidualEncoderUNet", "n_blocks_per_stage") if residual else ("PlainConvUNet", "n_conv_per_stage")
    made = {
        "data_identifier": "tiny",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": False,
        "patch_size": [8, 16, 16][-dims:],
        "spacing": [2.0, 1.0, 1.0][-dims:],
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        made[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        made[f"resampling_fn_{kind}_kwargs"] = options
    if old:
        made |= {"UNet_class_name": name, "UNet_base_num_features": 4, "unet_max_num_features": 8}
        made |= {"conv_kernel_sizes": kernels, "pool_op_kernel_sizes": strides, "num_pool_per_axis": [1, 2, 2][-dims:]}
        return made | {"n_conv_per_stage_encoder": [1, 2, 2], "n_conv_per_stage_decoder": [1, 2]} | keys
    options = {"n_stages": 3, "features_per_stage": [4, 8, 8], "kernel_sizes": kernels, "strides": strides}
    options |= {blocks: [1, 2, 2], "n_conv_per_stage_decoder": [1, 2], "conv_bias": True}
    options |= {"conv_op": f"torch.nn.modules.conv.Conv{dims}d", "dropout_op": None, "dropout_op_kwargs": None}
    options |= {"norm_op": f"torch.nn.InstanceNorm{dims}d", "norm_op_kwargs": {"eps": 1e-5, "affine": True}}
    options |= {"nonlin": "torch.nn.LeakyReLU", "nonlin_kwargs": {"inplace": True}}
    made["architecture"] = {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": options | (network or {}),
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }
    return made | keys


def network_of(plans, name, dataset, deep_supervision=True):
    manager = PlansManager(json.loads(json.dumps(plans)))
    own = manager.get_configuration(name)
    return get_network_from_plans(
        own.network_arch_class_name.replace("residual_unet", "unet"),
        own.network_arch_init_kwargs,
        own.network_arch_init_kwargs_req_import,
        determine_num_input_channels(manager, own, dataset),
        manager.get_label_manager(dataset).num_segmentation_heads,
        deep_supervision=deep_supervision,
    )


def model(root, configurations, name=None, folds=("0",), mirror=(0, 1), plans=None, dataset=None):
    """With random weights. The last configuration is the model's, unless `name` says otherwise."""
    name = name or list(configurations)[-1]
    channels = len(next(iter(configurations.values()))["normalization_schemes"])
    dataset = {
        "channel_names": {str(index): "x" for index in range(channels)},
        "labels": LABELS,
        "file_ending": ".nii.gz",
        "numTraining": 5,
    } | (dataset or {})
    plans = {
        "dataset_name": "Dataset999_Tiny",
        "plans_name": "nnUNetPlans",
        "label_manager": "LabelManager",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "configurations": configurations,
        "foreground_intensity_properties_per_channel": {str(index): INTENSITIES for index in range(channels)},
    } | (plans or {})
    plans["transpose_backward"] = np.argsort(plans["transpose_forward"]).tolist()
    folder = root / f"nnUNetTrainer__nnUNetPlans__{name}"
    for seed, fold in enumerate(folds):
        torch.manual_seed(seed)
        network = network_of(plans, name, dataset)
        for key, parameter in network.named_parameters():
            if parameter.ndim == 1:  # as made, they would hide a part that is left out
                parameter.data += torch.randn_like(parameter) * 0.3 * ("seg_layers" not in key)
            elif "seg_layers" in key:  # so that no class wins everywhere
                parameter.data -= parameter.data.mean(1, keepdim=True)
        stored = {"network_weights": network.state_dict(), "trainer_name": "nnUNetTrainer"}
        stored |= {"init_args": {"configuration": name}, "inference_allowed_mirroring_axes": mirror}
        stored |= {"_best_ema": np.float64(0.5), "logging": {"losses": [np.float32(1)]}}
        (folder / f"fold_{fold}").mkdir(parents=True)
        torch.save(stored, folder / f"fold_{fold}" / "checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    return folder


def scan(shape, seed=0):
    """Smooth, with a border of zeros, a corner cut off and an enclosed hole."""
    values = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    values = np.clip(100 + 30 * values / values.std(), 1, 255).astype(np.float32)
    values[:2] = values[..., -3:] = values[:7, :6] = 0
    values[tuple(slice(n // 2, n // 2 + 2) for n in shape)] = 0
    return values


def predict(folder, inputs, out, earlier=None, half=False):
    """Unless `half`, its sums are made in single precision.

    In half precision its weights underflow in an image's corners, and round the logits there to whole numbers. That
    decides nothing for a trained model, but it does between the near ties of random weights.
    """
    threads, kind = torch.get_num_threads(), torch.half if half else torch.float32
    out.mkdir()
    predictor = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), None)
    with (
        patch.object(torch, "half", kind),
        patch(
            "nnunetv2.inference.predict_from_raw_data.compute_gaussian", cache(partial(compute_gaussian, dtype=kind))
        ),
    ):
        predictor.predict_from_files_sequential(str(inputs), str(out), False, True, earlier and str(earlier))
    torch.set_num_threads(threads)
    return out
