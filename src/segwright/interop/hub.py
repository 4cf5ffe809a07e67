"""Loads public ViT and DINOv2 weights, and tokenizers: from a folder, or by their name on Hugging Face."""

from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from segwright.errors import InputError
from segwright.networks.transformer import TransformerConfig, resize_positions
from segwright.planning.settings import Settings
from segwright.storage.hub import fetch_file
from segwright.storage.text import read_json

_PARTS = ("out", "norms.0", "norms.1", "mlp.0", "mlp.2")
_PUBLISHED_PARTS = {
    "vit": ("attention.output.dense", "layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("attention.output.dense", "norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}
_SUPPORTED = {"hidden_act": "gelu", "use_swiglu_ffn": False, "num_channels": 3, "mlp_ratio": 4, "qkv_bias": True}
_DEFAULT_IMAGE_SIDE = 224


def read_vit_settings(name: str) -> Settings:
    """Return the `transformer` settings that a public model's weights determine."""
    published = _read_config(name)
    token = published["patch_size"]
    settings = {
        "width": published["hidden_size"],
        "depth": published["num_hidden_layers"],
        "heads": published["num_attention_heads"],
        "token_2d": token,
        "token_norm": False,
        "eps": published.get("layer_norm_eps", 1e-12),
        "size_2d": [min(published.get("image_size", _DEFAULT_IMAGE_SIDE), _DEFAULT_IMAGE_SIDE) // token * token] * 2,
    }
    return {f"transformer.{key}": value for key, value in settings.items()}


def load_vit_weights(name: str, config: TransformerConfig) -> dict[str, Tensor]:
    """Return a public model's weights, renamed for `Transformer`. The final norm has no counterpart and is dropped."""
    kind = _read_config(name)["model_type"]
    path = fetch_file(name, "model.safetensors")
    try:
        published = {key.removeprefix(f"{kind}."): value.float() for key, value in load_file(path).items()}
        positions = published["embeddings.position_embeddings"][0]
        side = round((len(positions) - 1) ** 0.5)
        weights = {
            "class_token": published["embeddings.cls_token"].flatten() + positions[0],
            "tokenizers.2d.positions": resize_positions(positions[1:].T.reshape(1, -1, side, side), config.grid("2d")),
            "tokenizers.2d.weight": published["embeddings.patch_embeddings.projection.weight"],
            "tokenizers.2d.bias": published["embeddings.patch_embeddings.projection.bias"],
        }
        for n in range(config.depth):
            layer = f"encoder.layer.{n}"
            for end in ("weight", "bias"):
                parts = [published[f"{layer}.attention.attention.{part}.{end}"] for part in ("query", "key", "value")]
                weights[f"blocks.{n}.projections.{end}"] = torch.cat(parts)
                for target, source in zip(_PARTS, _PUBLISHED_PARTS[kind], strict=True):
                    weights[f"blocks.{n}.{target}.{end}"] = published[f"{layer}.{source}.{end}"]
            for branch in range(2):
                gains = published.get(f"{layer}.layer_scale{branch + 1}.lambda1", torch.ones(config.width))
                weights[f"blocks.{n}.gains.{branch}"] = gains
    except (SafetensorError, KeyError) as error:
        raise InputError(f"{path}: is damaged, or lacks a tensor ({error}). Download it again.") from error
    return weights


def _read_config(name: str) -> dict[str, Any]:
    config = read_json(fetch_file(name, "config.json"))
    needed = {"hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size"}
    if not isinstance(config, dict) or config.get("model_type") not in _PUBLISHED_PARTS or needed - config.keys():
        raise InputError(f"{name}: is not a ViT or DINOv2 model. Give one, such as facebook/dinov2-small.")
    supported = _SUPPORTED | {"intermediate_size": 4 * config["hidden_size"]}
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise InputError(f"{name}: has {key} {config[key]}, but Segwright's transformer has {value}. Give another.")
    return config
