"""The layers that architectures have in common: the RPN's head, a dense RoI head and the box predictor."""

from config import Config
from nets.builders.base import GraphBuilder, ParameterGroup, Role, Tensor
from nets.geometry import get_anchor_shapes


def build_rpn_head(features: Tensor, channels: int, config: Config, builder: GraphBuilder) -> tuple[Tensor, Tensor]:
    """Section 3.1: (N, h, w, C) -> (N, h, w, k) logits, or 2 k for softmax pairs, and (N, h, w, 4 k) deltas."""
    anchor_count = len(get_anchor_shapes(config))
    logit_count = 2 * anchor_count if config.objectness == "softmax" else anchor_count
    with builder.use_group(ParameterGroup.RPN):
        x = builder.conv(features, "rpn_conv1", channels, 3)
    with builder.use_group(ParameterGroup.RPN_OUTPUT):
        logits = builder.conv(x, "rpn_out_class", logit_count, relu=False, role=Role.OBJECTNESS)
        deltas = builder.conv(x, "rpn_out_regress", 4 * anchor_count, relu=False, role=Role.ANCHOR_DELTAS)
    return logits, deltas


def build_dense_head(crops: Tensor, units: int, builder: GraphBuilder) -> Tensor:
    """Each RoI's crop -> (units,), through two dense layers."""
    return builder.dense(builder.dense(builder.flatten(crops), "fc1", units), "fc2", units)


def build_box_predictor(roi_features: Tensor, num_classes: int, builder: GraphBuilder) -> tuple[Tensor, Tensor]:
    """Each RoI's feature vector -> K + 1 logits, with background last, and 4 K deltas."""
    logit_count = num_classes + 1
    with builder.use_group(ParameterGroup.ROI_OUTPUT):
        logits = builder.dense(roi_features, f"dense_class_{logit_count}", logit_count, False, Role.CLASS_LOGITS)
        deltas = builder.dense(roi_features, f"dense_regress_{logit_count}", 4 * num_classes, False, Role.CLASS_DELTAS)
    return logits, deltas
