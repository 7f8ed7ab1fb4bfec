"""Upstream's VGG16 files, against a narrow transcription of its networks in torchvision's layers."""

import h5py
import numpy as np
import pytest
import tensorflow as tf

from nets.detector import Detector
from utils.settings import build_settings
from utils.weights.load import load_checkpoint

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
nn = torch.nn

WIDTHS = [2, 2, "M", 4, 4, "M", 8, 8, 8, "M", 16, 16, 16, "M", 16, 16, 16]
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 150, 200, 3), np.uint8)
ROIS = np.float32([[10, 20, 120, 140], [70, 3, 190, 75], [0, 0, 198, 149]])


def build_network(logit_count, delta_count):
    torch.manual_seed(0)
    network = nn.Module()
    network.extractor = torchvision.models.vgg.make_layers(WIDTHS)
    network.rpn = nn.ModuleDict(
        {"conv1": nn.Conv2d(16, 16, 3, padding=1), "score": nn.Conv2d(16, logit_count, 1), "loc": nn.Conv2d(16, 36, 1)}
    )
    classifier = nn.Sequential(nn.Linear(16 * 49, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
    network.head = nn.ModuleDict(
        {"classifier": classifier, "score": nn.Linear(128, 3), "cls_loc": nn.Linear(128, delta_count)}
    )
    for parameter in network.parameters():
        if parameter.ndim > 1:
            nn.init.kaiming_normal_(parameter)
    return network.requires_grad_(False)


def assert_same_outputs(path, network, features, probs, deltas):
    checkpoint = load_checkpoint(path, build_settings({}), ["cat", "dog"])
    assert (checkpoint.config.architecture, checkpoint.config.pool_size) == ("vgg16", 7)
    detector = Detector(checkpoint.weights, checkpoint.config, 2)
    actual_features = detector.extract_features(PIXELS)
    assert actual_features.shape == (1, 9, 12, 16)
    np.testing.assert_allclose(actual_features, features.permute(0, 2, 3, 1), atol=1e-4)
    rpn_deltas = network.rpn.loc(network.rpn.conv1(features).relu()).permute(0, 2, 3, 1).reshape(1, -1, 4)
    np.testing.assert_allclose(detector.run_rpn_head(actual_features)[1], rpn_deltas, atol=1e-4)
    actual_probs, actual_deltas = detector.classify(actual_features, tf.constant(ROIS), tf.constant([150, 200]))
    np.testing.assert_allclose(actual_probs, probs, atol=1e-4)
    np.testing.assert_allclose(actual_deltas, deltas, atol=1e-4)


def test_pytorch_vgg16(tmp_path):
    network = build_network(logit_count=18, delta_count=12)
    torch.save(network.state_dict(), tmp_path / "vgg.pth")
    features = network.extractor(torch.Tensor(PIXELS / 255).permute(0, 3, 1, 2))
    crops = torchvision.ops.roi_pool(features, [torch.Tensor(ROIS / [200, 150, 200, 150] * [12, 9, 12, 9])], 7)
    vectors = network.head.classifier(crops.flatten(1))
    probs, deltas = network.head.score(vectors).softmax(1)[:, [1, 2, 0]], network.head.cls_loc(vectors)[:, 4:]
    assert_same_outputs(tmp_path / "vgg.pth", network, features, probs, deltas)


def test_keras_vgg16(tmp_path):
    network = build_network(logit_count=9, delta_count=8)
    network.extractor[0].weight /= 128
    names = [
        f"block{block}_conv{index + 1}" for block, count in enumerate((2, 2, 3, 3, 3), 1) for index in range(count)
    ]
    names += ["rpn_conv1", "rpn_out_class", "rpn_out_regress", "fc1", "fc2", "dense_class_3", "dense_regress_3"]
    modules = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    with h5py.File(tmp_path / "vgg.h5", "w") as file:
        for name, module in zip(names, modules, strict=True):
            kernel = module.weight.numpy()
            file[f"{name}/{name}/kernel:0"] = kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel.T
            file[f"{name}/{name}/bias:0"] = module.bias.numpy()
    features = network.extractor(torch.Tensor(PIXELS[..., ::-1] - [103.939, 116.779, 123.68]).permute(0, 3, 1, 2))
    boxes = (ROIS / np.float32([200, 150, 200, 150]))[:, [1, 0, 3, 2]]
    crops = tf.image.crop_and_resize(features.permute(0, 2, 3, 1).numpy(), boxes, [0, 0, 0], (7, 7)).numpy()
    vectors = network.head.classifier(torch.Tensor(crops).flatten(1))
    probs, deltas = network.head.score(vectors).softmax(1), network.head.cls_loc(vectors)
    assert_same_outputs(tmp_path / "vgg.h5", network, features, probs, deltas)
