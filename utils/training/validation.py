"""Scores the model on validation images while it trains."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from config import Config
from nets.batching import predict_batch, split_roi_outputs
from nets.bbox import BBoxUtility, RoiOutputs
from nets.detector import ROI_COUNT_MULTIPLE, Detector, count_rois_to_classify
from nets.objective import Batch, compute_losses, extract_batch_features
from nets.tracing import trace_function
from utils.data.dataset import Sample
from utils.detections import Detections
from utils.evaluation.metrics import SCORING_CONFIDENCE, ClassMetrics, compute_class_metrics, compute_map
from utils.training.augmentation import get_input_size, get_plain_view
from utils.training.data_loader import Collator, prefetch

LOSS_IMAGE_COUNT = 8
DEFAULT_NMS_IOU = 0.5
GPU_ROI_MULTIPLE = 256


class RawPredictions(NamedTuple):
    """The network's outputs for the R RoIs of one image, before NMS."""

    sample: Sample
    image_size: np.ndarray
    roi_outputs: RoiOutputs


@dataclass(frozen=True)
class ValidationMetrics:
    samples: list[Sample]
    detections: list[Detections]
    class_metrics: dict[int, ClassMetrics]

    @property
    def all_point(self) -> float:
        return compute_map(self.class_metrics)

    @property
    def selection_metric(self) -> float:
        """COCO's stricter IoUs still tell models apart after mAP at 0.5 has saturated."""
        return (self.all_point + compute_map(self.class_metrics, "coco")) / 2

    @property
    def object_count(self) -> int:
        return sum(metrics.object_count for metrics in self.class_metrics.values())


class Scorer:
    """Post-processes raw predictions as `config` says, and scores them.

    A detection of one of `labeled_class_ids` is a false positive even if the scored images have no such object.
    """

    def __init__(self, config: Config, classes: tuple[str, ...], labeled_class_ids: Sequence[int] = ()) -> None:
        self.classes, self.labeled_class_ids = classes, labeled_class_ids
        signature = RoiOutputs.get_spec(), tf.TensorSpec((2,), tf.int32), *[tf.TensorSpec(())] * 3
        self._postprocess = trace_function(BBoxUtility(config).postprocess, *signature)

    def score(
        self,
        predictions: Sequence[RawPredictions],
        nms_iou: float = DEFAULT_NMS_IOU,
        objectness_threshold: float = 0.0,
        objectness_exponent: float = 0.0,
    ) -> ValidationMetrics:
        detections = []
        with tf.device("/CPU:0"):
            for sample, image_size, roi_outputs in predictions:
                count = int(count_rois_to_classify(roi_outputs.objectness, objectness_threshold))
                roi_outputs = RoiOutputs(*(values[:count] for values in roi_outputs))
                outputs = self._postprocess(roi_outputs, image_size, SCORING_CONFIDENCE, nms_iou, objectness_exponent)
                boxes, scores, class_ids = (outputs[name].numpy() for name in ("boxes", "scores", "class_ids"))
                resized = Detections(boxes, scores, class_ids, self.classes, int(image_size[1]), int(image_size[0]))
                detections.append(resized.rescale(sample.width, sample.height))
        samples = [item.sample for item in predictions]
        return ValidationMetrics(
            samples, detections, compute_class_metrics(samples, detections, self.labeled_class_ids)
        )


class Validator:
    """Runs `detector` on plain views: one at a time, or with a `batch_size` above 1, in padded batches."""

    def __init__(self, detector: Detector, collator: Collator, batch_size: int = 1) -> None:
        self.detector, self.collator, self.batch_size = detector, collator, batch_size
        self.roi_multiple = ROI_COUNT_MULTIPLE if batch_size == 1 else GPU_ROI_MULTIPLE
        self._predict = trace_function(lambda batch: self.predict_batch(detector, batch), collator.get_spec())
        self._compute_losses = trace_function(
            lambda batch: compute_losses(detector, batch, roi_multiple=self.roi_multiple), collator.get_spec()
        )

    def predict_batch(self, detector: Detector, batch: Batch) -> tuple[RoiOutputs, tf.Tensor]:
        return predict_batch(detector, extract_batch_features(detector, batch), self.roi_multiple)

    def iterate_batches(
        self, samples: Sequence[Sample], timeout: float = math.inf, min_count: int = 0
    ) -> Iterator[tuple[Sequence[Sample], Batch]]:
        """Yield batches until `timeout` seconds have passed, but at least `min_count` samples."""
        config, deadline = self.collator.config, time.monotonic() + timeout
        sizes = np.array([get_input_size(sample, config) for sample in samples])

        def load_batch(group: Sequence[Sample]) -> tuple[Sequence[Sample], Batch]:
            views = [get_plain_view(sample, config) for sample in group]
            # One shape for all batches, because a GPU spends longer on preparing a new shape than on the padding.
            size = views[0].size if self.batch_size == 1 else tuple(sizes.max(axis=0).tolist())
            return group, self.collator.collate(views, [(0, 0)] * len(views), size)

        with prefetch(load_batch, batched(samples, self.batch_size, strict=False)) as batches:
            for index, item in enumerate(batches):
                if index * self.batch_size >= min_count and time.monotonic() > deadline:
                    return
                yield item

    def compute_loss(self, samples: Sequence[Sample]) -> float:
        """Return the mean total loss of the first few `samples`."""
        samples = samples[: max(LOSS_IMAGE_COUNT, self.batch_size)]
        totals = [sum(self._compute_losses(batch).values()) for _, batch in self.iterate_batches(samples)]
        return float(sum(totals)) / len(samples)

    def predict_raw(
        self, samples: Sequence[Sample], timeout: float = math.inf, min_count: int = 0
    ) -> list[RawPredictions]:
        predictions: list[RawPredictions] = []
        for group, batch in self.iterate_batches(samples, timeout, min_count):
            roi_outputs = split_roi_outputs(*self._predict(batch))
            predictions += map(RawPredictions, group, batch["image_sizes"], roi_outputs, strict=True)
        return predictions
