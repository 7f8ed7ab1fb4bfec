import numpy as np
import pytest
import tensorflow as tf

from nets.sampling import compute_sampling_keys, generate_random_values, sample_balanced, subsample_locations


def generate_seeds(count):
    return np.int32([[0, index] for index in range(count)])


@pytest.mark.parametrize(("foreground_count", "background_count"), [(300, 900), (20, 900), (0, 900), (200, 30), (0, 0)])
def test_sample_counts_equal_torchvision(foreground_count, background_count):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    labels = np.random.default_rng(0).permutation([1] * foreground_count + [0] * background_count + [-1] * 50)
    reference = torchvision.models.detection._utils.BalancedPositiveNegativeSampler(256, 0.5)
    expected_counts = [int(masks[0].sum()) for masks in reference([torch.tensor(labels)])]

    keys = generate_random_values(np.ones((1, len(labels)), bool), generate_seeds(1))
    selection = sample_balanced(keys * (labels == 1), keys * (labels == 0), 128, 256, 256)
    indices = selection.indices[selection.mask].numpy()
    assert [(labels[indices] == label).sum() for label in (1, 0)] == expected_counts
    assert len(set(indices)) == len(indices) == sum(expected_counts)


def test_sampling_frequency_is_proportional_to_weight():
    weights = np.float32([0.1, 0.2, 0.7, 0])
    keys = compute_sampling_keys(weights, generate_random_values(np.ones((600, 4), bool), generate_seeds(600)))
    np.testing.assert_allclose(np.bincount(np.argmax(keys, axis=1), minlength=4) / 600, weights, atol=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_every_inner_location_is_selected_or_adjacent_to_one_that_is(seed):
    mask = np.zeros((19, 23), int)
    mask.flat[subsample_locations(tf.constant(mask.shape), tf.constant([0, seed]))] = 1
    neighbor_counts = mask[1:-1, 1:-1] + mask[:-2, 1:-1] + mask[2:, 1:-1] + mask[1:-1, :-2] + mask[1:-1, 2:]
    assert (neighbor_counts == 1).all()


def test_small_map_keeps_every_location():
    assert subsample_locations(tf.constant([8, 8]), tf.constant([0, 0])).numpy().tolist() == list(range(64))
