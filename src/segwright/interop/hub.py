"""Public ViT and DINOv2 weights, and tokenizers: from a folder, or by their name on Hugging Face."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from segwright.errors import InputError
from segwright.networks.transformer import TransformerConfig, on_grid
from segwright.planning.settings import Settings
from segwright.storage.text import read_json

_PARTS = {
    "vit": {
        "norms.0": "layernorm_before",
        "norms.1": "layernorm_after",
        "mlp.0": "intermediate.dense",
        "mlp.2": "output.dense",
    },
    "dinov2": {"norms.0": "norm1", "norms.1": "norm2", "mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"},
}
_USUAL_SIDE = 224


def fetched(name: str, file: str) -> Path:
    """`name` is that file, a folder with it, or a model's name."""
    if Path(name).exists():
        if not (path := Path(name) if Path(name).is_file() else Path(name, file)).is_file():
            raise InputError(f"{name}: holds no {file}. Give a model's folder as Hugging Face saves it.")
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name}: does not exist, and is not a name on Hugging Face. Check the path.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the kinds depend on its HTTP library
        raise InputError(
            f"{name}: is no folder here, and Hugging Face gave no {file} by that name ({type(error).__name__}). "
            "Check the name, or download the model and give its folder."
        ) from error


def vit_settings(name: str) -> Settings:
    """Those of the section `transformer` that its weights fix."""
    theirs = _config(name)
    token, width = theirs["patch_size"], theirs["hidden_size"]
    ours = {
        "width": width,
        "depth": theirs["num_hidden_layers"],
        "heads": theirs["num_attention_heads"],
        "token_2d": token,
    }
    ours |= {"token_norm": False, "eps": theirs.get("layer_norm_eps", 1e-12)}
    ours["size_2d"] = [min(theirs.get("image_size", _USUAL_SIDE), _USUAL_SIDE) // token * token] * 2
    return {f"transformer.{key}": value for key, value in ours.items()}


def vit_weights(name: str, config: TransformerConfig) -> dict[str, Tensor]:
    """By the names in `Transformer`. The last norm is left out, since ours has none."""
    kind, path = _config(name)["model_type"], fetched(name, "model.safetensors")
    try:
        theirs = {key.removeprefix(f"{kind}."): value.float() for key, value in load_file(path).items()}
        positions = theirs["embeddings.position_embeddings"][0]
        side = round((len(positions) - 1) ** 0.5)
        ours = {
            "class_token": theirs["embeddings.cls_token"].flatten() + positions[0],
            "tokenizers.2d.positions": on_grid(positions[1:].T.reshape(1, -1, side, side), config.grid("2d")),
            **{
                f"tokenizers.2d.{end}": theirs[f"embeddings.patch_embeddings.projection.{end}"]
                for end in ("weight", "bias")
            },
        }
        for n in range(config.depth):
            layer = f"encoder.layer.{n}"
            for end in ("weight", "bias"):
                three = [theirs[f"{layer}.attention.attention.{part}.{end}"] for part in ("query", "key", "value")]
                ours[f"blocks.{n}.projections.{end}"] = torch.cat(three)
                for own, other in (_PARTS[kind] | {"out": "attention.output.dense"}).items():
                    ours[f"blocks.{n}.{own}.{end}"] = theirs[f"{layer}.{other}.{end}"]
            for branch in range(2):
                ours[f"blocks.{n}.gains.{branch}"] = theirs.get(
                    f"{layer}.layer_scale{branch + 1}.lambda1", torch.ones(config.width)
                )
    except (SafetensorError, KeyError) as error:
        raise InputError(
            f"{path}: is damaged, or lacks a tensor of its kind of model ({error}). Download it again."
        ) from error
    return ours


def _config(name: str) -> dict[str, Any]:
    theirs = read_json(fetched(name, "config.json"))
    needed = {"hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size"}
    if not isinstance(theirs, dict) or theirs.get("model_type") not in _PARTS or needed - theirs.keys():
        raise InputError(f"{name}: is not a ViT or DINOv2 model. Give one, such as facebook/dinov2-small.")
    usual = {
        "hidden_act": "gelu",
        "use_swiglu_ffn": False,
        "num_channels": 3,
        "mlp_ratio": 4,
        "qkv_bias": True,
        "intermediate_size": 4 * theirs["hidden_size"],
    }
    if odd := [key for key, value in usual.items() if theirs.get(key, value) != value]:
        raise InputError(
            f"{name}: has {odd[0]} {theirs[odd[0]]}, and Segwright's transformer {usual[odd[0]]}. Give another."
        )
    return theirs
