"""Runs the network on one image and keeps every step's result, for the figures that explain it."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from nets.detector import Detector
from utils.images import DecodedImage
from utils.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Intermediates:
    pixels: np.ndarray
    features: np.ndarray
    anchors: np.ndarray
    objectness: np.ndarray
    rpn_deltas: np.ndarray
    proposals: np.ndarray
    proposal_scores: np.ndarray
    class_probs: np.ndarray
    class_deltas: np.ndarray


def compute_intermediates(model: Checkpoint, image: DecodedImage) -> Intermediates:
    detector = Detector(model.weights, model.config, len(model.classes))
    pixels = np.asarray(image.resize(model.config))
    size = tf.constant(pixels.shape[:2])
    features = detector.extract_features(pixels[None])
    logits, deltas = detector.run_rpn_head(features)
    anchors = detector.bbox_utility.get_anchors(tf.shape(features)[1:3], size)
    objectness = tf.sigmoid(logits[0])
    proposals, scores = detector.bbox_utility.detection_out(objectness, deltas[0], anchors, size)
    outputs = (
        features[0],
        anchors,
        objectness,
        deltas[0],
        proposals,
        scores,
        *detector.classify(features, proposals, size),
    )
    return Intermediates(pixels, *(output.numpy() for output in outputs))
