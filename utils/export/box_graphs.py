"""The box logic around the network, as ONNX graphs that are converted from the TensorFlow code in nets/.

They hold no weights, and take the anchors, the counts and the thresholds as inputs. So the few in
model_data/onnx serve every model with the default settings, without TensorFlow. To regenerate those, run:

    python -m utils.export.box_graphs
"""

import functools
import hashlib
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from config import Config
from nets.architecture import build_architecture
from utils.devices import start_tensorflow
from utils.export.source_digest import compute_source_digest
from utils.files import ROOT, write_bytes
from utils.settings import create_config

TEMPLATE_DIRECTORY = ROOT / "model_data" / "onnx"
TEMPLATE_ARCHITECTURES = ("c4", "fpn")
SOURCE_PATHS = (
    *(ROOT / "nets" / f"{name}.py" for name in ("anchors", "bbox", "detector", "geometry", "rpn", "voting")),
    *(ROOT / "utils" / "export" / f"{name}.py" for name in ("box_conversion", "onnx_writer")),
)
# The conversion of a graph sees only these fields of `Config`, so that its key cannot omit one.
GRAPH_SETTINGS = {
    "resize": ("min_size", "max_size"),
    "propose": (
        "objectness",
        "anchor_offset",
        "clip_anchors",
        "rpn_regr_std",
        "rpn_nms_iou",
        "min_proposal_size",
        "roi_pooling",
    ),
    "postprocess": (
        "classifier_regr_std",
        "every_class",
        "class_agnostic_nms",
        "box_voting",
        "low_support_penalty",
        "soft_nms_sigma",
    ),
    "rescale": (),
}

logger = logging.getLogger("frcnn")


@dataclass(frozen=True)
class BoxGraphSpec:
    """Everything that determines a graph, apart from the code."""

    name: str
    settings: tuple[tuple[str, Any], ...]

    @staticmethod
    def from_config(name: str, config: Config) -> BoxGraphSpec:
        settings = {field: getattr(config, field) for field in GRAPH_SETTINGS[name]}
        if name == "propose":
            settings["rpn_stride"] = build_architecture(config).stride
        return BoxGraphSpec(name, tuple(settings.items()))

    @property
    def template_path(self) -> Path:
        key = json.dumps([self.settings, compute_source_digest(*SOURCE_PATHS)])
        return TEMPLATE_DIRECTORY / f"{self.name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.onnx"

    def convert(self) -> onnx.ModelProto:
        start_tensorflow()
        from utils.export.box_conversion import convert_box_graph

        return convert_box_graph(self.name, dict(self.settings))


@functools.cache
def get_box_graph(spec: BoxGraphSpec) -> onnx.GraphProto:
    """Return the template of `spec` if there is one, else convert it. The caller must not modify the result."""
    if spec.template_path.is_file():
        return onnx.load(spec.template_path).graph
    logger.info("Converting the model's '%s' step to ONNX with TensorFlow", spec.name)
    return spec.convert().graph


def get_template_specs() -> set[BoxGraphSpec]:
    """Return the graphs that prediction needs for the bundled models, and for any model fine-tuned from them."""
    return {
        BoxGraphSpec.from_config(name, replace(create_config(architecture), class_agnostic_nms=is_class_agnostic))
        for name in ("propose", "postprocess")
        for architecture in TEMPLATE_ARCHITECTURES
        for is_class_agnostic in (False, True)
    }


def write_templates() -> None:
    """Convert the templates that TEMPLATE_DIRECTORY lacks, and delete the outdated ones."""
    specs = {spec.template_path: spec for spec in get_template_specs()}
    for path, spec in specs.items():
        if not path.exists():
            write_bytes(path, spec.convert().SerializeToString())
    for path in set(TEMPLATE_DIRECTORY.glob("*.onnx")) - specs.keys():
        path.unlink()


if __name__ == "__main__":
    write_templates()
