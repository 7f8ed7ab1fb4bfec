"""Adds a ResNet18 backbone under the FPN's neck and RoI head, trains it from ImageNet weights, and exports it.

The checkpoint opens wherever the architecture is registered. The export needs none of this code.
"""

import argparse

from frcnn import FRCNN
from nets.architecture import ARCHITECTURES
from nets.builders.base import GraphBuilder, ParameterGroup, Role, Tensor
from nets.fpn import ResNet50Fpn


def build_basic_block(x: Tensor, name: str, filters: int, stride: int, builder: GraphBuilder) -> Tensor:
    """Two 3x3 convolutions. Their names follow nets/resnet.py, which is how `backbone` finds their weights."""
    residual = builder.conv(x, f"res{name}_branch2a", filters, 3, stride, f"bn{name}_branch2a")
    residual = builder.conv(residual, f"res{name}_branch2b", filters, 3, 1, f"bn{name}_branch2b", False, Role.RESIDUAL)
    if stride > 1:
        x = builder.conv(x, f"res{name}_branch1", filters, 1, stride, f"bn{name}_branch1", relu=False)
    return builder.add(residual, x, f"res{name}")


class ResNet18Fpn(ResNet50Fpn):
    def build_backbone(self, images: Tensor, builder: GraphBuilder) -> list[Tensor]:
        """(N, H, W, 3) -> the maps of strides 8, 16 and 32."""
        with builder.use_group(ParameterGroup.STEM):
            x = builder.conv(images, "conv1", 64, 7, 2, "bn_conv1", role=Role.INPUT)
            x = builder.max_pool(x, "conv1", 3, "padded")
            x = build_basic_block(x, "2a", 64, 1, builder)
            x = build_basic_block(x, "2b", 64, 1, builder)
        features = []
        with builder.use_group(ParameterGroup.BACKBONE):
            for stage, filters in ((3, 128), (4, 256), (5, 512)):
                x = build_basic_block(x, f"{stage}a", filters, 2, builder)
                x = build_basic_block(x, f"{stage}b", filters, 1, builder)
                features.append(x)
        return features


ARCHITECTURES["resnet18"] = ResNet18Fpn

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="A dataset, in any format that train.py reads.")
    parser.add_argument("--epochs", type=float, default=20)
    parser.add_argument("--min-size", type=int, default=384)
    parser.add_argument("--out", help="The run directory.")
    run = FRCNN().train(architecture="resnet18", backbone="timm/resnet18.a1_in1k", **vars(parser.parse_args()))
    print(FRCNN(run.model_path).export("onnx", run.run_directory / "resnet18.onnx"))
