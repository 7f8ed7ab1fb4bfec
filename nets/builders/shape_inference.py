"""Runs a network's definition on shapes instead of tensors, to list its layers, weights and multiply-adds."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

from config import Config
from nets.architecture import build_architecture
from nets.builders.base import POOL_PADDING, GraphBuilder, LayerSpec
from nets.heads import build_box_predictor, build_rpn_head

Shape = tuple[int, ...]
NORM_WEIGHTS = ("gamma", "beta", "moving_mean", "moving_variance")


class ShapeInferenceBuilder(GraphBuilder):
    """A tensor is its shape without the batch axis."""

    def __init__(self) -> None:
        super().__init__()
        self.weight_shapes: dict[str, Shape] = {}
        self.multiply_adds = 0

    @property
    def parameter_count(self) -> int:
        return sum(prod(shape) for shape in self.weight_shapes.values())

    def _add_weights(self, layer: LayerSpec, kernel_shape: Shape, location_count: int) -> None:
        self.weight_shapes |= {f"{layer.name}/kernel": kernel_shape, f"{layer.name}/bias": (layer.filters,)}
        if layer.norm:
            self.weight_shapes |= {f"{layer.norm}/{name}": (layer.filters,) for name in NORM_WEIGHTS}
        self.multiply_adds += prod(kernel_shape) * location_count

    def _apply_conv(self, x: Shape, layer: LayerSpec) -> Shape:
        height, width = (-(-side // layer.stride) for side in x[:2])
        self._add_weights(layer, (layer.kernel_size, layer.kernel_size, x[2], layer.filters), height * width)
        return height, width, layer.filters

    def _apply_dense(self, x: Shape, layer: LayerSpec) -> Shape:
        self._add_weights(layer, (x[0], layer.filters), 1)
        return (layer.filters,)

    def add(self, x: Shape, shortcut: Shape, name: str, relu: bool = True) -> Shape:
        return x

    def max_pool(self, x: Shape, source: str, kernel_size: int, padding_mode: str) -> Shape:
        padding = kernel_size - 1 if padding_mode == "same" else sum(POOL_PADDING[padding_mode])
        height, width = ((side + padding - kernel_size) // 2 + 1 for side in x[:2])
        return height, width, x[2]

    def upsample(self, x: Shape, source: str, reference: Shape) -> Shape:
        return (*reference[:2], x[2])

    def average_pool(self, x: Shape) -> Shape:
        return x[2:]

    def flatten(self, crops: Shape) -> Shape:
        return (prod(crops),)


@dataclass(frozen=True)
class ModelShapes:
    """`parts` holds the "backbone", "neck" and "rpn" on one image, and the "roi_head" on one RoI."""

    parts: dict[str, ShapeInferenceBuilder]
    backbone_shapes: list[Shape]
    feature_shape: Shape

    @property
    def layers(self) -> dict[str, LayerSpec]:
        return {name: layer for builder in self.parts.values() for name, layer in builder.layers.items()}

    @property
    def weight_shapes(self) -> dict[str, Shape]:
        """By checkpoint name, such as "conv1/kernel", in the order of the forward pass."""
        return {name: shape for builder in self.parts.values() for name, shape in builder.weight_shapes.items()}


def infer_model_shapes(config: Config, num_classes: int, image_size: tuple[int, int] = (600, 800)) -> ModelShapes:
    """Describe the network of `config` on a resized image of (height, width) `image_size`. Needs no TensorFlow."""
    architecture = build_architecture(config)
    parts = {name: ShapeInferenceBuilder() for name in ("backbone", "neck", "rpn", "roi_head")}
    backbone_shapes = architecture.build_backbone((*image_size, 3), parts["backbone"])
    feature_shape = architecture.build_neck(backbone_shapes, parts["neck"])
    build_rpn_head(feature_shape, architecture.rpn_channels, config, parts["rpn"])
    crop_shape = (config.pool_size, config.pool_size, feature_shape[2])
    build_box_predictor(architecture.build_roi_head(crop_shape, parts["roi_head"]), num_classes, parts["roi_head"])
    return ModelShapes(parts, backbone_shapes, feature_shape)


@lru_cache(4096)
def infer_feature_shapes(config: Config, image_size: tuple[int, int]) -> tuple[list[Shape], Shape]:
    """Return the (h, w, C) of each backbone output, and of the map that the RPN and RoI pooling read."""
    shapes = infer_model_shapes(config, 1, image_size)
    return shapes.backbone_shapes, shapes.feature_shape
