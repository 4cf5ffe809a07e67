"""The network that an nnU-Net configuration describes."""

from collections.abc import Mapping, Sequence
from typing import Any

from segwright.errors import InputError
from segwright.networks.unet import UNetConfig

_NETWORKS = ("PlainConvUNet", "ResidualEncoderUNet")
_NORMS = tuple(f"{kind}Norm{dims}d" for kind in ("Instance", "Batch") for dims in (2, 3))
_KNOWN_OPTIONS = {
    *("n_stages", "features_per_stage", "kernel_sizes", "strides", "conv_op", "conv_bias"),
    *("n_conv_per_stage", "n_blocks_per_stage", "n_conv_per_stage_decoder"),
    *("norm_op", "norm_op_kwargs", "nonlin", "nonlin_kwargs"),
    *("dropout_op", "dropout_op_kwargs", "deep_supervision"),  # these do nothing in prediction
}


def require_supported(what: str, name: object, known: Sequence[str]) -> str:
    """Return the last part of a dotted name, which must be known. Its modules vary between nnU-Net's releases."""
    last = str(name).rpartition(".")[2]
    if last not in known:
        raise InputError(f"the {what} {name} is not supported, only {', '.join(known)}. Run this model with nnU-Net.")
    return last


def read_network(configuration: Mapping[str, Any]) -> UNetConfig:
    """Return the U-Net of one configuration in `plans.json`, or refuse a network that Segwright cannot build."""
    name, options = _read_architecture(configuration)
    residual = require_supported("network", name, _NETWORKS) == "ResidualEncoderUNet"
    unknown = [key for key, value in options.items() if key not in _KNOWN_OPTIONS and value]
    if unknown:
        raise InputError(f"the network's option {unknown[0]} is not supported. Run this model with nnU-Net.")
    dims = 2 if require_supported("convolution", options["conv_op"], ["Conv2d", "Conv3d"]) == "Conv2d" else 3
    stages = options["n_stages"]
    is_batch = require_supported("norm", options["norm_op"], _NORMS).startswith("Batch")
    norm = options.get("norm_op_kwargs") or {}
    if (
        norm.get("eps", 1e-5) != 1e-5
        or not norm.get("affine", is_batch)
        or norm.get("track_running_stats", is_batch) != is_batch
    ):
        raise InputError(f"norm_op_kwargs of {norm} are not supported. Run this model with nnU-Net.")
    leaks = require_supported("activation", options["nonlin"], ["LeakyReLU", "ReLU"]) == "LeakyReLU"

    def repeat(value: Any, count: int) -> Any:
        return [value] * count if isinstance(value, int) else value

    return UNetConfig(
        widths=repeat(options["features_per_stage"], stages),
        kernels=tuple(repeat(kernel, dims) for kernel in repeat(options["kernel_sizes"], stages)),
        strides=tuple(repeat(stride, dims) for stride in repeat(options["strides"], stages)),
        encoder_blocks=repeat(options["n_blocks_per_stage" if residual else "n_conv_per_stage"], stages),
        decoder_blocks=repeat(options["n_conv_per_stage_decoder"], stages - 1)[::-1],  # it lists the deepest first
        residual=residual,
        skips="concatenate",
        norm="batch" if is_batch else "instance",
        leak=(options.get("nonlin_kwargs") or {}).get("negative_slope", 0.01) if leaks else 0,
        bias=options.get("conv_bias", False),
    )


def _read_architecture(keys: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    if "architecture" in keys:
        return keys["architecture"]["network_class_name"], keys["architecture"]["arch_kwargs"]
    blocks = keys["n_conv_per_stage_encoder"]  # the plans of early releases
    dims = len(keys["patch_size"])
    widths = [min(keys["UNet_base_num_features"] * 2**i, keys["unet_max_num_features"]) for i in range(len(blocks))]
    return keys["UNet_class_name"], {
        "n_stages": len(blocks),
        "features_per_stage": widths,
        "kernel_sizes": keys["conv_kernel_sizes"],
        "strides": keys["pool_op_kernel_sizes"],
        "n_conv_per_stage": blocks,
        "n_blocks_per_stage": blocks,
        "n_conv_per_stage_decoder": keys["n_conv_per_stage_decoder"],
        "conv_op": f"Conv{dims}d",
        "conv_bias": True,
        "norm_op": f"InstanceNorm{dims}d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "LeakyReLU",
    }
