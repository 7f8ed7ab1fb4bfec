"""A model's size and cost."""

from collections.abc import Sequence

from config import Config
from nets.builders.shape_inference import infer_model_shapes
from nets.geometry import get_resized_size
from utils.tables import format_table

EXAMPLE_IMAGE_SIZE = (600, 800)
PART_TITLES = {"backbone": "backbone", "neck": "neck", "rpn": "RPN", "roi_head": "RoI head, for one RoI"}


def format_model_summary(config: Config, classes: Sequence[str]) -> str:
    """Return a table of each part's parameters and multiply-adds on a 4:3 image, and the class names."""
    height, width = map(int, get_resized_size(*EXAMPLE_IMAGE_SIZE, config))
    parts = infer_model_shapes(config, len(classes), (height, width)).parts
    counts = {
        PART_TITLES[name]: (part.parameter_count, part.multiply_adds) for name, part in parts.items() if part.layers
    }
    counts[f"all, with {config.num_rois} RoIs"] = (
        sum(part.parameter_count for part in parts.values()),
        sum(part.multiply_adds * (config.num_rois if name == "roi_head" else 1) for name, part in parts.items()),
    )
    rows = [[f"{config.architecture} at {height}x{width}", "parameters", "multiply-adds"]]
    for title, (parameter_count, multiply_adds) in counts.items():
        cost = f"{multiply_adds / 1e9:.2f} G" if multiply_adds >= 1e8 else f"{multiply_adds / 1e6:.1f} M"
        rows.append([title, f"{parameter_count:,}", cost])
    return f"{format_table(rows)}\n{len(classes)} classes: {', '.join(classes)}"
