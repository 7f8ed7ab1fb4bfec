"""Upstream weights: the .h5 files of bubbliiiing's faster-rcnn-keras and -tf2, and the .pth of faster-rcnn-pytorch."""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from utils.errors import UserError
from utils.weights.checkpoint import Weights, list_datasets, open_hdf5, read_tensors
from utils.weights.torch_names import convert_state_dict, get_backbone_layer_name

INPUT_KERNELS = {"c4": "conv1/kernel", "vgg16": "block1_conv1/kernel"}
# Upstream's PyTorch model keeps the backbone's modules in Sequentials, so their names are indices.
TORCH_RESNET_MODULES = {
    "extractor.0": "conv1",
    "extractor.1": "bn1",
    "extractor.4": "layer1",
    "extractor.5": "layer2",
    "extractor.6": "layer3",
    "head.classifier.0": "layer4",
}
TORCH_VGG_MODULES = {"head.classifier.0": "fc1", "head.classifier.2": "fc2"}
TORCH_RPN_MODULES = {"rpn.conv1": "rpn_conv1", "rpn.score": "rpn_out_class", "rpn.loc": "rpn_out_regress"}
VGG_POOL_SIZE = 7


class UpstreamWeights(NamedTuple):
    """`weights` take RGB pixels from 0 to 255. `preset` is the key of PRESETS that they were trained with."""

    preset: str
    architecture: str
    weights: Weights

    @property
    def base_filters(self) -> int:
        return self.weights[INPUT_KERNELS[self.architecture]].shape[-1]


def _validate_detector(path: Path, has_backbone: bool, has_heads: bool) -> None:
    if not has_backbone:
        raise UserError(f"{path}: does not hold the weights of a ResNet50 or VGG16 Faster R-CNN")
    if not has_heads:
        raise UserError(f"{path}: is a backbone only, with no RPN or classifier. To train from one, see --backbone")


def read_upstream_keras(path: Path) -> UpstreamWeights:
    """Read an upstream .h5 file of weights, or of a whole model."""
    with open_hdf5(path) as file:
        weights = read_tensors(list_datasets(file, path))
    architecture = "vgg16" if INPUT_KERNELS["vgg16"] in weights else "c4"
    input_kernel = INPUT_KERNELS[architecture]
    _validate_detector(path, np.ndim(weights.get(input_kernel, 0)) == 4, "rpn_conv1/kernel" in weights)
    weights[input_kernel] = np.ascontiguousarray(weights[input_kernel][..., ::-1, :])  # BGR -> RGB
    return UpstreamWeights("keras", architecture, weights)


def _read_state_dict(path: Path) -> Weights:
    try:
        import torch
    except ImportError as error:
        raise UserError(f'{path}: reading a .pth needs PyTorch: pip install ".[torch]"') from error
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True)
        return {key.removeprefix("module."): tensor.detach().float().numpy() for key, tensor in state.items()}
    except Exception as error:  # torch.load has no error type of its own
        raise UserError(f"{path}: corrupt, or not a plain state_dict (a pickled model could run code)") from error


def _get_resnet_layer_name(module: str) -> str | None:
    pattern = r"^(extractor|head\.classifier)\.\d+"
    return get_backbone_layer_name(re.sub(pattern, lambda match: TORCH_RESNET_MODULES.get(match[0], match[0]), module))


def _get_vgg_layer_name(module: str) -> str | None:
    return TORCH_VGG_MODULES.get(module) or get_backbone_layer_name(module.replace("extractor.", "features."))


def read_upstream_torch(path: Path) -> UpstreamWeights:
    """Read an upstream state_dict. No code in the file runs."""
    state = _read_state_dict(path)
    input_keys = ("extractor.0.weight", "features.0.weight", "conv1.weight")
    kernel_shape = next((state[key].shape[2:] for key in input_keys if key in state), ())
    head_keys = {"extractor.0.weight", "head.score.weight", "head.score.bias", "head.cls_loc.weight"}
    _validate_detector(path, kernel_shape in ((3, 3), (7, 7)), head_keys <= state.keys())
    architecture = "vgg16" if kernel_shape == (3, 3) else "c4"

    for key, values in state.items():
        module = key.rpartition(".")[0]
        if module == "head.score":  # background moves from first to last
            state[key] = np.roll(values, -1, axis=0)
        elif module == "head.cls_loc":  # and has no box
            state[key] = values[4:]
        elif key == "head.classifier.0.weight" and values.shape[-1] % VGG_POOL_SIZE**2 == 0:
            # PyTorch flattens a crop by channel, row and column; we flatten it by row, column and channel.
            state[key] = values.reshape(len(values), -1, VGG_POOL_SIZE**2).swapaxes(1, 2).reshape(values.shape)

    logit_count = len(state["head.score.bias"])
    heads = TORCH_RPN_MODULES | {
        "head.score": f"dense_class_{logit_count}",
        "head.cls_loc": f"dense_regress_{logit_count}",
    }
    get_layer_name = _get_vgg_layer_name if architecture == "vgg16" else _get_resnet_layer_name
    weights = convert_state_dict(state, lambda module: heads.get(module) or get_layer_name(module) or module)
    weights[INPUT_KERNELS[architecture]] = weights[INPUT_KERNELS[architecture]] / 255
    return UpstreamWeights("pytorch", architecture, weights)
