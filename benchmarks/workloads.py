"""The work that benchmarks.speed times: python -m benchmarks.workloads NAME DIRECTORY SETTINGS_JSON

Each runs in a process of its own, imports only what it needs, and prints its seconds an image.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from utils.devices import has_gpu

CPU_WARM_UP_COUNT = 2


def count_warm_up_items(item_count: int) -> int:
    """A GPU warms up on every item, because cuDNN prepares its kernels for each new shape."""
    return item_count if has_gpu() else CPU_WARM_UP_COUNT


def measure_mean_seconds[T](
    function: Callable[[T], object], items: Sequence[T], warm_up_count: int | None = None
) -> float:
    """Return the mean time of `function` on `items`, after a first call on the first `warm_up_count` of them."""
    for item in items[: count_warm_up_items(len(items)) if warm_up_count is None else warm_up_count]:
        function(item)
    start_time = time.perf_counter()
    for item in items:
        function(item)
    return (time.perf_counter() - start_time) / len(items)


def time_detect_many(paths: list[Path], **settings: Any) -> float:
    from frcnn import FRCNN

    detector = FRCNN(**settings)
    list(detector.detect_many(paths[: count_warm_up_items(len(paths))]))
    return measure_mean_seconds(lambda group: list(detector.detect_many(group)), [paths], 0) / len(paths)


def time_detect(paths: list[Path], warm_up_count: int | None = None, **settings: Any) -> float:
    from frcnn import FRCNN

    detector = FRCNN(**settings)
    detector.engine(paths)
    return measure_mean_seconds(detector.detect, paths, warm_up_count)


def time_keras_models(paths: list[Path], **settings: Any) -> float:
    """`model_rpn` and `model_classifier` as their users call them, each compiled by tf.function."""
    from frcnn import FRCNN

    detector = FRCNN(**settings)
    model_rpn, model_classifier, _ = detector.keras_models()
    import tensorflow as tf

    from nets.bbox import BBoxUtility

    config, bbox_utility = detector.config, BBoxUtility(detector.config)
    run_rpn = tf.function(model_rpn, input_signature=[tf.TensorSpec((1, None, None, 3))])
    feature_spec = tf.TensorSpec((1, None, None, model_rpn.outputs[2].shape[-1]))
    run_classifier = tf.function(
        model_classifier, input_signature=[[feature_spec, tf.TensorSpec((1, config.num_rois, 4))]]
    )

    def detect_objects(path: Path) -> object:
        pixels = np.asarray(detector.load(path).resize(config))
        objectness, rpn_deltas, features = run_rpn(pixels[None] - np.array(config.pixel_mean, np.float32))
        image_size, feature_shape = tf.constant(pixels.shape[:2]), tf.shape(features)[1:3]
        anchors = bbox_utility.get_anchors(feature_shape, image_size)
        rois, _ = bbox_utility.detection_out(objectness[0, :, 0], rpn_deltas[0], anchors, image_size)
        normalized = bbox_utility.normalize(bbox_utility.pad_rois(rois, config.num_rois), feature_shape, image_size)
        chunks = [run_classifier([features, chunk]) for chunk in tf.reshape(normalized, (-1, 1, config.num_rois, 4))]
        probs, deltas = (tf.concat(parts, axis=1)[0, : len(rois)] for parts in zip(*chunks, strict=True))
        return bbox_utility.nms_for_out(rois, probs, deltas, image_size, detector.confidence, detector.nms_iou)

    return measure_mean_seconds(detect_objects, paths, len(paths))


def time_drawing(paths: list[Path], **settings: Any) -> float:
    from frcnn import FRCNN
    from utils.images import load_image, save_image
    from utils.visualization.boxes import draw_detections

    pairs = [(load_image(item.source).image, item) for item in FRCNN(**settings).detect_many(paths)]
    with tempfile.TemporaryDirectory() as directory:
        return measure_mean_seconds(lambda pair: save_image(draw_detections(*pair), Path(directory, "out.jpg")), pairs)


def time_annotations(paths: list[Path]) -> float:
    from utils.data.load import load_dataset

    return measure_mean_seconds(load_dataset, [paths[0].parent], 0) / len(paths)


WORKLOADS: dict[str, Callable[..., float]] = {
    "detect_many": time_detect_many,
    "detect": time_detect,
    "keras_models": time_keras_models,
    "drawing": time_drawing,
    "annotations": time_annotations,
}

if __name__ == "__main__":
    name, image_directory, settings_json = sys.argv[1:]
    print(WORKLOADS[name](sorted(Path(image_directory).glob("*.jpg")), **json.loads(settings_json)))
