"""The FPN detector: all five stages of ResNet50 run on the image, and two dense layers on each RoI.

From Lin et al., "Feature Pyramid Networks for Object Detection", section 3. Only the pyramid's stride-8 level is
kept, so one RPN and one RoI pooling serve objects of every size.
"""

from typing import Any, ClassVar

from config import Config
from nets.builders.base import GraphBuilder, ParameterGroup, Tensor
from nets.heads import build_dense_head
from nets.resnet import ResNet50


class ResNet50Fpn:
    stride: ClassVar[int] = 8
    default_settings: ClassVar[dict[str, Any]] = {
        "min_size": 384,
        "max_size": 768,
        "anchor_box_scales": (40, 100, 240),
        "anchor_box_ratios": ((1, 1), (0.7, 1.4), (1.4, 0.7)),
        # At stride 8, thousands of anchors propose one large object. A lower count leaves none for the other objects.
        "pre_nms_proposals": 12000,
        "train_pre_nms_proposals": 12000,
        "rpn_nms_iou": 0.7,
        "num_rois": 64,
        "pool_size": 7,
        "box_loss": "giou",
        "low_support_penalty": 0.0,
    }

    def __init__(self, config: Config) -> None:
        self.config = config
        self.channels = self.rpn_channels = 2 * config.base_filters

    def build_backbone(self, images: Tensor, builder: GraphBuilder) -> list[Tensor]:
        stages = ResNet50(images, self.config, builder, last_stage=5)
        return [stages[3], stages[4], stages[5]]

    def build_neck(self, backbone_features: list[Tensor], builder: GraphBuilder) -> Tensor:
        """The top-down path: upsample, add the finer stage's 1x1 lateral, and smooth with a 3x3 convolution."""
        stages = dict(zip((3, 4, 5), backbone_features, strict=True))
        with builder.use_group(ParameterGroup.NECK):
            source = "fpn_lateral5"
            x = builder.conv(stages[5], source, self.channels, relu=False)
            for stage in (4, 3):
                lateral = builder.conv(stages[stage], f"fpn_lateral{stage}", self.channels, relu=False)
                x = builder.add(lateral, builder.upsample(x, source, lateral), f"fpn_merge{stage}", relu=False)
                source = f"fpn_output{stage}"
                x = builder.conv(x, source, self.channels, 3)
        return x

    def build_roi_head(self, crops: Tensor, builder: GraphBuilder) -> Tensor:
        """Each RoI's (7, 7, 128) crop -> (512,)."""
        with builder.use_group(ParameterGroup.ROI_HEAD):
            return build_dense_head(crops, 8 * self.config.base_filters, builder)
