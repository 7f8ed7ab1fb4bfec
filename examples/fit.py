"""Fine-tunes on your own classes with Keras' `compile` and `fit`, and saves a model that every command opens."""

import argparse
from pathlib import Path

import keras

from frcnn import FRCNN
from nets.frcnn import get_model
from utils.data.load import load_dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="A dataset, in any format that train.py reads.")
parser.add_argument("--model", default="fpn", help="The initial weights.")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--out", default="fitted.keras")
args = parser.parse_args()

pretrained, classes = FRCNN(args.model), load_dataset(args.data).classes
_, _, model_all = get_model(pretrained.config, len(classes))
# The two output layers whose shapes depend on the number of classes keep their random values if it differs.
model_all.load_weights(pretrained.model, by_name=True, skip_mismatch=True)
detector = FRCNN.from_keras(model_all, classes)
_, _, model_all = detector.keras_models()  # this copy records the class names

model_all.compile(keras.optimizers.Adam(1e-4, global_clipnorm=10))  # the model has its own four losses
model_all.fit(
    detector.make_dataset(args.data, "train"),
    validation_data=detector.make_dataset(args.data, "val"),
    epochs=args.epochs,
    shuffle=False,  # the dataset shuffles itself
    callbacks=[keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)],
)
model_all.save(args.out)
print(FRCNN(args.out).evaluate(args.data, "val"))
