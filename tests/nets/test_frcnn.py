import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_random_checkpoint, keras_models

from config import Config
from nets.builders.shape_inference import infer_model_shapes
from nets.frcnn import get_model, get_named_variables


def test_resnet50_has_the_classic_shapes():
    model_rpn, model_classifier, model_all = get_model(Config(), 20)
    shapes = infer_model_shapes(Config(), 20)
    assert model_rpn.compute_output_shape((1, 600, 600, 3)) == [(1, 12996, 1), (1, 12996, 4), (1, 38, 38, 1024)]
    assert model_classifier.output_shape == [(None, None, 21), (None, None, 80)]
    variables = get_named_variables(model_all)
    assert {name: tuple(variable.shape) for name, variable in variables.items()} == shapes.weight_shapes
    assert len(model_all.weights) == len(model_rpn.weights) + len(model_classifier.weights)
    assert model_all.count_params() == sum(part.parameter_count for part in shapes.parts.values())
    model_all.trainable = True
    assert {variable.name for variable in model_all.trainable_weights} == {"kernel", "bias"}


@pytest.mark.parametrize("architecture", [pytest.param("c4", marks=pytest.mark.slow), "vgg16"])
def test_models_save_and_load_as_plain_keras(tmp_path, capsys, architecture):
    models = keras_models(build_random_checkpoint(architecture=architecture, objectness="softmax"))
    images = np.random.default_rng(0).uniform(-128, 128, (1, 64, 91, 3)).astype(np.float32)
    rois = np.float32([[[0.1, 0.2, 0.6, 0.9], [0, 0, 1, 1], [0.5, 0.5, 0.7, 0.6]]])
    for model, inputs in zip(models, (images, [models[0](images)[2].numpy(), rois], [images, rois]), strict=True):
        model.summary()
        assert model.name in capsys.readouterr().out
        model.save(tmp_path / "model.keras")
        loaded_model = keras.models.load_model(tmp_path / "model.keras")
        for expected, actual in zip(model(inputs), loaded_model(inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_time_distributed_keeps_every_roi_in_a_graph():
    classifier = keras_models(build_random_checkpoint(architecture="vgg16"))[1]
    signature = [tf.TensorSpec((None, None, None, 32)), tf.TensorSpec((None, None, 4))]
    classify = tf.function(lambda features, rois: classifier([features, rois]), input_signature=signature)
    assert classify(tf.ones((2, 8, 8, 32)), tf.zeros((2, 32, 4)))[0].shape == (2, 32, 3)
