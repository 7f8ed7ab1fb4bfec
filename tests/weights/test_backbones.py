"""Backbones in timm's layout, from torchvision's networks instead of a download."""

import numpy as np
import pytest

from nets.detector import Detector
from utils.errors import UserError
from utils.settings import create_config, replace_config
from utils.weights import backbones

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")


def mock_download(monkeypatch, model):
    state = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    monkeypatch.setattr(backbones, "_download_state_dict", lambda name: state)


def test_resnet50_matches_torchvision(monkeypatch):
    torch.manual_seed(0)
    model = torchvision.models.resnet50().eval()
    mock_download(monkeypatch, model)
    config, weights = backbones.download_backbone("x/resnet50", replace_config(create_config("fpn"), stride_on="1x1"))
    assert config == create_config("fpn") and len(weights) == 53 * 6
    pixels = np.random.default_rng(0).integers(0, 256, (1, 64, 96, 3), np.uint8)
    normalized = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        expected = torch.nn.Sequential(*list(model.children())[:-2])(torch.Tensor(normalized).permute(0, 3, 1, 2))
    actual = Detector(weights, config, 1).run_backbone(pixels)[-1]
    np.testing.assert_allclose(actual, expected.permute(0, 2, 3, 1), atol=1e-4 * float(expected.max()))


@pytest.mark.parametrize(
    ("block", "depths", "architecture", "message"),
    [
        ("BasicBlock", [2, 2, 2, 2], "c4", r"expected res2a_branch2a/kernel of shape \(1, 1, 64, 64\)"),
        ("BasicBlock", [2, 2, 2, 2], "vgg16", "lacks block1_conv1/kernel"),
        ("Bottleneck", [3, 4, 7, 3], "c4", "no layer for layer3.6"),
    ],
)
def test_mismatched_backbone_raises(monkeypatch, block, depths, architecture, message):
    mock_download(monkeypatch, torchvision.models.ResNet(getattr(torchvision.models.resnet, block), depths))
    with pytest.raises(UserError, match=f"x/net does not fit --architecture {architecture}: .*{message}"):
        backbones.download_backbone("x/net", create_config(architecture))


def test_get_backbone_architecture():
    assert backbones.get_backbone_architecture("timm/vgg16.tv_in1k") == "vgg16"
    assert backbones.get_backbone_architecture("vgg-lab/resnet50") is None
