"""Builds padded batches, in the form that `nets.objective` takes, in parallel threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched

import numpy as np
import tensorflow as tf

from config import Config
from nets.builders.shape_inference import infer_feature_shapes
from nets.objective import Batch
from utils.data.dataset import Sample
from utils.devices import get_cpu_count
from utils.training.augmentation import Augmentation, View
from utils.training.batch_sampler import BatchSampler, PaddedSizes
from utils.training.feature_cache import FeatureCache

CLASS_WEIGHT_RANGE = (0.7, 2.5)
MAX_THREADS = 16


def compute_class_weights(samples: Sequence[Sample], class_count: int) -> np.ndarray:
    """Return (K,) weights that fall with the square root of a class's object count."""
    counts = np.maximum(np.bincount(np.concatenate([sample.class_ids for sample in samples]), minlength=class_count), 1)
    return np.sqrt(counts.mean() / counts).clip(*CLASS_WEIGHT_RANGE).astype(np.float32)


def _stack_padded(arrays: Sequence[np.ndarray], shape: Sequence[int], fill: tuple[int, ...] = ()) -> np.ndarray:
    """Stack arrays whose first axes are padded to `shape`, with zeros or with the color `fill`."""
    result = np.zeros((len(arrays), *shape, *arrays[0].shape[len(shape) :]), arrays[0].dtype)
    if fill:
        result.reshape(-1, shape[-1] * result.shape[-1])[:] = np.tile(fill, shape[-1])
    for row, array in zip(result, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return result


class Collator:
    """Turns views into a `Batch`: of pixels, or with a `cache`, of the frozen backbone's features."""

    def __init__(self, config: Config, class_weights: np.ndarray, cache: FeatureCache | None = None) -> None:
        self.config, self.class_weights, self.cache = config, class_weights, cache
        self.fill = tuple(round(value) for value in config.pixel_mean)

    def get_spec(self) -> Batch:
        spec: Batch = {
            "image_sizes": tf.TensorSpec((None, 2), tf.int32),
            "feature_shapes": tf.TensorSpec((None, 2), tf.int32),
            "seeds": tf.TensorSpec((None, 2), tf.int32),
            "boxes": tf.TensorSpec((None, None, 4)),
            "class_ids": tf.TensorSpec((None, None), tf.int64),
            "weights": tf.TensorSpec((None, None)),
            "is_crowd": tf.TensorSpec((None, None), tf.bool),
        }
        if self.cache is None:
            return spec | {"pixels": tf.TensorSpec((None, None, None, 3), tf.uint8)}
        shapes = infer_feature_shapes(self.config, (self.config.min_size,) * 2)[0]
        features = tuple(tf.TensorSpec((None, None, None, shape[2]), tf.uint8) for shape in shapes)
        return spec | {"backbone_features": features, "feature_scales": tf.TensorSpec((len(shapes),))}

    def collate(self, views: Sequence[View], seeds: Sequence[tuple[int, int]], padded_size: tuple[int, int]) -> Batch:
        objects = [view.transform_objects() for view in views]
        for item in objects:
            item["weights"] = self.class_weights[item["class_ids"]] * ~item.pop("is_ignored")
        object_count = max(1, *(len(item["boxes"]) for item in objects))
        batch: Batch = {name: _stack_padded([item[name] for item in objects], [object_count]) for name in objects[0]}
        batch["image_sizes"] = np.array([view.size for view in views], np.int32)
        feature_shapes = [infer_feature_shapes(self.config, view.size)[1][:2] for view in views]
        batch["feature_shapes"] = np.array(feature_shapes, np.int32)
        batch["seeds"] = np.array(seeds, np.int32)
        if self.cache is None:
            return batch | {"pixels": _stack_padded([view.render(self.fill) for view in views], padded_size, self.fill)}
        levels = zip(*(self.cache.get_features(view, self.fill) for view in views), strict=True)
        shapes = infer_feature_shapes(self.config, padded_size)[0]
        features = tuple(_stack_padded(maps, shape[:2]) for maps, shape in zip(levels, shapes, strict=True))
        return batch | {"backbone_features": features, "feature_scales": self.cache.scales}


@contextmanager
def prefetch[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Iterator[Result]]:
    """`map` in threads that start at once, and stay a few items ahead."""
    thread_count = min(get_cpu_count(), MAX_THREADS)
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield pool.map(function, items, buffersize=thread_count + 6)
    finally:
        pool.shutdown(cancel_futures=True)


class DataLoader:
    """A step's batch depends only on the step's number, so a run can resume and machines can share a batch.

    With `view_count`, each image cycles through that many views. Without it, every epoch has new ones.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        augmentation: Augmentation,
        collator: Collator,
        batch_size: int,
        view_count: int | None = None,
    ) -> None:
        self.samples, self.augmentation, self.collator, self.view_count = samples, augmentation, collator, view_count
        self.canvas_sizes = np.array([augmentation.get_canvas_size(sample) for sample in samples])
        self.padded_sizes = PaddedSizes(self.canvas_sizes)
        self.sampler = BatchSampler(self.canvas_sizes, batch_size, augmentation.seed)

    def load_batches(self, step: int, replica_ids: Iterable[int] = (0,), replica_count: int = 1) -> list[Batch]:
        """Return the part of a step's batch for each of `replica_ids`."""
        batch_size = self.sampler.batch_size
        entries = enumerate(self.sampler.get_batch(step), step * batch_size)
        shards = list(batched(entries, batch_size // replica_count, strict=True))
        return [self._load_shard(shards[replica_id]) for replica_id in replica_ids]

    def _load_shard(self, entries: Sequence[tuple[int, tuple[int, int]]]) -> Batch:
        views, seeds = [], []
        for position, (epoch, index) in entries:
            view_number = (epoch + index) % self.view_count if self.view_count else epoch + index
            views.append(self.augmentation.sample_view(self.samples, index, view_number))
            seeds.append((self.augmentation.seed, position % 2**31))
        canvas_sizes = self.canvas_sizes[[index for _, (_, index) in entries]]
        return self.collator.collate(views, seeds, self.padded_sizes.find_size(canvas_sizes))
