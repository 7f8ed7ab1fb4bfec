"""Translates PyTorch's names and layouts of ResNet's and VGG16's tensors into ours."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from utils.weights.checkpoint import Weights

NORM_WEIGHTS = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
BLOCK_LAYERS = {
    "conv1": "res{}_branch2a",
    "bn1": "bn{}_branch2a",
    "conv2": "res{}_branch2b",
    "bn2": "bn{}_branch2b",
    "conv3": "res{}_branch2c",
    "bn3": "bn{}_branch2c",
    "downsample.0": "res{}_branch1",
    "downsample.1": "bn{}_branch1",
}
# Each block's convolutions, as indices into torchvision's `vgg16().features`.
VGG_BLOCK_INDICES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
VGG_LAYERS = {
    f"features.{index}": f"block{block}_conv{number}"
    for block, indices in enumerate(VGG_BLOCK_INDICES, 1)
    for number, index in enumerate(indices, 1)
}


def get_backbone_layer_name(module: str) -> str | None:
    """Return our name of a torchvision module: "layer3.1.conv2" is "res4b_branch2b", "features.5" "block2_conv1"."""
    match = re.fullmatch(r"layer([1-4])\.(\d+)\.(.+)", module)
    if match and match[3] in BLOCK_LAYERS:
        return BLOCK_LAYERS[match[3]].format(f"{int(match[1]) + 1}{chr(ord('a') + int(match[2]))}")
    return ({"conv1": "conv1", "bn1": "bn_conv1"} | VGG_LAYERS).get(module)


def convert_state_dict(state: Mapping[str, np.ndarray], get_layer_name: Callable[[str], str | None]) -> Weights:
    """Convert the modules for which `get_layer_name` returns a name. One that has no bias gets zeros."""
    weights: Weights = {}
    for key, values in state.items():
        module, _, weight_name = key.rpartition(".")
        layer_name = get_layer_name(module)
        if layer_name is None or weight_name == "num_batches_tracked":
            continue
        if f"{module}.running_mean" in state:
            weights[f"{layer_name}/{NORM_WEIGHTS.get(weight_name, weight_name)}"] = values
        elif weight_name == "weight":
            kernel = values.transpose(2, 3, 1, 0) if values.ndim == 4 else values.T
            weights[f"{layer_name}/kernel"] = np.ascontiguousarray(kernel)
            weights.setdefault(f"{layer_name}/bias", np.zeros(len(values), np.float32))
        else:
            weights[f"{layer_name}/{weight_name}"] = values
    return weights
