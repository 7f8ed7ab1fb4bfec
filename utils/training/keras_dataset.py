"""The training batches as a `tf.data.Dataset`, for `model_all.fit` and custom loops."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, count

import numpy as np
import tensorflow as tf

from config import Config
from nets.objective import Batch
from utils.data.classes import normalize_class_name
from utils.data.dataset import Sample
from utils.data.load import load_splits
from utils.errors import UserError
from utils.settings import Settings
from utils.training.augmentation import Augmentation, get_plain_view
from utils.training.data_loader import Collator, DataLoader, compute_class_weights, prefetch
from utils.training.plan import CPU_BATCH_SIZE, LIGHT_SCALE_JITTER


def build_tf_dataset(
    settings: Settings, config: Config, classes: Sequence[str], split: str = "train"
) -> tf.data.Dataset:
    """Return one epoch of `nets.objective.Batch` dicts, with the class ids of `classes`.

    The train split is shuffled and augmented anew at each iteration. The others are neither.
    """
    train, dataset = settings.train, load_splits(settings.train)
    if not dataset.splits.get(split):
        raise UserError(f"{train.data}: has no split {split!r}")
    class_ids = {normalize_class_name(name): index for index, name in enumerate(classes)}
    if unknown := [name for name in dataset.classes if normalize_class_name(name) not in class_ids]:
        raise UserError(f"{train.data}: has classes that the model lacks: {', '.join(unknown)}")
    class_map = np.array([class_ids[normalize_class_name(name)] for name in dataset.classes])
    samples = [replace(sample, class_ids=class_map[sample.class_ids]) for sample in dataset.splits[split]]

    batch_size = train.batch_size or CPU_BATCH_SIZE
    step_count = math.ceil(len(samples) / batch_size)
    collator = Collator(config, compute_class_weights(samples, len(classes)))
    scale_jitter = LIGHT_SCALE_JITTER if train.scale_jitter is None else train.scale_jitter
    augmentation = Augmentation(
        config, train.seed, train.flip, scale_jitter, train.colour_jitter, train.mosaic or 0.0, train.crop_size
    )
    loader, first_steps = DataLoader(samples, augmentation, collator, batch_size), count(0, step_count)

    def load_plain_batch(group: Sequence[Sample]) -> Batch:
        views = [get_plain_view(sample, config) for sample in group]
        height, width = np.max([view.size for view in views], axis=0).tolist()
        return collator.collate(views, [(0, 0)] * len(views), (height, width))

    def generate_batches() -> Iterator[Batch]:
        if split == "train":
            first_step = next(first_steps)
            source = prefetch(lambda step: loader.load_batches(step)[0], range(first_step, first_step + step_count))
        else:
            source = prefetch(load_plain_batch, batched(samples, batch_size, strict=False))
        with source as batches:
            yield from batches

    batches = tf.data.Dataset.from_generator(generate_batches, output_signature=collator.get_spec())
    return batches.apply(tf.data.experimental.assert_cardinality(step_count))
