"""Which images a step sees, and the shape that they are padded to. Both depend only on the step's number."""

from functools import lru_cache

import numpy as np

MAX_GROUPING_WINDOW = 32  # batches
PADDING_QUANTILES = (0.7, 0.95, 1.0)  # with the minimum, 4 heights and 4 widths: at most 16 shapes


class PaddedSizes:
    """A few (height, width) sizes that cover all of the (B, 2) `sizes`: kernels are prepared once for each shape."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sides = [
            np.unique([values.min(), *np.quantile(values[values > values.min()], PADDING_QUANTILES, method="higher")])
            if values.max() > values.min()
            else values[:1]
            for values in sizes.T
        ]

    def find_size(self, sizes: np.ndarray) -> tuple[int, int]:
        """Return the smallest padded size that holds each of the (N, 2) `sizes`."""
        height, width = (
            int(sides[sides >= side][0]) for sides, side in zip(self.sides, sizes.max(axis=0), strict=True)
        )
        return height, width


class BatchSampler:
    """An endless shuffled sequence of images, in which those of similar aspect ratio share a batch."""

    def __init__(self, sizes: np.ndarray, batch_size: int, seed: int) -> None:
        self.aspect_ratios, self.batch_size, self.seed = sizes[:, 1] / sizes[:, 0], batch_size, seed
        self.window_length = min(max(len(sizes) // batch_size, 1), MAX_GROUPING_WINDOW)
        self._get_order = lru_cache(4)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(sizes)))
        self._get_window = lru_cache(4)(self._group_window)

    def _group_window(self, window_index: int) -> np.ndarray:
        """Return (window_length, batch_size, 2) epochs and image indices."""
        count = self.window_length * self.batch_size
        epochs, offsets = np.divmod(window_index * count + np.arange(count), len(self.aspect_ratios))
        indices = np.array([self._get_order(epoch)[offset] for epoch, offset in zip(epochs, offsets, strict=True)])
        order = np.argsort(self.aspect_ratios[indices], kind="stable")
        batches = np.stack([epochs, indices], axis=1)[order].reshape(self.window_length, self.batch_size, 2)
        return np.random.default_rng([self.seed, window_index, 1]).permutation(batches)

    def get_batch(self, step: int) -> list[tuple[int, int]]:
        """Return the epoch and the index of each image of a step."""
        window_index, offset = divmod(step, self.window_length)
        return [(epoch, index) for epoch, index in self._get_window(window_index)[offset].tolist()]
