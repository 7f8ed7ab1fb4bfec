"""Draws the figures of the README and how-it-works.md with the bundled c4 model.

Usage: python -m docs.make_figures [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn import FRCNN
from utils.devices import start_tensorflow
from utils.files import SAMPLE_IMAGE_DIRECTORY
from utils.images import load_image, save_image
from utils.visualization.anchors import draw_cell_anchors, draw_outline
from utils.visualization.plots import create_figure, save_figure

tf = start_tensorflow()

from nets.batching import Proposals  # noqa: E402
from nets.bbox import BBoxUtility  # noqa: E402
from nets.detector import count_rois_to_classify  # noqa: E402
from nets.matching import GroundTruth  # noqa: E402
from nets.roi_pooling import pool_rois  # noqa: E402
from nets.targets import PaperAssignment  # noqa: E402
from utils.inference.intermediates import compute_intermediates  # noqa: E402

FIGURE_DIRECTORY = Path(__file__).parent / "figures"
IMAGE_PATH = FIGURE_DIRECTORY / "cameraman.jpg"
STEPS = ("resize", "backbone", "anchors", "rpn", "proposals", "roi_pooling", "classifier", "nms", "targets")


class Walkthrough:
    """Each `draw_STEP` method leaves that step's plot in `figure`."""

    def __init__(self) -> None:
        self.detector, self.image = FRCNN("c4"), load_image(IMAGE_PATH)
        self.checkpoint = self.detector.checkpoint()
        self.config, self.bbox_utility = self.checkpoint.config, BBoxUtility(self.checkpoint.config)
        self.outputs = compute_intermediates(self.checkpoint, self.image)
        self.image_size, self.feature_shape = self.outputs.pixels.shape[:2], self.outputs.features.shape[:2]
        interior = self.outputs.features[2:-2, 2:-2]  # some channels respond only to the image's border
        self.channels = np.argsort(-interior.std(axis=(0, 1)))[:3]
        self.best_roi_index = int(self.outputs.class_probs[:, :-1].max(axis=1).argmax())

    def create_panels(self, *titles: str, image_count: int | None = None) -> Any:
        """Return a row of axes, of which the first `image_count` show the image. None: all of them."""
        height, width = self.image_size
        self.figure = create_figure(3.7 * len(titles), 4)
        panels = self.figure.subplots(1, len(titles))
        for axes, title in zip(panels, titles, strict=True):
            axes.set_title(title, size=11)
        for axes in panels[:image_count]:
            axes.imshow(self.outputs.pixels, extent=(0, width, height, 0))
            axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
        return panels

    def draw_resize(self) -> None:
        height, width = self.image_size
        titles = f"the image, {self.image.width} x {self.image.height}", f"resized, {width} x {height}"
        panels = self.create_panels(*titles, image_count=0)
        for axes, pixels in zip(panels, (self.image.image, self.outputs.pixels), strict=True):
            axes.imshow(pixels)
            axes.set(xlim=(0, width), ylim=(height, 0))

    def draw_backbone(self) -> None:
        features = self.outputs.features
        titles = (f"channel {channel} of {features.shape[-1]}" for channel in self.channels)
        panels = self.create_panels("pixels", *titles, image_count=1)
        for axes, channel in zip(panels[1:], self.channels, strict=True):
            axes.imshow(features[..., channel], "magma")

    def draw_anchors(self) -> None:
        grid_axes, clipped_axes = self.create_panels("", "that cell's anchors, clipped to the image")
        draw_cell_anchors(grid_axes, self.config, self.image_size)
        grid_axes.title.set_size(10)
        row_count, column_count = self.feature_shape
        anchors = self.outputs.anchors.reshape(row_count, column_count, -1, 4)[row_count // 2, column_count // 2]
        for index, box in enumerate(anchors):
            draw_outline(clipped_axes, box, color=f"C{index % len(self.config.anchor_box_scales)}", clip_on=False)

    def draw_rpn(self) -> None:
        outputs = self.outputs
        titles = "each cell's highest objectness", "the best anchor (blue), decoded (orange)"
        heatmap_axes, box_axes = self.create_panels(*titles)
        height, width = np.array(self.feature_shape) * self.config.rpn_stride
        heatmap = outputs.objectness.reshape(*self.feature_shape, -1).max(axis=2)
        heatmap_axes.imshow(heatmap, "inferno", vmin=0, vmax=1, alpha=0.8, extent=(0, width, height, 0))
        draw_outline(box_axes, outputs.anchors[outputs.objectness.argmax()], color="C0", linewidth=2)
        draw_outline(box_axes, outputs.proposals[0], color="C1", linewidth=2)

    def draw_proposals(self) -> None:
        outputs, count = self.outputs, 10
        indices = np.argsort(-outputs.objectness)[:count]
        decoded = self.bbox_utility.decode(
            outputs.rpn_deltas[indices], outputs.anchors[indices], self.config.rpn_regr_std
        )
        threshold = self.checkpoint.calibration.objectness_threshold or 0.0
        rois = outputs.proposals[: int(count_rois_to_classify(outputs.proposal_scores, threshold))]
        panels = self.create_panels(
            f"the {count} best, before NMS", f"the {count} best, after NMS", f"the {len(rois)} that are classified"
        )
        for axes, boxes in zip(panels, (decoded.numpy(), outputs.proposals[:count], rois), strict=True):
            for box in boxes:
                draw_outline(axes, box, color="C1", linewidth=0.8)

    def draw_roi_pooling(self) -> None:
        config, features, channel = self.config, self.outputs.features, self.channels[0]
        roi, side = self.outputs.proposals[self.best_roi_index], config.pool_size
        normalized_rois = self.bbox_utility.normalize(roi[None], tf.constant(self.feature_shape), self.image_size)
        crops = pool_rois(tf.constant(features[None]), normalized_rois, tf.constant([0]), config.roi_pooling, side)
        image_axes, feature_axes, crop_axes = self.create_panels(
            f"a RoI's {side} x {side} samples", f"on channel {channel}", "its crop", image_count=1
        )
        xs, ys = np.meshgrid(np.linspace(roi[0], roi[2], side), np.linspace(roi[1], roi[3], side))
        image_axes.scatter(xs, ys, s=4, color="cyan")
        feature_axes.imshow(features[..., channel], "magma")
        feature_axes.scatter(xs / config.rpn_stride, ys / config.rpn_stride, s=3, color="cyan")
        crop_axes.imshow(crops[0, ..., channel], "magma")

    def draw_classifier(self) -> None:
        outputs, index = self.outputs, self.best_roi_index
        roi, probs = outputs.proposals[index], outputs.class_probs[index]
        deltas = outputs.class_deltas[index].reshape(-1, 4)[probs[:-1].argmax()]
        refined_box = self.bbox_utility.decode(deltas, roi, self.config.classifier_regr_std).numpy()
        image_axes, bar_axes = self.create_panels(
            "the RoI (orange), refined (green)", "its five most probable classes", image_count=1
        )
        draw_outline(image_axes, roi, color="C1", linewidth=2)
        draw_outline(image_axes, refined_box, color="lime", linewidth=2)
        class_ids, labels = np.argsort(probs)[-5:], np.array([*self.checkpoint.classes, "background"])
        bar_axes.bar_label(bar_axes.barh(labels[class_ids], probs[class_ids]), fmt="%.3f")
        bar_axes.set(xlim=(0, 1.2))

    def draw_nms(self) -> None:
        outputs = self.outputs
        roi_indices, class_ids = np.nonzero(outputs.class_probs[:, :-1] > 0.5)
        deltas = outputs.class_deltas.reshape(len(outputs.proposals), -1, 4)[roi_indices, class_ids]
        boxes = self.bbox_utility.decode(deltas, outputs.proposals[roi_indices], self.config.classifier_regr_std)
        before_axes, after_axes = self.create_panels(f"{len(boxes)} boxes score above 0.5", "after NMS", image_count=1)
        for box in boxes.numpy():
            draw_outline(before_axes, box, color="lime", linewidth=1)
        after_axes.imshow(self.detector.detect_image(IMAGE_PATH))
        after_axes.set(xticks=[], yticks=[])

    def draw_targets(self) -> None:
        """The paper's samples, with the best detection as the ground truth."""
        outputs, assignment, seeds = self.outputs, PaperAssignment(self.config), tf.constant([[0, 0]])
        gt_boxes: Any = np.float32(self.detector.detect(IMAGE_PATH).rescale(*self.image_size[::-1]).boxes[None, :1])
        gt = GroundTruth(gt_boxes, tf.zeros((1, 1), tf.int64), tf.ones((1, 1)), tf.zeros((1, 1), tf.bool))
        location_mask = tf.ones((1, np.prod(self.feature_shape)), tf.bool)
        anchor_targets = assignment.assign_anchor_targets(tf.constant(outputs.anchors[None]), location_mask, gt, seeds)
        anchor_mask = anchor_targets.objectness_weights > 0
        scores = outputs.proposal_scores[None]
        proposals = Proposals(outputs.proposals[None], scores, tf.ones(scores.shape, tf.bool))
        roi_targets = assignment.sample_rois(proposals, gt, seeds)
        samples: dict[str, tuple[Any, Any]] = {
            "anchors": (anchor_targets.anchors[anchor_mask], anchor_targets.objectness[anchor_mask]),
            "RoIs": (roi_targets.rois[roi_targets.mask], roi_targets.foreground[roi_targets.mask]),
        }
        titles = (f"{len(labels)} {name}, {np.sum(labels):.0f} foreground" for name, (_, labels) in samples.items())
        for axes, (boxes, labels) in zip(self.create_panels(*titles), samples.values(), strict=True):
            for box in boxes[labels == 0].numpy():
                draw_outline(axes, box, color="red", linewidth=0.6, alpha=0.5)
            for box in boxes[labels == 1].numpy():
                draw_outline(axes, box, color="lime", linewidth=1)
            draw_outline(axes, gt_boxes[0, 0], color="white", linewidth=2.5)


def main(output_directory: Path) -> None:
    walkthrough = Walkthrough()
    for step in STEPS:
        getattr(walkthrough, f"draw_{step}")()
        save_figure(walkthrough.figure, output_directory / f"{step}.jpg")
    images = [load_image(path).image for path in sorted(SAMPLE_IMAGE_DIRECTORY.glob("*.jpg"))]
    resized_images = [image.resize((image.width * 360 // image.height, 360)) for image in images]
    panels = [np.asarray(walkthrough.detector.detect_image(image)) for image in resized_images]
    save_image(Image.fromarray(np.hstack(panels)), output_directory / "detections.jpg")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else FIGURE_DIRECTORY)
