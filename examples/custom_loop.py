"""Trains in a loop of its own, with a fifth loss: the squared distance of the weights from their initial values.

That loss, known as L2-SP, limits how much a model forgets when it is fine-tuned on a few images.
"""

import argparse

import keras
import tensorflow as tf

from frcnn import FRCNN

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="A dataset of classes that the model knows. For new classes, see fit.py.")
parser.add_argument("--model", default="fpn", help="The initial weights.")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--distance-weight", type=float, default=0.01, help="The factor of the extra loss.")
parser.add_argument("--out", default="custom.keras")
args = parser.parse_args()

detector = FRCNN(args.model)
_, _, model_all = detector.keras_models()
dataset = detector.make_dataset(args.data)
variables = model_all.trainable_weights
initial_values = [tf.identity(variable.value) for variable in variables]
optimizer = keras.optimizers.Adam(1e-5, global_clipnorm=10)
optimizer.build(variables)


@tf.function(input_signature=[dataset.element_spec])
def train_step(batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    with tf.GradientTape() as tape:
        losses = model_all.compute_batch_losses(batch)  # the four losses, and their sum as "loss"
        pairs = zip(variables, initial_values, strict=True)
        distance = tf.add_n([tf.reduce_sum(tf.square(variable - initial)) for variable, initial in pairs])
        total_loss = losses["loss"] + args.distance_weight * distance
    optimizer.apply(tape.gradient(total_loss, variables), variables)
    return losses | {"distance": distance}


for epoch in range(1, args.epochs + 1):
    history = [train_step(batch) for batch in dataset]
    means = {name: tf.reduce_mean([losses[name] for losses in history]) for name in history[0]}
    print(f"epoch {epoch}:", ", ".join(f"{name} {value:.4g}" for name, value in means.items()))
model_all.save(args.out)
