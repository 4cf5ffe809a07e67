"""Read `plans.json`, `dataset.json` and `postprocessing.json`, old or new, and refuse what is unsupported."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from segwright.data.description import MAX_CLASSES
from segwright.data.labels.scheme import LabelScheme, Structure
from segwright.errors import InputError, format_list, format_shape
from segwright.networks.unet import UNetConfig
from segwright.preprocessing.nnunet import Resampler, Resamplers
from segwright.preprocessing.normalisation import Normalisation
from segwright.storage.text import read_json
from segwright.volumes.box import Shape
from segwright.volumes.resampling import Filter

_MEDICAL_READERS = ("SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient")
_READERS = (*_MEDICAL_READERS, "NaturalImage2DIO", "Tiff3DIO")
_FILTERS: dict[object, Filter] = {0: "nearest", 1: "linear", 3: "cubic", "nearest-exact": "nearest", "linear": "linear"}
_RESAMPLING_FUNCTIONS = ("resample_data_or_seg_to_shape", "resample_torch_fornnunet")
_SCHEMES = ("CT", "ZScore", "No", "RescaleTo01", "RGBTo01")
_NETWORKS = ("PlainConvUNet", "ResidualEncoderUNet")
_NORMS = tuple(f"{kind}Norm{dims}d" for kind in ("Instance", "Batch") for dims in (2, 3))
_KNOWN_OPTIONS = {
    *("n_stages", "features_per_stage", "kernel_sizes", "strides", "conv_op", "conv_bias"),
    *("n_conv_per_stage", "n_blocks_per_stage", "n_conv_per_stage_decoder"),
    *("norm_op", "norm_op_kwargs", "nonlin", "nonlin_kwargs"),
    *("dropout_op", "dropout_op_kwargs", "deep_supervision"),  # these do nothing in prediction
}


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """One of nnU-Net's configurations. Lists with a number for each axis are in its transposed order."""

    reader: str
    transpose: tuple[int, ...]
    spacing: tuple[float, ...]
    patch: Shape
    normalisation: tuple[Normalisation, ...]
    resamplers: Resamplers
    network: UNetConfig
    previous_stage: str | None


@contextmanager
def report_parse_errors(path: Path) -> Iterator[None]:
    """Turn any error in parsing a file's content into an `InputError` that names the file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except KeyError as error:
        raise InputError(f"{path}: lacks the entry {error}. Copy the file that nnU-Net v2 wrote.") from error
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        first = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = f"{first['loc']}: {first['msg']}" if first else error
        raise InputError(f"{path}: is not as nnU-Net v2 writes it ({cause}). Copy the original.") from error


def read_configuration(path: Path, name: str) -> Configuration:
    """Return the configuration of that name in `plans.json`."""
    plans = read_json(path)
    with report_parse_errors(path):
        keys = _resolve_inheritance(plans["configurations"], name, ())
        _require_supported(
            "preprocessor", keys.get("preprocessor_name", "DefaultPreprocessor"), ["DefaultPreprocessor"]
        )
        _require_supported("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])
        old_key = "foreground_intensity_properties_by_modality"
        intensities = plans.get(old_key) or plans["foreground_intensity_properties_per_channel"]
        schemes = enumerate(zip(keys["normalization_schemes"], keys["use_mask_for_norm"], strict=False))
        found = Configuration(
            reader=_require_supported("reader", plans["image_reader_writer"], _READERS),
            transpose=tuple(map(int, plans["transpose_forward"])),
            spacing=tuple(map(float, keys["spacing"])),
            patch=tuple(map(int, keys["patch_size"])),
            normalisation=tuple(_read_normalisation(*each, intensities.get(str(index))) for index, each in schemes),
            resamplers=Resamplers(*(_read_resampler(keys, kind) for kind in ("data", "seg", "probabilities"))),
            network=read_network(keys),
            previous_stage=keys.get("previous_stage"),
        )
        divisor = found.network.divisor
        if sorted(found.transpose) != [0, 1, 2] or not all(0 < size < 1e9 for size in found.spacing):
            raise ValueError("transpose_forward or spacing is impossible")
        if not len(found.spacing) == len(found.patch) == len(divisor):
            raise ValueError(f"patch_size and spacing need {len(divisor)} numbers each")
        if any(n < 1 or n % d for n, d in zip(found.patch, divisor, strict=True)):
            raise ValueError(f"the patch {format_shape(found.patch)} does not fit the strides, {format_shape(divisor)}")
        return found


def read_labels(path: Path) -> LabelScheme:
    """Return the labels in `dataset.json`. An output's number is its label value, and regions keep the file's order."""
    keys = read_json(path)
    with report_parse_errors(path):
        named = {name: value for name, value in keys["labels"].items() if name != "ignore"}
        named = {name: tuple(map(int, v if isinstance(v, list) else [v])) for name, v in named.items()}
        has_regions = any(len(values) > 1 for values in named.values())
        paint = tuple(map(int, keys["regions_class_order"])) if has_regions else None
        values = sorted({0, *(value for each in named.values() for value in each), *(paint or ())})
        if len(values) > MAX_CLASSES + 1:
            raise InputError(f"has {len(values) - 1} classes, and the limit is {MAX_CLASSES}. Run it with nnU-Net.")
        if not has_regions and values[-1] != len(values) - 1:
            raise InputError(f"the label values ({format_list(values)}) have gaps, which nnU-Net does not allow.")
        structures = tuple(Structure(name=name, values=each) for name, each in named.items() if set(each) != {0})
        return LabelScheme(values=tuple(values), structures=structures, paint=paint)


def read_postprocessing(path: Path, labels: LabelScheme) -> list[tuple[int, ...]]:
    """Return, for each step in `postprocessing.json`, the class indices whose union keeps its largest component."""
    keys = read_json(path)
    steps = []
    with report_parse_errors(path):
        for name, options in zip(keys["postprocessing_fns"], keys["postprocessing_kwargs"], strict=True):
            _require_supported("postprocessing", name, ["remove_all_but_largest_component_from_segmentation"])
            _require_supported("background_label", options.get("background_label", 0), ["0"])
            steps.append(tuple(labels.values.index(value) for value in _flatten(options["labels_or_regions"])))
    return steps


def _flatten(values: Any) -> list[int]:
    return [value for each in values for value in _flatten(each)] if isinstance(values, list) else [int(values)]


def _resolve_inheritance(configurations: Mapping[str, Any], name: str, visited: Collection[str]) -> dict[str, Any]:
    if name not in configurations or name in visited:
        raise InputError(f"has no usable configuration '{name}', which the checkpoint needs. Copy the original.")
    keys = configurations[name]
    if "inherits_from" not in keys:
        return keys
    return _resolve_inheritance(configurations, keys["inherits_from"], [*visited, name]) | keys


def _read_normalisation(name: str, masked: bool, found: Any) -> Normalisation:
    match _require_supported("normalisation", name, [f"{scheme}Normalization" for scheme in _SCHEMES]):
        case "CTNormalization":
            clip = (found["percentile_00_5"], found["percentile_99_5"])
            return Normalisation(clip=clip, mean=found["mean"], std=max(found["std"], 1e-8))
        case "ZScoreNormalization":
            return Normalisation(masked=bool(masked))
        case "RescaleTo01Normalization":
            return Normalisation(unit_range=True)
        case scheme:
            return Normalisation(mean=0, std=255 if scheme == "RGBTo01Normalization" else 1)


def _read_resampler(keys: Mapping[str, Any], kind: str) -> Resampler:
    if kind == "seg" and "previous_stage" not in keys:
        return Resampler("linear")  # only a cascade resamples labels during prediction
    known = _RESAMPLING_FUNCTIONS[:1] if kind == "seg" else _RESAMPLING_FUNCTIONS
    function = _require_supported("resampling function", keys[f"resampling_fn_{kind}"], known)
    options = keys[f"resampling_fn_{kind}_kwargs"]
    if function == "resample_torch_fornnunet":
        orders = options.get("mode", "linear"), options.get("aniso_axis_mode", "nearest-exact")
        separate = options.get("force_separate_z")
    else:
        orders = options.get("order", 3), options.get("order_z", 0)
        separate = options.get("force_separate_z", False)
    for order in orders:
        # A spline's overshoot is clipped only where an image is resampled within its slices.
        if order not in _FILTERS or (order == 3 and (kind != "data" or orders[1] == 3)):
            raise InputError(f"resampling_fn_{kind} with the order {order} is not supported. Run it with nnU-Net.")
    threshold = options.get("separate_z_anisotropy_threshold", 3)
    return Resampler(_FILTERS[orders[0]], _FILTERS[orders[1]], separate, threshold)


def _require_supported(what: str, name: object, known: Sequence[str]) -> str:
    """Return the last part of a dotted name, which must be in `known`. Module paths vary between nnU-Net's releases."""
    last = str(name).rpartition(".")[2]
    if last not in known:
        raise InputError(f"the {what} {name} is not supported, only {', '.join(known)}. Run this model with nnU-Net.")
    return last


def read_network(configuration: Mapping[str, Any]) -> UNetConfig:
    """Return the U-Net of one configuration in `plans.json`, or refuse a network that Segwright cannot build."""
    name, options = _read_architecture(configuration)
    residual = _require_supported("network", name, _NETWORKS) == "ResidualEncoderUNet"
    unknown = [key for key, value in options.items() if key not in _KNOWN_OPTIONS and value]
    if unknown:
        raise InputError(f"the network's option {unknown[0]} is not supported. Run this model with nnU-Net.")
    dims = 2 if _require_supported("convolution", options["conv_op"], ["Conv2d", "Conv3d"]) == "Conv2d" else 3
    stages = options["n_stages"]
    is_batch = _require_supported("norm", options["norm_op"], _NORMS).startswith("Batch")
    norm = options.get("norm_op_kwargs") or {}
    tracks_statistics = norm.get("track_running_stats", is_batch)
    if norm.get("eps", 1e-5) != 1e-5 or not norm.get("affine", is_batch) or tracks_statistics != is_batch:
        raise InputError(f"norm_op_kwargs of {norm} are not supported. Run this model with nnU-Net.")
    is_leaky = _require_supported("activation", options["nonlin"], ["LeakyReLU", "ReLU"]) == "LeakyReLU"

    def repeat(value: Any, count: int) -> Any:
        return [value] * count if isinstance(value, int) else value

    return UNetConfig(
        widths=repeat(options["features_per_stage"], stages),
        kernels=tuple(repeat(kernel, dims) for kernel in repeat(options["kernel_sizes"], stages)),
        strides=tuple(repeat(stride, dims) for stride in repeat(options["strides"], stages)),
        encoder_blocks=repeat(options["n_blocks_per_stage" if residual else "n_conv_per_stage"], stages),
        decoder_blocks=repeat(options["n_conv_per_stage_decoder"], stages - 1)[::-1],  # nnU-Net lists deepest first
        residual=residual,
        skips="concatenate",
        norm="batch" if is_batch else "instance",
        leak=(options.get("nonlin_kwargs") or {}).get("negative_slope", 0.01) if is_leaky else 0,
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
