"""The paper's detector (section 3.1): VGG16's convolutions run on the image, and its dense layers on each RoI."""

from typing import Any, ClassVar

from config import Config
from nets.builders.base import GraphBuilder, ParameterGroup, Role, Tensor
from nets.heads import build_dense_head

BLOCKS = {1: (2, 1), 2: (2, 2), 3: (3, 4), 4: (3, 8), 5: (3, 8)}  # convolution count, and multiple of base_filters


class Vgg16:
    stride: ClassVar[int] = 16
    default_settings: ClassVar[dict[str, Any]] = {"pool_size": 7}

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rpn_channels = 8 * config.base_filters

    def build_backbone(self, images: Tensor, builder: GraphBuilder) -> list[Tensor]:
        """(N, 600, 600, 3) -> (N, 37, 37, 512)."""
        x = images
        for block, (conv_count, width) in BLOCKS.items():
            with builder.use_group(ParameterGroup.STEM if block <= 2 else ParameterGroup.BACKBONE):
                for index in range(1, conv_count + 1):
                    name = f"block{block}_conv{index}"
                    role = Role.INPUT if x is images else Role.HIDDEN
                    x = builder.conv(x, name, width * self.config.base_filters, 3, role=role)
            if block < 5:
                x = builder.max_pool(x, name, 2, "valid")
        return [x]

    def build_neck(self, backbone_features: list[Tensor], builder: GraphBuilder) -> Tensor:
        return backbone_features[0]

    def build_roi_head(self, crops: Tensor, builder: GraphBuilder) -> Tensor:
        """Each RoI's (7, 7, 512) crop -> (4096,)."""
        with builder.use_group(ParameterGroup.ROI_BACKBONE):
            return build_dense_head(crops, 64 * self.config.base_filters, builder)
