import csv
import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from nets.builders.base import Role
from nets.builders.shape_inference import infer_model_shapes
from nets.geometry import box_iou
from utils.commands import common
from utils.data.dataset import Sample
from utils.detections import Detections
from utils.settings import build_settings, create_config, replace_config
from utils.weights.checkpoint import Checkpoint

ROOT = Path(__file__).parent.parent
FIXTURE_DIRECTORY = ROOT / "tests" / "fixtures"
TINY_SETTINGS = {"base_filters": 4, "min_size": 128, "anchor_box_scales": (24, 40, 64), "num_rois": 16, "proposals": 24}
TINY_FLAGS = ["--backbone", "random", "--no-mixed-precision", "--anchor-box-scales", 24, 40, 64]
TINY_FLAGS += ["--base-filters", 4, "--min-size", 128, "--num-rois", 16, "--proposals", 24]


def run_main(name, *arguments):
    """Run a command in this process, which has already imported TensorFlow, and return its exit code."""
    return common.run_command(lambda: importlib.import_module(name).main([str(argument) for argument in arguments]))


def build_command(name, *arguments):
    return [sys.executable, str(ROOT / f"{name}.py"), *map(str, arguments)]


def run_process(name, *arguments, **options):
    return subprocess.run(build_command(name, *arguments), capture_output=True, text=True, **options)


def read_rows(directory):
    return json.loads((directory / "detections.json").read_text("utf-8"))


def compute_match_rate(expected, actual, iou=0.95):
    return (box_iou(np.asarray(expected), np.asarray(actual)).max(axis=1, initial=0) > iou).mean()


def build_random_checkpoint(classes=("a", "b"), seed=0, architecture="c4", **settings):
    """Return a narrow network in which every tensor is random, so that omitting any of them changes the outputs."""
    config = replace_config(create_config(architecture), **TINY_SETTINGS | settings)
    shapes, rng, weights = infer_model_shapes(config, len(classes)), np.random.default_rng(seed), {}
    layers = shapes.layers
    for name, shape in shapes.weight_shapes.items():
        if len(shape) > 1:
            layer = layers[name.split("/")[0]]
            gain = 0.4 if layer.is_output else 1.0
            if layer.role is Role.INPUT:
                gain = 1 / 64
            values = rng.normal(0, gain / np.prod(shape[:-1]) ** 0.5, shape)
        elif name.endswith(("gamma", "variance")):
            values = rng.uniform(0.8, 1.2, shape)
        else:
            values = rng.normal(0, 0.1, shape)
        weights[name] = values.astype(np.float32)
    return Checkpoint(config, tuple(classes), weights)


def build_ground_truth(boxes, class_ids=None, weights=None, is_crowd=None):
    """Return the `GroundTruth` of a batch of one image."""
    from nets.matching import GroundTruth

    count = len(boxes)
    return GroundTruth(
        np.float32([boxes]),
        np.int64([[0] * count if class_ids is None else class_ids]),
        np.float32([[1] * count if weights is None else weights]),
        np.array([[False] * count if is_crowd is None else is_crowd]),
    )


def build_proposals(boxes):
    """Return the `Proposals` of a batch of one image."""
    from nets.batching import Proposals

    shape = (1, len(boxes))
    return Proposals(np.float32([boxes]), np.ones(shape, np.float32), np.ones(shape, bool))


def generate_boxes(rng, count, extent=300):
    corners = rng.uniform(0, extent * 0.6, (count, 2))
    return np.float32(np.hstack([corners, corners + rng.uniform(0.05, 0.4, (count, 2)) * extent]))


def build_fake_context(has_gpu=False, replica_count=1, has_bfloat16=False):
    """Return the attributes of a `DistributedContext` that `resolve_plan` reads."""
    return SimpleNamespace(has_gpu=has_gpu, replica_count=replica_count, has_bfloat16=has_bfloat16)


def build_plan(config=None, context=None, frozen_class_ids=(), **settings):
    from utils.training.plan import resolve_plan

    train = build_settings(settings).train
    return resolve_plan(train, config or create_config("c4"), 100, context or build_fake_context(), frozen_class_ids)


def build_loader(samples, checkpoint, batch_size=2, view_count=None, **augmentation):
    from utils.training.augmentation import Augmentation
    from utils.training.data_loader import Collator, DataLoader

    collator = Collator(checkpoint.config, np.ones(len(checkpoint.classes), np.float32))
    return DataLoader(samples, Augmentation(checkpoint.config, **augmentation), collator, batch_size, view_count)


def read_log(run_directory):
    return list(csv.DictReader((run_directory / "log.csv").read_text("utf-8-sig").splitlines()))


def keras_models(model):
    from nets.frcnn import get_model

    return get_model(model.config, len(model.classes), model.weights)


def sample(boxes, class_ids=None, difficult=None):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    ids = np.array(class_ids if class_ids is not None else [0] * len(boxes), int)
    return Sample(Path("x.jpg"), 500, 500, boxes, ids, np.array(difficult if difficult is not None else ids < 0, bool))


def detections(boxes, scores, class_ids=None, classes=("a", "b", "c"), size=(500, 500)):
    ids = np.array(class_ids if class_ids is not None else [0] * len(scores), int)
    return Detections(np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32), ids, classes, *size)
