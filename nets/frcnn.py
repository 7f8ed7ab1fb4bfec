"""The three Keras models of Faster R-CNN."""

import json
import os
from collections.abc import Mapping
from typing import Any, Self

import h5py
import keras
import tensorflow as tf

from config import Config
from nets.architecture import build_architecture
from nets.builders.base import Tensor
from nets.builders.keras_builder import KerasBuilder
from nets.classifier import get_classifier
from nets.detector import Detector
from nets.migrations import FORMAT_KEY, build_stored_config, encode_config, get_format_version, migrate_config
from nets.objective import Batch, compute_losses
from nets.rpn import get_rpn

LOSS_NAMES = ("loss", "rpn_cls", "rpn_regr", "classifier_cls", "classifier_regr")


@keras.saving.register_keras_serializable("frcnn")
class FasterRCNN(keras.Model):
    """The class of `model_all`: a functional model that `fit` and `evaluate` run on `nets.objective.Batch` dicts.

    Its losses are those of train.py, averaged over the batch's images, so `compile` needs only an optimizer.
    """

    def __init__(self, inputs: Any, outputs: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(inputs=inputs, outputs=outputs, name=name, **options)
        self._metadata_json = "{}"
        self._loss_means = [keras.metrics.Mean(name=name) for name in LOSS_NAMES]

    @property
    def metadata(self) -> dict[str, Any]:
        """JSON values that `save` stores with the model. "config" is its `Config`, as a JSON string."""
        return json.loads(self._metadata_json)

    @metadata.setter
    def metadata(self, values: Mapping[str, Any]) -> None:
        self._metadata_json = json.dumps(values)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"frcnn_metadata": self._metadata_json}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        metadata_json = config.pop("frcnn_metadata")
        model = super().from_config(config, custom_objects)
        model.metadata = json.loads(metadata_json)
        return model

    def load_weights(self, filepath: str | os.PathLike[str], skip_mismatch: bool = False, **options: Any) -> None:
        """As in Keras, but a checkpoint's tensors are matched by name.

        Keras matches a layer's tensors by position, and format 1 lists the bias before the kernel.
        """
        if h5py.is_hdf5(filepath):
            with h5py.File(filepath, "r", locking=False) as file:
                if FORMAT_KEY in file.attrs:
                    return _assign_checkpoint(self, file, skip_mismatch, options.get("by_name", False))
        return super().load_weights(filepath, skip_mismatch, **options)

    def compile(self, optimizer: Any = "adam", loss: Any = None, **options: Any) -> None:
        """`jit_compile` defaults to False: RoI pooling has no XLA kernel."""
        if loss is not None:
            raise ValueError(f"loss: expected None, because the model has its own four losses; got {loss!r}")
        super().compile(optimizer, **{"jit_compile": False} | options)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return list(self._loss_means)

    def compute_batch_losses(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Return LOSS_NAMES: the four losses per image, and as "loss" their sum plus any regularization losses."""
        if not isinstance(batch, Mapping):
            raise ValueError(f"expected the dicts of `FRCNN.make_dataset` as batches, got {type(batch).__name__}")
        weights = {name: variable.value for name, variable in get_named_variables(self).items()}
        version = get_format_version(self.metadata)
        config = build_stored_config(migrate_config(json.loads(self.metadata["config"]), version))
        detector = Detector(weights, config, self.outputs[2].shape[-1] - 1)
        image_count = tf.cast(tf.shape(batch["image_sizes"])[0], tf.float32)
        losses = {name: loss / image_count for name, loss in compute_losses(detector, dict(batch)).items()}
        return {"loss": sum([*losses.values(), *self.losses]), **losses}

    def _update_means(self, losses: Mapping[str, tf.Tensor], batch: Batch) -> dict[str, tf.Tensor]:
        for mean in self._loss_means:
            mean.update_state(losses[mean.name], sample_weight=tf.shape(batch["image_sizes"])[0])
        return {mean.name: mean.result() for mean in self._loss_means}

    def train_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            losses = self.compute_batch_losses(batch)
            # The optimizer sums the replicas' gradients.
            loss = self.optimizer.scale_loss(losses["loss"] / tf.distribute.get_strategy().num_replicas_in_sync)
        variables = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return self._update_means(losses, batch)

    def test_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        return self._update_means(self.compute_batch_losses(batch), batch)


# An .h5 save records a model's class name without its package.
keras.saving.get_custom_objects()[FasterRCNN.__name__] = FasterRCNN


def _assign_checkpoint(model: keras.Model, file: h5py.File, skip_mismatch: bool, by_name: bool) -> None:
    """With `by_name`, layers that `file` lacks keep their values, as in Keras."""
    weights = {}
    for name, variable in get_named_variables(model).items():
        dataset = file.get(f"{name.split('/')[0]}/{name}:0")
        if dataset is not None and dataset.shape == tuple(variable.shape):
            weights[name] = dataset[()].astype("float32")
        elif not skip_mismatch and not (by_name and dataset is None):
            received = "no such tensor" if dataset is None else dataset.shape
            raise ValueError(f"{file.filename}: expected {name} of shape {tuple(variable.shape)}, got {received}")
    assign_weights(model, weights)


def get_model(
    config: Config, num_classes: int, weights: Mapping[str, Tensor] | None = None
) -> tuple[keras.Model, keras.Model, FasterRCNN]:
    """Three models that share their weights. `num_classes` does not count background.

    model_rpn:         images           -> objectness, rpn_deltas, features
    model_classifier:  [features, rois] -> class_probs, class_deltas
    model_all:         [images, rois]   -> objectness, rpn_deltas, class_probs, class_deltas

    Images are RGB minus `config.pixel_mean`, and RoIs come from `BBoxUtility.normalize`.
    """
    images = keras.Input((None, None, 3), name="images")
    rois = keras.Input((None, 4), name="rois")
    architecture, builder = build_architecture(config), KerasBuilder(config.norm_epsilon)
    features = architecture.build_neck(architecture.build_backbone(images, builder), builder)
    rpn = get_rpn(features, config)
    classifier = get_classifier(features, rois, config, num_classes)
    model_rpn = keras.Model(images, [*rpn, features], name="model_rpn")
    model_classifier = keras.Model([features, rois], list(classifier), name="model_classifier")
    model_all = FasterRCNN([images, rois], [*rpn, *classifier], name="model_all")
    model_all.metadata = encode_config(config)
    assign_weights(model_all, weights or {})
    return model_rpn, model_classifier, model_all


def get_named_variables(model: keras.Model) -> dict[str, keras.Variable]:
    """A model's variables under their checkpoint names, such as "conv1/kernel"."""
    return {f"{layer.name}/{variable.name}": variable for layer in model.layers for variable in layer.weights}


def assign_weights(model: keras.Model, weights: Mapping[str, Tensor]) -> None:
    """Variables that `weights` does not name keep their values."""
    variables = get_named_variables(model)
    for name, values in weights.items():
        variables[name].assign(values)
