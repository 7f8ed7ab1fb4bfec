"""Pretrained ResNet and VGG16 backbones from Hugging Face. This is the project's only use of the network."""

import os
from typing import Any

import numpy as np

from config import Config
from nets.builders.base import BACKBONE_GROUPS, LayerSpec, ParameterGroup, Role
from nets.builders.shape_inference import infer_model_shapes
from utils.errors import UserError
from utils.settings import replace_config
from utils.weights.checkpoint import Weights
from utils.weights.torch_names import convert_state_dict, get_backbone_layer_name

BACKBONE_SETTINGS: dict[str, Any] = {
    "stride_on": "3x3",
    "stem_pool": "padded",
    "norm_epsilon": 1e-5,
    "pixel_mean": (123.675, 116.28, 103.53),
    "base_filters": 64,
}
PIXEL_STD = np.array([58.395, 57.12, 57.375], np.float32)
DETR_PREFIX = "model.backbone.conv_encoder.model."
TIMM_DENSE_LAYERS = {"pre_logits.fc1": "fc1", "pre_logits.fc2": "fc2"}  # stored as 7x7 and 1x1 convolutions
MAX_ETAG_TIMEOUT_SECONDS = 86400  # the client overflows poll() if the environment asks for more than 24 days
PRETRAINED_GROUPS = BACKBONE_GROUPS | {ParameterGroup.ROI_BACKBONE}


def get_backbone_architecture(name: str) -> str | None:
    """Return the architecture that the Hugging Face repository `name` implies, or None if several can use it."""
    return "vgg16" if "vgg" in name.rpartition("/")[2].lower() else None


def _download_state_dict(name: str) -> Weights:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        from huggingface_hub import constants, hf_hub_download
        from safetensors import SafetensorError
        from safetensors.numpy import load_file
    except ImportError as error:
        raise UserError('--backbone needs an extra: pip install ".[backbones]"') from error
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_ETAG_TIMEOUT_SECONDS)
    try:
        tensors = load_file(hf_hub_download(name, "model.safetensors"))
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"--backbone {name}: its model.safetensors cannot be downloaded: {error}") from error
    return {key.removeprefix(DETR_PREFIX): values for key, values in tensors.items()}


def _validate_depth(state: Weights, layers: list[LayerSpec], source: str) -> None:
    """A deeper network holds every tensor of a shallower one. A whole stage may be unused, but not a part of one."""
    used_names = {name for layer in layers for name in (layer.name, layer.norm)}
    modules = sorted({key.rpartition(".")[0] for key in state})
    used_stages = {module.split(".")[0] for module in modules if get_backbone_layer_name(module) in used_names}
    for module in modules:
        if module.split(".")[0] in used_stages and get_backbone_layer_name(module) not in used_names:
            raise UserError(f"{source}: the architecture has no layer for {module}")


def download_backbone(name: str, config: Config) -> tuple[Config, Weights]:
    """Download the Hugging Face repository `name`, for the architecture of `config`.

    Returns:
        `config` with the values that the weights were trained with, and the tensors of its pretrained layers.

    Raises:
        UserError: The download failed, or the tensors do not fit the architecture.
    """
    config = replace_config(config, **BACKBONE_SETTINGS)
    state = _download_state_dict(name)
    tensors = convert_state_dict(state, lambda module: TIMM_DENSE_LAYERS.get(module) or get_backbone_layer_name(module))
    shapes = infer_model_shapes(config, 1)
    layers = [layer for layer in shapes.layers.values() if layer.group in PRETRAINED_GROUPS]
    layer_names = {layer_name for layer in layers for layer_name in (layer.name, layer.norm)}
    source = f"--backbone {name} does not fit --architecture {config.architecture}"
    weights: Weights = {}
    for tensor_name, shape in shapes.weight_shapes.items():
        if tensor_name.split("/")[0] not in layer_names:
            continue
        if tensor_name not in tensors:
            raise UserError(f"{source}: it lacks {tensor_name}")
        values = tensors[tensor_name].astype(np.float32, copy=False)
        if len(shape) == 2:
            values = values.reshape(-1, values.shape[-1])
        if values.shape != shape:
            raise UserError(f"{source}: expected {tensor_name} of shape {shape}, got {values.shape}")
        weights[tensor_name] = values
    _validate_depth(state, layers, source)
    for layer in layers:
        if layer.role is Role.INPUT:
            weights[f"{layer.name}/kernel"] = weights[f"{layer.name}/kernel"] / PIXEL_STD[:, None]
    return config, weights
