from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from helpers import build_random_checkpoint

from nets.bbox import BBoxUtility
from nets.builders.fused_builder import LazyRoiFeatures
from nets.detector import Detector
from utils.errors import UserError
from utils.settings import build_settings, create_config, replace_config
from utils.training.adaptation import adapt_config_to_dataset, choose_crop_size
from utils.training.initialization import build_initial_checkpoint, choose_initial_model
from utils.weights.checkpoint import write_checkpoint


@pytest.fixture
def initialize(dataset, tmp_path):
    def initialize_from(source, preset=None, dataset=dataset, **values):
        write_checkpoint(source, tmp_path / "source.h5")
        settings = build_settings({"model": tmp_path / "source.h5"} | values, preset)
        return build_initial_checkpoint(dataset, settings, has_gpu=False)

    return initialize_from


def adapt_config(dataset, object_count, object_side, image_side=2000, **values):
    boxes = np.float32([[5 * index, 0, 5 * index + object_side, object_side] for index in range(object_count)])
    class_ids = np.zeros(object_count, int)
    sample = replace(dataset.splits["train"][0], width=image_side, height=image_side)
    sample = replace(sample, boxes=boxes, class_ids=class_ids, difficult=class_ids > 0)
    settings = build_settings(values)
    return adapt_config_to_dataset(settings.network, replace(dataset, splits={"train": [sample]}), settings, True)[0]


def test_known_classes_keep_their_output_weights(initialize):
    source = build_random_checkpoint(classes=("dog", "cat", "bird", "Square"))
    weights = initialize(source).checkpoint.weights  # circle, square, triangle
    source_kernel, kernel = source.weights["dense_class_5/kernel"], weights["dense_class_4/kernel"]
    assert np.array_equal(kernel[:, [1, 3]], source_kernel[:, [3, 4]])
    assert not np.array_equal(kernel[:, 0], source_kernel[:, 0])
    assert np.array_equal(weights["dense_regress_4/bias"][4:8], source.weights["dense_regress_5/bias"][12:16])


def test_known_classes_without_objects_are_frozen(initialize, dataset):
    source = build_random_checkpoint(classes=("dog", "square"), anchor_box_scales=(128, 256, 512))
    initialization = initialize(source, dataset=replace(dataset, classes=(*dataset.classes, "dog", "unknown")))
    assert initialization.frozen_class_ids == (3,) and initialization.checkpoint.config == source.config


def test_pytorch_preset_decodes_the_same_boxes(initialize, dataset):
    source = build_random_checkpoint(dataset.classes)
    anchors = {name: getattr(source.config, name) for name in ("anchor_box_scales", "anchor_box_ratios")}
    converted = initialize(source, "pytorch", roi_pooling="aligned", **anchors).checkpoint
    assert (converted.config.objectness, converted.config.rpn_regr_std) == ("softmax", (1, 1, 1, 1))
    assert converted.config.classifier_regr_std == (10, 10, 5, 5)
    features, reference = tf.random.stateless_uniform((1, 6, 6, 64), (0, 0)), np.float32([10, 20, 110, 90])

    def compute_outputs(checkpoint):
        detector, config = Detector(checkpoint.weights, checkpoint.config, 3), checkpoint.config
        logits, rpn_deltas = detector.run_rpn_head(features)
        _, deltas = detector.run_roi_head(LazyRoiFeatures(features, tf.constant([[0.1, 0, 0.9, 1]]), [0], 14))
        return (
            logits,
            BBoxUtility.decode(rpn_deltas, reference, config.rpn_regr_std),
            BBoxUtility.decode(tf.reshape(deltas, (-1, 4)), reference, config.classifier_regr_std),
        )

    for actual, expected in zip(compute_outputs(converted), compute_outputs(source), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_anchors_are_fitted_unless_given(initialize):
    source = build_random_checkpoint(anchor_box_scales=(128, 256, 512))
    initialization = initialize(source)
    assert max(initialization.checkpoint.config.anchor_box_scales) < 100
    assert "Fitted the anchors" in "\n".join(initialization.notes)
    assert initialize(source, fit_anchors=False).checkpoint.config.anchor_box_scales == (128, 256, 512)
    checkpoint = initialize(source, anchor_box_scales=(130, 500)).checkpoint
    assert checkpoint.config.anchor_box_scales == (130, 500)
    expected_bias = source.weights["rpn_out_class/bias"].reshape(3, 3)[:, [0, 2]].ravel()
    assert np.array_equal(checkpoint.weights["rpn_out_class/bias"], expected_bias)


def test_crowded_images_get_more_proposals(dataset):
    default, sparse, crowded = (
        build_settings({}).network,
        adapt_config(dataset, 2, 300),
        adapt_config(dataset, 200, 300),
    )
    assert (sparse.proposals, sparse.train_proposals) == (default.proposals, default.train_proposals)
    assert crowded.proposals > default.proposals and crowded.train_proposals > default.train_proposals


def test_input_size_follows_the_object_size(dataset):
    assert adapt_config(dataset, 3, 20).min_size > 600 > adapt_config(dataset, 3, 1800).min_size
    assert adapt_config(dataset, 3, 60, image_side=128).min_size < 600  # enlarging it adds no detail


@pytest.mark.parametrize(
    ("min_size", "object_side", "expected"),
    [(960, 20, 384), (960, 250, 512), (960, 400, None), (448, 20, None), (384, 20, None)],
)
def test_only_small_objects_in_a_large_input_are_cropped(dataset, min_size, object_side, expected):
    boxes = np.float32([[0, 0, object_side, 10]])
    sample = replace(dataset.splits["train"][0], width=1280, height=960)
    sample = replace(sample, boxes=boxes, class_ids=np.zeros(1, int), difficult=np.zeros(1, bool))
    assert choose_crop_size([sample], replace_config(create_config("fpn"), min_size=min_size)) == expected


@pytest.mark.parametrize("values", [{"proposals": 10}, {"train_proposals": 200}, {"min_size": 600}, {"max_size": 700}])
def test_explicit_settings_are_never_adapted(dataset, values):
    adapted, explicit = adapt_config(dataset, 200, 20), adapt_config(dataset, 200, 20, **values)
    for name, value in values.items():
        assert getattr(explicit, name) == value != getattr(adapted, name)


def test_initial_model_follows_the_device_and_the_settings():
    assert choose_initial_model(build_settings({}), has_gpu=False) == "fpn"
    assert choose_initial_model(build_settings({}), has_gpu=True) == "c4"
    assert choose_initial_model(build_settings({}, "keras"), has_gpu=False) == "c4"
    assert choose_initial_model(build_settings({"architecture": "fpn"}), has_gpu=True) == "fpn"
    with pytest.raises(UserError, match="vgg16 has no bundled weights"):
        choose_initial_model(build_settings({"architecture": "vgg16"}), has_gpu=False)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"architecture": "c4"}, "architecture: the initial weights need fpn, got c4"),
        ({"pool_size": 9}, "pool_size: the initial weights need 7, got 9"),
        ({"backbone": "random"}, "--model and --backbone"),
    ],
)
def test_settings_that_contradict_the_weights_raise(initialize, values, message):
    with pytest.raises(UserError, match=message):
        initialize(build_random_checkpoint(architecture="fpn"), **values)
