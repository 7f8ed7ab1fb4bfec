"""The one place that selects the backbone, the neck and the RoI head."""

from typing import Any, ClassVar, Protocol

from config import Config
from nets.builders.base import GraphBuilder, Tensor
from nets.fpn import ResNet50Fpn
from nets.resnet import ResNet50C4
from nets.vgg import Vgg16


class Architecture(Protocol):
    """What differs between networks. The RPN, RoI pooling, output layers and box logic are common to all."""

    stride: ClassVar[int]
    """Pixels per location of the neck's output."""
    default_settings: ClassVar[dict[str, Any]]
    """The values that a new model takes instead of those in config.py."""
    rpn_channels: int

    def __init__(self, config: Config) -> None: ...

    def build_backbone(self, images: Tensor, builder: GraphBuilder) -> list[Tensor]:
        """(N, H, W, 3) mean-subtracted pixels -> the maps that the neck reads, finest first."""

    def build_neck(self, backbone_features: list[Tensor], builder: GraphBuilder) -> Tensor:
        """The backbone's maps -> the (N, h, w, C) map that the RPN and RoI pooling read."""

    def build_roi_head(self, crops: Tensor, builder: GraphBuilder) -> Tensor:
        """Each RoI's (pool_size, pool_size, C) crop -> its feature vector."""


ARCHITECTURES: dict[str, type[Architecture]] = {
    "c4": ResNet50C4,
    "fpn": ResNet50Fpn,
    "vgg16": Vgg16,
}


def build_architecture(config: Config) -> Architecture:
    """Return the parts that `config.architecture` names."""
    if config.architecture not in ARCHITECTURES:
        raise ValueError(f"architecture: expected one of {', '.join(ARCHITECTURES)}, got {config.architecture!r}")
    return ARCHITECTURES[config.architecture](config)
