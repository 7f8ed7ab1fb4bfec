from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from helpers import build_loader, build_random_checkpoint

from utils.training.batch_sampler import BatchSampler, PaddedSizes
from utils.training.data_loader import compute_class_weights


@pytest.fixture(scope="module")
def checkpoint(dataset):
    return build_random_checkpoint(dataset.classes, min_size=64, max_size=128)


@pytest.fixture(scope="module")
def mixed_samples(dataset):
    """Sixty samples that state different sizes."""
    sizes, samples = np.random.default_rng(0).integers(128, 260, (60, 2)).tolist(), dataset.splits["train"]
    return [replace(samples[index % 7], width=width, height=height) for index, (width, height) in enumerate(sizes)]


@pytest.mark.parametrize("seed", range(3))
def test_at_most_16_padded_sizes_cover_any_sizes(seed):
    sizes = np.random.default_rng(seed).integers(32, 1200, (500, 2))
    padded_sizes = PaddedSizes(sizes)
    results = np.array([padded_sizes.find_size(size[None]) for size in sizes])
    assert (results >= sizes).all() and len(np.unique(results, axis=0)) <= 16


def test_augmented_batches_have_at_most_16_shapes(mixed_samples, checkpoint):
    loader = build_loader(mixed_samples, checkpoint, scale_jitter=0.4, mosaic=0.5)
    batches = [loader.load_batches(step)[0] for step in range(60)]
    assert len({tuple(size) for batch in batches for size in batch["image_sizes"]}) > 50
    assert 1 < len({batch["pixels"].shape for batch in batches}) <= 16
    for batch in batches[:10]:
        for name, spec in loader.collator.get_spec().items():
            assert spec.is_compatible_with(tf.constant(batch[name])), name
        for pixels, (height, width) in zip(batch["pixels"], batch["image_sizes"], strict=True):
            assert (pixels[height:] == loader.collator.fill).all() and (pixels[:, width:] == loader.collator.fill).all()


@pytest.mark.parametrize(("image_count", "batch_size"), [(1, 2), (5, 2), (70, 2), (200, 8)])
def test_each_epoch_has_every_image_once(image_count, batch_size):
    sampler = BatchSampler(np.random.default_rng(0).integers(100, 200, (image_count, 2)), batch_size, seed=0)
    counts = Counter(entry for step in range(4 * image_count // batch_size + 1) for entry in sampler.get_batch(step))
    assert all(counts[epoch, index] == 1 for epoch in range(2) for index in range(image_count))


def test_shards_of_a_step_equal_its_whole_batch(mixed_samples, checkpoint):
    first_loader, second_loader = (build_loader(mixed_samples, checkpoint, 4, scale_jitter=0.2) for _ in range(2))
    batch = [first_loader.load_batches(step)[0] for step in range(18)][-1]
    shards = second_loader.load_batches(17, (0, 1), 2)
    for name in ("image_sizes", "seeds"):
        np.testing.assert_array_equal(np.concatenate([shard[name] for shard in shards]), batch[name])
    np.testing.assert_array_equal(
        np.concatenate([shard["pixels"][:, :40, :40] for shard in shards]), batch["pixels"][:, :40, :40]
    )
    assert len(np.unique(batch["seeds"], axis=0)) == 4


def test_difficult_objects_and_empty_images_have_no_weight(dataset, checkpoint):
    sample = dataset.splits["train"][0]
    difficult = replace(sample, difficult=np.ones(len(sample.boxes), bool))
    empty = replace(sample, boxes=sample.boxes[:0], class_ids=sample.class_ids[:0], difficult=sample.difficult[:0])
    for item, has_weight in ((sample, True), (difficult, False), (empty, False)):
        (batch,) = build_loader([item], checkpoint, scale_jitter=0.2, mosaic=0.5).load_batches(0)
        assert batch["boxes"].shape[1] >= 1 and batch["weights"].any() == has_weight


def test_rare_classes_have_higher_weights(dataset):
    sample = replace(dataset.splits["train"][0], class_ids=np.repeat([0, 1], [40, 10]))
    weights = compute_class_weights([sample], 3)
    assert weights[0] < weights[1] <= weights[2] < np.inf
