"""ResNet50, and the C4 detector: stages 1 to 4 run on the image, and stage 5 on each RoI.

From He et al., "Deep Residual Learning for Image Recognition", table 1 and appendix A.
"""

from typing import Any, ClassVar

from config import Config
from nets.builders.base import GraphBuilder, ParameterGroup, Role, Tensor

STAGE_BLOCKS = {2: "abc", 3: "abcd", 4: "abcdef", 5: "abc"}


def _build_bottleneck(x: Tensor, filters: int, name: str, strides: tuple[int, int], builder: GraphBuilder) -> Tensor:
    """Reduce the channels, convolve 3x3, and expand the channels again."""
    x = builder.conv(x, f"res{name}_branch2a", filters, 1, strides[0], f"bn{name}_branch2a")
    x = builder.conv(x, f"res{name}_branch2b", filters, 3, strides[1], f"bn{name}_branch2b")
    return builder.conv(x, f"res{name}_branch2c", 4 * filters, 1, 1, f"bn{name}_branch2c", False, Role.RESIDUAL)


def identity_block(x: Tensor, stage: int, block: str, config: Config, builder: GraphBuilder) -> Tensor:
    """A residual block that keeps its input's shape."""
    name, filters = f"{stage}{block}", config.base_filters * 2 ** (stage - 2)
    return builder.add(_build_bottleneck(x, filters, name, (1, 1), builder), x, f"res{name}")


def conv_block(x: Tensor, stage: int, block: str, config: Config, builder: GraphBuilder, stride: int = 2) -> Tensor:
    """A residual block that changes the shape, so its shortcut needs a convolution too."""
    name, filters = f"{stage}{block}", config.base_filters * 2 ** (stage - 2)
    strides = (stride, 1) if config.stride_on == "1x1" else (1, stride)
    residual = _build_bottleneck(x, filters, name, strides, builder)
    shortcut = builder.conv(x, f"res{name}_branch1", 4 * filters, 1, stride, f"bn{name}_branch1", relu=False)
    return builder.add(residual, shortcut, f"res{name}")


def build_stage(x: Tensor, stage: int, config: Config, builder: GraphBuilder) -> Tensor:
    """One conv_block and its identity blocks. Every stage after the second halves the map."""
    first_block, *other_blocks = list(STAGE_BLOCKS[stage])
    x = conv_block(x, stage, first_block, config, builder, stride=1 if stage == 2 else 2)
    for block in other_blocks:
        x = identity_block(x, stage, block, config, builder)
    return x


def ResNet50(images: Tensor, config: Config, builder: GraphBuilder, last_stage: int = 4) -> dict[int, Tensor]:
    """(N, 600, 600, 3) -> by stage: 3 is (N, 75, 75, 512), 4 is (N, 38, 38, 1024) and 5 is (N, 19, 19, 2048)."""
    with builder.use_group(ParameterGroup.STEM):
        x = builder.conv(images, "conv1", config.base_filters, 7, 2, "bn_conv1", role=Role.INPUT)  # 300 x 300 x 64
        x = builder.max_pool(x, "conv1", 3, config.stem_pool)  # 150 x 150 x 64
        stages = {2: build_stage(x, 2, config, builder)}  # 150 x 150 x 256
    with builder.use_group(ParameterGroup.BACKBONE):
        for stage in range(3, last_stage + 1):
            stages[stage] = build_stage(stages[stage - 1], stage, config, builder)
    return stages


class ResNet50C4:
    stride: ClassVar[int] = 16
    default_settings: ClassVar[dict[str, Any]] = {}

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rpn_channels = 8 * config.base_filters

    def build_backbone(self, images: Tensor, builder: GraphBuilder) -> list[Tensor]:
        return [ResNet50(images, self.config, builder)[4]]

    def build_neck(self, backbone_features: list[Tensor], builder: GraphBuilder) -> Tensor:
        return backbone_features[0]

    def build_roi_head(self, crops: Tensor, builder: GraphBuilder) -> Tensor:
        """Stage 5: each RoI's (14, 14, 1024) crop -> (7, 7, 2048) -> (2048,)."""
        with builder.use_group(ParameterGroup.ROI_BACKBONE):
            return builder.average_pool(build_stage(crops, 5, self.config, builder))
